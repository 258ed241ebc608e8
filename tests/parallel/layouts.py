"""Meshes by name, and trainers on them."""

import jax

from lmc.parallel.mesh import build_mesh, check_mesh
from lmc.training.step import Trainer
from tests.support import build, randomized, tiny_config

AXES = ("data", "stage", "fsdp", "expert", "context", "tensor")
EXTRAS = {
    "sequence": {"mesh.sequence_parallel": True},
    "accumulate": {"optim.accumulate": 2},
    "remat": {"compute.remat": "full"},
    "matmuls": {"compute.remat": "matmuls"},
    "microbatches": {"mesh.microbatches": 4},
    "batched": {"compute.experts": "batched"},
    "bfloat16": {"compute.dtype": "bfloat16"},
    "float16": {"compute.dtype": "float16"},
}


def options(layout):
    """The layout "fsdp tensor=4 remat" is fsdp 2, tensor 4 and rematerialisation, and "" is one device."""
    chosen = {"mesh.data": 1}
    for word in layout.split():
        name, _, size = word.partition("=")
        chosen |= EXTRAS.get(name) or {f"mesh.{name}": int(size or 2)}
    return chosen


def trainer_on(layout, *changes, build=build):
    config = tiny_config(*changes, options(layout))
    mesh = build_mesh(config.mesh)
    check_mesh(config, mesh)
    return Trainer(config, build(config), mesh)


def placed(trainer):
    """The same random weights on any mesh."""
    shardings = {name: leaf.sharding for name, leaf in trainer.abstract_state.params.items()}
    return jax.device_put(randomized(trainer.model), shardings)
