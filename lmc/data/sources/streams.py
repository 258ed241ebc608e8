"""The splits of a source whose records can only be read in order."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np

from lmc.data.fingerprint import hash_of
from lmc.data.listing import File, size_of
from lmc.data.records import Record
from lmc.data.sources.holdout import REPEATED, Holdout, choose
from lmc.data.sources.splits import Split

EVAL_RECORDS = 10_000
UNEVEN = 1.125  # A lane with much less to read than another would repeat its records while the other's are unseen.
Reading = tuple[Iterator[Record], Callable[[], Any]]  # the records, and a function that returns the current state


class Share(NamedTuple):
    """Every `step`th of some things, from the `first` on."""

    first: int = 0
    step: int = 1


class Reader(NamedTuple):
    read: Callable[[Share, Any, int], Reading]  # from a share of the files, a saved state, and the records before it
    sizes: Sequence[int]  # of the files, in any unit


def file_reader(paths: Sequence[File], read: Callable[[File], Iterator[Record]]) -> Reader:
    return Reader(partial(_read_files, paths, read), list(map(size_of, paths)))


def _read_files(
    paths: Sequence[File], read: Callable[[File], Iterator[Record]], share: Share, state: Any, count: int
) -> Reading:
    state = state or {"file": 0, "read": 0}

    def records() -> Iterator[Record]:
        for path in paths[share.first :: share.step][state["file"] :]:
            for record in islice(read(path), state["read"], None):
                state["read"] += 1
                yield record
            state.update(file=state["file"] + 1, read=0)

    return records(), state.copy


@dataclass(frozen=True)
class Feed:
    """A streamed split that can resume from any place that it has reported."""

    reader: Reader
    name: str
    trains: Callable[[int, Record], bool] = lambda number, record: True  # The others validate.
    files: Share = Share()  # noqa: RUF009
    records: Share = Share()  # of those in these files  # noqa: RUF009

    def lane(self, number: int, lanes: int) -> "Feed":
        """One of so many parts. Lanes get files of their own as far as those deal evenly, and else share them."""
        if lanes == 1:
            return self
        sizes = self.reader.sizes
        groups = max(n for n in range(1, lanes + 1) if lanes % n == 0 and _deal_evenly(sizes, n))
        files, records = Share(number % groups, groups), Share(number // groups, lanes // groups)
        return replace(self, name=f"Lane {number + 1} of {lanes} of {self.name}", files=files, records=records)

    def start(self, size: int) -> list[Record]:
        return next(self.buffers(size), ([], None))[0]

    def buffers(self, size: int, place: Any = None) -> Iterator[tuple[list[Record], Any]]:
        """Lists of `size` records, each with the place after it, as JSON."""
        count, state = (place["records"], copy.deepcopy(place["state"])) if place else (0, None)
        records, current_state = self.reader.read(self.files, state, count)
        first, step = self.records
        while True:
            kept, before = [], count
            for record in islice(records, size * step):
                if count % step == first and self.trains(count, record):
                    kept.append(record)
                count += 1
            if count == before:
                return
            yield kept, {"records": count, "state": current_state()}


def _deal_evenly(sizes: Sequence[int], groups: int) -> bool:
    totals = [sum(sizes[first::groups]) for first in range(groups)]
    return groups == 1 or 0 < max(totals) <= UNEVEN * min(totals)


def stream_splits(
    path: str, size: int, holdout: Holdout, readers: Mapping[str, Reader], digest: str | None
) -> dict[str, Split]:
    """Each split reads only the start of its stream. That of `train` also has the feed from which training reads."""
    if holdout.whole_file and digest and len(readers) == 1:
        [reader] = readers.values()
        return {"valid": Split(path, [digest, "stream"], lambda: reader.read(Share(), None, 0)[0])}

    def start_of(name: str, records: list[Record], **more: Any) -> Split:
        key = [digest, hash_of([repr(record.value) for record in records])]
        return Split(name, key, partial(iter, records), **more)

    splits = {}
    for role, reader in readers.items():
        feed = Feed(reader, f"{path} ({role})")
        if role != "train":
            records = feed.start(EVAL_RECORDS + 1)
            whole = len(records) <= EVAL_RECORDS
            name = feed.name if whole else f"the first {EVAL_RECORDS:,} records of {feed.name}"
            splits[role] = start_of(name, records[:EVAL_RECORDS], whole=whole)
            continue
        if "valid" not in readers:
            feed, name, records, method = _hold_out(feed, size, holdout)
            splits["valid"] = start_of(name, records, held_out=method)
        splits["train"] = start_of(f"the start of {feed.name}", feed.start(size), stream=feed)
    return splits


def _hold_out(feed: Feed, size: int, holdout: Holdout) -> tuple[Feed, str, list[Record], str]:
    """The feed without some records from its start, and those records, with their name and how they were chosen."""
    records = feed.start(max(size, EVAL_RECORDS) if holdout.by_hash else size)
    content_hash = partial(holdout.content_hash, kind=holdout.kind_of(records))
    if holdout.by_hash:
        hashes = np.array([content_hash(record) for record in records], np.uint64)
        chosen = choose(hashes)
        if held_out := set(hashes[chosen].tolist()):
            rest = replace(feed, trains=lambda _, record: content_hash(record) not in held_out)
            name = f"a tenth of the first {len(records):,} records of {feed.name}"
            return rest, name, list(compress(records, chosen)), "hash"
    count = -(-len(records[:size]) // 10)
    undivided = feed.reader._replace(sizes=())  # Records have these numbers only if all files are read in turn.
    rest = replace(feed, reader=undivided, trains=lambda number, _: number >= count)
    return rest, f"the first {count:,} records of {feed.name}{REPEATED * holdout.by_hash}", records[:count], "tail"
