"""One split of one source as rows: windows of its text, or packs of its records."""

import logging
from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from lmc.data.cache import Arrays, DiskCache, in_memory
from lmc.data.fingerprint import unpack_media
from lmc.data.media.files import KINDS
from lmc.data.records import Record
from lmc.data.report import Report
from lmc.data.rows.lanes import Strided
from lmc.data.rows.order import Draws, Epochs, Rows, Stream
from lmc.data.rows.packing import Packs, plan_pairs, plan_rows
from lmc.data.rows.windows import InOrder, Shuffled, Sliding, Text
from lmc.data.sources.splits import WINDOWED
from lmc.data.tally import SKIPPED
from lmc.data.token_cache import SplitTokens
from lmc.errors import UserError

log = logging.getLogger(__name__)


class RowOptions(NamedTuple):
    """The options of `data` with these names."""

    batch_size: int
    length: int
    context: int
    eval_row_length: int
    eval_stride: int | None
    packing_buffer: int
    stream_buffer: int


class SplitRows:
    """The split is tokenised when its rows are first needed. With no `seed`, they are not shuffled."""

    share = 1.0  # of the mixture

    def __init__(self, tokens: SplitTokens, options: RowOptions, seed: int | None, cache: DiskCache) -> None:
        self.tokens, self.options, self.seed, self.cache = tokens, options, seed, cache
        self.source, self.split = tokens.source, tokens.split
        self.packed = self.split.kind not in WINDOWED or (self.split.kind != "text" and options.packing_buffer > 0)
        self._warn_once = lru_cache(maxsize=1024)(log.warning)  # A short stream meets a bad record on every pass.

    @cached_property
    def arrays(self) -> Arrays:
        return self.tokens.cached(self.cache)

    @property
    def in_blocks(self) -> bool:
        """Whether each host reads only the blocks that its rows lie in."""
        return False

    def text(self) -> Text:
        return Text(**self.arrays.named)

    @cached_property
    def packs(self) -> Packs:
        return self._packs(self.arrays, self.tokens.encoder.layout.most_slots, self.cache)

    def report(self, split: str) -> Report:
        arrays, facts, _ = self.arrays
        trained = int(np.count_nonzero(arrays["trained"])) if "trained" in arrays else None
        return Report.of(split, self.split.name, facts, len(arrays["tokens"]), trained)

    def draws(self, slots: Mapping[str, int], bookmark: Any, lane: int = 0, lanes: int = 1) -> Draws:
        """Training rows. Those of a stream start at its `bookmark`, and are made to fit the run's `slots`."""
        options, seed = self.options, self.seed
        if self.split.stream:
            feed = self.split.stream.lane(lane, lanes)
            return Stream(feed, options.stream_buffer, partial(self._buffer_rows, slots), seed, bookmark)
        if lanes > 1:
            return Strided(self.draws(slots, None), lane, lanes)
        if self.packed:
            return Epochs(self.packs, seed)
        text, in_order = self.text(), seed is None
        needed = options.batch_size * (options.length + 1) if in_order else options.context + options.length + 1
        if text.target_count + 1 < needed:
            what, also = ("a batch in file order", " or data.batch_size") if in_order else ("a row", "")
            raise UserError(
                f"Too little to train on in {self.split.name}: {text.target_count + 1:,} tokens, where {what} needs "
                f"{needed:,}. Give more text, or lower data.length{also}"
            )
        if seed is None:
            return Epochs(InOrder(text, options.length, options.context, options.batch_size), None)
        return Shuffled(text, options.length, options.context, seed)

    def scored(self) -> Rows:
        """Rows that hold every target once."""
        if self.split.kind not in WINDOWED:
            return self.packs
        text, width, stride = self.text(), self.options.eval_row_length, self.options.eval_stride
        targets = width - self.options.context
        return Sliding(text, width, width, stride) if stride else Sliding(text, width, targets, targets)

    def _packs(self, records: Arrays, slots: Mapping[str, int], cache: DiskCache | None) -> Packs:
        width, buffer, needs = self.tokens.length, self.options.packing_buffer, None
        if slots and "slots" in records.named:
            needs = records.named["slots"].reshape(-1, len(KINDS))[:, [KINDS.index(kind) for kind in slots]]
        planner = plan_pairs if self.tokens.context.pairs else plan_rows
        pieces = planner(records.named["ends"], width, buffer, self.seed, needs, list(slots.values()))
        key = ["rows", records.digest, width, buffer, buffer and self.seed, slots, planner.__name__]
        plan = cache.arrays(key, lambda _: pieces) if cache else in_memory(lambda _: pieces)
        return Packs(records, plan, width, partial(unpack_media, prefix=self.source.prefix, root=self.source.root))

    def _buffer_rows(self, slots: Mapping[str, int], records: list[Record]) -> Any:
        """The rows of one buffer of a stream."""
        slots = {kind: slots.get(kind, 0) for kind in KINDS if self.tokens.has_media}
        arrays, length = in_memory(partial(self.tokens.build, records, slots)), self.options.length
        for skipped in arrays.facts["places"].get(SKIPPED, ()):
            self._warn_once("Skipped %s", skipped)
        if not len(arrays.named["ends"]):
            return ()
        if self.packed:
            return self._packs(arrays, slots, None)
        return Sliding(Text(**arrays.named), self.options.context + length, length, length)
