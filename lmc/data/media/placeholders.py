"""A sample as tokens, with a place for every feature of its media. Only the files' headers are read."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.media.chat_templates import media_format
from lmc.data.media.opening import MediaFile, reading
from lmc.data.media.pictures import Size, choose_grid, picture_size, tile_count
from lmc.data.media.roots import MediaRoot
from lmc.data.media.samples import MARKS, Sample
from lmc.data.media.sound import sound_length, window_lengths
from lmc.data.media.video import timeline
from lmc.data.records import BadRecord
from lmc.data.tokenizers import Piece, Tokenizer

SLOT = "\ufdd6"  # Stands for one tile, frame or window while the text is tokenised.
KIND_OF = {mark: kind for kind, mark in MARKS.items()}
ANY_MARK = re.compile(f"([{''.join(KIND_OF)}])")
FEWER_TILES = (12, 8, 6, 4, 2, 1)  # Megatron's steps down, for a sample that is too long
WRAPPERS = {"nvlm": ("<Image>", "</Image>"), "internvl": ("<img>", "</img>")}
AROUND = "<fake_token_around_image>"  # SmolVLM's


class Item(NamedTuple):
    """One medium of a record, placed among its tokens."""

    kind: str
    file: MediaFile
    shape: Size  # a picture's columns and rows of tiles; for a clip, its samples and 1
    starts: Sequence[int]  # for each slot, the first token that it fills
    root: MediaRoot  # the folder from which the file's path starts
    where: str  # the record

    def moved(self, by: int) -> "Item":
        return self._replace(starts=[start + by for start in self.starts])


class Expanded(NamedTuple):
    tokens: np.ndarray  # 0 where a feature stands
    trained: np.ndarray
    items: list[Item]


def slot_features(kind: str, shape: Size, model: ModelConfig) -> list[Sequence[int]]:
    """For each slot of a medium, the features that become tokens."""
    if kind == "audio":
        return [model.audio.kept(samples) for samples in window_lengths(shape[0], model.audio)]
    return [range(model.slot_tokens[kind])] * (tile_count(shape, model.image) if kind == "image" else shape[0])


def slots_used(items: Sequence[Item]) -> dict[str, int]:
    return {kind: sum(len(item.starts) for item in items if item.kind == kind) for kind in MARKS}


class Expander:
    def __init__(self, model: ModelConfig, config: DataConfig, tokenizer: Tokenizer) -> None:
        self.model, self.config, self.tokenizer = model, config, tokenizer
        self.layout = media_format(tokenizer, config.prompt_format)

    @cached_property
    def _marked(self) -> Tokenizer:
        """A private copy that knows SLOT, so that the model's own vocabulary needs no placeholder."""
        return self.tokenizer.with_tokens([SLOT])

    def expand(
        self,
        sample: Sample,
        root: MediaRoot,
        where: str,
        length: int,
        slots: Mapping[str, int],
        *,
        prompt: bool = False,
    ) -> Expanded:
        """Pictures get fewer tiles until the sample fits `length` tokens and `slots`. Even then it may not."""
        pieces, waiting = [], {kind: iter(files) for kind, files in sample.files.items()}
        for piece in self.layout.render(sample.turns, prompt=prompt):
            for text in ANY_MARK.split(piece.text):
                pieces.append(Piece(text) if text in KIND_OF else piece._replace(text=text))
        kinds = [KIND_OF[piece.text] for piece in pieces if piece.text in KIND_OF]
        for kind in MARKS:
            if (placed := kinds.count(kind)) != (given := len(sample.files.get(kind, ()))):
                raise BadRecord(f"the prompt format leaves room for {placed} of its {given} {kind} file(s)")
        files = [(kind, next(waiting[kind])) for kind in kinds]
        measured = [Item(kind, file, self._measure(kind, file, root), (), root, where) for kind, file in files]
        most = self.model.image.max_tiles
        for limit in (most, *(fewer for fewer in FEWER_TILES if fewer < most and "image" in kinds)):
            items = [
                item._replace(shape=choose_grid(item.shape, self.model.image, limit)) if item.kind == "image" else item
                for item in measured
            ]
            result = self._tokenise(pieces, items)
            used = slots_used(result.items)
            if len(result.tokens) <= length + (not prompt) and all(used[kind] <= slots[kind] for kind in slots):
                break
        return result

    def _measure(self, kind: str, file: MediaFile, root: MediaRoot) -> Size:
        with reading(kind, file, root) as stream:
            if kind == "image":
                return picture_size(stream, self.config, upright=self.model.image.tiling != "none")
            if kind == "audio":
                return sound_length(stream, self.config), 1
            timeline(stream, self.config)
            return self.model.video.frames, 1

    def _tokenise(self, pieces: Sequence[Piece], items: list[Item]) -> Expanded:
        features = [slot_features(item.kind, item.shape, self.model) for item in items]
        frames = (self._frame(item, len(own)) for item, own in zip(items, features, strict=True))
        pieces = [Piece(next(frames)) if piece.text in KIND_OF else piece for piece in pieces]
        ids, trained = (self._marked if items else self.tokenizer).encode_pieces(pieces)
        start = self.layout.start_ids
        ids, trained = np.concatenate([start, ids]).astype(np.int64), np.pad(trained, (len(start), 0))
        if not items:
            return Expanded(ids, trained, [])
        places = np.flatnonzero(ids == self._marked.specials[SLOT])
        sizes = [len(slot) for own in features for slot in own]
        if len(places) != len(sizes):
            raise BadRecord(f"its text has {len(places)} placeholders for {len(sizes)} tiles, frames and windows")
        widths = np.ones(len(ids), np.int64)
        widths[places], ids[places], trained[places] = sizes, 0, False
        starts = iter((np.cumsum(widths) - widths)[places].tolist())
        items = [item._replace(starts=[next(starts) for _ in own]) for item, own in zip(items, features, strict=True)]
        return Expanded(np.repeat(ids, widths), np.repeat(trained, widths), items)

    def _frame(self, item: Item, slots: int) -> str:
        """A medium's slots with the tags and the wrapper that go around them."""
        image, (columns, rows) = self.model.image, item.shape
        if item.kind == "audio":
            return SLOT * slots
        if image.wrapper == "smolvlm":
            whole = f"{AROUND}<global-img>{SLOT}{AROUND}"
            if item.kind == "video" or slots == 1:
                return whole * slots
            lines = ["".join(f"{AROUND}<row_{r + 1}_col_{c + 1}>{SLOT}" for c in range(columns)) for r in range(rows)]
            return "\n".join(lines) + "\n" + (f"\n{whole}" if image.thumbnail else AROUND)
        tags = [""] * slots
        if image.tile_tags and item.kind == "image":  # As in Megatron, the last tile is always tagged as the whole.
            last = "<tile_global>" if self.config.prompt_format == "nvlm-yi-34b" else "<tile_global_thumbnail>"
            tags = [*(f"<tile_{number}>" for number in range(1, slots)), last]
        before, after = WRAPPERS.get(image.wrapper, ("", ""))
        return before + "".join(tag + SLOT for tag in tags) + after
