"""Dropless routed experts in plain XLA: equal room for each expert, and one batched product that copies no weights."""

import math

import jax.numpy as jnp
from jaxtyping import Array

from lmc.ops.activations import Activation
from lmc.ops.expert_buffer import Buffer, queue_up, through_buffer
from lmc.ops.shapes import Choices, ExpertWeights, Gates, Vectors
from lmc.ops.tiled_experts import tiled

# Each expert has room for this many times its even share of the choices.
SLACK = 1.25


def batched(
    x: Vectors, choices: Choices, gates: Gates, weights: ExpertWeights, activation: Activation, share: float = 1.0
) -> Vectors:
    """Each token's sum over its chosen experts, weighted by `gates`.

    A choice outside [0, E) adds nothing. Under even routing, `share` of the choices would lie inside.
    """
    count = len(weights.up)
    load = share * choices.size / count
    if load < 0.5:  # as in decoding, where reading the idle experts' weights would take most of the time
        return tiled(x, choices, gates, weights, activation, share)
    multiple = 128 if load >= 1024 else 8
    room = min(multiple * math.ceil(SLACK * load / multiple), len(x))

    queue, ranks = queue_up(choices, count), jnp.arange(room)
    picks = queue.order.at[queue.starts[:, None] + ranks].get(mode="clip")
    sources = jnp.where(ranks < queue.loads[:, None], picks, choices.size).ravel()
    buffer = Buffer(room * jnp.arange(count), jnp.minimum(queue.loads, room), sources)
    return through_buffer(_product, queue, buffer, x, gates, weights, activation)


def _product(rows: Array, matrices: Array, _: Array) -> Array:
    return (rows.reshape(len(matrices), -1, rows.shape[1]) @ matrices).reshape(len(rows), -1)
