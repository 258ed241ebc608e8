"""history.jsonl: a line for each command that a run was started with, and what it changed."""

import os
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_jsonable_python

from lmc.config import Config
from lmc.config.identity import Differences
from lmc.training.step_lines import read_lines, write_lines
from lmc.weights.run_folder import RunFolder

MODELS = ("init.base", "init.image", "init.audio", "init.projector")
TEACHER = "objective.teacher"
HistoryLine = dict[str, Any]  # "step", "time", the "options" as given, and those that "changed", each as [old, new]


def as_given(command: Config) -> dict[str, Any]:
    """The options that a command gives, as JSON's types. Local models get their absolute paths."""
    options = {name: value for name, value in command.flat(given=True).items() if not name.startswith("hosts.")}
    for name in options.keys() & {*MODELS, TEACHER}:
        refs = options[name]
        options[name] = [*map(_anchored, refs)] if isinstance(refs, tuple) else refs and _anchored(refs)
    return dict(to_jsonable_python(options))


def _anchored(ref: str) -> str:
    path = os.path.abspath(os.path.expanduser(ref))
    return path if os.path.exists(path) or os.path.isdir(path.rpartition("@")[0]) else ref


def read_history(folder: RunFolder) -> list[HistoryLine]:
    return [line for line in read_lines(folder.history) if isinstance(line.get("options"), dict)]


def add_to_history(folder: RunFolder, old: RunFolder | None, step: int, command: Config, changes: Differences) -> None:
    """Follow the lines of `old`, the run that goes on from `step`, with this command's unless it is a repeat."""
    lines = [line for line in read_history(old) if line["step"] <= step] if old else []
    options = as_given(command)
    if changes or not lines or lines[-1]["options"] != options:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        lines.append({"step": step, "time": now, "changed": to_jsonable_python(changes), "options": options})
    write_lines(folder.history, lines)
