"""A kernel of fixed shapes, and a loop over the work that it had no room for.

The loop usually makes no trip, and must then cost nothing. Differentiated by JAX, a `cond` fills residuals and
gradients with zeros, and a loop of unknown length is refused. Here each trip works in place on what the kernel gave.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jaxtyping import Array, Int


class Method(NamedTuple):
    """`inputs` is a tree of the arrays that get gradients, and `plan` one of those that do not."""

    main: Callable[[Any, Any], Array]  # from the inputs and the plan
    # From the plan and a trip's number: an index into each input, and one into the result. Either may be `...`.
    places: Callable[[Any, Array], tuple[Any, Any]]
    extra: Callable[[Any, Any, Array], Array]  # from those parts of the inputs, the plan and the trip's number
    replaces: bool = False  # whether a trip's result overwrites the kernel's. Otherwise the two add up.


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def with_leftovers(method: Method, inputs: Any, plan: Any, trips: Int[Array, ""]) -> Array:
    """`method.main`, completed by `trips` calls of `method.extra`. Inputs are read with `take`."""
    return _finish(method, method.main(inputs, plan), inputs, plan, trips)


def _finish(method: Method, result: Array, inputs: Any, plan: Any, trips: Array) -> Array:
    def trip(number: Array, result: Array) -> Array:
        sources, target = method.places(plan, number)
        part = method.extra(jax.tree.map(take, inputs, sources), plan, number)
        return _put(method, result, target, part)

    return lax.fori_loop(0, trips, trip, result)


def _forward(method: Method, inputs: Any, plan: Any, trips: Array) -> tuple[Array, Any]:
    result, pull_back = jax.vjp(lambda inputs: method.main(inputs, plan), inputs)
    return _finish(method, result, inputs, plan, trips), (pull_back, inputs, plan, trips)


def _backward(method: Method, saved: Any, grad: Array) -> tuple[Any, None, None]:
    pull_back, inputs, plan, trips = saved

    def trip(number: Array, totals: Any) -> Any:
        sources, target = method.places(plan, number)
        parts = jax.tree.map(take, inputs, sources)
        _, pull_back = jax.vjp(lambda parts: method.extra(parts, plan, number), parts)
        return jax.tree.map(partial(_put, method), totals, sources, pull_back(take(grad, target))[0])

    return lax.fori_loop(0, trips, trip, pull_back(grad)[0]), None, None


def take(array: Array, index: Any) -> Array:
    """An index that is out of range reads zeros."""
    return array if index is ... else array.at[index].get(mode="fill", fill_value=0)


def _put(method: Method, array: Array, index: Any, part: Array) -> Array:
    if index is ...:  # not as a scatter, whose empty index crashes JAX 0.11's partitioner
        return part if method.replaces else array + part
    place = array.at[index]
    return place.set(part, mode="drop") if method.replaces else place.add(part, mode="drop")


with_leftovers.defvjp(_forward, _backward)
