"""Routed experts on a mesh: gather the tokens, multiply by the experts held here, and reduce-scatter the results."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from lmc.ops import accelerator_kernels, local_experts
from lmc.ops.local_experts import ExpertWeights
from lmc.parallel.axes import per_device, split

KERNELS: dict[str, Callable[..., Array]] = {
    "tiled": local_experts.tiled,
    "batched": local_experts.batched,
    "megablox": accelerator_kernels.megablox,
}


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
        kernel = "tiled" if jax.default_backend() == "cpu" else "batched"
    count, _, width = weights.up.shape
    experts, units = split(count, "experts"), split(width, "mlp")
    tokens = (split(x.shape[0], "batch"), split(x.shape[1], "sequence"))
    # Devices that hold different weights must see the same tokens, and their results add up.
    partial_over = (*experts, *units)
    gathers = [(name, dim) for dim, names in enumerate(tokens) for name in names if name in partial_over]
    sums = tuple(name for name in partial_over if name not in dict(gathers))

    def local(inputs: tuple[Array, Array, Array], weights: ExpertWeights, numbers: Array) -> Array:
        for name, dim in gathers:
            inputs = jax.lax.all_gather(inputs, name, axis=dim, tiled=True)
        x, choices, gates = (part.reshape(-1, part.shape[-1]) for part in inputs)
        if experts:
            choices -= numbers[0]
        y = KERNELS[kernel](x, choices, gates, weights, activation).reshape(inputs[0].shape)
        for name, dim in reversed(gathers):
            y = jax.lax.psum_scatter(y, name, scatter_dimension=dim, tiled=True)
        return jax.lax.psum(y, sums) if sums else y

    inward = P(experts, None, units)
    weight_specs = ExpertWeights(up=inward, gate=None if weights.gate is None else inward, down=P(experts, units))
    run = per_device(local, (P(*tokens), weight_specs, P(experts)), P(*tokens))
    return run((x, choices, gates), weights, jnp.arange(count))
