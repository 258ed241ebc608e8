"""Scripts for Slurm whose jobs go on after preemption, a passing fault or their time limit."""

import os
import re
import shlex
import sys

from lmc.errors import TransientError, UserError

TIME, GRACE_SECONDS, MAX_RESTARTS = "24:00:00", 300, 3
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
        printf '%s\\n' $((restarts + 1)) "" "$checkpoints" > "$tally" && scontrol requeue "{job}"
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


def header(options: list[str]) -> str:
    if any(not option.startswith("-") or not option.isprintable() for option in options):
        raise UserError("--sbatch takes one of sbatch's options, on one line, as in --sbatch=--partition=gpu.")
    return "#!/bin/bash\n" + "".join(f"#SBATCH {option}\n" for option in options)


def body(train: str, checkpoints: tuple[str, str], max_restarts: int, job: str = "$SLURM_JOB_ID") -> str:
    """`train` is quoted for the shell. `checkpoints` is a folder, and a pattern for the finished ones in it."""
    return BODY.format(
        train=train,
        list_checkpoints=shlex.join([sys.executable, "-c", LIST_CHECKPOINTS, *checkpoints]),
        transient=TransientError.status,
        max_restarts=max_restarts,
        job=job,
    )


def array_script(train: str, tasks: int, out: str, sbatch: list[str]) -> str:
    """Each task is one process, which uses all the devices that it is given. Of two like options, the later wins."""
    options = ["--job-name=lmc-sweep", f"--array=0-{tasks - 1}", "--nodes=1", "--ntasks=1", *resources(1, sbatch)]
    options += [f"--time={TIME}", f"--signal=TERM@{GRACE_SECONDS}", "--requeue", "--open-mode=append", *sbatch]
    job = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"  # one task's own number stands for the whole array
    restarting = body(train, (out, "*/checkpoints/*/checkpoint.json"), MAX_RESTARTS, job)
    return f"{header(options)}\ncd {shlex.quote(os.getcwd())} || exit 1{restarting}"
