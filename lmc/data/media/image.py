"""Decoding pictures as a viewer shows them, and fitting them to tiles."""

import math
import warnings
from collections.abc import Sequence
from functools import cache
from typing import IO, Any

import numpy as np

from lmc.config.media import ImageConfig
from lmc.data.media.files import Limits
from lmc.data.records import BadRecord
from lmc.errors import import_extra

# Pillow hands these to Ghostscript or another program, or only names them. An IPTC file may wrap any of them.
NOT_OPENED = ("EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG")
ANIMATED = ("WEBP", "PNG", "AVIF", "TIFF")  # FFmpeg reads GIF, but not all of these.
BACKGROUND = "white"
ORIENTATION = 0x0112  # the EXIF tag; from 5 up, it swaps width and height
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
TURNS |= {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
BITS_PER_SAMPLE = 258  # the TIFF tag
LONGEST_SIDE = 2**20  # Scaling takes memory for each column and row, far more than for each pixel.
Size = tuple[int, int]  # width and height, or columns and rows


@cache
def _pillow() -> Any:
    pillow, png = import_extra("PIL.Image", "media"), import_extra("PIL.PngImagePlugin", "media")
    pillow.preinit()  # The usual formats are tried first.
    pillow.init()
    # Editors leave megabytes of history in one chunk. Pillow's limit on all of a file's text still holds.
    vars(png)["MAX_TEXT_CHUNK"] = png.MAX_TEXT_MEMORY
    warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")  # of faults in EXIF
    return pillow


def _open(stream: IO[bytes], limits: Limits, formats: Sequence[str] = ()) -> Any:
    """The picture, of which only the header has been read. None if it is in none of the `formats` that are given."""
    pillow = _pillow()
    allowed = [name for name in pillow.ID if (name in formats if formats else name not in NOT_OPENED)]
    try:
        picture = pillow.open(stream, formats=allowed)
    except pillow.UnidentifiedImageError:
        if formats:
            return None
        raise BadRecord("it is damaged, or is not JPEG, PNG or another format that Pillow reads by itself") from None
    except pillow.DecompressionBombError:
        limits.check(math.inf, "pixels")
    limits.check(picture.width * picture.height, "pixels")
    if max(picture.size) > LONGEST_SIDE:
        raise BadRecord(f"it is {picture.width:,} x {picture.height:,} pixels, and a side may have {LONGEST_SIDE:,}")
    return picture


def open_animation(stream: IO[bytes], limits: Limits) -> Any:
    """A picture that is given as a video, or None if the file is for FFmpeg."""
    return _open(stream, limits, ANIMATED)


def _orientation(picture: Any) -> int:
    """As in a viewer, EXIF that cannot be read turns nothing. Pillow turns a TIFF file itself."""
    try:
        return 1 if picture.format == "TIFF" else int(picture.getexif().get(ORIENTATION, 1))
    except Exception:  # Its parser raises many types of error.
        return 1


def image_size(stream: IO[bytes], limits: Limits, *, upright: bool) -> Size:
    """A picture's size. Finding it `upright` costs more, as a PNG may keep its orientation after its pixels."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Image size")  # Pillow's own, looser limit
        picture = _open(stream, limits)
    if upright and _orientation(picture) in (5, 6, 7, 8):
        return picture.height, picture.width
    return picture.width, picture.height


def decode_image(stream: IO[bytes], limits: Limits) -> Any:
    """The first frame, as it is shown."""
    picture = _open(stream, limits)
    if picture.format != "PNG" or "transparency" not in picture.info:
        return as_shown(picture)
    # A PNG names its transparent colour at the file's own depth, which Pillow compares with values of 8 bits.
    stored = picture.tile[0][3]
    if stored in ("L;2", "L;4"):
        picture.info["transparency"] *= 85 if stored == "L;2" else 17
    if stored == "RGB;16B":
        high = np.asarray(picture, np.uint16)
        low = _open(stream, limits)
        low.tile = [low.tile[0]._replace(args="RGB;16L")]
        opaque = (high * 256 + np.asarray(low) != picture.info.pop("transparency")).any(-1)
        picture.putalpha(_pillow().fromarray(opaque))
    return as_shown(picture)


def as_shown(picture: Any) -> Any:
    """Upright, as 8-bit RGB, and on white where it was transparent."""
    picture.load()
    turn = TURNS.get(_orientation(picture))
    picture = on_white(_eight_bits(picture) if picture.mode[0] in "IF" else picture)
    return picture.transpose(_pillow().Transpose[turn]) if turn else picture


def on_white(picture: Any) -> Any:
    if picture.has_transparency_data:
        picture = _pillow().alpha_composite(_pillow().new("RGBA", picture.size, BACKGROUND), picture.convert("RGBA"))
    return picture.convert("RGB")


def _eight_bits(picture: Any) -> Any:
    """Deeper grey, which Pillow would clip to 255, scaled by the depth that its file states."""
    stored = np.nan_to_num(np.asarray(picture, np.float32))
    bits = picture.tag_v2[BITS_PER_SAMPLE][0] if picture.format == "TIFF" else 16
    if bits == 32:  # NumPy's usual integers, which say nothing of the range of their values
        bits = 8 if stored.max() < 2**8 else 16
    white = 1 if picture.mode == "F" else 2**bits - 1
    if stored.min() < -0.01 * white or stored.max() > 1.01 * white:
        raise BadRecord(
            f"its values run from {stored.min():g} to {stored.max():g}, where black is 0 and white is {white}: "
            "save it with 8 or 16 bits"
        )
    values = np.rint((stored / white).clip(0, 1) * 255).astype(np.uint8)
    values[stored == picture.info.get("transparency", np.nan)] = 255
    return _pillow().fromarray(values)


def _smolvlm_size(size: Size, side: int, max_tiles: int) -> Size:
    """SmolVLM first scales every picture, up or down, until its longer edge spans the most tiles."""
    longer = math.isqrt(max_tiles) * side
    ratio = size[0] / size[1]
    shorter = int(longer / ratio if ratio >= 1 else longer * ratio)
    shorter = max(1, shorter + shorter % 2)
    return (longer, shorter) if ratio >= 1 else (shorter, longer)


def choose_grid(size: Size, config: ImageConfig, max_tiles: int) -> Size:
    """The columns and rows of tiles for a picture of this size."""
    side, ratio, area = config.height, size[0] / size[1], size[0] * size[1]
    if config.tiling == "none":
        return 1, 1
    if config.tiling == "smolvlm":
        width, height = _smolvlm_size(size, side, max_tiles)
        if width >= height:  # rounded as transformers does, which can lose a pixel
            return width // side, max(1, math.ceil(int(width / (width / height)) / side))
        return max(1, math.ceil(int(height * (width / height)) / side)), height // side
    grids = [(c, count // c) for count in range(1, max_tiles + 1) for c in range(1, count + 1) if count % c == 0]
    if config.tiling == "area":

        def merit(grid: Size) -> float:
            stretch = grid[0] / grid[1] / ratio
            return min(grid[0] * grid[1] * side**2 / area, 0.6) * min(stretch, 1 / stretch)

        return max(grids, key=merit)
    nearest = min(abs(ratio - columns / rows) for columns, rows in grids)
    tied = [(columns, rows) for columns, rows in grids if abs(ratio - columns / rows) == nearest]
    return max((grid for grid in tied if 2 * area > side**2 * math.prod(grid)), key=math.prod, default=tied[0])


def tile_count(grid: Size, config: ImageConfig) -> int:
    return grid[0] * grid[1] + (config.thumbnail and grid != (1, 1))


def _resized(picture: Any, size: Size, config: ImageConfig) -> Any:
    return picture.resize(size, _pillow().Resampling[config.resample.upper()])


def fit(picture: Any, config: ImageConfig) -> np.ndarray:
    """A whole picture as one tile, uint8 [height, width, 3]."""
    height, width = config.shape
    if config.resize == "stretch":
        return np.asarray(_resized(picture, (width, height), config))
    if max(picture.size) > 32 * min(picture.size):  # Scaling a sliver whole, only to crop it, could take gigabytes.
        spare = [max(0, length - 32 * min(picture.size)) // 2 for length in picture.size]
        picture = picture.crop((spare[0], spare[1], picture.width - spare[0], picture.height - spare[1]))
    across, down = round(width / config.crop_share), round(height / config.crop_share)
    if picture.width * down > picture.height * across:
        cover = picture.width * down // picture.height, down
    else:
        cover = across, picture.height * across // picture.width
    left, top = (cover[0] - width) // 2, (cover[1] - height) // 2
    return np.asarray(_resized(picture, cover, config))[top : top + height, left : left + width]


def cut_tiles(picture: Any, grid: Size, config: ImageConfig) -> np.ndarray:
    """uint8 [tiles, height, width, 3], row by row, with any thumbnail last."""
    if config.tiling == "none":
        return fit(picture, config)[None]
    (columns, rows), side = grid, config.height
    if config.tiling == "smolvlm":
        picture = _resized(picture, _smolvlm_size(picture.size, side, max(grid) ** 2), config)
    whole = _resized(picture, (columns * side, rows * side), config)
    tiles = np.asarray(whole).reshape(rows, side, columns, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)
    if tile_count(grid, config) == len(tiles):
        return tiles
    return np.concatenate([tiles, fit(whole if config.tiling == "smolvlm" else picture, config)[None]])
