"""Attention on one device, in plain XLA.

Letters: B rows, T queries, S keys, H heads, G key/value heads, R = H / G, K key size, V value size.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from lmc.ops.dropout import Keys, keep_mask

# Finite, so that a query which sees no key gives a meaningless result rather than NaN.
_HIDDEN = -1e30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mask:
    """Query i sees key j if their segments are equal, j <= q_index[i] when causal, and q_index[i] - j < window.

    `q_index` places the queries among the keys. None means 0, 1, 2, ..., which kernels can exploit when compiling.
    """

    q_segments: Int[Array, "B T"]
    kv_segments: Int[Array, "B S"]
    q_index: Int[Array, " T"] | None = None
    causal: bool = field(default=True, metadata={"static": True})
    window: int | None = field(default=None, metadata={"static": True})

    @property
    def queries(self) -> Int[Array, " T"]:
        return jnp.arange(self.q_segments.shape[1]) if self.q_index is None else self.q_index

    def dense(self) -> Bool[Array, "B T S"]:
        behind = self.queries[:, None] - jnp.arange(self.kv_segments.shape[1])
        seen = self.q_segments[:, :, None] == self.kv_segments[:, None, :]
        if self.causal:
            seen &= behind >= 0
        if self.window is not None:
            seen &= behind < self.window
        return seen


def plain(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B S G K"],
    v: Float[Array, "B S G V"],
    mask: Mask,
    *,
    scale: float,
    dropout: float = 0.0,
    key: Keys | None = None,
    first_head: ArrayLike = 0,
) -> Float[Array, "B T H V"]:
    """The definition that every other kernel must match. It holds all T x S scores."""
    (rows, length, heads, size), (keys, groups) = q.shape, k.shape[1:3]
    q = q.reshape(rows, length, groups, heads // groups, size)
    scores = jnp.einsum("btgrk,bsgk->bgrts", q, k, preferred_element_type=jnp.float32) * scale
    weights = jax.nn.softmax(jnp.where(mask.dense()[:, None, None], scores, _HIDDEN))
    if key is not None and dropout:
        head = first_head + jnp.arange(heads).reshape(1, groups, -1, 1, 1)
        line = head * 2**24 + mask.queries[:, None]
        kept = keep_mask(key, dropout, line, jnp.arange(keys).reshape(1, 1, 1, 1, -1))
        weights = jnp.where(kept, weights / (1 - dropout), 0)
    return jnp.einsum("bgrts,bsgv->btgrv", weights.astype(v.dtype), v).reshape(rows, length, heads, -1)


blockwise = plain
