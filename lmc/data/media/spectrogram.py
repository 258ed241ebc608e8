"""Whisper's log-mel spectrogram of a clip, in windows."""

from functools import cache

import numpy as np

from lmc.config.media import HOP, SAMPLE_RATE, AudioConfig
from lmc.data.media.audio import SLACK
from lmc.data.records import BadRecord

FFT = 400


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
