"""Which row each draw gets. Row r of step n is draw n * batch_size + r, and depends on no earlier draw."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from lmc.batch import Batch
from lmc.data.media.files import PlacedMedium
from lmc.data.records import Record
from lmc.data.sources.streams import Feed
from lmc.errors import RunError

PERIOD = 10_000  # A mixture keeps its proportions exactly over this many draws.


class Undecoded(NamedTuple):
    """Rows before they are collated."""

    batch: Batch
    media: Sequence[tuple[int, PlacedMedium]] = ()  # each with its row


class Rows(Protocol):
    """Numbered rows. Number -1 is a row of padding."""

    def __len__(self) -> int: ...

    def take(self, numbers: np.ndarray) -> Undecoded: ...


class Draws(ABC):
    """An endless sequence of training rows."""

    per_epoch: float | None = None

    @abstractmethod
    def take(self, draws: np.ndarray) -> Undecoded: ...

    def bookmark(self) -> Any:
        """A stream's position, as JSON, from which a new `Stream` resumes near the latest draw."""
        return None


def scramble(values: np.ndarray, key: np.ndarray | int) -> np.ndarray:
    """A keyed 64-bit hash (SplitMix64's finaliser), which unlike NumPy's generators is the same in every version."""
    x = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(key, np.uint64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def shuffled(draws: np.ndarray, count: int, seed: int) -> np.ndarray:
    """For each draw, a number below `count`. Every epoch of `count` draws is a new permutation.

    This is a Feistel network on the next power of two, applied again to values that land outside the range.
    """
    epochs, values = np.divmod(draws, count)
    keys, values = scramble(epochs, seed), values.astype(np.uint64)
    bits = max(2, (count - 1).bit_length())
    low, high = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    pending = np.arange(len(values))
    while len(pending):
        x, key = values[pending], keys[pending]
        for turn in range(6):
            right = x & np.uint64(2 ** int(low) - 1)
            x = (right << high) | ((x >> low) ^ (scramble(right, key + np.uint64(turn)) >> (np.uint64(64) - high)))
        values[pending] = x
        pending = pending[x >= count]
    return values.astype(np.int64)


class Epochs(Draws):
    """The same rows again and again: shuffled anew each time, or in order if there is no seed."""

    def __init__(self, rows: Rows, seed: int | None) -> None:
        self.rows, self.seed, self.per_epoch = rows, seed, len(rows)

    def take(self, draws: np.ndarray) -> Undecoded:
        count = len(self.rows)
        return self.rows.take(draws % count if self.seed is None else shuffled(draws, count, self.seed))


def gather(sources: Sequence[Rows | Draws], which: np.ndarray, numbers: np.ndarray) -> Undecoded:
    """Row i is row `numbers[i]` of source `which[i]`."""
    if len(sources) == 1:
        return sources[0].take(numbers)
    taken = [sources[index].take(numbers[which == index]) for index in np.unique(which)]
    order = np.argsort(which, kind="stable")  # where each row goes, source by source
    firsts = np.cumsum([0, *(len(own.batch.tokens) for own in taken[:-1])])
    media = [
        (order[first + row], medium) for first, own in zip(firsts, taken, strict=True) for row, medium in own.media
    ]
    leaves = zip(*(own.batch[:5] for own in taken), strict=True)
    return Undecoded(Batch(*(np.concatenate(leaf)[np.argsort(order)] for leaf in leaves)), media)


class Mixture(Draws):
    """Sources interleaved evenly, each giving a share of the rows in proportion to its weight.

    The pattern begins at its place `phase`, so that lanes do not all draw from one source at once.
    """

    def __init__(self, sources: Sequence[Draws], weights: Sequence[float], phase: int = 0) -> None:
        self.sources = sources
        self.counts = np.diff(np.round(np.cumsum([0, *weights]) / sum(weights) * PERIOD)).astype(np.int64)
        ranks = np.concatenate([np.arange(count) for count in self.counts])
        which = np.repeat(np.arange(len(sources)), self.counts)
        order = np.argsort((ranks + 0.5) / self.counts[which], kind="stable")
        self.which, self.ranks = np.roll(which[order], -phase), np.empty_like(ranks)
        self.ranks[np.argsort(self.which, kind="stable")] = ranks
        if all(source.per_epoch for source in sources):
            self.per_epoch = sum(source.per_epoch or 0 for source in sources)

    def take(self, draws: np.ndarray) -> Undecoded:
        periods, slots = np.divmod(draws, PERIOD)
        which = self.which[slots]
        return gather(self.sources, which, periods * self.counts[which] + self.ranks[slots])

    def bookmark(self) -> Any:
        bookmarks = [source.bookmark() for source in self.sources]
        return bookmarks if any(bookmarks) else None


class Stream(Draws):
    """Each buffer of records becomes rows, which are shuffled among themselves. At its end the feed starts again.

    A bookmark only spares reading again: it holds the position of a buffer and the number of its first draw.
    """

    def __init__(
        self, feed: Feed, size: int, to_rows: Callable[[list[Record]], Rows], seed: int | None, bookmark: Any
    ) -> None:
        self.feed, self.size, self.to_rows, self.seed = feed, size, to_rows, seed
        self._seek(bookmark)

    def bookmark(self) -> Any:
        return self.mark

    def _seek(self, bookmark: Any) -> None:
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
                fix = ". Begin a run with fewer data.stream_lanes" * (self.feed.records.step > 1)
                raise RunError(f"{self.feed.name} no longer has anything to train on{fix}")
            place = None

    def take(self, draws: np.ndarray) -> Undecoded:
        if draws.min() < self.mark["draw"]:
            self._seek(None)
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
