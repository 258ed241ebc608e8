"""Tiny encoders, and batches that hold media."""

import numpy as np

from lmc.batch import Media
from tests.support import random_batch

SIZES = {"layers": 1, "width": 8, "heads": 2, "ffn_width": 12}


def tower(kind="clip", **changes):
    """Tiles of 8 x 8 pixels in 2 x 2 patches."""
    options = SIZES | {"kind": kind, "patch": 4} | ({"position_grid": 3} if kind == "radio" else {}) | changes
    return {"model.image.height": 8} | {f"model.image.encoder.{name}": value for name, value in options.items()}


def whisper(**changes):
    """Windows of 4 tokens."""
    options = SIZES | {"kind": "whisper", "positions": 6} | changes
    window = {"model.audio.seconds": 0.08, "model.audio.mels": 5}
    return window | {f"model.audio.encoder.{name}": value for name, value in options.items()}


def random_slots(model, modality, rows, count, seed=0):
    rng = np.random.default_rng(seed)
    if modality == "audio":
        return rng.standard_normal((rows, count, model.audio.frames, model.audio.mels), np.float32)
    return rng.integers(0, 256, (rows, count, *model.image.shape, 3), np.uint8)


def media_batch(model, modalities=None, rows=8, length=8, seed=0):
    """Packed rows in which features from two slots fill tokens at random. The first row holds only text."""
    batch, rng = random_batch(rows, length, model.vocab_size, seed), np.random.default_rng(seed + 1)
    modalities = modalities or list(model.slot_tokens)
    owner = rng.integers(0, len(modalities) + 1, (rows, length))
    owner[0] = len(modalities)
    media = {}
    for number, name in enumerate(modalities):
        index = rng.integers(0, 2 * model.slot_tokens[name], (rows, length), np.int32)
        media[name] = Media(random_slots(model, name, rows, 2, seed + number), np.where(owner == number, index, -1))
    return batch._replace(media=media)
