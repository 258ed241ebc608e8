"""Which folder each point of a sweep gets, and which points have work left."""

import logging
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from etils import epath

from lmc.config import Config
from lmc.config.identity import listed
from lmc.errors import UserError
from lmc.training.default_folder import Start
from lmc.training.resume import changed_settings
from lmc.training.reuse import conflict, is_complete, resolved
from lmc.training.saved_run import SavedRun
from lmc.training.summary import summarise
from lmc.weights.run_folder import RunFolder
from lmc.weights.storage import listing, reading

log = logging.getLogger(__name__)


class Task(NamedTuple):
    config: Config  # with its `run.dir`
    done: bool  # it has finished, or has diverged and would only do so again


def plan_sweep(configs: Mapping[str, Config], out: epath.Path, wanted: Collection[str]) -> dict[str, Task]:
    """Check the `wanted` points of a grid, which is given by folder name, against their data and the runs in `out`.

    A grid that has gained an axis has other names, so a point with no folder takes over a run that is the same,
    also in the settings that either sweep varied.
    """
    with reading(out):
        names = listing(out)
    spare = []
    for name in (name for name in names if name not in configs):
        with suppress(UserError):  # the user's own files
            spare.append(SavedRun.open(RunFolder(out / name)))
    flats = [config.flat() for config in configs.values()]
    varied = {option for flat in flats for option in flat if flat[option] != flats[0].get(option)}
    tasks = {}
    for name in wanted:
        try:
            tasks[name] = _task(configs[name], RunFolder(out / name), spare, varied)
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
    return tasks


def _task(config: Config, folder: RunFolder, spare: list[SavedRun], varied: set[str]) -> Task:
    command = config.replace({"run.dir": str(folder.path)})
    start = resolved(command)
    if folder.has_begun():
        run = SavedRun.open(folder)
        if reason := conflict(run, command, start):
            raise UserError(f"{folder.path} holds a different run: {reason}. A changed sweep needs another --out.")
        return Task(command, _is_done(run, start))
    for run in spare:
        axes = {*varied, "compute.dtype", *re.findall(r"([\w.]+)=", f"{folder.path.name},{run.folder.path.name}")}
        changes = changed_settings(run.config, start.config)
        if run.checkpoint and not conflict(run, command, start) and axes.isdisjoint(changes):
            spare.remove(run)
            log.info("%s is the run in %s.", folder.path.name, run.folder.path)
            return Task(config.replace({"run.dir": str(run.folder.path)}), _is_done(run, start))
    return Task(command, done=False)


def _is_done(run: SavedRun, start: Start) -> bool:
    changes, summary = changed_settings(run.config, start.config), summarise(run.folder.path)
    if summary.status == "diverged":
        return bool(summary.error) and not changes
    if summary.status != "finished" or not is_complete(run, start):
        return False
    if changes:
        log.warning("%s has finished, and stays as it is, though %s.", run.folder.path.name, listed(changes))
    return True
