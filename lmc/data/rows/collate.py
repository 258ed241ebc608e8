"""Rows as a `Batch` of arrays: their media are decoded, side by side, into the fixed slots that a model reads."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from lmc.batch import Batch, Media
from lmc.data.media.audio import decode_audio
from lmc.data.media.files import MediaFile, MediaRoot, PlacedMedium, reading
from lmc.data.media.image import cut_tiles, decode_image, fit
from lmc.data.media.slots import SlotLayout
from lmc.data.media.spectrogram import spectrograms
from lmc.data.media.video import decode_frames, spaced
from lmc.data.records import BadRecord
from lmc.data.rows.order import Undecoded
from lmc.data.tally import Tally
from lmc.data.workers import worker_count
from lmc.errors import UserError

log = logging.getLogger(__name__)

KEPT_BYTES = 2**28  # Decoded media stay in memory up to this size, so a small data set is decoded once.


class Collator:
    """Pillow, FFmpeg and NumPy release Python's lock, so the workers are threads."""

    def __init__(self, layout: SlotLayout, workers: int | None, skip_bad: int) -> None:
        self._layout, self._workers = layout, workers
        self._tally, self._damaged = Tally(skip_bad), set[str]()
        self._kept: dict[Any, np.ndarray] = {}
        self._kept_bytes = 0

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(worker_count(self._workers), "lmc-media")

    def _decode(self, medium: PlacedMedium) -> np.ndarray | BadRecord:
        model, limits = self._layout.model, self._layout.limits
        try:
            if frames := medium.file.frames:
                return np.stack([self._frame(frames[n], medium.root) for n in spaced(len(frames), medium.shape[0])])
            with reading(medium.kind, medium.file, medium.root) as stream:
                if medium.kind == "image":
                    return cut_tiles(decode_image(stream, limits), medium.shape, model.image)
                if medium.kind == "audio":
                    samples = decode_audio(stream, limits, medium.file.segment)
                    return spectrograms(samples, medium.shape[0], model.audio)
                return np.stack([fit(frame, model.image) for frame in decode_frames(stream, medium.shape[0], limits)])
        except BadRecord as error:
            return error

    def _frame(self, file: MediaFile, root: MediaRoot) -> np.ndarray:
        with reading("frame", file, root) as stream:
            return fit(decode_image(stream, self._layout.limits), self._layout.model.image)

    def decode(self, media: Sequence[PlacedMedium]) -> list[np.ndarray | BadRecord]:
        """The slots of each medium, or why it has none."""
        keys = [(medium.kind, medium.shape, medium.root, medium.file.key) for medium in media]
        new = {key: medium for key, medium in zip(keys, media, strict=True) if key not in self._kept}
        decoded = dict(zip(new, self._threads.map(self._decode, new.values()), strict=True)) if new else {}
        for key, slots in decoded.items():
            if isinstance(slots, np.ndarray) and self._kept_bytes + slots.nbytes <= KEPT_BYTES:
                self._kept[key] = slots
                self._kept_bytes += slots.nbytes
        return [decoded[key] if key in decoded else self._kept[key] for key in keys]

    def collate(self, rows: Undecoded, slots: Mapping[str, int]) -> Batch:
        """With so many `slots` of each kind in a row.

        A record whose file turns out to be damaged keeps its place and loses its weight, if `data.skip_bad` allows.
        """
        batch, model, media = rows.batch, self._layout.model, {}
        for kind, count in slots.items():
            shape = (model.audio.frames, model.audio.mels) if kind == "audio" else (*model.image.shape, 3)
            empty = np.zeros((len(batch.tokens), count, *shape), np.float32 if kind == "audio" else np.uint8)
            media[kind] = Media(empty, np.full(batch.tokens.shape, -1, np.int32))
        used = {kind: [0] * len(batch.tokens) for kind in slots}
        for (row, medium), decoded in zip(rows.media, self.decode([medium for _, medium in rows.media]), strict=True):
            if isinstance(decoded, BadRecord):
                self._skip(batch, row, medium, f"{medium.where}: {decoded}")
                continue
            own, per_slot = media[medium.kind], model.slot_tokens[medium.kind]
            for content, start, kept in zip(decoded, medium.starts, self._layout.features(medium), strict=True):
                slot = used[medium.kind][row]
                own.slots[row, slot] = content
                own.index[row, start : start + len(kept)] = slot * per_slot + np.asarray(kept)
                used[medium.kind][row] += 1
        return batch._replace(media=media or None)

    def _skip(self, batch: Batch, row: int, medium: PlacedMedium, fault: str) -> None:
        if batch.weights is None:  # A prompt cannot be left out.
            raise UserError(fault)
        if fault not in self._damaged:
            self._tally.skip(fault)
            self._damaged.add(fault)
            log.warning("Skipped %s", fault)
        batch.weights[row, batch.segments[row] == batch.segments[row, medium.starts[0]]] = 0
