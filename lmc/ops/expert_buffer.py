"""What the accelerators' expert kernels share: sorting tokens into a buffer by expert, and serving its overflow."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from lmc.ops.activations import Activation, activate
from lmc.ops.leftovers import Method, take, with_leftovers
from lmc.ops.shapes import Choices, ExpertWeights, Gates, Vectors

# A trip through the overflow multiplies at least this many rows, if the expert's even share has as many.
MIN_TILE = 512
Product = Callable[[Array, Array, Array], Array]  # rows [R, I], matrices [E, I, O] and each expert's rows -> [R, O]


class Queue(NamedTuple):
    """The flat choices, sorted by expert. Those for experts that are not here come last."""

    experts: Int[Array, " Nk"]  # of each choice; E if it is not here
    order: Int[Array, " Nk"]
    places: Int[Array, " Nk"]  # of each choice in `order`
    starts: Int[Array, " E"]
    loads: Int[Array, " E"]


class Buffer(NamedTuple):
    """Each expert's first `served` choices lie among the buffer's R rows, from row `offsets` on."""

    offsets: Int[Array, " E"]
    served: Int[Array, " E"]
    sources: Int[Array, " R"]  # the flat choice in each row; N k in a row of padding


def queue_up(choices: Choices, count: int) -> Queue:
    experts = jnp.where((choices >= 0) & (choices < count), choices, count).ravel()
    order = jnp.argsort(experts)
    loads = jnp.sum(experts == jnp.arange(count)[:, None], axis=1, dtype=jnp.int32)
    return Queue(experts, order, jnp.argsort(order), jnp.cumsum(loads) - loads, loads)


def through_buffer(
    product: Product,
    queue: Queue,
    buffer: Buffer,
    x: Vectors,
    gates: Gates,
    weights: ExpertWeights,
    activation: Activation,
) -> Vectors:
    """Each token's sum over its chosen experts. Choices that missed the buffer follow in tiles of one expert's."""
    room = len(buffer.sources) // len(weights.up)
    tile = max(room // 4, min(room, MIN_TILE), 1)
    tiles = -((buffer.served - queue.loads) // tile)
    method = Method(
        partial(_buffered, product, activation),
        partial(_tile_places, tile, gates.shape[1], jax.tree.structure(weights)),
        lambda parts, *_: _multiply(jnp.matmul, activation, *parts),
    )
    weights = jax.tree.map(lambda matrices: matrices.astype(x.dtype), weights)
    inputs = x, gates.astype(jnp.float32).reshape(-1, 1), weights
    return with_leftovers(method, inputs, (queue, buffer, jnp.cumsum(tiles)), tiles.sum())


def _buffered(product: Product, activation: Activation, inputs: Any, plan: Any) -> Array:
    (x, gates, weights), (queue, buffer, _) = inputs, plan
    size, top_k = len(buffer.sources), len(gates) // len(x)
    ranks = queue.places - queue.starts.at[queue.experts].get(mode="clip")
    inside = ranks < buffer.served.at[queue.experts].get(mode="fill", fill_value=0)
    slots = jnp.where(inside, buffer.offsets.at[queue.experts].get(mode="clip") + ranks, size)
    tokens, token_slots = buffer.sources[:, None] // top_k, slots.reshape(-1, top_k)

    rows = sum_rows(x, tokens, token_slots)
    shares = sum_rows(gates, buffer.sources[:, None], slots[:, None])
    sizes = jnp.diff(buffer.offsets, append=size)
    if weights.up_bias is not None:  # a row takes its expert's by a product, whose gradient needs no scatter
        numbers = jnp.arange(size)[:, None]
        owners = ((numbers >= buffer.offsets) & (numbers < buffer.offsets + sizes)).astype(x.dtype)
        up_bias, gate_bias = jax.tree.map(owners.__matmul__, (weights.up_bias, weights.gate_bias))
        weights = weights._replace(up_bias=up_bias, gate_bias=gate_bias)
    out = _multiply(lambda rows, matrices: product(rows, matrices, sizes), activation, rows, shares, weights)
    return sum_rows(out, token_slots, tokens)


def _multiply(
    product: Callable[[Array, Array], Array], activation: Activation, rows: Array, shares: Array, weights: ExpertWeights
) -> Array:
    """The gates scale the hidden units, so that their gradient does not need the last product's result."""
    up, gate = weights.inner(rows, lambda rows, matrices: checkpoint_name(product(rows, matrices), "mlp"))
    return product(_hidden(activation, up, gate, shares), weights.down)


@partial(jax.checkpoint, static_argnums=0, prevent_cse=False)
def _hidden(activation: Activation, up: Array, gate: Array | None, shares: Array) -> Array:
    up32, gate32 = jax.tree.map(lambda units: units.astype(jnp.float32), (up, gate))
    return (activate(activation, up32, gate32) * shares).astype(up.dtype)


def _tile_places(tile: int, top_k: int, weights: Any, plan: Any, number: Array) -> tuple[Any, Array]:
    queue, buffer, last_tiles = plan
    expert = jnp.sum(last_tiles <= number)
    earlier = jnp.where(expert > 0, last_tiles[expert - 1], 0)
    ranks = buffer.served[expert] + (number - earlier) * tile + jnp.arange(tile)
    picks = queue.order.at[queue.starts[expert] + ranks].get(mode="clip")
    picks = jnp.where(ranks < queue.loads[expert], picks, len(queue.order))
    return (picks // top_k, picks, weights.unflatten([expert] * weights.num_leaves)), picks // top_k


@jax.custom_vjp
def sum_rows(x: Float[Array, "I D"], index: Int[Array, "O m"], inverse: Int[Array, "I n"]) -> Float[Array, "O D"]:
    """Row o is the sum of the rows `index[o]`, less those that are out of range.

    `inverse[i]` lists where row i goes, so that the gradient is a gather too. A scatter is slower, and has no order.
    """
    parts = (take(x, rows).astype(jnp.float32) for rows in index.T)
    return reduce(jnp.add, parts).astype(x.dtype)


sum_rows.defvjp(
    lambda x, index, inverse: (sum_rows(x, index, inverse), (index, inverse)),
    lambda saved, grad: (sum_rows(grad, saved[1], saved[0]), None, None),
)
