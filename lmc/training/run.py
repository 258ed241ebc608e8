"""A run from start to end: checking everything, taking the folder, training, and scoring the result."""

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from lmc.config import Config
from lmc.config.identity import identity, run_name
from lmc.config.resolve import resolve
from lmc.data.loader import Data, open_data
from lmc.errors import UserError
from lmc.inference.perplexity import Score
from lmc.model.accounting import count_parameters, describe
from lmc.model.decoder import Decoder
from lmc.ops.kernels import choose_kernels
from lmc.parallel import hosts
from lmc.parallel.mesh import build_mesh, check_mesh, describe_mesh
from lmc.training.loop import Loop
from lmc.training.metrics_file import MetricsFile
from lmc.training.resume import Origin, find_origin, restorable, saved_arrays, state_from
from lmc.training.state import TrainState
from lmc.training.step import Trainer
from lmc.training.trackers import Tracker, Trackers, asked_for
from lmc.weights.arrays import Damaged
from lmc.weights.checkpoints import PARAMS, CheckpointWriter, saved_steps
from lmc.weights.run_folder import RunFolder
from lmc.weights.run_source import parse_ref
from lmc.weights.source import BaseRef, Source
from lmc.weights.starting import apply_base, initial_params
from lmc.weights.storage import locate

log = logging.getLogger(__name__)


class Result(NamedTuple):
    config: Config  # resolved; `config.run.dir` is the run's folder
    step: int  # the last one, which is saved
    signal: int  # what `stop` returned if it ended the run, and 0 if the run finished
    best_step: int | None
    best_loss: float | None  # the validation loss that made it best
    scores: dict[str, Score]  # of `model`, by split: the test split, and all of "valid" if evaluations were capped

    @property
    def model(self) -> str:
        """The best checkpoint, or the last if none was scored, as `open_model` takes it."""
        return f"{self.config.run.dir}@{self.best_step or self.step}"


def train(config: Config, trackers: Iterable[Tracker] = (), stop: Callable[[], int] | None = None) -> Result:
    """Train, or resume if the run's folder has a checkpoint. In a job of several hosts, all call it.

    `stop` is polled from the moment that there is work to lose. When it returns a signal's number rather than 0 on any
    host, all save the same step and return.
    """
    hosts.join(config.hosts)
    mesh = build_mesh(config.mesh)
    watchers = Trackers(hosts.together(lambda: [*asked_for(config), *trackers] if hosts.is_leader() else []))
    config, base, data, inputs = _prepare(config, mesh)
    model = Decoder(config.model, config.adapter, choose_kernels(config, mesh), config.mesh.microbatches)
    trainer = Trainer(config, model, mesh)
    _announce(trainer, data)
    if lost := sorted((base.names or set()) & trainer.abstract_state.frozen.keys() if base else ()):
        raise UserError(f"optim.freeze matches {lost[0]}, which belongs to the adapter {base and base.name}.")

    with RunFolder(str(config.run.dir)) as folder, ExitStack() as cleanup:
        origin = find_origin(config, folder, inputs, trainer.abstract_state)
        resumed = origin.checkpoint if origin else None
        state = _first_state(trainer, base, origin)
        vote = hosts.StopVote(stop or (lambda: 0))

        folder.begin(config, data.tokenizer)
        checkpoints = cleanup.enter_context(closing(CheckpointWriter(folder.checkpoints, folder.check_owner)))
        for step in origin.damaged if origin and origin.folder.path == folder.path else ():
            checkpoints.set_aside(step)
        start, history = resumed.step if resumed else 0, (origin.folder if origin else folder).metrics
        metrics = hosts.together(lambda: MetricsFile(folder, start, history) if hosts.is_leader() else None)
        log.info("Run folder: %s", folder.path)
        watchers.send("start", config, folder, start)
        cleanup.callback(watchers.send, "close")
        if metrics:
            cleanup.callback(metrics.flush)

        loop = Loop(trainer, data, state, inputs, folder, checkpoints, metrics, watchers, vote)
        del state, origin
        loop.run(resumed)
        scores = {} if vote.signal else _final_scores(loop)
        checkpoints.wait()
        best = checkpoints.best
        return Result(config, loop.step, vote.signal, best and best.step, best and best.score, scores)


