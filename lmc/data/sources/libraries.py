"""Splits from Hugging Face `datasets` and from TensorFlow Datasets, which needs no TensorFlow here."""

import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain, islice
from numbers import Integral
from pathlib import Path
from typing import Any

from lmc.data.cache import DiskCache
from lmc.data.files import EXTENSIONS, extension, files_under
from lmc.data.hub import is_hub_name
from lmc.data.records import Record
from lmc.data.sources.splits import Split, name_splits
from lmc.data.sources.streams import Reader, Reading, Share
from lmc.errors import TransientError, UserError, import_extra


@contextmanager
def _reading(name: str, kind: type[Exception] = UserError) -> Iterator[None]:
    """These libraries raise many types of error, for causes that lie in the data or the network."""
    try:
        yield
    except (UserError, TransientError):
        raise
    except Exception as error:
        kind = TransientError if isinstance(error, ConnectionError) else kind
        raise kind(f"Cannot read the data set {name}: {error.__cause__ or error}") from None


def _numbered(rows: Iterable[Any], name: str, features: Any) -> Iterator[Record]:
    with _reading(name):
        for number, row in enumerate(rows, 1):
            yield Record(f"{name}, record {number}", _plain(row, features))


def _stream_reader(dataset: Any, name: str) -> Reader:
    """The library tells no sizes. Shards are usually alike, but for the last, which may hold next to nothing."""
    return Reader(partial(_read_stream, dataset, name), [1] * (dataset.num_shards - 1) + [0])


def _read_stream(origin: Any, name: str, share: Share, state: Any, count: int) -> Reading:
    # Each reader needs a copy, since the data set holds its own position. `deepcopy` fails on a cache inside it.
    dataset = pickle.loads(pickle.dumps(origin))
    if share.step > 1:
        dataset = dataset.shard(share.step, share.first, contiguous=False)

    def records() -> Iterator[Record]:
        with _reading(name, TransientError if state else UserError):
            if state:
                dataset.load_state_dict(state)
            rows = iter(dataset)
            first = list(islice(rows, 1))
        with _reading(name, TransientError):  # A failure in mid-stream, such as a lost connection, may pass.
            for number, row in enumerate(chain(first, rows), count + 1):
                yield Record(f"{name}, record {number}", _plain(row, dataset.features))

    return records(), dataset.state_dict


def hugging_face_splits(
    path: str, subset: str | None, chosen: Mapping[str, str], revision: str | None, stream: Any, cache: DiskCache
) -> dict[str, Split]:
    """A hub name, a folder that `datasets` knows, or an Arrow file. If given, `stream` makes splits of readers."""
    datasets, place = import_extra("datasets", "datasets"), Path(path)
    digest = cache.folder_digest(place) if place.exists() else None
    options: dict[str, Any] = {"streaming": bool(stream)}
    if digest:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or reading local files would make a request
        options["cache_dir"] = str(cache.private_folder(["datasets", digest]))  # Others can read its default one.
    with _reading(path):
        if (place / "dataset_dict.json").exists() or (place / "state.json").exists():
            if subset:
                raise UserError(f"data.subset is for data sets with configurations, which {place} does not have")
            loaded = datasets.load_from_disk(str(place))
            own = dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
            own = {name: split.to_iterable_dataset() if stream else split for name, split in own.items()}
        elif place.is_file():
            own = datasets.load_dataset("arrow", data_files=str(place), **options)
        elif digest:
            own = datasets.load_dataset(str(place), subset, **options)
        else:
            own = _from_hub(datasets, path, subset, revision, bool(stream))
    names = name_splits(list(map(str, own)), {} if place.is_file() else chosen, path)
    if stream:
        undecoded = {name: own[name].decode(False) if own[name].features else own[name] for name in names.values()}
        readers = {split: _stream_reader(undecoded[name], f"{path} ({name})") for split, name in names.items()}
        return stream(readers, cache.digest(files_under(place)) if digest else None)

    def read(name: str) -> Iterator[Record]:
        tables = own[name].with_format("arrow").iter(256)  # which leaves any media undecoded
        return _numbered((row for table in tables for row in table.to_pylist()), f"{path} ({name})", own[name].features)

    folders = (Path(options["cache_dir"]),) if digest else _downloads(path, datasets)
    keys = {name: [digest or own[name]._fingerprint, subset, name] for name in names.values()}
    return {
        split: Split(f"{path} ({name})", keys[name], partial(read, name), media_folders=folders)
        for split, name in names.items()
    }


