"""A picture of a batch: what the encoders are given, beside the text and what is trained."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lmc.batch import Batch
from lmc.data.example import Span
from lmc.data.report import read_row
from lmc.data.tokenizers import Tokenizer
from lmc.errors import import_extra

WIDTH, MEDIA_WIDTH, MARGIN, SIDE, GAP, LINE = 1200, 500, 16, 96, 4, 20  # pixels
MAX_ROWS, MAX_SEGMENTS, MAX_SLOTS, MAX_LINES = 16, 8, 20, 24
COLOURS = {"trained": "#7fd69a", "image": "#8fb8f0", "video": "#c9a6ee", "audio": "#f5bf7f", "other text": "#d5d5d5"}


class _Page:
    """Drawing goes down the page, which is made when its height is known."""

    def __init__(self) -> None:
        fonts = Path(import_extra("matplotlib", "media").get_data_path(), "fonts", "ttf")
        self.font = import_extra("PIL.ImageFont", "media").truetype(str(fonts / "DejaVuSansMono.ttf"), 14)
        self.letter = self.font.getlength("m")
        self.texts: list[tuple[float, int, str, str | None]] = []
        self.pictures: list[tuple[Any, tuple[int, int]]] = []

    def write(self, x: float, y: int, text: str, colour: str | None = None) -> float:
        self.texts.append((x, y, text, colour))
        return x + self.letter * len(text)

    def png(self, height: int) -> bytes:
        page = import_extra("PIL.Image", "media").new("RGB", (WIDTH, height), "white")
        pen = import_extra("PIL.ImageDraw", "media").Draw(page)
        for picture, corner in self.pictures:
            page.paste(picture, corner)
        for x, y, text, colour in self.texts:
            if colour:
                pen.rectangle((x, y - 1, x + self.letter * len(text), y + LINE - 3), colour)
            pen.text((x, y), text, "black", self.font)
        page.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()


def draw_batch(batch: Batch, rows: Sequence[int], tokenizer: Tokenizer, slot_tokens: dict[str, int]) -> bytes:
    """A PNG of these rows. Each has a bar of all its tokens, and then a line for each of its records."""
    page, x = _Page(), float(MARGIN)
    for name, colour in COLOURS.items():
        x = page.write(x, MARGIN, f" {name} ", colour) + 8
    y = MARGIN + 2 * LINE
    for row in rows[:MAX_ROWS]:
        segments = batch.segments[row]
        counts = f"{(batch.weights[row] > 0).sum():,} targets, {(segments == 0).sum():,} padding"
        more = f"; the first {MAX_SEGMENTS} of {segments.max()} records" if segments.max() > MAX_SEGMENTS else ""
        page.write(MARGIN, y, f"Row {row + 1}: {len(segments):,} tokens, {counts}{more}")
        page.pictures.append((_bar(batch, row), (MARGIN, y + LINE)))
        y += 2 * LINE + GAP
        numbers = np.unique(segments[segments > 0])[:MAX_SEGMENTS]
        for number, spans in zip(numbers, read_row(batch, row, tokenizer), strict=False):
            slots = _slots(batch, row, segments == number, slot_tokens)
            y = max(_place_slots(page, list(slots), y), _place_text(page, spans, y)) + 3 * GAP
        y += LINE
    return page.png(y)


def _bar(batch: Batch, row: int) -> Any:
    """The row from left to right, with a line where each record starts."""
    pillow, names = import_extra("PIL.Image", "media"), list(COLOURS)
    shades = np.where(batch.weights[row] > 0, names.index("trained"), names.index("other text"))
    for kind, media in (batch.media or {}).items():
        shades[media.index[row] >= 0] = names.index(kind)
    shades[batch.segments[row] == 0] = len(names)
    tokens = np.arange(WIDTH - 2 * MARGIN) * len(shades) // (WIDTH - 2 * MARGIN)
    palette = [import_extra("PIL.ImageColor", "media").getrgb(colour) for colour in (*COLOURS.values(), "#f6f6f6")]
    line = np.array(palette, np.uint8)[shades[tokens]]
    line[np.diff(batch.segments[row][tokens], prepend=0) != 0] = 0
    return pillow.fromarray(np.tile(line, (LINE - 6, 1, 1)))


def _slots(batch: Batch, row: int, inside: np.ndarray, slot_tokens: dict[str, int]) -> Iterator[Any]:
    """The slots that a record's tokens point to, in reading order. Low pitches are at a spectrogram's foot."""
    pillow, found = import_extra("PIL.Image", "media"), dict[int, tuple[str, np.ndarray]]()
    for kind, media in (batch.media or {}).items():
        places = np.flatnonzero(inside & (media.index[row] >= 0))
        slots, firsts = np.unique(media.index[row, places] // slot_tokens[kind], return_index=True)
        found |= {places[first]: (kind, media.slots[row, slot]) for slot, first in zip(slots, firsts, strict=True)}
    for kind, content in (found[place] for place in sorted(found)[:MAX_SLOTS]):
        if kind == "audio":
            shades = import_extra("matplotlib", "media").colormaps["magma"]((content.T[::-1] - content.max()) / 2 + 1)
            yield pillow.fromarray((shades[..., :3] * 255).astype(np.uint8)).resize((2 * SIDE + GAP, SIDE))
        else:
            yield pillow.fromarray(content).resize((min(4 * SIDE, SIDE * content.shape[1] // len(content) + 1), SIDE))


def _place_slots(page: _Page, pictures: Sequence[Any], y: int) -> int:
    x = 0
    for picture in pictures:
        if x + picture.width > MEDIA_WIDTH + GAP:
            x, y = 0, y + SIDE + GAP
        page.pictures.append((picture, (MARGIN + x, y)))
        x += picture.width + GAP
    return y + SIDE * bool(pictures)


def _place_text(page: _Page, spans: Sequence[Span], y: int) -> int:
    left = 2 * MARGIN + MEDIA_WIDTH + GAP
    columns, line, column = int((WIDTH - MARGIN - left) // page.letter), 0, 0
    for span in spans:
        colour = COLOURS["trained"] if span.trained else span.medium and COLOURS[span.medium.kind]
        for piece in span.text.replace("\n", "↵\n").split("\n"):
            text = "".join(letter if letter.isprintable() else "\ufffd" for letter in piece)
            while text:
                part, text = text[: columns - column], text[columns - column :]
                if line == MAX_LINES:
                    page.write(left, y + line * LINE, "…")
                    return y + (line + 1) * LINE
                page.write(left + column * page.letter, y + line * LINE, part, colour)
                column += len(part)
                if column == columns or (not text and part.endswith("↵")):
                    line, column = line + 1, 0
    return y + (line + bool(column)) * LINE