def _prepare(config: Config, mesh: Mesh) -> tuple[Config, Source | None, Data, dict[str, Any]]:
    """Open the base and the data, and settle every option. Cheap checks come first, since tokenising may be slow."""
    config = _anchor_paths(config)
    config, base = hosts.leader_first(lambda: apply_base(config))
    check_mesh(config, mesh)
    tokenizer = base.tokenizer if base else None
    data = hosts.leader_first(lambda: open_data(config.data, config.seed, tokenizer, model=config.model))
    accelerator = mesh.devices.flat[0].platform != "cpu"
    config = resolve(
        config, vocab_size=data.tokenizer.vocab_size, steps_per_epoch=data.steps_per_epoch, accelerator=accelerator
    )
    if config.run.profile and config.run.profile[0] > (config.optim.steps or 0):
        raise UserError(f"run.profile starts after the run's last step, {config.optim.steps}.")

    weights = hosts.on_leader(base.fingerprint) if base else None
    inputs = {"data": data.fingerprint, "base": BaseRef(base.name, base.step, weights)._asdict() if base else None}
    if base and base.base:  # an adapter that goes on from another stands on that one's base
        inputs["stands_on"] = base.base._asdict()
    name = run_name(config, data.fingerprint, weights)
    folder = locate(config.run.dir) if config.run.dir else locate(config.run.save_dir) / name
    config = config.replace({"run.dir": str(folder)} | ({"init.base": base.name} if base else {}))
    _check_hosts_agree(config, data)
    return config, base, data, inputs


def _anchor_paths(config: Config) -> Config:
    """Make local paths absolute, keep a resumed run on its base's step, and refuse paths that cannot serve."""
    data = config.data.anchored()
    changes: dict[str, Any] = {"data.path": data.path, "data.mixture": data.mixture}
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
        if pinned in map(str, saved_steps(base.checkpoints)) and not (choice or "").isdecimal():
            changes["init.base"] = f"{base.path}@{pinned}"
    return config.replace(changes)


def _check_hosts_agree(config: Config, data: Data) -> None:
    """Hosts that differ would hang in mismatched programs, or train on different data without a sign."""
    shared = ("optim.", "mesh.", "compute.", "run.", "data.eval_")
    mine = identity(config) | {name: value for name, value in config.flat().items() if name.startswith(shared)}
    mine["the content of data.path"] = data.fingerprint
    first, *others = hosts.gather({name: repr(value) for name, value in mine.items()})
    for number, other in enumerate(others, 1):
        if names := [name for name in first | other if first.get(name) != other.get(name)]:
            raise UserError(f"Processes 0 and {number} differ in {', '.join(names)}. Give all the same run.")


def _announce(trainer: Trainer, data: Data) -> None:
    config, device = trainer.config, trainer.mesh.devices.flat[0]
    total, active = count_parameters(trainer.model)
    trained = sum(math.prod(leaf.shape) for leaf in trainer.abstract_state.trainable.values())
    parts = [f"{total:,}", active < total and f"{active:,} active", trained < total and f"{trained:,} trainable"]
    processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    log.info("Model: %s", describe(config.model))
    log.info("Parameters: %s", ", ".join(part for part in parts if part))
    for line in data.describe():
        log.info("%s", line)
    log.info("Devices: %s (%s)%s, %s", describe_mesh(trainer.mesh), device.device_kind, processes, config.compute.dtype)


def _first_state(trainer: Trainer, base: Source | None, origin: Origin | None) -> TrainState:
    config, abstract = trainer.config, trainer.abstract_state
    if origin is None:
        return trainer.initial_state(initial_params(config, trainer.model, base, abstract.params))
    unsaved = {name: like for name, like in abstract.frozen.items() if PARAMS + name not in origin.arrays}
    frozen = initial_params(config, trainer.model, base, unsaved) if unsaved else {}
    return state_from(origin.arrays | {PARAMS + name: array for name, array in frozen.items()}, abstract)


def _final_scores(loop: Loop) -> dict[str, Score]:
    """Score the best checkpoint on what training has not looked at. The scores join the last line of metrics."""
    if loop.last_score and loop.last_score.tokens and not math.isfinite(loop.last_score.loss):
        raise loop.diverged(f"the validation loss at step {loop.step} is not finite")
    splits = ["valid"] * bool(loop.config.run.eval_batches) + ["test"]
    if not (splits := [split for split in splits if split in loop.data.splits]):
        return {}
    loop.state = loop.state._replace(opt_state={})  # room for the best checkpoint's weights
    params = loop.state.params
    while (best := loop.checkpoints.best) and best.step != loop.step:
        loop.checkpoints.wait()
        wanted = saved_arrays(loop.trainer.abstract_state, loop.config)
        try:
            arrays = best.read({name: like for name, like in wanted.items() if name.startswith(PARAMS)})
        except Damaged as error:
            log.warning("%s", error)
            loop.checkpoints.set_aside(best.step)
            continue
        params |= {name.removeprefix(PARAMS): array for name, array in arrays.items()}
        break
    scores = {split: loop.score(params, split) for split in splits}
    if loop.stop.signal:
        return {}
    line = {"best_step": best and best.step}
    for split, score in scores.items():
        line |= loop.named("test" if split == "test" else "best_eval", score)
    loop.record(loop.step, line)
    return scores
