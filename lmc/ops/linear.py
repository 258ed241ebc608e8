"""Projections, with a gradient that stays on the CPU's fast matrix kernel."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lmc.ops.fences import stored, transposed, worth_steering


def project(x: Array, kernel: Array, axes: int) -> Array:
    """`jnp.tensordot`: sum over the last `axes` axes of `x` and the first of `kernel`."""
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


_product = jax.custom_vjp(lambda x, kernel: x @ kernel)
_product.defvjp(_forward, _backward)
