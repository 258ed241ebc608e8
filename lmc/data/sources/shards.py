"""WebDataset shards, with or without Energon's metadata, and Energon's blends. Media stay inside the shards."""

import math
import os
import re
import tarfile
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

from lmc.config.files import read_yaml
from lmc.data.files import BadFile, read_text
from lmc.data.formats._media import MEDIA_FIELDS
from lmc.data.media.files import MediaFile
from lmc.data.records import MAX_RECORD, BadRecord, Record, map_fields, parse_json
from lmc.data.sources.splits import SPLIT_NAMES, Split, split_files
from lmc.errors import UserError

ENDINGS = {
    "image": ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "img", "image"),
    "video": ("mp4", "mov", "m4v", "webm", "mkv", "avi"),
    "audio": ("wav", "flac", "mp3", "ogg", "opus", "m4a"),
}
ENERGON_SPLITS = {"train": "train", "valid": "val", "test": "test"}
# Keys of a blend that choose other samples than lmc would read.
NOT_FOLLOWED = ("subset", "split_config", "dataset_config", "join", "joiner", "aux", "repetitions", "blend_epochized")
MAX_SHARDS, MAX_NESTING = 10**6, 8


class Shards(NamedTuple):
    """One split of one data set."""

    folder: Path
    names: list[str]  # within the folder
    excluded: list[str]  # samples, as SHARD/KEY
    counts: dict[str, Any]  # the samples that the metadata promises in each shard
    field_map: dict[str, str]
    llava: bool  # whether questions are dropped, as in LLaVA's first stage
    has_loader: bool = False  # whether Energon would make its samples by running the data set's own code


def open_shards(place: Path, skip_others: bool, skip_loader: bool) -> list[tuple[float, dict[str, Split]]]:
    """The data sets under a shard, a folder or a blend, each with its share. The first holds all held-out splits."""
    root = place if place.is_dir() else place.parent
    found = {split: _blend(place, split, False, 0, skip_others) for split in SPLIT_NAMES}
    for shards in (shards for sets in found.values() for _, shards in sets if shards.has_loader and not skip_loader):
        raise UserError(
            f"{shards.folder} makes its samples with a sample_loader, which is code and is not run. Say where the "
            "fields are, as in --data.field_map image=jpg caption=json[title], or if they have the usual names give "
            "--data.skip_sample_loader. lmc inspect then shows what is read."
        )
    held_out = {
        split: _split([shards for _, shards in sets], root, f"{place} ({split})")
        for split, sets in found.items()
        if sets and split != "train"
    }
    if not (found["train"] or held_out):
        raise UserError(f"data.path: {place} has no .tar shards")
    trained = [(share, {"train": _split([shards], root, _name(shards))}) for share, shards in found["train"]]
    (share, first), *others = trained or [(1.0, {})]
    return [(share, first | held_out), *others]


def _name(shards: Shards) -> str:
    more = len(shards.names) - 1
    return str(shards.folder / shards.names[0]) + (f" and {more:,} more" if more else "")


def _llava(settings: dict[str, Any]) -> bool:
    return str((settings.get("subflavors") or {}).get("is_llava_training")).lower() == "true"


