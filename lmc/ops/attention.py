"""Attention on a mesh: each device runs a kernel on its rows, its heads and its share of the queries."""

from collections.abc import Callable

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, UInt32

from lmc.ops import local_attention
from lmc.ops.local_attention import Mask
from lmc.parallel.axes import per_device, split

KERNELS: dict[str, Callable[..., Array]] = {"plain": local_attention.plain, "blockwise": local_attention.blockwise}


def attend(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B S G K"],
    v: Float[Array, "B S G V"],
    mask: Mask,
    *,
    scale: float,
    dropout: float = 0.0,
    key: UInt32[Array, "B 2"] | None = None,
    kernel: str = "auto",
) -> Float[Array, "B T H V"]:
    """Softmax attention of H query heads over G key/value heads. The result does not depend on the mesh."""
    run = KERNELS["blockwise" if kernel == "auto" else kernel]
    causal, window = mask.causal, mask.window
    rows = split(q.shape[0], "batch")
    kv_heads = split(k.shape[2], "kv_heads")
    heads = split(q.shape[2], "heads") if k.shape[2] == 1 else kv_heads

    def local(q, k, v, q_segments, kv_segments, q_index, key, head_numbers):
        own = Mask(q_segments, kv_segments, q_index, causal, window)
        return run(q, k, v, own, scale=scale, dropout=dropout, key=key, first_head=head_numbers[0] if heads else 0)

    queries, keys = P(rows, None, heads), P(rows, None, kv_heads)
    specs = (queries, keys, keys, P(rows), P(rows), P(), P(rows), P(heads))
    return per_device(local, specs, queries)(
        q, k, v, mask.q_segments, mask.kv_segments, mask.q_index, key, jnp.arange(q.shape[2])
    )
