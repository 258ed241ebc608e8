"""How far a run has come and what it cost. This writes nothing, and needs no JAX."""

import fcntl
import json
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from etils import epath

from lmc.config.values import saved_options
from lmc.errors import RunError, UserError
from lmc.training.layering import fork_step
from lmc.training.step_lines import read_lines
from lmc.weights.run_status import FAILURE, LOCK, MANIFEST, best_of, parse_manifest, saved_steps
from lmc.weights.storage import exists, is_remote, reading

OF_TRAINING = ("optim.", "run.", "mesh.", "objective.", "init.", "wandb.")
READERS = 8  # a bucket is slow to answer, but answers many at once


@dataclass
class Summary:
    path: epath.Path
    status: str = "damaged"
    error: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # resolved, as JSON's types
    given: set[str] | None = None  # those that its first command named or a later one changed, if it has a history
    step: int | None = None
    best_step: int | None = None
    best_loss: float | None = None
    test_loss: float | None = None
    measure: str | None = None  # what the best checkpoint was scored on
    data: str | None = None  # the fingerprint of the training data and the tokenizer
    seconds: float | None = None
    tokens: float | None = None
    flops: float | None = None


class _Saved(NamedTuple):
    step: int
    score: float | None
    measure: str | None
    notes: dict[str, Any]


def summarise_all(folders: Sequence[epath.Path]) -> list[Summary]:
    with ThreadPoolExecutor(READERS) as pool:
        return list(pool.map(summarise, folders))


def summarise(folder: epath.Path) -> Summary:
    """A run that cannot be read gets the status `damaged`, and keeps what was read before that."""
    run = Summary(folder)
    with _noting_damage(run), reading(folder):
        held = _is_held(folder)  # asked first, so that a run which ends meanwhile does not look stopped
        failure = json.loads((folder / FAILURE).read_bytes()) if exists(folder / FAILURE) else None
        if not exists(folder / "config.yaml"):
            if not failure:
                raise UserError("It has no config.yaml.")
            options = dict(failure["options"])
            return Summary(folder, "running" if held else failure["status"], failure["error"], options, set(options))
        run.options = saved_options((folder / "config.yaml").read_bytes(), str(folder / "config.yaml"))
        if history := read_lines(folder / "history.jsonl"):
            changed = {name for line in history for name in line.get("changed", ())}
            run.given = {*history[0].get("options", ()), *changed}  # `lmc train RUN` repeats every option
        lines, saved = read_lines(folder / "metrics.jsonl"), _checkpoints(run)
        run.step = max([0, *(line["step"] for line in lines), *(each.step for each in saved)])
        _add_cost(run, lines)
        _add_best(run, lines, saved)
        if held:
            run.status = "running"
        elif failure:
            run.status, run.error = str(failure["status"]), str(failure["error"])
        elif saved or not run.error:
            run.status = _status(run, lines[-1] if lines else {}, saved, can_tell=held is not None)
        if run.status == "weights":
            run.options = {name: value for name, value in run.options.items() if not name.startswith(OF_TRAINING)}
    return run


@contextmanager
def _noting_damage(run: Summary, where: str = "") -> Iterator[None]:
    try:
        yield
    except (UserError, RunError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        run.error = where + (str(error) if isinstance(error, UserError | RunError | ValueError) else repr(error))


def _is_held(folder: epath.Path) -> bool | None:
    """Whether a process is writing to it, or None where the storage has no locks to tell by."""
    if is_remote(folder):
        return None
    try:
        with open(folder / LOCK, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        return False if isinstance(error, FileNotFoundError) else None
    return False


def _checkpoints(run: Summary) -> list[_Saved]:
    saved, folder = [], run.path / "checkpoints"
    for step in saved_steps(folder):
        with _noting_damage(run, f"Checkpoint {step} is damaged: "):
            try:
                manifest = parse_manifest((folder / str(step) / MANIFEST).read_bytes(), folder / str(step))
                saved.append(_Saved(*(manifest[name] for name in _Saved._fields)))
            except FileNotFoundError:
                if step in saved_steps(folder):  # or else a live run has just pruned it
                    raise ValueError(f"it has no {MANIFEST}") from None
    return saved


def _status(run: Summary, last: dict[str, Any], saved: list[_Saved], can_tell: bool) -> str:
    if saved and "data" not in saved[-1].notes:
        return "weights"
    if saved:
        finished = saved[-1].step >= run.options["optim.steps"] and not saved[-1].notes.get("eval_owed")
    else:  # they may have been deleted to make room
        scored = "eval_loss" in last and last["step"] >= run.options["optim.steps"]
        finished = scored and not exists(run.path / "checkpoints")
    # Not every run that diverged has left a note of it. One that finished may have got over a bad step.
    if last.get("eval_loss", 0) is None or (not finished and last.get("loss", 0) is None):
        return "diverged"
    return "finished" if finished else "stopped" if can_tell else "unfinished"


def _add_best(run: Summary, lines: list[dict[str, Any]], saved: list[_Saved]) -> None:
    lines = [line for line in lines if line["step"] > fork_step(run.options["init.fork"])]  # not its parent's
    losses = {line["step"]: loss for line in lines if (loss := _number(line, "eval_loss")) is not None}
    if best := best_of(saved):
        run.best_step, run.measure, run.data = best.step, best.measure, best.notes.get("data")
        run.best_loss = losses.get(best.step) if run.options["answers.best"] else best.score  # then it is no loss
    elif losses:
        run.best_step, run.best_loss = min(losses.items(), key=lambda pair: pair[1])
    run.test_loss = _number(lines[-1], "test_loss") if lines else None


def _add_cost(run: Summary, lines: list[dict[str, Any]]) -> None:
    """The time is that of the steps alone. A step that was not timed, since it compiled, counts as the next ones."""
    timed = 0.0
    for line in lines:
        if tokens := _number(line, "tokens"):
            run.tokens, run.flops = tokens, _number(line, "flops")
            if speed := _number(line, "tokens_per_second"):
                run.seconds, timed = (run.seconds or 0.0) + (tokens - timed) / speed, tokens


def _number(line: dict[str, Any], name: str) -> float | None:
    value = line.get(name)
    return value if isinstance(value, int | float) and math.isfinite(value) else None
