"""Records that can only be read in order: the splits of such a source, and training rows from them."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np

from lmc.batch import Batch
from lmc.data.cache import hash_of
from lmc.data.files import extension
from lmc.data.holdout import REPEATED, Holdout, choose
from lmc.data.order import Draws, Rows, gather, shuffled
from lmc.data.records import Record, read_lines, read_records
from lmc.data.splits import Part, kind_of
from lmc.errors import RunError

EVAL_RECORDS = 10_000
# From a state and the count of records before it: the records that follow, and a function that tells the state.
Reader = Callable[[Any, int], tuple[Iterator[Record], Callable[[], Any]]]


def read_files(paths: Sequence[Path], state: Any, count: int) -> tuple[Iterator[Record], Callable[[], Any]]:
    """With `paths` given, a `Reader` of local files."""
    state = state or {"file": 0, "read": 0}

    def records() -> Iterator[Record]:
        for path in paths[state["file"] :]:
            read = read_lines if extension(path) == ".txt" else read_records
            for record in islice(read(path), state["read"], None):
                state["read"] += 1
                yield record
            state.update(file=state["file"] + 1, read=0)

    return records(), state.copy


@dataclass(frozen=True)
class Feed:
    """A streamed split that can be read on from any place that it has reached."""

    reader: Reader
    name: str
    trains: Callable[[int, Record], bool] = lambda number, record: True  # The others validate.

    def start(self, size: int) -> list[Record]:
        return next(self.buffers(size), ([], None))[0]

    def buffers(self, size: int, place: Any = None) -> Iterator[tuple[list[Record], Any]]:
        """Lists of `size` records, each with the place after it, as JSON."""
        count, state = (place["records"], copy.deepcopy(place["state"])) if place else (0, None)
        records, tell = self.reader(state, count)
        while group := list(islice(records, size)):
            kept = [record for number, record in enumerate(group, count) if self.trains(number, record)]
            count += len(group)
            yield kept, {"records": count, "state": tell()}


def stream_parts(
    readers: Mapping[str, Reader], path: str, digest: str | None, size: int, holdout: Holdout
) -> dict[str, Part]:
    """Each part reads only the start of its stream. That of `train` also has the feed from which training reads."""
    if holdout.whole_file and digest and len(readers) == 1:
        [reader] = readers.values()
        return {"valid": Part(path, [digest, "stream"], lambda: reader(None, 0)[0], kind_of(reader(None, 0)[0]))}

    def part(name: str, records: list[Record], **more: Any) -> Part:
        key = [digest, hash_of([repr(record.value) for record in records])]
        return Part(name, key, partial(iter, records), kind_of(records), **more)

    parts = {}
    for split, reader in readers.items():
        feed = Feed(reader, f"{path} ({split})")
        if split != "train":
            records = feed.start(EVAL_RECORDS + 1)
            whole = len(records) <= EVAL_RECORDS
            name = feed.name if whole else f"the first {EVAL_RECORDS:,} records of {feed.name}"
            parts[split] = part(name, records[:EVAL_RECORDS], whole=whole)
            continue
        if "valid" not in readers:
            feed, name, records, method = _hold_out(feed, size, holdout)
            parts["valid"] = part(name, records, held_out=method)
        parts["train"] = part(f"the start of {feed.name}", feed.start(size), stream=feed)
    return parts


def _hold_out(feed: Feed, size: int, holdout: Holdout) -> tuple[Feed, str, list[Record], str]:
    """The feed without some records from its start, and those records, with their name and how they were chosen."""
    records = feed.start(max(size, EVAL_RECORDS) if holdout.by_hash else size)
    content_hash = partial(holdout.content_hash, kind=kind_of(records))
    if holdout.by_hash:
        hashes = np.array([content_hash(record) for record in records], np.uint64)
        chosen = choose(hashes)
        if held_out := set(hashes[chosen].tolist()):
            rest = replace(feed, trains=lambda _, record: content_hash(record) not in held_out)
            name = f"a tenth of the first {len(records):,} records of {feed.name}"
            return rest, name, list(compress(records, chosen)), "hash"
    count = -(-len(records[:size]) // 10)
    rest = replace(feed, trains=lambda number, _: number >= count)
    return rest, f"the first {count:,} records of {feed.name}{REPEATED * holdout.by_hash}", records[:count], "tail"


class Stream(Draws):
    """Each buffer of records becomes rows, which are shuffled among themselves. At its end the feed starts again.

    A draw's row does not depend on what was drawn before, so a bookmark only saves reading: it holds the place of a
    buffer and the number of its first draw. Every host reads the same stream and takes its own rows from it.
    """

    def __init__(self, feed: Feed, size: int, to_rows: Callable[[list[Record]], Rows], seed: int | None) -> None:
        self.feed, self.size, self.to_rows, self.seed = feed, size, to_rows, seed
        self.seek(None)

    def bookmark(self) -> Any:
        return self.mark

    def seek(self, bookmark: Any) -> None:
        self.mark = bookmark or {"draw": 0, "place": None}
        self.rows: Rows | tuple[()] = ()
        self.buffers = self._buffers(**self.mark)

    def _buffers(self, draw: int, place: Any) -> Iterator[tuple[dict[str, Any], Rows]]:
        while True:
            barren = place is None
            for records, after in self.feed.buffers(self.size, place):
                if len(rows := self.to_rows(records)):
                    yield {"draw": draw, "place": place}, rows
                    draw, barren = draw + len(rows), False
                place = after
            if barren:
                raise RunError(f"{self.feed.name} no longer has anything to train on")
            place = None

    def take(self, draws: np.ndarray) -> Batch:
        if draws.min() < self.mark["draw"]:
            self.seek(None)
        sources: list[Any] = []
        which, numbers = np.empty_like(draws), np.empty_like(draws)
        for index in np.argsort(draws):
            while draws[index] >= self.mark["draw"] + len(self.rows):
                self.mark, self.rows = next(self.buffers)
            if not sources or sources[-1][1] is not self.rows:
                sources.append((self.mark["draw"], self.rows))
            which[index], numbers[index] = len(sources) - 1, draws[index] - self.mark["draw"]
        for index, (first, rows) in enumerate(sources if self.seed is not None else ()):
            numbers[which == index] = shuffled(
                numbers[which == index], len(rows), (first << 32 | (self.seed or 0)) % 2**64
            )
        return gather([rows for _, rows in sources], which, numbers)
