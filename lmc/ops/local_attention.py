"""Attention on one device, in plain XLA. Each key/value head serves R = H / G query heads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from lmc.ops.cpu import fence, transposed
from lmc.ops.dropout import RowKeys, keep_mask
from lmc.ops.precision import float32_einsum
from lmc.ops.shapes import Keys, Mixed, Queries, Sinks, Values
from lmc.parallel.axes import on_cpu

# Finite, so that a query which sees no key gives a meaningless result rather than NaN.
_HIDDEN = -1e30
# The queries are cut into at most PARTS unrolled parts. In a row longer than SHORT, each part is a loop over blocks.
SHORT, PARTS = 512, 4
CPU_BLOCK, ACCELERATOR_BLOCK = 128, 512


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mask:
    """Query i sees key j if their segments are equal, j <= q_index[i] when causal, and q_index[i] - j < window.

    `q_index` places the queries among the keys. None means 0, 1, 2, ..., which kernels can exploit when compiling.
    So they can `single`, which promises that each row is one segment. What a query of segment 0 gets is unspecified.
    """

    q_segments: Int[Array, "B T"]
    kv_segments: Int[Array, "B S"]
    q_index: Int[Array, " T"] | None = None
    causal: bool = field(default=True, metadata={"static": True})
    window: int | None = field(default=None, metadata={"static": True})
    single: bool = field(default=False, metadata={"static": True})

    @property
    def queries(self) -> Int[Array, " T"]:
        return jnp.arange(self.q_segments.shape[1]) if self.q_index is None else self.q_index

    def dense(self, keys: Int[Array, " S"] | None = None) -> Bool[Array, "B T S"]:
        """Who sees whom. `keys` are the keys' indices, if `kv_segments` is a slice of the row."""
        behind = self.queries[:, None] - (jnp.arange(self.kv_segments.shape[1]) if keys is None else keys)
        seen = self.q_segments[:, :, None] == self.kv_segments[:, None, :]
        if self.causal:
            seen &= behind >= 0
        if self.window is not None:
            seen &= behind < self.window
        return seen


class Dropout(NamedTuple):
    """A weight's fate depends on its row's key and the indices of its head, query and key, and on nothing else."""

    rate: float
    key: RowKeys
    first_head: ArrayLike = 0  # of those on this device

    def kept(self, groups: int, heads: int, queries: Array, keys: Array) -> Bool[Array, "B G R T S"]:
        numbers = jnp.arange(heads).reshape(groups, -1, 1, 1) + self.first_head
        return keep_mask(self.key, self.rate, numbers, queries[:, None], keys.reshape(1, 1, 1, 1, -1))


