"""The splits of a source whose records can only be read in order."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np

from lmc.data.fingerprint import hash_of
from lmc.data.records import Record
from lmc.data.sources.holdout import REPEATED, Holdout, choose
from lmc.data.sources.splits import Split

EVAL_RECORDS = 10_000
# (saved state, records read before it) -> (the records that follow, a function that returns the current state)
Reader = Callable[[Any, int], tuple[Iterator[Record], Callable[[], Any]]]


def read_files(
    paths: Sequence[Path], read: Callable[[Path], Iterator[Record]], state: Any, count: int
) -> tuple[Iterator[Record], Callable[[], Any]]:
    """With `paths` and `read` given, a `Reader` of local files."""
    state = state or {"file": 0, "read": 0}

    def records() -> Iterator[Record]:
        for path in paths[state["file"] :]:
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

    def start(self, size: int) -> list[Record]:
        return next(self.buffers(size), ([], None))[0]

    def buffers(self, size: int, place: Any = None) -> Iterator[tuple[list[Record], Any]]:
        """Lists of `size` records, each with the place after it, as JSON."""
        count, state = (place["records"], copy.deepcopy(place["state"])) if place else (0, None)
        records, current_state = self.reader(state, count)
        while group := list(islice(records, size)):
            kept = [record for number, record in enumerate(group, count) if self.trains(number, record)]
            count += len(group)
            yield kept, {"records": count, "state": current_state()}


def stream_splits(
    path: str, size: int, holdout: Holdout, readers: Mapping[str, Reader], digest: str | None
) -> dict[str, Split]:
    """Each split reads only the start of its stream. That of `train` also has the feed from which training reads."""
    if holdout.whole_file and digest and len(readers) == 1:
        [reader] = readers.values()
        return {"valid": Split(path, [digest, "stream"], lambda: reader(None, 0)[0])}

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
    rest = replace(feed, trains=lambda number, _: number >= count)
    return rest, f"the first {count:,} records of {feed.name}{REPEATED * holdout.by_hash}", records[:count], "tail"
