"""A shuffle under which each host reads large blocks, and few of them, yet no row depends on the number of hosts.

Each epoch shuffles the blocks, and takes them a group at a time. A group's rows are dealt out in runs, one run to each
column: the draws that are the same row of successive batches. A column then shuffles its own run. So a batch has rows
from all through the group, while a host, which holds some columns, needs only their blocks.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np

from lmc.data.rows.order import PERIOD, Draws, Mixture, Undecoded, gather, shuffled


class Blocks(Protocol):
    """Rows that lie in numbered blocks."""

    count: int
    regular: bool  # whether the number of a block's rows is known without reading

    def sizes(self, blocks: np.ndarray) -> np.ndarray:
        """The rows in each."""

    def request(self, blocks: Iterable[int]) -> None:
        """Start to read them."""

    def take(self, blocks: np.ndarray, rows: np.ndarray, epochs: np.ndarray) -> Undecoded: ...


class Group(NamedTuple):
    blocks: np.ndarray
    bounds: np.ndarray  # between the blocks' rows
    requested: np.ndarray  # for each column, whether its blocks have been asked for


class BlockOrder(Draws):
    """With no seed, rows come as they lie.

    Where blocks are not regular, a draw's group follows from the sizes of all earlier groups. A bookmark lists those
    that are known, so that resuming need not plan them again. It counts only under the same `key`.
    """

    def __init__(self, blocks: Blocks, per_group: int, columns: int, seed: int | None, key: str, bookmark: Any) -> None:
        self.blocks, self.columns, self.seed, self.key = blocks, columns, seed, key
        self.groups = -(-blocks.count // per_group)  # in an epoch
        self._group: Callable[[int], Group] = lru_cache(maxsize=4)(self._make_group)
        if blocks.regular or self.groups == 1:
            # A shorter last block stays last, so every epoch has groups of the same sizes.
            sizes = np.add.reduceat(blocks.sizes(np.arange(blocks.count)), self._first_block(np.arange(self.groups)))
            self._repeats, self._sizes = True, tuple(sizes.tolist())
        else:
            self._repeats, self._sizes = False, tuple(bookmark["groups"] if bookmark and bookmark["key"] == key else ())
        self._firsts = np.cumsum([0, *self._sizes])

    def bookmark(self) -> Any:
        return None if self._repeats else {"key": self.key, "groups": self._sizes}

    def _first_block(self, group: Any) -> Any:
        return group * self.blocks.count // self.groups

    def _make_group(self, number: int) -> Group:
        epoch, group = divmod(number, self.groups)
        blocks, last = np.arange(self._first_block(group), self._first_block(group + 1)), self.blocks.count - 1
        if self.seed is not None and last:
            blocks = np.where(blocks < last, shuffled(epoch * last + blocks % last, last, self.seed), last)
        return Group(blocks, np.cumsum([0, *self.blocks.sizes(blocks)]), np.zeros(self.columns, bool))

    def _locate(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each draw's group, counted through all epochs, and that group's first draw."""
        while not self._repeats and self._firsts[-1] <= draws.max():
            self._sizes += (int(self._group(len(self._sizes)).bounds[-1]),)
            self._firsts = np.array(list(accumulate(self._sizes, initial=0)))
        epochs, within = np.divmod(draws, self._firsts[-1])
        groups = np.searchsorted(self._firsts, within, "right") - 1
        return epochs * self.groups + groups, epochs * self._firsts[-1] + self._firsts[groups]

    def _run_start(self, group: Group, first: int, columns: np.ndarray) -> np.ndarray:
        """Where each column's run starts among the group's rows: after those of the draws in lower columns."""
        (steps, part), (steps_before, part_before) = (
            divmod(n, self.columns) for n in (first + group.bounds[-1], first)
        )
        return (steps - steps_before) * columns + np.minimum(part, columns) - np.minimum(part_before, columns)

    def _request(self, number: int, first: int, columns: np.ndarray) -> None:
        group = self._group(number)
        new = columns[~group.requested[columns]]
        group.requested[new] = True
        starts, stops = self._run_start(group, first, new), self._run_start(group, first, new + 1)
        if self.seed is None:
            starts, stops = 0 * starts, 0 * stops + group.bounds[-1]
        wanted = (starts[:, None] < group.bounds[1:]) & (stops[:, None] > group.bounds[:-1])
        self.blocks.request(group.blocks[wanted.any(0)].tolist())

    def take(self, draws: np.ndarray) -> Undecoded:
        numbers, firsts = self._locate(draws)
        blocks, rows, ahead = np.empty_like(draws), np.empty_like(draws), []
        for number in np.unique(numbers).tolist():
            own, group = numbers == number, self._group(number)
            first, columns = int(firsts[own][0]), draws[own] % self.columns
            places = draws[own] - first
            ahead.append((number, first, columns))
            if places.max() >= group.bounds[-1] // 2:
                ahead.append((number + 1, first + int(group.bounds[-1]), columns))
            if self.seed is not None:
                starts = self._run_start(group, first, columns)
                lengths, places = self._run_start(group, first, columns + 1) - starts, places // self.columns
                for length in np.unique(lengths).tolist():
                    alike = lengths == length
                    run = number * self.columns + columns[alike]  # Each is an epoch to `shuffled`, with its own order.
                    places[alike] = starts[alike] + shuffled(run * length + places[alike], length, self.seed + 1)
            within = np.searchsorted(group.bounds, places, "right") - 1
            blocks[own], rows[own] = group.blocks[within], places - group.bounds[within]
        self.blocks.request(blocks.tolist())
        taken = self.blocks.take(blocks, rows, numbers // self.groups)
        for wanted in ahead:
            self._request(*wanted)
        return taken


class ColumnMixture(Mixture):
    """A mixture in which a draw keeps its column in its source. Each column starts at its own place in the period."""

    def __init__(self, sources: Sequence[Draws], weights: Sequence[float], columns: int) -> None:
        super().__init__(sources, weights)
        self.columns = columns
        self._slots = np.sort(self.which * PERIOD + np.arange(PERIOD))

    def _before(self, which: np.ndarray, places: np.ndarray) -> np.ndarray:
        """How often each source comes before that place, but for a constant of the source's."""
        periods, slots = np.divmod(places, PERIOD)
        return periods * self.counts[which] + np.searchsorted(self._slots, which * PERIOD + slots)

    def take(self, draws: np.ndarray) -> Undecoded:
        steps, columns = np.divmod(draws, self.columns)
        which = self.which[(steps + columns) % PERIOD]
        turns = self._before(which, steps + columns) - self._before(which, columns)
        return gather(self.sources, which, turns * self.columns + columns)
