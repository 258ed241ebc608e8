"""Running a job's tasks on datatrove: in local processes, as a Slurm array, or on a Ray cluster."""

import json
import os
import pickle
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import multiprocess.util
from datatrove.executor import LocalPipelineExecutor, RayPipelineExecutor, SlurmPipelineExecutor
from loguru import logger
from loky import cpu_count

from lmc.data.preparing.worker import Orders, Worker
from lmc.data.tokens.storage import listing, write
from lmc.errors import RunError, UserError, import_extra

ARRAY = 1000  # jobs in a Slurm array, which by default may have no more
logger.disable("datatrove")  # It logs some lines for each task. Workers import this file before they begin.


class Step:
    """The pipeline's only step. A fault is left in the folder `faults`, since not every executor would hand it back."""

    def __init__(self, orders: Orders, numbers: Sequence[int], faults: str) -> None:
        # datatrove copies the step for each task, which takes no time if it is one string.
        self.out, self.faults, self.packed = orders.out, faults, pickle.dumps((orders, numbers, faults))

    def __call__(self, data: None, rank: int, world_size: int) -> None:
        _end_with_parent()
        if listing(f"{self.out}/{self.faults}"):
            return
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A worker has one core.
        try:
            worker, numbers = _unpacked(self.packed)
            worker.run(numbers[rank])
        except Exception as error:
            known = isinstance(error, UserError | RunError)
            fault = [getattr(error, "status", 1), str(error)] if known else [1, traceback.format_exc()]
            write(self.out, f"{self.faults}/{rank:06d}", json.dumps(fault).encode())


@lru_cache(maxsize=1)
def _unpacked(packed: bytes) -> tuple[Worker, Sequence[int]]:
    """A process makes its worker once for each attempt."""
    orders, numbers, _ = pickle.loads(packed)
    return Worker(orders), numbers


@cache
def _end_with_parent(*_: object) -> None:
    """A command that is killed cannot stop its workers, nor the process that holds their queue."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    if parent := multiprocess.parent_process():
        threading.Thread(target=watch, args=[parent], daemon=True).start()


def run_locally(step: Step, tasks: int, workers: int | None) -> None:
    multiprocess.util.register_after_fork(step, _end_with_parent)
    with tempfile.TemporaryDirectory() as logs:
        LocalPipelineExecutor([step], tasks, min(workers or cpu_count(), tasks), logs, start_method="spawn").run()


class _WaitingSlurm(SlurmPipelineExecutor):
    def launch_merge_stats(self) -> None:
        """The receipts have the counts."""

    def get_sbatch_args(self, max_array: int = 1) -> dict[str, Any]:
        return {name: value for name, value in super().get_sbatch_args(max_array).items() if value is not None}


def run_on_slurm(step: Step, tasks: int, workers: int | None, options: Mapping[str, str]) -> None:
    """The job's script and logs lie in the working folder, which the nodes must see, and stay there if it fails."""
    if not shutil.which("sbatch"):
        raise UserError("--executor slurm needs Slurm's sbatch, which is not on the path")
    logs = tempfile.mkdtemp(prefix=".lmc-prepare-", dir=os.getcwd())
    executor = _WaitingSlurm(
        [step],
        tasks,
        time=None,
        partition=None,
        qos=None,
        workers=workers or -1,
        job_name="lmc-prepare",
        env_command=f'export PATH={shlex.quote(os.path.dirname(sys.executable))}:"$PATH"',
        sbatch_args={"wait": "", **options},
        logging_dir=logs,
        tasks_per_job=-(-tasks // ARRAY),
        with_srun=False,
    )
    try:
        executor.launch_job()
    except subprocess.CalledProcessError as error:
        raise RunError(
            f"sbatch ended with status {error.returncode}. Its script and logs are in {logs}. The same command does "
            "what is missing"
        ) from None
    shutil.rmtree(logs, ignore_errors=True)


def run_on_ray(step: Step, tasks: int, workers: int | None) -> None:
    """It joins a cluster and never starts one, which would open ports that take any code from anyone."""
    ray = import_extra("ray", "ray")
    try:
        ray.init(os.environ.get("RAY_ADDRESS", "auto"), ignore_reinit_error=True, log_to_driver=False)
    except ConnectionError:
        raise UserError("--executor ray finds no cluster: set RAY_ADDRESS, or run it on one's node") from None
    workers = workers or max(1, int(ray.cluster_resources().get("CPU", 1)))
    RayPipelineExecutor([step], tasks, workers, logging_dir=f"{step.out}/{step.faults}-logs", mem_per_cpu_gb=1).run()
