"""Keeping a run's choice of kernels, so that a resume on the same kind of device computes the same bits."""

import json
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from lmc.config import ComputeConfig, Config
from lmc.data.opened import Data
from lmc.model import kernels
from lmc.parallel import hosts
from lmc.weights.run_folder import RunFolder
from lmc.weights.run_source import parse_ref
from lmc.weights.storage import reading, write_file, writing

SAMPLE_ROWS = 16
KernelRecord = dict[str, Any]  # the "setting" that the choice holds for, the "chosen" names by op, and the "trials"


def kernels_of_run(config: Config, mesh: Mesh, data: Data, teacher: bool = False) -> tuple[ComputeConfig, KernelRecord]:
    """The stored choice if it was made for this setting, and otherwise a new one. Every host must call this.

    A `teacher` only runs forwards, and its record lies within the model's.
    """
    usage, compute = replace(kernels.training_usage(config, mesh), training=not teacher), config.compute
    setting = {
        "device": mesh.devices.flat[0].device_kind,
        "jax": jax.__version__,
        "mesh": dict(mesh.shape),
        "rows": usage.rows,
        "dtype": compute.dtype,
        "wishes": {op: getattr(compute, op) for op in kernels.CANDIDATES},
    }
    record = hosts.on_leader(lambda: _stored(config, setting, teacher))
    if not record or not all(hosts.gather(kernels.installed(record["chosen"]))):
        usage = replace(usage, slots=data.slots("train"), segments=lambda: _first_segments(config, data))
        choice = kernels.compare_kernels(config, mesh, usage)
        record = {"setting": setting, "chosen": choice.names, "trials": [trial._asdict() for trial in choice.trials]}
    return kernels.announced(compute, record["chosen"]), record


def store(folder: RunFolder, record: KernelRecord) -> None:
    with writing(folder.kernels):
        write_file(folder.kernels, json.dumps(record, indent=1) + "\n")


def _stored(config: Config, setting: dict[str, Any], teacher: bool) -> KernelRecord | None:
    """The run's own record, or that of the run which it restores or forks. One that does not parse is made anew.

    A folder with no checkpoint may now be given to another model or other data, so its record does not count.
    """
    folders = [] if config.run.fresh else [RunFolder(str(config.run.dir))]
    folders += [parse_ref(ref)[0] for ref in (config.run.restore, config.init.fork) if ref]
    for folder in filter(RunFolder.steps, folders):
        with reading(folder.kernels), suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            record = json.loads(folder.kernels.read_bytes())
            record = record["teacher"] if teacher else record
            return record if record["setting"] == setting and record["chosen"] else None
    return None


def _first_segments(config: Config, data: Data) -> np.ndarray:
    with closing(data.train_batches(0, range(min(config.data.batch_size, SAMPLE_ROWS)))) as batches:
        return np.asarray(next(batches).segments)
