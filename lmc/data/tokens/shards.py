"""Files of tokens as one long run, of which any stretch is read without touching the rest."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np

from lmc.data.fingerprint import token_dtype
from lmc.data.tokens.storage import SizedFile
from lmc.errors import UserError

PAGE = 4096  # entries of an index in one request


@dataclass(slots=True)
class Index:
    """Where each document of a shard ends. This is datatrove's layout: nothing but those offsets, in tokens."""

    file: SizedFile
    documents: int
    tokens: int

    def _stored(self, start: int, stop: int) -> np.ndarray:
        return self.file.array("<i8", start, stop)

    def damaged(self) -> UserError:
        return UserError(
            f"{self.file.address} is damaged, or belongs to other tokens: its documents do not lie in order within "
            f"{self.tokens:,} tokens. Copy or make it again"
        )

    def _page(self, start: int) -> np.ndarray:
        """A page of boundaries between documents. Boundary 0 is the start, and boundary n the end of document n."""
        stop = min(start + PAGE - 1, self.documents)
        page = np.concatenate([np.zeros(int(start == 0), np.int64), self._stored(max(0, start - 1), stop)])
        ends_right = page[-1] == self.tokens if stop == self.documents else page[-1] <= self.tokens
        if page[0] < 0 or not ends_right or (np.diff(page) < 0).any():
            raise self.damaged()
        return page

    def around(self, start: int, stop: int) -> np.ndarray:
        """The boundaries from the last that is at or before `start` to the first that is at or after `stop`."""
        # Documents are alike in length on average, so interpolation mostly finds the page at once. Halving bounds it.
        low, high, low_token, high_token = 0, self.documents, 0, self.tokens
        for turn in count():
            share = 0.5 if turn > 2 and turn % 2 else (start - low_token) / (high_token - low_token)
            first = max(low, min(low + int((high - low) * share) - PAGE // 2, high - PAGE + 1))
            page = self._page(first)
            if page[0] <= start < page[-1]:
                break
            if high - low < PAGE:
                raise self.damaged()
            if page[0] > start:
                high, high_token = first, int(page[0])
            else:
                low, low_token = first + len(page) - 1, int(page[-1])
        pages = [page]
        while pages[-1][-1] < stop:  # Pages overlap by one, so that their order is checked too.
            first += PAGE - 1
            pages.append(self._page(first)[1:])
        bounds = np.concatenate(pages)
        return bounds[np.searchsorted(bounds, start, "right") - 1 : np.searchsorted(bounds, stop) + 1]


@dataclass(slots=True)
class Shard:
    file: SizedFile
    dtype: str
    tokens: int
    header: int = 0  # bytes
    index: Index | None = None
    mask: SizedFile | None = None  # a byte for each token, which says whether it is a target

    @property
    def files(self) -> list[SizedFile]:
        return [file for file in (self.file, self.index and self.index.file, self.mask) if file]

    def ids(self, start: int, stop: int, vocabulary: int) -> np.ndarray:
        ids = self.file.array(self.dtype, start, stop, self.header)
        if ids.max() >= vocabulary or (ids.dtype.kind == "i" and ids.min() < 0):
            place = int(np.argmax((ids < 0) | (ids >= vocabulary)))
            raise UserError(
                f"{self.file.address}: token {start + place:,} has the id {ids[place]:,}, beyond the tokenizer's "
                f"vocabulary of {vocabulary:,}. Another tokenizer made the file, or it is damaged, or its ids are not "
                f"{ids.itemsize} bytes wide"
            )
        return ids


class Stretch(NamedTuple):
    start: int
    tokens: np.ndarray
    ends: np.ndarray  # of the documents that end in it, counted from its start
    trained: np.ndarray | None


class Marks(NamedTuple):
    """The ids that open and close a document, where there is no index."""

    start: int | None = None
    end: int | None = None


class TokenRun:
    """Tokens `start` to `stop` of the joined shards."""

    def __init__(
        self, shards: Sequence[Shard], vocabulary: int, marks: Marks, start: int = 0, stop: int | None = None
    ) -> None:
        self.shards, self.vocabulary, self.marks = shards, vocabulary, marks
        self._firsts = list(accumulate((shard.tokens for shard in shards), initial=-start))
        self._length = self._firsts[-1] if stop is None else stop - start
        self._masked = any(shard.mask for shard in shards)

    def __len__(self) -> int:
        return self._length

    def _parts(self, start: int, stop: int) -> Iterator[tuple[Shard, int, int, int]]:
        """Each shard that has some of these tokens, the place of its first token, and its own range of them."""
        while start < stop:
            number = bisect_right(self._firsts, start) - 1
            first, end = self._firsts[number], min(stop, self._firsts[number + 1])
            yield self.shards[number], first, start - first, end - first
            start = end

    def boundaries(self, start: int, stop: int) -> np.ndarray:
        """Those between documents, from the last at or before `start` to the first at or after `stop`."""
        found = [first + shard.index.around(a, b) for shard, first, a, b in self._parts(start, stop) if shard.index]
        return np.unique(np.clip(np.concatenate([np.empty(0, np.int64), *found]), 0, len(self)))

    def read(self, start: int, stop: int) -> Stretch:
        start, stop = max(0, start), min(stop, len(self))
        parts, trained = list(self._parts(start, stop)), None
        ids = [shard.ids(a, b, self.vocabulary) for shard, _, a, b in parts]
        tokens = np.concatenate(ids, dtype=token_dtype(self.vocabulary), casting="unsafe")
        if self._masked:
            masks = [shard.mask.array("u1", a, b) if shard.mask else np.ones(b - a, "u1") for shard, _, a, b in parts]
            trained = np.concatenate(masks) > 0
        ends = self.boundaries(start, stop)[1:] - start
        if self.marks.end is not None:
            ends = np.flatnonzero(tokens == self.marks.end) + 1
        if self.marks.start is not None:
            ends = np.union1d(ends, np.flatnonzero(tokens[1:] == self.marks.start) + 1)
        return Stretch(start, tokens, ends[ends <= len(tokens)], trained)
