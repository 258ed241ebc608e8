"""Cross-entropy over a vocabulary."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def token_losses(
    hidden: Float[Array, "B T D"],
    table: Float[Array, "V D"],
    bias: Float[Array, " V"] | None,
    targets: Int[Array, "B T"],
) -> Float[Array, "B T"]:
    """Each target's loss in nats."""
    logits = jnp.einsum("btd,vd->btv", hidden, table.astype(hidden.dtype), preferred_element_type=jnp.float32)
    logits = logits if bias is None else logits + bias
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, targets[..., None], -1, mode="clip")[..., 0]


def cross_entropy(
    hidden: Float[Array, "B T D"],
    table: Float[Array, "V D"],
    bias: Float[Array, " V"] | None,
    targets: Int[Array, "B T"],
    weights: Float[Array, "B T"],
) -> Float[Array, ""]:
    """The weighted sum of the targets' losses."""
    return jnp.sum(token_losses(hidden, table, bias, targets) * weights)
