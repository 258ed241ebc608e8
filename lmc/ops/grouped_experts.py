"""Routed experts through a vendor's grouped product, megablox or tokamax, which takes runs of rows of any length."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from lmc.ops.activations import Activation
from lmc.ops.expert_buffer import Buffer, Product, queue_up, through_buffer
from lmc.ops.shapes import Choices, ExpertWeights, Gates, Vectors

# Both libraries work on multiples of this many rows.
LANES = 128
# Where other devices hold some of the experts, there is room for this many times an even share of the choices.
SLACK = 1.125


def grouped(
    product: Product,
    x: Vectors,
    choices: Choices,
    gates: Gates,
    weights: ExpertWeights,
    activation: Activation,
    share: float,
) -> Vectors:
    """As `batched`, but the experts share their room.

    Spare rows hold zeros and count as the last expert's, since the libraries leave rows of no group unwritten.
    """
    count, expected = len(weights.up), choices.size * min(SLACK * share, 1)
    multiple = _row_tile(expected, count)
    rows = jnp.arange(multiple * math.ceil(expected / multiple))
    queue = queue_up(choices, count)
    offsets = jnp.minimum(queue.starts, len(rows))
    sources = jnp.where(rows < queue.loads.sum(), queue.order.at[rows].get(mode="clip"), choices.size)
    buffer = Buffer(offsets, jnp.minimum(queue.loads, len(rows) - offsets), sources)
    return through_buffer(product, queue, buffer, x, gates, weights, activation)


def megablox_product(rows: Array, matrices: Array, sizes: Array, interpret: bool = False) -> Array:
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    tile = math.gcd(_row_tile(len(rows), len(matrices)), len(rows))

    def tiling(m: int, k: int, n: int) -> tuple[int, int, int]:
        return tile, _side(k, rows.dtype), _side(n, rows.dtype)

    return gmm(rows, matrices, sizes, rows.dtype, tiling, None, None, False, interpret)


def tokamax_product(rows: Array, matrices: Array, sizes: Array, implementation: str = "mosaic") -> Array:
    """The implementation is named, since tokamax would fall back to XLA's slow one without a word."""
    import tokamax

    return tokamax.ragged_dot(rows, matrices, sizes, implementation=implementation)


def _row_tile(rows: float, experts: int) -> int:
    return 4 * LANES if rows >= 4 * LANES * experts else LANES


def _side(size: int, dtype: Any) -> int:
    """The side of the fewest equal tiles that cover `size` and fit a TPU core's 16 MiB of vector memory."""
    lanes, most = math.ceil(size / LANES), 16 // jnp.dtype(dtype).itemsize
    return LANES * math.ceil(lanes / math.ceil(lanes / most))
