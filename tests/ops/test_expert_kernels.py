from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lmc.ops.batched_experts import batched
from lmc.ops.experts import KERNELS
from lmc.ops.shapes import ExpertWeights
from lmc.ops.tiled_experts import BUSY, tiled

TOKENS, EXPERTS = 210, 5
RNG = np.random.default_rng(0)
ROUTINGS = {
    "even": np.argsort(RNG.random((TOKENS, EXPERTS)))[:, :2],
    "all to two experts": np.tile([4, 1], (TOKENS, 1)),
    "some elsewhere": np.argsort(RNG.random((TOKENS, 3 * EXPERTS)))[:, :2] - EXPERTS,
    "all elsewhere": np.tile([-1, EXPERTS], (TOKENS, 1)),
    "the most padding": np.r_[np.tile([0, 1], (TOKENS - 2, 1)), [[2, 3], [4, 0]]],
}


def every_expert(x, choices, gates, weights, activation):
    assert activation == "silu"
    hidden = jax.nn.silu(x @ weights.up) if weights.gate is None else jax.nn.silu(x @ weights.gate) * (x @ weights.up)
    shares = jnp.sum(gates[..., None] * (choices[..., None] == jnp.arange(EXPERTS)), axis=1)
    return jnp.einsum("end,ne->nd", hidden @ weights.down, shares)


def inputs(gated, dtype=np.float32):
    draw = partial(np.random.default_rng(1).standard_normal, dtype=np.float32)
    up, gate, down = draw((EXPERTS, 6, 7)) / 3, draw((EXPERTS, 6, 7)) / 3, draw((EXPERTS, 7, 6)) / 3
    weights = ExpertWeights(up, gate if gated else None, down)
    return draw((TOKENS, 6)).astype(dtype), draw((TOKENS, 2)), weights, draw((TOKENS, 6)).astype(dtype)


@partial(jax.jit, static_argnums=0)
def output_and_gradients(kernel, choices, x, gates, weights, grad):
    out, pull_back = jax.vjp(lambda x, gates, weights: kernel(x, choices, gates, weights, "silu"), x, gates, weights)
    return jax.tree.leaves((out, pull_back(grad)))


def assert_close(ours, expected, error):
    for a, b in zip(ours, expected, strict=True):
        np.testing.assert_allclose(np.asarray(a, np.float32), b, atol=error * np.abs(b).max())


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("gated", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.parametrize("kernel", [tiled, batched])
def test_equals_running_every_expert(kernel, gated, routing):
    arguments = ROUTINGS[routing], *inputs(gated)
    assert_close(output_and_gradients(kernel, *arguments), output_and_gradients(every_expert, *arguments), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "top_k"), [(TOKENS, 2), (40, 2), (1, 1)])
def test_tiles_cover_any_load(tokens, top_k):
    """Both lengths of tile, one length, and a decoded token; under routings from even to lopsided."""
    assert 40 * 2 / EXPERTS < BUSY <= TOKENS * 2 / EXPERTS
    x, gates, weights, grad = inputs(True)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        choices = np.argsort(rng.normal(size=(tokens, EXPERTS)) + rng.normal(0, seed / 20, EXPERTS))[:, :top_k]
        arguments = choices, x[:tokens], gates[:tokens, :top_k], weights, grad[:tokens]
        assert_close(output_and_gradients(tiled, *arguments), output_and_gradients(every_expert, *arguments), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        (tiled, jnp.bfloat16),
        pytest.param(tiled, jnp.float16, marks=pytest.mark.full),
        pytest.param(batched, jnp.bfloat16, marks=pytest.mark.full),
        pytest.param(batched, jnp.float16, marks=pytest.mark.full),
    ],
)
def test_half_precision_with_float32_weights(kernel, dtype):
    ours = output_and_gradients(kernel, ROUTINGS["even"], *inputs(False, dtype))
    assert [x.dtype for x in ours] == [dtype, dtype, np.float32, np.float32, np.float32]
    assert_close(
        ours, output_and_gradients(every_expert, ROUTINGS["even"], *inputs(False)), 4 * float(jnp.finfo(dtype).eps)
    )


@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (64, 2), (64, 6)])
def test_batched_flops_follow_top_k(experts, top_k):
    tokens, width = 4096, 256
    shape = partial(jax.ShapeDtypeStruct, dtype=np.float32)
    x, gates, w = shape((tokens, width)), shape((tokens, top_k)), shape((experts, width, width))
    program = output_and_gradients.lower(batched, gates.update(dtype=np.int32), x, gates, ExpertWeights(w, w, w), x)
    assert 1 <= program.cost_analysis()["flops"] / (6 * tokens * top_k * 3 * width**2) < 1.35


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [tiled, batched])
def test_biases_reach_each_token_also_in_the_overflow(kernel):
    x, gates, weights, grad = inputs(True)
    up_bias, gate_bias = np.random.default_rng(2).standard_normal((2, EXPERTS, 7), np.float32)
    arguments = x, gates, weights._replace(up_bias=up_bias, gate_bias=gate_bias), grad
    for choices in (ROUTINGS["all to two experts"], ROUTINGS["some elsewhere"]):
        expected = output_and_gradients(KERNELS["reference"], choices, *arguments)
        assert_close(output_and_gradients(kernel, choices, *arguments), expected, 1e-5)
