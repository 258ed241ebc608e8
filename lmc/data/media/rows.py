"""Media in the token cache and in packed rows.

Beside a part's tokens, the cache holds `slots`, what each record needs of each kind, and `media`, cut at
`media_sizes`: for each record the length of some JSON that lists its items, the JSON, and any bytes that it holds.
"""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lmc.batch import Batch
from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.cache import Cache, Entry, hash_of, read
from lmc.data.encoding import TRUNCATED, Example, Renderer, Tally
from lmc.data.media.opening import MediaFile, media_file
from lmc.data.media.placeholders import Expander, Item, slots_used
from lmc.data.media.roots import MediaRoot
from lmc.data.media.samples import CAPTIONS, KINDS, caption_prompts, listed_media, map_fields, read_sample
from lmc.data.media.slots import SlotFiller
from lmc.data.order import Draws
from lmc.data.packing import Packs
from lmc.data.records import BadRecord
from lmc.data.sources import Source
from lmc.data.splits import Part
from lmc.data.tokenizers import Tokenizer


def media_root(source: Source, config: DataConfig) -> MediaRoot:
    place = Path(source.path).expanduser()
    own = place.parent if place.is_file() else place if place.is_dir() else None
    chosen = Path(config.media_root).expanduser() if config.media_root else None
    also = {folder for part in source.parts.values() for folder in part.media_folders}
    return MediaRoot(own, chosen, also=tuple(sorted(also)))


def _prefix(source: Source) -> str:
    """How the places of a source's records begin. It is kept out of the cache, so that the data can move."""
    place = Path(source.path).expanduser()
    place = place.parent if source.dataset == "webdataset" and place.is_file() else place
    return "" if source.dataset == "mock" or place == Path() else str(place)


class MediaData:
    """What the loader needs to read chats for a model with media."""

    def __init__(self, model: ModelConfig, config: DataConfig, tokenizer: Tokenizer) -> None:
        self.model, self.config, self.tokenizer = model, config, tokenizer
        self.filler = SlotFiller(model, config)
        self.limits = {kind: count for kind in KINDS if (count := getattr(config, f"{kind}_slots"))}

    @cached_property
    def expander(self) -> Expander:
        return Expander(self.model, self.config, self.tokenizer)

    def key(self, source: Source, part: Part, cache: Cache) -> Any:
        """All that a part's tokens depend on beyond its records: the options, and the state of the files."""
        model, config, root = self.model, self.config, media_root(source, self.config)
        paths = cache.value(["media files", part.key, config.field_map], lambda: self._paths(part))
        image = model.image.model_dump(include={"height", "tiling", "max_tiles", "thumbnail", "tile_tags", "wrapper"})
        sizes = [model.slot_tokens, image, model.video.frames, model.audio.samples, self.limits]
        prompts = config.caption_prompts and caption_prompts(config.caption_prompts)
        options = [config.max_pixels, config.max_seconds, config.field_map, config.question_system]
        name = part.name.replace(_prefix(source), "")  # Messages name the record, so a copy cannot stand in.
        return [name, sizes, prompts, options, hash_of([_state(root, path) for path in paths])]

    def _paths(self, part: Part) -> list[str]:
        paths = set()
        for record in part.read():
            with suppress(BadRecord):
                for values in listed_media(map_fields(record.fields, self.config.fields)).values():
                    named = [value for value in values if isinstance(value, str | dict)]
                    paths |= {media_file(value).path for value in named}
        return sorted(paths - {""})

    def renderer(self, source: Source, length: int, slots: Mapping[str, int], tally: Tally) -> Renderer:
        """Records as examples of `length` targets at most.

        No medium is a target, and nothing is kept after the last target, so a cut never leaves part of one.
        """
        root = media_root(source, self.config)

        def render(fields: dict[str, Any]) -> Example:
            sample = read_sample(map_fields(fields, self.config.fields), self.config, self.model.slot_tokens)
            if sample.turns[-1].role == "assistant" and not sample.turns[-1].content.strip():
                raise BadRecord(
                    f"the last answer is empty or missing. A caption is read from {', '.join(CAPTIONS)}, or as "
                    f"data.field_map says; the record has {list(fields)[:10]}"
                )
            tokens, trained, items = self.expander.expand(sample, root, tally.where, length, slots)
            tally.needs(len(tokens) - 1)
            if trained[length + 1 :].any():
                tally.note(TRUNCATED, f"it has {len(tokens):,} tokens")
            size = int(np.flatnonzero(trained[: length + 1]).max(initial=0)) + 1
            used = slots_used(items := [item for item in items if item.starts[0] < size])
            for kind in (kind for kind in slots if used[kind] > slots[kind]):
                raise BadRecord(f"it needs {used[kind]} {kind} slots, but a row has {slots[kind]} (data.{kind}_slots)")
            stored = np.frombuffer(_stored(items, tally.where, _prefix(source)), np.uint8)
            arrays: dict[str, np.ndarray] = {
                "slots": np.array([used[kind] for kind in KINDS], np.int32),
                "media": stored,
            }
            arrays["media_sizes"] = np.array([len(stored)], np.int64)
            return Example(tokens[:size], trained[:size], arrays)

        return render


