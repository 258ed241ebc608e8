"""A run folder with every kind of encoder, kept from the first release. Its names and numbers must never change."""

import json
from pathlib import Path

import numpy as np

from lmc.batch import Media
from lmc.weights.loading import load_model, open_model
from tests.support import as_batch, assert_close, logits

FOLDER = Path(__file__).parent.parent / "fixtures/media-run"


def last_logits(folder):
    """After a row that holds every feature of a tile, a frame and a window."""
    model, params = load_model(open_model(str(folder)))
    config, media, start = model.config, {}, 0
    pixels = (np.arange(8 * 8 * 3) * 37 % 256).astype(np.uint8).reshape(1, 1, 8, 8, 3)
    sound = np.sin(np.arange(config.audio.frames * config.audio.mels, dtype=np.float32))
    slots = {"image": pixels, "video": 255 - pixels, "audio": sound.reshape(1, 1, config.audio.frames, -1)}
    length = sum(config.slot_tokens.values()) + 1
    for name, count in config.slot_tokens.items():
        index = np.arange(length, dtype=np.int32)[None] - start
        media[name], start = Media(slots[name], np.where((index >= 0) & (index < count), index, -1)), start + count
    return logits(model, params, as_batch(np.full((1, length), 65))._replace(media=media))[0, -1, :32]


def test_a_released_run_with_media_still_gives_its_logits():
    assert_close(last_logits(FOLDER), np.array(json.loads(FOLDER.with_suffix(".json").read_text())))
