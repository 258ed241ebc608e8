"""The splits of a source, before any tokenizer sees them: found by their names, or held out from the training data."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice
from pathlib import Path
from typing import Any, AnyStr, Literal

from lmc.data.cache import Cache
from lmc.data.chat import is_chat
from lmc.data.files import extension, files_under, visible
from lmc.data.records import EXTENSIONS, Record
from lmc.errors import UserError

log = logging.getLogger(__name__)

SPLIT_NAMES = {"train": ("train",), "valid": ("valid", "validation", "val", "dev", "eval"), "test": ("test",)}
Kind = Literal["text", "documents", "chat", "tasks"]
WINDOWED = ("text", "documents")  # The kinds that can be cut anywhere.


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


def _names(chosen: Mapping[str, str]) -> dict[str, list[str]]:
    """What each split may be called, where `data.splits` has `chosen` some names. The first that is present counts."""
    usual = {split: [name for name in names if name not in chosen.values()] for split, names in SPLIT_NAMES.items()}
    return usual | {split: [name] for split, name in chosen.items()}


def _check_chosen(chosen: Mapping[str, str], found: Iterable[str], place: Any, present: Sequence[str]) -> None:
    for name in (name for split, name in chosen.items() if split not in found):
        raise UserError(
            f"data.splits: {place} has no split {name}, only {_listed(present, 20)}. "
            "Give other names, or a bare --data.splits for the usual ones."
        )


def _listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + ", ..." * (len(names) > most)


def name_splits(present: Sequence[str], chosen: Mapping[str, str], place: str) -> dict[str, str]:
    """Which of a data set's own splits serves as each of ours. A lone split trains, whatever it is called."""
    found = {split: name for split, names in _names(chosen).items() for name in names[::-1] if name in present}
    _check_chosen(chosen, found, place, present)
    unread = [name for name in present if name not in found.values()]
    if not found and len(present) == 1:
        return {"train": present[0]}
    if not found:
        raise UserError(
            f"{place} has the splits {_listed(present, 20)}. Say which to use: --data.splits train=NAME valid=NAME"
        )
    if unread and not chosen:
        log.warning("Not read in %s, unless data.splits names them: %s", place, _listed(unread, 5))
    return found


def find_splits(folder: Path, chosen: Mapping[str, str] | None = None) -> dict[str, list[Path]]:
    """The files of each split that a folder names: train.txt, train-001.jsonl.gz or train/..., and so on.

    Failing that, names such as my_train.csv and my_test.csv count, so that held-out files are never trained on.
    """
    children = visible(folder)

    def named(pattern: str) -> dict[str, list[Path]]:
        found = {}
        for split, names in _names(chosen or {}).items():
            for name in names:
                matches = re.compile(pattern.format(re.escape(name)), re.IGNORECASE).fullmatch
                if files := [file for child in children if matches(child.name) for file in files_under(child)]:
                    found[split] = files
                    break
        return found

    found = named(r"({})([-_]?\d.*|\..*)?")
    if "train" not in found and len(loose := named(r"(.*[-_. ])?({})([-_. \d].*)?")) > 1 and "train" in loose:
        found = loose
    for (one, files), (other, more) in combinations(found.items(), 2):
        if both := set(files) & set(more):
            fix = "name each of them in data.splits" if chosen else "rename it"
            raise UserError(f"{min(both)} is named like both the {one} and the {other} split: {fix}")
    return found


def split_files(place: Path, chosen: Mapping[str, str], *, records: bool) -> dict[str, list[Path]]:
    """The files of each split. Where `records` are wanted, a folder's other files, such as media, are passed over."""
    if not place.is_dir():
        return {"train": [place]}

    def kept(splits: dict[str, list[Path]]) -> dict[str, list[Path]]:
        wanted = {s: [p for p in paths if not records or extension(p) in EXTENSIONS] for s, paths in splits.items()}
        return {split: _without_copies(paths) for split, paths in wanted.items() if paths}

    splits, children = kept(find_splits(place, chosen)), visible(place)
    _check_chosen(chosen, splits, place, [child.name for child in children])
    used = {path for paths in splits.values() for path in paths}
    endings = set(map(extension, used)) - {""}
    unread = [path.name for path in children if path not in used and extension(path) in endings]
    if unread and not chosen:
        log.warning("Not read in %s, where the splits go by their names: %s", place, _listed(unread, 5))
    if splits := splits or kept({"train": files_under(place)}):
        return splits
    raise UserError(f"The folder {place} has no {'.jsonl or .json ' * records}files")


def _without_copies(paths: list[Path]) -> list[Path]:
    """Data that is read twice, packed and unpacked or in two formats, would also train on the tenth held out."""
    seen: dict[str, Path] = {}
    for path in paths:
        name = re.sub(f"({'|'.join(map(re.escape, EXTENSIONS))})?(\\.gz)?$", "", str(path), flags=re.IGNORECASE)
        if seen.setdefault(name, path) != path:
            raise UserError(f"{seen[name]} and {path.name} look like the same data twice: move or rename one")
    return paths


def with_validation(parts: dict[str, Part], cache: Cache, whole: bool, *, at_space: bool = False) -> dict[str, Part]:
    """These splits and one that validates, which with `whole` is all of a lone one."""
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
