"""Submit `lmc train` to Slurm as a job that goes on after preemption, a passing fault or its time limit.

python tools/launch_slurm.py --nodes 2 --gpus-per-node 8 --sbatch=--partition=gpu -- RECIPE --run-dir runs/a
"""

import argparse
import re
import shlex
import subprocess
import sys

from launching import check_devices, checkpoint_pattern, parse_launch

from lmc.config import Config
from lmc.errors import TransientError

CPUS_PER_TASK = 8  # Slurm's own default is one, for the compiler, NCCL, the loader and the tokenizer together
GIB_PER_TASK = 48  # a save copies a device's share of the state to the host
LIST_CHECKPOINTS = (  # whether on a disk or in a bucket
    "import glob, sys; from lmc.weights.storage import locate; "
    "sys.stdout.writelines(f'{path}\\n' for path in locate(glob.escape(sys.argv[1])).glob(sys.argv[2]))"
)

# Slurm requeues a preempted job by itself, and signals this shell when it does, as it also does on scancel. The
# warning before the time limit reaches only the tasks. The trap keeps the shell alive while they save.
# Some versions of srun do not inherit --cpus-per-task.
# A requeued job keeps its number, and so finds its tally: the restarts in a row, and the checkpoints that they saw.
BODY = """
trap 'ended_by_slurm=1' TERM
if [ -n "$SLURM_CPUS_PER_TASK" ]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi
srun --wait=60 {train}
status=$?
if [ -n "$ended_by_slurm" ]; then exit $status; fi

tally=".lmc-restarts-$SLURM_JOB_ID"
if [ $status -eq {transient} ] || [ $status -gt 130 ]; then
    checkpoints=$({list_checkpoints})
    restarts=0
    if [ -f "$tally" ] && ! grep -qvxFf "$tally" <<< "$checkpoints"; then restarts=$(head -n 1 "$tally"); fi
    if [ "$restarts" -lt {max_restarts} ]; then
        printf '%s\\n' $((restarts + 1)) "" "$checkpoints" > "$tally" && scontrol requeue "$SLURM_JOB_ID"
        exit $status
    fi
    echo "Giving up: $restarts restarts in a row reached no new checkpoint." >&2
fi
rm -f "$tally"
exit $status
"""


def resources(tasks: int, given: list[str]) -> list[str]:
    """The CPUs and memory of a node, unless the user asks for them: sbatch refuses two ways of saying so."""
    names = {name for option in given for name in re.findall(r"(?<!\S)(--[\w-]+|-c)", option)}
    options = []
    if not names & {"-c", "--cpus-per-task", "--cpus-per-gpu"}:
        options.append(f"--cpus-per-task={CPUS_PER_TASK}")
    if not names & {"--mem", "--mem-per-cpu", "--mem-per-gpu"}:
        options.append(f"--mem={GIB_PER_TASK * tasks}G")
    return options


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
    body = BODY.format(
        train=shlex.join([sys.executable, "-m", "lmc", "train", *args.train, "--distributed"]),
        list_checkpoints=shlex.join([sys.executable, "-c", LIST_CHECKPOINTS, *checkpoint_pattern(config)]),
        transient=TransientError.status,
        max_restarts=args.max_restarts,
    )
    return "#!/bin/bash\n" + "".join(f"#SBATCH {option}\n" for option in options) + body


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--name", default="lmc", help="the job's name")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--gpus-per-node", type=int, default=0, help="0 runs one CPU process on each node")
    parser.add_argument("--time", default="24:00:00", help="limit of each attempt")
    parser.add_argument("--grace", type=int, default=300, help="seconds before the limit at which to save")
    parser.add_argument("--sbatch", action="append", default=[], metavar="OPTION", help="as --sbatch=--partition=gpu")
    config, args = parse_launch(parser, argv)
    if args.nodes < 1 or args.gpus_per_node < 0:
        parser.error("--nodes must be 1 or more, and --gpus-per-node 0 or more.")
    check_devices(parser, config, args.nodes * (args.gpus_per_node or 1))
    if args.dry_run:
        print(script(config, args), end="")
        return 0
    try:
        return subprocess.run(["sbatch"], input=script(config, args), text=True).returncode
    except FileNotFoundError:
        parser.error("sbatch was not found. Run this on a login node, or use --dry-run.")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
