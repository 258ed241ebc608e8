"""Pipeline parallelism: microbatches pass from stage to stage, and differentiation runs the schedule backwards."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from lmc.parallel.axes import ROW_AXES, free_axes, on_cpu


def run_pipeline(
    run_stage: Callable[[Any, Any, Any], tuple[Any, Any]], weights: Any, x: Any, context: Any, microbatches: int | None
) -> tuple[Any, Any]:
    """Apply `run_stage(weights, x, context) -> (x, notes)` with each stage's weights in turn.

    Leaves of `weights` and of the returned notes start with the stage axis. With M microbatches and S stages, the
    schedule has M + S - 1 ticks, so a stage is idle for S - 1 of them. It then computes on stale input, which is
    dropped. A batch too small for `microbatches`, as in evaluation, is cut into fewer.
    """
    sizes = free_axes()
    stages, rows = sizes["stage"], len(jax.tree.leaves(x)[0])
    sharing = math.prod(sizes.get(name, 1) for name in ROW_AXES if name != "stage")
    count = math.gcd(microbatches or stages, rows // math.gcd(rows, sharing))

    # A microbatch is every count-th row, so that each device keeps the rows that it has.
    def cut(leaf: jax.Array) -> jax.Array:
        return leaf.reshape(rows // count, count, *leaf.shape[1:]).swapaxes(0, 1)

    def join(leaf: jax.Array) -> jax.Array:
        return leaf.swapaxes(0, 1).reshape(rows, *leaf.shape[2:])

    # The input's gradient is summed over the stages, and the CPU compiler aborts on that sum in bfloat16.
    dtypes = jax.tree.map(lambda leaf: leaf.dtype, x)
    x = jax.tree.map(lambda leaf: leaf.astype(jnp.float32) if on_cpu() and leaf.dtype == jnp.bfloat16 else leaf, x)

    def schedule(weights: Any, number: jax.Array, inputs: Any, contexts: Any) -> Any:
        weights, stage, inputs = _at(weights, 0), number[0], jax.tree.map(jnp.astype, inputs, dtypes)

        def tick(received: Any, time: jax.Array) -> Any:
            current = jnp.clip(time - stage, 0, count - 1)
            x = jax.tree.map(lambda new, old: jnp.where(stage == 0, new, old), _at(inputs, current), received)
            x, notes = run_stage(weights, x, _at(contexts, current))
            return jax.lax.ppermute(x, "stage", [(index, (index + 1) % stages) for index in range(stages)]), (x, notes)

        _, (outputs, notes) = jax.lax.scan(tick, _at(inputs, 0), jnp.arange(count + stages - 1))
        outputs = jax.tree.map(lambda leaf: jnp.where(stage == stages - 1, leaf[stages - 1 :], 0), outputs)
        notes = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, stage, count), notes)
        return jax.tree.map(lambda leaf: join(leaf)[None], (outputs, notes))

    by_stage = P("stage")
    outputs, notes = jax.shard_map(
        schedule, in_specs=(by_stage, by_stage, P(), P()), out_specs=by_stage, axis_names={"stage"}, check_vma=False
    )(weights, jnp.arange(stages), *jax.tree.map(cut, (x, context)))
    # Only the last stage's outputs are not zero.
    return jax.tree.map(lambda leaf: leaf.sum(0), outputs), notes


def _at(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)
