"""Attention on a mesh: each device runs a kernel on its rows, its heads and its share of the queries."""

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from lmc.ops import cudnn_attention, local_attention
from lmc.ops.local_attention import Dropout, Mask
from lmc.ops.shapes import Keys, Mixed, Queries, Sinks, Values
from lmc.ops.splash_attention import LANES, splash
from lmc.parallel.axes import free_axes, layout, per_device, split

logger = logging.getLogger(__name__)

KERNELS: dict[str, Callable[..., Array]] = {
    "plain": local_attention.plain,
    "reference": local_attention.plain_in_slices,
    "blockwise": local_attention.blockwise,
    "splash": splash,
    "splash-1024": functools.partial(splash, block=1024),
    "splash-2048": functools.partial(splash, block=2048),
    "cudnn": cudnn_attention.unmasked,
    "cudnn-packed": cudnn_attention.packed,
    "cudnn-masked": cudnn_attention.masked,
}
# Serves every setting on every platform.
PORTABLE = "blockwise"
# These cannot place a device's queries among the keys, so under `context` it takes whole rows and fewer heads.
WHOLE_ROWS = ("cudnn", "cudnn-packed")


def attend(
    q: Queries,
    k: Keys,
    v: Values,
    mask: Mask,
    *,
    scale: float,
    dropout: Dropout | None = None,
    sinks: Sinks = None,
    kernel: str = "auto",
) -> Mixed:
    """Softmax attention of H query heads over G key/value heads. The result does not depend on the mesh.

    `auto` is the portable kernel: vendors' kernels are used only once `choose_kernels` has checked them.
    """
    length, rate, key = q.shape[1], dropout.rate if dropout else 0.0, dropout and dropout.key
    kv_heads = split(k.shape[2], "kv_heads")
    heads = split(q.shape[2], "heads") if k.shape[2] == 1 else kv_heads
    context = split(length // 2, "length") if length % 2 == 0 else ()
    rows = layout((len(q), length if context else 1), "batch", "length")[0]
    kv_context = split(k.shape[1], "length") if context else ()
    shards = free_axes()["context"] if context else 1
    kernel = _serving(kernel, q, mask, rate, sinks is not None)
    by_heads = bool(context) and kernel in WHOLE_ROWS

    order = balanced_order(length, shards) if context and not by_heads else None
    if order is not None:
        mask = replace(mask, q_index=mask.queries[order])

    def local(q: Array, k: Array, v: Array, mask: Mask, key: Any, sinks: Sinks, numbers: Array, shard: Array) -> Array:
        options: dict[str, Any] = {"dropout": Dropout(rate, key, numbers[0] if heads else 0)} if dropout else {}
        if sinks is not None:
            options["sinks"] = sinks
        if not context:
            return KERNELS[kernel](q, k, v, mask, scale=scale, **options)
        if by_heads:
            y = KERNELS[kernel](*(_whole_rows(x, shards) for x in (q, k, v)), mask, scale=scale)
            return jax.lax.all_to_all(y, "context", split_axis=1, concat_axis=2, tiled=True)
        if kernel.startswith("splash"):
            options = {"order": order, "shard": shard[0]}
        if kv_context:
            k, v = jax.lax.all_gather((k, v), kv_context, axis=1, tiled=True)
        mask = replace(mask, q_segments=_exchange(mask.q_segments, shards))
        y = KERNELS[kernel](_exchange(q, shards), k, v, mask, scale=scale, **options)
        return _exchange(y, shards, back=True)

    queries, keys = P(rows, context, heads), P(rows, kv_context, kv_heads)
    parts: Any = {"q_segments": P(rows, () if by_heads else context), "kv_segments": P(rows)}
    masks = replace(mask, **parts | {"q_index": None if mask.q_index is None else P(context)})
    run = per_device(local, (queries, keys, keys, masks, P(rows), P(heads), P(heads), P(context)), queries)
    return run(q, k, v, mask, key, sinks, jnp.arange(q.shape[2]), jnp.arange(shards))


def obstacle(kernel: str, *, dtype: Any, length: int, heads: int, dropout: float, sinks: bool = False) -> str | None:
    """Why a kernel cannot serve rows of `length` tokens on the active mesh, if it cannot."""
    family, axes = kernel.partition("-")[0], free_axes()
    if family not in ("splash", "cudnn"):
        return None
    if sinks:
        return "it cannot apply model.attention_sinks"
    if dropout:
        return "it cannot apply attention dropout (set model.attention_dropout 0)"
    if jnp.dtype(dtype) == (jnp.float16 if family == "splash" else jnp.float32):
        return f"it cannot compute in {jnp.dtype(dtype).name}"
    shards = axes["context"] if length % 2 == 0 and split(length // 2, "length") else 1
    own_heads = heads // axes["tensor"] if split(heads, "heads") else heads
    if kernel in WHOLE_ROWS and own_heads % shards:
        return f"mesh.context ({shards}) does not divide a device's {own_heads} heads"
    multiple = 2 * shards * LANES if family == "splash" and shards > 1 else 2 if kernel.startswith("cudnn-") else 1
    if length % multiple:
        return f"rows of {length} tokens are not a multiple of {multiple}"
    return None


def _whole_rows(x: Queries, shards: int) -> Array:
    """Trade a share of the tokens for a share of the heads. Key heads that are too few to share out are repeated."""
    x = jnp.repeat(x, shards // math.gcd(x.shape[2], shards), axis=2)
    return jax.lax.all_to_all(x, "context", split_axis=2, concat_axis=1, tiled=True)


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


def _serving(kernel: str, q: Array, mask: Mask, dropout: float, sinks: bool) -> str:
    """`kernel` if it can serve this call, whose shapes may differ from training's. No vendor's kernel reads a cache."""
    if kernel == "auto" or (mask.q_index is not None and kernel.startswith(("splash", "cudnn"))):
        return PORTABLE
    reason = obstacle(kernel, dtype=q.dtype, length=q.shape[1], heads=q.shape[2], dropout=dropout, sinks=sinks)
    if kernel in WHOLE_ROWS and mask.window and not mask.causal:
        reason = "its windows are causal"
    if reason:
        _report_fallback(kernel, reason)
    return PORTABLE if reason else kernel


@functools.cache
def _report_fallback(kernel: str, obstacle: str) -> None:
    logger.warning("Some attention uses the %s kernel instead of %s, because %s", PORTABLE, kernel, obstacle)
