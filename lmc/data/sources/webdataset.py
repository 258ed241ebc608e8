"""The samples of WebDataset shards as records. Media stay inside the shards, unless those are compressed."""

import os
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

from lmc.data.files import CHUNK, PACKED, BadFile, unpacked
from lmc.data.formats._media import MEDIA_NAMES, listed_media
from lmc.data.media.files import KINDS, MediaFile, kind_by_ending
from lmc.data.records import MAX_RECORD, TAKEN, BadRecord, Record, map_fields, map_sources, parse_json
from lmc.data.sources.splits import Split
from lmc.errors import UserError

TEXTS = ("json", "txt", "text", "cls")
MAX_PART = 2**28  # bytes of a medium in a compressed shard
Member = tuple[tarfile.TarInfo, bytes | None]  # with its content, if that has been read
NAMING = {*MEDIA_NAMES, "path", "url", *(f"{kind}_url" for kind in KINDS)}  # the keys whose values may name a part


class Shards(NamedTuple):
    """One split of one data set."""

    folder: Path
    names: list[str]  # within the folder
    excluded: Sequence[str] = ()  # samples, as SHARD/KEY
    counts: Mapping[str, int] = {}  # the samples that the metadata promises in each shard
    field_map: Mapping[str, str] = {}
    llava: bool = False  # whether questions are dropped, as in LLaVA's first stage
    has_loader: bool = False  # whether Energon would make its samples by running the data set's own code
    parts: Sequence[str] = ()  # those that are read; by default all
    subset: tuple[int, int] | None = None  # a range of samples, in which those that are excluded count too

    @property
    def name(self) -> str:
        more = len(self.names) - 1
        name = str(self.folder / self.names[0]) + (f" and {more:,} more" if more else "")
        return f"{name} (samples {self.subset[0]:,} to {self.subset[1] - 1:,})" if self.subset else name

    def size_of(self, name: str) -> int:
        return self.counts[name] if name in self.counts else sum(1 for _ in _samples(self.folder / name, None))


def sample_count(shards: Shards) -> int:
    return len(range(*shards.subset)) if shards.subset else sum(map(shards.size_of, shards.names))


def shard_split(sets: Sequence[Shards], root: Path, name: str) -> Split:
    """Shards are known by their sizes and times, since hashing them would mean reading every medium."""
    key = []
    for shards in sets:
        try:
            states = [(s.st_size, s.st_mtime_ns) for s in ((shards.folder / name).stat() for name in shards.names)]
        except OSError as error:
            raise UserError(f"Cannot read the shard {error.filename}: {error.strerror}") from None
        key.append([os.path.relpath(shards.folder, root), *shards[1:], states])

    return Split(name, key, lambda: chain.from_iterable(_records(shards, root) for shards in sets), "chat")


def _key(member: tarfile.TarInfo) -> tuple[str, str]:
    """A member's sample and part: its name before and after the first dot of the base name."""
    folder, slash, base = member.name.removeprefix("./").rpartition("/")
    stem, _, part = base.partition(".")
    return (folder + slash + stem, part) if stem else ("", "")


def _members(path: Path) -> Iterator[Member]:
    """Texts are read at once. So are the media of a compressed shard, in which there is no going back."""
    if not path.is_file():
        raise BadFile(f"The shard {path} is not a file")
    packed, count = bool(PACKED.search(path.name) or path.suffix.lower() == ".tgz"), 0
    try:
        opened = unpacked(path) if packed else path.open("rb")
        with opened as file, tarfile.open(fileobj=file, mode="r|" if packed else "r:") as archive:
            for member in archive:
                part = _key(member)[1].lower()
                if member.isreg() and not member.issparse() and part:
                    most = MAX_RECORD if part.rpartition(".")[2] in TEXTS else MAX_PART if packed else -1
                    if packed and member.size > MAX_PART:
                        raise BadFile(f"{member.name} in {path} has over {MAX_PART:,} bytes: uncompress the shard")
                    content: Any = archive.extractfile(member) if member.size <= most else None
                    yield member, content and content.read()
                    count += 1
            if not packed:
                file.seek(archive.offset)
                if file.read(512) != bytes(512):  # tarfile takes a damaged or missing header for the end
                    raise tarfile.ReadError(f"it is damaged after {count} files, or cut short there")
            while packed and file.read(CHUNK):  # The checksum comes last.
                pass
    except (OSError, tarfile.TarError) as error:
        hint = ". Shards must be whole tar files, and a compressed one named so, as in .tar.gz"
        raise BadFile(f"Cannot read the shard {path} ({getattr(error, 'strerror', None) or error}){hint}") from None


