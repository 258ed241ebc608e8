"""The activations of MLPs and experts, by their names in the configuration."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from lmc.ops.cpu import stored, worth_steering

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
    """`activate`. On a CPU its gradient recomputes the values in between, which the compiler would keep in memory."""
    return _lean(name, up, gate) if worth_steering(up) else activate(name, up, gate)


def _backward(name: str, inputs: tuple[Array, Array | None], grad: Array) -> tuple[Array, Array | None]:
    return jax.vjp(partial(activate, name), *jax.tree.map(stored, inputs))[1](grad)


_lean = jax.custom_vjp(activate, nondiff_argnums=(0,))
_lean.defvjp(lambda name, up, gate: (activate(name, up, gate), (up, gate)), _backward)
