"""Splits from Hugging Face `datasets` and from TensorFlow Datasets, which needs no TensorFlow here."""

import copy
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

from lmc.config.data import DataConfig
from lmc.data.cache import Cache, hash_of
from lmc.data.files import existing, extension, files_under
from lmc.data.records import EXTENSIONS, Record, read_records
from lmc.data.splits import SPLIT_NAMES, Part, kind_of
from lmc.errors import RunError, UserError, import_extra

STREAM_EVAL_RECORDS = 10_000


@contextmanager
def _reading(name: str, kind: type[Exception] = UserError) -> Iterator[None]:
    """These libraries raise many types of error, for causes that lie in the data or the network."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise kind(f"Cannot read the data set {name}: {error.__cause__ or error}") from None


def _by_split(splits: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The splits under our names. A lone split trains, whatever it is called."""
    named = {ours: splits[theirs] for ours, names in SPLIT_NAMES.items() for theirs in names[::-1] if theirs in splits}
    if not named and len(splits) != 1:
        raise UserError(f"{name} has no train, validation or test split, only {', '.join(map(str, splits))}")
    return named or {"train": next(iter(splits.values()))}


def _numbered(rows: Iterable[Any], name: str) -> Iterator[Record]:
    with _reading(name):
        for number, row in enumerate(rows, 1):
            yield Record(f"{name}, record {number}", row)


@dataclass(frozen=True)
class Feed:
    """A streamed split that can be read on from any place that it has reached."""

    origin: Any  # an iterable data set, or a list of files of records
    name: str
    held_out: int = 0  # so many records at its start validate instead

    def buffers(self, size: int, place: Any = None) -> Iterator[tuple[list[Record], Any]]:
        """Lists of `size` records, each with the place after it, as JSON."""
        count, state = (place["records"], copy.deepcopy(place["state"])) if place else (0, None)
        with _reading(self.name, RunError if place else UserError):
            records, tell = self._files(state) if isinstance(self.origin, list) else self._rows(state, count)
            while group := list(islice(records, size)):
                kept, count = group[max(0, self.held_out - count) :], count + len(group)
                yield kept, {"records": count, "state": tell()}

    def _rows(self, state: Any, count: int) -> tuple[Iterator[Record], Callable[[], Any]]:
        # A copy of our own object, as it keeps its place inside itself. `deepcopy` trips over a cache in it.
        dataset = pickle.loads(pickle.dumps(self.origin))
        if state:
            dataset.load_state_dict(state)
        rows = enumerate(map(partial(_plain, features=dataset.features), dataset), count + 1)
        return (Record(f"{self.name}, record {number}", row) for number, row in rows), dataset.state_dict

    def _files(self, state: Any) -> tuple[Iterator[Record], Callable[[], Any]]:
        state = state or {"file": 0, "read": 0}

        def records() -> Iterator[Record]:
            for path in self.origin[state["file"] :]:
                for record in islice(read_records(path), state["read"], None):
                    state["read"] += 1
                    yield record
                state.update(file=state["file"] + 1, read=0)

        return records(), state.copy


def streamed_files(
    splits: dict[str, list[Path]], path: str, config: DataConfig, cache: Cache, whole_file: bool
) -> dict[str, Part]:
    """Local files of records as a stream, through the readers that name the line of a fault."""
    digest = cache.digest([file for files in splits.values() for file in files])
    return _stream_parts(splits, path, digest, config.stream_buffer, whole_file)


def hugging_face_parts(path: str, config: DataConfig, cache: Cache, whole_file: bool) -> dict[str, Part]:
    """A hub name, a folder that `datasets` knows, an Arrow file, or a text file whose lines are streamed."""
    datasets, place = import_extra("datasets", "datasets"), Path(path).expanduser()
    digest = cache.digest(files_under(place)) if path and place.exists() else None
    if digest:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or reading local files would make a request
    elif looks_local(path):
        existing(path)
    with _reading(path):
        if (place / "dataset_dict.json").exists() or (place / "state.json").exists():
            loaded = datasets.load_from_disk(str(place))
            splits = dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
            splits = {
                name: split.to_iterable_dataset() if config.streaming else split for name, split in splits.items()
            }
        elif place.is_file():
            if config.subset:
                raise UserError(f"data.subset is for data sets with configurations, which {place} does not have")
            builder = "text" if extension(place) == ".txt" else "arrow"
            splits = datasets.load_dataset(builder, data_files=str(place), streaming=config.streaming)
        else:
            splits = datasets.load_dataset(str(place) if digest else path, config.subset, streaming=config.streaming)
    splits = _by_split(splits, path)
    if config.streaming:
        splits = {split: dataset.decode(False) if dataset.features else dataset for split, dataset in splits.items()}
        return _stream_parts(splits, path, digest, config.stream_buffer, whole_file)

    def part(split: str, dataset: Any) -> Part:
        def read() -> Iterator[Record]:
            tables = dataset.with_format("arrow").iter(256)  # which leaves any media undecoded
            return _numbered((_plain(row, features) for table in tables for row in table.to_pylist()), name)

        name, features = f"{path} ({split})", dataset.features
        return Part(name, [digest or dataset._fingerprint, config.subset, split], read, kind_of(read()))

    return {split: part(split, dataset) for split, dataset in splits.items()}


