"""The activations of MLPs and experts, by their names in the configuration."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from lmc.ops.cpu import recomputed

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


def activate(name: str, up: Array, gate: Array | None) -> Array:
    """The hidden units of a plain or a gated MLP."""
    return ACTIVATIONS[name](up) if gate is None else ACTIVATIONS[name](gate) * up


def activate_leanly(name: str, up: Array, gate: Array | None) -> Array:
    """`activate`, for a gradient that keeps only `up` and `gate` where that is faster."""
    return recomputed(partial(activate, name), up, gate)
