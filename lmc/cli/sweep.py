"""lmc sweep: train a grid of runs, each in its own folder."""

import argparse
import dataclasses
import gc
import logging
import os
import shlex
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from lmc.cli import slurm
from lmc.cli.arguments import parse_run, parse_with_options, run_parser
from lmc.cli.main import say, show
from lmc.cli.runs import add_formats, report
from lmc.cli.series import train_one
from lmc.cli.signals import stop_requests
from lmc.config import Config
from lmc.config.grid import Point, grid
from lmc.config.identity import digest
from lmc.config.megatron import FLAGS
from lmc.config.unused_flags import AS_FLAGS, DROPPABLE
from lmc.config.values import typed
from lmc.errors import RunError, TransientError, UserError, is_out_of_memory

if TYPE_CHECKING:
    from etils import epath

    from lmc.training.summary import Summary

log = logging.getLogger(__name__)

RUNS_BETWEEN_CLEARS = 8  # compiled programs pile up, though the next run can use many of them


def _flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--sweep", action="append", default=[], metavar="KEY=A,B,C", help="an option and its values; repeat for a grid")
    add("--out", metavar="DIR", help="holds a folder for each run; default one under artifacts/, named by the command")
    add("--slurm", metavar="FILE", help="train nothing, and write a script for sbatch with a task for each point")
    add("--sbatch", action="append", default=[], metavar="OPTION", help="for it, as in --sbatch=--gpus-per-node=1")
    add("--point", type=int, metavar="N", help="train only this point of the grid, counted from 0")
    add_formats(parser)


def run(argv: list[str]) -> int:
    args, flags = parse_with_options(run_parser("sweep", _flags), argv, [*Config.model_fields, *FLAGS])
    if not args.sweep:
        raise UserError("Give --sweep KEY=A,B,C, such as --sweep seed=0,1,2. One run alone is for lmc train.")
    if args.out and "run.save_dir" in flags:
        raise UserError("--out names the sweep's folder, and --model-save-dir a place to make one: give only one.")
    if args.sbatch and not args.slurm:
        raise UserError("--sbatch needs --slurm FILE.")
    if args.slurm and (args.json or args.csv or args.point is not None):
        raise UserError("--slurm trains nothing, so --point, --json and --csv do not apply.")
    points = {point.name: point for point in grid(args.sweep, flags)}
    if args.point is not None and not 0 <= args.point < len(points):
        raise UserError(f"--point must be from 0 to {len(points) - 1}; got {args.point}.")
    with _each_message_once():
        configs = {name: _config(argv, point) for name, point in points.items()}
    swept = sorted(next(iter(points.values())).options)
    _check(configs, swept, flags)

    from lmc.weights.storage import exists, locate, reading

    out = locate(args.out or _default_out(list(configs.values()), args.files, swept, flags))
    with reading(out):
        if os.path.isfile(out) or (exists(out / "config.yaml") and exists(out / "checkpoints")):
            raise UserError(f"--out: {out} is a file or a run. Give the sweep a folder of its own.")
    if args.slurm:
        return _write_array(argv, args, out, len(points))
    wanted = points if args.point is None else dict([list(points.items())[args.point]])
    with stop_requests():  # between runs there is nothing to save
        runs, status = _train(configs, wanted, out)
    report(runs, args)
    return status


@contextmanager
def _each_message_once() -> Iterator[None]:
    """The points of a grid give rise to the same remarks."""
    said = set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(said)
        said.add(record.getMessage())
        return len(said) > before

    [handler] = logging.getLogger("lmc").handlers
    handler.addFilter(is_new)
    try:
        yield
    finally:
        handler.removeFilter(is_new)


def _config(argv: list[str], point: Point) -> Config:
    try:
        return parse_run([*argv, *point.words], "sweep", _flags)[0]
    except UserError as error:
        raise UserError(f"{point.name}: {error}") from None


def _check(configs: Mapping[str, Config], swept: list[str], flags: Mapping[str, Any]) -> None:
    if "run.dir" in flags or {"run.dir", "run.save_dir"} & set(swept):
        raise UserError("A sweep names its runs' folders itself: give --out DIR, and no --run-dir.")
    if any(config.run.fresh for config in configs.values()):
        raise UserError("--fresh would start every run again whenever the sweep resumes. Give another --out.")
    if any(config.hosts != Config().hosts for config in configs.values()):
        raise UserError("Each run of a sweep has one host, so hosts.* and --distributed do not apply. See --slurm.")
    outputs = [config.adapter.output for config in configs.values() if config.adapter.output]
    if len(set(outputs)) < len(outputs):
        raise UserError("adapter.output would be one folder for several runs. Leave it out, and use lmc export.")


