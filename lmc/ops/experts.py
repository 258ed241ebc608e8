"""Routed experts on a mesh: bring the tokens to the experts held here, multiply, and take the results back."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from lmc.ops.activations import Activation, activate
from lmc.ops.batched_experts import batched
from lmc.ops.expert_exchange import exchanged
from lmc.ops.grouped_experts import grouped, megablox_product, tokamax_product
from lmc.ops.shapes import Choices, ExpertWeights, Gates, Hidden, Vectors
from lmc.ops.tiled_experts import tiled
from lmc.parallel.axes import layout, on_cpu, per_device, split


def every_expert(
    x: Vectors, choices: Choices, gates: Gates, weights: ExpertWeights, activation: Activation, share: float = 1.0
) -> Vectors:
    """The definition that every kernel must match. Each expert in turn multiplies all the tokens."""

    @jax.checkpoint
    def one(number: Array, own: ExpertWeights) -> Array:
        hidden = activate(activation, *own.inner(x))
        return (hidden @ own.down) * jnp.sum(gates * (choices == number), axis=1, keepdims=True)

    experts = jnp.arange(len(weights.up)), weights
    return jax.lax.scan(lambda y, expert: (y + one(*expert), None), jnp.zeros_like(x), experts)[0]


KERNELS: dict[str, Callable[..., Array]] = {
    "reference": every_expert,
    "tiled": tiled,
    "batched": batched,
    "megablox": partial(grouped, megablox_product),
    "tokamax": partial(grouped, tokamax_product),
}


def run_experts(
    x: Hidden,
    choices: Int[Array, "B T k"],
    gates: Float[Array, "B T k"],
    weights: ExpertWeights,
    activation: Activation,
    kernel: str = "auto",
    exchange: str = "auto",
) -> Hidden:
    """Each token's chosen experts, weighted by its gates and summed. No token is dropped, however uneven the load.

    Under `mesh.expert`, a device gathers all its group's tokens, or with the `ragged` exchange is sent those it needs.
    """
    if kernel == "auto":
        kernel = "tiled" if on_cpu() else "batched"
    count, _, width = weights.up.shape
    experts, units = split(count, "experts"), split(width, "mlp")
    tokens = layout(x.shape[:2], "batch", "sequence")
    ragged = exchange == "ragged" and bool(experts) and "expert" in _names(tokens[0])
    # Devices that hold different weights must see the same tokens, and their results add up.
    partial_over = units if ragged else (*experts, *units)
    gathers = [(name, dim) for dim, names in enumerate(tokens) for name in _names(names) if name in partial_over]
    sums = tuple(name for name in partial_over if name not in dict(gathers))

    def local(inputs: tuple[Array, Array, Array], weights: ExpertWeights, numbers: Array) -> Array:
        for name, dim in gathers:
            inputs = jax.lax.all_gather(inputs, name, axis=dim, tiled=True)
        x, choices, gates = (part.reshape(-1, part.shape[-1]) for part in inputs)
        if ragged:
            y = exchanged(KERNELS[kernel], numbers[0] // len(numbers), x, choices, gates, weights, activation)
        else:
            choices = choices - numbers[0] if experts else choices
            y = KERNELS[kernel](x, choices, gates, weights, activation, len(numbers) / count)
        y = y.reshape(inputs[0].shape)
        for name, dim in reversed(gathers):
            y = jax.lax.psum_scatter(y, name, scatter_dimension=dim, tiled=True)
        return jax.lax.psum(y, sums) if sums else y

    inward: Any = P(experts, None, units)
    outward: Any = P(experts, units)
    weight_specs = ExpertWeights(up=inward, gate=inward, down=outward, up_bias=outward, gate_bias=outward)
    run = per_device(local, (tokens, weight_specs, P(experts)), tokens)
    return run((x, choices, gates), weights, jnp.arange(count))


def _names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else entry or ()
