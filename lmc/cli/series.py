"""Training several runs in turn, in one process."""

import logging
import sys
from collections.abc import Iterable

from lmc.cli.signals import end_stalled_run, stop_requests
from lmc.config import Config

log = logging.getLogger(__name__)


def train_all(configs: Iterable[Config]) -> None:
    """Train or resume each, unless its folder already holds all that it asks for.

    Each config is taken only when the one before has finished.
    """
    from lmc.training.reuse import already_trained

    for config in configs:
        if already_trained(config):
            log.info("%s has finished.", config.run.dir)
        else:
            train_one(config)


def train_one(config: Config) -> None:
    """A signal saves the run and raises `SystemExit`, so that no further run begins."""
    from lmc.cli.progress import Display
    from lmc.training.run import train

    with stop_requests() as stop:
        try:
            result = train(config, [Display()], stop, end_stalled_run, ["lmc", *sys.argv[1:]])
        except Exception as error:
            if not stop():
                raise
            log.error("error: %s", error)
            raise SystemExit(128 + stop()) from None
    if number := result.signal or stop():  # a signal may come while a finished run is being saved
        log.info("Stopped and saved at step %d. The same command resumes.", result.step)
        raise SystemExit(128 + number)
