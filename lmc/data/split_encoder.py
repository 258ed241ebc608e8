"""A group of records, or a part of a text, as the arrays that `fingerprint` lists."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from lmc.data.cache import ArrayChunk
from lmc.data.encode import Encoded, ExampleEncoder
from lmc.data.example import REJECTED, Example
from lmc.data.files import BadFile
from lmc.data.fingerprint import pack_media
from lmc.data.formats import FormatContext, SplitKind
from lmc.data.media.files import MediaRoot
from lmc.data.media.slots import slots_used
from lmc.data.records import BadRecord, Record
from lmc.data.tally import IN_WINDOWS, NO_TARGETS, REDUCED, TOO_LONG, TRUNCATED, Tally
from lmc.errors import UserError


@dataclass(frozen=True)
class SplitEncoder:
    """It holds no reader, so it can be sent to another process."""

    name: str  # the split's
    kind: SplitKind
    context: FormatContext
    encoder: ExampleEncoder
    mapped_fields: Collection[str]  # those that are read before a format sees the record, and so are not unused
    length: int  # of a row. A longer record loses its end, or for `scoring` is cut into windows.
    scoring: bool
    has_media: bool
    slots: Mapping[str, int]  # in a row
    root: MediaRoot
    prefix: str  # how the places of the records begin

    def encode(self, group: Any, tally: Tally) -> list[ArrayChunk]:
        """One chunk, whose `ends` count from its own start, or none if no record is left."""
        if self.kind == "text":
            with naming(self.name):
                return [{"tokens": self.context.tokenizer.encode_part(group, tally.counts)}]
        if self.kind == "documents":
            chunks = self._documents(group, tally)
        else:
            chunks = list(chain.from_iterable(tally.converted(group, partial(self._record, tally))))
        if not chunks:
            return []
        joined = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
        return [joined | {"ends": np.cumsum(joined["ends"])}]

    def examples(self, records: Iterable[Record], tally: Tally) -> Iterator[tuple[Example, str]]:
        """Those of the records that are not bad, each with its record's place."""
        return tally.converted(records, lambda record: (self._example(record, tally), record.where))

    def _example(self, record: Record, tally: Tally) -> Example:
        example, format = self.context.example(record.fields, self.kind)
        tally.note_format(format, example.question is not None)
        tally.note_unused(name for name in example.unused if name not in self.mapped_fields)
        return example

    def _documents(self, records: Iterable[Record], tally: Tally) -> list[ArrayChunk]:
        """Each between the tokenizer's start and end markers."""
        tokenizer, texts = self.context.tokenizer, []
        end = np.array([] if tokenizer.eos_id is None else [tokenizer.eos_id], np.int64)
        least = 1 if len(tokenizer.start_ids) + len(end) else 2  # tokens that give a target
        for example, where in self.examples(records, tally):
            if example.spans[0].text.strip():
                texts.append(example.spans[0].text)
            else:
                tally.note(NO_TARGETS, where)
        with naming(self.name):
            encoded = tokenizer.encode_all([tokenizer.without_end(text) for text in texts])
        starts = (np.array(tokenizer.start_before(text), np.int64) for text in texts)
        marked = zip(starts, encoded, strict=True)
        kept = [np.concatenate([start, ids, end]) for start, ids in marked if len(ids) >= least]
        tally.counts[NO_TARGETS] += len(texts) - len(kept)
        return [{"tokens": np.concatenate(kept), "ends": np.array([len(ids) for ids in kept])}] if kept else []

    def _record(self, tally: Tally, record: Record) -> list[ArrayChunk]:
        """A chat or task. A preference pair has two sides, each with half of a row and of its slots."""
        example, where, pairs = self._example(record, tally), record.where, self.context.pairs
        for note in example.notes:
            tally.note(note, where)
        if REJECTED in example.notes and not pairs:
            return []
        self._note_files(example, tally)
        if pairs and example.rejected is None:
            raise BadRecord("the objective needs pairs, and it has no 'chosen' and 'rejected' answers")
        examples = [example, example.rejected] if pairs else [example]
        limit = self.length // len(examples) + 1
        slots = {kind: most // len(examples) for kind, most in self.slots.items()}
        sides = [self.encoder.encode(side, limit, slots, self.root, where, whole=False) for side in examples]
        windowed = self.scoring and not (self.has_media or pairs)
        if windowed and len(sides[0].tokens) > limit:
            sides = [self.encoder.encode(example, sys.maxsize, slots, self.root, where, whole=True)]

        last, cut = max(last_target(side.trained) for side in sides), any(side.cut for side in sides)
        # In less room than all of its tokens take, an image may lose tiles.
        needed = max(len(side.tokens) for side in sides) - 1 if self.has_media else last
        tally.note_length(self.length if cut else len(sides) * needed)
        overlong = last >= limit
        if overlong and windowed:
            tally.note(IN_WINDOWS, where)
            return [self._chunk(window, slots) for window in scoring_windows(sides[0], self.length)]

        sides = [side._replace(trained=side.trained[:limit]) for side in sides]
        has_targets = all(last_target(side.trained) for side in sides)
        if overlong:
            tally.note_overlong(where)
        if overlong and (example.keep_whole or (pairs and not has_targets)):
            tally.note(TOO_LONG, where)
            return []
        if overlong or cut:
            tally.note(TRUNCATED, where)
        if not has_targets:
            tally.note(NO_TARGETS, where)
            return []
        if any(side.fewer_tiles for side in sides):
            tally.note(REDUCED, where)
        return [self._chunk(side, slots) for side in sides]

    def _note_files(self, example: Example, tally: Tally) -> None:
        for medium in (span.medium for span in example.spans if span.medium):
            for file in medium.file.frames or [medium.file]:
                if file.path and not file.member:
                    tally.facts["files"][file.path] = self.root.state(file.path)

    def _chunk(self, encoded: Encoded, slots: Mapping[str, int]) -> ArrayChunk:
        """Nothing after the last target is kept. No medium is a target, so none is ever cut in two."""
        size = last_target(encoded.trained) + 1
        chunk = {"tokens": encoded.tokens[:size], "trained": encoded.trained[:size], "ends": np.array([size], np.int64)}
        if not self.has_media:
            return chunk
        media = [medium for medium in encoded.media if medium.starts[0] < size]
        used, packed = slots_used(media), pack_media(media, self.prefix)
        for kind, most in slots.items():
            if used[kind] > most:
                raise BadRecord(f"it needs {used[kind]} {kind} slots, but a row has {most} (data.{kind}_slots)")
        sizes = np.array([len(packed)], np.int64)
        return chunk | {"slots": np.array(list(used.values()), np.int32), "media": packed, "media_sizes": sizes}


@contextmanager
def naming(split: str) -> Iterator[None]:
    """Puts the split's name before a tokenizer's error. A fault in a file names the file already."""
    try:
        yield
    except BadFile:
        raise
    except UserError as error:
        raise UserError(f"{split}: {error}") from None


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
