"""The training loop: step, log, evaluate, save, stop."""

import itertools
import logging
import math
import time
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import jax
from etils import epath

from lmc.batch import Batch
from lmc.config import migration
from lmc.data.opened import Data
from lmc.data.rows.lanes import joined_state
from lmc.errors import DivergedError, RunError, TransientError, UserError
from lmc.inference.answers import AnswerEvaluator
from lmc.inference.grading import as_error
from lmc.inference.perplexity import Score, eval_batch_size, evaluate, loss_measure, loss_units
from lmc.model.accounting import flops_per_token
from lmc.model.parameters import Params
from lmc.objectives import Metrics
from lmc.parallel import hosts
from lmc.parallel.mesh import is_one_cpu, local_rows, to_devices
from lmc.parallel.peak_flops import peak_flops
from lmc.training.fork import tokens_trained
from lmc.training.interrupts import Interrupts
from lmc.training.meter import Meter
from lmc.training.metrics_file import MetricsFile
from lmc.training.probing import Probes
from lmc.training.saved_state import saved_arrays
from lmc.training.state import TrainState
from lmc.training.step import Trainer
from lmc.training.trackers import Progress, Trackers
from lmc.training.watchdog import Watchdog
from lmc.weights.checkpoints import Checkpoint, CheckpointWriter
from lmc.weights.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass
class Loop:
    """Every host runs it, and all decide alike, since decisions rest only on replicated values and on votes."""

    trainer: Trainer
    data: Data
    state: TrainState
    inputs: dict[str, Any]  # the fingerprints that each checkpoint records
    folder: RunFolder
    checkpoints: CheckpointWriter
    metrics: MetricsFile | None  # the leader's alone
    trackers: Trackers
    interrupts: Interrupts
    watchdog: Watchdog
    probes: Probes
    answers: AnswerEvaluator | None = None
    step: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.config, self.mesh = self.trainer.config, self.trainer.mesh
        self._steps = int(self.config.optim.steps or 0)
        peak = peak_flops(self.mesh.devices.flat[0], self.config.compute.dtype)
        length = self.config.data.row_length
        flops = flops_per_token(self.trainer.model, length, set(self.state.trainable), self.data.slots("train"))
        flops = (flops + self.trainer.frozen_flops()) * length * self.config.data.batch_size
        self._token_flops = flops / (self.config.data.batch_size * self.config.data.length)
        self._ideal_seconds = flops / (peak * self.mesh.size) if peak else None
        self._save_owed = self._tracing = False
        # The host's work cannot hide behind a CPU's, and a queued step would hold a second scratch buffer.
        self._queues = not is_one_cpu(self.mesh)
        self._queued = deque[tuple[int, Metrics, float]]()  # steps on the devices, each with its wait for data
        self.last_score: Score | None = None

    def run(self, resumed: Checkpoint | None) -> None:
        """Train to the last step, or until stopped. Either way the state reached is on its way to the disk."""
        notes = resumed.notes if resumed else {}
        self.step, self._meter = resumed.step if resumed else 0, Meter(notes.get("sums"))
        rows = local_rows(self.mesh, self.config.data.batch_size)
        with closing(self.data.train_batches(self.step, rows, notes.get("stream"))) as self._batches:
            if resumed:
                self._catch_up(resumed)
            with ExitStack() as self._profiler, self.watchdog.paused():  # the steps' beats turn it on
                self._train()

    def _catch_up(self, resumed: Checkpoint) -> None:
        old, new = resumed.notes["learning_rate"], self.trainer.schedule(self.step)
        if self.step < self._steps and not math.isclose(old, new, rel_tol=0.1):
            log.warning("The changed schedule makes the learning rate jump from %.3g to %.3g.", old, new)
        if self.config.run.profile and self.config.run.profile[1] <= self.step:
            log.warning("The steps of run.profile have passed, so nothing is traced.")
        if resumed.notes.get("eval_owed") or (self.step >= self._steps and resumed.score is None):
            self._evaluate_and_save(evaluate=True, save=True)

    def _train(self) -> None:
        while self.step < self._steps and not self.interrupts.signal:
            self._profile()
            asked = time.perf_counter()
            try:
                batch = next(self._batches)
            except Exception as error:
                self._save_before_failing()
                if isinstance(error, UserError | RunError):
                    raise
                kind = TransientError if isinstance(error, OSError) else RunError
                raise kind(f"The data of step {self.step + 1} could not be read: {error!r}") from error
            waited = time.perf_counter() - asked
            with jax.set_mesh(self.mesh):
                batch = to_devices(batch, self.mesh)
                self.state, metrics = self.trainer.step(self.state, batch)
            self.step += 1
            self._queued.append((self.step, metrics, waited))
            # A step is read once the next is queued, unless that would hold up the save that a signal asks for.
            self._finish_steps(leave=1 if self._queues and not self.interrupts.slow else 0)
            self.checkpoints.check()
            self.interrupts.poll(wait=not self._queued)
            probe, evaluate, save = self.probes.due(self.step), self._due(self.config.run.eval_every), self._save_due()
            if probe or evaluate or save:
                self._finish_steps()
                with self.watchdog.paused():
                    self._evaluate_and_save(evaluate, save, batch if probe else None)
                self._meter.skip_pause()

    def _finish_steps(self, leave: int = 0) -> None:
        while len(self._queued) > leave:
            self._finish_step(*self._queued.popleft())

    def _save_before_failing(self, eval_owed: bool = False) -> None:
        """Keep the work done so far. One host of several cannot, since the others have their rows and go on."""
        if jax.process_count() > 1:
            return
        self._finish_steps()
        if self.step > max((each.step for each in self.checkpoints.kept), default=0) and not self._meter.bad_steps:
            with self.watchdog.paused():
                self._save(None, None, eval_owed)
                self.checkpoints.wait()
            log.info("Saved step %d.", self.step)

    def _due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self._steps

    def _save_due(self) -> bool:
        interrupted = bool(self.interrupts.signal) or self.interrupts.save_due
        return interrupted or self._save_owed or self._due(self.config.run.save_every) or self._milestone()

    def _milestone(self) -> bool:
        run = self.config.run
        return self.step in run.keep_steps or bool(run.keep_every and self.step % run.keep_every == 0)

    def _profile(self) -> None:
        first, last = self.config.run.profile or (0, -1)
        if self._tracing != (first <= self.step + 1 <= last and hosts.is_leader()):
            jax.block_until_ready(self.state)
            self._profiler.close()
            self._tracing = not self._tracing
            if self._tracing:
                log.info("Tracing steps %d to %d into %s.", self.step + 1, last, self.folder.path / "profile")
                self._profiler.enter_context(jax.profiler.trace(str(self.folder.path / "profile")))

    def _finish_step(self, step: int, metrics: Metrics, waited: float) -> None:
        meter, data, per_epoch = self._meter, self.config.data, self.data.steps_per_epoch
        meter.add(metrics, waited)
        self.watchdog.beat()
        seconds = meter.step_seconds
        self.interrupts.step_seconds = seconds or 0.0
        progress = Progress(
            step,
            epoch=step / per_epoch if per_epoch else None,
            loss=meter.loss(),
            tokens_per_second=seconds and data.batch_size * data.length / seconds,
            data_wait=meter.data_wait,
            mfu=seconds and self._ideal_seconds and self._ideal_seconds / seconds,
            seconds_left=seconds and seconds * (self._steps - step),
        )
        self.trackers.send("advance", progress)
        diverged = meter.bad_steps >= self.config.optim.max_bad_steps
        if step % self.config.run.log_every == 0 or step == self._steps or diverged:
            line, tokens = meter.take(), tokens_trained(self.config, self.inputs, step)
            if self.config.objective.name == "next_token":
                line |= loss_units(progress.loss, self.data.tokenizer.unit)
            line |= {"learning_rate": self.trainer.schedule(step - 1), "tokens": tokens}
            line["flops"] = tokens * self._token_flops
            line |= {name: getattr(progress, name) for name in ("epoch", "tokens_per_second", "data_wait", "mfu")}
            self.record(step, line)
            if line["skipped"]:
                log.warning("step %d: skipped %d steps with a non-finite gradient", step, line["skipped"])
        if diverged:
            raise self.diverged(f"the gradient was not finite in {meter.bad_steps} steps in a row, up to step {step}")

    def diverged(self, evidence: str) -> RunError:
        with self.watchdog.paused():
            self.checkpoints.wait()
        advice = "Try a lower learning rate in a new run."
        if steps := ", ".join(str(each.step) for each in self.checkpoints.kept):
            advice = f"Checkpoints kept: {steps}. {advice} --init-from can start it from one of them."
        return DivergedError(f"The run diverged: {evidence}. {advice}")

    def _evaluate_and_save(self, evaluate: bool, save: bool, probed: Batch | None = None) -> None:
        try:
            if probed:
                self.record(self.step, self.probes.run(self.step, self.state, probed))
            loss, measure = self._evaluate() if evaluate else (None, None)
        except Exception:  # a faulty probe or validation file, or too little memory, must not cost the training
            self._save_before_failing(eval_owed=evaluate)
            raise
        improved = loss is not None and measure is not None and self.checkpoints.improves(loss, measure)
        cannot_wait = improved or self.interrupts.signal or self.step >= self._steps or self._milestone()
        if cannot_wait or (save and not self._meter.bad_steps):
            self._save(loss, measure, eval_owed=evaluate and not measure)
        elif save:
            self._save_owed = True  # a state that may have diverged must not replace a good one

    def _evaluate(self) -> tuple[float, str] | tuple[None, None]:
        """The number by which this step competes to be best, and what it was measured on. A stop leaves neither."""
        sets, most = self.data.valid_sets.items(), self.config.run.eval_batches
        further = {f"eval_loss/{name}": self.score(self.state.params, split, most).loss for name, split in sets}
        if "valid" not in self.data.splits or self.interrupts.signal:
            if further and not self.interrupts.signal:
                self.record(self.step, further)
            return None, None
        score = self.score(self.state.params, "valid", most)
        answers = self._answers() if math.isfinite(score.loss) and not self.interrupts.signal else {}
        if self.interrupts.signal:
            return None, None
        self.last_score = score
        capped = {"eval_capped_batches": self.config.run.eval_batches} if score.capped else {}
        self.record(self.step, named("eval", score) | further | capped | {f"eval_{n}": v for n, v in answers.items()})
        loss, measure = score.loss, loss_measure(score, self.data, "valid")
        if self.answers and (name := self.config.answers.best):
            loss, measure = as_error(name, answers.get(name, math.nan)), self.answers.measure(name)
        best = self.checkpoints.best
        measure = migration.continuing_measure(measure, best.measure if best else None)
        if best and best.measure != measure:
            log.warning("Scores are now of %s, so 'best' starts again. Step %d is kept.", measure, best.step)
        return loss, measure

    def _answers(self) -> dict[str, Any]:
        folder = epath.Path(self.config.answers.dir or self.folder.path / "answers")
        file, model = folder / f"step-{self.step}.jsonl", self.trainer.model
        return self.answers.run(model, self.state.params, self.mesh, file, self.interrupts.poll) if self.answers else {}

    def _save(self, score: float | None, measure: str | None, eval_owed: bool = False) -> None:
        self._save_owed = False
        hosts.together(lambda: self.metrics.flush() if self.metrics else None)
        notes = self.inputs | {
            "learning_rate": self.trainer.schedule(self.step),
            "sums": self._meter.sums(),
            "stream": joined_state(hosts.gather(self._batches.state())),
            "eval_owed": eval_owed,
            "keep": self._milestone(),
        }
        arrays = saved_arrays(self.state, self.config)
        healthy = not self._meter.bad_steps and (score is None or math.isfinite(score))
        self.checkpoints.save(self.step, arrays, notes, score, measure, prune=healthy)
        self.interrupts.saved()

    def score(self, params: Params, split: str, max_batches: int | None = None) -> Score:
        rows, objective, batches = eval_batch_size(self.config, self.mesh), self.trainer.objective, itertools.count()

        def stop() -> int:
            if next(batches) >= 2:  # the first batch, which compiles, has been read by now
                self.watchdog.beat()
            return self.interrupts.poll()

        model, frozen = self.trainer.model, (self.trainer.teacher, self.state.beside)
        with self.watchdog.paused():
            return evaluate(model, params, self.data, split, self.mesh, rows, objective, max_batches, stop, *frozen)

    def record(self, step: int, values: dict[str, Any]) -> None:
        values = {name: value for name, value in values.items() if value is not None}
        if self.metrics:
            self.metrics.add(step, values)
        self.trackers.send("log", step, values)


def named(prefix: str, score: Score) -> dict[str, Any]:
    """A score as part of a line of metrics."""
    values = score.metrics | {"loss": score.loss, "ppl": score.ppl, "bpc": score.bpc, "tokens": score.tokens}
    values |= {f"loss/{source}": loss for source, loss in score.source_losses.items()}
    values |= {f"left_out/{cause.replace(' ', '_')}": count for cause, count in score.left_out.items()}
    return {f"{prefix}_{name}": value for name, value in values.items()}
