"""Decoding a recording, or a segment of one, to 16 kHz mono."""

import io
import math
import re
import wave
from collections.abc import Iterator
from itertools import chain, groupby
from typing import IO, Any

import numpy as np

from lmc.config.media import SAMPLE_RATE
from lmc.data.media.files import CUT_SHORT, Limits, Segment, packets, track
from lmc.data.records import BadRecord
from lmc.errors import import_extra

SLACK = 0.25  # Seconds of padding that a codec may add, by which packets, header and sound can differ.
ROUNDING = 0.5  # Seconds by which a manifest's segment may reach past the end, as Lhotse allows.
RUN_UP = 1  # Seconds that are decoded before a segment, since a codec's frames depend on earlier ones.
WAV_SLACK = 128  # Bytes of a header or a tag, which some writers count among the sound's.
WAV_UNKNOWN = 0x7F000000  # A writer that cannot go back to fill a size in leaves one near 2 or 4 GiB.
ID3_HEADER = re.compile(rb"ID3[\x02-\x04]\x00.([\x00-\x7f]{4})", re.DOTALL)


def audio_length(stream: IO[bytes], limits: Limits, segment: Segment | None = None) -> int:
    """A clip's samples at 16 kHz. They are decoded, since headers guess and timestamps are rounded."""
    if segment:
        seconds = len(decode_audio(stream, limits, segment)) / SAMPLE_RATE
    else:
        listed, is_exact = _listed_seconds(stream, limits)
        seconds = 0.0
        for time, frame in _frames(stream, limits):
            seconds = time + frame.samples / frame.rate
            limits.check(seconds - SLACK, "seconds")
        # The length is part of the data fingerprint, so the container's stands wherever it loses only padding.
        if abs(listed - seconds) < SLACK and (is_exact or listed > seconds - 1e-3):
            seconds = listed
    if not round(seconds * SAMPLE_RATE):
        raise BadRecord("it holds no sound")
    return round(seconds * SAMPLE_RATE)


def _listed_seconds(stream: IO[bytes], limits: Limits) -> tuple[float, bool]:
    """The length by the packets, which is checked before any is decoded, and whether it is exact."""
    with track(stream, "audio", limits) as audio:
        seconds, tick = 0.0, float(audio.time_base)
        for packet in packets(audio):
            seconds += (packet.duration or 0) * tick
            limits.check(seconds - SLACK, "seconds")
        stated = (audio.duration or 0) * tick
        if audio.container.format.name == "wav" and _missing_wav_bytes(stream) > WAV_SLACK:
            raise BadRecord(CUT_SHORT)
        is_exact = audio.container.format.name.startswith(("mov", "ogg"))  # These say where the padding begins.
    return (stated, is_exact) if stated and 0 <= seconds - stated < SLACK else (seconds, False)


def _missing_wav_bytes(stream: IO[bytes]) -> int:
    """FFmpeg takes a WAV's length from the file's, and `wave` reads the header of plain integer samples only."""
    stream.seek(_starts(stream)[-1] + 12)
    while (header := stream.read(8)) and not header.startswith(b"data"):
        size = int.from_bytes(header[4:], "little")
        stream.seek(size + size % 2, io.SEEK_CUR)
    size = int.from_bytes(header[4:], "little")
    return stream.tell() + size - stream.seek(0, io.SEEK_END) if 0 < size < WAV_UNKNOWN else 0


def _starts(stream: IO[bytes]) -> list[int]:
    """Where each of several WAV files that were joined begins. FFmpeg reads on through other formats by itself."""
    starts, place = [], stream.seek(0)
    while (header := stream.read(12)).startswith(b"RIFF") and header.endswith(b"WAVE"):
        starts.append(place)
        place = stream.seek(place + 8 + int.from_bytes(header[4:8], "little"))
    return starts or [0]


