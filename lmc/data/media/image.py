"""Decoding pictures as a viewer shows them, and fitting them to tiles."""

import math
import warnings
from typing import IO, Any

import numpy as np

from lmc.config.media import ImageConfig
from lmc.data.media.files import Limits
from lmc.data.records import BadRecord
from lmc.errors import import_extra

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
BACKGROUND = "white"
ORIENTATION = 0x0112  # the EXIF tag; from 5 up, it swaps width and height
LONGEST_SIDE = 2**20  # Scaling takes memory for each column and row, far more than for each pixel.
Size = tuple[int, int]  # width and height, or columns and rows


def _open(stream: IO[bytes], limits: Limits) -> Any:
    """The picture, of which only the header has been read."""
    pillow = import_extra("PIL.Image", "media")
    try:
        picture = pillow.open(stream, formats=FORMATS)
    except pillow.UnidentifiedImageError:
        raise BadRecord("it is damaged, or is not JPEG, PNG, WebP, GIF, BMP or TIFF") from None
    except pillow.DecompressionBombError:
        limits.check(math.inf, "pixels")
    limits.check(picture.width * picture.height, "pixels")
    if max(picture.size) > LONGEST_SIDE:
        raise BadRecord(f"it is {picture.width:,} x {picture.height:,} pixels, and a side may have {LONGEST_SIDE:,}")
    return picture


def image_size(stream: IO[bytes], limits: Limits, *, upright: bool) -> Size:
    """A picture's size. Finding it `upright` costs more, as a PNG may keep its orientation after its pixels."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Image size")  # Pillow's own, looser limit
        picture = _open(stream, limits)
    if upright and picture.getexif().get(ORIENTATION) in (5, 6, 7, 8) and picture.format != "TIFF":
        return picture.height, picture.width
    return picture.width, picture.height


def decode_image(stream: IO[bytes], limits: Limits) -> Any:
    """The first frame, upright, as 8-bit RGB, and on white where it was transparent."""
    pillow = import_extra("PIL.Image", "media")
    picture = import_extra("PIL.ImageOps", "media").exif_transpose(_open(stream, limits))
    if picture.mode[0] in "IF":  # Pillow would clip these to 255 rather than scale them.
        values = np.nan_to_num(np.asarray(picture, np.float32)) / (1 if picture.mode == "F" else 65535)
        picture = pillow.fromarray(np.rint(values.clip(0, 1) * 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = pillow.alpha_composite(pillow.new("RGBA", picture.size, BACKGROUND), picture.convert("RGBA"))
    return picture.convert("RGB")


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
    return picture.resize(size, import_extra("PIL.Image", "media").Resampling[config.resample.upper()])


def fit(picture: Any, config: ImageConfig) -> np.ndarray:
    """A whole picture as one tile, uint8 [height, width, 3]."""
    height, width = config.shape
    if config.resize == "stretch":
        return np.asarray(_resized(picture, (width, height), config))
    if max(picture.size) > 32 * min(picture.size):  # Scaling a sliver whole, only to crop it, could take gigabytes.
        spare = [max(0, length - 32 * min(picture.size)) // 2 for length in picture.size]
        picture = picture.crop((spare[0], spare[1], picture.width - spare[0], picture.height - spare[1]))
    if picture.width * height > picture.height * width:
        cover = picture.width * height // picture.height, height
    else:
        cover = width, picture.height * width // picture.width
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
