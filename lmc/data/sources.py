"""From a kind of data and a path to its splits."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.cache import Cache, hash_of
from lmc.data.corpora import RULES, corpus_parts
from lmc.data.files import existing, extension, read_joined
from lmc.data.hf_and_tfds import hugging_face_parts, is_hub_data_set, tfds_parts
from lmc.data.holdout import Holdout
from lmc.data.media.mock import mock_parts
from lmc.data.media.samples import FIELDS, listed_media
from lmc.data.media.shards import open_shards
from lmc.data.records import EXTENSIONS, BadRecord, read_records
from lmc.data.splits import Part, find_splits, kind_of, split_files
from lmc.data.streams import read_files, stream_parts
from lmc.errors import UserError

PYDOC = "builtin:pydoc"


class Source(NamedTuple):
    dataset: str
    path: str
    weight: float
    parts: dict[str, Part]


def open_sources(config: DataConfig, model: ModelConfig | None, cache: Cache, whole_file: bool) -> list[Source]:
    """Find the splits. Where none validates, a tenth of the training data does, or with `whole_file` all.

    For a `model` that reads media, a table with a media column holds chats. A blend of shards gives several sources.
    """
    sources = []
    holdout = Holdout(config.holdout != "tail", None if config.field_map else config.text_field, whole_file)
    for dataset, path, weight in config.sources:
        if dataset not in ("webdataset", "mock"):
            parts = _parts(dataset, path, config, cache, holdout)
            if model and any(part.kind == "documents" and _has_media(part, config) for part in parts.values()):
                parts = {split: replace(part, kind="chat") for split, part in parts.items()}
            sources.append(Source(dataset, path, weight, parts))
        elif model is None:
            raise UserError(
                f"data.dataset {dataset} holds media: set model.image.encoder.kind or model.audio.encoder.kind"
            )
        elif dataset == "mock":
            sources.append(Source(dataset, path, weight, mock_parts(_mock_kinds(path, model))))
        else:
            sets = open_shards(
                existing(path), config.skip_other_files, config.skip_sample_loader or bool(config.field_map)
            )
            validates = "valid" in sets[0][1] and not whole_file
            for share, parts in sets:
                parts = parts if validates else holdout.with_validation(parts, cache)
                sources.append(Source(dataset, path, weight * share, parts))
    return sources


def _parts(dataset: str, path: str, config: DataConfig, cache: Cache, holdout: Holdout) -> dict[str, Part]:
    option = "data.path" if config.path or not config.mixture else "data.mixture"
    if dataset == "tfds":
        parts = tfds_parts(path, config, cache)
    elif dataset == "hf" and _needs_library(path, config):
        parts = hugging_face_parts(path, config, cache, holdout)
    elif dataset == "text" and path == PYDOC:
        from pydoc_data.topics import topics

        text = "\n".join(topics[name] for name in sorted(topics))
        parts = {"train": Part(PYDOC, hash_of(text), lambda: iter([text]))}
    elif dataset in RULES:
        parts = corpus_parts(dataset, existing(path, option), cache, holdout.whole_file)
    else:
        chosen = config.split_names if dataset == "hf" else {}
        endings = EXTENSIONS if dataset in ("chat", "tasks") else ()
        splits = split_files(existing(path, option), chosen, endings, skip_others=config.skip_other_files)
        if not splits:
            raise UserError(f"The folder {path} has no {'.jsonl or .json ' * bool(endings)}files")
        if dataset == "hf" and config.streaming:
            readers = {split: partial(read_files, paths) for split, paths in splits.items()}
            digest = cache.digest([file for paths in splits.values() for file in paths])
            parts = stream_parts(readers, path, digest, config.stream_buffer, holdout)
        else:
            parts = {split: _file_part(dataset, paths, cache) for split, paths in splits.items()}
    words = dataset in RULES and RULES[dataset].unit == "word"
    return holdout.with_validation(parts, cache, at_space=words)


def _needs_library(path: str, config: DataConfig) -> bool:
    """Our own readers serve where they can, as they name the line of a fault and never take text for a number."""
    place, ours = Path(os.path.expanduser(path)), (*EXTENSIONS, ".txt")
    if not os.path.exists(os.path.expanduser(path)):
        return is_hub_data_set(path)
    if not place.is_dir():
        return extension(place) == ".arrow"
    found = [file for files in find_splits(place, config.split_names).values() for file in files]
    foreign = any(extension(file) not in ours or file.name == "state.json" for file in found)
    return bool(config.subset) or foreign or not found


def _file_part(dataset: str, paths: Sequence[Path], cache: Cache) -> Part:
    def records() -> Iterator[Any]:
        return chain.from_iterable(map(read_records, paths))

    if dataset in ("chat", "tasks"):
        return Part.of_files(paths, "records", cache, records, "chat" if dataset == "chat" else "tasks")
    tabular = {extension(path) in EXTENSIONS: path for path in paths}
    if len(tabular) > 1:
        raise UserError(f"{tabular[True]} holds records and {tabular[False]} plain text: join them with data.mixture")
    if False in tabular:
        return Part.of_files(paths, "text", cache, lambda: read_joined(paths))
    return Part.of_files(paths, "records", cache, records, kind_of(records()) if dataset == "hf" else "documents")


def _has_media(part: Part, config: DataConfig) -> bool:
    """Whether a table has a media column, which its first rows may leave empty."""
    for record in part.read():
        with suppress(BadRecord):
            columns = record.fields.keys() & {name for names in FIELDS.values() for name in names}
            return bool(config.field_map or columns or listed_media(record.fields))
    return False


def _mock_kinds(path: str, model: ModelConfig) -> list[str]:
    kinds = re.split(r"[,+ ]+", path) if path else [kind for kind in model.slot_tokens if kind != "video"]
    if not set(kinds) <= set(model.slot_tokens):
        raise UserError(
            f"For mock data, data.path lists the media to make, from {','.join(model.slot_tokens)}: not {path}"
        )
    return kinds
