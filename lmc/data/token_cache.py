"""A split as the arrays that `fingerprint` lists, made once and in bounded memory."""

import hashlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np

from lmc import plugins
from lmc.config.model import ModelConfig
from lmc.data.cache import Arrays, DiskCache
from lmc.data.encode import Encoded, ExampleEncoder
from lmc.data.example import REJECTED, Example
from lmc.data.files import BadFile
from lmc.data.fingerprint import pack_media
from lmc.data.formats import FormatContext
from lmc.data.media.files import MediaRoot
from lmc.data.media.slots import slots_used
from lmc.data.records import BadRecord, Record, map_sources, mapped
from lmc.data.report import IN_WINDOWS, NO_TARGETS, REDUCED, SKIPPED, TOO_LONG, TRUNCATED, Tally
from lmc.data.sources.splits import WINDOWED, DataSource, Split
from lmc.data.workers import shared
from lmc.errors import UserError

log = logging.getLogger(__name__)

GROUP = 2**19  # Bytes of records to tokenise in one call, or to send to a worker.
PROGRESS_SECONDS = 10
MOST_UNUSED = 50  # names of fields
Piece = dict[str, np.ndarray]
Pieces = Iterator[Piece]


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

    def records(self, stored: Iterable[Record] | None = None) -> Iterator[Record]:
        field_map = {} if self.split.kind == "tasks" else self.field_map  # A task's template names its own fields.
        return mapped(self.split.read() if stored is None else stored, field_map)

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
        files = {path: _file_state(self.source.root, path) for path in arrays.facts["files"]}
        names_a_copy = arrays.facts["places"] and arrays.facts["name"] != split.name
        too_many_bad = arrays.facts["counts"].get(SKIPPED, 0) > self.skip_bad  # Building again names the record.
        if names_a_copy or too_many_bad or files != arrays.facts["files"]:
            return cache.arrays([key, split.name, files, self.skip_bad], build)
        return arrays

    def _examples_digest(self) -> str:
        """All that a named format makes of the records, which follows any edit to its code or to what that reads."""
        digest, tally = hashlib.sha256(), Tally({"formats": {}, "unused": {}}, self.skip_bad)
        for example, _ in tally.converted(self.records(), partial(self._example, tally.facts)):
            digest.update(f"{tally.counts} {example}".encode(errors="replace"))
        return digest.hexdigest()

    def build(self, stored: Iterable[Record] | None, slots: Mapping[str, int], facts: dict[str, Any]) -> Pieces:
        """The arrays of the `stored` records of a stream's buffer, or else of the whole split.

        In `facts`, `formats` says whether each format made chats, `unused` names the fields that none read, `files` has
        the state of each medium's file, `longest` is the least row length that lays every record out alike, and
        `overlong` counts those that do not fit.
        """
        tokenizer, tally = self.context.tokenizer, self._tally(facts)
        pieces = self._all_pieces(tally, stored, slots)
        dtype = np.uint16 if tokenizer.vocab_size <= 2**16 else np.uint32
        yield {"tokens": np.empty(0, dtype)} | ({} if self.split.kind == "text" else {"ends": np.empty(0, np.int64)})
        total, reported = 0, time.monotonic()
        for piece in pieces:
            ends = {"ends": total + piece["ends"]} if "ends" in piece else {}
            yield piece | ends | {"tokens": piece["tokens"].astype(dtype)}
            total += len(piece["tokens"])
            if tokenizer.unknown_id is not None and not self.has_media:  # The places of media hold id 0.
                tally.counts["unknown tokens"] += int(np.count_nonzero(piece["tokens"] == tokenizer.unknown_id))
            if time.monotonic() > reported + PROGRESS_SECONDS:
                log.info("Tokenising %s: %s tokens so far", self.split.name, f"{total:,}")
                reported = time.monotonic()

    def texts(self) -> Iterator[str]:
        """What is tokenised. A stream gives all that trains."""
        if self.split.kind == "text":
            yield from self.split.read()
            return
        feed = self.split.stream
        for stored in (records for records, _ in feed.buffers(1000)) if feed else [None]:
            tally = self._tally({})
            for example, _ in tally.converted(self.records(stored), partial(self._example, tally.facts)):
                yield from (span.text for span in example.spans if REJECTED not in example.notes)

    def _tally(self, facts: dict[str, Any]) -> Tally:
        tally = Tally(facts, self.skip_bad)
        facts.update(name=self.split.name, formats={}, unused={}, files={}, longest=0, overlong=0)
        return tally

    def _all_pieces(self, tally: Tally, stored: Iterable[Record] | None, slots: Mapping[str, int]) -> Pieces:
        """A group at a time. One on which a worker met a fault is done again here, where the fault is raised."""
        tokenizer, format = self.context.tokenizer, self.context.format
        groups: Iterator[Any]
        if self.split.kind == "text":
            chunks = iter(self.split.read())
            first = next(chunks, "")
            yield {"tokens": np.array(tokenizer.start_before(first), np.int64)}
            groups = self._parts(chain([first], chunks))
        else:
            groups = _groups(self.records(stored))
        # A plug-in may exist only in this process, and media take no time to tokenise.
        stays = stored is not None or self.has_media or (self.split.kind != "text" and format and _is_plugin(format))
        for group, done in shared(partial(self._portable()._apart, slots), groups, 1 if stays else self.workers):
            yield from done[0] if done and _absorbed(tally, done[1]) else self._of_group(tally, slots, group)

    def _portable(self) -> "SplitTokens":
        """A copy for another process, without readers, compiled templates or the model's options."""
        encoder = ExampleEncoder(self.encoder.tokenizer, self.encoder.layout._replace(model=ModelConfig()))
        source, split = self.source._replace(splits={}), Split(self.split.name, None, _nothing, self.split.kind)
        return replace(self, source=source, split=split, context=replace(self.context), encoder=encoder)

    def _apart(self, slots: Mapping[str, int], group: Any) -> tuple[list[Piece], dict[str, Any]]:
        tally = self._tally({})
        return self._of_group(tally, slots, group), tally.facts

    def _of_group(self, tally: Tally, slots: Mapping[str, int], group: Any) -> list[Piece]:
        if self.split.kind == "text":
            with self._named():
                return [{"tokens": self.context.tokenizer.encode_part(group, tally.counts)}]
        if self.split.kind == "documents":
            return self._documents(tally, group)
        pieces = list(chain.from_iterable(tally.converted(group, partial(self._pieces, tally, slots))))
        if not pieces:
            return []
        joined = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        return [joined | {"ends": np.cumsum(joined["ends"])}]

    def _parts(self, chunks: Iterable[str]) -> Iterator[Any]:
        with self._named():
            yield from self.context.tokenizer.parts(chunks)

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except BadFile:
            raise
        except UserError as error:
            raise UserError(f"{self.split.name}: {error}") from None

    def _example(self, facts: dict[str, Any], record: Record) -> tuple[Example, str]:
        example, name = self.context.example(record.fields, self.split.kind)
        facts["formats"][name] = facts["formats"].get(name, False) or example.question is not None
        if len(facts["unused"]) < MOST_UNUSED:
            facts["unused"] |= dict.fromkeys(name for name in example.unused if name not in self._not_fields)
        return example, record.where

    @cached_property
    def _not_fields(self) -> set[str]:
        """Those that the field map reads, and the names that a shard gives its samples."""
        return {*map_sources(self.field_map), "__key__", "__url__"}

    def _documents(self, tally: Tally, records: Iterable[Record]) -> list[Piece]:
        """Each between the tokenizer's start and end markers."""
        tokenizer, texts = self.context.tokenizer, []
        end = np.array([] if tokenizer.eos_id is None else [tokenizer.eos_id], np.int64)
        least = 1 if len(tokenizer.start_ids) + len(end) else 2  # tokens that give a target
        for example, where in tally.converted(records, partial(self._example, tally.facts)):
            if example.spans[0].text.strip():
                texts.append(example.spans[0].text)
            else:
                tally.note(NO_TARGETS, where)
        with self._named():
            encoded = tokenizer.encode_all([tokenizer.without_end(text) for text in texts])
        starts = (np.array(tokenizer.start_before(text), np.int64) for text in texts)
        pairs = zip(starts, encoded, strict=True)
        kept = [np.concatenate([start, ids, end]) for start, ids in pairs if len(ids) >= least]
        tally.counts[NO_TARGETS] += len(texts) - len(kept)
        return [{"tokens": np.concatenate(kept), "ends": np.cumsum([len(ids) for ids in kept])}] if kept else []

    def _pieces(self, tally: Tally, slots: Mapping[str, int], record: Record) -> list[dict[str, np.ndarray]]:
        """A record in one row, or for scoring in several windows."""
        example, where = self._example(tally.facts, record)
        for note in example.notes:
            tally.note(note, where)
        if REJECTED in example.notes and not self.context.pairs:
            return []
        facts, limit, root = tally.facts, self.length + 1, self.source.root
        windowed = self.scoring and not self.has_media
        listed = [span.medium.file for span in example.spans if span.medium]
        for file in (file for own in listed for file in own.frames or [own]):
            if file.path and not file.member:
                facts["files"][file.path] = _file_state(root, file.path)
        if self.context.pairs:
            return self._pair(tally, slots, example, where)
        encoded = self.encoder.encode(example, limit, slots, root, where, whole=False)
        if len(encoded.tokens) > limit and windowed:
            encoded = self.encoder.encode(example, sys.maxsize, slots, root, where, whole=True)
        last = last_target(encoded.trained)
        needed = len(encoded.tokens) - 1 if self.has_media else last  # In less room, an image may lose tiles.
        facts["longest"] = max(facts["longest"], self.length if encoded.cut else needed)
        if last >= limit and windowed:
            tally.note(IN_WINDOWS, where)
            return [self._piece(window, slots) for window in scoring_windows(encoded, self.length)]
        if last >= limit:
            facts["overlong"] += 1
            facts.setdefault("first_overlong", where)
        if last >= limit and example.keep_whole:
            tally.note(TOO_LONG, where)
            return []
        if last >= limit or encoded.cut:
            tally.note(TRUNCATED, where)
        if not last_target(encoded.trained[:limit]):
            tally.note(NO_TARGETS, where)
            return []
        if encoded.fewer_tiles:
            tally.note(REDUCED, where)
        return [self._piece(encoded._replace(trained=encoded.trained[:limit]), slots)]

    def _pair(self, tally: Tally, slots: Mapping[str, int], pair: Example, where: str) -> list[dict[str, np.ndarray]]:
        """Two records, or none. Each side has half of a row and of its slots, and loses its end if it needs more."""
        if pair.rejected is None:
            raise BadRecord("the objective needs pairs, and it has no 'chosen' and 'rejected' answers")
        facts, limit, half = tally.facts, self.length // 2 + 1, {kind: most // 2 for kind, most in slots.items()}
        encode = partial(self.encoder.encode, limit=limit, slots=half, root=self.source.root, where=where, whole=False)
        sides = [encode(pair), encode(pair.rejected)]
        last, cut = max(last_target(side.trained) for side in sides), any(side.cut for side in sides)
        needed = max(len(side.tokens) for side in sides) - 1 if self.has_media else last
        facts["longest"] = max(facts["longest"], self.length if cut else 2 * needed)
        if last >= limit:
            facts["overlong"] += 1
            facts.setdefault("first_overlong", where)
        sides = [side._replace(trained=side.trained[:limit]) for side in sides]
        if (last >= limit and pair.keep_whole) or not all(last_target(side.trained) for side in sides):
            tally.note(TOO_LONG if last >= limit else NO_TARGETS, where)
            return []
        if last >= limit or cut:
            tally.note(TRUNCATED, where)
        if any(side.fewer_tiles for side in sides):
            tally.note(REDUCED, where)
        return [self._piece(side, half) for side in sides]

    def _piece(self, encoded: Encoded, slots: Mapping[str, int]) -> dict[str, np.ndarray]:
        """Nothing after the last target is kept. No medium is a target, so none is ever cut in two."""
        size = last_target(encoded.trained) + 1
        piece = {"tokens": encoded.tokens[:size], "trained": encoded.trained[:size], "ends": np.array([size], np.int64)}
        if not self.has_media:
            return piece
        media = [medium for medium in encoded.media if medium.starts[0] < size]
        used, packed = slots_used(media), pack_media(media, self.source.prefix)
        for kind, most in slots.items():
            if used[kind] > most:
                raise BadRecord(f"it needs {used[kind]} {kind} slots, but a row has {most} (data.{kind}_slots)")
        sizes = np.array([len(packed)], np.int64)
        return piece | {"slots": np.array(list(used.values()), np.int32), "media": packed, "media_sizes": sizes}


