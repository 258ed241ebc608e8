"""Running a job's tasks through datatrove: as a Slurm array, or on a Ray cluster."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

from datatrove.executor import RayPipelineExecutor, SlurmPipelineExecutor
from loguru import logger

from lmc.data.preparing.executors import Step
from lmc.errors import RunError, UserError, import_extra

ARRAY = 1000  # jobs in a Slurm array, which by default may have no more
logger.disable("datatrove")  # It logs some lines for each task.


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
