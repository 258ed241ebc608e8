"""metrics.jsonl: one line for each step that has something to report."""

import json
import math
import time
from typing import Any

from etils import epath

from lmc.weights.run_folder import RunFolder
from lmc.weights.storage import is_remote, write_file, writing

REMOTE_FLUSH_SECONDS = 60  # a bucket's objects cannot grow, so each flush uploads the whole file


def read_metrics(path: epath.Path) -> list[dict[str, Any]]:
    """The sound lines of a metrics file. A kill or a full disk can leave the last one torn."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            lines.append(line)
    return lines


class MetricsFile:
    """Starts from the lines of `history` up to step `start`, since the later ones are about to be made again.

    Flush before saving a checkpoint: then every step appears once, wherever the process is killed.
    """

    def __init__(self, folder: RunFolder, start: int, history: epath.Path) -> None:
        self._folder = folder
        self._waiting: list[dict[str, Any]] = []
        self._flushed = time.monotonic()
        self._rewrite([line for line in read_metrics(history) if line["step"] <= start])

    def add(self, step: int, values: dict[str, Any]) -> None:
        """Add a line, or add to the last one if it has this step."""
        line = {"step": step} | {name: _finite(value) for name, value in values.items()}
        if step == self._last_step:
            self.flush()
            lines = read_metrics(self._folder.metrics) or [{}]
            self._rewrite([*lines[:-1], lines[-1] | line])
            return
        self._waiting.append(line)
        self._last_step = step
        if not is_remote(self._folder.path) or time.monotonic() - self._flushed > REMOTE_FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        lines, self._waiting, self._flushed = self._waiting, [], time.monotonic()
        if lines and is_remote(self._folder.path):
            self._rewrite(read_metrics(self._folder.metrics) + lines)
        elif lines:
            with writing(self._folder.metrics):
                self._folder.check_owner()
                with open(self._folder.metrics, "a", encoding="utf-8") as file:
                    file.write(_text(lines))

    def _rewrite(self, lines: list[dict[str, Any]]) -> None:
        self._last_step = lines[-1]["step"] if lines else None
        with writing(self._folder.metrics):
            self._folder.check_owner()
            write_file(self._folder.metrics, _text(lines))


def _text(lines: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return value if value is None or math.isfinite(value) else None
