"""Steering the CPU compiler changes its program and never a result. Tiny arrays are steered only in these tests."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lmc.ops import cpu
from lmc.ops.cpu import project
from lmc.parallel.mesh import build_mesh, to_devices
from lmc.training.step import Trainer
from tests.support import LLAMA, MLA, MOE, assert_close, build, random_batch, randomized, tiny_config


@pytest.fixture
def steered(monkeypatch):
    monkeypatch.setattr(cpu, "SMALL", 0)


def gradients(*changes):
    config = tiny_config({"mesh.data": 1}, *changes)
    mesh = build_mesh(config.mesh, jax.devices()[: config.mesh.data])
    trainer = Trainer(config, build(config), mesh)
    with jax.set_mesh(mesh):
        state = trainer.initial_state(randomized(trainer.model))
        return jax.jit(trainer.gradients)(state, to_devices(random_batch(), mesh))[0]


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(
            [{"model.layers": 1, "model.positions": "rope", "mesh.data": 2, "compute.remat": "matmuls"}], id="replicas"
        ),
        pytest.param(
            [MLA, MOE, {"compute.scan_layers": True, "compute.remat": "full"}], id="scan", marks=pytest.mark.full
        ),
        pytest.param(
            [LLAMA, {"model.head_bias": True, "optim.accumulate": 2}], id="accumulate", marks=pytest.mark.full
        ),
    ],
)
def test_a_steered_model_has_the_same_gradients(monkeypatch, changes):
    expected = gradients(*changes)
    monkeypatch.setattr(cpu, "SMALL", 0)
    assert_close(gradients(*changes), expected)


@pytest.mark.parametrize(("kernel", "axes"), [((5, 3, 4), 1), ((4, 5, 3), 2)], ids=["widening", "narrowing"])
def test_project_equals_tensordot(steered, kernel, axes):
    rng = np.random.default_rng(0)
    arguments = rng.standard_normal((2, 7, 4, 5), np.float32), rng.standard_normal(kernel, np.float32)

    def outcome(product):
        return jax.jit(jax.value_and_grad(lambda x, w: jnp.sin(product(x, w, axes)).sum(), (0, 1)))(*arguments)

    assert_close(outcome(project), outcome(jnp.tensordot))


def most_operands(mark):
    """Of any one instruction in the gradient of a residual stream with 12 branches."""

    def stream(x, kernel):
        for _ in range(12):
            x = mark(x + jnp.tanh(x @ kernel))
        return jnp.sum(x * x)

    shapes = jax.ShapeDtypeStruct((512, 16), np.float32), jax.ShapeDtypeStruct((16, 16), np.float32)
    program = jax.jit(jax.grad(stream)).lower(*shapes).compile().as_text()
    return max(operands.count("%") for operands in re.findall(r" fusion\((.*?)\), ", program))


def test_the_work_per_layer_of_a_fenced_stream_does_not_grow_with_depth():
    assert most_operands(cpu.fence) <= 4
