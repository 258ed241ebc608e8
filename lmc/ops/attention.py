"""Attention on a mesh: each device runs a kernel on its rows, its heads and its share of the queries."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, UInt32

from lmc.ops import accelerator_kernels, local_attention
from lmc.ops.local_attention import Mask
from lmc.parallel.axes import free_axes, layout, per_device, split

logger = logging.getLogger(__name__)

KERNELS: dict[str, Callable[..., Array]] = {
    "plain": local_attention.plain,
    "blockwise": local_attention.blockwise,
    "splash": accelerator_kernels.splash,
    "cudnn": accelerator_kernels.cudnn,
}
# Serves every setting on every platform.
PORTABLE = "blockwise"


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
    """Softmax attention of H query heads over G key/value heads. The result does not depend on the mesh.

    `auto` is the portable kernel: vendors' kernels are used only once `choose_kernels` has checked them.
    """
    length, dropout = q.shape[1], 0.0 if key is None else dropout
    kv_heads = split(k.shape[2], "kv_heads")
    heads = split(q.shape[2], "heads") if k.shape[2] == 1 else kv_heads
    context = split(length // 2, "length") if length % 2 == 0 else ()
    rows = layout((len(q), length if context else 1), "batch", "length")[0]
    kv_context = split(k.shape[1], "length") if context else ()
    shards = free_axes()["context"] if context else 1
    kernel = _serving(kernel, q, mask, shards, dropout)

    order = balanced_order(length, shards) if context else None
    if order is not None:
        mask = replace(mask, q_index=mask.queries[order])

    def local(q: Array, k: Array, v: Array, mask: Mask, key: Any, head_numbers: Array, shard: Array) -> Array:
        options: dict[str, Any] = {}
        if dropout:
            options = {"dropout": dropout, "key": key, "first_head": head_numbers[0] if heads else 0}
        if not context:
            return KERNELS[kernel](q, k, v, mask, scale=scale, **options)
        if kernel == "splash":
            options = {"order": order, "shard": shard[0]}
        if kv_context:
            k, v = jax.lax.all_gather((k, v), kv_context, axis=1, tiled=True)
        mask = replace(mask, q_segments=_exchange(mask.q_segments, shards))
        y = KERNELS[kernel](_exchange(q, shards), k, v, mask, scale=scale, **options)
        return _exchange(y, shards, back=True)

    queries, keys = P(rows, context, heads), P(rows, kv_context, kv_heads)
    parts: Any = (P(rows, context), P(rows), None if mask.q_index is None else P(context))
    masks = Mask(*parts, causal=mask.causal, window=mask.window)  # type: ignore[misc]
    run = per_device(local, (queries, keys, keys, masks, P(rows), P(heads), P(context)), queries)
    return run(q, k, v, mask, key, jnp.arange(q.shape[2]), jnp.arange(shards))


def balanced_order(length: int, shards: int) -> np.ndarray:
    """The places in the row of each device's queries, device after device.

    Late queries see more keys than early ones. So the row is cut into two pieces per device, and each device gets
    an early piece and its mirror image, which gives all the same causal work. The even-numbered piece comes first.
    """
    pieces = sorted(range(2 * shards), key=lambda piece: (_owner(piece, shards), piece % 2))
    return np.arange(length).reshape(2 * shards, -1)[pieces].reshape(-1)


def _owner(piece: int, shards: int) -> int:
    return min(piece, 2 * shards - 1 - piece)


def _exchange(x: Array, shards: int, back: bool = False) -> Array:
    """Move a device's two neighbouring pieces to their owners under `balanced_order`, or back."""
    halves = []
    for parity, half in enumerate(jnp.split(x, 2, axis=1)):
        routes = [(device, _owner(2 * device + parity, shards)) for device in range(shards)]
        halves.append(jax.lax.ppermute(half, "context", [route[::-1] for route in routes] if back else routes))
    return jnp.concatenate(halves, axis=1)


def _serving(kernel: str, q: Array, mask: Mask, shards: int, dropout: float) -> str:
    """`kernel` if it can serve this call. Evaluation, decoding and encoders have other shapes than training."""
    if kernel in ("splash", "cudnn") and mask.q_index is not None:
        obstacle: str | None = "it cannot read a cache"
    else:
        obstacle = accelerator_kernels.attention_obstacle(
            kernel, dtype=q.dtype, length=q.shape[1], pieces=1 if shards == 1 else 2 * shards, dropout=dropout
        )
    if obstacle:
        _report_fallback(kernel, obstacle)
    return PORTABLE if obstacle or kernel == "auto" else kernel


@functools.cache
def _report_fallback(kernel: str, obstacle: str) -> None:
    logger.warning("Some attention uses the %s kernel instead of %s, because %s", PORTABLE, kernel, obstacle)
