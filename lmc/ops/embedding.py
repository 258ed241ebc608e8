"""Looking up a table's rows on a mesh.

Each device gathers for itself. XLA splits a gather by replicating its result, and on some meshes aborts instead.
"""

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from lmc.parallel.axes import constrain, free_axes, layout, on_cpu, per_device, split


def look_up(
    table: Float[Array, "V D"], ids: Int[Array, "B T"], axis: str | None = "vocab", dtype: DTypeLike = jnp.float32
) -> Float[Array, "B T D"]:
    """The rows, rounded to `dtype`. `axis` is their logical name.

    An id outside the table gives NaN, not the nearest row as indexing would.
    """

    def local(table: Array, ids: Array) -> Array:
        # A frequent token's gradient is a sum of thousands of rows, which needs float32.
        return jnp.take(table.astype(jnp.float32), ids, axis=0, mode="fill").astype(dtype)

    if not free_axes():
        return local(table, ids)
    tokens, columns = layout(ids.shape, "batch", "length"), split(table.shape[1], "mlp")
    vectors = per_device(local, (P(None, columns), tokens), P(*tokens, columns))(assembled(table, dtype, axis), ids)
    return constrain(vectors, "batch", "length", None)


def assembled(table: Float[Array, "V D"], dtype: DTypeLike, axis: str | None = "vocab") -> Float[Array, "V D"]:
    """A stored table, gathered over every axis but `tensor`, which splits its rows or else its columns.

    It travels in `dtype`, and so does its gradient; but not on a CPU, whose compiler aborts on some 16-bit sums.
    """
    table = table if on_cpu() else table.astype(dtype)
    return constrain(table, axis, None) if not axis or split(len(table), axis) else constrain(table, None, "mlp")
