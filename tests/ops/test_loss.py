from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from lmc.ops import cpu, loss
from lmc.ops.loss import cross_entropy, token_losses


@pytest.fixture
def small_chunks(monkeypatch):
    """Three chunks for the 26 tokens below, the last of them padded."""
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(loss, "MIN_CHUNK", 10)


def inputs(biased=True, vocabulary=37):
    rng = np.random.default_rng(0)
    draw = partial(rng.standard_normal, dtype=np.float32)
    weights = np.maximum(draw((2, 13)), 0)
    bias = draw(vocabulary) if biased else None
    return draw((2, 13, 8)), draw((vocabulary, 8)), bias, rng.integers(vocabulary, size=(2, 13)), weights


def whole_losses(hidden, table, bias, targets):
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T + (0 if bias is None else bias), targets)


def whole(hidden, table, bias, targets, weights):
    return jnp.sum(whole_losses(hidden, table, bias, targets) * weights)


def value_and_gradients(function, arguments, factor=0.3):
    return jax.tree.leaves(jax.jit(jax.value_and_grad(lambda *a: factor * function(*a), (0, 1, 2, 4)))(*arguments))


@pytest.mark.parametrize(("biased", "steered"), [(False, False), (True, False), (True, True)])
def test_chunked_equals_whole(small_chunks, monkeypatch, biased, steered):
    monkeypatch.setattr(cpu, "SMALL", 0 if steered else cpu.SMALL)
    arguments = inputs(biased)
    for a, b in zip(value_and_gradients(cross_entropy, arguments), value_and_gradients(whole, arguments), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("sharpness", [1, 1000])
def test_scores_equal_whole_even_for_hopeless_targets(small_chunks, sharpness):
    hidden, *rest = inputs()
    arguments = hidden * sharpness, *rest
    np.testing.assert_allclose(jax.jit(token_losses)(*arguments[:4]), jax.jit(whole_losses)(*arguments[:4]), 1e-5, 1e-6)
    np.testing.assert_allclose(jax.jit(cross_entropy)(*arguments), jax.jit(whole)(*arguments), rtol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_keeps_the_gradients_of_rare_words(dtype):
    hidden, table, bias, targets, weights = inputs()
    bias[0], targets = -14, np.maximum(targets, 1)
    arguments = hidden.astype(dtype), table / 4, bias, targets, weights
    ours = value_and_gradients(cross_entropy, arguments, factor=1024)
    expected = value_and_gradients(whole, (hidden, *arguments[1:]), factor=1024)
    assert [x.dtype for x in ours] == [np.float32, dtype, np.float32, np.float32, np.float32]
    for a, b in [*zip(ours, expected, strict=True), (ours[2][0], expected[2][0])]:
        np.testing.assert_allclose(np.asarray(a, np.float32), b, atol=4 * float(jnp.finfo(dtype).eps) * np.abs(b).max())


def compiled_gradient(rows, length, width, vocabulary, argnums):
    shape = partial(jax.ShapeDtypeStruct, dtype=np.float32)
    hidden, table, targets = (
        shape((rows, length, width)),
        shape((vocabulary, width)),
        shape((rows, length), dtype=np.int32),
    )
    gradient = jax.jit(jax.value_and_grad(cross_entropy, argnums))
    return gradient.lower(hidden, table, None, targets, shape((rows, length))).compile()


def test_scratch_memory_at_the_default_sizes_on_wikitext_103():
    assert compiled_gradient(96, 256, 500, 267_735, (0, 1)).memory_analysis().temp_size_in_bytes < 1.5e9


def test_a_frozen_table_gets_no_gradient():
    # The compiler counts a loop's body once, so these are the products of one chunk of 256 tokens: two, not three.
    flops = compiled_gradient(4, 256, 512, 2**16, 0).cost_analysis()["flops"]
    assert 2 <= flops / (2 * 256 * 512 * 2**16) < 2.2
