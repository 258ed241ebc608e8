"""Muon's Newton-Schulz iteration. It equals optax's, whose loops a CPU runs one after another on one core."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lmc.ops.cpu import stored, transposed

STEPS, COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)


@jax.jit
def orthogonalize(x: Float[Array, "... M N"]) -> Float[Array, "... M N"]:
    """Each matrix with its singular vectors kept, and all but its tiniest singular values brought to about 1."""
    if x.shape[-2] > x.shape[-1]:
        return stored(transposed(orthogonalize(transposed(x))))
    a, b, c = COEFFICIENTS
    x = x / (jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-8)
    for _ in range(STEPS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x
