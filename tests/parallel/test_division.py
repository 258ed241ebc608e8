"""A mesh divides the work: each device's share of the weights, of the compiled FLOPs and of the memory."""

import functools
import math
import re

import jax
import numpy as np
import pytest

from lmc.model import parameters
from lmc.ops import expert_buffer, loss
from lmc.parallel.mesh import to_devices
from lmc.training.memory import bytes_per_device
from tests.parallel.layouts import trainer_on
from tests.support import MLA, MOE, random_batch

# Wide enough for matrix products to be most of the work. Nothing loops, as the compiler counts a loop's body once.
DENSE = {"model.width": 256, "model.ffn_width": 1024, "model.layers": 1, "model.dropout": 0.0, "model.bias": False}
DENSE |= {"model.vocab_size": 1001, "data.length": 64, "data.batch_size": 32, "compute.attention": "plain"}
MODELS = {
    "dense": DENSE,
    "deep": DENSE | {"model.layers": 2, "model.vocab_size": 37},
    "routed": DENSE | MOE | {"compute.experts": "batched", "model.moe.shared_experts": 0},
}


def full(*case):
    return pytest.param(*case, marks=pytest.mark.full)


@functools.cache
def compiled(model, layout=""):
    trainer = trainer_on(layout, MODELS[model])
    with pytest.MonkeyPatch.context() as patch, jax.set_mesh(trainer.mesh):
        patch.setattr(loss, "CHUNK_LOGITS", 2**40)
        # The loop over the experts' overflow makes no trip under even routing, but would be counted as one.
        patch.setattr(expert_buffer, "with_leftovers", lambda method, inputs, plan, _: method.main(inputs, plan))
        batch = to_devices(random_batch(32, 64), trainer.mesh)
        return jax.jit(trainer.gradients).lower(trainer.abstract_state, batch).compile()


def share_of_flops(model, layout):
    return compiled(model, layout).cost_analysis()["flops"] / compiled(model).cost_analysis()["flops"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout", "devices"),
    [
        ("dense", "data context tensor sequence", 8),
        ("routed", "fsdp expert=4", 8),
        *(full("dense", f"{axis}=4", 4) for axis in ("data", "fsdp", "context", "tensor")),
    ],
)
def test_each_device_does_its_share_of_the_flops(model, layout, devices):
    # An axis that divided nothing would double the figure.
    assert 0.9 < share_of_flops(model, layout) * devices < 1.35


@pytest.mark.full
def test_tensor_divides_what_expert_leaves():
    """Against `expert` alone, which has the same spare room and recomputation in its rounds."""
    alone, both = (share_of_flops("routed", layout) for layout in ("expert", "expert tensor=4"))
    print(f"{alone * 2:.2f} and {both * 8:.2f} times an even share")
    assert 0.9 < both / alone * 4 < 1.35


@pytest.mark.full
def test_a_tick_of_the_pipeline_runs_one_stage_on_one_microbatch():
    assert 0.9 < share_of_flops("deep", "stage microbatches") * 2 * 4 < 1.35


@pytest.mark.slow
def test_each_device_holds_its_share_of_the_activations():
    whole, part = (compiled("dense", layout).memory_analysis() for layout in ("", "data context tensor sequence"))
    assert part.temp_size_in_bytes < whole.temp_size_in_bytes / 4


@pytest.mark.parametrize(
    ("layout", "devices"),
    [("data=8", 1), ("fsdp=8", 8), ("tensor=4", 4), ("expert=4", 4), ("context=4", 4), ("stage fsdp tensor", 8)],
)
def test_each_device_stores_its_share_of_the_weights_and_moments(layout, devices):
    model = (MODELS["routed"], MLA, {"model.layers": 2, "model.vocab_size": 50_257})
    whole, part = (bytes_per_device(trainer_on(name, *model)) for name in ("", layout))
    for name in ("weights", "optimizer"):
        assert 1 <= part[name] * devices / whole[name] < 1.01


def test_gradients_cross_the_data_axis_once_after_all_microbatches():
    trainer = trainer_on("data accumulate", {"model.layers": 1})
    with jax.set_mesh(trainer.mesh):
        program = jax.make_jaxpr(trainer.gradients)(trainer.abstract_state, random_batch())
    [replica] = [equation.params["jaxpr"] for equation in program.eqns if equation.primitive.name == "shard_map"]
    [microbatches] = [equation for equation in replica.eqns if equation.primitive.name == "scan"]
    assert not re.search(r"psum\w*\[[^\]]*data", str(microbatches))
    summed = [value for equation in replica.eqns if equation.primitive.name == "psum" for value in equation.invars]
    weights = sum(leaf.size for leaf in trainer.abstract_state.trainable.values())
    assert weights <= sum(value.aval.size for value in summed) < weights + 10


def test_initial_weights_are_made_in_slices_and_do_not_depend_on_the_mesh(monkeypatch):
    monkeypatch.setattr(parameters, "LARGEST_ON_HOST", 500)  # so that the table is drawn on the devices

    def drawn(layout):
        trainer = trainer_on(layout, {"model.layers": 1})
        shardings = {name: leaf.sharding for name, leaf in trainer.abstract_state.params.items()}
        return parameters.initialize(parameters.specs(trainer.model), 3, shardings)

    whole, split = drawn(""), drawn("fsdp=4 tensor")
    jax.tree.map(np.testing.assert_array_equal, whole, split)
    for name in ("embed.table", "layers.0.ffn.up.kernel"):
        assert math.prod(split[name].addressable_shards[0].data.shape) * 8 == whole[name].size
