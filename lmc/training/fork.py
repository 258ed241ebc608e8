"""A new run from the whole state of another, its parent: which step that is, and which options may change there."""

import logging
import os
from typing import Any

from lmc.config import Config
from lmc.config.aliases import with_spellings
from lmc.config.files import dump_config
from lmc.config.identity import SCHEDULE, differences, listed
from lmc.config.model import TRAINING_ONLY
from lmc.errors import UserError
from lmc.training.default_folder import Start
from lmc.training.history import TEACHER
from lmc.training.layering import PARENT_FILE, fork_step
from lmc.training.resume import check_inputs
from lmc.training.saved_run import SavedRun, fingerprint_now
from lmc.weights.run_folder import RunFolder
from lmc.weights.run_source import choose_checkpoint, parse_ref
from lmc.weights.source import Source
from lmc.weights.storage import exists, write_file, writing

log = logging.getLogger(__name__)

# What the saved weights and moments were made by, or would mean something else without.
FIXED = (
    *("model.", "adapter.", "init.", "compute.frozen_dtype", "objective.name", "optim.name", "optim.train"),
    *("optim.freeze", "optim.mup_base_width", "data.tokenizer", "data.special_tokens", "data.holdout"),
)
FREE = {f"model.{name}" for name in TRAINING_ONLY} | {"adapter.dropout"}
FREE -= {"model.init_std", "model.zero_init_outputs", "model.mtp_depth"}


def open_parent(ref: str) -> SavedRun:
    """The parent, as if the chosen checkpoint were its last. At step 0 it has none: the weights are made again."""
    folder, choice = parse_ref(ref)
    if not folder.has_begun():
        raise UserError(f"--fork-from: {folder.path} is not a run folder: it has no config.yaml.")
    parent, steps = SavedRun.open(folder), folder.steps()
    if parent.checkpoint and "data" not in parent.checkpoint.notes:
        raise UserError(f"{folder.path} holds only weights, so it cannot be forked. --init-from starts from them.")
    first = fork_step(parent.config.init.fork)
    if choice and choice.isdecimal() and int(choice) < first:
        raise UserError(
            f"{folder.path} began as a fork of {parent.config.init.fork}. For step {choice}, fork that run."
        )
    if choice == "0":
        return parent._replace(checkpoint=None)
    if choice and choice.isdecimal() and int(choice) not in steps:
        kept = ", ".join(map(str, steps if first else [0, *steps]))
        raise UserError(
            f"{folder.path} did not keep step {choice}. It can be forked at {kept}. "
            "A run keeps every Nth step if it is trained with --keep-every N."
        )
    return parent._replace(checkpoint=choose_checkpoint(folder, choice))


def kept_copies(command: Config, parent: SavedRun) -> dict[str, str]:
    """Step 0 is made again from the parent's base and teacher. Where one has gone, the parent's copy stands in."""
    copies = {}
    for name, copy in {"init.base": parent.folder.kept_base, TEACHER: parent.folder.kept_teacher}.items():
        ref = parent.own_models(command, [name]).get(name)
        if ref and os.path.isabs(ref) and not fingerprint_now(ref):
            if not exists(copy):
                raise UserError(f"Step 0 of {parent.folder.path} is made from {ref}, which is gone. Fork a later step.")
            copies[name] = str(copy)
    return copies


def forked(start: Start, parent: SavedRun) -> Start:
    """`start` with its place in the parent, once it is known that the parent's state can go on under its options."""
    config, checkpoint, path = start.config, parent.checkpoint, parent.folder.path
    step = checkpoint.step if checkpoint else 0
    before = parent.config.replace({"init.seed": parent.config.initial_seed})
    changes, settings = differences(before, config)
    if fixed := {name: pair for name, pair in changes.items() if name.startswith(FIXED) and name not in FREE}:
        raise UserError(
            with_spellings(f"A fork goes on with its parent's weights and optimiser, but {listed(fixed)}.")
            + " Leave that out, or use --init-from, which takes the weights alone."
        )
    if step >= (config.optim.steps or 0):
        raise UserError(
            f"The run would end at step {config.optim.steps}, so a fork at {step} needs a larger --max_step."
        )
    other_data = any(name.startswith("data.") for name in changes) or config.data.sources != before.data.sources
    if known := checkpoint or SavedRun.open(parent.folder).checkpoint:
        check_inputs(known, start.inputs | ({"data": known.notes["data"]} if other_data else {}), config)
    for line in parent.history:
        if line["step"] > step and line.get("changed", {}).keys() & set(SCHEDULE):
            log.warning("%s changed its schedule at step %d. The fork takes the new one.", path, line["step"])
    if "seed" in changes and not start.data.shuffled:
        log.warning("This data is read in order, so the new seed changes only dropout. --data.shuffle shuffles it.")

    changes |= {name: pair for name, pair in settings.items() if name in (*SCHEDULE, "data.path", "data.mixture")}
    record = {
        "name": f"{path}@{step}",
        "step": step,
        "fingerprint": checkpoint.fingerprint if checkpoint else None,
        "tokens": tokens_trained(before, checkpoint.notes, step) if checkpoint else 0,
        "changed": listed(changes),
    }
    return start._replace(config=config.replace({"init.fork": record["name"]}), inputs=start.inputs | {"fork": record})


def tokens_trained(config: Config, notes: dict[str, Any], step: int) -> int:
    """A fork's batches may have another size than its parent's."""
    fork = notes.get("fork") or {"step": 0, "tokens": 0}
    return int(fork["tokens"] + (step - fork["step"]) * config.data.batch_size * config.data.length)


def keep_parent(folder: RunFolder, config: Config, base: Source | None) -> None:
    """Copy the options of the run that this one starts from, which `layering` puts under its command."""
    file = folder.path / PARENT_FILE
    with writing(file):
        if folder.steps():
            return
        file.unlink(missing_ok=True)
        if config.run.restore:
            if exists(kept := parse_ref(config.run.restore)[0].path / PARENT_FILE):
                write_file(file, kept.read_bytes())
        elif ref := config.init.fork or (base and base.config and base.name):
            parent = parse_ref(ref)[0]
            if parent.has_begun():  # an export has a config too, but is no run
                write_file(file, dump_config(parent.config().replace({"run.dir": str(parent.path)})))