def is_hub_data_set(path: str) -> bool:
    """A mistyped file must not be looked for on the hub."""
    like_a_file = extension(Path(path)) in (*EXTENSIONS, ".txt", ".arrow")
    return not (like_a_file or os.path.exists(os.path.expanduser(path))) and is_hub_name(path)


def data_set_commit(name: str, subset: str | None, revision: str | None) -> str:
    """The commit of a branch or tag. With no revision and no hub, the latest download's commit."""
    datasets, hub = import_extra("datasets", "datasets"), import_extra("huggingface_hub", "datasets")
    with _reading(name):
        with nullcontext() if revision else suppress(Exception):  # If it fails too, `datasets` says why.
            return str(hub.HfApi().dataset_info(name, revision=revision, expand=["sha"]).sha)
        return str(datasets.load_dataset_builder(name, subset).hash)


def _from_hub(datasets: Any, name: str, subset: str | None, revision: str | None, stream: bool) -> Any:
    """The splits. Where the hub does not answer, the library offers its latest download, whatever was asked for."""
    builder = datasets.load_dataset_builder(name, subset, revision=revision)
    downloaded = isinstance(builder, import_extra("datasets.packaged_modules.cache.cache", "datasets").Cache)
    if downloaded and stream:  # A download has other shards, in which a saved place means nothing.
        raise TransientError(f"The hub does not give {name}. Try again, or read its download without --data.streaming.")
    if downloaded and revision and builder.hash != revision:
        same = {"dataset_name": builder.dataset_name, "config_name": builder.config.name}
        builder = type(builder)(repo_id=name, version=str(builder.config.version), hash=revision, **same)
        if not os.path.isdir(builder.cache_dir):
            raise TransientError(f"The hub does not give {name}, and only other revisions than {revision} are here.")
    if stream:
        return builder.as_streaming_dataset()
    builder.download_and_prepare()
    return builder.as_dataset()


def _downloads(name: str, datasets: Any) -> tuple[Path, ...]:
    """Where the files of a data set on the hub are fetched to, and unpacked."""
    hub = import_extra("huggingface_hub.constants", "datasets").HF_HUB_CACHE
    return Path(hub, f"datasets--{name.replace('/', '--')}"), Path(datasets.config.EXTRACTED_DATASETS_PATH)


def tfds_splits(path: str, chosen: Mapping[str, str], cache: DiskCache) -> dict[str, Split]:
    """A prepared data set: the folder with its dataset_info.json, or its name under TFDS_DATA_DIR."""
    tfds, place = import_extra("tensorflow_datasets", "tfds"), Path(path)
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
        own = builder.as_data_source(decoders=undecoded or None)
    except Exception as error:
        raise UserError(
            f"Cannot read {path} as a prepared TFDS data set: {str(error).strip().splitlines()[0]}. "
            "Prepare one with: tfds build NAME --file_format=array_record"
        ) from None
    digest = cache.folder_digest(Path(builder.data_dir))
    names = name_splits(list(map(str, own)), chosen, path)
    return {
        split: Split(f"{path} ({name})", [digest, name], partial(_numbered, own[name], f"{path} ({name})", features))
        for split, name in names.items()
    }


def _plain(value: Any, features: Any = None) -> Any:
    """An example with lists in place of TFDS's arrays of text, and names in place of class labels."""
    if isinstance(value, dict):
        known = features if hasattr(features, "keys") else {}
        return {name: _plain(inner, known[name] if name in known else None) for name, inner in value.items()}  # noqa: SIM401
    if hasattr(features, "int2str") and isinstance(value, Integral) and 0 <= int(value) < len(features.names or ()):
        return features.int2str(int(value))
    return value.tolist() if getattr(value, "dtype", None) in (object, bytes) else value
