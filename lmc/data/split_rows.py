"""One split of one source as rows: windows of its text, or packs of its records."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

from lmc.config.data import DataConfig
from lmc.data.cache import Build, Cache, Entry, in_memory
from lmc.data.corpora import RULES
from lmc.data.encoding import SKIPPED, check_skipped, encoder, settings_of
from lmc.data.media.rows import MediaData, MediaPacks, slot_needs
from lmc.data.media.samples import KINDS
from lmc.data.order import Draws, Epochs, Rows
from lmc.data.packing import Packs, planner
from lmc.data.records import Record
from lmc.data.report import Report
from lmc.data.sources import Source
from lmc.data.splits import WINDOWED, Part
from lmc.data.streams import Stream
from lmc.data.tokenizers import Tokenizer
from lmc.data.windows import Lanes, Shuffled, Sliding, Text
from lmc.errors import UserError

log = logging.getLogger(__name__)


class SplitRows:
    """The split is tokenised when its rows are first needed."""

    def __init__(
        self,
        source: Source,
        split: str,
        config: DataConfig,
        seed: int,
        tokenizer: Tokenizer,
        cache: Cache,
        media: MediaData | None,
    ) -> None:
        self.source, self.split, self.part = source, split, source.parts[split]
        self.config, self.tokenizer, self.cache = config, tokenizer, cache
        self.media = media if self.part.kind == "chat" else None
        self.limits = media.limits if media else {}
        self.scoring = split != "train"
        self.width = config.eval_row_length if self.scoring else config.length
        ordered = source.dataset in RULES and source.dataset != "lm1b" if config.shuffle is None else not config.shuffle
        self.seed = None if ordered or self.scoring else seed
        self.whole_records = self.part.kind not in WINDOWED or (self.part.kind != "text" and config.packing_buffer > 0)
        self._warn_once = lru_cache(maxsize=1024)(log.warning)  # A short stream meets a bad record on every pass.

    @cached_property
    def entry(self) -> Entry:
        """The tokens."""
        part = self.part
        key = ["tokens", part.key, self.tokenizer.fingerprint, settings_of(part, self.config, self.width, self.scoring)]
        key += [self.media.key(self.source, part, self.cache)] if self.media else []
        build = self._encoder(part, self.limits)
        entry = self.cache.entry(key, build)
        if entry.facts["places"] and entry.facts["name"] != part.name:  # They would name another copy of the file.
            entry = self.cache.entry([key, part.name], build)
        check_skipped(entry.facts, self.config.skip_bad)
        return entry

    @cached_property
    def packs(self) -> Packs:
        return self._packs(self.entry, self.limits, self.cache)

    def counted(self) -> Report:
        return Report.of(self.split, self.part.name, self.entry)

    def draws(self, slots: Mapping[str, int]) -> Draws:
        """Training rows, from the first. A stream's are made to fit the `slots` that the run's rows have."""
        config, seed = self.config, self.seed
        if self.part.stream:
            return Stream(self.part.stream, config.stream_buffer, partial(self._buffer_rows, slots), seed)
        if self.whole_records:
            return Epochs(self.packs, seed)
        text = _text(self.entry)
        needed = config.row_length + 1 if seed is not None else config.batch_size * (config.length + 1)
        if len(text.tokens) < needed:
            what, fix = ("a row", "") if seed is not None else ("a batch in file order", " or data.batch_size")
            raise UserError(
                f"Too little to train on in {self.part.name}: {len(text.tokens):,} tokens, where {what} needs "
                f"{needed:,}. Give more text, or lower data.length{fix}"
            )
        if seed is None:
            return Epochs(Lanes(text, config.length, config.context, config.batch_size), None)
        return Shuffled(text, config.length, config.context, seed)

    def scored(self) -> Rows:
        """Rows that hold every target once."""
        if self.part.kind not in WINDOWED:
            return self.packs
        config, width = self.config, self.config.eval_row_length
        first, stride = (width, config.eval_stride) if config.eval_stride else (width - config.context,) * 2
        return Sliding(_text(self.entry), width, first, stride)

    def _encoder(self, part: Part, slots: Mapping[str, int]) -> Build:
        own = partial(self.media.renderer, self.source, self.width, slots) if self.media else None
        return encoder(part, self.tokenizer, self.config, self.width, self.scoring, own)

    def _packs(self, entry: Entry, slots: Mapping[str, int], cache: Cache | None) -> Packs:
        width, buffer, seed = self.width, self.config.packing_buffer, self.seed
        build = planner(entry.arrays["ends"], width, buffer, seed, slot_needs(entry, slots), list(slots.values()))
        key = ["rows", entry.digest, width, buffer, buffer and seed, slots]
        plan = cache.entry(key, build) if cache else in_memory(build)
        if "media" in entry.arrays:
            return MediaPacks(entry, plan, width, self.source, self.config)
        return Packs(entry, plan, width)

    def _buffer_rows(self, slots: Mapping[str, int], records: list[Record]) -> Any:
        """The rows of one buffer of a stream."""
        slots = {kind: slots.get(kind, 0) for kind in KINDS if self.media}
        entry = in_memory(self._encoder(replace(self.part, read=partial(iter, records)), slots))
        for skipped in entry.facts["places"].get(SKIPPED, ()):
            self._warn_once("Skipped %s", skipped)
        if not len(entry.arrays["ends"]):
            return ()
        if self.whole_records:
            return self._packs(entry, slots, None)
        return Sliding(_text(entry), self.config.row_length, self.width, self.width)


def _text(entry: Entry) -> Text:
    return Text(entry.arrays["tokens"], entry.arrays.get("ends"))
