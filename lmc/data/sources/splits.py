"""A source and its splits, before any tokenizer sees them, and how a folder's names give the splits."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache as memoize
from itertools import combinations
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lmc.data.cache import DiskCache
from lmc.data.files import EXTENSIONS, PACKED, extension, files_under, visible
from lmc.data.formats import SplitKind
from lmc.data.listing import File, Folder, Place
from lmc.data.media.files import MediaRoot
from lmc.data.remote import RemoteFile
from lmc.errors import UserError

log = logging.getLogger(__name__)

SPLIT_NAMES = {"train": ("train",), "valid": ("valid", "validation", "val", "dev", "eval"), "test": ("test",)}
VALID_SET = "valid/"  # before the name of a further validation set, as that of its split
WINDOWED = ("text", "documents")  # The kinds that can be cut anywhere.
ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|citation|changelog|vocab|metadata|dataset_infos?|sample_submission)\..*", re.IGNORECASE
)


@dataclass(frozen=True)
class Split:
    """One split of one source, as it is stored."""

    name: str  # for messages
    key: Any  # JSON that changes whenever the contents do, and not when they move
    read: Callable[[], Iterator[Any]]  # chunks of a text, or else records
    kind: SplitKind = "documents"
    stream: Any = None  # for a stream, the feed that training reads; `read` then gives only its start
    held_out: Literal["hash", "tail"] | None = None  # the method, if it was cut from the training split
    whole: bool = True  # False for the start of a stream that goes on
    media_folders: tuple[Path, ...] = ()  # where a library has put the files that the records name
    files: tuple[File, ...] = ()  # those that `read` goes through, of which it gives only a part if `held_out`
    read_file: Callable[[File], Iterator[Any]] | None = None  # the records of one of them
    stored: Any = None  # for tokens that were made earlier, how to open them; `read` then gives nothing

    @staticmethod
    def of_files(
        paths: Sequence[File], how: Any, cache: DiskCache, read: Callable[[], Iterator[Any]], kind: SplitKind = "text"
    ) -> "Split":
        """`how` names the reader, which is part of the key."""
        others = f"{len(paths) - 1:,} more" if paths[3:] else " and ".join(path.name for path in paths[1:])
        name = f"{paths[0]} and {others}" if others else str(paths[0])
        key = [cache.digest(paths), [extension(path) for path in paths], how]
        return Split(name, key, read, kind, files=tuple(paths))


class DataSource(NamedTuple):
    dataset: str
    path: str
    weight: float
    splits: dict[str, Split]
    root: MediaRoot
    prefix: str  # how the places of its records begin


def _names(chosen: Mapping[str, str]) -> dict[str, list[str]]:
    """What each split may be called, where `data.splits` has `chosen` some names. The first that is present counts."""
    usual = {split: [name for name in names if name not in chosen.values()] for split, names in SPLIT_NAMES.items()}
    return usual | {split: [name] for split, name in chosen.items()}


def _check_chosen(chosen: Mapping[str, str], found: Iterable[str], place: Any, present: Sequence[str]) -> None:
    for split, name in chosen.items():
        if split not in found:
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
        log.info("%s has further splits, which data.splits can choose: %s", place, _listed(unread, 5))
    return found


def find_splits(folder: Path | Folder, chosen: Mapping[str, str] | None = None) -> dict[str, list[Any]]:
    """The files of each split that a folder names: train.txt, train-001.jsonl.gz or train/..., and so on.

    Failing that, a split's name may stand among other words, as in my_train.csv and my_test.csv. At an address or under
    a pattern, the names may also stand in subfolders, as in the hub's data/train-00000-of-00002.parquet.
    """
    children = visible(folder)
    by_name = {child.name: child for child in children}
    files_of = memoize(lambda name: files_under(by_name[name]))

    def named(pattern: str) -> dict[str, list[re.Match[str]]]:
        found = {}
        for split, names in _names(chosen or {}).items():
            for name in names:
                matches = (re.fullmatch(pattern.format(re.escape(name)), c.name, re.IGNORECASE) for c in children)
                if own := [match for match in matches if match and files_of(match.string)]:
                    found[split] = own
                    break
        return found

    found = named(r"{}([-_]?\d.*|\..*)?")
    if "train" not in found and _are_splits(loose := named(r"(.*[-_. ])?{}([-_. \d].*)?"), children):
        found = loose
    splits = {split: [file for match in own for file in files_of(match.string)] for split, own in found.items()}
    for subfolder in [child for child in children if isinstance(child, Folder) and not found]:
        for split, files in find_splits(subfolder, chosen).items():
            splits.setdefault(split, []).extend(files)
    for (one, files), (other, more) in combinations(splits.items(), 2):
        if both := set(files) & set(more):
            fix = "name each of them in data.splits" if chosen else "rename it"
            raise UserError(f"{min(map(str, both))} is named like both the {one} and the {other} split: {fix}")
    return splits


def _are_splits(found: Mapping[str, Sequence[re.Match[str]]], children: Sequence[Place]) -> bool:
    """Whether names that hold the word train, and another split's, mean them as splits and not as parts of titles.

    They do if they are alike but for that word and any numbers, or if they name all of a folder's tables.
    """
    if "train" not in found or len(found) < 2:
        return False

    def other_words(match: re.Match[str]) -> tuple[str, ...]:
        before, after = match[1] or "", (match[2] or "").partition(".")[0]
        return tuple(re.findall(r"[^\W\d_]+", f"{before} {after}".lower()))

    trained, *held_out = ({other_words(match) for match in matches} for matches in found.values())
    if any(trained & words for words in held_out):
        return True
    tables = {child.name for child in children if extension(child) in (*EXTENSIONS, ".tar")}
    return tables == {match.string for matches in found.values() for match in matches}


def split_files(
    place: Place, chosen: Mapping[str, str], endings: Sequence[str] = (), *, skip_others: bool = False
) -> dict[str, list[File]]:
    """The files of each split, of these `endings` if any are given. Where no name says train, the other files train.

    No file that may be data is left out, unless the user has `chosen` the splits or said to `skip_others`.
    """
    if isinstance(place, RemoteFile) or not place.is_dir():
        return {"train": files_under(place)}

    def wanted(paths: Iterable[File]) -> list[File]:
        return _without_copies([path for path in paths if not endings or extension(path) in endings])

    splits = {split: files for split, paths in find_splits(place, chosen).items() if (files := wanted(paths))}
    _check_chosen(chosen, splits, place, [child.name for child in visible(place)])
    if not splits:
        files = wanted(_without_notes(files_under(place)) if isinstance(place, Folder) else files_under(place))
        return {"train": files} if files else {}
    others = [] if chosen or skip_others else _other_files(place, splits)
    if others and "train" in splits:
        names = _listed([str(path).removeprefix(f"{place}/") for path in others], 5)
        raise UserError(
            f"In {place} the splits go by their names, and none has {names}. To train on such a file, put it with "
            "the training files in a folder named train. To leave it out, give --data.skip_other_files."
        )
    return ({"train": wanted(others)} if others else {}) | splits


def _other_files(folder: Path | Folder, splits: Mapping[str, Sequence[File]]) -> list[File]:
    """Files of the splits' own types that are in none. Subfolders are searched if a split is one too."""
    used = {path for paths in splits.values() for path in paths}
    beside = [child for child in visible(folder) if not child.is_dir()]
    candidates = beside if used <= set(beside) else files_under(folder)
    endings = set(map(extension, used)) - {""}
    others = [path for path in candidates if path not in used and extension(path) in endings]
    return [path for path in others if not ABOUT_THE_DATA.fullmatch(path.name)]


def _without_notes(paths: list[File]) -> list[File]:
    """Records without the README of a repository, or the _SUCCESS with which Spark ends a job."""
    data = [path for path in paths if not ABOUT_THE_DATA.fullmatch(path.name) and path.name != "_SUCCESS"]
    return data if any(extension(path) in EXTENSIONS for path in data) else paths


def _without_copies(paths: list[File]) -> list[File]:
    """Data that is read twice, packed and unpacked or in two formats, would also train on the tenth held out."""
    seen: dict[str, File] = {}
    for path in paths:
        name = re.sub(f"({'|'.join(map(re.escape, EXTENSIONS))})$", "", PACKED.sub("", str(path)), flags=re.IGNORECASE)
        if seen.setdefault(name, path) != path:
            raise UserError(f"{seen[name]} and {path.name} look like the same data twice: move or rename one")
    return paths
