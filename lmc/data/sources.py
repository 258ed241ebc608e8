"""From a kind of data and a path to its splits, and the tokenizer that goes with them."""

import logging
import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from lmc.config.data import DataConfig
from lmc.data.cache import Cache, hash_of
from lmc.data.corpora import RULES, corpus_parts, corpus_tokenizer
from lmc.data.files import existing, extension, files_under, find_splits, read_joined
from lmc.data.libraries import hugging_face_parts, kind_of, looks_local, streamed_files, tfds_parts
from lmc.data.parts import Part, hold_out
from lmc.data.records import EXTENSIONS, read_records
from lmc.data.tokenizers import BYTES, END, Tokenizer, Vocabulary, count_symbols, load_tokenizer
from lmc.errors import UserError

log = logging.getLogger(__name__)

PYDOC = "builtin:pydoc"


class Source(NamedTuple):
    dataset: str
    path: str
    weight: float
    parts: dict[str, Part]


def open_source(dataset: str, path: str, weight: float, config: DataConfig, cache: Cache, whole_file: bool) -> Source:
    """Find the splits. Where none validates, the last tenth of the training data does, or with `whole_file` all."""
    if dataset in ("webdataset", "mock"):
        raise UserError(f"data.dataset {dataset} holds media: set model.image.encoder.kind or model.audio.encoder.kind")
    option, streaming = "data.path" if config.path or not config.mixture else "data.mixture", config.streaming
    if dataset == "tfds":
        parts = tfds_parts(path, cache)
    elif dataset == "hf" and (config.subset or not _plain_files(path, EXTENSIONS + (".txt",) * (not streaming))):
        parts = hugging_face_parts(path, config, cache, whole_file)
    elif dataset == "text" and path == PYDOC:
        from pydoc_data.topics import topics

        text = "\n".join(topics[name] for name in sorted(topics))
        parts = {"train": Part(PYDOC, hash_of(text), lambda: iter([text]))}
    elif dataset in RULES:
        parts = corpus_parts(dataset, existing(path, option), cache, whole_file)
    else:
        splits = _split_files(existing(path, option), records=dataset in ("chat", "tasks"))
        if dataset == "hf" and streaming:
            parts = streamed_files(splits, path, config, cache, whole_file)
        else:
            parts = {split: _file_part(dataset, paths, cache) for split, paths in splits.items()}
    words = dataset in RULES and RULES[dataset].unit == "word"
    return Source(dataset, path, weight, with_validation(parts, cache, whole_file, at_space=words))


def with_validation(parts: dict[str, Part], cache: Cache, whole: bool, *, at_space: bool = False) -> dict[str, Part]:
    if whole and len(parts) == 1:
        return {"valid": next(iter(parts.values()))}
    if "train" in parts and "valid" not in parts:
        return parts | hold_out(parts["train"], cache, at_space=at_space)
    return parts


def _split_files(place: Path, *, records: bool) -> dict[str, list[Path]]:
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


def _plain_files(path: str, endings: Sequence[str]) -> bool:
    """Whether our own readers can serve. They name the line of a fault, and never take text for a number."""
    place = Path(path).expanduser()
    if not place.exists():
        return looks_local(path)
    if not place.is_dir():
        return extension(place) in endings or extension(place) not in (".txt", ".arrow")
    found = [file for files in find_splits(place).values() for file in files]
    return (
        bool(found)
        and all(extension(file) in endings for file in found)
        and not any(file.name == "state.json" for file in found)
    )


def _file_part(dataset: str, paths: Sequence[Path], cache: Cache) -> Part:
    def records() -> Iterator[Any]:
        return chain.from_iterable(map(read_records, paths))

    how = [extension(path) for path in paths]
    if dataset in ("chat", "tasks"):
        return Part.of_files(paths, how, cache, records, "chat" if dataset == "chat" else "tasks")
    tabular = {extension(path) in EXTENSIONS: path for path in paths}
    if len(tabular) > 1:
        raise UserError(f"{tabular[True]} holds records and {tabular[False]} plain text: join them with data.mixture")
    if False in tabular:
        return Part.of_files(paths, "text", cache, lambda: read_joined(paths))
    return Part.of_files(paths, how, cache, records, kind_of(records()) if dataset == "hf" else "documents")


def choose_tokenizer(config: DataConfig, sources: Sequence[Source], given: Tokenizer | None, cache: Cache) -> Tokenizer:
    """The given tokenizer, or the one named, or a corpus's own, or else bytes; with `data.special_tokens` added."""
    name, parts = config.tokenizer, [part for source in sources for part in source.parts.values()]
    end = [END] if any(part.kind != "text" for part in parts) else []
    if given is not None:
        if name in ("char", "byte") and name != given.unit:
            raise UserError(f"data.tokenizer is {name}, but the model has its own tokenizer: leave the option out")
        tokenizer = given
    elif name is None and len(sources) == 1 and sources[0].dataset in RULES:
        tokenizer = corpus_tokenizer(sources[0].dataset, existing(sources[0].path), sources[0].parts, cache)
    elif name in (None, "byte"):
        tokenizer = BYTES.with_tokens(end)
    elif name == "char":
        if any(part.stream for part in parts):
            raise UserError("data.tokenizer char must read all the text first, so it cannot stream: use byte")
        found = [cache.value(["characters", part.key, part.kind], partial(_characters, part)) for part in parts]
        frames = [ord(character) for task in config.task_templates for character in task.prompt_template]
        tokenizer = Vocabulary("char", sorted(set(chain(frames, *found)))).with_tokens(end)
    else:
        tokenizer = load_tokenizer(name)
    return tokenizer.with_tokens(config.special_tokens)


def _characters(part: Part) -> list[int]:
    if part.kind == "text":
        return list(count_symbols(Vocabulary("char", ()), part.read()))
    found = set(string.printable if part.kind == "chat" else "")  # for the prompt formats
    for record in part.read():
        values = [record.value]
        while values:
            value = values.pop()
            if isinstance(value, dict | list):
                values += value.values() if isinstance(value, dict) else value
            elif isinstance(value, str | bytes):
                with suppress(UnicodeError):  # Other bytes are media.
                    found.update(value if isinstance(value, str) else value.decode())
    return sorted(map(ord, found))
