"""Which shards make up each split: those of a folder, by its names or Energon's metadata, or of a metadataset."""

import logging
import math
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from braceexpand import braceexpand

from lmc.config.files import read_yaml
from lmc.data.files import EXTENSIONS, extension, read_text
from lmc.data.records import parse_json
from lmc.data.sources.splits import SPLIT_NAMES, Split, split_files
from lmc.data.sources.webdataset import Shards, sample_count, shard_split
from lmc.errors import UserError, suggestion

log = logging.getLogger(__name__)

ENERGON_SPLITS = {"train": "train", "valid": "val", "test": "test"}
MAX_SHARDS, MAX_NESTING = 10**6, 8
MAX_METADATA = 2**24  # bytes of YAML, which lists every shard
BLENDS = {"datasets": "weight", "blend": "weight", "blend_epochized": "repetitions"}  # with what weighs their entries
CLASS_KEYS = ("__module__", "__class__")
# The multiplier changes only the order of the samples, which data.shuffle sets.
ENTRY_KEYS = ("path", "split_part", "subset", "subflavors", "subflavor", "shuffle_over_epochs_multiplier")
CONFIG_KEYS = ("dataset_config", "split_config")
DATASET_KEYS = ("sample_type", "field_map", "sample_loader", "part_filter", "subflavors", "subflavor")
NEED_CODE = ("join", "joiner", "aux")
Shares = list[tuple[float, Shards]]


class Request(NamedTuple):
    """What the entries above a data set ask of it. An outer one's subflavors count over an inner one's."""

    part: str  # the split, by Energon's name
    skip_others: bool
    subflavors: dict[str, Any] = {}  # noqa: RUF012
    subset: tuple[float, float] = (0.0, 1.0)
    counted: bool = False  # whether a data set weighs as much as it has samples, as under blend_epochized
    depth: int = 0


def open_shards(place: Path, skip_others: bool, skip_loader: bool) -> list[tuple[float, dict[str, Split]]]:
    """The data sets under a shard, a folder or a blend, each with its share. The first holds all held-out splits."""
    root = place if place.is_dir() else place.parent
    found = {split: _open(place, Request(part, skip_others), {}) for split, part in ENERGON_SPLITS.items()}
    for _, shards in chain(*found.values()):
        if shards.has_loader and not skip_loader:
            raise UserError(
                f"{shards.folder} makes its samples with a sample_loader, which is code and is not run. Say where "
                "the fields are, as in --data.field_map image=jpg caption=json[title], or if they have the usual names "
                "give --data.skip_sample_loader. lmc inspect then shows what is read."
            )
    held_out = {
        split: shard_split([shards for _, shards in sets], root, f"{place} ({split})")
        for split, sets in found.items()
        if sets and split != "train"
    }
    if not (found["train"] or held_out):
        raise UserError(f"data.path: {place} has no .tar shards in a split named train, val or test")
    trained = [(share, {"train": shard_split([shards], root, shards.name)}) for share, shards in found["train"]]
    (share, first), *others = trained or [(1.0, {})]
    return [(share, first | held_out), *others]


