"""Dividing a source into tasks. They follow from the data alone, so any number of workers writes the same shards."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lmc.config.data import DataConfig
from lmc.data.cache import ALWAYS_HASHED, DiskCache
from lmc.data.fingerprint import hash_of
from lmc.data.formats import SplitKind
from lmc.data.listing import File, size_of
from lmc.data.options import source_opener
from lmc.data.preparing.pieces import Piece, ReadFile, divided, even_ranges
from lmc.data.records import Record
from lmc.data.remote import RemoteFile
from lmc.data.sources.holdout import NO_CONTENT, TENTH, Holdout
from lmc.data.sources.readers import read_records
from lmc.data.sources.splits import DataSource, Split
from lmc.data.tokenizers import Tokenizer
from lmc.data.tokens.storage import side_by_side
from lmc.errors import UserError

TASKS = 32  # for a split, unless that would make them smaller or larger than these bytes:
SMALLEST, LARGEST = 2**20, 2**28
# Where a text can be cut, with the word before: at a lone space, or failing that after a lone line break.
AT_SPACE, AT_LINE = re.compile(r"(?<=\s)\S{1,64}(?= \S)"), re.compile(r"\w{1,8}\n(?=\w)")


class Task(NamedTuple):
    """Some pieces of files. With none, the records or characters from `start` to `stop` of the whole split."""

    split: str
    kind: SplitKind
    pieces: tuple[Piece, ...] = ()
    read: ReadFile | None = None
    start: int = 0
    stop: int = 0
    before: str = ""  # the word before a text's start, which only shows the tokenizer how it joins on


class Plan(NamedTuple):
    source: DataSource
    by_file: bool  # whether workers read the files themselves, and so nothing has been through all of the data
    threshold: int  # Records of the training files whose hash is lower validate.


class _QuickCache(DiskCache):
    """Only the workers read a large source: the sizes and times of its files stand in for their hashes."""

    def digest(self, files: Sequence[File]) -> str:
        local = [file for file in files if not isinstance(file, RemoteFile) and self.folder not in file.parents]
        if sum(map(size_of, local)) <= ALWAYS_HASHED:
            return super().digest(files)
        return hash_of([[file.stat().st_size, int(file.stat().st_mtime)] for file in local])


def open_whole(config: DataConfig, cache: DiskCache) -> DataSource:
    """The source as `lmc train` opens it."""
    return next(source_opener(config, cache).open(*config.sources[0]))


@dataclass
class Sieve:
    """Tells which records validate."""

    holdout: Holdout
    kind: SplitKind
    threshold: int

    @staticmethod
    def of(config: DataConfig, kind: SplitKind, threshold: int) -> "Sieve":
        return Sieve(source_opener(config, DiskCache(None)).holdout_rule, kind, threshold)

    def validates(self, record: Record) -> bool:
        return self.holdout.content_hash(record, self.kind) < self.threshold

    def suffices(self, split: Split) -> bool:
        """Whether there are records enough on both sides for `holdout.choose` to go by the threshold alone."""
        low, high = set[int](), set[int]()
        for record in split.read():
            if (value := self.holdout.content_hash(record, self.kind)) != NO_CONTENT:
                if value < self.threshold or len(high) < 10:
                    (low if value < self.threshold else high).add(value)
                if len(low) >= 2 and high and len(low) + len(high) >= 10:
                    return True
        return False


def plan_source(config: DataConfig, cache: DiskCache, valid_share: float | None) -> Plan:
    opener = source_opener(config, _QuickCache(config.cache_dir))._replace(holds_out=False)
    source = next(opener.open(*config.sources[0]))
    if "train" not in source.splits:
        raise UserError(f"{source.path} has no train split, only {' and '.join(source.splits)}")
    train, by_file = source.splits["train"], all(split.read_file for split in source.splits.values())
    sieve = Sieve.of(config, train.kind, TENTH if valid_share is None else int(valid_share * 2**64))
    if by_file and "valid" not in source.splits and config.holdout != "tail" and sieve.suffices(train):

        def side(label: str, held: bool) -> Split:
            def read() -> Iterator[Record]:
                return (record for record in train.read() if sieve.validates(record) == held)

            key = [train.key, sieve.threshold, held]
            return replace(train, name=f"{label} of {train.name}", key=key, read=read, held_out="hash")

        labels = ("nine tenths", "a tenth") if valid_share is None else ("the rest", f"{100 * valid_share:g}%")
        sides = {"train": side(labels[0], False), "valid": side(labels[1], True)}
        return Plan(source._replace(splits=source.splits | sides), True, sieve.threshold)
    if valid_share is not None:
        raise UserError(
            "--valid-share needs files of records, no validation split or data.holdout tail, and records enough for "
            "that share to have two"
        )
    if by_file and "valid" in source.splits:
        return Plan(source, True, 0)
    return Plan(open_whole(config, cache), False, 0)


def tasks_of(plan: Plan, tokenizer: Tokenizer) -> list[Task]:
    tasks: list[Task] = []
    for name, split in plan.source.splits.items():
        if split.kind == "text":
            tasks += _text_tasks(name, split, tokenizer)
        elif not plan.by_file:
            sizes = [len(str(record.value)) for record in split.read()]
            ranges = even_ranges(len(sizes), min(TASKS, 1 + sum(sizes) // SMALLEST))
            tasks += [Task(name, split.kind, start=start, stop=stop) for start, stop in ranges]
        elif not (plan.threshold and name == "valid"):
            tasks += _file_tasks(name, split)
    return tasks


def _file_tasks(name: str, split: Split) -> Iterator[Task]:
    """A large file is divided, and small ones go together."""
    sizes, read = list(map(size_of, split.files)), split.read_file
    assert read
    total = sum(sizes)
    target = min(max(-(-total // TASKS), SMALLEST), LARGEST)

    def pieces_of(number: int) -> list[Piece]:
        file, parts = split.files[number], round(sizes[number] / target)
        if parts < 2 or getattr(read, "func", None) is not read_records:  # A file may be one document.
            return [Piece(file)]
        return divided(file, parts, read, worth_a_pass=sizes[number] > 2 * total / TASKS)

    waiting, waiting_size = list[Piece](), 0
    for size, pieces in zip(sizes, side_by_side(pieces_of, range(len(sizes))), strict=True):
        if waiting and (len(pieces) > 1 or waiting_size + size > target):
            yield Task(name, split.kind, tuple(waiting), read)
            waiting, waiting_size = [], 0
        if len(pieces) > 1:
            yield from (Task(name, split.kind, (piece,), read) for piece in pieces)
        else:
            waiting, waiting_size = waiting + pieces, waiting_size + size
    if waiting:
        yield Task(name, split.kind, tuple(waiting), read)


def _text_tasks(name: str, split: Split, tokenizer: Tokenizer) -> Iterator[Task]:
    """A text is cut only where its halves give the tokens that it does whole."""
    total = sum(map(len, split.read()))
    step, start, before, offset = max(total // TASKS, SMALLEST), 0, "", 0
    for chunk in split.read():
        while match := _next_cut(chunk, max(0, start + step - offset), tokenizer):
            yield Task(name, "text", start=start, stop=offset + match.end(), before=before)
            start, before = offset + match.end(), match[0]
        offset += len(chunk)
    yield Task(name, "text", start=start, stop=total, before=before)


def _next_cut(text: str, start: int, tokenizer: Tokenizer) -> re.Match[str] | None:
    match = AT_SPACE.search(text, start) or (None if tokenizer.unit == "word" else AT_LINE.search(text, start))
    if match and tokenizer.unit == "subword":
        head = tokenizer.encode(match[0])
        return match if tokenizer.encode(text[match.start() : match.end() + 64])[: len(head)] == head else None
    return match
