"""Evenly spaced frames of a video. A container's frame count and rate are never trusted: its packets are counted."""

import io
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from lmc.data.media.files import Limits, packets, track
from lmc.data.records import BadRecord
from lmc.errors import import_extra

WORTH_SEEKING = 16  # frames
FASTEST = 240  # frames a second


class Timeline(NamedTuple):
    count: int  # type: ignore[assignment]
    times: list[int]  # of every frame in the order shown; empty if the container keeps none
    keys: list[int]  # the numbers of the frames at which decoding can start


def timeline(stream: IO[bytes], limits: Limits) -> Timeline:
    """List a video's frames and check its limits, without decoding."""
    stamps: list[tuple[Any, bool]] = []
    with track(stream, "video", limits) as video:
        # FFmpeg forgets the size of frames that are over the limit.
        pixels = video.codec_context.width * video.codec_context.height
        if not pixels:
            raise BadRecord(f"it is damaged, or its frames have more than data.max_pixels ({limits.max_pixels:,})")
        limits.check(pixels, "pixels")
        for packet in packets(video):
            if packet.size and not packet.is_discard:
                stamps.append((packet.pts, packet.is_keyframe))
                limits.check(len(stamps) / FASTEST, "seconds")  # Timestamps may be absent, or wrong.
                if packet.pts is not None and stamps[0][0] is not None:
                    limits.check(float((packet.pts - stamps[0][0]) * video.time_base), "seconds")
    if not stamps:
        raise BadRecord("it holds no frames")
    if len({time for time, _ in stamps} - {None}) < len(stamps):
        return Timeline(len(stamps), [], [])
    stamps.sort()
    return Timeline(len(stamps), [time for time, _ in stamps], [i for i, (_, key) in enumerate(stamps) if key])


def decode_frames(stream: IO[bytes], wanted: int, limits: Limits) -> Iterator[Any]:
    """`wanted` upright pictures, from the first frame to the last. A short video repeats some."""
    count, times, keys = timeline(stream, limits)
    with track(stream, "video", limits) as video:
        frames, frame, at = video.container.decode(video), None, -1
        for number in (step * (count - 1) // max(1, wanted - 1) for step in range(wanted)):
            before = bisect_right(keys, number)
            if before and keys[before - 1] > at + WORTH_SEEKING:
                video.container.seek(times[keys[before - 1]], stream=video)
                frames = video.container.decode(video)
            while at < number and (following := next(frames, None)) is not None:
                frame = following
                limits.check(frame.width * frame.height, "pixels")
                at = bisect_left(times, frame.pts) if times and frame.pts is not None else at + 1
            if frame is None or at < number - 2:  # A codec may hold back a frame or two.
                raise BadRecord(f"only {at + 1} of its {count} frames can be decoded")
            yield frame.to_image().rotate(frame.rotation, expand=True)


def video_bytes(frames: np.ndarray) -> bytes:
    """A lossless video of uint8 [frames, height, width, 3] pictures."""
    av = import_extra("av", "media")
    with io.BytesIO() as buffer:
        with av.open(buffer, "w", "matroska", container_options={"fflags": "+bitexact"}) as container:
            video = container.add_stream("ffv1", rate=25)
            video.height, video.width, video.pix_fmt = *frames.shape[1:3], "bgr0"
            for frame in frames:
                container.mux(video.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
            container.mux(video.encode())
        return buffer.getvalue()
