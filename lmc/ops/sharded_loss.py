"""The chunked loss on a mesh: each device scores its own tokens, and `tensor` splits the vocabulary."""

from collections.abc import Callable

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from lmc.ops import loss
from lmc.ops.embedding import assembled
from lmc.ops.precision import full_precision
from lmc.parallel.axes import constrain, free_axes, layout, on_cpu, per_device

# The logit of a row that only pads the table. It is finite, so that no difference of logits is NaN.
_NEVER = -1e30
# On an accelerator the table is padded to a multiple of this, or it and the logits would be padded in every chunk.
ROW_MULTIPLE = 128


def cross_entropy(
    hidden: Float[Array, "B T D"],
    table: Float[Array, "V D"],
    bias: Float[Array, " V"] | None,
    targets: Int[Array, "B T"],
    weights: Float[Array, "B T"],
) -> Float[Array, ""]:
    """`loss.cross_entropy` on the active mesh, if there is one."""
    return _shared_out(lambda *args: loss.cross_entropy(*args)[None, None], hidden, table, bias, targets, weights).sum()


def token_losses(
    hidden: Float[Array, "B T D"],
    table: Float[Array, "V D"],
    bias: Float[Array, " V"] | None,
    targets: Int[Array, "B T"],
) -> Float[Array, "B T"]:
    """`loss.token_losses` on the active mesh, if there is one."""
    return _shared_out(loss.token_losses, hidden, table, bias, targets)


def _shared_out(score: Callable[..., Array], hidden: Array, table: Array, bias: Array | None, *others: Array) -> Array:
    """Chunks must be cut from a device's own tokens. The sums over the vocabulary are left to the compiler."""
    table = assembled(table, hidden.dtype) if free_axes() else table
    if padding := -len(table) % (free_axes().get("tensor", 1) * (1 if on_cpu() else ROW_MULTIPLE)):
        bias = jnp.pad(jnp.zeros(len(table)) if bias is None else bias, (0, padding), constant_values=_NEVER)
        table = jnp.pad(table, ((0, padding), (0, 0)))
    if not free_axes():
        with full_precision(hidden.dtype):
            return score(hidden, table, bias, *others)

    def local(hidden: Array, table: Array, bias: Array | None, *others: Array) -> Array:
        return score(constrain(hidden, None, None, None), constrain(table, "vocab", None), bias, *others)

    tokens = layout(hidden.shape[:2], "batch", "length")
    run = per_device(local, (tokens, P(), P(), *[tokens] * len(others)), tokens, automatic=("tensor",))
    with full_precision(hidden.dtype):
        return run(hidden, table, bias, *others)
