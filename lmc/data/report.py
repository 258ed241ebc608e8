"""What the data holds, for people to read: counts for each split, and rows as text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from lmc.batch import Batch
from lmc.data.example import Span
from lmc.data.media.files import MediaFile, Medium
from lmc.data.tally import TOO_LONG, TRUNCATED
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError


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
        """From the `facts` of a `Tally`."""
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
