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
        self._folder, self._flushed = folder, time.monotonic()
        lines = [line for line in read_metrics(history) if line["step"] <= start]
        with writing(folder.metrics):
            write_file(folder.metrics, _encoded(lines))
        self._last = lines[-1] if lines else {}
        self._waiting: list[dict[str, Any]] = []
        self._amends = False  # whether the first line waiting replaces the file's last

    def add(self, step: int, values: dict[str, Any]) -> None:
        """Add a line, or add to the last one if it has this step."""
        if step != self._last.get("step"):
            self._last = {"step": step}
            self._waiting.append(self._last)
        elif not self._waiting:
            self._waiting, self._amends = [self._last], True
        self._last |= {name: _finite(value) for name, value in values.items()}
        if not is_remote(self._folder.path) or time.monotonic() - self._flushed > REMOTE_FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        path, new, amends = self._folder.metrics, _encoded(self._waiting), self._amends
        self._waiting, self._amends, self._flushed = [], False, time.monotonic()
        if not new:
            return
        with writing(path):
            self._folder.check_owner()
            if amends or is_remote(path):
                old = path.read_bytes()
                write_file(path, (old[: old.rfind(b"\n", 0, -1) + 1] if amends else old) + new)
            else:
                with open(path, "ab") as file:
                    file.write(new)


def _encoded(lines: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
