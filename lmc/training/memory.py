"""How much of one device's memory a step takes, and what to change if that is too much."""

import math
import os
import re
from collections import Counter
from typing import Any

import jax

from lmc.config import Config
from lmc.errors import UserError
from lmc.model.accounting import uses
from lmc.model.parameters import specs
from lmc.parallel.axes import RULES
from lmc.parallel.mesh import row_multiple
from lmc.parallel.topologies import card_of
from lmc.training.step import Trainer

UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
JAX_SHARE = 0.75  # of a GPU's memory, unless the command line or the user sets another


def bytes_per_device(trainer: Trainer) -> dict[str, int]:
    """Exact for what is stored, and an estimate for the activations. The compiler's working space comes on top."""
    state = trainer.abstract_state
    stored = {"weights": state.params, "gradients": state.trainable, "optimizer": state.opt_state} | state.beside
    activations = _activation_bytes(trainer) + _encoder_bytes(trainer)
    return {name: _stored_bytes(tree) for name, tree in stored.items()} | {"activations": activations}


def planned_slots(config: Config) -> dict[str, int]:
    """A row's slots: those that `data` fixes, or else those of one picture and one clip."""
    model, image = config.model, config.model.image
    fixed = {name: count for name in model.slot_tokens if (count := getattr(config.data, f"{name}_slots"))}
    usual = {"image": image.max_tiles + (image.thumbnail and image.max_tiles > 1), "audio": 1}
    return fixed or {name: count for name, count in usual.items() if name in model.slot_tokens}


def _stored_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _activation_bytes(trainer: Trainer) -> int:
    """The backward pass needs about the input and the output of every product in the decoder."""
    config, sizes = trainer.config, trainer.mesh.shape
    named = 0
    inputs: Counter[str] = Counter()
    outputs: Counter[str] = Counter()
    for name, spec in specs(trainer.model).items():
        if spec.role == "kernel" and name.startswith(("layers.", "mtp.")):
            layer, used = name.split(".")[1], uses(trainer.model, name, spec)[0]
            for values, dims in ((inputs, spec.inputs), (outputs, range(spec.inputs[-1] + 1, len(spec.shape)))):
                devices = math.prod(sizes[axis] for dim in dims for axis in RULES[spec.axes[dim]])
                size = used * math.prod(spec.shape[dim] for dim in dims) // devices
                values[layer] += size
                named += size * (_remat_name(name, values is outputs) in config.compute.remat_keep)
    # Recomputing keeps each layer's input, and rebuilds one layer at a time.
    layer_inputs = 1 if "input" in config.compute.remat_offload else config.model.layers
    recomputing = layer_inputs * config.model.width + max((inputs + outputs).values()) + named
    kept = {"none": (inputs + outputs).total(), "matmuls": recomputing + outputs.total(), "full": recomputing}
    tokens = _rows_per_device(trainer) * config.data.row_length // sizes["context"]
    return tokens * kept[config.compute.remat] * trainer.model.dtype.itemsize


def _remat_name(kernel: str, output: bool) -> str | None:
    """The name under which `compute.remat_keep` keeps a product's input or output."""
    path = kernel.split(".")
    sublayer, projection = path[2], path[-2]
    if sublayer == "attention" and projection == "out":
        return "out" if output else "attention"
    if output and sublayer == "attention":
        return "qkv"
    return "mlp" if output and sublayer == "ffn" and projection in ("up", "gate") else None


