import base64
import io

import av
import numpy as np
import pytest
from PIL import Image

from lmc.data.media.video import decode_frames, timeline, video_bytes
from lmc.data.records import BadRecord
from lmc.errors import UserError
from tests.data.media.making import LIMITS, beep, chat, encoded, film, folder, grey, opened, shades, valid_batch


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


@pytest.mark.parametrize(("container", "codec"), [("mpegts", "libx264"), ("flv", "libx264"), ("h264", "libx264")])
def test_a_container_with_no_index_gives_the_same_frames(container, codec):
    found = numbers(film(20 + 2 * np.arange(100), container, codec, g="10"), 4)
    np.testing.assert_allclose(found, [0, 33, 66, 99], atol=0.99)


def test_a_clip_with_no_frame_rate_is_read():
    first, *rest = [Image.new("L", (4, 4), 20 + 2 * number) for number in range(5)]
    assert numbers(encoded(first, "GIF", save_all=True, append_images=rest), 3).tolist() == [0, 2, 4]


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG"])
def test_frames_of_unequal_duration_are_spaced_by_time(format):
    first, *rest = [Image.new("L", (4, 4), 20 + 2 * number) for number in range(5)]
    content = encoded(first, format, save_all=True, append_images=rest, duration=[50, 50, 50, 850, 50], lossless=True)
    assert numbers(content, 5).tolist() == [0, 3, 3, 3, 4]


@pytest.mark.parametrize(
    ("container", "codec", "pixels"),
    [("mov", "qtrle", "argb"), ("matroska", "ffv1", "yuva444p16le"), ("webm", "libvpx-vp9", "yuva420p")],
)
def test_transparent_pixels_become_white(container, codec, pixels):
    black = np.zeros((16, 32, 4), np.uint8)
    black[:, :16, 3] = 255
    with av.open(buffer := io.BytesIO(), "w", container) as file:
        track = file.add_stream(codec, 25, width=32, height=16, pix_fmt=pixels)
        for frame in (av.VideoFrame.from_ndarray(black, "rgba"), None):
            file.mux(track.encode(frame))
    [frame] = map(np.asarray, decode_frames(buffer, 1, LIMITS))
    assert frame[:, :12].max() < 10 and frame[:, 20:].min() > 245


def test_a_list_of_pictures_is_one_video(tmp_path):
    names, held = ["a.png", "b.png", "c.png"], "data:image/png;base64," + base64.b64encode(grey(40)).decode()
    parts = [{"role": "user", "content": [{"type": "video", "video": [held, "a.png"]}]}]
    records = [chat("Q", "A", videos=[names]), chat("Q", "A", video=names[::-1])]
    records.append({"messages": [*parts, {"role": "assistant", "content": "A"}]})
    batch = valid_batch(opened(folder(tmp_path, records, a_png=grey(10), b_png=grey(20), c_png=grey(30))))
    assert [shades(batch, row, "video") for row in range(3)] == [[10, 30], [30, 10], [40, 10]]
    (tmp_path / "c.png").unlink()
    with pytest.raises(UserError, match=r"line 1: the frame .*c\.png does not exist"):
        opened(tmp_path)
    parts[0]["content"][0]["video_start"] = 2
    with pytest.raises(UserError, match="sets 'video_start'"):
        opened(folder(tmp_path, records[2:]))


@pytest.mark.parametrize(
    ("turn", "shown"),
    [
        ([0, 1, -1, 0], lambda pixels: np.rot90(pixels, -1)),
        ([-1, 0, 0, 1], np.fliplr),
        ([1, 0, 0, -1], np.flipud),
        ([0, 1, 1, 0], lambda pixels: pixels.swapaxes(0, 1)),
    ],
)
def test_a_phone_video_is_turned_and_mirrored_as_its_matrix_says(turn, shown):
    pixels = np.zeros((16, 32, 3), np.uint8)
    pixels[:8, :16] = 255
    with av.open(buffer := io.BytesIO(), "w", "mp4") as file:
        track = file.add_stream("libx264", 25)
        track.width, track.height = 32, 16
        file.mux(track.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(track.encode())
    content = bytearray(buffer.getvalue())
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = (np.insert(turn, 2, 0) * 65536).astype(">i4").tobytes()
    [frame] = map(np.asarray, decode_frames(io.BytesIO(content), 1, LIMITS))
    np.testing.assert_array_equal(frame > 127, shown(pixels) > 127)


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
