"""Each head's largest attention score, which no fast kernel reports. It takes one more product of queries and keys."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from lmc.ops.local_attention import CPU_BLOCK, Mask
from lmc.ops.precision import float32_einsum
from lmc.ops.shapes import Keys, Queries
from lmc.parallel.axes import layout, per_device, split


def peak_scores(q: Queries, k: Keys, mask: Mask, scale: float) -> Float[Array, "B H"]:
    """Over the pairs of real tokens that attend, and at least 0. Only a block of queries has its scores at a time."""

    def local(q: Array, k: Array, q_segments: Array, kv_segments: Array, index: Array) -> Array:
        def peak(query: tuple[Array, Array, Array]) -> Array:
            vectors, segments, place = query
            seen = Mask(segments[:, None], kv_segments, place[None], mask.causal, mask.window).dense()
            seen &= segments[:, None, None] > 0
            scores = float32_einsum("bgrk,bsgk->bgrs", vectors.reshape(len(k), k.shape[2], -1, k.shape[3]), k)
            return jnp.where(seen[:, None], scores, 0).max(-1).reshape(len(k), -1)

        return jax.lax.map(peak, (q.swapaxes(0, 1), q_segments.T, index), batch_size=CPU_BLOCK).swapaxes(0, 1)

    rows, length = layout(q.shape[:2], "batch", "length")
    kv_heads = split(k.shape[2], "kv_heads")
    queries = P(rows, length, split(q.shape[2], "heads") if k.shape[2] == 1 else kv_heads)
    run = per_device(local, (queries, P(rows, None, kv_heads), P(rows, length), P(rows), P(length)), queries)
    q, k = jax.lax.stop_gradient((q, k))
    return jnp.maximum(run(q, k, mask.q_segments, mask.kv_segments, mask.queries).max(1) * scale, 0)
