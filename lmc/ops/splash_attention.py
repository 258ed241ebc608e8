"""The TPU's flash attention, which skips the blocks that causality or the window hides."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lmc.ops.local_attention import Mask
from lmc.ops.shapes import Keys, Mixed, Queries, Values

# It works on multiples of this many tokens.
LANES = 128
# Larger blocks are multiplied this many keys at a time, and one kernel then gives all three gradients.
SMALL_BLOCK = 512


def splash(
    q: Queries,
    k: Keys,
    v: Values,
    mask: Mask,
    *,
    scale: float,
    block: int = SMALL_BLOCK,
    order: np.ndarray | None = None,
    shard: Any = 0,
    interpret: bool = False,
) -> Mixed:
    """It must know while compiling where the queries lie, so `mask.q_index` is not read.

    Under context parallelism, `order` lists the places of all devices' queries, and this device has the `shard`-th
    equal part of them.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    wanted = q.shape[1]
    q = (q.astype(jnp.float32) * scale).astype(q.dtype)
    q, k, v = (_in_lanes(x, 0).swapaxes(1, 2) for x in (q, k, v))
    segments = library.SegmentIds(_in_lanes(mask.q_segments, -1), _in_lanes(mask.kv_segments, -1))

    length, keys = q.shape[2], k.shape[2]
    pattern: Any = library.FullMask((length, keys))
    if mask.causal or (mask.window or keys) < keys:
        reach = (mask.window and mask.window - 1, 0 if mask.causal else None)
        pattern = library.LocalMask((keys, keys), reach, offset=0)
        if order is not None:
            pattern.q_sequence = order.astype(np.int32)
    shards = pattern.shape[0] // length
    rows, columns = math.gcd(length if order is None else length // 2, block), math.gcd(keys, block)
    kernel = library.make_splash_mha(
        library.MultiHeadMask([pattern] * q.shape[1]),
        block_sizes=library.BlockSizes(**_block_sizes(rows, columns, fused=block > SMALL_BLOCK)),
        head_shards=1,
        q_seq_shards=shards,
        residual_checkpoint_name="attention",
        interpret=interpret,
    )

    def own_part(table: Array) -> Array:
        """The kernel's tables are [1, query blocks, key blocks], or one entry per query."""
        axis = 1 if table.ndim > 1 else 0
        size = table.shape[axis] // shards
        return jax.lax.dynamic_slice_in_dim(table, shard * size, size, axis)

    if shards > 1:
        kernel = jax.tree.map(own_part, kernel)
    return jax.vmap(kernel)(q, k, v, segments).swapaxes(1, 2)[:, :wanted]


def _in_lanes(x: Array, filler: int) -> Array:
    """Lengthen the rows, such as those of a picture's 197 patches. The filler is a segment of its own."""
    widths = [(0, -x.shape[1] % LANES if axis == 1 else 0) for axis in range(x.ndim)]
    return jnp.pad(x, widths, constant_values=filler)


def _block_sizes(rows: int, columns: int, fused: bool) -> dict[str, Any]:
    at_once = min(columns, SMALL_BLOCK)
    sizes = {"block_q": rows, "block_kv": columns, "block_kv_compute": at_once}
    sizes |= {"block_q_dkv": rows, "block_kv_dkv": columns, "block_kv_dkv_compute": at_once}
    return sizes | ({"use_fused_bwd_kernel": True} if fused else {"block_q_dq": rows, "block_kv_dq": columns})
