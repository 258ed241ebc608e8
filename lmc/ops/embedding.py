"""Looking up a table's rows on a mesh.

Each device gathers for itself. XLA splits a gather by replicating its result, and on some meshes aborts instead.
"""

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from lmc.parallel.axes import constrain, free_axes, layout, per_device, split


def look_up(table: Float[Array, "V D"], ids: Int[Array, "B T"], axis: str | None = "vocab") -> Float[Array, "B T D"]:
    """`axis` is the rows' logical name. An id outside the table gives NaN, not the nearest row as indexing would."""

    def local(table: Array, ids: Array) -> Array:
        return jnp.take(table, ids, axis=0, mode="fill")

    if not free_axes():
        return local(table, ids)
    tokens, columns = layout(ids.shape, "batch", "length"), split(table.shape[1], "mlp")
    vectors = per_device(local, (P(None, columns), tokens), P(*tokens, columns))(assembled(table, axis), ids)
    return constrain(vectors, "batch", "length", None)


def assembled(table: Float[Array, "V D"], axis: str | None = "vocab") -> Float[Array, "V D"]:
    """A stored table, gathered over every axis but `tensor`, which splits its rows or else its columns."""
    return constrain(table, axis, None) if not axis or split(len(table), axis) else constrain(table, None, "mlp")