def _samples(path: Path, promised: int | None) -> Iterator[tuple[str, list[Member]]]:
    count = 0
    for key, members in groupby(_members(path), lambda member: _key(member[0])[0]):
        count += 1
        yield key, list(members)
    if promised not in (None, count):
        raise BadFile(f"{path} has {count:,} samples, but the metadata in .nv-meta says {promised:,}")


def _records(shards: Shards, root: Path) -> Iterator[Record]:
    excluded, end = set(shards.excluded), 0
    low, high = shards.subset or (0, float("inf"))
    for name in shards.names:
        path, first = shards.folder / name, end
        if shards.subset:
            end += shards.size_of(name)
            if end <= low or first >= high:
                continue
        for number, (key, members) in enumerate(_samples(path, shards.counts.get(name)), first):
            if f"{name}/{key}" in excluded or not low <= number < high:
                continue
            value: Any
            try:
                wanted = [member for member in members if not shards.parts or _key(member[0])[1] in shards.parts]
                parts = _read_parts(wanted, os.path.relpath(path, root))
                value, taken = _mapped_fields(parts, shards.field_map) if shards.field_map else _usual_fields(parts)
                value |= {"is_llava_training": shards.llava, TAKEN: ("is_llava_training", *sorted(taken))}
            except BadRecord as error:
                value = error
            except RecursionError:
                value = BadRecord("its JSON nests too deeply")
            yield Record(f"{path}, sample {key}", value)


def _read_parts(members: Sequence[Member], shard: str) -> dict[str, Any]:
    """JSON and text are read. Anything else, a pickle included, is only located."""
    parts: dict[str, Any] = {}
    for member, content in members:
        name = _key(member)[1].lower()
        if name in parts:
            raise BadRecord(f"it has two parts named {name}")
        if (ending := name.rpartition(".")[2]) not in TEXTS:
            parts[name] = MediaFile(shard, member.name, member.offset_data, member.size, content)
            continue
        if content is None:
            raise BadRecord(f"{member.name} has more than {MAX_RECORD:,} bytes")
        try:
            text = content.decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeError as error:
            raise BadRecord(f"{member.name} is not valid UTF-8 ({error})") from None
        parts[name] = parse_json(text) if ending == "json" else text.strip()
        if isinstance(parts[name], BadRecord):
            raise BadRecord(f"{member.name}: {parts[name]}")
    return parts


def _linked(value: Any, parts: dict[str, Any], named: set[str], naming: bool = False) -> Any:
    """The value, with a part in place of each name of one among its media. Those parts are added to `named`."""
    if isinstance(value, dict):
        return {key: _linked(inner, parts, named, key in NAMING) for key, inner in value.items()}
    if isinstance(value, list):
        return [_linked(inner, parts, named, naming) for inner in value]
    if not (naming and isinstance(value, str) and value.rpartition("/")[2]):
        return value
    given = value.rpartition("/")[2].lower()
    for name, part in parts.items():
        # The part before.png of the sample 7 may be called 7.before.png, before.png or before, or have another key.
        spelt = isinstance(part, MediaFile) and (part.member.rpartition("/")[2].lower(), name, name.rpartition(".")[0])
        if spelt and (given in spelt or ("." in name and given.partition(".")[2] == name)):
            named.add(name)
            return part
    return value


def _mapped_fields(parts: dict[str, Any], field_map: Mapping[str, str]) -> tuple[dict[str, Any], set[str]]:
    """A sample's fields, and the parts that they came from."""
    taken = map_sources(field_map) - field_map.keys()
    return _linked(map_fields(parts, field_map), parts, taken), taken


def _usual_fields(parts: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """With no field map: `json` is a record or a list of turns, and a part's ending says what medium it is."""
    named: set[str] = set()
    described = _linked(parts.get("json"), parts, named)
    fields = {"label": parts["cls"]} if "cls" in parts else {}
    fields |= {"conversations": described} if isinstance(described, list) else {}
    fields |= described if isinstance(described, dict) else {}
    listed = listed_media(fields)
    for kind in KINDS:
        own = [name for name in parts if kind_by_ending(name) == kind]
        if own and named.isdisjoint(own):
            fields[kind] = [parts[name] for name in _in_order(own, listed.get(kind, []), kind)]
            named.update(own)
    return parts | fields, named | {"json", "cls"}


def _in_order(own: list[str], listed: list[Any], kind: str) -> list[str]:
    """Parts that the record does not name, though it may list the files that they were made from."""
    endings = [str(name).rpartition(".")[2].lower() for name in listed]
    if sorted(endings) == sorted(own):
        return endings
    numbers = {name: re.findall(r"\d+", name.rpartition(".")[0]) for name in own}
    if all(numbers.values()):
        return sorted(own, key=lambda name: list(map(int, numbers[name])))
    if own[1:] and listed[1:]:
        raise BadRecord(f"it lists its {kind} files as {listed}, which gives no order to its parts {own}")
    return own
