"""From a kind of data and a path to its splits."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from lmc.config.addresses import is_address
from lmc.config.data import DATA_SET
from lmc.data.cache import DiskCache
from lmc.data.files import EXTENSIONS, existing, extension, last_extension, read_joined
from lmc.data.fingerprint import hash_of
from lmc.data.formats import SplitKind, is_chat, kind_of
from lmc.data.formats._media import MEDIA_NAMES, listed_media
from lmc.data.listing import File, Place, is_listed, listed
from lmc.data.media.files import MediaRoot
from lmc.data.records import Fields, Record, mapped
from lmc.data.sources.corpora import RULES, corpus_splits
from lmc.data.sources.energon import open_shards
from lmc.data.sources.holdout import Holdout
from lmc.data.sources.libraries import hugging_face_splits, is_hub_data_set, tfds_splits
from lmc.data.sources.mock import mock_splits
from lmc.data.sources.readers import holds_records, read_lines, read_records, read_whole
from lmc.data.sources.splits import DataSource, Split, find_splits, split_files
from lmc.data.sources.streams import file_reader, stream_splits
from lmc.errors import UserError

PYDOC = "builtin:pydoc"
OF_FILES = ("text", "chat", "tasks", "hf")  # the kinds of data that may lie at an address or under a pattern


class SourceOpener(NamedTuple):
    """Where no split validates, a tenth of the training data does, or with `whole_file` all of it.

    The fields from `path_option` on are those of `DataConfig`.
    """

    cache: DiskCache
    media_kinds: Sequence[str]  # those that the model reads
    whole_file: bool
    holds_out: bool  # False leaves the splits as they lie, since holding records out takes a pass over them.
    path_option: str
    format: str | None
    text_field: str
    fields: Mapping[str, str]
    holdout: str | None
    subset: str | None
    split_names: Mapping[str, str]
    revision_of: Mapping[str, str]
    streaming: bool
    stream_buffer: int
    skip_other_files: bool
    skip_sample_loader: bool
    raw_text: bool
    documents: str | None
    media_root: str | None

    @property
    def holdout_rule(self) -> Holdout:
        return Holdout(self.holdout != "tail", None if self.fields else self.text_field, self.whole_file, self._kind)

    def open(self, dataset: str, path: str, weight: float) -> Iterator[DataSource]:
        """A blend of shards gives several sources."""
        path = os.path.expanduser(path)
        place = Path(path)
        folder = place.parent if os.path.isfile(place) else place if os.path.isdir(place) else None
        prefix = str(folder if dataset == "webdataset" else place)
        found = listed(path) if dataset in OF_FILES and is_listed(path) else None
        if found:
            folder, prefix = None if is_address(path) else Path(str(found)), str(found)
        if dataset not in ("webdataset", "mock"):
            sets = [(1.0, self._splits(dataset, path, found))]
        elif not self.media_kinds:
            raise UserError(
                f"data.dataset {dataset} holds media: set model.image.encoder.kind or model.audio.encoder.kind"
            )
        elif dataset == "mock":
            sets, prefix = [(1.0, mock_splits(path, self.media_kinds))], ""
        else:
            sets = self._shards(path)
        for share, splits in sets:
            also = {folder for split in splits.values() for folder in split.media_folders}
            chosen = Path(self.media_root).expanduser() if self.media_root else None
            root = MediaRoot(folder, chosen, also=tuple(sorted(also)))
            yield DataSource(dataset, path, weight * share, splits, root, "" if prefix == "." else prefix)

    def for_valid_set(self, dataset: str, path: str) -> "SourceOpener":
        """The options that choose among the training data's splits and subsets do not apply to `data.valid`."""
        streaming = self.streaming and dataset == "hf" and is_hub_data_set(path)
        return self._replace(
            whole_file=True, path_option="data.valid", subset=None, split_names={}, streaming=streaming
        )

    def _shards(self, path: str) -> list[tuple[float, dict[str, Split]]]:
        """The first data set of a blend has the held-out splits of all, so the others never count as lone files."""
        sets = open_shards(existing(path), self.skip_other_files, self.skip_sample_loader or bool(self.fields))
        first = sets[0][1]
        if "valid" in first:
            return sets
        holdout = replace(self.holdout_rule, whole_file=self.whole_file and len(first) == 1)
        return [(share, holdout.with_validation(splits, self.cache)) for share, splits in sets]

    def _splits(self, dataset: str, path: str, found: Place | None = None) -> dict[str, Split]:
        """`found` is what an address or a pattern leads to."""
        holdout = self.holdout_rule
        if dataset != "hf" and not self.format:
            holdout = replace(holdout, kind_of=lambda _: _kind_named(dataset))
        stream = partial(stream_splits, path, self.stream_buffer, holdout) if self.streaming else None
        if dataset == "tfds":
            splits = tfds_splits(path, self.split_names, self.cache)
        elif dataset == "hf" and not found and self._needs_library(path):
            revision = self.revision_of.get(DATA_SET + path)
            splits = hugging_face_splits(path, self.subset, self.split_names, revision, stream, self.cache)
        elif dataset == "text" and path == PYDOC:
            from pydoc_data.topics import topics

            text = "\n".join(topics[name] for name in sorted(topics))
            splits = {"train": Split(PYDOC, hash_of(text), lambda: iter([text]), "text")}
        elif dataset in RULES:
            splits = corpus_splits(dataset, existing(path, self.path_option), self.cache, self.whole_file)
        else:
            streamed = stream if found or dataset == "hf" else None
            splits = self._of_files(dataset, found or existing(path, self.path_option), streamed)
        if self.format or dataset in ("hf", "tfds"):
            records = {name: split for name, split in splits.items() if split.kind != "text"}
            splits |= {name: replace(split, kind=self._kind(split.read())) for name, split in records.items()}
        if self.holds_out:
            words = dataset in RULES and RULES[dataset].unit == "word"
            splits = self.holdout_rule.with_validation(splits, self.cache, at_space=words)
        # To a model that reads media, a table with a media column holds chats.
        tables = (split for split in splits.values() if split.kind == "documents" and not self.format)
        if self.media_kinds and any(self.fields or _has_media(_first(split.read())) for split in tables):
            return {name: replace(split, kind="chat") for name, split in splits.items()}
        return splits

    def _of_files(self, dataset: str, place: Place, stream: Callable[..., dict[str, Split]] | None) -> dict[str, Split]:
        """The splits of files that our own readers read. If given, `stream` makes splits of readers."""
        chosen = self.split_names if dataset == "hf" else {}
        endings = EXTENSIONS if dataset in ("chat", "tasks") else ()
        files = split_files(place, chosen, endings, skip_others=self.skip_other_files)
        if not files:
            raise UserError(f"The folder {place} has no {'.jsonl or .json ' * bool(endings)}files")
        every = list(chain(*files.values()))
        whole = self.documents == "file" and dataset == "text" and place.is_dir()
        if whole and self.path_option != "data.path":  # Of several sources, those of records stay as they are.
            whole = any(extension(file) not in EXTENSIONS for file in every)
        read = partial(read_whole, text_field=self.text_field) if whole else partial(self._streamed, dataset)
        if stream:
            splits = stream({name: file_reader(paths, read) for name, paths in files.items()}, self.cache.digest(every))
            return {name: replace(split, kind=_kind_named(dataset)) for name, split in splits.items()}
        if whole:
            return {name: self._records_split(paths, "whole", read, "documents") for name, paths in files.items()}
        return {name: self._file_split(dataset, paths) for name, paths in files.items()}

    def _kind(self, records: Iterable[Record]) -> SplitKind:
        """What the format that is named reads, or else what the first readable record is."""
        if self.format:
            return "documents" if self.format == "documents" else "tasks" if self.format == "tasks" else "chat"
        fields = _first(mapped(records, self.fields))
        kind = kind_of(fields, self.text_field)
        # A table with a media column is held out as documents, and becomes chats only if the model reads media.
        return "documents" if kind == "chat" and not is_chat(fields) and _has_media(fields) else kind

    def _needs_library(self, path: str) -> bool:
        """Our own readers serve where they can, as they name the line of a fault and never take text for a number."""
        place = Path(path)
        if not os.path.exists(path):
            return is_hub_data_set(path)
        if not place.is_dir():
            return extension(place) == ".arrow"
        found = list(chain(*find_splits(place, self.split_names).values()))
        foreign = any(extension(file) not in (*EXTENSIONS, ".txt") or file.name == "state.json" for file in found)
        return bool(self.subset) or foreign or not found

    def _file_split(self, dataset: str, paths: Sequence[File]) -> Split:
        kind = _kind_named(dataset)
        holding = self._hold_records(paths) if kind == "documents" else [True] * len(paths)
        tabular = dict(zip(holding, paths, strict=True))
        if len(tabular) > 1:
            fix = "" if extension(tabular[True]) in EXTENSIONS else ", or read both as text with --data.raw_text"
            raise UserError(
                f"{tabular[True]} holds records and {tabular[False]} plain text: join them with data.mixture{fix}"
            )
        if False in tabular:
            return Split.of_files(paths, "text", self.cache, lambda: read_joined(paths))
        # A spreadsheet's Question is the format's question. Whoever names fields, though, spells them as the file does.
        lower = kind == "chat" and not (self.fields or self.format)
        return self._records_split(paths, ["records", lower], partial(read_records, lower_header=lower), kind)

    def _records_split(
        self, paths: Sequence[File], how: Any, read: Callable[[File], Iterator[Record]], kind: SplitKind
    ) -> Split:
        split = Split.of_files(paths, how, self.cache, lambda: chain.from_iterable(map(read, paths)), kind)
        return replace(split, read_file=read)

    def _hold_records(self, paths: Sequence[File]) -> list[bool]:
        """It may take the start of each file to tell, which a later run must not download again."""

        def look() -> list[bool]:
            return [holds_records(path, self.text_field, self.raw_text) for path in paths]

        if not is_address(paths[0]):
            return look()
        key = ["records", self.cache.digest(paths), [path.name for path in paths], self.text_field, self.raw_text]
        return list(self.cache.value(key, look))

    def _streamed(self, dataset: str, path: File) -> Iterator[Record]:
        may_be_text = dataset == "text" or (dataset == "hf" and last_extension(path) == ".txt")
        if may_be_text and not holds_records(path, self.text_field, self.raw_text):
            return read_lines(path, self.text_field)
        return read_records(path, lower_header=dataset == "chat" and not (self.fields or self.format))


def _kind_named(dataset: str) -> SplitKind:
    return "chat" if dataset == "chat" else "tasks" if dataset == "tasks" else "documents"


def _first(records: Iterable[Record]) -> Fields:
    return next((record.value for record in records if isinstance(record.value, dict)), {})


def _has_media(fields: Fields) -> bool:
    """A media column counts even where it is empty."""
    return bool(fields.keys() & MEDIA_NAMES or listed_media(fields))
