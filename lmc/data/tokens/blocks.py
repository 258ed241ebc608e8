"""Rows from blocks of a run of tokens, which threads read ahead into a cache of bounded size."""

from collections import OrderedDict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from lmc.batch import Batch
from lmc.data.cache import in_memory
from lmc.data.rows.order import Undecoded
from lmc.data.rows.packing import plan_rows
from lmc.data.rows.windows import Shuffled, segmented
from lmc.data.tokens.shards import Stretch, TokenRun
from lmc.data.tokens.storage import in_background, side_by_side


class BlockText:
    """Stands in for `windows.Text`. A block has `size` tokens, and `margin` more on each side for rows that cross."""

    def __init__(self, run: TokenRun, size: int, margin: int, kept: int, *, in_order: bool = False) -> None:
        self.run, self.size, self.margin, self.kept, self.in_order = run, size, margin, kept, in_order
        self.target_count, self.count = len(run) - 1, -(-(len(run) - 1) // size)
        self._blocks: OrderedDict[int, Any] = OrderedDict()  # the least recently used first

    def request(self, blocks: Iterable[int]) -> dict[int, Any]:
        """Each block's `Stretch`, to `get` when it is needed."""
        results = {}
        for block in dict.fromkeys(blocks):
            start, stop = block * self.size - self.margin, (block + 1) * self.size + self.margin + 1
            results[block] = self._blocks.pop(block, None) or in_background(self.run.read, start, stop)
            self._blocks[block] = results[block]
        while len(self._blocks) > self.kept:
            self._blocks.popitem(last=False)
        return results

    def fill(self, pieces: list[tuple[int, int, int, int, int]], rows: int, width: int) -> Batch:
        """Rows of pieces, each a new segment: its block, its row and column, its first place and its size."""
        blocks = [piece[0] for piece in pieces]
        requested = self.request(blocks)
        if self.in_order:
            self.request((block + 1) % self.count for block in blocks)
        stretches: dict[int, Stretch] = {block: result.get() for block, result in requested.items()}
        tokens, targets = np.zeros((2, rows, width), np.int32)
        real, weights, opens = np.zeros((3, rows, width + 1), bool)
        for block, row, column, start, size in pieces:
            first, ids, ends, trained = stretches[block]
            start, place = start - first, (row, slice(column, column + size))
            tokens[place], targets[place] = ids[start : start + size], ids[start + 1 : start + size + 1]
            weights[place] = True if trained is None else trained[start + 1 : start + size + 1]
            real[place] = opens[row, column] = True
            for end in ends[ends.searchsorted(start, "right") : ends.searchsorted(start + size, "right")].tolist():
                weights[row, column + end - start - 1], opens[row, column + end - start] = False, True
        return segmented(tokens, targets, weights[:, :width], opens[:, :width], real[:, :width])

    def cut(self, start: np.ndarray, scored: np.ndarray, stop: np.ndarray, width: int) -> Undecoded:
        pieces = []
        for row, (place, first_scored, end) in enumerate(np.stack([start, scored, stop], 1).tolist()):
            column = 0
            while place < end:  # more than once if the row wraps round
                at = place % self.target_count
                size = min(end - place, self.target_count - at)
                block = (at + min(max(0, first_scored - place), size - 1)) // self.size
                pieces.append((block, row, column, at, size))
                place, column = place + size, column + size
        batch = self.fill(pieces, len(start), width)
        if (scored > start).any():
            batch.weights[np.arange(width) < (scored - start)[:, None]] = 0
        return Undecoded(batch)


class WindowBlocks:
    """The windows of `windows.Shuffled`. A block's size is a multiple of their `length`."""

    regular = True

    def __init__(self, text: BlockText, length: int, context: int, seed: int) -> None:
        self.text, self._shuffled = text, Shuffled(text, length, context, seed)
        self.count, self.rows, self.per_block = text.count, self._shuffled.count, text.size // length

    def sizes(self, blocks: np.ndarray) -> np.ndarray:
        return np.minimum(self.per_block, self.rows - blocks * self.per_block)

    def request(self, blocks: Iterable[int]) -> None:
        self.text.request(blocks)

    def take(self, blocks: np.ndarray, rows: np.ndarray, epochs: np.ndarray) -> Undecoded:
        return self._shuffled.windows(blocks * self.per_block + rows, epochs)


class PackBlocks:
    """Each block packs the records, and the pieces of long documents, that start in it. That takes only the index."""

    regular = False

    def __init__(self, text: BlockText, width: int, buffer: int, seed: int | None) -> None:
        self.text, self.width, self.buffer, self.seed, self.count = text, width, buffer, seed, text.count
        self.plan = lru_cache(maxsize=2 * text.kept)(self._plan)

    def _plan(self, block: int) -> dict[str, np.ndarray]:
        start, width = block * self.text.size, self.width
        stop = min(start + self.text.size, len(self.text.run))
        bounds = self.text.run.boundaries(start, stop)
        # A document is cut every `width` tokens from its start, whichever block each piece falls in.
        bounds[0] = min(bounds[1], start + (bounds[0] - start) % width)
        bounds[-1] = min(bounds[-1], stop + (bounds[-2] - stop) % width + 1)
        pieces = plan_rows(bounds[1:] - bounds[0], width, self.buffer, self.seed, None, ())
        plan = in_memory(lambda _: pieces).named
        return plan | {"starts": plan["starts"] + bounds[0]}

    def sizes(self, blocks: np.ndarray) -> np.ndarray:
        return np.array([len(plan["bounds"]) - 1 for plan in side_by_side(self.plan, blocks.tolist())])

    def request(self, blocks: Iterable[int]) -> None:
        self.text.request(blocks)

    def take(self, blocks: np.ndarray, rows: np.ndarray, epochs: np.ndarray) -> Undecoded:
        pieces = []
        for row, (block, number) in enumerate(zip(blocks.tolist(), rows.tolist(), strict=True)):
            plan, column = self.plan(block), 0
            own = slice(*plan["bounds"][number : number + 2])
            for start, size in zip(plan["starts"][own].tolist(), plan["sizes"][own].tolist(), strict=True):
                pieces.append((block, row, column, start, size))
                column += size
        return Undecoded(self.text.fill(pieces, len(rows), self.width))
