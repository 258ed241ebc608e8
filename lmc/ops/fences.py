"""Telling XLA's CPU compiler where to keep an array in memory.

Left alone, it recomputes cheap elementwise results inside each of their readers. The gradient of the residual stream is
then summed afresh from all later layers at every layer, and a transposition gathers from many arrays with a stride,
ten times slower than from one. Accelerators fuse well and split arrays are the partitioner's, so both are left alone.
"""

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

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


_barrier = jax.jit(lax.optimization_barrier)
_fence = jax.custom_vjp(lambda x: x)
_fence.defvjp(lambda x: (stored(x), None), lambda _, grad: (stored(grad),))
