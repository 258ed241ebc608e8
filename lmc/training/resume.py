"""Between a train state and a checkpoint: what is saved, which one a run continues from, and whether it may."""

import logging
from typing import Any, NamedTuple

import jax

from lmc.config import Config
from lmc.config.identity import differences
from lmc.errors import UserError
from lmc.parallel import hosts
from lmc.training.state import TrainState
from lmc.weights.arrays import Damaged
from lmc.weights.checkpoints import PARAMS, Checkpoint, saved_steps
from lmc.weights.run_folder import RunFolder
from lmc.weights.run_source import choose_checkpoint, parse_ref

log = logging.getLogger(__name__)

WAYS_OUT = "Use --init-from to start a new run from its weights, --fresh to move it aside, or another --run-dir."
UNREMARKABLE = ("run.dir", "run.fresh", "run.restore", "hosts.")


class Origin(NamedTuple):
    """A checkpoint to continue from."""

    folder: RunFolder
    checkpoint: Checkpoint
    arrays: dict[str, jax.Array]
    damaged: list[int]  # newer steps that had to be passed over


def _name(path: Any) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    part, _, rest = name.partition(".")
    return PARAMS + rest if part in ("trainable", "frozen", "buffers") else name


def saved_arrays(state: TrainState, config: Config) -> dict[str, Any]:
    """The leaves of a real or abstract state that go into a checkpoint, by name. An adapter leaves its base out."""
    added = tuple(f"{part}." for part in config.adapter.new_parts)
    frozen = {name: leaf for name, leaf in state.frozen.items() if name.startswith(added) or not config.adapter.kind}
    kept = state._replace(frozen=frozen)
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(kept)}


def state_from(arrays: dict[str, jax.Array], abstract: TrainState) -> TrainState:
    return jax.tree.map_with_path(lambda path, _: arrays[_name(path)], abstract)


def find_origin(config: Config, folder: RunFolder, inputs: dict[str, Any], abstract: TrainState) -> Origin | None:
    """Load the newest sound checkpoint of the run's own, or else of `run.restore`. None means that the run is new.

    `inputs` holds the fingerprints of the data and the base. Nothing on disk is changed.
    """
    steps = [] if config.run.fresh else hosts.on_leader(folder.steps)
    if steps and config.run.restore:
        log.info("Ignoring run.restore, since the run has a checkpoint of its own.")
    elif config.run.restore:
        folder, steps = restorable(config.run.restore)
    if not steps:
        return None

    identity_changes, other_changes = differences(folder.config(), config)
    if identity_changes:
        raise UserError(f"{folder.path} holds a different run: {_listed(identity_changes)}. {WAYS_OUT}")
    damaged: list[int] = []
    for step in reversed(steps):
        try:
            checkpoint = Checkpoint.open(folder.checkpoints / str(step))
            _check_inputs(checkpoint, inputs, config)
            arrays = checkpoint.read(saved_arrays(abstract, config))
        except Damaged as error:
            log.warning("%s", error)
            damaged.append(step)
            continue
        log.info("Resuming from step %d of %s.", step, folder.path)
        if changes := {name: pair for name, pair in other_changes.items() if not name.startswith(UNREMARKABLE)}:
            log.info("Changed: %s.", _listed(changes))
        return Origin(folder, checkpoint, arrays, damaged)
    raise Damaged(f"{folder.path} has no sound checkpoint. Nothing was deleted; --fresh moves the run aside.")


def restorable(ref: str) -> tuple[RunFolder, list[int]]:
    """The run that `run.restore` names, and the steps to try: all of them, unless it chooses one."""
    folder, choice = parse_ref(ref)
    if not folder.config_file.exists() or not saved_steps(folder.checkpoints):
        raise UserError(f"run.restore: there is nothing to restore at {ref}. Give a run folder with a checkpoint.")
    return folder, [choose_checkpoint(folder, choice).step] if choice else saved_steps(folder.checkpoints)


def _check_inputs(checkpoint: Checkpoint, inputs: dict[str, Any], config: Config) -> None:
    notes, run = checkpoint.notes, checkpoint.path.parent.parent
    if "data" not in notes:
        raise UserError(f"{run} holds only weights, so there is nothing to resume. {WAYS_OUT}")
    old, new = notes["base"], inputs["base"]
    if (old and old["fingerprint"]) != (new and new["fingerprint"]):
        was, now = (base["name"] if base else "no base" for base in (old, new))
        change = f"the weights of {now} have changed since" if was == now else f"{now} is not the same model"
        raise UserError(f"{run} started from {was}, and {change}. Give init.base the original. {WAYS_OUT}")
    if notes["data"] != inputs["data"]:
        raise UserError(
            f"{run} was trained on other data: the training text or the tokenizer at data.path ({config.data.path}) "
            f"is not what it was. {WAYS_OUT} {notes.get('other_data', '')}".strip()
        )


def _listed(changes: dict[str, tuple[Any, Any]]) -> str:
    return "; ".join(f"{name} was {old} and is now {new}" for name, (old, new) in changes.items())
