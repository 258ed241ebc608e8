"""Dropless routed experts for a CPU: a loop over the experts in use, and within it over tiles of their tokens.

The cost follows the choices made, not the number of experts. Trip counts vary, so the gradient is written out.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Int

from lmc.ops.activations import Activation, activate
from lmc.ops.cpu import transposed
from lmc.ops.leftovers import take
from lmc.ops.shapes import Choices, ExpertWeights, Gates, Vectors

# With fewer choices per expert than this, a second length of tile is not worth compiling.
BUSY = 64


class _Queue(NamedTuple):
    order: Array  # the flat choices in order of expert, and room for the last tile to reach past them
    loads: Int[Array, " E"]
    ends: Int[Array, " E"]  # in `order`


def tiled(
    x: Vectors, choices: Choices, gates: Gates, weights: ExpertWeights, activation: Activation, share: float = 1.0
) -> Vectors:
    """Each token's sum over its chosen experts, weighted by `gates`. A choice outside [0, E) is never multiplied."""
    experts = len(weights.up)
    # Long tiles are efficient and short ones waste less on padding. Tiles of 4 and 3 units mix to within a unit of
    # most loads, which gives both. The unit's size was measured.
    load = share * choices.size / experts
    unit = 8 * math.ceil(math.sqrt(6 * load) / 8)
    lengths = (4 * unit, 3 * unit) if load >= BUSY else (min(2 * unit, len(x)),)
    flat = jnp.where((choices >= 0) & (choices < experts), choices, experts).ravel()
    loads = jnp.bincount(flat, length=experts)
    queue = _Queue(jnp.pad(jnp.argsort(flat), (0, lengths[0])), loads, jnp.cumsum(loads))
    return _experts(activation, lengths, x, gates.astype(jnp.float32), weights, queue)


def _each_expert(queue: _Queue, visit: Callable[[Array, Any], Any], carry: Any) -> Any:
    used = jnp.nonzero(queue.loads, size=len(queue.loads))[0]
    return lax.fori_loop(0, jnp.count_nonzero(queue.loads), lambda i, carry: visit(used[i], carry), carry)


def _each_tile(queue: _Queue, expert: Array, lengths: tuple[int, ...], visit: Callable[..., Any], carry: Any) -> Any:
    """Call `visit(start, choices, carry)` on an expert's tiles in order. Padding is a choice that is out of range."""
    load, end, long = queue.loads[expert], queue.ends[expert], lengths[0]
    tiles = -(-load // long)
    short = jnp.minimum((tiles * long - load) // (long - lengths[1]), tiles) if lengths[1:] else 0

    def step(first: Array, length: int, number: Array, carry: Any) -> Any:
        start = first + number * length
        picks = lax.dynamic_slice_in_dim(queue.order, start, length)
        return visit(start, jnp.where(start + jnp.arange(length) < end, picks, len(queue.order)), carry)

    first = end - load
    for length, count in zip(lengths, (tiles - short, short), strict=False):
        carry, first = lax.fori_loop(0, count, partial(step, first, length), carry), first + count * length
    return carry


def _forward(
    activation: Activation, lengths: tuple[int, ...], x: Array, gates: Array, weights: ExpertWeights, queue: _Queue
) -> tuple[Array, Any]:
    def run_expert(expert: Array, carry: Any) -> Any:
        own = weights.of(expert, x.dtype)

        def run_tile(start: Array, picks: Array, carry: Any) -> Any:
            (y, kept), tokens = carry, picks // gates.shape[1]
            inner = own.inner(take(x, tokens))
            out = (activate(activation, *inner) @ own.down) * take(gates.ravel(), picks)[:, None]
            # The next expert overwrites the padding.
            kept = jax.tree.map(lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0), kept, inner)
            return y.at[tokens].add(out, mode="drop"), kept

        return _each_tile(queue, expert, lengths, run_tile, carry)

    kept = jax.tree.map(lambda w: jnp.zeros((len(queue.order), w.shape[2]), x.dtype), (weights.up, weights.gate))
    y, kept = _each_expert(queue, run_expert, (jnp.zeros(x.shape, jnp.float32), kept))
    named = jax.tree.map(lambda units: checkpoint_name(units, "mlp"), kept)
    return y.astype(x.dtype), (x, gates, weights, queue, named)


def _backward(
    activation: Activation, lengths: tuple[int, ...], saved: Any, grad: Array
) -> tuple[Array, Array, Any, None]:
    x, gates, weights, queue, kept = saved

    def outer(left: Array, right: Array) -> Array:
        return jnp.matmul(transposed(left), right.astype(x.dtype), preferred_element_type=jnp.float32)

    def run_expert(expert: Array, carry: Any) -> Any:
        up, gate, down, up_bias, gate_bias = own = weights.of(expert, x.dtype)

        def run_tile(start: Array, picks: Array, carry: Any) -> Any:
            (dx, d_gates, d_own), tokens = carry, picks // gates.shape[1]
            rows, dy, share = take(x, tokens), take(grad, tokens), take(gates.ravel(), picks)[:, None]
            inner = jax.tree.map(lambda whole: lax.dynamic_slice_in_dim(whole, start, len(picks)), kept)
            hidden, pull_back = jax.vjp(partial(activate, activation), *inner)
            d_hidden = jnp.matmul(dy, down.T, preferred_element_type=jnp.float32)
            d_up, d_gate = pull_back((d_hidden * share).astype(x.dtype))
            d_rows = d_up @ up.T if gate is None else d_up @ up.T + d_gate @ gate.T
            parts = outer(rows, d_up), None if gate is None else outer(rows, d_gate), outer(hidden, dy * share)
            d_up_bias = None if up_bias is None else d_up.sum(0, dtype=jnp.float32)
            d_gate_bias = None if gate_bias is None else d_gate.sum(0, dtype=jnp.float32)
            return (
                dx.at[tokens].add(d_rows.astype(jnp.float32), mode="drop"),
                d_gates.at[picks].set(jnp.sum(hidden * d_hidden, 1), mode="drop"),
                jax.tree.map(jnp.add, d_own, ExpertWeights(*parts, d_up_bias, d_gate_bias)),
            )

        def place(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_index_in_dim(whole, part.astype(whole.dtype), expert, 0)

        zeros = jax.tree.map(lambda w: jnp.zeros(w.shape, jnp.float32), own)
        dx, d_gates, d_own = _each_tile(queue, expert, lengths, run_tile, (*carry[:2], zeros))
        return dx, d_gates, jax.tree.map(place, carry[2], d_own)

    zeros = jnp.zeros(x.shape, jnp.float32), jnp.zeros(gates.size, jnp.float32), jax.tree.map(jnp.zeros_like, weights)
    dx, d_gates, d_weights = _each_expert(queue, run_expert, zeros)
    return dx.astype(x.dtype), d_gates.reshape(gates.shape), d_weights, None


_experts = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0, 1))
_experts.defvjp(_forward, _backward)
