"""The activations of MLPs and experts, by their names in the configuration."""

from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Clamped:
    """gpt-oss's gated unit, whose inputs are bounded, and which passes the gate on where `up` is 0."""

    name: str
    limit: float


Activation = str | Clamped


def activate(kind: Activation, up: Array, gate: Array | None) -> Array:
    """The hidden units of a plain or a gated MLP."""
    if isinstance(kind, Clamped):
        assert gate is not None
        return ACTIVATIONS[kind.name](jnp.minimum(gate, kind.limit)) * (jnp.clip(up, -kind.limit, kind.limit) + 1)
    return ACTIVATIONS[kind](up) if gate is None else ACTIVATIONS[kind](gate) * up


def activate_leanly(kind: Activation, up: Array, gate: Array | None) -> Array:
    """`activate`, for a gradient that keeps only `up` and `gate` where that is faster."""
    return recomputed(partial(activate, kind), up, gate)
