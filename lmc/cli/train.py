"""lmc train: train a model, or resume its run."""

import logging
from typing import TYPE_CHECKING

from lmc.cli.arguments import parse_run
from lmc.cli.process import tune
from lmc.cli.signals import one_of_many, stop_requests

if TYPE_CHECKING:
    from lmc.training.run import Result

log = logging.getLogger(__name__)


def run(argv: list[str]) -> int:
    config, _ = parse_run(argv, "train")
    tune()
    with one_of_many(config.hosts) as leader:
        with stop_requests() as stop:
            from lmc.cli.progress import Display
            from lmc.training.run import train

            result = train(config, [Display()], stop)
        if result.signal:
            log.info("Stopped and saved at step %d. The same command resumes%s.", result.step, _but(result))
            return 128 + result.signal
        if leader:
            _summarise(result)
        _deliver(result, leader)
    return 0


def _but(result: "Result") -> str:
    return ", without --fresh" if result.config.run.fresh else ""


def _summarise(result: "Result") -> None:
    folder = result.config.run.dir
    print(f"Finished at step {result.step}.")
    if result.best_step:
        capped = "capped " if result.config.run.eval_batches else ""
        print(f"Best checkpoint: {folder}/checkpoints/{result.best_step} ({capped}valid loss {result.best_loss:.4f})")
    else:
        print(f"Last checkpoint: {folder}/checkpoints/{result.step}")
    for split, score in result.scores.items():
        bpc = f", bpc {score.bpc:.4f}" if score.bpc is not None else ""
        print(f"On all of {split}: loss {score.loss:.4f}, ppl {score.ppl:.5g}{bpc} ({score.tokens:,} tokens)")
    print(f"Curves: {folder}/curves.png")


def _deliver(result: "Result", leader: bool) -> None:
    """What a finished run makes from `result.model` on request. Every host comes here; only the leader prints."""
