import io

import av
import numpy as np
import pytest
from PIL import Image

from lmc.data.media.video import decode_frames, timeline, video_bytes
from lmc.data.records import BadRecord
from tests.data.media.making import LIMITS, beep, encoded, film


def numbers(content, wanted=8):
    """Which frames were taken from a clip whose shade rises by 2 with each frame."""
    return np.array(
        [(np.asarray(frame).mean() - 20) / 2 for frame in decode_frames(io.BytesIO(content), wanted, LIMITS)]
    )


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("avi", "libx264")])
@pytest.mark.parametrize("count", [1, 3, 100])
def test_frames_are_evenly_spaced_from_the_first_to_the_last(container, codec, count):
    found = numbers(film(20 + 2 * np.arange(count), container, codec))
    np.testing.assert_allclose(found, np.arange(8) * (count - 1) // 7, atol=0.99)


def test_seeking_finds_the_same_frames_as_decoding_them_all():
    content = film(np.random.default_rng(0).integers(20, 220, 200), g="10", sc_threshold="0")
    assert len(timeline(io.BytesIO(content), LIMITS).keys) > 10
    np.testing.assert_array_equal(numbers(content, 5), numbers(content, 200)[[0, 49, 99, 149, 199]])


def test_a_clip_with_no_frame_rate_is_read():
    first, *rest = [Image.new("L", (4, 4), 20 + 2 * number) for number in range(5)]
    assert numbers(encoded(first, "GIF", save_all=True, append_images=rest), 3).tolist() == [0, 2, 4]


def test_a_phone_video_is_turned_upright():
    pixels = np.zeros((16, 32, 3), np.uint8)
    pixels[:, :16] = 255
    with av.open(buffer := io.BytesIO(), "w", "mp4") as file:
        track = file.add_stream("libx264", 25)
        track.width, track.height = 32, 16
        file.mux(track.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(track.encode())
    content = bytearray(buffer.getvalue())
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = np.array([0, 65536, 0, -65536, 0], ">i4").tobytes()  # a quarter turn clockwise
    [frame] = map(np.asarray, decode_frames(io.BytesIO(content), 1, LIMITS))
    assert frame.shape == (32, 16, 3) and frame[:12].min() > 200 and frame[20:].max() < 50


def test_arrays_are_stored_without_loss():
    frames = np.random.default_rng(0).integers(0, 256, (3, 5, 7, 3), np.uint8)
    np.testing.assert_array_equal(
        list(map(np.asarray, decode_frames(io.BytesIO(video_bytes(frames)), 3, LIMITS))), frames
    )


@pytest.mark.parametrize("limit", [{"max_seconds": 1}, {"max_pixels": 64 * 64 - 1}])
def test_limits_are_found_without_decoding(limit):
    with pytest.raises(BadRecord, match=f"data.{next(iter(limit))}"):
        timeline(io.BytesIO(film([0] * 50, size=(64, 64))), LIMITS._replace(**limit))


def test_frames_count_towards_the_length_whatever_their_timestamps(monkeypatch):
    monkeypatch.setattr("lmc.data.media.video.FASTEST", 4)
    with pytest.raises(BadRecord, match="more than 12 seconds"):
        timeline(io.BytesIO(film([0] * 50)), LIMITS._replace(max_seconds=12))


def test_a_clip_within_every_limit_is_read():
    limits = LIMITS._replace(max_seconds=2, max_pixels=48 * 20)
    assert len(list(decode_frames(io.BytesIO(film([0] * 50, size=(48, 20))), 2, limits))) == 2


@pytest.mark.parametrize(
    ("content", "why"),
    [(beep(), "no video track"), (b"", "damaged"), (film([0])[:99], "damaged")],
    ids=["sound", "empty", "cut"],
)
def test_what_is_not_a_video_is_refused(content, why):
    with pytest.raises(BadRecord, match=why):
        timeline(io.BytesIO(content), LIMITS)