def _encoder_bytes(trainer: Trainer) -> int:
    """The same estimate for the encoders. A frozen one keeps nothing, and so holds one layer at a time."""
    config, sizes, values = trainer.config, trainer.mesh.shape, 0
    for name, slots in planned_slots(config).items():
        part = "audio" if name == "audio" else "image"
        built = trainer.model.encoders(name).items()
        for (prefix, module), encoder in zip(built, getattr(config.model, part).encoders, strict=True):
            inner = (4 * encoder.width + 2 * encoder.ffn_width) // sizes["tensor"]
            layer = 6 * encoder.width + inner
            kept = {"none": layer, "matmuls": 3 * encoder.width + inner // 2, "full": encoder.width}
            learns = any(key.startswith(prefix) for key in trainer.abstract_state.trainable)
            per_token = layer + learns * encoder.depth * kept[getattr(config.compute, f"remat_{part}")]
            values += slots * module.tokens * per_token
    return _rows_per_device(trainer) * values // sizes["context"] * trainer.model.dtype.itemsize


def _rows_per_device(trainer: Trainer) -> int:
    return trainer.config.data.batch_size // trainer.accumulation // row_multiple(trainer.mesh)


def capacity(device: Any) -> int | None:
    """The bytes that a program may use, where that is known."""
    if device.platform == "tpu":  # a device that is only described has no statistics
        return getattr(device, "device_memory_bytes_limit", None)
    if card := card_of(device):
        share = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
        return int(card.memory * float(share or JAX_SHARE))
    return (device.memory_stats() or {}).get("bytes_limit")


def check_room(trainer: Trainer) -> None:
    """Refuse a model whose weights and moments alone overflow a device. On a CPU, the system would kill the run."""
    state, device = trainer.abstract_state, trainer.mesh.local_devices[0]
    needed = _stored_bytes((state.params, state.opt_state, state.beside))
    if device.platform == "cpu":
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(trainer.mesh.local_devices)
    else:
        room = (device.memory_stats() or {}).get("bytes_limit", needed)
    if needed > room:
        raise UserError(
            f"The weights and the optimiser's state need {needed / 2**30:,.1f} GiB on each device, which has "
            f"{room / 2**30:,.1f}. Shrink the model, or slice it over more devices with --mesh.fsdp. See lmc plan."
        )


def peak_bytes(compiled: jax.stages.Compiled, device: Any) -> int:
    """The most that one device holds during a compiled program, arguments included."""
    usage: Any = compiled.memory_analysis()
    if device.platform == "tpu":
        return usage.peak_memory_in_bytes
    held = usage.argument_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
    return held + usage.temp_size_in_bytes


def refused_bytes(message: str) -> int | None:
    """What a program needs, from the message with which the TPU compiler refuses it."""
    found = re.search(r"(?:Used |\()(\d+(?:\.\d+)?)([KMGT])\b", message)
    return round(float(found[1]) * UNITS[found[2]]) if found else None


def advice(trainer: Trainer) -> tuple[str, ...]:
    """Changes that save memory and leave the results alone, those that shrink the larger part first."""
    config, sizes, rows = trainer.config, trainer.mesh.shape, _rows_per_device(trainer)
    working, stored = [], []
    if config.compute.remat != "full":
        working.append("--compute.remat full: recompute each layer, for up to a third more FLOPs")
    if config.compute.remat_keep:
        working.append("--compute.remat_offload for some of compute.remat_keep: keep those in the host's memory")
    if rows > 1 and not config.mesh.microbatches:
        factor = min(size for size in range(2, rows + 1) if rows % size == 0)
        working.append(f"--optim.rows_per_device {rows // factor}: run that many rows at a time, not {rows}")
    if rows == 1:
        working.append(
            f"--mesh.context {2 * sizes['context']} --optim.rows_per_device 1, halving mesh.data or mesh.fsdp: "
            "split each row"
        )
    if sizes["tensor"] > 1 and not config.mesh.sequence_parallel:
        working.append("--sequence-parallel: split the residual stream over the tensor axis too")
    if sizes["data"] > 1:
        stored.append(
            f"--mesh.fsdp {sizes['fsdp'] * sizes['data']} --mesh.data 1: slice the weights that {sizes['data']} "
            "replicas now each hold"
        )
    parts = bytes_per_device(trainer)
    changes = working + stored if 2 * parts["activations"] > sum(parts.values()) else stored + working
    return (*changes, "more devices, given to mesh.fsdp, or devices with more memory")
