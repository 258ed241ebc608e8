"""The folder of a command that names none: one for each thing that is trained, and found again by the same command."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

from lmc.config import Config, migration
from lmc.config.identity import SCHEDULE, differences, is_fixed, listed, run_name, schedule
from lmc.data.opened import Data
from lmc.errors import UserError
from lmc.parallel import hosts
from lmc.training.saved_run import SavedRun, fingerprint_now, fingerprints_in, place_of
from lmc.weights.run_folder import RunFolder
from lmc.weights.run_source import parse_ref
from lmc.weights.source import Source
from lmc.weights.storage import listing, locate, reading

ADJUSTED = ("model.vocab_size", "model.attention", "data.length", "init.projector")  # may be saved otherwise than given


class Start(NamedTuple):
    """What a command would train."""

    config: Config  # resolved
    base: Source | None  # what supplies the weights that the run's checkpoints lack
    data: Data
    inputs: dict[str, Any]  # of the data, the base and the teacher, as each checkpoint records them
    teacher: Source | None = None

    @property
    def fingerprints(self) -> tuple[str | None, str | None, str | None]:
        return fingerprints_in(self.inputs)


def find_run(command: Config, resolve: Callable[[Config, SavedRun], Start]) -> tuple[SavedRun | None, str | None]:
    """The run that a command began, or else what to say of the nearest one.

    A command is tried as the continuation of each run, with that run's base and commits. It began the one whose name
    it then leads to. `resolve` does the trying. A finished run's result is not given for a base that has changed since.
    """
    remark, fixed = None, list(filter(is_fixed, command.flat(given=True)))
    for run in _neighbours(command):
        if not _agrees(command, run.config, fixed) or (remark and not _agrees(command, run.config, SCHEDULE)):
            continue
        if not run.forked_like(command) or (command.init.fork and not run.checkpoint):
            continue
        options = migration.continuing(command, run.config)
        try:
            start = resolve(options, run)
        except UserError:
            if options is command and _agrees(command, run.config, SCHEDULE):
                raise
            continue
        if not _is_named(run, command, start, options is command):
            remark = remark or _relation(run, start)
        elif run.finished and (change := hosts.on_leader(partial(run.outdated_by, command))):
            remark = f"{run.folder.path} has finished, and {change}."
        else:
            return run, None
    return None, remark


def new_folder(command: Config, start: Start) -> str:
    """A run that was extended in its default folder has left that name to the next number."""
    name = _name(start, command.compute.dtype, command.run.restore)
    for number in count(1):
        folder = RunFolder(locate(command.run.save_dir) / (name if number == 1 else f"{name}_{number}"))
        if not folder.steps() or schedule(folder.config()) == schedule(start.config):
            break
    return str(folder.path)


def _name(start: Start, dtype: str | None, restore: str | None) -> str:
    """The type counts as it was given, so that a run can move to a device that has another default."""
    plan = json.dumps([schedule(start.config), dtype, restore and str(locate(restore))])
    fork = start.inputs.get("fork")
    return run_name(start.config, *start.fingerprints, plan, fork and f"{fork['fingerprint']}@{fork['step']}")


def _is_named(run: SavedRun, command: Config, start: Start, as_given: bool) -> bool:
    config, name, dtype, restore = start.config, run.folder.path.name, command.compute.dtype, command.run.restore
    if schedule(config) != schedule(run.config) or dtype not in (None, run.config.compute.dtype):
        return False
    if migration.is_former_name(name, config, start.fingerprints):
        return True
    if restore and parse_ref(restore)[0].path == run.folder.path:
        restore = None
    names = {_name(start, each, restore) for each in (dtype, None)}  # its config.yaml spells the type out
    return as_given and re.sub(r"_\d+$", "", name) in names


def _relation(run: SavedRun, start: Start) -> str | None:
    """Why a run with the same identity is not this command's."""
    config, path = start.config, run.folder.path
    fixed, others = differences(run.config, config)
    sized_by_data = {"model.vocab_size", *("data.length", "model.max_positions") * config.data.fits_length}
    if fixed.keys() - sized_by_data or not run.folder.steps() or config.run.restore:
        return None
    notes = run.checkpoint.notes if run.checkpoint else {}
    if run.fingerprints == start.fingerprints:
        changes = {name: pair for name, pair in others.items() if name in (*SCHEDULE, "compute.dtype")}
        how = listed(changes) or "another command began it"
        steps_left = run.checkpoint and run.checkpoint.step < (config.optim.steps or 0)
        advice = f" To go on with that run instead, add --run-dir {path}" if steps_left else ""
        return None if fixed else f"{path} differs only in how it trains: {how}.{advice}"
    before, now = (
        (each.data.sources, each.data.tokenizer, each.data.special_tokens, place_of(each.init.base or ""))
        for each in (run.config, config)
    )
    if before == now:
        return f"{path} has these options but other data or weights. {notes.get('other_data', '')}".strip()
    return None


def _agrees(command: Config, saved: Config, names: Iterable[str]) -> bool:
    """A quick look at the plain values that a command gives, which spares most runs a trial."""
    given, theirs = command.flat(given=True), saved.flat() | saved.implied()
    plain = [name for name in names if isinstance(given.get(name), int | float | str) and name not in ADJUSTED]
    return all(given[name] == theirs.get(name) for name in plain)


def _neighbours(command: Config) -> list[SavedRun]:
    """The runs under `run.save_dir` whose names leave it open that they are the command's, likeliest first."""
    folder, data = locate(command.run.save_dir), command.data
    pattern = rf"{data.dataset}-.*-size{data.batch_size}-seed{command.seed}-\w+"
    base_now = cache(lambda: command.init.base and fingerprint_now(command.init.base))

    def likelihood(run: SavedRun) -> tuple[int, bool, bool, str]:
        alike = sum(_agrees(command, run.config, [name]) for name in SCHEDULE)
        began = run.first_command is not None
        time = str(run.history[-1].get("time")) if run.history else ""
        return alike, began, began or bool(run.base_fingerprint and base_now() == run.base_fingerprint), time

    def read() -> list[SavedRun]:
        with reading(folder):
            names = [name for name in listing(folder) if re.fullmatch(pattern, name)]
        runs = []
        for name in names:
            with suppress(UserError):  # such a folder is refused only if it proves to be the command's own
                runs.append(SavedRun.open(RunFolder(folder / name)))
        return sorted(runs, key=likelihood, reverse=True)

    runs = hosts.together(lambda: read() if hosts.is_leader() else [])
    paths = hosts.gather([str(run.folder.path) for run in runs])[0]
    return hosts.together(lambda: runs or [SavedRun.open(RunFolder(path)) for path in paths])
