"""Training rows from records that can only be read in order."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lmc.data.records import Record
from lmc.data.rows.order import Draws, Rows, Undecoded, gather, shuffled
from lmc.data.sources.streams import Feed
from lmc.errors import RunError


class Stream(Draws):
    """Each buffer of records becomes rows, which are shuffled among themselves. At its end the feed starts again.

    A draw's row does not depend on earlier draws, so a bookmark only spares reading again: it holds the position of a
    buffer and the number of its first draw. Every host reads the same stream and takes its own rows from it.
    """

    def __init__(self, feed: Feed, size: int, to_rows: Callable[[list[Record]], Rows], seed: int | None) -> None:
        self.feed, self.size, self.to_rows, self.seed = feed, size, to_rows, seed
        self.seek(None)

    def bookmark(self) -> Any:
        return self.mark

    def seek(self, bookmark: Any) -> None:
        self.mark = bookmark or {"draw": 0, "place": None}
        self.rows: Rows | tuple[()] = ()
        self.buffers = self._buffers(**self.mark)

    def _buffers(self, draw: int, place: Any) -> Iterator[tuple[dict[str, Any], Rows]]:
        while True:
            empty_pass = place is None
            for records, after in self.feed.buffers(self.size, place):
                if len(rows := self.to_rows(records)):
                    yield {"draw": draw, "place": place}, rows
                    draw, empty_pass = draw + len(rows), False
                place = after
            if empty_pass:
                raise RunError(f"{self.feed.name} no longer has anything to train on")
            place = None

    def take(self, draws: np.ndarray) -> Undecoded:
        if draws.min() < self.mark["draw"]:
            self.seek(None)
        sources: list[Any] = []
        which, numbers = np.empty_like(draws), np.empty_like(draws)
        for index in np.argsort(draws):
            while draws[index] >= self.mark["draw"] + len(self.rows):
                self.mark, self.rows = next(self.buffers)
            if not sources or sources[-1][1] is not self.rows:
                sources.append((self.mark["draw"], self.rows))
            which[index], numbers[index] = len(sources) - 1, draws[index] - self.mark["draw"]
        for index, (first, rows) in enumerate(sources if self.seed is not None else ()):
            seed = (first << 32 | (self.seed or 0)) % 2**64
            numbers[which == index] = shuffled(numbers[which == index], len(rows), seed)
        return gather([rows for _, rows in sources], which, numbers)
