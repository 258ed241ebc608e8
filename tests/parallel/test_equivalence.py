"""Any mesh computes what one device does, with dropout, the balance loss and bias balancing on.

The vocabulary of 37 divides by no axis, and the rows hold unequal numbers of targets.
"""

import functools
import itertools

import jax
import numpy as np
import pytest

from lmc.config import AdapterConfig
from lmc.model.adapters import attach
from lmc.parallel.mesh import to_devices
from tests.parallel.layouts import AXES, placed, trainer_on
from tests.support import LLAMA, MLA, MOE, build, random_batch

SCANNED = {"compute.scan_layers": True}
ADAPTED = SCANNED | {"init.base": "unused"}
LORA = {"adapter.kind": "lora", "adapter.rank": 2}
DORA_TARGETS = ("qkv", "out", "gate_up", "router", "embed", "head")
MODELS = {
    "gpt2": SCANNED | {"model.positions": "learned"},
    "llama": SCANNED | LLAMA | {"model.head_bias": True, "model.window": 5, "model.vocab_size": 40},
    "routed": SCANNED | MOE | MLA | {"model.gated_mlp": True},
    # The first layer is of another kind, and so stays outside a pipeline.
    "mixed": MOE | MLA | {"model.layers": 3, "model.moe.layers": (1, 2), "model.mla.layers": (1, 2)},
    "alternating": MOE | {"model.layers": 5, "model.moe.layers": (1, 3)},
    "sinks": SCANNED
    | LLAMA
    | MOE
    | {"model.attention_sinks": True, "model.moe.biases": True, "model.glu_limit": 1.0, "model.parallel_branches": True}
    | {"model.qk_norm": True, "model.qk_norm_all_heads": True, "model.qkv_limit": 2.0, "model.window": 5},
    "deep": SCANNED | {"model.layers": 9},
    # All three kinds at once, so that two meshes bring each kind together with each axis.
    "adapters": ADAPTED | MOE | LORA | {"adapter.targets": ("query", "experts.up"), "model.moe.shared_experts": 0},
    "lora": ADAPTED | MOE | LORA | {"adapter.dropout": 0.1},
    "dora": ADAPTED | MOE | LLAMA | {"adapter.kind": "dora", "adapter.targets": DORA_TARGETS, "model.vocab_size": 40},
    "houlsby": ADAPTED | {"adapter.kind": "houlsby", "adapter.rank": 4, "adapter.dropout": 0.1},
    "ia3": ADAPTED | MLA | {"adapter.kind": "ia3"},
}


def with_every_adapter(config):
    model = build(config)
    for adapter in (AdapterConfig(kind="ia3"), AdapterConfig(kind="houlsby", rank=4, dropout=0.1)):
        attach(list(model.layers), config.model.width, adapter)
    return model


@functools.cache
def outcome(model, layout=""):
    """Gradients and metrics; or for a layout that ends in "step", what the whole step makes of them."""
    builder = with_every_adapter if model == "adapters" else build
    trainer = trainer_on(layout.removesuffix("step"), MODELS[model], build=builder)
    state, batch = trainer.initial_state(placed(trainer)), to_devices(random_batch(), trainer.mesh)
    with jax.set_mesh(trainer.mesh):
        return jax.device_get((trainer.step if layout.endswith("step") else jax.jit(trainer.gradients))(state, batch))


def assert_same(model, layout, tolerance=1e-5):
    (grads, metrics), (wanted_grads, wanted_metrics) = outcome(model, layout), outcome(model)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance), metrics, wanted_metrics)
    for name, wanted in wanted_grads.items():
        # Softmax ignores a bias on keys that are not rotated: its gradient is nothing but rounding.
        size = np.linalg.norm(wanted_grads[name.replace("key.bias", "query.bias")])
        assert size > 0, name
        assert np.linalg.norm(grads[name] - wanted) <= tolerance * size, name


QUICK = [
    ("gpt2", "context=4"),
    ("gpt2", "stage microbatches"),
    ("gpt2", "data fsdp tensor"),
    ("routed", "expert=4"),
]
SLOW = [
    ("gpt2", "data=8"),
    ("gpt2", "fsdp=8"),
    ("gpt2", "tensor=4"),
    ("routed", "data fsdp context accumulate"),
    ("routed", "expert context tensor sequence"),
    ("sinks", "expert context tensor batched"),
    ("adapters", "data stage expert remat"),
    ("adapters", "fsdp context tensor sequence matmuls"),
]
# Every three axes together, on a model with MoE and MLA.
TRIPLES = [" ".join(axes) for axes in itertools.combinations(AXES, 3)]
FULL = [
    *(("routed", layout) for layout in TRIPLES),
    ("routed", "data expert=4 batched remat"),
    ("gpt2", "stage context tensor sequence remat"),
    ("llama", "data fsdp tensor sequence"),
    ("llama", "stage context tensor"),
    ("mixed", "data stage tensor sequence accumulate remat"),
    ("sinks", "data stage fsdp remat"),
    ("alternating", "stage expert"),
    ("deep", "stage=4 fsdp"),
    ("lora", "data stage context"),
    ("dora", "fsdp expert tensor"),
    ("houlsby", "stage fsdp tensor sequence"),
    ("ia3", "data context tensor"),
]


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        *QUICK,
        *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW),
        *(pytest.param(*case, marks=pytest.mark.full) for case in FULL),
    ],
)
def test_loss_gradients_and_routing_match_one_device(model, layout):
    assert_same(model, layout)


@pytest.mark.full
def test_a_whole_step_moves_the_moments_and_the_balancing_bias_as_on_one_device():
    (state, _), (wanted, _) = outcome("routed", "data fsdp expert step"), outcome("routed", "step")
    assert len(wanted.buffers) == 2
    jax.tree.map(np.testing.assert_array_equal, state.buffers, wanted.buffers)
    for name, moment in wanted.opt_state["mu"].items():
        assert np.linalg.norm(state.opt_state["mu"][name] - moment) <= 1e-5 * np.linalg.norm(moment), name


@pytest.mark.full
@pytest.mark.parametrize(
    "layout", ["data expert tensor sequence bfloat16", "stage fsdp context bfloat16", "data stage tensor float16"]
)
def test_sixteen_bit_types_work_on_a_mesh(layout):
    """Rounding sends some tokens to other experts, so only the direction of the gradient is compared."""
    (grads, metrics), (wanted, wanted_metrics) = outcome("routed", layout), outcome("routed")
    np.testing.assert_allclose(metrics["loss"], wanted_metrics["loss"], rtol=0.01)
    ours, theirs = (np.concatenate([tree[name].ravel() for name in wanted]) for tree in (grads, wanted))
    assert np.linalg.norm(ours - theirs) < 0.2 * np.linalg.norm(theirs)
