"""lmc prepare: tokenise ahead of time, into shards that `--dataset tokens` trains on."""

import argparse
import logging
import shlex
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from lmc import plugins
from lmc.cli.arguments import parse_run
from lmc.config import Config
from lmc.errors import RunError, UserError, import_extra
from lmc.escapes import spelt_out

if TYPE_CHECKING:
    from lmc.data.tokens.manifest import Manifest

log = logging.getLogger(__name__)

LOOK_SECONDS, QUIET_SECONDS = 1, 60  # between looks at the receipts, and at most between lines in a log


def _flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", help="the folder for the shards; also gs:// or s3://")
    add("--workers", type=int, metavar="N", help="tasks at a time, each on one core; default as many as fit")
    add("--executor", choices=["local", "slurm", "ray"], default="local", help="where the tasks run [local]")
    add("--sbatch", action="append", default=[], metavar="OPTION", help="for Slurm, as in --sbatch=--partition=cpu")
    add("--valid-share", type=float, metavar="SHARE", help="of the records, to validate where no split does [0.1]")


def run(argv: list[str]) -> int:
    config, args = parse_run(argv, "prepare", _flags)
    if not args.out:
        raise UserError("Give --out, the folder for the shards.")
    if args.workers is not None and args.workers < 1:
        raise UserError("--workers must be 1 or more.")
    if args.valid_share is not None and not 0 < args.valid_share <= 0.5:
        raise UserError("--valid-share must be above 0, and at most 0.5.")
    if args.sbatch and args.executor != "slurm":
        raise UserError("--sbatch needs --executor slurm.")
    if config.objective != Config().objective and plugins.find("objective", config.objective.name).pairs:
        raise UserError("Shards cannot hold the preference pairs that this objective needs: train on the records.")
    execute = _executor(args.executor, args.sbatch)
    from lmc.data.preparing.job import Job

    tokenizer = None
    if config.init.base or config.init.fork or config.objective.teacher:
        from lmc.training.dry_run import with_models

        config, tokenizer = with_models(config)
    job = Job(config.data, config.model, tokenizer, args.out, args.valid_share)
    missing, total = job.missing(), len(job.tasks)
    log.info("%d of %d tasks are to do.", len(missing), total)
    workers = args.workers or config.data.workers
    with _progress(job.done, total):
        manifest = job.run(missing, args.plugin, partial(execute, workers=workers))
    print(*map(spelt_out, _table(manifest)), sep="\n")
    log.info("To train on them: %s", shlex.join(["--dataset", "tokens", "--data-path", job.out]))
    return 0


def _executor(name: str, sbatch: list[str]) -> Callable[..., None]:
    if name == "local":
        from lmc.data.preparing.executors import run_locally

        return run_locally
    import_extra("datatrove", "prepare" if name == "slurm" else "ray")
    from lmc.data.preparing.clusters import run_on_ray, run_on_slurm

    options = dict(option.lstrip("-").partition("=")[::2] for option in sbatch)
    return partial(run_on_slurm, options=options) if name == "slurm" else run_on_ray


@contextmanager
def _progress(count: Callable[[], int], total: int) -> Iterator[None]:
    """A bar on a terminal, and plain lines in a log. Workers may be anywhere, so it counts their receipts."""
    from rich import progress as bars
    from rich.console import Console

    console, ended = Console(stderr=True), threading.Event()
    columns = bars.BarColumn(None), bars.MofNCompleteColumn(), bars.TextColumn("tasks"), bars.TimeRemainingColumn()
    bar = bars.Progress(*columns, console=console, expand=True, transient=True, speed_estimate_period=3600)
    task = bar.add_task("", total=total)

    def follow() -> None:
        # Listing a bucket's receipts takes a request for each thousand.
        while not ended.wait(LOOK_SECONDS + total / 1000 if console.is_interactive else QUIET_SECONDS):
            with suppress(UserError, RunError):
                bar.update(task, completed=(done := count()))
                if not console.is_interactive:
                    log.info("%d of %d tasks are done.", done, total)

    if console.is_interactive:
        bar.start()
    threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        if console.is_interactive:
            bar.stop()


def _table(manifest: "Manifest") -> Iterator[str]:
    from lmc.data.preparing.job import report

    yield f"{'split':6}{'shards':>8}{'records':>16}{'tokens':>20}{'trained':>20}"
    reports = [report(name, split) for name, split in manifest.splits.items()]
    for own, split in zip(reports, manifest.splits.values(), strict=True):
        records = sum(shard.documents for shard in split.shards)
        counts = f"{len(split.shards):>8,}{f'{records:,}' if records else '':>16}{own.tokens:>20,}"
        yield f"{own.split:6}{counts}{'all' if own.trained is None else f'{own.trained:,}':>20}"
    yield ""
    for own in reports:
        yield from own.lines()
