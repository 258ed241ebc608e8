"""From the products of hidden states and a head's table to logits. Letters: V vocabulary."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# The logit of a row that only pads the table. It is finite, so that no difference of logits is NaN.
NEVER = -1e30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SoftCap:
    """Stands in the place of a head's bias, so that no loss can take the head and leave the cap out."""

    limit: float = field(metadata={"static": True})
    padding: Float[Array, " V"] | None = None  # added after the cap, which would otherwise lift NEVER

    def slopes(self, products: Array) -> Array:
        return 1 - jnp.tanh(products / self.limit) ** 2


Bias = Float[Array, " V"] | SoftCap | None


def as_logits(products: Float[Array, "... V"], bias: Bias) -> Float[Array, "... V"]:
    if isinstance(bias, SoftCap):
        return as_logits(bias.limit * jnp.tanh(products / bias.limit), bias.padding)
    return products if bias is None else products + bias


def padded_bias(bias: Bias, rows: int, padding: int) -> Bias:
    """For a table of `rows` that gains `padding` more, which have no probability."""
    offsets = bias.padding if isinstance(bias, SoftCap) else bias
    offsets = jnp.pad(jnp.zeros(rows) if offsets is None else offsets, (0, padding), constant_values=NEVER)
    return replace(bias, padding=offsets) if isinstance(bias, SoftCap) else offsets
