"""Running a list of layers: one by one, scanned, or as a pipeline."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

REMAT_POLICIES = {"matmuls": jax.checkpoint_policies.dots_with_no_batch_dims_saveable, "full": None}


def run_layers(
    blocks: Sequence[Any],
    x: Any,
    context: Any,
    caches: Sequence[Any] | None,
    *,
    remat: str,
    scan: bool,
    microbatches: int | None = None,
) -> tuple[Any, list[Any] | None, list[Any]]:
    """Apply each `block(x, context, cache, index) -> (x, cache, stats)`, and return x, caches and stats by layer.

    Blocks are pytrees, and every leaf of x, context and stats starts with the row axis.
    """

    def layer(block: Any, x: Any, context: Any, cache: Any, index: Any) -> Any:
        return block(x, context, cache, index)

    if remat != "none":
        layer = jax.checkpoint(layer, policy=REMAT_POLICIES[remat])

    given = list(caches or [None] * len(blocks))
    outputs: list[tuple[Any, Any]] = []
    for run in like_runs(blocks):
        if scan and len(run) > 1:

            def body(x: Any, inputs: Any) -> Any:
                block, cache, index = inputs
                x, *rest = layer(block, x, context, cache, index)
                return x, tuple(rest)

            stacked = stack([(blocks[index], given[index], index) for index in run])
            x, results = jax.lax.scan(body, x, stacked)
            outputs += unstack(results, len(run))
        else:
            for index in run:
                x, cache, stats = layer(blocks[index], x, context, given[index], index)
                outputs.append((cache, stats))
    return x, None if caches is None else [cache for cache, _ in outputs], [stats for _, stats in outputs]


def like_runs(blocks: Sequence[Any]) -> list[list[int]]:
    """The numbers of consecutive blocks that differ only in the values of their arrays."""

    def form(index: int) -> Any:
        leaves, structure = jax.tree.flatten(blocks[index])
        return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]

    return [list(run) for _, run in itertools.groupby(range(len(blocks)), form)]


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def unstack(tree: Any, count: int) -> list[Any]:
    return [jax.tree.map(lambda leaf, index=index: leaf[index], tree) for index in range(count)]
