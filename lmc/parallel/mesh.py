"""Arranging devices into a mesh, checking a run's sizes against it, and placing rows on it."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh

from lmc.batch import Batch
from lmc.config import Config, MeshConfig
from lmc.errors import UserError
from lmc.parallel.axes import MESH_AXES, ROW_AXES, SEQUENCE_PARALLEL, batch_sharding

log = logging.getLogger(__name__)

Split = tuple[str, int, dict[str, int]]  # an option, its size, and the factors that must divide it


def mesh_shape(config: MeshConfig, count: int) -> dict[str, int]:
    """The size of each axis on `count` devices. Unless it is given, `data` takes those that the others leave."""
    if config.sequence_parallel and config.tensor == 1:
        raise UserError("mesh.sequence_parallel splits tokens over the tensor axis: it needs mesh.tensor above 1")
    if config.microbatches and config.stage == 1:
        raise UserError("mesh.microbatches feeds a pipeline: it needs mesh.stage above 1. See also optim.accumulate")
    shape = {name: getattr(config, name) or 1 for name in MESH_AXES}
    if config.shrink:
        shape = _shrunk(shape, count)
    needed = math.prod(shape.values())
    if needed > count:
        raise UserError(
            f"{_product(shape)} needs {needed} devices, but JAX finds {count}. Shrink the mesh, or set "
            f"JAX_NUM_CPU_DEVICES={needed} to try it on simulated devices"
        )
    if config.data is None:
        if count % needed:
            below = max(size for size in range(1, needed) if count % size == 0)
            above = min(size for size in range(needed, count + 1) if count % size == 0)
            raise UserError(
                f"{_product(shape)} does not divide the {count} devices. Nearest products that do: {below} or {above}"
            )
        shape["data"] = count // needed
    return shape | ({SEQUENCE_PARALLEL: 1} if config.sequence_parallel else {})


def _shrunk(shape: dict[str, int], count: int) -> dict[str, int]:
    """`expert` and then `fsdp` keep as much of their size as divides the devices that the other axes leave."""
    shrunk = shape | {"expert": 1, "fsdp": 1}
    for name in ("expert", "fsdp"):
        left = max(1, count // math.prod(shrunk.values()))
        shrunk[name] = math.gcd(shape[name], left)
    return shrunk


def build_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh of all six axes. With `mesh.data` given, a single process may leave devices out."""
    devices = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
    shape = mesh_shape(config, len(devices))
    used = math.prod(shape.values())
    if used < len(devices):
        if devices[0].process_index != devices[-1].process_index:
            raise UserError(f"The mesh has {used} of the job's {len(devices)} devices: leave mesh.data unset")
        log.info("The mesh uses %d of %d devices, because mesh.data is given", used, len(devices))
    return Mesh(arrange(devices[:used], tuple(shape.values())), tuple(shape))


