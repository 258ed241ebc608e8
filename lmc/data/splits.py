"""The splits of a source, before any tokenizer sees them: found by their names, or held out from the training data."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice
from pathlib import Path
from typing import Any, AnyStr, Literal

from lmc.data.cache import Cache
from lmc.data.chat import is_chat
from lmc.data.files import extension, files_under
from lmc.data.records import EXTENSIONS, Record
from lmc.errors import UserError

log = logging.getLogger(__name__)

SPLIT_NAMES = {"train": ("train",), "valid": ("valid", "validation", "val", "dev", "eval"), "test": ("test",)}
Kind = Literal["text", "documents", "chat", "tasks"]


@dataclass(frozen=True)
class Part:
    """One split of one source, as it is stored."""

    name: str  # for messages
    key: Any  # JSON that changes whenever the contents do, and not when they move
    read: Callable[[], Iterator[Any]]  # chunks of a text, or else records
    kind: Kind = "text"
    stream: Any = None  # for a stream, the feed that training reads; `read` then gives only its start

    @staticmethod
    def of_files(
        paths: Sequence[Path], how: Any, cache: Cache, read: Callable[[], Iterator[Any]], kind: Kind = "text"
    ) -> "Part":
        """Files that are read in the manner named by `how`."""
        others = f"{len(paths) - 1:,} more" if paths[3:] else " and ".join(path.name for path in paths[1:])
        name = f"{paths[0]} and {others}" if others else str(paths[0])
        return Part(name, [cache.digest(paths), how], read, kind)


def kind_of(records: Iterable[Record]) -> Kind:
    """What a data set holds, to judge by its first sound record."""
    fields = next((record.value for record in records if isinstance(record.value, dict)), {})
    return "chat" if is_chat(fields) else "tasks" if "taskname" in fields else "documents"


def find_splits(folder: Path) -> dict[str, list[Path]]:
    """The files of each split that a folder names: train.txt, train-001.jsonl.gz or train/..., and so on.

    Failing that, names such as my_train.csv and my_test.csv count, so that held-out files are never trained on.
    Of a split's names, only the first that is present counts.
    """
    children = [child for child in sorted(folder.glob("*")) if not child.name.startswith(".")]

    def named(pattern: str) -> dict[str, list[Path]]:
        found = {}
        for split, names in SPLIT_NAMES.items():
            for name in names:
                matches = re.compile(pattern.format(name), re.IGNORECASE).fullmatch
                if files := [file for child in children if matches(child.name) for file in files_under(child)]:
                    found[split] = files
                    break
        return found

    exact = named(r"({})([-_]?\d.*|\..*)?")
    if "train" not in exact and len(loose := named(r"(.*[-_. ])?({})([-_. \d].*)?")) > 1 and "train" in loose:
        for (one, files), (other, more) in combinations(loose.items(), 2):
            if both := set(files) & set(more):
                raise UserError(f"{min(both)} is named like both the {one} and the {other} split: rename it")
        return loose
    return exact


def split_files(place: Path, *, records: bool) -> dict[str, list[Path]]:
    """The files of each split. Where `records` are wanted, a folder's other files, such as media, are passed over."""
    if not place.is_dir():
        return {"train": [place]}

    def kept(splits: dict[str, list[Path]]) -> dict[str, list[Path]]:
        chosen = {s: [p for p in paths if not records or extension(p) in EXTENSIONS] for s, paths in splits.items()}
        return {split: paths for split, paths in chosen.items() if paths}

    if splits := kept(find_splits(place)):
        used = {path for paths in splits.values() for path in paths}
        endings = set(map(extension, used))
        unread = [p.name for p in sorted(place.glob("[!.]*")) if p not in used and extension(p) in endings - {""}]
        if unread:
            names = ", ".join(unread[:5]) + ", ..." * (len(unread) > 5)
            log.warning("Not read in %s, where the splits go by their names: %s", place, names)
        return splits
    if splits := kept({"train": files_under(place)}):
        return splits
    raise UserError(f"The folder {place} has no {'.jsonl or .json ' * records}files")


def with_validation(parts: dict[str, Part], cache: Cache, whole: bool, *, at_space: bool = False) -> dict[str, Part]:
    if whole and len(parts) == 1:
        return {"valid": next(iter(parts.values()))}
    if "train" in parts and "valid" not in parts:
        return parts | _hold_out(parts["train"], cache, at_space=at_space)
    return parts


def between(chunks: Iterable[AnyStr], start: int, stop: int) -> Iterator[AnyStr]:
    """A slice of a text that comes in chunks."""
    offset = 0
    for chunk in chunks:
        if offset >= stop:
            return
        if piece := chunk[max(0, start - offset) : stop - offset]:
            yield piece
        offset += len(chunk)


def _hold_out(part: Part, cache: Cache, *, at_space: bool = False) -> dict[str, Part]:
    """Nine tenths to train on and the last to validate, by characters or records, so that all tokenizers agree.

    With `at_space`, the cut moves on to the end of a word.
    """

    def measure() -> tuple[int, int]:
        size = sum(len(item) if part.kind == "text" else 1 for item in part.read())
        cut = size * 9 // 10
        for chunk in between(part.read(), cut, size) if at_space else ():
            if space := re.search(r"\s", chunk):
                return cut + space.end(), size
            cut += len(chunk)
        return cut, size

    def piece(label: str, start: int, stop: int) -> Part:
        take: Any = between if part.kind == "text" else islice
        key = [part.key, start, stop]
        return replace(part, name=f"the {label} of {part.name}", key=key, read=lambda: take(part.read(), start, stop))

    cut, size = cache.value(["tenths", part.key, at_space], measure)
    return {"train": piece("first nine tenths", 0, cut), "valid": piece("last tenth", cut, size)}
