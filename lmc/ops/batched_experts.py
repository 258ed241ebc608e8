"""Dropless routed experts for a GPU: tiles that hold one expert's tokens each, all in one batched product.

Letters: N tokens, k choices per token, E experts, D width.
"""

import math
from functools import reduce

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lmc.ops.activations import activate
from lmc.ops.expert_weights import ExpertWeights


def batched(
    x: Float[Array, "N D"],
    choices: Int[Array, "N k"],
    gates: Float[Array, "N k"],
    weights: ExpertWeights,
    activation: str,
) -> Float[Array, "N D"]:
    """Each token's sum over its chosen experts, weighted by `gates`.

    The shapes allow for any routing, so a choice outside [0, E) adds nothing but saves no work.
    """
    experts = len(weights.up)
    # Each tile gets a copy of its expert's weights: about four tiles an expert balance that against the padding.
    size = 8 * math.ceil(choices.size / experts / 32)
    owners, order = _tiles(choices.ravel(), experts, size)
    rank = jnp.full(choices.size, len(order)).at[order].set(jnp.arange(len(order)), mode="drop").reshape(choices.shape)
    rows = _gather(x, order // choices.shape[1], rank).reshape(-1, size, x.shape[1])
    up, gate, down = weights.of(owners, x.dtype)
    out = activate(activation, rows @ up, None if gate is None else rows @ gate) @ down
    chosen = _gather(out.reshape(-1, x.shape[1]), rank, order[:, None])
    parts = (chosen[:, i] * gates[:, i, None].astype(jnp.float32) for i in range(rank.shape[1]))
    return reduce(jnp.add, parts).astype(x.dtype)


def _tiles(choices: Array, experts: int, size: int) -> tuple[Array, Array]:
    """Each tile's expert, and the choice in each of the tiles' rows, or one past the last in padding.

    There are as many tiles as the worst routing needs.
    """
    choices = jnp.where((choices >= 0) & (choices < experts), choices, experts)
    loads = jnp.bincount(choices, length=experts)
    needed = -(-loads // size)
    index = jnp.arange(min(len(choices), (len(choices) + experts * (size - 1)) // size))
    owners = jnp.minimum(jnp.searchsorted(jnp.cumsum(needed), index, side="right", method="compare_all"), experts - 1)
    places = ((index - (jnp.cumsum(needed) - needed)[owners]) * size)[:, None] + jnp.arange(size)
    order = jnp.argsort(choices).at[(jnp.cumsum(loads) - loads)[owners, None] + places].get(mode="clip")
    return owners, jnp.where(places < loads[owners, None], order, len(choices)).ravel()


@jax.custom_vjp
def _gather(x: Array, index: Array, inverse: Array) -> Array:
    """`x[index]`, zero where out of range. `inverse[i]` lists where row i lands, so the gradient is a gather too."""
    return x.at[index].get(mode="fill", fill_value=0)


def _gather_backward(inverse: Array, grad: Array) -> tuple[Array, None, None]:
    grad = grad.reshape(-1, grad.shape[-1])
    return reduce(jnp.add, (grad.at[places].get(mode="fill", fill_value=0) for places in inverse.T)), None, None


_gather.defvjp(lambda x, index, inverse: (_gather(x, index, inverse), inverse), _gather_backward)