def _decoded(audio: Any) -> Iterator[Any]:
    """A track's frames. Between MP3 files that were joined stand their tags, whose pictures can pass for sound."""
    is_mp3, tag_end = audio.container.format.name == "mp3", 0
    for packet in audio.container.demux(audio):
        content = bytes(packet) if is_mp3 else b""
        if tag := ID3_HEADER.search(content):
            tag_end = packet.pos + tag.end() + sum(byte << 7 * n for n, byte in enumerate(reversed(tag[1])))
        if content and packet.pos < tag_end:
            continue
        try:
            yield from packet.decode()
        except ValueError:
            if not content or content[:2] >= b"\xff\xe0":  # It begins as a frame does, so this is damage.
                raise


def _frames(stream: IO[bytes], limits: Limits, offset: float = 0) -> Iterator[tuple[float, Any]]:
    """Frames with their times, from a little before `offset` on."""
    starts, time = _starts(stream), 0.0
    for start in starts:
        with track(stream, "audio", limits, start) as audio:
            frames = _decoded(audio)
            if len(starts) == 1 and 2 * RUN_UP < offset < (audio.container.duration or 0) / 1e6:
                time, frames = _sought(audio, offset)
            for frame in frames:
                if time + frame.samples / frame.rate > offset - RUN_UP:
                    yield time, frame
                time += frame.samples / frame.rate


def _sought(audio: Any, offset: float) -> tuple[float, Iterator[Any]]:
    """Frames from a time before `offset`, and that time. A seek may fail, or land late: it is then made earlier."""
    origin = next(_decoded(audio)).time
    for time in (offset - RUN_UP, offset - 30 * RUN_UP, 0):
        try:
            audio.container.seek(int((origin + max(0, time)) / audio.time_base), stream=audio)
        except OSError:
            continue
        frames = _decoded(audio)
        first = next(frames, None)
        if first is not None and first.time - origin <= offset:
            return first.time - origin, chain([first], frames)
    raise BadRecord(f"its sound at {offset:g} s cannot be found")


def decode_audio(stream: IO[bytes], limits: Limits, segment: Segment | None = None) -> np.ndarray:
    """float32 samples at 16 kHz: the mean of the channels. The limit holds for the `segment`, not for its file."""
    offset, duration, channels = segment or Segment()
    limits.check(duration or 0, "seconds")
    times: list[float] = []

    def wanted() -> Iterator[Any]:
        for time, frame in _frames(stream, limits, offset):
            if time > offset + (duration or math.inf) + SLACK:
                return
            limits.check(time - offset - SLACK, "seconds")
            if channels and max(channels) >= frame.layout.nb_channels:
                raise BadRecord(f"it has no channel {max(channels)}, as its {frame.layout.nb_channels} count from 0")
            times.append(time)
            yield frame

    pieces = [np.zeros(0, np.float32)]
    for _, alike in groupby(wanted(), lambda frame: (frame.format.name, frame.layout.name, frame.rate)):
        resampler = import_extra("av", "media").AudioResampler("flt", rate=SAMPLE_RATE)
        for frame in chain(alike, [None]):  # None flushes the resampler.
            for resampled in resampler.resample(frame):
                values = resampled.to_ndarray().reshape(resampled.samples, -1)
                pieces.append((values[:, list(channels)] if channels else values).mean(1))
    samples = np.concatenate(pieces)[round((offset - times[0]) * SAMPLE_RATE) if times else 0 :]
    if segment and (not len(samples) or len(samples) / SAMPLE_RATE < (duration or 0) - ROUNDING):
        raise BadRecord(f"it ends before {offset + (duration or 0):g} s, which its offset and duration ask for")
    if not np.isfinite(samples).all():
        raise BadRecord("some of its samples are not numbers")
    return samples[: round(duration * SAMPLE_RATE)] if duration else samples


def wav_bytes(samples: np.ndarray, rate: int) -> bytes:
    """A WAV file of [samples] or [samples, channels] values: 16-bit integers, or floats within ±1."""
    scaled = samples if samples.dtype.kind in "iu" else np.rint(samples * 32767)
    with io.BytesIO() as buffer:
        with wave.open(buffer, "wb") as file:
            file.setparams((samples.shape[1] if samples.ndim > 1 else 1, 2, rate, 0, "NONE", ""))
            file.writeframes(scaled.clip(-32768, 32767).astype("<i2").tobytes())
        return buffer.getvalue()
