"""What the data holds, for people to read: counts for each split, bad records, and rows as text."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lmc.batch import Batch
from lmc.data.example import Span
from lmc.data.media.files import MediaFile, Medium
from lmc.data.records import BadRecord, Record
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError

SHOWN = 5  # Records behind each count whose places are kept.
SKIPPED = "bad records skipped"
TRUNCATED = "records truncated"
TOO_LONG = "records left out as too long"
REDUCED = "records with fewer tiles"
NO_TARGETS = "records left with nothing to train on"
IN_WINDOWS = "records scored in several windows"
T = TypeVar("T")


class Tally:
    """Counts skipped and truncated records in `facts`, and allows `skip_bad` bad ones."""

    def __init__(self, facts: dict[str, Any], skip_bad: int) -> None:
        self.facts, self.skip_bad = facts, skip_bad
        self.counts = facts["counts"] = Counter[str]()
        self.places = facts["places"] = dict[str, list[str]]()

    def note(self, event: str, place: str) -> None:
        self.counts[event] += 1
        if self.counts[event] <= SHOWN:
            self.places.setdefault(event, []).append(place)

    def skip(self, fault: str) -> None:
        self.note(SKIPPED, fault)
        if self.counts[SKIPPED] > self.skip_bad:
            too_many = f"That is more than data.skip_bad ({self.skip_bad}). The first: {self.places[SKIPPED][0]}"
            advice = too_many if self.skip_bad else "Fix it, or allow N bad records with --data.skip_bad N"
            raise UserError(f"{fault}{'' if fault.endswith(('.', '?')) else '.'} {advice}")

    def add(self, later: Mapping[str, Any]) -> None:
        """Take in the counts, places, formats and longest record of a later part of the same split."""
        self.counts.update(later["counts"])
        for event, places in later["places"].items():
            self.places[event] = [*self.places.get(event, ()), *places][:SHOWN]
        formats = self.facts["formats"]
        formats |= {name: chats or formats.get(name, False) for name, chats in later["formats"].items()}
        self.facts["longest"] = max(self.facts["longest"], later["longest"])

    def converted(self, records: Iterable[Record], convert: Callable[[Record], T]) -> Iterator[T]:
        """What `convert` makes of each record that is not bad."""
        for record in records:
            self.counts["records read"] += 1
            try:
                yield convert(record)
            except BadRecord as error:
                self.skip(f"{record.where}: {error}")
            except UserError as error:
                raise UserError(f"{record.where}: {error}") from None


def counted(count: int, what: str) -> str:
    singular = re.sub(r"(record|word|token|row|target)s", r"\1", what, count=1)
    return f"{count:,} {singular if count == 1 else what}"


class Report(NamedTuple):
    """One split of one source."""

    split: str
    source: str
    formats: list[str]  # those that read its records
    tokens: int
    trained: int | None  # of chats and tasks, in which not every token is a target
    counts: dict[str, int]  # records read, skipped and cut, and unseen words
    places: dict[str, list[str]]  # the first few records behind a count
    rows: int | None = None  # training rows of whole records
    real_share: float | None = None  # how much of those rows is not padding
    mixture_share: float | None = None
    unused_fields: Sequence[str] = ()

    @classmethod
    def of(cls, split: str, source: str, facts: Mapping[str, Any], tokens: int, trained: int | None) -> "Report":
        """From the `facts` that tokenising left."""
        counts = {what: count for what, count in facts["counts"].items() if count}
        formats, unused = list(facts["formats"]), list(facts["unused"])
        return cls(split, source, formats, tokens, trained, counts, facts["places"], unused_fields=unused)

    def check_targets(self) -> None:
        if self.tokens < 2:
            verb = "train on" if self.split == "train" else "score"
            counts = ", ".join(counted(count, what) for what, count in self.counts.items())
            if self.places.keys() & {TRUNCATED, TOO_LONG}:
                counts += ". Longer rows (data.length, data.eval_length) may help"
            raise UserError(f"There is no target to {verb} in {self.source}: {counts or 'it is empty, or too short'}")

    def lines(self) -> list[str]:
        notes = [f"format {' and '.join(self.formats)}"] if self.formats else []
        notes += [f"{self.tokens:,} tokens" + ("" if self.trained is None else f" ({self.trained:,} trained)")]
        notes += [counted(count, what) for what, count in self.counts.items()]
        notes += [f"{counted(self.rows, 'rows')}, {self.real_share:.1%} real tokens"] if self.rows else []
        notes += [f"{self.mixture_share:.1%} of the mixture"] if self.mixture_share else []
        lines = [f"{self.split}: {self.source}: {', '.join(notes)}"]
        lines += [f"  fields left unused: {', '.join(self.unused_fields)}"] if self.unused_fields else []
        for what, places in self.places.items():
            more = self.counts[what] - len(places)
            lines += [f"  {what}:", *(f"    {place}" for place in places), *[f"    and {more:,} more"] * (more > 0)]
        return lines


def read_row(batch: Batch, row: int, tokenizer: Tokenizer) -> Iterator[list[Span]]:
    """Each segment of a row as text: its first input and then its targets, in spans that are trained or not."""
    for segment in np.unique(batch.segments[row][batch.segments[row] > 0]):
        inside = batch.segments[row] == segment
        ids = [batch.tokens[row][inside][0], *batch.targets[row][inside]]
        flags = [False, *(batch.weights[row][inside] > 0).tolist()]
        if not flags[-1] and tokenizer.eos_id == ids[-2]:
            del ids[-1], flags[-1]  # In a window, this is the first token of the next document.
        kinds = [""] * len(ids)
        for kind, media in (batch.media or {}).items():
            for place in np.flatnonzero(media.index[row][inside] >= 0):
                kinds[place] = kind
        ids = [token for token, kind in zip(ids, kinds, strict=True) if not kind]
        spans, end, done = [], 0, 0
        for (trained, kind), run in groupby(zip(flags, kinds, strict=True)):
            if kind:
                spans.append(Span(f"<{kind}: {len(list(run))} tokens>", medium=Medium(kind, MediaFile())))
                continue
            # A token's spelling depends on what comes before it, so each span is decoded from the segment's start.
            end += len(list(run))
            text = tokenizer.decode(ids[:end])
            spans.append(Span(text[done:], trained))
            done = len(text)
        yield spans