def arrange(devices: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    """Put the inner axes on the fastest links. Only the first axis, `data`, crosses between TPU slices."""
    if devices[0].platform != "tpu":
        return np.array(devices).reshape(shape)
    slices: dict[int, list[Any]] = {}
    for device in devices:
        slices.setdefault(getattr(device, "slice_index", 0), []).append(device)
    if shape[0] % len(slices):
        raise UserError(
            f"Only mesh.data may cross between the {len(slices)} slices, but it is {shape[0]}. The product of the "
            f"other axes must divide the {len(devices) // len(slices)} devices of one slice"
        )
    inner = (shape[0] // len(slices), *shape[1:])
    return np.concatenate(
        [mesh_utils.create_device_mesh(inner, part, allow_split_physical_axes=True) for part in slices.values()]
    )


def describe_mesh(mesh: Mesh | AbstractMesh) -> str:
    """The axes with several devices, such as "data 2 x tensor 4"."""
    sizes = " x ".join(f"{name} {size}" for name, size in mesh.shape.items() if size > 1) or "one device"
    return sizes + (", sequence parallel" if SEQUENCE_PARALLEL in mesh.shape else "")


def check_mesh(config: Config, mesh: Mesh | AbstractMesh, model_known: bool = True) -> None:
    """Refuse a run with sizes that the mesh cannot split evenly, naming all of them at once.

    The model is not known until a base has supplied its sizes.
    """
    model = config.model
    if model_known and mesh.shape["expert"] > 1 and not model.moe_layers:
        raise UserError("mesh.expert splits routed experts, but the model has none: use mesh.fsdp instead")
    if model_known and mesh.shape["stage"] > model.layers:
        raise UserError(f"mesh.stage ({mesh.shape['stage']}) exceeds model.layers ({model.layers})")
    check_splits(config, mesh, model_known)


def check_splits(config: Config, mesh: Mesh | AbstractMesh, model_known: bool = True) -> None:
    problems = []
    for name, size, factors in _splits(config, mesh, model_known):
        multiple = math.prod(factors.values())
        if size % multiple:
            below = size - size % multiple
            nearest = " or ".join(str(value) for value in (below, below + multiple) if value)
            names = " x ".join(f"{factor} {value}" for factor, value in factors.items() if value > 1)
            problems.append(f"{name} is {size}, which does not divide by {multiple} ({names}); {nearest} would")
    if problems:
        raise UserError(f"The mesh ({describe_mesh(mesh)}) does not suit this run: " + ". ".join(problems))


def _splits(config: Config, mesh: Mesh | AbstractMesh, model_known: bool) -> Iterator[Split]:
    """The vocabulary may be any size."""

    def axes(*names: str) -> dict[str, int]:
        return {f"mesh.{name}": mesh.shape[name] for name in names}

    data, model = config.data, config.model
    rows = axes(*ROW_AXES) | {"optim.accumulate": config.optim.accumulate}
    if config.mesh.microbatches:
        stages = rows.pop("mesh.stage")
        rows["mesh.microbatches"] = config.mesh.microbatches
        yield "mesh.microbatches", config.mesh.microbatches, {"mesh.stage": stages}
    yield "data.batch_size", data.batch_size, rows
    if data.eval_batch_size:
        yield "data.eval_batch_size", data.eval_batch_size, axes(*ROW_AXES)

    tokens = axes("context", "tensor") if SEQUENCE_PARALLEL in mesh.shape else axes("context")
    if mesh.shape["context"] > 1 and math.prod(tokens.values()) % (2 * mesh.shape["context"]):
        tokens["pieces per device"] = 2
    plus = " plus data.context" if data.context else ""
    yield f"data.length{plus}", data.row_length, tokens
    if data.eval_length:
        yield f"data.eval_length{plus}", data.eval_row_length, tokens
    if not model_known:
        return
    yield "model.heads", model.heads, axes("tensor")
    if model.kv_heads:
        yield "model.kv_heads", model.kv_heads, axes("tensor")
    if len(model.moe_layers) < model.layers or not model.moe.expert_width:
        yield "model.ffn_width", model.ffn_width, axes("tensor")
    if model.moe_layers:
        yield "model.moe.experts", model.moe.experts, axes("expert")
        if model.moe.expert_width:
            yield "model.moe.expert_width", model.moe.expert_width, axes("tensor")


def row_multiple(mesh: Mesh | AbstractMesh) -> int:
    """What the number of rows in any batch must divide by."""
    return math.prod(mesh.shape[name] for name in ROW_AXES)


def rows_for(mesh: Mesh, rows: int) -> int:
    """A batch size, rounded up to one that the mesh can split."""
    return rows + -rows % row_multiple(mesh)


def local_rows(mesh: Mesh, batch_size: int) -> list[int]:
    """The rows of a global batch that this host's devices hold, in order."""
    slices = batch_sharding(mesh).addressable_devices_indices_map((batch_size,))
    return sorted({row for index in slices.values() for row in range(batch_size)[index[0]]})  # type: ignore[index]


def is_one_cpu(mesh: Mesh) -> bool:
    """Whether this host's part of the mesh is its CPU, undivided."""
    return [device.platform for device in mesh.local_devices] == ["cpu"]


def to_devices(batch: Batch, mesh: Mesh) -> Batch:
    """Turn this host's `local_rows` into its part of a global batch."""
    sharding = batch_sharding(mesh)
    if sharding.is_fully_addressable:
        batch = jax.device_put(batch, sharding)
    else:
        batch = jax.tree.map(lambda rows: jax.make_array_from_process_local_data(sharding, rows), batch)
    # A program whose inputs are still being copied would be left to another thread, and lose the heap's kept pages.
    return jax.block_until_ready(batch) if is_one_cpu(mesh) else batch


def _product(shape: dict[str, int]) -> str:
    return " x ".join(f"mesh.{name} {size}" for name, size in shape.items() if size > 1)
