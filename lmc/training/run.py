"""A run from start to end: checking everything, taking the folder, training, and scoring the result."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import jax

from lmc.config import Config
from lmc.data.opened import Data
from lmc.errors import TransientError, UserError
from lmc.inference.answers import AnswerEvaluator
from lmc.inference.perplexity import Score
from lmc.model.accounting import count_parameters, describe
from lmc.model.decoder import Decoder
from lmc.parallel import hosts
from lmc.parallel.mesh import build_mesh, describe_mesh
from lmc.training import finish, kernel_record, memory
from lmc.training.fork import keep_parent
from lmc.training.history import add_to_history
from lmc.training.interrupts import Interrupts
from lmc.training.loop import Loop
from lmc.training.metrics_file import MetricsFile
from lmc.training.prepare import prepare
from lmc.training.probing import Probes
from lmc.training.provenance import record_start
from lmc.training.resume import Origin, find_origin
from lmc.training.saved_state import state_from
from lmc.training.state import TrainState
from lmc.training.step import Trainer
from lmc.training.trackers import Tracker, Trackers, asked_for
from lmc.training.watchdog import Watchdog
from lmc.weights.checkpoints import PARAMS, CheckpointWriter
from lmc.weights.frozen_models import keep_reference, keep_teacher, read_reference, with_teachers_model
from lmc.weights.init_params import initial_params
from lmc.weights.init_settings import first_inherited
from lmc.weights.loading import read_held, read_resized
from lmc.weights.run_folder import RunFolder
from lmc.weights.source import Source

log = logging.getLogger(__name__)


class Result(NamedTuple):
    config: Config  # resolved; `config.run.dir` is the run's folder
    step: int  # the last one, which is saved
    signal: int  # what `stop` returned if it ended the run, and 0 if the run finished
    best_step: int | None
    best_loss: float | None  # the validation loss that made it best, or with `answers.best` that score's error rate
    scores: dict[str, Score]  # of `model`, by split: the test split, and all of "valid" if evaluations were capped
    sample: str | None  # its continuation of `run.sample_prompt`

    @property
    def model(self) -> str:
        """The best checkpoint, or the last if none was scored, as `open_model` takes it."""
        return f"{self.config.run.dir}@{self.best_step or self.step}"


def train(
    config: Config,
    trackers: Iterable[Tracker] = (),
    stop: Callable[[], int] | None = None,
    on_stall: Callable[[str], None] = log.error,
    words: Sequence[str] | None = None,
) -> Result:
    """Train, or resume if the run's folder has a checkpoint. In a job of several hosts, all call it.

    `stop` is polled from the moment that there is work to lose. When it returns a signal's number rather than 0 on any
    host, all save the same step and return. The watchdog's thread gives its message to `on_stall`. `words` is the
    command line, for the run's record.
    """
    hosts.join(config.hosts)
    mesh = build_mesh(config.mesh)
    tracking = Trackers(hosts.together(lambda: [*asked_for(config), *trackers] if hosts.is_leader() else []))
    command = config
    config, base, data, inputs, teacher = prepare(command, mesh)
    finish.check(config, data)
    compute, kernels = kernel_record.kernels_of_run(config, mesh, data)
    model = Decoder(config.model, config.adapter, compute, config.mesh.microbatches)
    teacher_model = None
    if teacher:
        own, kernels["teacher"] = kernel_record.kernels_of_run(with_teachers_model(config, teacher), mesh, data, True)
        teacher_model = Decoder(teacher.model, teacher.adapter, own, config.mesh.microbatches)
    trainer = Trainer(config, model, mesh, teacher_model)
    held = jax.tree.leaves((trainer.abstract_state.frozen, trainer.abstract_state.beside))
    if compute.frozen_dtype != "float32" and all(x.dtype == "float32" for x in held):
        raise UserError("compute.frozen_dtype would change nothing, as no matrix is frozen: leave it out.")
    probes = Probes(trainer)
    _announce(trainer, data)
    hosts.together(lambda: memory.check_room(trainer))
    answers = hosts.together(lambda: AnswerEvaluator(config, data.tokenizer, data) if config.answers.on else None)

    with RunFolder(str(config.run.dir)) as folder, ExitStack() as cleanup:
        origin = find_origin(config, folder, inputs, trainer.abstract_state)
        resumed, start = (origin.checkpoint, origin.checkpoint.step) if origin else (None, 0)
        state = _first_state(trainer, base, teacher, origin)
        interrupts = Interrupts(stop or (lambda: 0), config.run.save_minutes)
        watchdog = cleanup.enter_context(Watchdog(config.run.watchdog_minutes, on_stall))

        base_files = base.files if base and config.adapter.kind else None
        inherited = origin.folder.inherited if origin else partial(first_inherited, config, base, data.tokenizer)
        folder.begin(config, data.tokenizer, base_files, hosts.together(inherited))
        hosts.on_leader(lambda: kernel_record.store(folder, kernels))
        hosts.on_leader(lambda: keep_parent(folder, config, base))
        if state.beside and not hosts.on_leader(folder.steps):  # so a run that has a checkpoint has these whole
            if teacher:
                keep_teacher(folder, teacher, mesh)
            if "reference" in state.beside:
                keep_reference(folder, state.beside["reference"])
        checkpoints = cleanup.enter_context(closing(CheckpointWriter(folder.checkpoints, folder.check_owner)))
        if origin:
            origin.make_last(checkpoints)
        if checkpoints.kept and (last := checkpoints.kept[-1].step) > start:
            raise TransientError(f"{folder.path} has a checkpoint {last} that was not listed before. Run this again.")
        old, changes, forked = (origin.folder, origin.changes, origin.forked) if origin else (None, {}, False)
        hosts.on_leader(lambda: add_to_history(folder, None if forked else old, start, command, changes))
        if start < (config.optim.steps or 0):
            hosts.on_leader(lambda: record_start(folder.path, start, words, list(mesh.devices.flat)))
        metrics = hosts.together(
            lambda: MetricsFile(folder, start, (old or folder).metrics, forked) if hosts.is_leader() else None
        )
        log.info("Run folder: %s", folder.path)
        tracking.send("start", config, folder, start)
        cleanup.callback(tracking.send, "close")
        if metrics:
            cleanup.callback(metrics.flush)

        loop = Loop(
            trainer, data, state, inputs, folder, checkpoints, metrics, tracking, interrupts, watchdog, probes, answers
        )
        del state, origin
        loop.run(resumed)
        scores, sample = ({}, None) if interrupts.signal else finish.evaluate_best(loop)
        checkpoints.wait()
        best_step, best_loss = (best.step, best.score) if (best := checkpoints.best) else (None, None)
        result = Result(config, loop.step, interrupts.signal, best_step, best_loss, scores, sample)
        if not result.signal:
            finish.export_adapter(config, result.model)
        return result


def _announce(trainer: Trainer, data: Data) -> None:
    config, device = trainer.config, trainer.mesh.devices.flat[0]
    total, active = count_parameters(trainer.model)
    trained = sum(leaf.size for leaf in trainer.abstract_state.trainable.values())
    parts = [f"{total:,}", active < total and f"{active:,} active", trained < total and f"{trained:,} trainable"]
    processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    log.info("Model: %s", describe(trainer.model))
    log.info("Parameters: %s", ", ".join(part for part in parts if part))
    if config.init.base and config.init.layers:
        ffn = "the MoE" if all(trainer.model.layers[i].ffn.kernel_shape for i in config.init.layers) else "the MLP"
        part = {"attention": "the attention", "ffn": ffn}.get(str(config.init.redraw), f"the attention and {ffn}")
        log.info("Redrawn: %s of layer %s", part, ", ".join(map(str, config.init.layers)))
    if trainer.teacher:
        log.info(
            "Teacher: %s, with %s parameters", config.objective.teacher, f"{count_parameters(trainer.teacher)[0]:,}"
        )
    rates = (
        config.model.dropout,
        config.model.attention_dropout,
        config.model.embedding_dropout,
        config.adapter.dropout,
    )
    if any(rates) and not trainer.objective.dropout:
        log.info("Dropout is off under the objective %s.", config.objective.name)
    for line in data.describe():
        log.info("%s", line)
    log.info("Devices: %s (%s)%s, %s", describe_mesh(trainer.mesh), device.device_kind, processes, config.compute.dtype)


def _first_state(trainer: Trainer, base: Source | None, teacher: Source | None, origin: Origin | None) -> TrainState:
    config, abstract = trainer.config, trainer.abstract_state
    beside = {"teacher": read_held(teacher, abstract.beside["teacher"])} if teacher else {}
    if origin is None:
        params = initial_params(config, trainer.model, base, abstract.params)
        return trainer.initial_state(params, beside.get("teacher"))
    if "reference" in abstract.beside:
        beside["reference"] = read_reference(origin.folder, abstract.beside["reference"])
    unsaved = {name: like for name, like in abstract.frozen.items() if PARAMS + name not in origin.arrays}
    frozen = read_resized(base, unsaved) if base and unsaved else {}
    state = state_from(origin.arrays | {PARAMS + name: array for name, array in frozen.items()}, abstract)
    return state._replace(beside=beside, settings=trainer.settings())
