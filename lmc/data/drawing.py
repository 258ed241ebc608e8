"""A picture of a batch: what the encoders are given, beside the text and what is trained."""

import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import matplotlib
import numpy as np

from lmc.batch import Batch
from lmc.data.report import read_row
from lmc.data.tokenizers import Tokenizer
from lmc.errors import import_extra

Image, ImageDraw, ImageFont = (import_extra(f"PIL.{name}", "media") for name in ("Image", "ImageDraw", "ImageFont"))
FONT = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSansMono.ttf"), 14)
WIDTH, MEDIA_WIDTH, MARGIN, SIDE, GAP, LINE, LETTER = 1168, 520, 16, 96, 4, 20, 9  # pixels
MAX_ROWS, MAX_SEGMENTS, MAX_SLOTS, MAX_LINES = 16, 8, 20, 24
COLOURS = {"trained": (127, 214, 154), "image": (143, 184, 240), "video": (201, 166, 238), "audio": (245, 191, 127)}


def draw_batch(batch: Batch, rows: Sequence[int], tokenizer: Tokenizer, slot_tokens: dict[str, int]) -> bytes:
    """A PNG of these rows. Each has a bar of all its tokens, and then a line for each of its records."""
    strips = [_text([(f" {name} ", name) for name in COLOURS], WIDTH)]
    for row in rows[:MAX_ROWS]:
        segments = batch.segments[row]
        counts = f"{(batch.weights[row] > 0).sum():,} targets, {(segments == 0).sum():,} padding"
        more = f"; the first {MAX_SEGMENTS} of {segments.max()} records" if segments.max() > MAX_SEGMENTS else ""
        strips += [_text([(f"Row {row + 1}: {len(segments):,} tokens, {counts}{more}", "")], WIDTH), _bar(batch, row)]
        numbers = np.unique(segments[segments > 0])[:MAX_SEGMENTS]
        for number, spans in zip(numbers, read_row(batch, row, tokenizer), strict=False):
            pieces = [(span.text, span.medium.kind if span.medium else "trained" * span.trained) for span in spans]
            sides = _flow(_slots(batch, row, segments == number, slot_tokens)), _text(pieces, WIDTH - MEDIA_WIDTH)
            strips.append(np.hstack([_padded(side, (0, max(map(len, sides)) - len(side)), 0) for side in sides]))
    page, buffer = np.vstack([_padded(strip, (GAP, 2 * GAP), MARGIN) for strip in strips]), io.BytesIO()
    Image.fromarray(page).save(buffer, "PNG")
    return buffer.getvalue()


def _padded(pixels: np.ndarray, above_and_below: tuple[int, int], sides: int) -> np.ndarray:
    return np.pad(pixels, [above_and_below, (sides, sides), (0, 0)], constant_values=255)


def _bar(batch: Batch, row: int) -> np.ndarray:
    """The row from left to right, with a black line where each record starts."""
    colours = np.where(batch.weights[row, :, None] > 0, COLOURS["trained"], 213)
    for kind, media in (batch.media or {}).items():
        colours[media.index[row] >= 0] = COLOURS[kind]
    colours[batch.segments[row] == 0] = 246
    tokens = np.arange(WIDTH) * len(colours) // WIDTH
    line = colours[tokens].astype(np.uint8)
    line[np.diff(batch.segments[row][tokens], prepend=0) != 0] = 0
    return np.tile(line, (LINE - 6, 1, 1))


def _slots(batch: Batch, row: int, inside: np.ndarray, slot_tokens: dict[str, int]) -> Iterator[np.ndarray]:
    """The slots that a record's tokens point to, in reading order. Low pitches are at a spectrogram's foot."""
    found: dict[int, tuple[str, np.ndarray]] = {}
    for kind, media in (batch.media or {}).items():
        places = np.flatnonzero(inside & (media.index[row] >= 0))
        slots, firsts = np.unique(media.index[row, places] // slot_tokens[kind], return_index=True)
        found |= {places[first]: (kind, media.slots[row, slot]) for slot, first in zip(slots, firsts, strict=True)}
    for kind, content in (found[place] for place in sorted(found)[:MAX_SLOTS]):
        width = 2 * SIDE + GAP if kind == "audio" else min(4 * SIDE, SIDE * content.shape[1] // len(content) + 1)
        if kind == "audio":
            content = matplotlib.colormaps["magma"]((content.T[::-1] - content.max()) / 2 + 1, bytes=True)[..., :3]
        yield np.asarray(Image.fromarray(content).resize((width, SIDE)))


def _flow(pictures: Iterable[np.ndarray]) -> np.ndarray:
    page, x, y = np.full((MAX_SLOTS * (SIDE + GAP), MEDIA_WIDTH, 3), 255, np.uint8), 0, 0
    for picture in pictures:
        if x + picture.shape[1] > MEDIA_WIDTH - MARGIN:
            x, y = 0, y + SIDE + GAP
        page[y : y + SIDE, x : x + picture.shape[1]] = picture
        x += picture.shape[1] + GAP
    return page[: y + SIDE if x else 0]


def _text(pieces: Iterable[tuple[str, str]], width: int) -> np.ndarray:
    """Each piece on the colour that it names, if any."""
    page, x, y = Image.new("RGB", (width, (MAX_LINES + 1) * LINE), "white"), 0, 0
    pen = ImageDraw.Draw(page)
    for letter, colour in ((letter, COLOURS.get(name, "white")) for text, name in pieces for letter in text):
        if x + LETTER > width:
            x, y = 0, y + LINE
        if y == MAX_LINES * LINE:
            pen.text((x, y), "…", "black", FONT)
            break
        pen.rectangle((x, y, x + LETTER, y + LINE - 3), colour)
        pen.text((x, y), letter if letter.isprintable() else "↵" if letter == "\n" else "\ufffd", "black", FONT)
        x = width if letter == "\n" else x + LETTER
    return np.asarray(page)[: y + LINE]
