"""Training several runs in turn, in one process."""

import logging
from collections.abc import Iterable

from lmc.cli.signals import end_stalled_run, stop_requests
from lmc.config import Config

log = logging.getLogger(__name__)


def train_all(configs: Iterable[Config]) -> None:
    """Train or resume each. A finished run is checked against its config and data, and trains no further.

    A signal saves the run in hand and raises `SystemExit`. Each config is taken only when the one before has finished.
    """
    from lmc.cli.progress import Display
    from lmc.training.run import train

    for config in configs:
        with stop_requests() as stop:
            result = train(config, [Display()], stop, end_stalled_run)
        if number := result.signal or stop():  # a signal may come while a finished run is being saved
            log.info("Stopped and saved at step %d. The same command resumes.", result.step)
            raise SystemExit(128 + number)