def _state(root: MediaRoot, path: str) -> Any:
    try:
        status = root.checked(path).stat()
    except (OSError, BadRecord):
        return None
    return status.st_size, status.st_mtime_ns


def _stored(items: Sequence[Item], where: str, prefix: str) -> bytes:
    if not items:
        return b""
    listed, contents = [], []
    for item in items:
        file = item.file
        if file.content is not None:
            contents.append(file.content)
            file = MediaFile(offset=sum(map(len, contents[:-1])), size=len(file.content))
        listed.append([item.kind, astuple(file), item.shape, item.starts])
    line = json.dumps([where.removeprefix(prefix).lstrip("/"), listed]).encode()
    return b"".join([len(line).to_bytes(4, "little"), line, *contents])


def slot_needs(records: Entry, slots: Mapping[str, int]) -> np.ndarray | None:
    """What each record needs of the kinds in `slots`, if that can limit a pack."""
    if "slots" not in records.arrays or not slots:
        return None
    return records.arrays["slots"].reshape(-1, len(KINDS))[:, [KINDS.index(kind) for kind in slots]]


class MediaPacks(Packs):
    """Rows whose `media` is still a list of items for each row; `SlotFiller.fill` decodes them."""

    def __init__(self, records: Entry, plan: Entry, width: int, source: Source, config: DataConfig) -> None:
        super().__init__(records, plan, width)
        self.records, self.root, self.prefix = records.arrays, media_root(source, config), _prefix(source)
        self.offsets = np.concatenate([[0], np.cumsum(self.records["media_sizes"])])
        self.owners = np.searchsorted(self.records["ends"], self.starts, "right")  # each piece's record

    @cached_property
    def needs(self) -> np.ndarray:
        """[rows, kinds]: the slots that each row fills."""
        return np.add.reduceat(self.records["slots"].reshape(-1, len(KINDS))[self.owners], self.bounds[:-1])

    def _items(self, record: int) -> list[Item]:
        span: Any = slice(*self.offsets[record : record + 2])
        stored = read(self.records["media"], span)
        if not len(stored):
            return []
        end = 4 + int.from_bytes(stored[:4].tobytes(), "little")
        where, listed = json.loads(stored[4:end].tobytes())
        where = self.prefix + where if where[0] in ", " else os.path.join(self.prefix, where)
        items = []
        for kind, fields, shape, starts in listed:
            if not (file := MediaFile(*fields)).path:
                file = replace(file, content=stored[end + file.offset :][: file.size].data)
            items.append(Item(kind, file, (shape[0], shape[1]), starts, self.root, where))
        return items

    def take(self, numbers: np.ndarray) -> Batch:
        media = np.full(len(numbers), None)
        for row, number in enumerate(numbers.tolist()):
            media[row], column = [], 0
            for piece in range(self.bounds[number], self.bounds[number + 1]) if number >= 0 else ():
                media[row] += [item.moved(column) for item in self._items(self.owners[piece])]
                column += int(self.sizes[piece])
        return super().take(numbers)._replace(media=media)


def most_slots(sources: Sequence[Packs]) -> dict[str, int]:
    """The slots that the fullest row needs, for each kind that occurs."""
    needs = [rows.needs.max(0) for rows in sources if isinstance(rows, MediaPacks)]
    return {kind: int(count) for kind, count in zip(KINDS, np.max([[0] * len(KINDS), *needs], 0), strict=True) if count}


class Decoded(Draws):
    """Training rows with their slots filled."""

    def __init__(self, draws: Draws, filler: SlotFiller, slots: Mapping[str, int]) -> None:
        self.draws, self.filler, self.slots, self.per_epoch = draws, filler, slots, draws.per_epoch

    def take(self, draws: np.ndarray) -> Batch:
        return self.filler.fill(self.draws.take(draws), self.slots)

    def bookmark(self) -> Any:
        return self.draws.bookmark()

    def seek(self, bookmark: Any) -> None:
        self.draws.seek(bookmark)
