"""Splits from Hugging Face `datasets` and from TensorFlow Datasets, which needs no TensorFlow here."""

import copy
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

from lmc.config.data import DataConfig
from lmc.data.cache import Cache, hash_of
from lmc.data.chat import is_chat
from lmc.data.files import SPLIT_NAMES, extension, files_under, find_splits
from lmc.data.parts import Kind, Part
from lmc.data.records import Record
from lmc.errors import RunError, UserError, import_extra

STREAM_EVAL_RECORDS = 10_000
BUILDERS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
BUILDERS |= {".parquet": "parquet", ".txt": "text"}


def kind_of(records: Iterable[Record]) -> Kind:
    """What a data set holds, to judge by its first sound record."""
    fields = next((record.value for record in records if isinstance(record.value, dict)), {})
    return "chat" if is_chat(fields) else "tasks" if "taskname" in fields else "documents"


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

    dataset: Any
    name: str
    held_out: int = 0  # so many records at its start validate instead

    def buffers(self, size: int, place: Any = None) -> Iterator[tuple[list[Record], Any]]:
        """Lists of `size` records, each with the place after it, as JSON."""
        # A copy of our own object, as it keeps its place inside itself. `deepcopy` trips over a cache in it.
        dataset, count = pickle.loads(pickle.dumps(self.dataset)), place["records"] if place else 0
        with _reading(self.name, RunError if place else UserError):
            if place:
                dataset.load_state_dict(copy.deepcopy(place["state"]))
            rows = map(partial(_plain, features=dataset.features), dataset)
            while group := list(islice(rows, size)):
                records = [Record(f"{self.name}, record {n}", row) for n, row in enumerate(group, count + 1)]
                records, count = records[max(0, self.held_out - count) :], count + len(group)
                yield records, {"records": count, "state": dataset.state_dict()}


def hugging_face_parts(path: str, config: DataConfig, cache: Cache, whole_file: bool) -> dict[str, Part]:
    """A hub name, a folder that `datasets` knows, or with `data.streaming` local files too."""
    datasets, place = import_extra("datasets", "datasets"), Path(path).expanduser()
    digest = cache.digest(files_under(place)) if path and place.exists() else None
    if digest:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or reading local files would make a request
    if digest is None and (not path or path[0] in "./~" or extension(place) in BUILDERS):
        raise UserError(f"data.path: there is no file or folder {path!r}")
    with _reading(path):
        if (place / "dataset_dict.json").exists() or (place / "state.json").exists():
            loaded = datasets.load_from_disk(str(place))
            splits = dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
            splits = {
                name: split.to_iterable_dataset() if config.streaming else split for name, split in splits.items()
            }
        elif digest and (files := _loose_files(place, config.subset)):
            ending = extension(next(iter(files.values()))[0])
            builder = BUILDERS.get(ending, "arrow")
            table = {
                "sep": "\t" if ending == ".tsv" else ",",
                "na_filter": False,
                "converters": {config.text_field: str},
            }
            options = table if builder == "csv" else {}
            names = {split: list(map(str, paths)) for split, paths in files.items()}
            splits = datasets.load_dataset(builder, data_files=names, streaming=config.streaming, **options)
        else:
            splits = datasets.load_dataset(str(place) if digest else path, config.subset, streaming=config.streaming)
    splits = _by_split(splits, path)
    if config.streaming:
        return _stream_parts(splits, path, digest, config.stream_buffer, whole_file)

    def part(split: str, dataset: Any) -> Part:
        def read() -> Iterator[Record]:
            tables = dataset.with_format("arrow").iter(256)  # which leaves any media undecoded
            return _numbered((_plain(row, features) for table in tables for row in table.to_pylist()), name)

        name, features = f"{path} ({split})", dataset.features
        return Part(name, [digest or dataset._fingerprint, config.subset, split], read, kind_of(read()))

    return {split: part(split, dataset) for split, dataset in splits.items()}


def _loose_files(place: Path, subset: str | None) -> dict[str, list[Path]]:
    """The files of each split, unless the place is laid out as on the hub."""
    if place.is_file() and subset:
        raise UserError(f"data.subset is for data sets with configurations, which {place} does not have")
    return {"train": [place]} if place.is_file() else {} if subset else find_splits(place)


def _stream_parts(splits: dict[str, Any], path: str, digest: str | None, size: int, whole: bool) -> dict[str, Part]:
    """Each part reads only the start of its stream. That of `train` also has the feed from which training reads."""

    def part(name: str, records: list[Record], feed: Feed | None = None) -> Part:
        key = [digest, hash_of([repr(record.value) for record in records])]
        return Part(name, key, partial(iter, records), kind_of(records), feed)

    parts = {}
    for split, dataset in splits.items():
        feed = Feed(dataset.decode(False) if dataset.features else dataset, f"{path} ({split})")
        trains = split == "train" and not (whole and len(splits) == 1)
        records = next(feed.buffers(size if trains else STREAM_EVAL_RECORDS), ([], None))[0]
        held_out = -(-len(records) // 10) if trains and "valid" not in splits else 0
        feed = Feed(feed.dataset, feed.name, held_out)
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
