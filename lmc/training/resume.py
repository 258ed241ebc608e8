"""Which checkpoint a run continues from, and whether it may: its own, one that it restores, or its parent's."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from lmc.config import Config
from lmc.config.identity import SCHEDULE, Differences, differences, listed
from lmc.errors import UserError
from lmc.parallel import hosts
from lmc.training.saved_state import saved_arrays
from lmc.training.state import TrainState
from lmc.weights.arrays import Damaged
from lmc.weights.checkpoints import Checkpoint, CheckpointWriter, open_all
from lmc.weights.run_folder import RunFolder
from lmc.weights.run_source import choose_checkpoint, parse_ref
from lmc.weights.run_status import best_of, saved_steps

log = logging.getLogger(__name__)

NEW_RUN = "A new run needs another --run-dir. --init-from starts it from these weights, --fork-from from all its state."
NOT_REPORTED = ("run.dir", "run.fresh", "run.restore", "hosts.")


class Origin(NamedTuple):
    """A checkpoint to continue from."""

    folder: RunFolder
    checkpoint: Checkpoint
    arrays: dict[str, jax.Array]
    damaged: list[int]  # newer steps that had to be passed over
    changes: Differences  # of the options that may change
    forked: bool = False  # whether it is another run's, whose scores and history stay behind

    def make_last(self, checkpoints: CheckpointWriter) -> None:
        """Leave the run's folder with this checkpoint as its last."""
        step = self.checkpoint.step
        if self.forked:
            checkpoints.adopt([self.checkpoint])
            return
        if self.folder.checkpoints != checkpoints.folder:
            steps = [each for each in hosts.on_leader(self.folder.steps) if each <= step]
            best = best_of(open_all(self.folder.checkpoints, steps))
            checkpoints.adopt([best, self.checkpoint] if best and best.step != step else [self.checkpoint])
            return
        for each in self.damaged:
            checkpoints.set_aside(each)
        if self.changes.get("optim.steps", (None,))[0] == step:  # the end of the run as it was first planned
            checkpoints.keep_last()


def find_origin(config: Config, folder: RunFolder, inputs: dict[str, Any], abstract: TrainState) -> Origin | None:
    """Load the newest sound checkpoint of the run's own, or else `run.restore`'s or its parent's. None means step 0.

    `inputs` holds the fingerprints of the data and the base. Nothing on disk is changed.
    """
    steps = [] if config.run.fresh else hosts.on_leader(folder.steps)
    if steps and config.run.restore:
        log.info("Ignoring run.restore, since the run has a checkpoint of its own.")
    elif config.run.restore:
        folder, steps = restorable(config.run.restore)
    if not steps and config.init.fork:
        return _fork_origin(config, inputs, abstract)
    if not steps:
        if not config.run.fresh and hosts.on_leader(folder.has_begun):
            log.warning("%s has no checkpoint, so the run starts at step 0.", folder.path)
        return None

    saved = folder.config()
    identity_changes, changes = differences(saved, config)[0], changed_settings(saved, config)
    if identity_changes:
        aside = " Or --fresh moves this one aside." if str(folder.path) == config.run.dir else ""
        raise UserError(
            f"{folder.path} holds a different run: {listed(identity_changes)}. "
            f"{NEW_RUN}{aside} To resume it as it was: lmc train {folder.path}"
        )
    damaged: list[int] = []
    for step in reversed(steps):
        try:
            checkpoint = Checkpoint.open(folder.checkpoints / str(step))
            check_inputs(checkpoint, inputs, config)
            _check_schedule(checkpoint, saved, config, changes)
            arrays = checkpoint.read(saved_arrays(abstract, config))
        except Damaged as error:
            log.warning("%s", error)
            damaged.append(step)
            continue
        log.info("Resuming from step %d of %s.", step, folder.path)
        if config.init.base:
            log.info("It began from %s.", config.init.base)
        if changes:
            log.info("Changed: %s.", listed(changes))
        return Origin(folder, checkpoint, arrays, damaged, changes)
    if str(folder.path) != config.run.dir:
        raise Damaged(f"run.restore: {config.run.restore} has no sound checkpoint. Choose another step or run.")
    raise Damaged(f"{folder.path} has no sound checkpoint. Nothing was deleted; --fresh moves the run aside.")