def _default_out(configs: list[Config], files: list[str], swept: list[str], flags: Mapping[str, Any]) -> str:
    """More values for the same axes find the same folder, and so does another cadence, mesh or unused flag."""
    config, used = configs[0], {name for config in configs for name in config.flat(given=True)}
    # A flag counts if a further value of an axis could put it to use.
    used |= {name for name, deciders in DROPPABLE.items() if any(axis.startswith(deciders) for axis in swept)}
    ignored = {AS_FLAGS, *flags.get(AS_FLAGS, {}).keys() - used}
    base = {
        name: typed(name, value)
        for name, value in flags.items()
        if name not in ignored and not name.startswith(("run.", "wandb.", "mesh."))
    }
    axes = "-".join(option.rpartition(".")[2] for option in swept)[:100]
    return os.path.join(config.run.save_dir, f"sweep-{axes}-{digest(base, [*files, *swept, config.run.restore])}")


def _write_array(argv: list[str], args: argparse.Namespace, out: "epath.Path", tasks: int) -> int:
    from lmc.weights.storage import locate, write_file, writing

    own = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--slurm", "--sbatch", "--out"):
        own.add_argument(flag)
    command = shlex.join([sys.executable, "-m", "lmc", "sweep", *own.parse_known_args(argv)[1], f"--out={out}"])
    script = slurm.array_script(f'{command} --point="$SLURM_ARRAY_TASK_ID"', tasks, str(out), args.sbatch)
    with writing(args.slurm, UserError):
        write_file(locate(args.slurm), os.fsencode(script))
    show(f"Wrote an array of {tasks} tasks. Submit it with: sbatch {shlex.quote(args.slurm)}")
    show(f"Follow it with: lmc runs {shlex.quote(str(out))}")
    return 0


def _train(
    configs: Mapping[str, Config], wanted: Mapping[str, Point], out: "epath.Path"
) -> tuple[list["Summary"], int]:
    """The runs as they stand at the end, and the exit status."""
    import jax

    from lmc.training.summary import summarise
    from lmc.training.sweep import plan_sweep
    from lmc.weights.storage import locate

    with _each_message_once():
        tasks = plan_sweep(configs, out, wanted)
    left = [name for name, task in tasks.items() if not task.done]
    log.info("Sweep in %s: %d of %d to train.", out, len(left), len(tasks))
    failures, statuses = {}, set()
    for number, name in enumerate(left, 1):
        log.info("\nRun %d of %d: %s", number, len(left), name)
        try:
            train_one(tasks[name].config)
        except Exception as error:
            failures[name] = _note(error, locate(str(tasks[name].config.run.dir)), wanted[name])
            statuses.add(TransientError.status if isinstance(error, TransientError) else 1)
        if number % RUNS_BETWEEN_CLEARS == 0:
            jax.clear_caches()
        gc.collect()  # or the last run's arrays could still fill the devices
    runs = []
    for name, task in tasks.items():
        summary = summarise(locate(str(task.config.run.dir)))
        if name in failures and summary.status != "running":
            summary = dataclasses.replace(summary, **failures[name])
        elif name not in failures and summary.status != "finished":
            statuses.add(1)
        runs.append(summary)
    say("")
    return runs, max(statuses, default=0)  # 75 wins, since running it again would then get further


def _note(error: Exception, folder: "epath.Path", point: Point) -> dict[str, Any]:
    """Report a run's failure. One that came before the run had a folder is recorded too, for `lmc runs`."""
    from lmc.weights.run_status import describe_failure, note_failure
    from lmc.weights.storage import exists, writing

    failure = describe_failure(error)
    if not (isinstance(error, UserError | RunError) or is_out_of_memory(error)):
        say("".join(traceback.format_exception(error)).rstrip())
    say(f"error: {failure['error']}")
    with suppress(TransientError), writing(folder):
        if not exists(folder / "config.yaml"):
            note_failure(folder, error, point.options)
    return failure
