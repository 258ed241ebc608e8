"""Decoding audio to 16 kHz mono, and Whisper's log-mel spectrogram."""

import io
import wave
from functools import cache
from itertools import chain
from typing import IO

import numpy as np

from lmc.config.media import HOP, SAMPLE_RATE, AudioConfig
from lmc.data.media.files import CUT_SHORT, Limits, packets, track
from lmc.data.records import BadRecord
from lmc.errors import import_extra

FFT = 400
SLACK = 0.25  # Seconds of padding that a codec may add, by which packets, header and sound can differ.
WAV_SLACK = 128  # Bytes of a header or a tag, which some writers count among the sound's.
WAV_UNKNOWN = 0x7F000000  # A writer that cannot go back to fill a size in leaves one near 2 or 4 GiB.


def audio_length(stream: IO[bytes], limits: Limits) -> int:
    """A clip's samples at 16 kHz. Its packets are counted without decoding them, since headers often guess."""
    with track(stream, "audio", limits) as audio:
        seconds, tick = 0.0, float(audio.time_base)
        for packet in packets(audio):
            seconds += (packet.duration or 0) * tick
            limits.check(seconds - SLACK, "seconds")
        stated = (audio.duration or 0) * tick
        if stated and 0 <= seconds - stated < SLACK:
            seconds = stated
        if audio.container.format.name == "wav" and _missing_wav_bytes(stream) > WAV_SLACK:
            raise BadRecord(CUT_SHORT)
    samples = round(seconds * SAMPLE_RATE) or len(decode_audio(stream, limits))
    if not samples:
        raise BadRecord("it holds no sound")
    return samples


def _missing_wav_bytes(stream: IO[bytes]) -> int:
    """FFmpeg takes a WAV's length from the file's, and `wave` reads the header of plain integer samples only."""
    stream.seek(12)
    while (header := stream.read(8)) and not header.startswith(b"data"):
        size = int.from_bytes(header[4:], "little")
        stream.seek(size + size % 2, io.SEEK_CUR)
    size = int.from_bytes(header[4:], "little")
    return stream.tell() + size - stream.seek(0, io.SEEK_END) if 0 < size < WAV_UNKNOWN else 0


def decode_audio(stream: IO[bytes], limits: Limits) -> np.ndarray:
    """float32 samples at 16 kHz: the mean of all channels."""
    resampler = import_extra("av", "media").AudioResampler("flt", rate=SAMPLE_RATE)
    pieces, count = [np.zeros(0, np.float32)], 0
    with track(stream, "audio", limits) as audio:
        for frame in chain(audio.container.decode(audio), [None]):  # None flushes the resampler.
            for resampled in resampler.resample(frame):
                pieces.append(resampled.to_ndarray().reshape(resampled.samples, -1).mean(1))
                count += resampled.samples
            limits.check(count / SAMPLE_RATE - SLACK, "seconds")
    samples = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise BadRecord("some of its samples are not numbers")
    return samples


def window_lengths(samples: int, config: AudioConfig) -> list[int]:
    """The samples in each window. A clip longer than one window goes on in the next."""
    return [min(config.samples, samples - start) for start in range(0, samples, config.samples)]


def spectrograms(samples: np.ndarray, expected: int, config: AudioConfig) -> np.ndarray:
    """float32 [windows, frames, mels] for a clip whose tokens were counted from `expected` samples."""
    if abs(len(samples) - expected) > SLACK * SAMPLE_RATE + expected / 100:
        found, wanted = len(samples) / SAMPLE_RATE, expected / SAMPLE_RATE
        raise BadRecord(f"it decodes to {found:.2f} s, not {wanted:.2f} s, so it is damaged or has changed")
    windows = np.zeros((len(window_lengths(expected, config)), config.samples), np.float32)
    windows.reshape(-1)[: min(len(samples), expected)] = samples[:expected]
    return np.stack([log_mel(window, config.mels) for window in windows])


@cache
def mel_filters(bands: int) -> np.ndarray:
    """[FFT bins, bands] triangles of equal area on Slaney's scale, which is linear to 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(FFT, 1 / SAMPLE_RATE)[:, None]
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    return (triangles * 2 / (high - low)).astype(np.float32)


def log_mel(window: np.ndarray, bands: int) -> np.ndarray:
    """Whisper's features of one padded window, float32 [samples / 160, bands]."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(window, FFT // 2, "reflect"), FFT)[::HOP][:-1]
    power = (np.abs(np.fft.rfft(frames * np.hanning(FFT + 1)[:-1])) ** 2).astype(np.float32)
    # einsum, unlike @, starts no BLAS threads to compete with the training step.
    levels = np.log10(np.maximum(np.einsum("tf,fm->tm", power, mel_filters(bands)), 1e-10))
    return (np.maximum(levels, levels.max() - 8) + 4) / 4


def wav_bytes(samples: np.ndarray, rate: int) -> bytes:
    """A WAV file of [samples] or [samples, channels] values: 16-bit integers, or floats within ±1."""
    scaled = samples if samples.dtype.kind in "iu" else np.rint(samples * 32767)
    with io.BytesIO() as buffer:
        with wave.open(buffer, "wb") as file:
            file.setparams((samples.shape[1] if samples.ndim > 1 else 1, 2, rate, 0, "NONE", ""))
            file.writeframes(scaled.clip(-32768, 32767).astype("<i2").tobytes())
        return buffer.getvalue()
