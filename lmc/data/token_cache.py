"""A whole split as the arrays that `fingerprint` lists: made a group at a time, on many cores, and only once."""

import hashlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from lmc import plugins
from lmc.config.model import ModelConfig
from lmc.data.cache import ArrayChunk, Arrays, DiskCache
from lmc.data.encode import ExampleEncoder
from lmc.data.example import REJECTED
from lmc.data.fingerprint import token_dtype
from lmc.data.formats import FormatContext
from lmc.data.records import Record, map_sources, mapped
from lmc.data.sources.splits import WINDOWED, DataSource, Split
from lmc.data.split_encoder import SplitEncoder, naming
from lmc.data.tally import SKIPPED, Tally
from lmc.data.workers import shared

log = logging.getLogger(__name__)

GROUP_BYTES = 2**19  # of records to tokenise in one call, or to send to a worker
PROGRESS_SECONDS = 10


@dataclass(frozen=True)
class SplitTokens:
    """How one split becomes tokens. A record longer than a row of `length` is cut short, or for `scoring` windowed."""

    source: DataSource
    split: Split
    context: FormatContext
    encoder: ExampleEncoder
    field_map: Mapping[str, str]
    skip_bad: int
    length: int
    scoring: bool
    workers: int | None = 1  # processes for a whole split; None for one on each core

    @property
    def has_media(self) -> bool:
        return bool(self.context.media_kinds) and self.split.kind == "chat" and not self.split.stored

    def records(self, buffer: Iterable[Record] | None = None) -> Iterator[Record]:
        """Those of a stream's `buffer`, or else of the whole split, with the fields that the map adds."""
        field_map = {} if self.split.kind == "tasks" else self.field_map  # A task's template names its own fields.
        return mapped(self.split.read() if buffer is None else buffer, field_map)

    def examples_key(self) -> list[Any]:
        """All on which the examples depend."""
        key = ["tokens", self.split.key, self.split.kind, self.context.tokenizer.fingerprint]
        if self.split.kind != "text":
            key += [self.context.key, self.field_map, self.context.format and self._examples_digest()]
        return key

    def cached(self, cache: DiskCache) -> Arrays:
        split, key = self.split, self.examples_key()
        if split.kind not in WINDOWED:
            key += [self.length, self.scoring]
        if self.has_media:  # The arrays name each record, so a copy under another name cannot stand in.
            key += [self.encoder.layout.key, split.name.replace(self.source.prefix, "")]
        build = partial(self.build, None, self.encoder.layout.most_slots)
        arrays = cache.arrays(key, build)
        files = {path: self.source.root.state(path) for path in arrays.facts["files"]}
        names_a_copy = arrays.facts["places"] and arrays.facts["name"] != split.name
        too_many_bad = arrays.facts["counts"].get(SKIPPED, 0) > self.skip_bad  # Building again names the record.
        if names_a_copy or too_many_bad or files != arrays.facts["files"]:
            return cache.arrays([key, split.name, files, self.skip_bad], build)
        return arrays

    def build(
        self, buffer: Iterable[Record] | None, slots: Mapping[str, int], facts: dict[str, Any]
    ) -> Iterator[ArrayChunk]:
        """The arrays of a stream's `buffer`, or else of the whole split. `facts` gets those of a `Tally`."""
        tokenizer, tally = self.context.tokenizer, Tally(self.skip_bad, facts)
        facts["name"] = self.split.name
        dtype = token_dtype(tokenizer.vocab_size)
        yield {"tokens": np.empty(0, dtype)} | ({} if self.split.kind == "text" else {"ends": np.empty(0, np.int64)})
        total, reported = 0, time.monotonic()
        for chunk in self._chunks(buffer, self._split_encoder(slots), tally):
            ends = {"ends": total + chunk["ends"]} if "ends" in chunk else {}
            yield chunk | ends | {"tokens": chunk["tokens"].astype(dtype)}
            total += len(chunk["tokens"])
            if tokenizer.unknown_id is not None and not self.has_media:  # The places of media hold id 0.
                tally.counts["unknown tokens"] += int(np.count_nonzero(chunk["tokens"] == tokenizer.unknown_id))
            if time.monotonic() > reported + PROGRESS_SECONDS:
                log.info("Tokenising %s: %s tokens so far", self.split.name, f"{total:,}")
                reported = time.monotonic()

    def texts(self) -> Iterator[str]:
        """What is tokenised. A stream gives all that trains."""
        if self.split.kind == "text":
            yield from self.split.read()
            return
        feed, encoder = self.split.stream, self._split_encoder({})
        for buffer in (records for records, _ in feed.buffers(1000)) if feed else [None]:
            for example, _ in encoder.examples(self.records(buffer), Tally(self.skip_bad)):
                yield from (span.text for span in example.spans if REJECTED not in example.notes)

    def _examples_digest(self) -> str:
        """All that a named format makes of the records, which follows any edit to its code or to what that reads."""
        digest, tally = hashlib.sha256(), Tally(self.skip_bad)
        for example, _ in self._split_encoder({}).examples(self.records(), tally):
            digest.update(f"{tally.counts} {example}".encode(errors="replace"))
        return digest.hexdigest()

    def _split_encoder(self, slots: Mapping[str, int]) -> SplitEncoder:
        return SplitEncoder(
            self.split.name,
            self.split.kind,
            self.context,
            self.encoder,
            {*map_sources(self.field_map), "__key__", "__url__"},  # WebDataset names its samples by these two.
            self.length,
            self.scoring,
            self.has_media,
            slots,
            self.source.root,
            self.source.prefix,
        )

    def _chunks(self, buffer: Iterable[Record] | None, encoder: SplitEncoder, tally: Tally) -> Iterator[ArrayChunk]:
        """A group at a time. One on which a worker met a fault is done again here, where the fault is raised."""
        groups: Iterator[Any]
        if self.split.kind == "text":
            text = iter(self.split.read())
            first = next(text, "")
            yield {"tokens": np.array(self.context.tokenizer.start_before(first), np.int64)}
            groups = self._parts(chain([first], text))
        else:
            groups = _groups(self.records(buffer))
        # A plug-in may exist only in this process, and media take no time to tokenise.
        format = self.split.kind != "text" and self.context.format
        stays = buffer is not None or self.has_media or (format and plugins.entry("format", format).code)
        in_worker = partial(_encode_apart, _portable(encoder), self.skip_bad)
        for group, done in shared(in_worker, groups, 1 if stays else self.workers):
            if done and tally.counts[SKIPPED] + done[1].counts[SKIPPED] <= self.skip_bad:
                tally.add(done[1].facts)
                yield from done[0]
            else:
                yield from encoder.encode(group, tally)

    def _parts(self, text: Iterable[str]) -> Iterator[Any]:
        with naming(self.split.name):
            yield from self.context.tokenizer.parts(text)


def _groups(records: Iterable[Record]) -> Iterator[list[Record]]:
    group, size = list[Record](), 0
    for record in records:
        group.append(record)
        values = [record.value]
        while values:
            value = values.pop()
            if isinstance(value, dict | list | tuple):
                values += value.values() if isinstance(value, dict) else value
            size += sys.getsizeof(value)
        if size >= GROUP_BYTES:
            yield group
            group, size = [], 0
    yield group


def _portable(own: SplitEncoder) -> SplitEncoder:
    """A copy without compiled templates or the model's options, which may not pickle."""
    encoder = ExampleEncoder(own.encoder.tokenizer, own.encoder.layout._replace(model=ModelConfig()))
    return replace(own, context=replace(own.context), encoder=encoder)


def _encode_apart(encoder: SplitEncoder, skip_bad: int, group: Any) -> tuple[list[ArrayChunk], Tally]:
    tally = Tally(skip_bad)
    return encoder.encode(group, tally), tally
