"""A run's JSON Lines files: its metrics, its history and its starts. Each line is an object with a `step`."""

import json
from collections.abc import Iterable
from typing import Any

from etils import epath

from lmc.weights.storage import exists, reading, write_file, writing

StepLine = dict[str, Any]


def read_lines(path: epath.Path) -> list[StepLine]:
    """The sound ones. A kill or a full disk can leave the last one torn."""
    with reading(path):
        texts = path.read_bytes().splitlines() if exists(path) else []
    lines = []
    for text in texts:
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            lines.append(line)
    return lines


def write_lines(path: epath.Path, lines: Iterable[StepLine]) -> None:
    with writing(path):
        write_file(path, "".join(f"{json.dumps(line)}\n" for line in lines))
