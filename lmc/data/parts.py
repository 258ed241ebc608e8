"""A split as it is stored, before any tokenizer sees it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, AnyStr, Literal

from lmc.data.cache import Cache

Kind = Literal["text", "documents", "chat", "tasks"]


@dataclass(frozen=True)
class Part:
    name: str  # for messages
    key: Any  # JSON that changes whenever the contents do, and not when they move
    read: Callable[[], Iterator[Any]]  # chunks of a text, or else records
    kind: Kind = "text"
    stream: Any = None  # for a stream, the feed that training reads; `read` then gives only its start

    @staticmethod
    def of_files(
        paths: Sequence[Path], how: Any, cache: Cache, read: Callable[[], Iterator[Any]], kind: Kind = "text"
    ) -> "Part":
        """Files that are read in the manner named by `how`."""
        others = f"{len(paths) - 1:,} more" if paths[3:] else " and ".join(path.name for path in paths[1:])
        name = f"{paths[0]} and {others}" if others else str(paths[0])
        return Part(name, [cache.digest(paths), how], read, kind)


def between(chunks: Iterable[AnyStr], start: int, stop: int) -> Iterator[AnyStr]:
    """A slice of a text that comes in chunks."""
    offset = 0
    for chunk in chunks:
        if offset >= stop:
            return
        if piece := chunk[max(0, start - offset) : stop - offset]:
            yield piece
        offset += len(chunk)


def hold_out(part: Part, cache: Cache, *, at_space: bool = False) -> dict[str, Part]:
    """Nine tenths to train on and the last to validate, by characters or records, so that all tokenizers agree.

    With `at_space`, the cut moves on to the end of a word.
    """

    def measure() -> tuple[int, int]:
        size = sum(len(item) if part.kind == "text" else 1 for item in part.read())
        cut = size * 9 // 10
        for chunk in between(part.read(), cut, size) if at_space else ():
            if space := re.search(r"\s", chunk):
                return cut + space.end(), size
            cut += len(chunk)
        return cut, size

    def piece(label: str, start: int, stop: int) -> Part:
        take: Any = between if part.kind == "text" else islice
        key = [part.key, start, stop]
        return replace(part, name=f"the {label} of {part.name}", key=key, read=lambda: take(part.read(), start, stop))

    cut, size = cache.value(["tenths", part.key, at_space], measure)
    return {"train": piece("first nine tenths", 0, cut), "valid": piece("last tenth", cut, size)}
