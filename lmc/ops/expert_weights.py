"""The matrices of routed experts, as every expert kernel takes them."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float


class ExpertWeights(NamedTuple):
    """An expert computes `act(x @ up) @ down`, or with a gate `(act(x @ gate) * (x @ up)) @ down`."""

    up: Float[Array, "E D F"]
    gate: Float[Array, "E D F"] | None
    down: Float[Array, "E F D"]

    def of(self, expert: Array, dtype: Any) -> "ExpertWeights":
        """The matrices of one expert, or of each in an array of them."""
        return jax.tree.map(lambda matrices: matrices[expert].astype(dtype), self)