def looks_local(path: str) -> bool:
    """Whether a path that does not exist is a mistyped file, which must not be looked for on the hub."""
    return not path or path[0] in "./~" or extension(Path(path)) in (*EXTENSIONS, ".txt", ".arrow")


def _stream_parts(splits: dict[str, Any], path: str, digest: str | None, size: int, whole: bool) -> dict[str, Part]:
    """Each part reads only the start of its stream. That of `train` also has the feed from which training reads."""

    def part(name: str, records: list[Record], feed: Feed | None = None) -> Part:
        key = [digest, hash_of([repr(record.value) for record in records])]
        return Part(name, key, partial(iter, records), kind_of(records), feed)

    parts = {}
    for split, origin in splits.items():
        feed = Feed(origin, f"{path} ({split})")
        trains = split == "train" and not (whole and len(splits) == 1)
        records = next(feed.buffers(size if trains else STREAM_EVAL_RECORDS), ([], None))[0]
        held_out = -(-len(records) // 10) if trains and "valid" not in splits else 0
        feed = replace(feed, held_out=held_out)
        name = f"the first {len(records):,} records of {feed.name}"
        parts[split] = part(name, records[held_out:], feed if trains else None)
        if trains and "valid" not in splits:
            parts["valid"] = part(f"the first {held_out:,} records of {feed.name}", records[:held_out])
    return parts


def tfds_parts(path: str, cache: Cache) -> dict[str, Part]:
    """A prepared data set: the folder with its dataset_info.json, or its name under TFDS_DATA_DIR."""
    tfds, place = import_extra("tensorflow_datasets", "tfds"), Path(path).expanduser()
    try:
        if place.is_dir():
            infos = sorted(place.rglob("dataset_info.json"))
            if len(infos) != 1:
                raise ValueError(f"it must hold one dataset_info.json, not {len(infos)}")
            builder = tfds.builder_from_directory(infos[0].parent.absolute())
        else:
            builder = tfds.core.read_only_builder.builder_from_files(path, data_dir=os.environ.get("TFDS_DATA_DIR"))
        features = builder.info.features
        pictures = [name for name in features if isinstance(features[name], tfds.features.Image)]
        undecoded = {name: tfds.decode.SkipDecoding() for name in pictures}
        sources = _by_split(builder.as_data_source(decoders=undecoded or None), path)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"Cannot read {path} as a prepared TFDS data set: {str(error).strip().splitlines()[0]}. "
            "Prepare one with: tfds build NAME --file_format=array_record"
        ) from None
    digest = cache.digest(files_under(Path(builder.data_dir)))

    def part(split: str, source: Any) -> Part:
        def read() -> Iterator[Record]:
            return _numbered((_plain(example, features) for example in source), name)

        name = f"{path} ({split})"
        return Part(name, [digest, split], read, kind_of(read()))

    return {split: part(split, source) for split, source in sources.items()}


def _plain(value: Any, features: Any = None) -> Any:
    """An example with lists in place of TFDS's arrays of text, and names in place of class labels."""
    if isinstance(value, dict):
        known = features if hasattr(features, "keys") else {}
        return {name: _plain(inner, known[name] if name in known else None) for name, inner in value.items()}  # noqa: SIM401
    if hasattr(features, "int2str") and isinstance(value, Integral) and 0 <= int(value) < len(features.names or ()):
        return features.int2str(int(value))
    return value.tolist() if getattr(value, "dtype", None) in (object, bytes) else value