@contextmanager
def _expecting(message: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(message) from None


def _check_keys(settings: dict[str, Any], known: Collection[str], place: Path) -> None:
    for key in (key for key, value in settings.items() if value is not None and key not in (*known, *CLASS_KEYS)):
        if key in NEED_CODE:
            raise UserError(
                f"{place}: lmc does not follow Energon's {key}, with which code of your own makes the samples. "
                "Write them out as shards of their own"
            )
        raise UserError(f"{place}: the key {key} is not read where it stands.{suggestion(key, known)}")


def _note_other_splits(splits: dict[str, Any], request: Request, place: Path) -> None:
    others = [name for name, listed in splits.items() if listed and name not in ENERGON_SPLITS.values()]
    if others and request.part == "train" and not request.depth:
        log.warning("%s: only train, val and test are read, and not %s", place, ", ".join(others))


def _open(place: Path, request: Request, entry: dict[str, Any]) -> Shares:
    """The data sets of a split, with shares that sum to 1 unless they are `counted`. `entry` is what names `place`."""
    if not place.exists():
        raise UserError(f"A blend names {place}, which does not exist")
    if not (place.is_file() and place.suffix.lower() in (".yaml", ".yml")):
        shards = _with_subset(_data_set(place, request, entry), request, entry)
        return [(float(sample_count(shards)) if request.counted else 1.0, shards)] if shards.names else []
    if request.depth > MAX_NESTING:
        raise UserError(f"{place}: blends nest more than {MAX_NESTING} deep. Does one name itself?")
    if any(map(entry.get, CONFIG_KEYS)) or _numbered(entry):
        raise UserError(f"{place} is a blend, so it takes no dataset_config, split_config or subset by sample numbers")
    with _expecting(
        f"{place} is not an Energon blend: splits.{request.part} needs a path, or entries with one under datasets, "
        "blend or blend_epochized. A weight or repetitions must be positive, and a subset like {range: [0%, 80%]}"
    ):
        tree = read_yaml(place)
        _note_other_splits(tree["splits"], request, place)
        _check_keys(tree, ["splits"], place)
        listed = tree["splits"].get(request.part)
        return _blend(listed, request, place) if listed else []


def _blend(listed: dict[str, Any], request: Request, place: Path) -> Shares:
    kind = next((kind for kind in BLENDS if kind in listed), None)
    if kind is None:
        return _entry(listed, (), request, place)
    _check_keys(listed, [kind, "subset"], place)
    counted = kind == "blend_epochized"
    if _numbered(listed):
        raise UserError(f"{place}: a subset of a whole blend must be in per cent")
    if request.counted and not counted:
        raise UserError(f"{place}: a blend by weight has no epochs, so it cannot stand in a blend_epochized")
    inner = request._replace(subset=_narrowed(listed, request.subset), counted=counted)
    weights = [float(entry.get(BLENDS[kind], 1)) for entry in listed[kind]]
    if not all(0 < weight < math.inf for weight in weights):
        raise ValueError
    sets = [
        (share * weight, shards)
        for weight, entry in zip(weights, listed[kind], strict=True)
        for share, shards in _entry(entry, [BLENDS[kind]], inner, place)
    ]
    total = 1.0 if request.counted else sum(share for share, _ in sets) if counted else sum(weights)
    return [(share / total, shards) for share, shards in sets]


def _entry(entry: dict[str, Any], more_keys: Collection[str], request: Request, place: Path) -> Shares:
    _check_keys(entry, [*ENTRY_KEYS, *CONFIG_KEYS, *more_keys], place)
    path, part = place.parent / entry["path"], entry.get("split_part") or request.part
    subflavors = (entry.get("subflavors") or {}) | request.subflavors
    subset = request.subset if _numbered(entry) else _narrowed(entry, request.subset)
    inner = request._replace(part=part, subflavors=subflavors, subset=subset, depth=request.depth + 1)
    # A part may have any name, but one that is missing may be another word for val.
    sets = _open(path, inner, entry) or (
        part in SPLIT_NAMES["valid"] and _open(path, inner._replace(part="val"), entry)
    )
    if not sets:
        raise UserError(f"{place} names {path}, which has no {part} shards")
    return sets


def _range(entry: dict[str, Any]) -> tuple[str, str]:
    start, stop = entry["subset"]["range"] if entry.get("subset") else ("0%", "100%")
    return start.strip(), stop.strip()


def _numbered(entry: dict[str, Any]) -> bool:
    return not _range(entry)[0].endswith("%")


def _narrowed(entry: dict[str, Any], outer: tuple[float, float]) -> tuple[float, float]:
    """The `outer` share of what an entry's own subset leaves."""
    first, last = _range(entry)
    start, stop = float(first[:-1]) / 100, 1.0 if last == "end" else float(last[:-1]) / 100
    if not (0 <= start < stop <= 1 and last.endswith(("%", "end"))):
        raise ValueError
    if outer == (0, 1):
        return start, stop
    return start + outer[0] * (stop - start), start + outer[1] * (stop - start)


def _with_subset(shards: Shards, request: Request, entry: dict[str, Any]) -> Shards:
    """Sample numbers apply first, and then shares of what they leave, rounded down."""
    if not shards.names or (request.subset == (0, 1) and not _numbered(entry)):
        return shards
    total = sample_count(shards)
    first, last = _range(entry) if _numbered(entry) else ("0", "end")
    start, stop = int(first), total if last == "end" else int(last)
    low, high = (start + int((stop - start) * share) for share in request.subset)
    if not 0 <= start <= low < high <= stop <= total:
        raise UserError(f"A subset asks for samples {low} to {high} of {shards.name}, which has {total:,}")
    return shards._replace(subset=(low, high))


def _metadata(meta: Path, *names: str) -> dict[str, Any] | None:
    """The first of these files that exists."""
    for path in (meta / name for name in names if (meta / name).exists()):
        tree = parse_json("".join(read_text(path))) if path.suffix == ".json" else read_yaml(path, MAX_METADATA)
        if not isinstance(tree, dict):
            raise UserError(f"{path} must hold a JSON object: {tree!s:.200}")
        return tree
    return None


def _data_set(place: Path, request: Request, entry: dict[str, Any]) -> Shards:
    meta = place / ".nv-meta"
    for key in CONFIG_KEYS:
        if entry.get(key) and not (meta / entry[key]).is_file():
            raise UserError(f"The {key} {meta / entry[key]} does not exist")
    if place.is_file() and extension(place) in EXTENSIONS:
        raise UserError(f"{place} holds records and is no shard: use --dataset chat, or chat:PATH in data.mixture")
    if place.is_file():
        return Shards(place.parent, [place.name] * (request.part == "train"), llava=_is_llava(request.subflavors))
    with _expecting(f"{meta} is not Energon's metadata: split.yaml needs split_parts, with a list of shards for each"):
        names, excluded = _names(place, request, entry.get("split_config") or "split.yaml")
        info = _metadata(meta, ".info.json", ".info.yaml") or {}
        counts = {name: int(count) for name, count in (info.get("shard_counts") or {}).items()}
    file = entry.get("dataset_config") or "dataset.yaml"
    with _expecting(f"{meta / file} is not Energon's: field_map and subflavors take 'key: value' lines"):
        dataset = _metadata(meta, file) or {}
        _check_keys(dataset, DATASET_KEYS, meta / file)
        field_map = {str(name): str(path) for name, path in (dataset.get("field_map") or {}).items()}
        llava = _is_llava((dataset.get("subflavors") or {}) | request.subflavors)
    if "label_name" in field_map:
        field_map.setdefault("label", field_map["label_name"])
    parts = dataset.get("part_filter")
    has_loader = bool(dataset.get("sample_loader")) or isinstance(parts, str)
    return Shards(
        place, names, excluded, counts, field_map, llava, has_loader, parts if isinstance(parts, list) else ()
    )


def _is_llava(subflavors: dict[str, Any]) -> bool:
    return str(subflavors.get("is_llava_training")).lower() in ("true", "yes", "on")


def _names(place: Path, request: Request, file: str) -> tuple[list[str], list[str]]:
    """A split's shards, and the samples that are excluded."""
    path = place / ".nv-meta" / file
    splits = _metadata(path.parent, path.name, "split.json")
    if splits is None:
        found = split_files(place, {}, (".tar", ".tgz"), skip_others=request.skip_others)
        by_part = {ENERGON_SPLITS[split]: files for split, files in found.items()}
        return [os.path.relpath(str(shard), place) for shard in by_part.get(request.part, [])], []
    _note_other_splits(splits["split_parts"], request, path)
    _check_keys(splits, ["split_parts", "exclude"], path)
    excluded = set(_expanded(splits.get("exclude") or [], path))
    names = [name for name in _expanded(splits["split_parts"].get(request.part) or [], path) if name not in excluded]
    for name in names:
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise UserError(f"{path} names {name}, outside {place}. Name that data set in a blend instead.")
    return names, sorted(excluded)


def _expanded(patterns: Any, path: Path) -> list[str]:
    """Names, with braces such as shard-{000..015}.tar spelt out."""
    if not isinstance(patterns, list):
        raise TypeError
    for pattern in patterns:  # The library lists each range whole.
        if any(abs(int(last) - int(first)) > MAX_SHARDS for first, last in re.findall(r"(\d+)\.\.(-?\d+)", pattern)):
            raise UserError(f"{path}: {pattern} names more than {MAX_SHARDS:,} shards")
    names = list(islice(chain.from_iterable(map(braceexpand, patterns)), MAX_SHARDS + 1))
    if len(names) > MAX_SHARDS:
        raise UserError(f"{path} names more than {MAX_SHARDS:,} shards")
    return names