def changed_settings(old: Config, new: Config) -> Differences:
    """Of the options that may change, other than those that say where the run is."""
    return {name: pair for name, pair in differences(old, new)[1].items() if not name.startswith(NOT_REPORTED)}


def _fork_origin(config: Config, inputs: dict[str, Any], abstract: TrainState) -> Origin | None:
    """Its score is dropped. Forks are there to be compared, so the step that they share must be the best of none."""
    fork = inputs["fork"]
    log.info("Forking %s. Changed: %s.", fork["name"], fork["changed"] or "nothing")
    if not fork["step"]:
        return None
    parent, step = parse_ref(fork["name"])
    checkpoint = choose_checkpoint(parent, step)
    arrays = checkpoint.read(saved_arrays(abstract, config))
    notes = checkpoint.notes | inputs | {"keep": False, "eval_owed": False}
    changes = differences(parent.config(), config)[0]
    if inputs["data"] != checkpoint.notes["data"] or any(name.startswith("data.") for name in changes):
        notes["stream"] = None  # a place among other rows
    return Origin(parent, replace(checkpoint, notes=notes, score=None, measure=None), arrays, [], changes, forked=True)


def restorable(ref: str) -> tuple[RunFolder, list[int]]:
    """The run that `run.restore` names, and the steps to try: all of them, unless it chooses one."""
    folder, choice = parse_ref(ref)
    if not folder.config_file.exists() or not saved_steps(folder.checkpoints):
        raise UserError(f"run.restore: there is nothing to restore at {ref}. Give a run folder with a checkpoint.")
    return folder, [choose_checkpoint(folder, choice).step] if choice else saved_steps(folder.checkpoints)


def check_inputs(checkpoint: Checkpoint, inputs: dict[str, Any], config: Config) -> None:
    notes, run = checkpoint.notes, checkpoint.path.parent.parent
    if "data" not in notes:
        raise UserError(f"{run} holds only weights, so there is nothing to resume. {NEW_RUN}")
    old, new = notes["base"], inputs["base"]
    if (old and old["fingerprint"]) != (new and new["fingerprint"]):
        was, now = (base["name"] if base else "no base" for base in (old, new))
        change = f"the weights of {now} have changed since" if was == now else f"{now} is not the same model"
        raise UserError(f"{run} started from {was}, and {change}. {NEW_RUN} To resume: lmc train {run}")
    old, new = notes.get("teacher"), inputs.get("teacher")
    if old and new and old["fingerprint"] != new["fingerprint"]:
        raise UserError(
            f"{run} learned from {old['name']}, and {new['name']} has other weights. "
            f"{NEW_RUN} To resume: lmc train {run}"
        )
    if notes["data"] != inputs["data"]:
        raise UserError(
            f"{run} was trained on other data: the training text or the tokenizer at data.path ({config.data.path}) "
            f"is not what it was. To resume, give --data-path the original. {NEW_RUN} "
            f"{notes.get('other_data', '')}".strip()
        )


def _check_schedule(checkpoint: Checkpoint, saved: Config, config: Config, changes: Differences) -> None:
    """A schedule that no step would follow must not be given the result of another."""
    changed = {name: pair for name, pair in changes.items() if name in SCHEDULE}
    step, steps = checkpoint.step, config.optim.steps or 0
    if changed and (steps < step or steps == step == saved.optim.steps):
        raise UserError(
            f"{checkpoint.path.parent.parent} has reached step {step}, so nothing would train with the new schedule: "
            f"{listed(changed)}. Give a larger --max_step to extend it, or another --run-dir for a new run."
        )
