"""A recording or a video that was cut short is refused if it states its length, and whole ones never are."""

import functools
import io

import av
import numpy as np
import pytest
from PIL import Image

from lmc.data.media.audio import audio_length
from lmc.data.media.video import timeline
from lmc.data.records import BadRecord
from lmc.errors import UserError
from tests.data.media.making import LIMITS, beep, chat, encoded, folder, opened

SOUNDS = [("wav", "pcm_s16le"), ("aiff", "pcm_s16be"), ("flac", "flac"), ("mp3", "libmp3lame"), ("ogg", "libopus")]
SOUNDS += [("webm", "libopus"), ("mp4", "aac"), ("wav", "pcm_f32le"), ("wav", "pcm_s24le")]
FILMS = [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4")]
FRAMES = np.random.default_rng(0).integers(0, 256, (20, 48, 48, 3), np.uint8)


class Pipe:
    """A writer cannot go back in it to fill in sizes."""

    def __init__(self):
        self.buffer = io.BytesIO()
        self.write = self.buffer.write


@functools.cache
def noise(container, codec, piped=False):
    """Two seconds of sound, or 20 frames. An MP4 has its index first, without which nothing could be read at all."""
    if container == "gif":
        first, *rest = (Image.fromarray(frame[..., 0]) for frame in FRAMES)
        return encoded(first, "GIF", save_all=True, append_images=rest, duration=40)
    target, options = Pipe(), {"movflags": "empty_moov"} if container == "mp4" else {}
    with av.open(target if piped else target.buffer, "w", container, container_options=options) as file:
        if (container, codec) in SOUNDS:
            track = file.add_stream(codec, 16000, layout="mono")
            frames = [av.AudioFrame.from_ndarray(np.float32(FRAMES.reshape(1, -1)[:, :32000] / 512), "fltp", "mono")]
            frames[0].rate, frames[0].pts = 16000, 0
        else:
            track = file.add_stream(codec, 25, width=48, height=48)
            frames = [av.VideoFrame.from_ndarray(frame, "rgb24") for frame in FRAMES]
        for frame in [*frames, None]:
            file.mux(track.encode(frame))
    return target.buffer.getvalue()


def share_read(case, content):
    stream, limits = io.BytesIO(content), LIMITS
    return audio_length(stream, limits) / 32000 if case in SOUNDS else timeline(stream, limits).count / 20


@pytest.mark.parametrize("case", [*SOUNDS, *FILMS, ("gif", "gif")], ids="-".join)
def test_a_file_that_lacks_its_end_is_refused_or_shorter_and_one_with_more_is_read(case):
    content = noise(*case)
    assert share_read(case, content) == pytest.approx(1, abs=0.06)
    assert share_read(case, content + b"TAG" + b"a title".ljust(125)) == pytest.approx(1, abs=0.06)
    for share in (0.6, 0.75, 0.85):
        cut = content[: int(share * len(content))]
        if case[0] in ("ogg", "gif"):  # FFmpeg takes their length from the file's
            assert 0.4 < share_read(case, cut) < share + 0.05
            continue
        with pytest.raises(BadRecord, match="cut short"):
            share_read(case, cut)


@pytest.mark.parametrize("case", [case for case in SOUNDS + FILMS if case[0] != "aiff"], ids="-".join)  # AIFF cannot be
def test_a_file_that_was_written_as_a_stream_is_read(case):
    assert share_read(case, noise(*case, piped=True)) == pytest.approx(1, abs=0.06)


def test_a_wav_file_that_counts_its_header_as_sound_is_read():
    content = noise(*SOUNDS[0])
    at = content.index(b"data") + 4
    assert share_read(SOUNDS[0], content[:at] + len(content).to_bytes(4, "little") + content[at + 4 :]) == 1


def test_an_mp3_whose_length_is_overestimated_is_read():
    """With no header, FFmpeg estimates it from the first frames, which here are small."""
    with av.open(buffer := io.BytesIO(), "w", "mp3", container_options={"write_xing": "0"}) as file:
        track = file.add_stream("libmp3lame", 16000, layout="mono", options={"flags": "+qscale", "global_quality": "0"})
        samples = np.float32(FRAMES.reshape(1, -1)[:, :64000] / 512 * (np.arange(64000) > 48000))
        frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
        frame.rate, frame.pts = 16000, 0
        file.mux(track.encode(frame))
        file.mux(track.encode())
    with av.open(io.BytesIO(buffer.getvalue())) as file:
        assert file.duration > 5e6
    assert audio_length(buffer, LIMITS) == pytest.approx(64000, rel=0.05)


def test_a_file_cut_short_is_named_with_its_record(tmp_path):
    content, records = noise("flac", "flac"), [chat("?", "a", audio="a.wav"), chat("?", "b", audio="b.flac")]
    folder(tmp_path, records, a_wav=beep(), b_flac=content[: len(content) // 2])
    with pytest.raises(UserError, match=r"train.jsonl.* 2: the audio .*b.flac: it is cut short"):
        opened(tmp_path)
