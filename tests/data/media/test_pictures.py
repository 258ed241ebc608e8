import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from lmc.config import Config, migration
from lmc.config.media import ImageConfig
from lmc.data.media.image import choose_grid, cut_tiles, decode_image, fit, image_size, tile_count
from lmc.data.records import BadRecord
from lmc.weights.huggingface.encoders import read_tower
from tests.data.media.making import LIMITS, encoded


def decoded(content):
    return np.asarray(decode_image(io.BytesIO(content), LIMITS)).astype(int)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_rotated_photograph_is_measured_and_decoded_upright(format):
    picture, exif = Image.new("RGB", (40, 20), "blue"), Image.Exif()
    picture.paste("red", (0, 0, 20, 20))
    exif[0x0112] = 6
    content = encoded(picture, format, exif=exif)
    pixels = decoded(content)
    assert image_size(io.BytesIO(content), LIMITS, upright=True) == (20, 40) == pixels.shape[1::-1]
    assert pixels[5, 10].argmax() == 0 and pixels[35, 10].argmax() == 2


@pytest.mark.parametrize(
    ("mode", "format"),
    [("L", "JPEG"), ("P", "GIF"), ("P", "PNG"), ("CMYK", "JPEG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGB", "BMP")]
    + [("RGB", format) for format in ("AVIF", "JPEG2000", "PPM", "TGA", "QOI")],
)
def test_every_mode_gives_three_channels_of_the_same_shade(mode, format):
    pixels = decoded(encoded(Image.new("RGB", (6, 4), (102, 102, 102)).convert(mode), format))
    assert pixels.shape == (4, 6, 3) and np.abs(pixels - 102).max() <= 2


def test_sixteen_bits_are_scaled_not_clipped():
    pixels = decoded(encoded(Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))))
    assert pixels[0].tolist() == [[0] * 3, [100] * 3, [255] * 3]


def test_deep_grey_is_scaled_by_its_depth_or_refused():
    ramp = np.array([[0, 100, 255]])
    for values in (np.int32(ramp), np.int32(ramp * 257), np.float32(ramp / 255)):
        assert decoded(encoded(Image.fromarray(values), "TIFF"))[..., 0].tolist() == ramp.tolist()
    # Three bytes are two values of 12 bits: 4095 and 2048.
    content = encoded(Image.frombytes("I;16", (2, 1), b"\xff\xf8\0\0"), "TIFF")
    twelve = content.replace(struct.pack("<HHIH", 258, 3, 1, 16), struct.pack("<HHIH", 258, 3, 1, 12))
    assert decoded(twelve)[0, :, 0].tolist() == [255, 128]
    with pytest.raises(BadRecord, match="run from 0 to 255, where black is 0 and white is 1"):
        decoded(encoded(Image.fromarray(np.float32(ramp)), "TIFF"))


@pytest.mark.parametrize(
    ("depth", "colour", "row", "key", "second"),
    [
        (2, 0, "60", "0001", 170),
        (4, 0, "12", "0001", 34),
        (16, 0, "1234 1235", "1234", 18),
        (16, 2, "1234" * 5 + "1235", "1234" * 3, 18),
    ],
)
def test_a_transparent_colour_counts_at_any_depth(depth, colour, row, key, second):
    header, pixels = struct.pack(">IIBB3x", 2, 1, depth, colour), zlib.compress(bytes.fromhex("00" + row))
    (file := io.BytesIO()).write(b"\x89PNG\r\n\x1a\n")
    for name, body in ((b"IHDR", header), (b"tRNS", bytes.fromhex(key)), (b"IDAT", pixels), (b"IEND", b"")):
        PngImagePlugin.putchunk(file, name, body)
    assert decoded(file.getvalue()).tolist() == [[[255] * 3, [second] * 3]]


def test_odd_metadata_does_not_hide_the_pixels():
    picture, notes = Image.new("L", (4, 2), 102), PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    saved = [encoded(picture, format, exif=b"Exif\0\0" + bytes(20)) for format in ("JPEG", "PNG", "WEBP")]
    for content in [*saved, encoded(picture, pnginfo=notes)]:
        assert image_size(io.BytesIO(content), LIMITS, upright=True) == (4, 2)
        assert np.abs(decoded(content) - 102).max() <= 2


