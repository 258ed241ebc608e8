"""Decoding the media of some rows, side by side, into the fixed slots that a model reads."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from lmc.batch import Batch, Media
from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.media.opening import reading
from lmc.data.media.pictures import cut_tiles, decode_picture, fit
from lmc.data.media.placeholders import Item, slot_features
from lmc.data.media.sound import decode_sound, spectrograms
from lmc.data.media.video import decode_frames
from lmc.data.records import BadRecord
from lmc.errors import UserError

log = logging.getLogger(__name__)

KEPT_BYTES = 2**28  # Decoded media stay in memory up to this size, so a small data set is decoded once.


def _usable_cores() -> int:
    """A scheduler such as Slurm may allow a process only a few of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class SlotFiller:
    """Pillow, FFmpeg and NumPy release Python's lock, so the workers are threads."""

    def __init__(self, model: ModelConfig, config: DataConfig) -> None:
        self.model, self.config = model, config
        self._workers = ThreadPoolExecutor(config.workers or min(32, _usable_cores()), "lmc-media")
        self._kept: dict[Any, np.ndarray] = {}
        self._kept_bytes = 0
        self._bad: set[str] = set()

    def _decode(self, item: Item) -> np.ndarray | BadRecord:
        image, limits = self.model.image, self.config
        try:
            with reading(item.kind, item.file, item.root) as stream:
                if item.kind == "image":
                    return cut_tiles(decode_picture(stream, limits), item.shape, image)
                if item.kind == "video":
                    return np.stack([fit(frame, image) for frame in decode_frames(stream, item.shape[0], limits)])
                return spectrograms(decode_sound(stream, limits), item.shape[0], self.model.audio)
        except BadRecord as error:
            return error

    def decode(self, items: Sequence[Item]) -> list[np.ndarray | BadRecord]:
        """The slots of each item, or why it has none."""
        keys = [
            (item.kind, item.shape, item.root, file if file.path else hashlib.sha256(file.content).digest())
            for item in items
            for file in [item.file]
        ]
        new = {key: item for key, item in zip(keys, items, strict=True) if key not in self._kept}
        decoded = dict(zip(new, self._workers.map(self._decode, new.values()), strict=True))
        for key, slots in decoded.items():
            if isinstance(slots, np.ndarray) and self._kept_bytes + slots.nbytes <= KEPT_BYTES:
                self._kept[key] = slots
                self._kept_bytes += slots.nbytes
        return [decoded[key] if key in decoded else self._kept[key] for key in keys]

    def fill(self, batch: Batch, slots: Mapping[str, int]) -> Batch:
        """Replace `batch.media`, each row's list of items, with so many slots of each kind.

        A record whose file turns out to be damaged keeps its place and loses its weight, if `data.skip_bad` allows.
        """
        (rows, width), audio = batch.tokens.shape, self.model.audio
        media = {}
        for kind, count in slots.items():
            shape = (audio.frames, audio.mels) if kind == "audio" else (*self.model.image.shape, 3)
            empty = np.zeros((rows, count, *shape), np.float32 if kind == "audio" else np.uint8)
            media[kind] = Media(empty, np.full((rows, width), -1, np.int32))
        placed = [(row, item) for row in range(rows) if batch.media is not None for item in batch.media[row] or ()]
        used = {kind: [0] * rows for kind in slots}
        for (row, item), decoded in zip(placed, self.decode([item for _, item in placed]), strict=True):
            if isinstance(decoded, BadRecord):
                self._skip(f"{item.where}: {decoded}", batch.weights is not None)
                batch.weights[row, batch.segments[row] == batch.segments[row, item.starts[0]]] = 0
                continue
            features, per_slot = slot_features(item.kind, item.shape, self.model), self.model.slot_tokens[item.kind]
            for content, start, kept in zip(decoded, item.starts, features, strict=True):
                slot = used[item.kind][row]
                media[item.kind].slots[row, slot] = content
                media[item.kind].index[row, start : start + len(kept)] = slot * per_slot + np.asarray(kept)
                used[item.kind][row] += 1
        return batch._replace(media=media or None)

    def _skip(self, problem: str, possible: bool) -> None:
        allowed = self.config.skip_bad
        if not possible:
            raise UserError(problem)
        if problem not in self._bad:
            if len(self._bad) >= allowed:
                advice = f"That makes more damaged files than data.skip_bad ({allowed})"
                advice = advice if allowed else "Fix it, or allow N bad records with --data.skip_bad N"
                raise UserError(f"{problem}. {advice}")
            self._bad.add(problem)
            log.warning("Skipped %s (%d of the %d that data.skip_bad allows)", problem, len(self._bad), allowed)
