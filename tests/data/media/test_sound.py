import io

import numpy as np
import pytest

from lmc.config.media import AudioConfig
from lmc.data.media.audio import audio_length, decode_audio, wav_bytes
from lmc.data.media.files import Segment
from lmc.data.media.spectrogram import log_mel, spectrograms, window_lengths
from lmc.data.records import BadRecord
from tests.data.media.making import LIMITS, film, sound, tone


def spectrum(samples):
    """The amplitude at each whole number of hertz, in one second of sound."""
    return np.abs(np.fft.rfft(samples, 16000)) / 8000


@pytest.mark.parametrize(
    ("container", "codec", "rate", "slack"),
    [
        ("wav", "pcm_s16le", 44100, 0),
        ("wav", "pcm_s24le", 8000, 0),
        ("wav", "pcm_f32le", 16000, 0),
        ("flac", "flac", 96000, 0),
        ("mp3", "libmp3lame", 44100, 500),
        ("ogg", "vorbis", 22050, 500),
        ("ogg", "libopus", 48000, 500),
        ("webm", "libopus", 48000, 500),
    ],
)
def test_a_tone_on_the_right_channel_becomes_a_second_of_mono(container, codec, rate, slack):
    file = io.BytesIO(sound([np.zeros(rate), tone(1, 440, rate)], rate, container, codec))
    samples = decode_audio(file, LIMITS)
    assert abs(len(samples) - 16000) <= slack and abs(audio_length(file, LIMITS) - 16000) <= slack
    assert spectrum(samples).argmax() == 440 and spectrum(samples).max() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("channels", [1, 3, 6, 10])
def test_any_number_of_channels_is_averaged(channels):
    samples = np.zeros((8000, channels))
    samples[:, -1] = tone(1, 440, 8000)
    heard = decode_audio(io.BytesIO(wav_bytes(samples, 8000)), LIMITS)
    assert len(heard) == 16000 and spectrum(heard)[440] == pytest.approx(0.5 / channels, rel=0.01)


def test_rounded_timestamps_do_not_shorten_a_clip():
    file = io.BytesIO(sound([tone(3, 440, 44100)], 44100, "matroska", "mp2"))  # Its frames last 26.12 ms.
    assert audio_length(file, LIMITS) == pytest.approx(len(decode_audio(file, LIMITS)), abs=1)


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp3", "libmp3lame"), ("wav", "pcm_s16le"), ("flac", "flac"), ("ogg", "libopus"), ("adts", "aac")],
)
def test_files_that_were_joined_are_read_to_the_end(container, codec):
    rates = (48000, 24000, 48000) if container in ("mp3", "wav") else (48000,) * 3
    parts = [sound([tone(1, 300 * n, rate)], rate, container, codec) for n, rate in enumerate(rates, 1)]
    cover = np.random.default_rng(0).bytes(2**16)
    between = b"TAG" + bytes(125) + b"ID3\3\0\0\0\4\0\0" + cover if container == "mp3" else b""
    file = io.BytesIO(between.join(parts))
    samples = decode_audio(file, LIMITS)
    assert len(samples) == pytest.approx(48000, abs=2400) and audio_length(file, LIMITS) >= len(samples) - 3
    assert [spectrum(third).argmax() for third in np.array_split(samples, 3)] == [300, 600, 900]


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("flac", "flac"),
        ("mp3", "libmp3lame"),
        ("ogg", "libopus"),
        ("mp4", "aac"),
        ("webm", "libopus"),
    ],
)
def test_a_segment_is_that_stretch_of_the_whole_and_the_limit_is_on_it_alone(container, codec):
    chirp = 0.5 * np.sin(2 * np.pi * 8 * (np.arange(6 * 16000) / 16000) ** 2)
    file = io.BytesIO(sound([chirp], 16000, container, codec))
    whole, limits = decode_audio(file, LIMITS), LIMITS._replace(max_seconds=1)
    for offset in (0, 0.3, 1.7, 2.5, 5.2):
        part = decode_audio(file, limits, Segment(offset, 0.5))
        # WebM rounds times to the millisecond, in which the chirp moves by up to 0.3.
        np.testing.assert_allclose(
            part, whole[round(offset * 16000) :][:8000], atol=0.3 if container == "webm" else 0.02
        )
    assert audio_length(file, limits, Segment(5.5)) == pytest.approx(len(whole) - 88000, abs=16)
    for segment in (Segment(7), Segment(5.9, 1)):
        with pytest.raises(BadRecord, match="it ends before"):
            audio_length(file, limits, segment)


def test_a_tone_too_high_to_keep_does_not_alias():
    assert spectrum(decode_audio(io.BytesIO(wav_bytes(tone(1, 10_000, 44100), 44100)), LIMITS))[6000] < 5e-4


def test_a_long_clip_goes_on_in_further_windows():
    config = AudioConfig(mels=8)
    assert window_lengths(31 * 16000, config) == [480_000, 16_000] and window_lengths(480_000, config) == [480_000]
    samples = np.concatenate([np.zeros(480_000), tone(1)]).astype(np.float32)
    first, second = spectrograms(samples, len(samples), config)
    assert np.ptp(first) == 0 and second[:100].max(1).min() > second[110:].max()


def test_limits_and_faults_are_named():
    long = io.BytesIO(wav_bytes(tone(3), 16000))
    with pytest.raises(BadRecord, match=r"more than 2 seconds.*data.max_seconds"):
        audio_length(long, LIMITS._replace(max_seconds=2))
    assert audio_length(long, LIMITS._replace(max_seconds=3)) == 48000
    with pytest.raises(BadRecord, match="no audio track"):
        audio_length(io.BytesIO(film([0])), LIMITS)
    with pytest.raises(BadRecord, match=r"no sound|damaged"):
        audio_length(io.BytesIO(wav_bytes(tone(0), 16000)), LIMITS)
    with pytest.raises(BadRecord, match="not numbers"):
        decode_audio(io.BytesIO(sound([[np.nan] * 100], 16000, "wav", "pcm_f32le")), LIMITS)
    with pytest.raises(BadRecord, match=r"decodes to 1.00 s, not 3.00 s"):
        spectrograms(tone(1), 48000, AudioConfig())


def test_a_playlist_is_not_followed_to_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(wav_bytes(tone(1), 16000))
    with pytest.raises(BadRecord, match="is not WAV"):
        audio_length(io.BytesIO(b"ffconcat version 1.0\nfile other.wav\n"), LIMITS)


def test_the_spectrogram_peaks_at_the_tone_and_spans_eight_decades():
    features = log_mel(tone(1, 1000).astype(np.float32), 80)
    assert features.shape == (100, 80) and features.dtype == np.float32
    assert features[50].argmax() == 26  # 1 kHz is 15 of the scale's 45.2 mels
    assert np.ptp(features) == pytest.approx(2)
