"""Routed experts on a mesh: gather the tokens, multiply by the experts held here, and reduce-scatter the results."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from lmc.ops import accelerator_kernels
from lmc.ops.batched_experts import batched
from lmc.ops.expert_weights import ExpertWeights
from lmc.ops.tiled_experts import tiled
from lmc.parallel.axes import free_axes, layout, on_cpu, per_device, split

KERNELS: dict[str, Callable[..., Array]] = {
    "tiled": tiled,
    "batched": batched,
    "megablox": accelerator_kernels.megablox,
}
# A round of `_in_rounds` has room for this many times a device's even share of the choices.
ROUND_SLACK = 1.25


def run_experts(
    x: Float[Array, "B T D"],
    choices: Int[Array, "B T k"],
    gates: Float[Array, "B T k"],
    weights: ExpertWeights,
    activation: str,
    kernel: str = "auto",
) -> Float[Array, "B T D"]:
    """Each token's chosen experts, weighted by its gates and summed. No token is dropped, however uneven the load."""
    if kernel == "auto":
        kernel = "tiled" if on_cpu() else "batched"
    count, _, width = weights.up.shape
    experts, units = split(count, "experts"), split(width, "mlp")
    tokens = layout(x.shape[:2], "batch", "sequence")
    multiply = KERNELS[kernel]
    if kernel == "batched" and experts:
        multiply = functools.partial(_in_rounds, multiply, free_axes()["expert"])
    # Devices that hold different weights must see the same tokens, and their results add up.
    partial_over = (*experts, *units)
    gathers = [(name, dim) for dim, names in enumerate(tokens) for name in _names(names) if name in partial_over]
    sums = tuple(name for name in partial_over if name not in dict(gathers))

    def local(inputs: tuple[Array, Array, Array], weights: ExpertWeights, numbers: Array) -> Array:
        for name, dim in gathers:
            inputs = jax.lax.all_gather(inputs, name, axis=dim, tiled=True)
        x, choices, gates = (part.reshape(-1, part.shape[-1]) for part in inputs)
        if experts:
            choices -= numbers[0]
        y = multiply(x, choices, gates, weights, activation).reshape(inputs[0].shape)
        for name, dim in reversed(gathers):
            y = jax.lax.psum_scatter(y, name, scatter_dimension=dim, tiled=True)
        return jax.lax.psum(y, sums) if sums else y

    inward: Any = P(experts, None, units)
    outward: Any = P(experts, units)
    weight_specs = ExpertWeights(up=inward, gate=None if weights.gate is None else inward, down=outward)
    run = per_device(local, (tokens, weight_specs, P(experts)), tokens)
    return run((x, choices, gates), weights, jnp.arange(count))


def _names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else entry or ()


def _in_rounds(
    kernel: Callable[..., Array],
    devices: int,
    x: Float[Array, "N D"],
    choices: Int[Array, "N k"],
    gates: Float[Array, "N k"],
    weights: ExpertWeights,
    activation: str,
) -> Float[Array, "N D"]:
    """Give a kernel with fixed shapes only the choices whose experts are here, or it would do all devices' work.

    One round serves even routing. More follow, as many as the load needs.
    """
    flat = jnp.where((choices >= 0) & (choices < len(weights.up)), choices, -1).ravel()
    room = math.ceil(len(flat) * min(ROUND_SLACK / devices, 1))
    rounds = jnp.pad(jnp.argsort(flat < 0), (0, -len(flat) % room), constant_values=len(flat)).reshape(-1, room)

    @jax.checkpoint
    def one_round(picks: Array) -> Array:
        chosen, token = flat.at[picks].get(mode="fill", fill_value=-1), picks // choices.shape[1]
        zeros = jnp.zeros(x.shape, jnp.float32)

        def work() -> Array:
            rows, shares = x.at[token].get(mode="clip"), gates.ravel().at[picks].get(mode="clip")
            y = kernel(rows, chosen[:, None], shares[:, None], weights, activation)
            return zeros.at[token].add(y.astype(jnp.float32), mode="drop")

        return jax.lax.cond(chosen[0] >= 0, work, lambda: zeros)

    total, _ = jax.lax.scan(lambda y, picks: (y + one_round(picks), None), jnp.zeros(x.shape, jnp.float32), rounds)
    return total.astype(x.dtype)
