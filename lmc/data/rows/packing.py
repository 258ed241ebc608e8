"""Rows of whole records. A record of n tokens takes n - 1 places, as its last token is only a target."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from operator import gt, sub
from typing import Any

import numpy as np

from lmc.batch import Batch
from lmc.data.cache import ArrayChunk, Arrays, read
from lmc.data.media.files import KINDS, PlacedMedium
from lmc.data.rows.order import Undecoded, shuffled


def pack(sizes: Sequence[int], capacity: int, needs: Any = None, slots: Sequence[int] = ()) -> list[list[int]]:
    """Indices of the sizes, in packs. Each pack keeps taking the largest item that still fits.

    With `needs`, a row of numbers for each item, a pack's totals must also stay within `slots`.
    """
    waiting: dict[tuple[int, ...], list[int]] = {}
    for index in reversed(range(len(sizes))):
        waiting.setdefault((sizes[index], *(() if needs is None else needs[index])), []).append(index)
    distinct, packs = sorted(waiting), []
    for item in distinct:
        if any(map(gt, item, (capacity, *slots))):
            raise ValueError(f"an item of {item[0]} cannot fit in {capacity}")
    while distinct:
        room, chosen, place = (capacity, *slots), [], len(distinct)
        while place := bisect_left(distinct, (room[0] + 1,), hi=place):
            if not any(map(gt, item := distinct[place - 1], room)):
                chosen.append(waiting[item].pop())
                room = tuple(map(sub, room, item))
                if waiting[item]:
                    continue
                del distinct[place - 1]
            place -= 1
        packs.append(chosen)
    return packs


def _ranks(counts: np.ndarray) -> np.ndarray:
    """0 to count - 1 for each count, joined."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def plan_rows(
    ends: np.ndarray, width: int, buffer: int, seed: int | None, needs: Any, slots: Sequence[int]
) -> Iterator[ArrayChunk]:
    """Lay records out in rows: packed `buffer` at a time, or with no buffer one to a row.

    The plan lists the `starts` and `sizes` of pieces, row by row, and the `bounds` between rows. A piece is a record,
    or part of a document too long for a row. A seed shuffles the records first, so that a sorted file packs well.
    `needs` has a row for each record, as in `pack`.
    """
    yield {"bounds": np.zeros(1, np.int64)}
    starts = sizes = np.empty(0, np.int64)
    placed, step = 0, buffer or 2**16
    for first in range(0, len(ends), step):
        records = np.arange(first, min(first + step, len(ends)))
        records = shuffled(records, len(ends), seed) if buffer and seed is not None else records
        begin, stop = np.where(records > 0, ends[records - 1], 0), ends[records] - 1
        counts = -((begin - stop) // width)
        new = np.repeat(begin, counts) + _ranks(counts) * width
        starts, sizes = np.append(starts, new), np.append(sizes, np.minimum(width, np.repeat(stop, counts) - new))
        own = None if needs is None else needs[np.searchsorted(ends, starts, "right")].tolist()
        packs = pack(sizes.tolist(), width, own, slots) if buffer else [[index] for index in range(len(sizes))]
        # A buffer's last pack holds its leftovers, which wait for the next buffer's records to fill the row.
        held = packs.pop() if buffer and first + step < len(ends) else []
        order = [index for chosen in packs for index in chosen]
        bounds = placed + np.cumsum([len(chosen) for chosen in packs], dtype=np.int64)
        yield {"starts": starts[order], "sizes": sizes[order], "bounds": bounds}
        starts, sizes, placed = starts[held], sizes[held], placed + len(order)


def plan_pairs(
    ends: np.ndarray, width: int, buffer: int, seed: int | None, needs: Any, slots: Sequence[int]
) -> Iterator[ArrayChunk]:
    """As `plan_rows`, for records that go two by two. Each pair is placed as if it were one record."""
    begins = np.concatenate([[0], ends[:-1]]).reshape(-1, 2)
    sizes = ends.reshape(-1, 2) - begins - 1
    joined = np.cumsum(sizes.sum(1) + 1)
    needs = None if needs is None else needs[0::2] + needs[1::2]
    for part in plan_rows(joined, width, buffer, seed, needs, slots):
        pairs = np.searchsorted(joined, part.get("starts", []), "right")
        yield {"starts": begins[pairs].ravel(), "sizes": sizes[pairs].ravel(), "bounds": 2 * part["bounds"]}


class Packs:
    """The rows of a plan. Each piece is a segment of its own, with positions from 0."""

    def __init__(
        self, records: Arrays, plan: Arrays, width: int, unpack: Callable[[np.ndarray], list[PlacedMedium]]
    ) -> None:
        self.records, self.width, self._unpack = records.named, width, unpack
        self.starts, self.sizes, self.bounds = (plan.named[name] for name in ("starts", "sizes", "bounds"))
        self._media_bounds = np.concatenate([[0], np.cumsum(self.records.get("media_sizes", [0]))])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def real_share(self) -> float:
        """How much of the rows is not padding."""
        return float(self.sizes.sum() / (len(self) * self.width))

    @property
    def most_slots(self) -> np.ndarray:
        """For each kind of medium, what the fullest row needs."""
        if "slots" not in self.records:
            return np.zeros(len(KINDS), int)
        owners = np.searchsorted(self.records["ends"], self.starts, "right")
        return np.add.reduceat(self.records["slots"].reshape(-1, len(KINDS))[owners], self.bounds[:-1]).max(0)

    def _media(self, row: int, number: int) -> Iterator[tuple[int, PlacedMedium]]:
        column = 0
        for piece in range(self.bounds[number], self.bounds[number + 1]):
            record = np.searchsorted(self.records["ends"], self.starts[piece], "right")
            packed = read(self.records["media"], slice(*self._media_bounds[record : record + 2]))
            yield from ((row, medium.moved(column)) for medium in self._unpack(packed))
            column += int(self.sizes[piece])

    def take(self, numbers: np.ndarray) -> Undecoded:
        counts = np.where(numbers < 0, 0, self.bounds[numbers + 1] - self.bounds[numbers])
        pieces = np.repeat(self.bounds[numbers], counts) + _ranks(counts)
        sizes = self.sizes[pieces]
        positions = _ranks(sizes)
        index = np.repeat(self.starts[pieces], sizes) + positions
        filled = np.bincount(np.repeat(np.arange(len(numbers)), counts), sizes, len(numbers))
        real = np.arange(self.width) < filled[:, None]

        def rows(values: Any, dtype: type = np.int32) -> np.ndarray:
            array: np.ndarray = np.zeros(real.shape, dtype)
            array[real] = values
            return array

        batch = Batch(
            tokens=rows(self.records["tokens"][index]),
            targets=rows(read(self.records["tokens"], index + 1)),
            weights=rows(read(self.records["trained"], index + 1) if "trained" in self.records else 1, np.float32),
            positions=rows(positions),
            segments=rows(np.repeat(_ranks(counts) + 1, sizes)),
        )
        with_media = np.flatnonzero(counts).tolist() if "media" in self.records else []
        return Undecoded(batch, [placed for row in with_media for placed in self._media(row, numbers[row])])
