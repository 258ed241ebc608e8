"""What the launchers share: their arguments, their checks, and where a run's checkpoints appear."""

import argparse
import os
import sys
from collections.abc import Sequence

from lmc.cli.arguments import parse_run
from lmc.config import Config
from lmc.errors import UserError


def parse_launch(parser: argparse.ArgumentParser, argv: Sequence[str]) -> tuple[Config, argparse.Namespace]:
    """A launcher's arguments, whose `train` is checked before any machine is asked for. `files` are the YAML in it."""
    parser.add_argument(
        "--max-restarts", type=int, default=3, metavar="N", help="give up after N in a row reach no new checkpoint"
    )
    parser.add_argument("--dry-run", action="store_true", help="print what would run, and run nothing")
    parser.add_argument("train", nargs="+", help="after --, the arguments of lmc train")
    args = parser.parse_args(argv)
    args.train.append("--distributed")  # before the check, since other options of hosts need it
    try:
        config, given = parse_run(args.train, "train")
    except UserError as error:
        parser.error(str(error))
    if config.run.fresh:
        parser.error("--fresh would start again after every preemption. Use a new --run-dir.")
    if args.max_restarts < 0:
        parser.error("--max-restarts must be 0 or more.")
    args.files = [name for name in given.files if os.path.isfile(name)]
    return config, args


def check_devices(parser: argparse.ArgumentParser, config: Config, count: int) -> None:
    """Refuse a run that `count` devices cannot serve, or that would leave some of them idle."""
    from jax.sharding import AbstractMesh

    from lmc.parallel.mesh import check_mesh, describe_mesh, mesh_shape

    try:
        shape = mesh_shape(config.mesh, count)
        mesh = AbstractMesh(tuple(shape.values()), tuple(shape))
        if mesh.size < count:
            raise UserError(f"The mesh has only {mesh.size} of them: leave mesh.data unset")
        # A base has the model's sizes, and may exist only on the job's machines.
        check_mesh(config, mesh, model_known=not config.init.base)
    except UserError as error:
        parser.error(f"The job would have {count} device{'s' * (count > 1)}. {error}")
    print(f"Devices: {describe_mesh(mesh)}", file=sys.stderr)


def checkpoint_pattern(config: Config) -> tuple[str, str]:
    """A folder, and a pattern that matches the run's finished checkpoints in it.

    The default folder's name depends on the data, so without `run.dir` it matches those of any run in `run.save_dir`.
    """
    pattern = "checkpoints/*/checkpoint.json"
    return (config.run.dir, pattern) if config.run.dir else (config.run.save_dir, f"*/{pattern}")
