"""From the options that a user gave to a run that can start: its base, its data, its folder and every default."""

from contextlib import suppress
from typing import Any

from jax.sharding import Mesh

from lmc.config import Config, migration
from lmc.config.identity import identity, run_name
from lmc.config.resolve import resolve
from lmc.data.loader import Data, open_data
from lmc.errors import UserError
from lmc.parallel import hosts
from lmc.parallel.mesh import check_mesh
from lmc.training.resume import restorable
from lmc.weights.checkpoints import saved_steps
from lmc.weights.init_base import apply_base
from lmc.weights.run_folder import RunFolder
from lmc.weights.run_source import parse_ref
from lmc.weights.source import BaseRef, Source
from lmc.weights.storage import locate, writing


def prepare(config: Config, mesh: Mesh) -> tuple[Config, Source | None, Data, dict[str, Any]]:
    """The resolved config, the base, the data, and the fingerprints of those two that each checkpoint records.

    Cheap checks come first, since tokenising may be slow.
    """
    config = _anchor_paths(config)
    config, base = hosts.leader_first(lambda: apply_base(config))
    check_mesh(config, mesh)
    weights = hosts.on_leader(base.fingerprint) if base else None

    def settle(command: Config) -> tuple[Config, list[str | None]]:
        config, data = _with_data(command, base, weights, mesh)
        return config, [data.fingerprint, weights]

    config, data = _with_data(_as_it_began(config, settle), base, weights, mesh)
    if config.run.profile and config.run.profile[0] > (config.optim.steps or 0):
        raise UserError(f"run.profile starts after the run's last step, {config.optim.steps}.")

    inputs = {"data": data.fingerprint, "base": BaseRef(base.name, base.step, weights)._asdict() if base else None}
    if base and base.base:  # an adapter that goes on from another stands on that one's base
        inputs["stands_on"] = base.base._asdict()
    _check_hosts_agree(config, data)
    return config, base, data, inputs


def _with_data(config: Config, base: Source | None, weights: str | None, mesh: Mesh) -> tuple[Config, Data]:
    """The data, and the config with all that follows from it, down to the run's folder."""
    tokenizer = base.tokenizer if base else None
    data = hosts.leader_first(lambda: open_data(config.data, config.seed, tokenizer, model=config.model))
    config = config.replace({"data.length": data.config.length, "data.fit_length": config.data.fits_length})
    check_mesh(config, mesh)
    accelerator = mesh.devices.flat[0].platform != "cpu"
    config = resolve(
        config, vocab_size=data.tokenizer.vocab_size, steps_per_epoch=data.steps_per_epoch, accelerator=accelerator
    )
    if data.prompt_format and not config.data.chats:  # so that whoever opens the run knows that it answers chats
        config = config.replace({"data.prompt_format": data.prompt_format})
    name = run_name(config, data.fingerprint, weights)
    folder = locate(config.run.dir) if config.run.dir else locate(config.run.save_dir) / name
    return config.replace({"run.dir": str(folder)} | ({"init.base": base.name} if base else {})), data


def _as_it_began(command: Config, settle: migration.Settle) -> Config:
    """The command of a run that exists, under the defaults with which that run began."""
    run = command.run
    if run.dir and not run.fresh and hosts.on_leader(RunFolder(run.dir).steps):
        return migration.continuing(command, RunFolder(run.dir).config())
    if run.restore:
        return migration.continuing(command, restorable(run.restore)[0].config())
    if run.dir or run.fresh:
        return command
    runs = {}
    for path in hosts.on_leader(lambda: _runs_like(command)):
        with suppress(UserError):  # a folder that cannot be read is refused only if it proves to be the run's own
            runs[path] = RunFolder(path).config()
    return migration.finding_its_run(command, runs, settle)


def _runs_like(command: Config) -> list[str]:
    folder = locate(command.run.save_dir)
    with writing(folder, UserError):
        try:
            return sorted(str(path) for path in folder.iterdir() if migration.may_be_its_run(command, path.name))
        except FileNotFoundError:
            return []


def _anchor_paths(config: Config) -> Config:
    """Make local paths absolute, keep a resumed run on its base's step, and refuse paths that cannot serve."""
    data = config.data.anchored()
    changes: dict[str, Any] = {"data.path": data.path, "data.mixture": data.mixture} | config.answers.anchored()
    changes |= {f"data.{name}": path for name in ("media_root", "caption_prompts") if (path := getattr(data, name))}
    own = RunFolder(config.run.dir) if config.run.dir else None
    for name, ref in (("init.base", config.init.base), ("run.restore", config.run.restore)):
        if own and ref and parse_ref(ref)[0].path == own.path and (config.run.fresh or name == "init.base"):
            raise UserError(f"{name} is the run's own folder, which the new run would replace. Give another --run-dir.")
    resuming = bool(own and not config.run.fresh and hosts.on_leader(own.steps))
    if config.run.restore and own and not resuming:
        restorable(config.run.restore)
    if own and resuming and config.init.base:
        # RUN means RUN's best checkpoint, which may have changed since this run began.
        base, choice = parse_ref(config.init.base)
        pinned = parse_ref(own.config().init.base or config.init.base)[1]
        if pinned in [str(step) for step in saved_steps(base.checkpoints)] and not (choice or "").isdecimal():
            changes["init.base"] = f"{base.path}@{pinned}"
    return config.replace(changes)


def _check_hosts_agree(config: Config, data: Data) -> None:
    """Hosts that differ would hang in mismatched programs, or train on different data without a sign."""
    shared = ("optim.", "mesh.", "compute.", "run.", "data.eval_", "answers.")
    mine = identity(config) | {name: value for name, value in config.flat().items() if name.startswith(shared)}
    mine["the content of data.path"] = data.fingerprint
    first, *others = hosts.gather({name: repr(value) for name, value in mine.items()})
    for number, other in enumerate(others, 1):
        if names := sorted(name for name in first | other if first.get(name) != other.get(name)):
            raise UserError(f"Processes 0 and {number} differ in {', '.join(names)}. Give all the same run.")
