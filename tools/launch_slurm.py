"""Submit `lmc train` to Slurm as a job that goes on after preemption, a passing fault or its time limit.

python tools/launch_slurm.py --nodes 2 --gpus-per-node 8 --sbatch=--partition=gpu -- RECIPE --run-dir runs/a
"""

import argparse
import shlex
import subprocess
import sys

from launching import check_devices, checkpoint_pattern, parse_launch

from lmc.cli.slurm import GRACE_SECONDS, TIME, body, header, resources
from lmc.config import Config
from lmc.errors import UserError


def script(config: Config, args: argparse.Namespace) -> str:
    tasks = args.gpus_per_node or 1  # under Slurm, JAX gives each process one GPU
    options = [
        f"--job-name={shlex.quote(args.name)}",
        f"--nodes={args.nodes}",
        f"--ntasks-per-node={tasks}",
        *([f"--gpus-per-node={args.gpus_per_node}"] if args.gpus_per_node else []),
        *resources(tasks, args.sbatch),
        f"--time={args.time}",
        f"--signal=TERM@{args.grace}",
        "--requeue",
        "--open-mode=append",
        *args.sbatch,
    ]
    train = shlex.join([sys.executable, "-m", "lmc", "train", *args.train])
    return header(options) + body(train, checkpoint_pattern(config), args.max_restarts)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--name", default="lmc", help="the job's name")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--gpus-per-node", type=int, default=0, help="0 runs one CPU process on each node")
    parser.add_argument("--time", default=TIME, help="limit of each attempt")
    parser.add_argument("--grace", type=int, default=GRACE_SECONDS, help="seconds before the limit at which to save")
    parser.add_argument("--sbatch", action="append", default=[], metavar="OPTION", help="as --sbatch=--partition=gpu")
    config, args = parse_launch(parser, argv)
    if args.nodes < 1 or args.gpus_per_node < 0:
        parser.error("--nodes must be 1 or more, and --gpus-per-node 0 or more.")
    check_devices(parser, config, args.nodes * (args.gpus_per_node or 1))
    try:
        text = script(config, args)
    except UserError as error:
        parser.error(str(error))
    if args.dry_run:
        print(text, end="")
        return 0
    try:
        return subprocess.run(["sbatch"], input=text, text=True).returncode
    except FileNotFoundError:
        parser.error("sbatch was not found. Run this on a login node, or use --dry-run.")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
