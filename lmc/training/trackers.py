"""Where a run's numbers go besides metrics.jsonl. Only the leader has trackers, and none can end a run by failing."""

import hashlib
import logging
import os
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from lmc.config import Config
from lmc.config.identity import run_name
from lmc.config.section import nested
from lmc.data.hub import is_hub_name
from lmc.errors import import_extra
from lmc.training.curves import draw_curves, drawn_part
from lmc.training.step_lines import read_lines
from lmc.weights.run_folder import RunFolder
from lmc.weights.storage import exists, write_file

log = logging.getLogger(__name__)

REDRAW_SECONDS = 60
# W&B would also send the command line, the program's and the folder's paths, and the git remote.
PRIVATE = {"x_disable_meta": True, "disable_git": True, "disable_code": True}
TEXTS = ("run.sample_prompt", "data.question_system", "data.task_templates", "data.special_tokens", "data.field_map")
ON_THE_HUB = ("init.", "objective.teacher", "data.path", "data.tokenizer")


class Progress(NamedTuple):
    step: int
    epoch: float | None
    loss: float
    tokens_per_second: float | None  # this and the rest are None until a step has been timed
    data_wait: float | None  # the share of the time spent waiting for data
    mfu: float | None
    seconds_left: float | None


class Tracker:
    """Override what you need."""

    def start(self, config: Config, folder: RunFolder, step: int) -> None:
        """The run begins, or resumes after `step`. The config is resolved."""

    def advance(self, progress: Progress) -> None:
        """A step has finished."""

    def log(self, step: int, values: dict[str, Any]) -> None:
        """These values have gone to metrics.jsonl. One step may come more than once, with other names."""

    def close(self) -> None:
        """The run has ended, well or badly."""


class Curves(Tracker):
    """Redraws curves.png now and then, in the background, and at the end."""

    def start(self, config: Config, folder: RunFolder, step: int) -> None:
        self._folder, self._drawn = folder, time.monotonic()
        self._drawing: Thread | None = None
        self._lines = {line["step"]: drawn_part(line) for line in read_lines(folder.metrics)}

    def log(self, step: int, values: dict[str, Any]) -> None:
        self._lines[step] = self._lines.get(step, {"step": step}) | drawn_part(values)
        if time.monotonic() - self._drawn > REDRAW_SECONDS and not (self._drawing and self._drawing.is_alive()):
            self._drawn, self._drawing = time.monotonic(), Thread(target=self._draw, args=[list(self._lines.values())])
            self._drawing.start()

    def close(self) -> None:
        if self._drawing:
            self._drawing.join()
        self._draw(list(self._lines.values()))

    def _draw(self, lines: list[dict[str, Any]]) -> None:
        try:
            picture = draw_curves({"": lines})
            self._folder.check_owner()
            write_file(self._folder.curves, picture)
        except Exception as error:
            log.warning("Could not draw %s: %s", self._folder.curves, error)


class WandB(Tracker):
    """One W&B run for all of a run's restarts. The key comes from the user's own `wandb login`."""

    def __init__(self) -> None:
        self._wandb = import_extra("wandb", "wandb")

    def start(self, config: Config, folder: RunFolder, step: int) -> None:
        if not exists(folder.wandb_id):
            write_file(folder.wandb_id, uuid.uuid4().hex)
        # A folder with no checkpoint may be reused for another identity, which is another run.
        seed = folder.wandb_id.read_text() + run_name(config)
        files = Path(config.wandb.dir).expanduser()
        files.mkdir(parents=True, exist_ok=True)
        self._run = self._wandb.init(
            id=hashlib.sha256(seed.encode()).hexdigest()[:16],
            resume="allow",
            name=config.wandb.name or folder.path.name,
            tags=config.wandb.tags or None,
            project=config.wandb.project,
            entity=config.wandb.entity or None,
            group=config.wandb.group or None,
            dir=str(files),
            config=_without_paths(config),
            allow_val_change=True,
            settings={"console": "off", "login_timeout": 30, "finish_timeout": 60} | PRIVATE,
        )
        # W&B drops whatever goes back on its own step counter, as the steps replayed after a crash would.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, Any]) -> None:
        self._run.log({"step": step} | _scalars(values))

    def close(self) -> None:
        self._run.finish()


def _without_paths(config: Config) -> dict[str, Any]:
    """The options, with only the last part of each path. Any that is not known for a text is taken for a path."""

    def shortened(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [shortened(name, item) for item in value]
        if not isinstance(value, str) or name in TEXTS:
            return value
        if name.startswith(ON_THE_HUB) and is_hub_name(value.partition("@")[0]) and not os.path.exists(value):
            return value
        return os.path.basename(value.rstrip("/"))

    return nested({name: shortened(name, value) for name, value in to_jsonable_python(config.flat()).items()})


class TensorBoard(Tracker):
    def __init__(self) -> None:
        self._library = import_extra("tensorboardX", "tensorboard")

    def start(self, config: Config, folder: RunFolder, step: int) -> None:
        self._writer = self._library.SummaryWriter(str(folder.path / "tensorboard"), purge_step=step + 1)

    def log(self, step: int, values: dict[str, Any]) -> None:
        for name, value in _scalars(values).items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


def asked_for(config: Config) -> list[Tracker]:
    """The trackers that the config turns on. A missing library is a `UserError`."""
    kinds = {Curves: True, WandB: config.wandb.on, TensorBoard: config.run.tensorboard}
    return [kind() for kind, wanted in kinds.items() if wanted]


class Trackers:
    """Passes each event to several trackers, and drops one that fails."""

    def __init__(self, trackers: Iterable[Tracker]) -> None:
        self._trackers = list(trackers)

    def send(self, event: str, *arguments: Any) -> None:
        for tracker in list(self._trackers):
            try:
                getattr(tracker, event)(*arguments)
            except Exception as error:
                log.warning("%s failed, and the run goes on without it: %s", type(tracker).__name__, error)
                self._trackers.remove(tracker)
                if event != "close":
                    with suppress(Exception):
                        tracker.close()


def _scalars(values: dict[str, Any]) -> dict[str, float]:
    scalars: dict[str, Any] = {}
    for name, value in values.items():
        scalars |= {f"{name}/{i}": each for i, each in enumerate(value)} if isinstance(value, list) else {name: value}
    return {name: value for name, value in scalars.items() if value is not None}
