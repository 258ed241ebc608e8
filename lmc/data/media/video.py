"""Evenly spaced frames of a video. A container's frame count and rate are never trusted: its packets are counted."""

import io
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import IO, Any, NamedTuple

import numpy as np

from lmc.data.media.files import Limits, packets, track
from lmc.data.media.image import as_shown, on_white, open_animation
from lmc.data.records import BadRecord
from lmc.errors import import_extra

WORTH_SEEKING = 16  # frames
INDEXED = ("mov", "matroska", "avi", "gif")  # In other containers, a seek may land after the frame that is wanted.
FASTEST = 240  # frames a second
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own pass over the transparency of a WebM file.


class Timeline(NamedTuple):
    count: int  # type: ignore[assignment]
    times: list[int]  # of every frame in the order shown; empty if the container keeps none
    keys: list[int]  # the numbers of the frames at which decoding can start


def spaced(count: int, wanted: int, times: Sequence[float] = ()) -> list[int]:
    """The numbers of `wanted` frames, evenly spaced in time from the first to the last. A short video repeats some."""
    gaps, steps = np.diff(times), max(1, wanted - 1)
    if not len(gaps) or np.ptp(gaps) <= 1:  # Timestamps are rounded, so even a constant rate varies by a tick.
        return [step * (count - 1) // steps for step in range(wanted)]
    return [bisect_right(times, times[0] + step * (times[-1] - times[0]) / steps) - 1 for step in range(wanted)]


def timeline(stream: IO[bytes], limits: Limits) -> Timeline:
    """List a video's frames and check its limits, without decoding."""
    if animation := open_animation(stream, limits):
        count = getattr(animation, "n_frames", 1)
        limits.check(count / FASTEST, "seconds")
        return Timeline(count, [], [])
    stamps: list[tuple[Any, bool]] = []
    with track(stream, "video", limits) as video:
        # FFmpeg forgets the size of frames that are over the limit.
        pixels = video.codec_context.width * video.codec_context.height
        if not pixels:
            raise BadRecord(f"it is damaged, or its frames have more than data.max_pixels ({limits.max_pixels:,})")
        limits.check(pixels, "pixels")
        indexed = video.container.format.name.startswith(INDEXED)
        for packet in packets(video):
            if packet.size and not packet.is_discard:
                stamps.append((packet.pts, indexed and packet.is_keyframe))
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
    """`wanted` pictures, as a player shows them."""
    count, times, keys = timeline(stream, limits)
    if open_animation(stream, limits):
        yield from _animation_frames(stream, count, wanted, limits)
        return
    with track(stream, "video", limits) as video:
        frames, frame, at = _decoded(video, limits), None, -1
        for number in spaced(count, wanted, times):
            before = bisect_right(keys, number)
            if before and keys[before - 1] > at + WORTH_SEEKING:
                video.container.seek(times[keys[before - 1]], stream=video)
                frames = _decoded(video, limits)
            while at < number and (following := next(frames, None)) is not None:
                frame = following
                limits.check(frame.width * frame.height, "pixels")
                at = bisect_left(times, frame.pts) if times and frame.pts is not None else at + 1
            if frame is None or at < number - 2:  # A codec may hold back a frame or two.
                raise BadRecord(f"only {at + 1} of its {count} frames can be decoded")
            yield _picture(frame)


def _decoded(video: Any, limits: Limits) -> Iterator[Any]:
    decoder = video.codec_context
    if decoder.name in ALPHA_DECODERS and "alpha_mode" in map(str.lower, video.metadata):
        decoder = import_extra("av", "media").CodecContext.create(ALPHA_DECODERS[decoder.name], "r")
        decoder.options = {"max_pixels": str(limits.max_pixels), "threads": "1"}
    return (frame for packet in video.container.demux(video) for frame in decoder.decode(packet))


def _picture(frame: Any) -> Any:
    """On white where it was transparent, and mirrored and turned as its display matrix says."""
    pillow = import_extra("PIL.Image", "media")
    if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
        picture = on_white(pillow.fromarray(frame.to_ndarray(format="rgba")))
    else:
        picture = frame.to_image()
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return picture
    (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
    if a * d < b * c:
        picture, a, b = picture.transpose(pillow.Transpose.FLIP_LEFT_RIGHT), -a, -b
    return picture.rotate(-round(math.degrees(math.atan2(b, a))), expand=True)


def _animation_frames(stream: IO[bytes], count: int, wanted: int, limits: Limits) -> Iterator[Any]:
    """A frame's duration is known only once it is decoded, so this takes two passes."""
    animation = open_animation(stream, limits)

    def frame(number: int) -> Any:
        animation.seek(number)
        limits.check(animation.width * animation.height, "pixels")
        animation.load()
        return animation

    times = list(accumulate((frame(number).info.get("duration", 0) for number in range(count - 1)), initial=0))
    limits.check(times[-1] / 1000, "seconds")
    animation = open_animation(stream, limits)  # Pillow cannot always rewind a PNG.
    return (as_shown(frame(number)) for number in spaced(count, wanted, times))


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
