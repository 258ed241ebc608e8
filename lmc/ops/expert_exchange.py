"""Sending each choice's token to the one device that holds its expert, and the result back.

Letters: N tokens on this device, P devices along `expert`, E experts on each.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from lmc.ops.activations import Activation
from lmc.ops.expert_buffer import Queue, queue_up, sum_rows
from lmc.ops.leftovers import Method, with_leftovers
from lmc.ops.shapes import Choices, ExpertWeights, Gates, Vectors

# In one round, a device can receive this many times its even share of the choices.
SLACK = 1.25


class _Routes(NamedTuple):
    """One slice of rows from each device (first axis) to each device (second axis)."""

    origins: Int[Array, "P P"]  # where it starts at the sender
    targets: Int[Array, "P P"]  # and at the receiver
    sizes: Int[Array, "P P"]
    device: Int[Array, ""]  # this one

    def back(self) -> "_Routes":
        return _Routes(self.targets.T, self.origins.T, self.sizes.T, self.device)


class _Plan(NamedTuple):
    queue: Queue
    loads: Int[Array, "P P E"]  # by sender, receiver and the receiver's expert
    device: Int[Array, ""]


def exchanged(
    kernel: Callable[..., Array],
    device: Array,
    x: Vectors,
    choices: Choices,
    gates: Gates,
    weights: ExpertWeights,
    activation: Activation,
) -> Vectors:
    """`kernel` over the experts of all devices along `expert`, of which this is number `device`.

    One round serves all but very uneven routing. All devices know all loads, and so agree on any further rounds.
    """
    devices, count = jax.lax.axis_size("expert"), len(weights.up)
    queue = queue_up(choices, devices * count)
    loads = jax.lax.all_gather(queue.loads, "expert").reshape(devices, devices, count)
    room = 8 * math.ceil(SLACK * choices.size / 8)
    rounds = -(-loads.sum((0, 2)).max() // room)

    one_round = partial(_round, kernel, activation, room)
    inputs = x, gates.astype(jnp.float32).reshape(-1, 1), weights
    whole = jax.tree.map(lambda _: ..., inputs)
    method = Method(
        lambda inputs, plan: one_round(inputs, plan, 0),
        lambda *_: (whole, ...),
        lambda inputs, plan, trip: one_round(inputs, plan, trip + 1),
    )
    return with_leftovers(method, inputs, _Plan(queue, loads, device), rounds - 1)


def _round(
    kernel: Callable[..., Array], activation: Activation, room: int, inputs: Any, plan: _Plan, number: Any
) -> Array:
    """What a device is sent forms one line, sender after sender. A round takes the next `room` rows of each line."""
    (x, gates, weights), queue, count = inputs, plan.queue, plan.loads.shape[2]
    totals, first = plan.loads.sum(2), number * room
    at_sender, in_line = jnp.cumsum(totals, 1) - totals, jnp.cumsum(totals, 0) - totals
    start, end = jnp.clip(in_line, first, first + room), jnp.clip(in_line + totals, first, first + room)
    routes = _Routes(at_sender + jnp.clip(start - in_line, 0, totals), start - first, end - start, plan.device)

    ends = jnp.cumsum(plan.loads[:, plan.device].ravel())
    runs = jnp.searchsorted(ends, first + jnp.arange(room), side="right")
    experts = jnp.where(runs < len(ends), runs % count, -1)

    tokens, places = queue.order[:, None] // (len(gates) // len(x)), queue.places.reshape(len(x), -1)
    rows = _send(room, len(gates), sum_rows(x, tokens, places), routes)
    shares = _send(room, len(gates), sum_rows(gates, queue.order[:, None], queue.places[:, None]), routes)
    out = kernel(rows, experts[:, None], shares, weights, activation, len(gates) / room)
    return sum_rows(_send(len(gates), room, out, routes.back()), places, tokens)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _send(received: int, sent: int, rows: Array, routes: _Routes) -> Array:
    """Turn `sent` rows into `received` ones, which are zero where nothing arrives. The gradient takes the way back."""
    origins, targets, sizes, device = routes
    empty = jnp.zeros((received, *rows.shape[1:]), rows.dtype)
    return jax.lax.ragged_all_to_all(
        rows, empty, origins[device], sizes[device], targets[device], sizes[:, device], axis_name="expert"
    )


_send.defvjp(
    lambda received, sent, rows, routes: (_send(received, sent, rows, routes), routes),
    lambda received, sent, routes, grad: (_send(sent, received, grad, routes.back()), None),
)