def attention_weights(q: Queries, k: Keys, mask: Mask, scale: float, sinks: Sinks = None) -> Float[Array, "B H T S"]:
    (rows, length, heads, size), groups = q.shape, k.shape[2]
    scores = float32_einsum("btgrk,bsgk->bgrts", q.reshape(rows, length, groups, heads // groups, size), k) * scale
    scores = jnp.where(mask.dense()[:, None, None], scores, _HIDDEN)
    weights = jax.nn.softmax(scores).reshape(rows, heads, length, -1)
    if sinks is None:
        return weights
    return weights * jax.nn.sigmoid(jax.nn.logsumexp(scores, -1).reshape(rows, heads, length, 1) - sinks[:, None, None])


def plain(
    q: Queries, k: Keys, v: Values, mask: Mask, *, scale: float, dropout: Dropout | None = None, sinks: Sinks = None
) -> Mixed:
    """The definition that every other kernel must match. It holds all T x S scores."""
    (rows, length, heads), (keys, groups) = q.shape[:3], k.shape[1:3]
    weights = attention_weights(q, k, mask, scale, sinks).reshape(rows, groups, -1, length, keys)
    if dropout:
        kept = dropout.kept(groups, heads, mask.queries, jnp.arange(keys))
        weights = jnp.where(kept, weights / (1 - dropout.rate), 0)
    return jnp.einsum("bgrts,bsgv->btgrv", weights.astype(v.dtype), v).reshape(rows, length, heads, -1)


def plain_in_slices(q: Array, k: Array, v: Array, mask: Mask, *, scale: float, sinks: Sinks = None) -> Array:
    """`plain` for a few queries at a time, so that kernels can be checked on rows whose scores would not fit."""

    @jax.checkpoint
    def attend(index: Array) -> Array:
        own = Mask(mask.q_segments[:, index], mask.kv_segments, mask.queries[index], mask.causal, mask.window)
        return plain(q[:, index], k, v, own, scale=scale, sinks=sinks)

    return _in_blocks(attend, 0, q.shape[1], CPU_BLOCK)


def blockwise(
    q: Queries, k: Keys, v: Values, mask: Mask, *, scale: float, dropout: Dropout | None = None, sinks: Sinks = None
) -> Mixed:
    """`plain` for a block of queries at a time, skipping most keys that are in its future or beyond its window.

    Short rows keep their weights for the gradient. Long ones recompute them, so memory is linear in the length.
    """
    (rows, length, heads, _), (keys, groups) = q.shape, k.shape[1:3]
    q, k, v = fence(q), fence(k.swapaxes(1, 2)), fence(v.swapaxes(1, 2))

    def attend(width: int, start: Any, q: Array, segments: Array, index: Array) -> Array:
        """Some queries against `width` keys from `start`."""
        near_k, near_v = (lax.dynamic_slice_in_dim(x, start, width, 2) for x in (k, v))
        near_segments = lax.dynamic_slice_in_dim(mask.kv_segments, start, width, 1)
        near = start + jnp.arange(width)
        seen = Mask(segments, near_segments, index, mask.causal, mask.window).dense(near)
        kept = dropout.kept(groups, heads, index, near) if dropout else None
        q = (q * scale).swapaxes(1, 2).reshape(rows, groups, -1, q.shape[-1])
        own_sinks = None if sinks is None else jnp.repeat(sinks.astype(jnp.float32), len(index)).reshape(groups, -1, 1)
        out = _weighted_values(q, near_k, near_v, seen, kept, own_sinks)
        out = out / (1 - dropout.rate) if dropout else out
        return out.reshape(rows, heads, len(index), -1).swapaxes(1, 2).astype(v.dtype)

    def attend_block(width: int, places: Array) -> Array:
        index = mask.queries[places]
        start = jnp.clip(index.min() + 1 - mask.window, 0, keys - width) if mask.window else 0
        return attend(width, start, q[:, places], mask.q_segments[:, places], index)

    # A CPU runs a batch of small products on one thread, but runs independent parts side by side.
    size, block = max(CPU_BLOCK // 2, -(-length // PARTS)), CPU_BLOCK if on_cpu() else ACCELERATOR_BLOCK
    known, parts = mask.q_index is None, []
    if length > SHORT:
        block = min(block, size)
        size = block * -(-size // block) if known and mask.causal else length
    for first in range(0, length, size):
        stop = min(first + size, length)
        end = min(stop, keys) if known and mask.causal else keys
        if length <= SHORT:
            start, own = max(first + 1 - mask.window, 0) if known and mask.window else 0, slice(first, stop)
            parts.append(attend(end - start, start, q[:, own], mask.q_segments[:, own], mask.queries[own]))
        else:
            width = min(mask.window + block, end) if known and mask.causal and mask.window else end
            parts.append(_in_blocks(jax.checkpoint(partial(attend_block, width)), first, stop, block))
    return checkpoint_name(jnp.concatenate(parts, axis=1), "attention")


def _in_blocks(attend: Callable[[Array], Array], first: int, stop: int, size: int) -> Array:
    """Join what `attend` gives for the places from `first` to `stop`, `size` of them at a time."""
    places = jnp.minimum(jnp.arange(first, stop + (first - stop) % size), stop - 1).reshape(-1, size)
    out = lax.map(attend, places).swapaxes(0, 1)
    return out.reshape(len(out), -1, *out.shape[3:])[:, : stop - first]


def _drop(x: Array, kept: Array | None) -> Array:
    return x if kept is None else jnp.where(kept.reshape(x.shape), x, 0)


@jax.custom_vjp
def _weighted_values(q: Array, k: Array, v: Array, seen: Array, kept: Array | None, sinks: Array | None) -> Array:
    """softmax(q k) v with the heads first, and the queries of a group's heads along one axis.

    Written out with its gradient so that the scores are never divided or transposed: the smaller arrays are.
    """
    return _forward(q, k, v, seen, kept, sinks)[0]


def _forward(q: Array, k: Array, v: Array, seen: Array, kept: Array | None, sinks: Array | None) -> tuple[Array, Any]:
    seen = jnp.tile(seen, (1, q.shape[2] // seen.shape[1], 1))[:, None]
    scores = jnp.where(seen, float32_einsum("bgtk,bgsk->bgts", q, k), _HIDDEN)
    top = scores.max(-1, keepdims=True)
    top = top if sinks is None else jnp.maximum(top, sinks)
    weights, sunk = jnp.exp(scores - top), None if sinks is None else jnp.exp(sinks - top)
    total = weights.sum(-1, keepdims=True)
    share = 1 / (total if sunk is None else total + sunk)
    out = float32_einsum("bgts,bgsv->bgtv", _drop(weights, kept).astype(v.dtype), v) * share
    return out, (q, k, v, kept, weights, sunk, share, out)


def _backward(saved: Any, grad: Array) -> tuple[Array, Array, Array, None, None, Array | None]:
    q, k, v, kept, weights, sunk, share, out = saved
    grad = (grad * share).astype(v.dtype)
    d_weights = _drop(float32_einsum("bgtv,bgsv->bgts", grad, v), kept)
    mean = jnp.sum(grad * out, -1, keepdims=True)
    d_scores = (weights * (d_weights - mean)).astype(q.dtype)
    dk, dv = transposed(q) @ d_scores, transposed(grad) @ _drop(weights, kept).astype(v.dtype)
    return d_scores @ k, transposed(dk), transposed(dv), None, None, None if sunk is None else -(sunk * mean).sum(0)


_weighted_values.defvjp(_forward, _backward)