def _blend(place: Path, split: str, llava: bool, depth: int, skip_others: bool) -> list[tuple[float, Shards]]:
    """The data sets of a split, with shares that sum to 1."""
    if not place.exists():
        raise UserError(f"A blend names {place}, which does not exist")
    if not (place.is_file() and place.suffix.lower() in (".yaml", ".yml")):
        shards = _data_set(place, split, llava, skip_others)
        return [(1.0, shards)] if shards.names else []
    if depth > MAX_NESTING:
        raise UserError(f"{place}: blends nest more than {MAX_NESTING} deep. Does one name itself?")
    ours = {theirs: split for split, names in SPLIT_NAMES.items() for theirs in names}
    try:
        listed = read_yaml(place)["splits"].get(ENERGON_SPLITS[split]) or {}
        entries = listed.get("datasets") or listed.get("blend") or ([listed] if listed else [])
        for key in (key for entry in (listed, *entries) for key in NOT_FOLLOWED if entry.get(key) is not None):
            raise UserError(
                f"{place}: lmc does not follow Energon's {key}, and would read other samples than it asks for. "
                "Remove it, and give each split shards of its own in .nv-meta/split.yaml"
            )
        weights = [float(entry.get("weight", 1)) for entry in entries]
        if not all(0 < weight < math.inf for weight in weights):
            raise ValueError
        wanted = [(place.parent / e["path"], ours[e.get("split_part", split)], llava or _llava(e)) for e in entries]
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(
            f"{place} is not an Energon blend: splits.{ENERGON_SPLITS[split]}.datasets must list entries with a path, "
            "and may give each a positive weight and a split_part of train, val or test"
        ) from None
    sets = []
    for weight, (path, part, is_llava) in zip(weights, wanted, strict=True):
        if not (inner := _blend(path, part, is_llava, depth + 1, skip_others)):
            raise UserError(f"{place} names {path}, which has no {ENERGON_SPLITS[part]} shards")
        sets += [(share * weight / sum(weights), shards) for share, shards in inner]
    return sets


def _data_set(place: Path, split: str, llava: bool, skip_others: bool) -> Shards:
    if place.is_file():
        return Shards(place.parent, [place.name] * (split == "train"), [], {}, {}, llava)
    meta = place / ".nv-meta"
    if not (meta / "split.yaml").exists():
        files = split_files(place, {}, (".tar", ".tgz"), skip_others=skip_others).get(split, [])
        return Shards(place, [str(file.relative_to(place)) for file in files], [], {}, {}, llava)
    parts = read_yaml(meta / "split.yaml")
    dataset = read_yaml(meta / "dataset.yaml") if (meta / "dataset.yaml").exists() else {}
    if (meta / ".info.json").exists():
        info = parse_json("".join(read_text(meta / ".info.json")))
    else:  # Earlier versions of Energon count the samples in YAML.
        info = read_yaml(meta / ".info.yaml") if (meta / ".info.yaml").exists() else {}
    try:
        excluded = _expanded(parts.get("exclude") or [])
        names = [n for n in _expanded(parts["split_parts"].get(ENERGON_SPLITS[split]) or []) if n not in excluded]
        for name in (name for name in names if os.path.isabs(name) or ".." in Path(name).parts):
            raise UserError(f"{meta}/split.yaml names {name}, outside {place}. Name that data set in a blend instead.")
        field_map = {str(name): str(path) for name, path in (dataset.get("field_map") or {}).items()}
        counts = {name: int(count) for name, count in (info.get("shard_counts") or {}).items()}
        return Shards(place, names, excluded, counts, field_map, llava or _llava(dataset), "sample_loader" in dataset)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(
            f"{meta} is not Energon's metadata: split.yaml needs split_parts, with a list of shards for each split"
        ) from None


def _expanded(patterns: Any) -> list[str]:
    """Names, with each range such as shard-{000..015}.tar spelt out."""
    if not isinstance(patterns, list):
        raise TypeError
    names: list[str] = []
    for pattern in patterns:
        if match := re.fullmatch(r"(.*)\{(\d+)\.\.(\d+)\}(.*)", pattern):
            if len(names) + len(numbers := range(int(match[2]), int(match[3]) + 1)) > MAX_SHARDS:
                raise UserError(f"{pattern} names more than {MAX_SHARDS:,} shards")
            names += [f"{match[1]}{number:0{len(match[2])}}{match[4]}" for number in numbers]
        else:
            names.append(pattern)
    return names


def _split(sets: Sequence[Shards], root: Path, name: str) -> Split:
    """Shards are known by their sizes and times, since hashing them would mean reading every medium."""
    key = []
    for shards in sets:
        try:
            states = [(s.st_size, s.st_mtime_ns) for s in ((shards.folder / name).stat() for name in shards.names)]
        except OSError as error:
            raise UserError(f"Cannot read the shard {error.filename}: {error.strerror}") from None
        key.append([os.path.relpath(shards.folder, root), *shards[1:], states])

    def read() -> Iterator[Record]:
        return chain.from_iterable(_read_shard(shards, name, root) for shards in sets for name in shards.names)

    return Split(name, key, read, "chat")


