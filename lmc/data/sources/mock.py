"""Made-up chats that need no files. Each answer follows from its medium alone, so the loss shows if it is read."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lmc.config.media import SAMPLE_RATE
from lmc.data.records import Record
from lmc.data.sources.splits import Split
from lmc.errors import UserError

SIZES = {"train": 240, "valid": 48}
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "yellow": (220, 220, 30)}
PITCHES = {"low": 200, "middle": 800, "high": 3200}


def _noisy(levels: Any, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return (np.asarray(levels) + rng.uniform(-25, 25, shape)).clip(0, 255).astype(np.uint8)


def _sample(kind: str, number: int, rng: np.random.Generator) -> tuple[str, str, Any]:
    """A question, its answer and the medium."""
    if kind == "image":
        name = list(COLOURS)[number % len(COLOURS)]
        return "Which colour?", name, _noisy(COLOURS[name], (16, 16, 3), rng)
    if kind == "video":
        name, levels = ("brighter", "darker")[number % 2], np.linspace(40, 210, 8).reshape(-1, 1, 1, 1)
        return "Brighter or darker?", name, _noisy(levels if name == "brighter" else levels[::-1], (8, 16, 16, 3), rng)
    name = list(PITCHES)[number % len(PITCHES)]
    angles = 2 * np.pi * PITCHES[name] * rng.uniform(0.9, 1.1) * np.arange(SAMPLE_RATE // 5) / SAMPLE_RATE
    return "Which pitch?", name, {"array": rng.uniform(0.2, 0.8) * np.sin(angles), "sampling_rate": SAMPLE_RATE}


def _records(kinds: Sequence[str], split: str) -> Iterator[Record]:
    rng = np.random.default_rng(SIZES[split])
    for number in range(SIZES[split]):
        kind = kinds[number % len(kinds)]
        question, answer, medium = _sample(kind, number // len(kinds), rng)
        turns = [{"from": "human", "value": f"<{kind}>\n{question}"}, {"from": "gpt", "value": answer}]
        yield Record(f"mock {split} record {number + 1}", {"conversations": turns, kind: medium})


def mock_splits(path: str, readable: Sequence[str]) -> dict[str, Split]:
    """Colours, fades and tones, for the kinds of media that `path` lists, in turn."""
    kinds = re.split(r"[,+ ]+", path) if path else [kind for kind in readable if kind != "video"]
    if not set(kinds) <= set(readable):
        raise UserError(f"For mock data, data.path lists the media to make, from {','.join(readable)}: not {path}")
    return {
        split: Split(f"mock {' and '.join(kinds)}", ["mock", kinds, split], partial(_records, kinds, split), "chat")
        for split in SIZES
    }
