"""Submit `lmc train` to Slurm as a job that goes on after preemption, a lost node or its time limit.

python tools/launch_slurm.py --nodes 2 --gpus-per-node 8 --sbatch=--partition=gpu -- RECIPE --run-dir runs/a
"""

import argparse
import shlex
import subprocess
import sys

from lmc.cli.arguments import parse_launch

# Slurm requeues a preempted job by itself, and signals this shell when it does, as it also does on scancel. The
# warning before the time limit reaches only the tasks. The trap keeps the shell alive while they save.
BODY = """
trap 'ended_by_slurm=1' TERM
srun --wait=60 {command}
status=$?
if [ -z "$ended_by_slurm" ] && [ $status -gt 130 ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {restarts} ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


def script(args: argparse.Namespace) -> str:
    options = [
        f"--job-name={shlex.quote(args.name)}",
        f"--nodes={args.nodes}",
        f"--ntasks-per-node={args.gpus_per_node or 1}",  # under Slurm, JAX gives each process one GPU
        *([f"--gpus-per-node={args.gpus_per_node}"] if args.gpus_per_node else []),
        f"--time={args.time}",
        f"--signal=TERM@{args.grace}",
        "--requeue",
        "--open-mode=append",
        *args.sbatch,
    ]
    command = shlex.join([sys.executable, "-m", "lmc", "train", *args.train, "--distributed"])
    header = "".join(f"#SBATCH {option}\n" for option in options)
    return "#!/bin/bash\n" + header + BODY.format(command=command, restarts=args.max_restarts)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--name", default="lmc", help="the job's name")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--gpus-per-node", type=int, default=0, help="0 runs one CPU process on each node")
    parser.add_argument("--time", default="24:00:00", help="limit of each attempt")
    parser.add_argument("--grace", type=int, default=300, help="seconds before the limit at which to save")
    parser.add_argument("--sbatch", action="append", default=[], metavar="OPTION", help="as --sbatch=--partition=gpu")
    _, args = parse_launch(parser, argv)
    if args.dry_run:
        print(script(args), end="")
        return 0
    try:
        return subprocess.run(["sbatch"], input=script(args), text=True).returncode
    except FileNotFoundError:
        parser.error("sbatch was not found. Run this on a login node, or use --dry-run.")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
