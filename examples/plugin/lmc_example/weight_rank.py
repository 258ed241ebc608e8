"""--run.probes weight_rank: the stable rank of each matrix, which is 1 if one direction holds all its weight."""

import math

import jax
import jax.numpy as jnp

from lmc.extend import Snapshot, register


@register("probe", "weight_rank")
def weight_rank(snapshot: Snapshot) -> dict[str, jax.Array]:
    ranks = {}
    for name, spec in snapshot.specs.items():
        if spec.role == "kernel":
            first, end = spec.inputs[0], spec.inputs[-1] + 1  # heads join into one matrix, and each expert is its own
            matrices = snapshot.params[name].reshape(-1, math.prod(spec.shape[first:end]), math.prod(spec.shape[end:]))
            energy = jnp.linalg.svd(matrices.astype(jnp.float32), compute_uv=False) ** 2
            ranks[name] = jnp.mean(energy.sum(1) / jnp.maximum(energy[:, 0], 1e-30))
    return ranks
