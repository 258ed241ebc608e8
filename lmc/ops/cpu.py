"""Steering XLA's CPU compiler. Accelerators, and arrays that a mesh splits, are left alone.

By itself the compiler recomputes cheap elementwise results inside each of their readers. The gradient of the residual
stream is then summed afresh from all later layers at every layer, and a transposition gathers from many arrays with a
stride, ten times slower than from one.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Float

from lmc.parallel.axes import free_axes, on_cpu

# Below this many values, steering the compiler costs more than it saves.
SMALL = 2**13


def worth_steering(x: Array) -> bool:
    """Whether `x` is large, and whole on a CPU."""
    return x.size >= SMALL and on_cpu() and not free_axes()


def stored(x: Array) -> Array:
    """`x`, computed once. The CPU compiler drops a bare barrier before it fuses, but cannot fuse through a call."""
    if not worth_steering(x):
        return x
    with set_xla_metadata(inlineable="false"):
        return _barrier(x)


def fence(x: Array) -> Array:
    """`x`. Under differentiation, both it and its gradient are `stored`."""
    return _fence(x) if worth_steering(x) else x


def transposed(x: Array) -> Array:
    """`x.mT` in memory of its own. Folded into a product's left side, it would select a kernel of half the speed."""
    return lax.optimization_barrier(stored(x).mT) if worth_steering(x) else x.mT


def recomputed(function: Callable[..., Array], *inputs: Any) -> Array:
    """`function(*inputs)`. Its gradient recomputes the values in between, which the compiler would keep in memory."""
    return _recomputed(function, inputs) if worth_steering(inputs[0]) else function(*inputs)


def project(x: Array, kernel: Array, axes: int) -> Array:
    """`jnp.tensordot`, with a gradient that stays on the fast matrix kernel."""
    if not worth_steering(x):
        return jnp.tensordot(x, kernel, axes)
    fan_in = math.prod(kernel.shape[:axes])
    y = _product(x.reshape(-1, fan_in), kernel.reshape(fan_in, -1))
    return y.reshape(*x.shape[:-axes], *kernel.shape[axes:])


def _forward(x: Float[Array, "N I"], kernel: Float[Array, "I O"]) -> tuple[Array, tuple[Array, Array]]:
    x = stored(x)
    return x @ kernel, (x, kernel)


def _backward(saved: tuple[Array, Array], grad: Float[Array, "N O"]) -> tuple[Array, Array]:
    """The kernel's gradient needs one operand transposed, and the narrower is the cheaper."""
    (x, kernel), grad = saved, stored(grad)
    d_kernel = transposed(x) @ grad if x.shape[1] <= grad.shape[1] else stored(transposed(transposed(grad) @ x))
    return grad @ kernel.T, d_kernel


def table_product(x: Float[Array, "... D"], table: Float[Array, "V D"]) -> Float[Array, "... V"]:
    """In float32. The kernel repacks its right operand at each call, so for a few rows the table goes on the left."""
    if x.ndim == 2 and len(x) > 1 and worth_steering(table):
        apart = lax.optimization_barrier
        return apart(jnp.matmul(table, apart(x.T), preferred_element_type=jnp.float32)).T
    return jnp.einsum("...d,vd->...v", x, table, preferred_element_type=jnp.float32)


_product = jax.custom_vjp(lambda x, kernel: x @ kernel)
_product.defvjp(_forward, _backward)
_recomputed = jax.custom_vjp(lambda function, inputs: function(*inputs), nondiff_argnums=(0,))
_recomputed.defvjp(
    lambda function, inputs: (function(*inputs), inputs),
    lambda function, inputs, grad: (jax.vjp(function, *jax.tree.map(stored, inputs))[1](grad),),
)
_barrier = jax.jit(lax.optimization_barrier)
_fence = jax.custom_vjp(lambda x: x)
_fence.defvjp(lambda x: (stored(x), None), lambda _, grad: (stored(grad),))
