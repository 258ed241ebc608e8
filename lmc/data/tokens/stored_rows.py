"""One split of stored tokens as rows. Nothing here takes time or memory in proportion to what trains."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lmc.data.cache import ArrayChunk, Arrays, in_memory
from lmc.data.encode import Encoded
from lmc.data.fingerprint import hash_of
from lmc.data.report import Report
from lmc.data.rows.lanes import Strided
from lmc.data.rows.order import Draws, Rows
from lmc.data.rows.split_rows import SplitRows
from lmc.data.sampling import spread
from lmc.data.sources.splits import WINDOWED
from lmc.data.split_encoder import last_target, scoring_windows
from lmc.data.tokens.blocks import BlockText, PackBlocks, WindowBlocks
from lmc.data.tokens.opening import Opened
from lmc.data.tokens.order import BlockOrder
from lmc.errors import UserError

# These three decide the order of rows, so a change to any would break the resuming of runs.
SMALL = 2**22  # A split of up to so many tokens is shuffled whole, and has the rows that its source would.
BLOCK = 2**19  # tokens in one request
GROUP = 128  # blocks from which a step draws, shared among a mixture's sources
SCORED_BLOCK = 2**15  # Evaluation may take scattered rows.


@dataclass(frozen=True)
class PackCount:
    """In place of `Packs`. It is exact up to GROUP blocks, and beyond that an estimate from so many."""

    rows: int
    real_share: float

    def __len__(self) -> int:
        return self.rows


class StoredRows(SplitRows):
    @cached_property
    def _opened(self) -> Opened:
        opened: Opened = self.split.stored.open(self.tokens.context.tokenizer)
        return opened

    @cached_property
    def arrays(self) -> Arrays:
        return Arrays({}, self._opened.facts, self._opened.digest)

    @property
    def in_blocks(self) -> bool:
        return len(self._opened.run) > SMALL and not self.tokens.scoring

    def report(self, split: str) -> Report:
        run, _, facts = self._opened
        return Report.of(split, self.split.name, facts, len(run), facts["trained"])

    def text(self) -> Any:
        run, options = self._opened.run, self.options
        if self.tokens.scoring:
            return BlockText(run, max(SCORED_BLOCK, 4 * options.eval_row_length), options.eval_row_length, GROUP)
        width, readers = options.context + options.length, options.batch_size if self.seed is None else GROUP
        size = max(min(BLOCK, int(GROUP * self.share * BLOCK / readers)), 2 * width) if self.in_blocks else BLOCK
        return BlockText(run, size, width, 3 * readers, in_order=self.seed is None)

    @cached_property
    def _blocks(self) -> tuple[Any, int]:
        """The blocks that train, and how many are in a group. Two groups are kept: that in use, and the next."""
        length, context = self.options.length, self.options.context
        size = max(BLOCK // length, 16) * length
        per_group = max(4, int(GROUP * self.share * BLOCK / size))
        text = BlockText(self._opened.run, size, context + length, 2 * per_group + 4)
        if self.packed:
            return PackBlocks(text, length, self.options.packing_buffer, self.seed), per_group
        return WindowBlocks(text, length, context, self.seed or 0), per_group

    def draws(self, slots: Mapping[str, int], bookmark: Any, lane: int = 0, lanes: int = 1) -> Draws:
        longest = self._opened.facts.get("longest", 0)
        if longest > self.options.length:
            raise UserError(
                f"{self.source.path} has records of up to {longest:,} tokens, and a row has {self.options.length:,}. "
                f"Raise --tgt_len, or to cut their ends off give --tgt_len {self.options.length} to lmc prepare too"
            )
        if lanes > 1:
            return Strided(self.draws(slots, None), lane, lanes)
        if not self.in_blocks or (self.seed is None and not self.packed):
            return super().draws(slots, bookmark)
        (blocks, per_group), options = self._blocks, self.options
        key = hash_of([self._opened.digest, self.seed, options.length, options.packing_buffer, per_group])
        order = BlockOrder(blocks, per_group, options.batch_size, self.seed, key, bookmark)
        order.per_epoch = len(self.packs) if self.packed else blocks.rows
        return order

    def scored(self) -> Rows:
        if self.in_blocks and self.split.kind not in WINDOWED:
            raise UserError(
                f"{self.split.name} is packed only as it trains, so it cannot be scored. Choose another split"
            )
        return super().scored()

    @cached_property
    def packs(self) -> Any:
        if not self.in_blocks and self.split.kind in WINDOWED:  # Another tool's file may change under the same digest.
            return self._packs(in_memory(lambda _: self._records()), {}, None)
        if not self.in_blocks:
            key = ["stored records", self._opened.digest, self.tokens.length]
            records = self.cache.arrays(key, lambda _: self._records())
            return self._packs(records, {}, self.cache)
        blocks, _ = self._blocks
        chosen = np.array(spread(range(blocks.count), GROUP))
        rows, places = int(blocks.sizes(chosen).sum()), sum(blocks.plan(n)["sizes"].sum() for n in chosen.tolist())
        sampled = int(np.minimum(blocks.text.size, blocks.text.target_count - chosen * blocks.text.size).sum())
        return PackCount(rows * blocks.text.target_count // sampled, float(places / (rows * blocks.width)))

    def _records(self) -> Iterator[ArrayChunk]:
        """The arrays of the token cache. A chat that is too long for a row is scored in several windows."""
        run, start, total, length = self._opened.run, 0, 0, self.tokens.length
        while start < len(run):
            bounds = run.boundaries(start, min(start + BLOCK, len(run)))
            _, tokens, _, trained = run.read(start, int(bounds[-1]))
            sizes, start = np.diff(bounds), int(bounds[-1])
            if self.split.kind not in WINDOWED and trained is not None and sizes.max() > length + 1:
                cuts = np.cumsum(sizes)[:-1]
                records = map(Encoded, np.split(tokens, cuts), np.split(trained, cuts))
                rows = [row for record in records for row in _fitted(record, length)]
                tokens, trained = (np.concatenate([row[leaf] for row in rows]) for leaf in (0, 1))
                sizes = np.array([len(row.tokens) for row in rows])
            chunk = {"tokens": tokens, "ends": total + np.cumsum(sizes)}
            yield chunk if trained is None else chunk | {"trained": trained}
            total += len(tokens)


def _fitted(record: Encoded, length: int) -> Iterator[Encoded]:
    for row in scoring_windows(record, length) if len(record.tokens) > length + 1 else [record]:
        size = last_target(row.trained) + 1
        yield Encoded(row.tokens[:size], row.trained[:size])
