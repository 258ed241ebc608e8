"""Any mesh computes what one device does, with dropout, the balance loss and bias balancing on."""

import functools
import itertools

import jax
import numpy as np
import pytest

from lmc.config import MeshConfig
from lmc.model.parameters import bind
from lmc.ops.loss import cross_entropy
from lmc.parallel.mesh import build_mesh, check_mesh, to_devices
from lmc.training.step import Trainer
from tests.support import LLAMA, MLA, MOE, build, random_batch, randomized, tiny_config

ADAPTED = {"init.base": "unused", "model.layers": 2, "compute.scan_layers": True}
MODELS = {
    "gpt2": {"model.positions": "learned", "compute.scan_layers": True},
    "llama": LLAMA | {"model.head_bias": True, "model.window": 5, "compute.scan_layers": True},
    "routed": MOE | MLA | {"model.gated_mlp": True, "compute.scan_layers": True},
    # The first layer is of another kind, and so stays outside a pipeline.
    "mixed": MOE | MLA | {"model.layers": 3, "model.moe.layers": (1, 2), "model.mla.layers": (1, 2)},
    "alternating": MOE | {"model.layers": 5, "model.moe.layers": (1, 3)},
    "deep": {"model.layers": 9, "compute.scan_layers": True},
    "lora": ADAPTED | MOE | {"adapter.kind": "lora", "adapter.rank": 2, "adapter.dropout": 0.1},
    "houlsby": ADAPTED | {"adapter.kind": "houlsby", "adapter.rank": 4, "adapter.dropout": 0.1},
    "ia3": ADAPTED | MLA | {"adapter.kind": "ia3"},
}
AXES = ("data", "stage", "fsdp", "expert", "context", "tensor")
EXTRAS = {
    "sequence": {"mesh.sequence_parallel": True},
    "accumulate": {"optim.accumulate": 2},
    "remat": {"compute.remat": "full"},
    "microbatches": {"mesh.microbatches": 4},
}


def options(layout):
    """ "fsdp tensor=4 remat" gives fsdp 2, tensor 4 and rematerialisation."""
    chosen = {"mesh.data": 1}
    for word in layout.split():
        name, _, size = word.partition("=")
        chosen |= EXTRAS.get(name) or {f"mesh.{name}": int(size or 2)}
    return chosen


def setting(model, layout):
    # Without momentum, AdamW's first moment after a step is that step's gradient.
    config = tiny_config(MODELS[model], options(layout), {"optim.beta1": 0.0, "optim.clip_norm": 0.0})
    mesh = build_mesh(config.mesh)
    check_mesh(config, mesh)
    trainer = Trainer(config, build(config), mesh)
    shardings = {name: leaf.sharding for name, leaf in trainer.abstract_state.params.items()}
    return trainer, mesh, jax.device_put(randomized(trainer.model), shardings)


@functools.cache
def one_step(model, layout=""):
    trainer, mesh, params = setting(model, layout)
    with jax.set_mesh(mesh):
        state, metrics = trainer.step(trainer.initial_state(params), to_devices(random_batch(), mesh))
    return jax.device_get((state.opt_state["mu"], state.buffers, metrics))


def assert_same_step(model, layout):
    (grads, biases, metrics), (wanted_grads, wanted_biases, wanted_metrics) = one_step(model, layout), one_step(model)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), metrics, wanted_metrics)
    jax.tree.map(np.testing.assert_array_equal, biases, wanted_biases)
    for name, wanted in wanted_grads.items():
        # Softmax ignores a bias on keys that are not rotated: its gradient is nothing but rounding.
        size = np.linalg.norm(wanted_grads[name.replace("key.bias", "query.bias")])
        assert size > 0, name
        assert np.linalg.norm(grads[name] - wanted) <= 1e-5 * size, name


# Each axis alone; and mixes in which every pair of axes meets.
QUICK = [
    ("gpt2", "data=8"),
    ("gpt2", "fsdp=8"),
    ("gpt2", "tensor=4"),
    ("gpt2", "context=4"),
    ("gpt2", "stage microbatches"),
    ("routed", "expert=4"),
    ("routed", "data stage expert"),
    ("routed", "expert context tensor sequence"),
    ("routed", "data fsdp context accumulate"),
    ("gpt2", "stage context tensor sequence remat"),
    ("lora", "fsdp expert tensor"),
]
TRIPLES = [" ".join(axes) for axes in itertools.combinations(AXES, 3)]
FULL = [
    *(("mixed", axis) for axis in AXES),
    *(("routed", layout) for layout in TRIPLES),
    *(("llama", layout + " sequence" * ("tensor" in layout)) for layout in TRIPLES if "expert" not in layout),
    ("mixed", "data stage tensor sequence accumulate remat"),
    ("mixed", "stage fsdp expert remat"),
    ("alternating", "stage expert"),
    ("deep", "stage=4 fsdp"),
    ("lora", "data stage context"),
    ("houlsby", "stage fsdp tensor sequence"),
    ("ia3", "data context tensor"),
]


@pytest.mark.parametrize(
    ("model", "layout"), QUICK + [pytest.param(*case, marks=pytest.mark.full) for case in FULL if case not in QUICK]
)
def test_loss_gradients_and_routing_match_one_device(model, layout):
    assert_same_step(model, layout)
