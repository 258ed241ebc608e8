"""lmc train: train a model, or resume its run."""

import logging
from typing import TYPE_CHECKING

from lmc.cli.arguments import parse_run
from lmc.cli.job import joined_job
from lmc.cli.main import printable, show
from lmc.cli.signals import end_stalled_run, stop_requests
from lmc.inference.grading import as_error

if TYPE_CHECKING:
    from lmc.training.run import Result

log = logging.getLogger(__name__)


def run(argv: list[str]) -> int:
    config, _ = parse_run(argv, "train")
    with joined_job(config.hosts) as leader:
        with stop_requests() as stop:
            from lmc.cli.progress import Display
            from lmc.training.run import train

            result = train(config, [Display()], stop, end_stalled_run, ["lmc", "train", *argv])
        if result.signal:
            caveat = ", without --fresh" if result.config.run.fresh else ""
            log.info("Stopped and saved at step %d. The same command resumes%s.", result.step, caveat)
            return 128 + result.signal
        if leader:
            _summarise(result)
    return 0


def _summarise(result: "Result") -> None:
    from lmc.data.report import counted

    folder = result.config.run.dir
    show(f"Finished at step {result.step}.")
    if result.best_step:
        capped = "capped " if result.config.run.eval_batches else ""
        why = f"{capped}valid loss {result.best_loss:.4f}"
        if name := result.config.answers.best:
            why = f"{name} {as_error(name, result.best_loss or 0):.2f}%"
        show(f"Best checkpoint: {folder}/checkpoints/{result.best_step} ({why})")
    else:
        show(f"Last checkpoint: {folder}/checkpoints/{result.step}")
    for split, score in result.scores.items():
        bpc = f", bpc {score.bpc:.4f}" if score.bpc is not None else ""
        counts = ", ".join([f"{score.tokens:,} tokens", *(counted(n, cause) for cause, n in score.left_out.items())])
        scope = f"all of {split}" if score.whole else f"part of {split} ({score.covers})"
        print(printable(f"On {scope}: loss {score.loss:.4f}, ppl {score.ppl:.5g}{bpc} ({counts})"))
    show(f"Curves: {folder}/curves.png")
    if output := result.config.adapter.output:
        show(f"Adapter: {output}")
    if result.sample is not None:
        prompt, chat = result.config.run.sample_prompt, result.config.data.chats
        print(printable(f"\nSample:\n{prompt}{chr(10) * chat}{result.sample}"))