def last_target(trained: np.ndarray) -> int:
    """The place of the last trained token, or 0. For a short array, searching its bytes is far quicker than NumPy."""
    return max(0, trained.tobytes().rfind(1))


def scoring_windows(encoded: Encoded, length: int) -> Iterator[Encoded]:
    """Rows that hold each of an example's targets once. In all but the first, half a row or more is context."""
    targets = np.flatnonzero(encoded.trained[1:]) + 1
    while len(targets):
        first = targets[0]
        stop = length + 1 if first <= length else min(first + max(1, length // 2), targets[-1] + 1)
        places = np.arange(stop - length - 1, stop)
        yield Encoded(encoded.tokens[places], encoded.trained[places] & (places >= first))
        targets = targets[np.searchsorted(targets, stop) :]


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
        if size >= GROUP:
            yield group
            group, size = [], 0
    yield group


def _absorbed(tally: Tally, later: Mapping[str, Any]) -> bool:
    """Add the facts of a later group, unless it has more bad records than are still allowed."""
    if tally.counts[SKIPPED] + later["counts"][SKIPPED] > tally.skip_bad:
        return False
    facts = tally.facts
    tally.add(later)
    if len(facts["unused"]) < MOST_UNUSED:
        facts["unused"] |= later["unused"]
    facts["overlong"] += later["overlong"]
    if "first_overlong" in later:
        facts.setdefault("first_overlong", later["first_overlong"])
    return True


def _is_plugin(format: str) -> bool:
    return bool(plugins.entry("format", format).code)


def _nothing() -> Iterator[Any]:
    return iter(())


def _file_state(root: MediaRoot, path: str) -> list[int] | None:
    try:
        status = root.checked(path).stat()
    except (OSError, BadRecord):
        return None
    return [status.st_size, status.st_mtime_ns]
