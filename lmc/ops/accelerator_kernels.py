"""Vendors' kernels behind the signatures of our own: splash, megablox and cuDNN."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lmc.ops.activations import activate
from lmc.ops.expert_weights import ExpertWeights
from lmc.ops.local_attention import Mask

# TPU kernels work on multiples of this many rows.
LANES = 128


def attention_obstacle(kernel: str, *, dtype: Any, length: int, pieces: int, dropout: float) -> str | None:
    """Why `kernel` cannot serve rows of `length` tokens cut into `pieces` for context parallelism, if it cannot."""
    if kernel not in ("splash", "cudnn"):
        return None
    if dropout:
        return "it cannot apply attention dropout (set model.attention_dropout 0)"
    if jnp.dtype(dtype) == (jnp.float16 if kernel == "splash" else jnp.float32):
        return f"it cannot compute in {jnp.dtype(dtype).name}"
    multiple = pieces * LANES if kernel == "splash" else 2 * pieces
    if length % multiple:
        return f"rows of {length} tokens are not a multiple of {multiple}"
    return None


def splash(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B S G K"],
    v: Float[Array, "B S G V"],
    mask: Mask,
    *,
    scale: float,
    order: np.ndarray | None = None,
    shard: Any = 0,
    interpret: bool = False,
) -> Float[Array, "B T H V"]:
    """TPU flash attention, which skips the blocks that causality or the window hides.

    It must know while compiling where the queries lie, so `mask.q_index` is not read. Under context parallelism,
    `order` lists the places of all devices' queries, and this device has the `shard`-th equal part of them.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    length, keys = q.shape[1], k.shape[1]
    pattern: Any = library.FullMask((length, keys))
    if mask.causal or (mask.window or keys) < keys:
        reach = (mask.window and mask.window - 1, 0 if mask.causal else None)
        pattern = library.LocalMask((keys, keys), reach, offset=0)
        if order is not None:
            pattern.q_sequence = order.astype(np.int32)
    shards = pattern.shape[0] // length
    rows, columns = math.gcd(length if order is None else length // 2, 512), math.gcd(keys, 512)
    blocks = library.BlockSizes(
        block_q=rows, block_q_dq=rows, block_q_dkv=rows, block_kv=columns, block_kv_dq=columns, block_kv_dkv=columns
    )
    kernel = library.make_splash_mha(
        library.MultiHeadMask([pattern] * q.shape[2]),
        block_sizes=blocks,
        head_shards=1,
        q_seq_shards=shards,
        interpret=interpret,
    )

    def own_part(table: Array) -> Array:
        """The kernel's tables are [1, query blocks, key blocks], or one entry per query."""
        axis = 1 if table.ndim > 1 else 0
        size = table.shape[axis] // shards
        return jax.lax.dynamic_slice_in_dim(table, shard * size, size, axis)

    if shards > 1:
        kernel = jax.tree.map(own_part, kernel)
    q = (q.astype(jnp.float32) * scale).astype(q.dtype)
    segments = library.SegmentIds(mask.q_segments, mask.kv_segments)
    return jax.vmap(kernel)(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), segments).swapaxes(1, 2)


def cudnn(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B S G K"],
    v: Float[Array, "B S G V"],
    mask: Mask,
    *,
    scale: float,
    implementation: Any = "cudnn",
) -> Float[Array, "B T H V"]:
    """NVIDIA's flash attention. It reads segments from one T x S mask per row, which all heads share."""
    # cuDNN wants one head size, a multiple of 8. Zeros change neither the scores nor the values that are kept.
    size = 8 * math.ceil(max(k.shape[-1], v.shape[-1]) / 8)
    padded = [jnp.pad(x, [(0, 0)] * 3 + [(0, size - x.shape[-1])]) for x in (q, k, v)]
    y = jax.nn.dot_product_attention(
        padded[0],
        padded[1],
        padded[2],
        mask=mask.dense()[:, None],
        scale=scale,
        is_causal=mask.causal and mask.q_index is None,
        implementation=implementation,
    )
    return y[..., : v.shape[-1]]


def megablox(
    x: Float[Array, "N D"],
    choices: Int[Array, "N k"],
    gates: Float[Array, "N k"],
    weights: ExpertWeights,
    activation: str,
    interpret: bool = False,
) -> Float[Array, "N D"]:
    """Experts on a TPU: sort the choices by expert, and multiply each run of them by its expert's matrices."""
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    count, (tokens, top_k) = len(weights.up), choices.shape
    tile = 4 * LANES if choices.size >= 4 * LANES * count else LANES
    padding = -choices.size % tile
    # Padding and other devices' choices sort into a last group. It has no weights, so gmm gives it zeros for free.
    groups = jnp.where((choices >= 0) & (choices < count), choices, count).T.reshape(-1)
    groups = jnp.pad(groups, (0, padding), constant_values=count)
    sizes = jnp.sum(groups[:, None] == jnp.arange(count + 1), axis=0, dtype=jnp.int32)
    order = jnp.argsort(groups)
    place = jnp.argsort(order)

    def tiling(m: int, k: int, n: int) -> tuple[int, int, int]:
        return tile, _tile(k, x.dtype), _tile(n, x.dtype)

    def product(rows: Array, matrices: Array) -> Array:
        return gmm(rows, matrices.astype(x.dtype), sizes, x.dtype, tiling, None, None, False, interpret)

    rows = _permute(jnp.pad(jnp.tile(x, (top_k, 1)), ((0, padding), (0, 0))), order, place)
    gate = None if weights.gate is None else product(rows, weights.gate)
    hidden = activate(activation, product(rows, weights.up), gate)
    y = _permute(product(hidden, weights.down), place, order)[: choices.size].reshape(top_k, tokens, -1)
    return jnp.sum(y * gates.T[..., None].astype(jnp.float32), axis=0).astype(x.dtype)


def _tile(size: int, dtype: Any) -> int:
    """The side of the fewest equal tiles that cover `size` and fit a TPU core's 16 MiB of vector memory."""
    lanes, most = math.ceil(size / LANES), 16 // jnp.dtype(dtype).itemsize
    return LANES * math.ceil(lanes / math.ceil(lanes / most))


@jax.custom_vjp
def _permute(rows: Array, order: Array, inverse: Array) -> Array:
    """`rows[order]`, with a gradient that is a gather too. Scatters are slow on a TPU."""
    return rows[order]


_permute.defvjp(
    lambda rows, order, inverse: (rows[order], inverse), lambda inverse, gradient: (gradient[inverse], None, None)
)
