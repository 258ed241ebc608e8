"""A run's progress on standard error: a bar on a terminal, and plain lines in a log."""

import logging
import time
from datetime import timedelta
from typing import Any

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from lmc.config import Config
from lmc.training.trackers import Progress, Tracker
from lmc.weights.run_folder import RunFolder

log = logging.getLogger(__name__)

QUIET_SECONDS = 60  # the longest that a working run goes without logging a line


class Display(Tracker):
    def start(self, config: Config, folder: RunFolder, step: int) -> None:
        self._steps, self._spoke, self._said_step = config.optim.steps, float("-inf"), step
        self._latest: Progress | None = None
        self._bar: bars.Progress | None = None
        console = Console(stderr=True)
        if console.is_interactive:
            self._bar = bars.Progress(
                bars.BarColumn(None, table_column=Column(ratio=1)),
                bars.TextColumn("{task.description}", table_column=Column(no_wrap=True, overflow="crop")),
                console=console,
                expand=True,
                transient=True,
                refresh_per_second=4,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("compiling", total=self._steps, completed=step)
            self._bar.start()

    def advance(self, progress: Progress) -> None:
        self._latest = progress
        if self._bar:
            self._bar.update(self._task, completed=progress.step, description=self._describe(progress))
        elif time.monotonic() - self._spoke > QUIET_SECONDS:
            self._say(progress)

    def log(self, step: int, values: dict[str, Any]) -> None:
        if "loss" in values and self._latest and not self._bar and step != self._said_step:
            self._say(self._latest._replace(loss=values["loss"]))
        if "eval_loss" in values:
            unit = "bpc" if "eval_bpc" in values else "ppl"
            cap = values.get("eval_capped_batches")
            scope = f" (capped at {cap} {'batch' if cap == 1 else 'batches'})" if cap else ""
            sources = {name.partition("/")[2]: values[name] for name in values if name.startswith("eval_loss/")}
            scope += "".join(f"; {name} {loss:.4f}" for name, loss in sources.items())
            if "eval_preference_accuracy" in values:
                scope += f"; preference accuracy {values['eval_preference_accuracy']:.1%}"
            loss, other = values["eval_loss"], values[f"eval_{unit}"]
            log.info("step %d: valid loss %.4f, %s %.5g%s", step, loss, unit, other, scope)
        if questions := values.get("eval_questions"):
            names = [name for name in values if name.startswith(("eval_exact", "eval_vqa", "eval_wer"))]
            scores = ", ".join(f"{name.removeprefix('eval_')} {values[name]:.2f}%" for name in names)
            skipped = values.get("eval_questions_too_long")
            too_long = f", {skipped} too long to ask" if skipped else ""
            log.info("step %d: %s (%d questions%s)", step, scores, questions, too_long)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _say(self, progress: Progress) -> None:
        self._spoke, self._said_step = time.monotonic(), progress.step
        log.info("step %s", self._describe(progress))

    def _describe(self, now: Progress) -> str:
        parts = [
            f"{now.step}/{self._steps}",
            now.epoch is not None and f"epoch {now.epoch:.2f}",
            f"loss {now.loss:.4f}",
            now.tokens_per_second is not None and f"{now.tokens_per_second:,.0f} tok/s",
            now.mfu is not None and f"MFU {now.mfu:.0%}",
            now.data_wait is not None and f"data {now.data_wait:.0%}",
            now.seconds_left is not None and f"{timedelta(seconds=round(now.seconds_left))} left",
        ]
        return "  ".join(part for part in parts if part)
