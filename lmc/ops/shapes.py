"""The arrays and shapes that several ops take.

B rows, T tokens in a row, N tokens in all, D width. Attention: S keys, H heads, G key/value heads, K key size, V value
size. Experts: E experts, k choices per token, F hidden units.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Hidden = Float[Array, "B T D"]

Queries = Float[Array, "B T H K"]
Keys = Float[Array, "B S G K"]
Values = Float[Array, "B S G V"]
Mixed = Float[Array, "B T H V"]  # what attention makes of them
Sinks = Float[Array, " H"] | None  # for each head, the score of one more key, whose value is zero

Vectors = Float[Array, "N D"]
Choices = Int[Array, "N k"]
Gates = Float[Array, "N k"]


class Heads(NamedTuple):
    """The shape of a layer's attention."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    causal: bool = True
    window: int | None = None
    dropout: float = 0.0
    sinks: bool = False

    @property
    def per_token(self) -> tuple[tuple[int, int], ...]:
        """The shapes of a token's queries, keys and values."""
        return (self.heads, self.key_size), (self.kv_heads, self.key_size), (self.kv_heads, self.value_size)


class Experts(NamedTuple):
    """The shape of a layer's routed experts."""

    experts: int
    chosen: int  # by each token
    width: int
    hidden: int
    gated: bool


class ExpertWeights(NamedTuple):
    """An expert computes `act(x @ up) @ down`, or with a gate `(act(x @ gate) * (x @ up)) @ down`.

    The biases of `up` and `gate` are here too. That of `down` needs no kernel: it is a sum weighted by the gates.
    """

    up: Float[Array, "E D F"]
    gate: Float[Array, "E D F"] | None
    down: Float[Array, "E F D"]
    up_bias: Float[Array, "E F"] | None = None
    gate_bias: Float[Array, "E F"] | None = None

    def inner(self, x: Array, product: Callable[[Array, Array], Array] = jnp.matmul) -> tuple[Array, Array | None]:
        """What the activation receives from `up` and from `gate`."""

        def project(matrices: Array, bias: Array | None) -> Array:
            return product(x, matrices) if bias is None else product(x, matrices) + bias

        return project(self.up, self.up_bias), None if self.gate is None else project(self.gate, self.gate_bias)

    def of(self, expert: Array, dtype: Any) -> "ExpertWeights":
        """The matrices of one expert, or of each in an array of them."""
        return jax.tree.map(lambda matrices: matrices[expert].astype(dtype), self)
