"""Dropless routed experts on one device, at a cost that follows the choices made and not the number of experts.

Both kernels sort the choices by expert and cut them into tiles that belong to one expert each.
Letters: N tokens, k choices per token, E experts, D width, F hidden units, M rows in a tile.
"""

import math
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from lmc.ops.activations import ACTIVATIONS
from lmc.ops.fences import transposed


class ExpertWeights(NamedTuple):
    """An expert computes `act(x @ up) @ down`, or with a gate `(act(x @ gate) * (x @ up)) @ down`."""

    up: Float[Array, "E D F"]
    gate: Float[Array, "E D F"] | None
    down: Float[Array, "E F D"]


class _Tiles(NamedTuple):
    """Where each tile lies among the sorted choices. There are entries for the worst case; the first `used` count."""

    used: Array
    expert: Array
    start: Array
    filled: Array


def tiled(
    x: Float[Array, "N D"],
    choices: Int[Array, "N k"],
    gates: Float[Array, "N k"],
    weights: ExpertWeights,
    activation: str,
) -> Float[Array, "N D"]:
    """Each token's sum over its chosen experts, weighted by `gates`, from a loop over the occupied tiles.

    This suits a CPU. A choice outside [0, E) adds nothing and is never multiplied.
    """
    experts = len(weights.up)
    # Padding wastes half a tile per expert, and fetching a tile's weights costs about as much as 24 rows.
    size = 16 * math.ceil(min(math.sqrt(48 * choices.size / experts), len(x)) / 16)
    order, rank, tiles = _sort(choices, experts, size)
    # The last tile may reach past the last choice.
    order = jnp.pad(order, (0, size), constant_values=choices.size)
    rows = _gather(x, order // choices.shape[1], rank)
    return _combine(_tile_loop(activation, size, rows, weights, tiles), order, rank, gates)


def batched(
    x: Float[Array, "N D"],
    choices: Int[Array, "N k"],
    gates: Float[Array, "N k"],
    weights: ExpertWeights,
    activation: str,
) -> Float[Array, "N D"]:
    """The same sum from one batched product over all tiles, which suits a GPU.

    The shapes allow for any routing, so a choice outside [0, E) adds nothing but saves no work.
    """
    experts = len(weights.up)
    # Each tile gets a copy of its expert's weights: about four tiles an expert balance that against the padding.
    size = 8 * math.ceil(choices.size / experts / 32)
    order, _, tiles = _sort(choices, experts, size)
    within = jnp.arange(size)
    order = order.at[tiles.start[:, None] + within].get(mode="clip")
    order = jnp.where(within < tiles.filled[:, None], order, choices.size).ravel()
    rank = jnp.full(choices.size, len(order)).at[order].set(jnp.arange(len(order)), mode="drop").reshape(choices.shape)
    rows = _gather(x, order // choices.shape[1], rank).reshape(-1, size, x.shape[1])
    up, gate, down = _select(weights, tiles.expert, x.dtype)
    out = _hidden(activation, rows @ up, None if gate is None else rows @ gate) @ down
    return _combine(out.reshape(-1, x.shape[1]), order, rank, gates)


def _sort(choices: Array, experts: int, size: int) -> tuple[Array, Array, _Tiles]:
    """The flat choices in order of expert, each choice's place in that order, and the tiles of `size` rows."""
    flat = jnp.where((choices >= 0) & (choices < experts), choices, experts).ravel()
    order = jnp.argsort(flat)
    rank = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    rank = jnp.where(flat < experts, rank, len(order) + size).reshape(choices.shape)

    loads = jnp.bincount(flat, length=experts)
    needed = -(-loads // size)
    index = jnp.arange(min(len(flat), (len(flat) + experts * (size - 1)) // size))
    expert = jnp.minimum(jnp.searchsorted(jnp.cumsum(needed), index, side="right", method="compare_all"), experts - 1)
    offset = (index - (jnp.cumsum(needed) - needed)[expert]) * size
    start = (jnp.cumsum(loads) - loads)[expert] + offset
    return order, rank, _Tiles(needed.sum(), expert, start, jnp.clip(loads[expert] - offset, 0, size))


def _combine(rows: Array, order: Array, rank: Array, gates: Array) -> Array:
    chosen = _gather(rows, rank, order[:, None])
    parts = (chosen[:, i] * gates[:, i, None].astype(jnp.float32) for i in range(rank.shape[1]))
    return reduce(jnp.add, parts).astype(rows.dtype)


@jax.custom_vjp
def _gather(x: Array, index: Array, inverse: Array) -> Array:
    """`x[index]`, zero where out of range. `inverse[i]` lists where row i lands, so the gradient is a gather too."""
    return x.at[index].get(mode="fill", fill_value=0)


def _gather_backward(inverse: Array, grad: Array) -> tuple[Array, None, None]:
    grad = grad.reshape(-1, grad.shape[-1])
    return reduce(jnp.add, (grad.at[places].get(mode="fill", fill_value=0) for places in inverse.T)), None, None


_gather.defvjp(lambda x, index, inverse: (_gather(x, index, inverse), inverse), _gather_backward)


def _select(weights: ExpertWeights, expert: Array, dtype: Any) -> ExpertWeights:
    return jax.tree.map(lambda w: w[expert].astype(dtype), weights)


def _hidden(activation: str, up: Array, gate: Array | None) -> Array:
    return ACTIVATIONS[activation](up) if gate is None else ACTIVATIONS[activation](gate) * up


def _write(buffers: Any, tile: Any, start: Array) -> Any:
    """Tiles are written in order, so the next one overwrites any rows that are not this expert's."""
    return jax.tree.map(lambda buffer, rows: lax.dynamic_update_slice_in_dim(buffer, rows, start, 0), buffers, tile)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tile_loop(activation: str, size: int, rows: Array, weights: ExpertWeights, tiles: _Tiles) -> Array:
    """Pass sorted rows through their experts. The trip count varies, so the gradient has to be written out."""
    return _tile_forward(activation, size, rows, weights, tiles)[0]


def _tile_forward(activation: str, size: int, rows: Array, weights: ExpertWeights, tiles: _Tiles) -> tuple[Array, Any]:
    def step(i: Array, buffers: Any) -> Any:
        x = lax.dynamic_slice_in_dim(rows, tiles.start[i], size)
        up, gate, down = _select(weights, tiles.expert[i], rows.dtype)
        inner = x @ up, None if gate is None else x @ gate
        return _write(buffers, (_hidden(activation, *inner) @ down, inner), tiles.start[i])

    inner = jax.tree.map(lambda w: jnp.zeros((len(rows), w.shape[2]), rows.dtype), (weights.up, weights.gate))
    out, inner = lax.fori_loop(0, tiles.used, step, (jnp.zeros_like(rows), inner))
    return out, (rows, weights, tiles, inner)


def _tile_backward(activation: str, size: int, saved: Any, grad: Array) -> tuple[Array, ExpertWeights, None]:
    rows, weights, tiles, inner = saved

    def outer(left: Array, right: Array) -> Array:
        return jnp.matmul(transposed(left), right, preferred_element_type=jnp.float32)

    def step(i: Array, carry: tuple[Array, ExpertWeights]) -> tuple[Array, ExpertWeights]:
        d_rows, d_weights = carry
        expert, start = tiles.expert[i], tiles.start[i]
        x, dy, tile = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), (rows, grad, inner))
        dy = jnp.where(jnp.arange(size)[:, None] < tiles.filled[i], dy, 0)
        up, gate, down = _select(weights, expert, rows.dtype)
        hidden, pull_back = jax.vjp(partial(_hidden, activation), *tile)
        d_up, d_gate = pull_back(dy @ down.T)
        dx = d_up @ up.T if gate is None else d_up @ up.T + d_gate @ gate.T
        parts = ExpertWeights(outer(x, d_up), None if gate is None else outer(x, d_gate), outer(hidden, dy))
        add = lambda total, part: lax.dynamic_update_index_in_dim(total, total[expert] + part, expert, 0)  # noqa: E731
        return _write(d_rows, dx, start), jax.tree.map(add, d_weights, parts)

    zeros = jnp.zeros_like(rows), jax.tree.map(lambda w: jnp.zeros(w.shape, jnp.float32), weights)
    d_rows, d_weights = lax.fori_loop(0, tiles.used, step, zeros)
    return d_rows, jax.tree.map(lambda d, w: d.astype(w.dtype), d_weights, weights), None


_tile_loop.defvjp(_tile_forward, _tile_backward)