def _key(member: tarfile.TarInfo) -> tuple[str, str]:
    """A member's sample and part: its name before and after the first dot of the base name."""
    folder, slash, base = member.name.removeprefix("./").rpartition("/")
    stem, _, part = base.partition(".")
    return (folder + slash + stem, part) if stem else ("", "")


def _read_shard(shards: Shards, name: str, root: Path) -> Iterator[Record]:
    path, count, excluded = shards.folder / name, 0, set(shards.excluded)
    try:
        if not path.is_file():
            raise tarfile.ReadError("it is not a file")
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            members = (member for member in archive if member.isreg() and not member.issparse() and _key(member)[1])
            for key, group in groupby(members, lambda member: _key(member)[0]):
                count += 1
                if f"{name}/{key}" not in excluded:
                    value: Any
                    try:
                        parts = _read_parts(list(group), file, os.path.relpath(path, root))
                        value = map_fields(parts, shards.field_map) if shards.field_map else _usual_fields(parts)
                        value["is_llava_training"] = shards.llava
                    except BadRecord as error:
                        value = error
                    yield Record(f"{path}, sample {key}", value)
            file.seek(archive.offset)
            if file.read(512) != bytes(512):  # tarfile takes a damaged or missing header for the end
                raise tarfile.ReadError(f"it is damaged after sample {count}, or cut short there")
    except (OSError, tarfile.TarError) as error:
        hint = ". Shards must be whole, uncompressed tar files, as media are read from them in place"
        raise BadFile(f"Cannot read the shard {path} ({getattr(error, 'strerror', None) or error}){hint}") from None
    if shards.counts.get(name, count) != count:
        raise BadFile(f"{path} has {count:,} samples, but the metadata in .nv-meta says {shards.counts[name]:,}")


def _read_parts(members: Sequence[tarfile.TarInfo], file: Any, shard: str) -> dict[str, Any]:
    """JSON and text are read. Anything else, a pickle included, is only located."""
    parts: dict[str, Any] = {}
    for member in members:
        name = _key(member)[1].lower()
        if name in parts:
            raise BadRecord(f"it has two parts named {name}")
        if (ending := name.rpartition(".")[2]) not in ("json", "txt", "text", "cls"):
            parts[name] = MediaFile(shard, member.name, member.offset_data, member.size)
            continue
        if member.size > MAX_RECORD:
            raise BadRecord(f"{member.name} has more than {MAX_RECORD:,} bytes")
        file.seek(member.offset_data)
        try:
            text = file.read(member.size).decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeError as error:
            raise BadRecord(f"{member.name} is not valid UTF-8 ({error})") from None
        parts[name] = parse_json(text) if ending == "json" else text.strip()
        if isinstance(parts[name], BadRecord):
            raise BadRecord(f"{member.name}: {parts[name]}")
    return parts


def _usual_fields(parts: dict[str, Any]) -> dict[str, Any]:
    """With no field map: `json` is a record or a list of turns, and a part's ending says what medium it is."""
    described = parts.get("json")
    fields = {"label": parts["cls"]} if "cls" in parts else {}
    fields |= {"conversations": described} if isinstance(described, list) else {}
    fields |= described if isinstance(described, dict) else {}
    for kind, endings in ENDINGS.items():
        own = {name: part for name, part in parts.items() if name.rpartition(".")[2] in endings}
        lists = [fields[name] for name in MEDIA_FIELDS[kind] if isinstance(fields.get(name), list)]
        names = [str(name).rpartition("/")[2].partition(".")[2].lower() for name in lists[0]] if lists else []
        in_order = len(set(names)) == len(names) and set(names) == set(own)
        if own:
            fields[kind] = [own[name] for name in (names if in_order else own)]
    return parts | fields
