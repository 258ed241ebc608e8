from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lmc.ops import attention, local_attention
from lmc.ops.dropout import row_keys
from lmc.ops.local_attention import Dropout, Mask, blockwise, plain

LENGTH = 22
SEGMENTS = np.array([[1] * 9 + [2] * 10 + [0] * 3, [1] * LENGTH])
# An early and a late piece of the row, as context parallelism deals them out.
PIECES = np.r_[3:9, 14:20]
MASKS = {
    "causal": Mask(SEGMENTS, SEGMENTS),
    "window": Mask(SEGMENTS, SEGMENTS, window=5),
    "two-way": Mask(SEGMENTS, SEGMENTS, causal=False),
    "pieces": Mask(SEGMENTS[:, PIECES], SEGMENTS, PIECES, window=12),
}
KEY = np.array([[1, 2], [3, 4]], np.uint32)


def inputs(mask, dtype=np.float32):
    """Queries, keys, values and an output gradient, with grouped heads and unequal head sizes."""
    rng, queries = np.random.default_rng(0), mask.q_segments.shape[1]
    shapes = (2, queries, 4, 6), (2, LENGTH, 2, 6), (2, LENGTH, 2, 5), (2, queries, 4, 5)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def output_and_gradients(kernel, mask, dtype=np.float32, **options):
    @jax.jit
    def run(mask, q, k, v, grad):
        out, pull_back = jax.vjp(partial(kernel, mask=mask, scale=0.4, **options), q, k, v)
        return out, *pull_back(grad)

    return run(mask, *inputs(mask, dtype))


@pytest.mark.parametrize("name", MASKS)
def test_plain_follows_the_definition(name):
    mask = MASKS[name]
    q, k, v, _ = inputs(mask)
    out = np.asarray(jax.jit(partial(plain, scale=0.4))(q, k, v, mask))
    for row, i, head in np.ndindex(*q.shape[:3]):
        at = i if mask.q_index is None else mask.q_index[i]
        seen = [j for j in range(at + 1 if mask.causal else LENGTH) if SEGMENTS[row, j] == SEGMENTS[row, at]]
        seen = [j for j in seen if at - j < (mask.window or LENGTH)]
        odds = np.exp(0.4 * k[row, seen, head // 2] @ q[row, i, head])
        np.testing.assert_allclose(out[row, i, head], odds @ v[row, seen, head // 2] / odds.sum(), atol=1e-5)


def cut_into_small_blocks(monkeypatch, looped):
    monkeypatch.setattr(local_attention, "CPU_BLOCK", 4)
    monkeypatch.setattr(local_attention, "PARTS", 3)
    monkeypatch.setattr(local_attention, "SHORT", 8 if looped else LENGTH)


@pytest.mark.parametrize(
    ("name", "looped", "dropout"),
    [
        ("causal", False, 0.3),
        ("window", False, 0.0),
        ("pieces", True, 0.3),
        *(
            pytest.param(name, looped, dropout, marks=pytest.mark.full)
            for name in MASKS
            for looped in (False, True)
            for dropout in (0.0, 0.2)
        ),
    ],
)
def test_blockwise_equals_plain(monkeypatch, name, looped, dropout):
    cut_into_small_blocks(monkeypatch, looped)
    dropout = Dropout(dropout, KEY) if dropout else None
    ours, expected = (output_and_gradients(f, MASKS[name], dropout=dropout) for f in (blockwise, plain))
    for a, b in zip(ours, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "error"), [(jnp.bfloat16, 0.05), pytest.param(jnp.float16, 0.01, marks=pytest.mark.full)]
)
def test_blockwise_in_half_precision(dtype, error):
    mask = MASKS["window"]
    for a, b in zip(output_and_gradients(blockwise, mask, dtype), output_and_gradients(plain, mask), strict=True):
        assert a.dtype == dtype
        np.testing.assert_allclose(a.astype(np.float32), b, atol=error)


def test_dropout_does_not_depend_on_how_heads_and_queries_are_shared_out():
    q, k, v, _ = inputs(MASKS["causal"])
    key = row_keys(0, 0, np.arange(2))

    @jax.jit
    def run(*arguments, first_head=0):
        return blockwise(*arguments, scale=0.4, dropout=Dropout(0.5, key, first_head))

    whole = run(q, k, v, MASKS["causal"])
    mask = Mask(SEGMENTS[:, PIECES], SEGMENTS, PIECES)
    part = partial(run, q[:, PIECES, 2:], k[:, :, 1:], v[:, :, 1:], mask)
    np.testing.assert_allclose(part(first_head=2), whole[:, PIECES, 2:], atol=1e-5)
    assert not np.allclose(part(first_head=0), whole[:, PIECES, 2:], atol=0.1)


def gradient_program(kernel, length):
    x, segments = jax.ShapeDtypeStruct((1, length, 2, 16), np.float32), jax.ShapeDtypeStruct((1, length), np.int32)
    gradient = jax.grad(lambda q, k, v, s: jnp.sum(kernel(q, k, v, Mask(s, s), scale=1.0) ** 2), (0, 1, 2))
    return jax.jit(gradient).lower(x, x, x, segments)


@pytest.mark.slow
def test_memory_is_linear_in_the_length():
    short, long = (gradient_program(blockwise, n).compile().memory_analysis().temp_size_in_bytes for n in (2048, 16384))
    assert long < 9 * short
    assert long < 16384**2 * 4 / 8  # An eighth of one head's scores.


def test_most_masked_scores_are_never_computed():
    ours, whole = (gradient_program(kernel, 512).cost_analysis()["flops"] for kernel in (blockwise, plain))
    assert ours < 0.7 * whole


@pytest.mark.parametrize(("name", "looped"), [("window", False), pytest.param("pieces", True, marks=pytest.mark.slow)])
def test_blockwise_equals_plain_with_sinks(monkeypatch, name, looped):
    cut_into_small_blocks(monkeypatch, looped)
    *arrays, grad = inputs(MASKS[name])
    options = {"mask": jax.device_put(MASKS[name]), "scale": 0.4, "dropout": Dropout(0.2, KEY)}

    def run(kernel, *arrays):
        out, pull_back = jax.vjp(lambda q, k, v, sinks: kernel(q, k, v, sinks=sinks, **options), *arrays)
        return out, *pull_back(grad)

    sinks = np.float32([-200, 0.5, 2, 200])
    found, expected = (jax.jit(partial(run, kernel))(*arrays, sinks) for kernel in (blockwise, plain))
    assert np.abs(expected[0][:, :, 3]).max() < 1e-30 < 0.1 < np.abs(expected[-1][1:3]).min()
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), found, expected)


@pytest.mark.parametrize("kernel", [name for name in attention.KERNELS if name.startswith(("cudnn", "splash"))])
def test_a_kernel_without_sinks_gives_way_to_one_with_them(kernel):
    assert "sinks" in attention.obstacle(kernel, dtype="bfloat16", length=128, heads=4, dropout=0.0, sinks=True)
    q, k, v, _ = inputs(MASKS["causal"], jnp.bfloat16)

    def program(kernel):
        call = partial(attention.attend, mask=MASKS["causal"], scale=0.4, sinks=np.ones(4, "f4"), kernel=kernel)
        return str(jax.make_jaxpr(call)(q, k, v))

    assert program(kernel) == program("blockwise")