def test_transparent_pixels_become_white():
    assert decoded(encoded(Image.new("RGBA", (1, 1), (255, 0, 0, 0)))).tolist() == [[[255, 255, 255]]]
    assert decoded(encoded(Image.new("RGBA", (1, 1), (0, 0, 0, 128)))).tolist() == [[[127, 127, 127]]]
    assert decoded(encoded(Image.new("P", (1, 1), 0), "GIF", transparency=0)).tolist() == [[[255, 255, 255]]]


def png_header(width, height):
    content = bytearray(encoded(Image.new("L", (1, 1))))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return io.BytesIO(content)


@pytest.mark.parametrize("side", [10_000, 60_000])
@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(BadRecord, match=r"more than 80,000,000 pixels.*data.max_pixels"):
        image_size(png_header(side, side), LIMITS, upright=True)


@pytest.mark.parametrize("size", [(70_000_000, 1), (1, 70_000_000)])
def test_a_sliver_that_would_take_gigabytes_to_scale_is_refused_from_the_header(size):
    with pytest.raises(BadRecord, match=r"70,000,000 .*a side may have"):
        image_size(png_header(*size), LIMITS, upright=True)


def test_formats_that_run_other_programs_are_not_opened():
    with pytest.raises(BadRecord, match="is not JPEG, PNG"):
        decoded(encoded(Image.new("L", (4, 4)), "EPS"))


@pytest.mark.parametrize(
    ("size", "grid"),
    [((448, 448), (1, 1)), ((1000, 1000), (2, 2)), ((800, 600), (3, 2)), ((1920, 1080), (2, 1)), ((300, 1200), (1, 4))],
)
def test_grids_match_megatron(size, grid):
    assert choose_grid(size, ImageConfig(height=448, tiling="aspect"), 6) == grid


def test_weighing_area_gives_a_large_picture_more_tiles():
    config = ImageConfig(height=448, tiling="area")
    assert [choose_grid(size, config, 6) for size in [(1920, 1080), (448, 448), (400, 900)]] == [(3, 2), (1, 1), (1, 2)]


@pytest.mark.parametrize("tiling", ["aspect", "area", "smolvlm"])
@pytest.mark.parametrize("size", [(400, 900), (1, 500), (337, 335)])
def test_as_many_tiles_are_cut_as_were_counted_and_grids_transpose(tiling, size):
    config = ImageConfig(height=16, tiling=tiling, max_tiles=9, thumbnail=True)
    grid = choose_grid(size, config, 9)
    assert choose_grid(size[::-1], config, 9) == grid[::-1]
    assert cut_tiles(Image.new("RGB", size), grid, config).shape == (tile_count(grid, config), 16, 16, 3)


def test_tiles_come_row_by_row_and_the_thumbnail_last():
    numbered = np.kron(np.arange(6).reshape(2, 3) * 40, np.ones((8, 8))).astype(np.uint8)
    config = ImageConfig(height=8, tiling="aspect", max_tiles=6, thumbnail=True)
    tiles = cut_tiles(Image.fromarray(numbered).convert("RGB"), (3, 2), config)
    assert [round(tile.mean()) for tile in tiles] == [0, 40, 80, 120, 160, 200, 100]


@pytest.mark.parametrize("size", [(90, 30), (30, 90), (9000, 3)])
def test_cropping_keeps_the_centre(size):
    picture = Image.new("RGB", size, "black")
    picture.paste("white", (size[0] // 4, 0, size[0] * 3 // 4, size[1]) if size[0] > size[1] else (0, 22, 30, 68))
    assert fit(picture, ImageConfig(height=8, resize="crop")).min() > 245


def test_a_crop_keeps_the_share_that_the_towers_processor_does_except_in_an_earlier_run():
    processor = {"do_center_crop": True, "size": {"shortest_edge": 16}, "crop_size": {"height": 14, "width": 14}}
    config = ImageConfig().replace(read_tower({"model_type": "dinov2"}, processor))
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 50, 3), np.uint8))
    np.testing.assert_array_equal(fit(picture, config), np.asarray(picture.resize((26, 16)))[1:15, 6:20])
    saved = migration.current_options({"format_version": 1, "model": {"image": {"resize": "crop"}}}, "config.yaml")
    command = migration.with_former_defaults(Config().replace({"init.image": ["tower"]}))
    assert saved["model"]["image"]["crop_share"] == command.flat(given=True)["model.image.crop_share"] == 1
