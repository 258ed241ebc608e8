"""Running a list of layers: one by one, scanned or as a pipeline, and rematerialised or not."""

import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import Offloadable, Recompute, Saveable

from lmc.config import ComputeConfig
from lmc.ops.cudnn_attention import FORWARD_PRIMITIVE
from lmc.ops.pipeline import run_pipeline
from lmc.parallel.axes import free_axes

logger = logging.getLogger(__name__)

# A block, its cache and its number; and what running one leaves: its new cache and its notes.
Layer = tuple[Any, Any, Any]
Result = tuple[Any, Any]
# The products that `dots_with_no_batch_dims_saveable` does not see: they are batched, or lie within a kernel.
# DoRA's norms are kept too, or the whole updated matrix would be, from which they are made.
KERNEL_RESULTS = ("attention", "mlp", "dora")


def run_layers(
    blocks: Sequence[Any],
    x: Any,
    context: Any,
    caches: Any,
    compute: ComputeConfig,
    microbatches: int | None = None,
    pipeline: bool = True,
) -> tuple[Any, Any, list[Any]]:
    """Apply each `block(x, context, cache, index) -> (x, cache, notes)`, and return x, caches and notes by layer.

    Blocks are pytrees, and every leaf of x, context and notes starts with the row axis. On a mesh with stages, as
    many layers as possible form a pipeline. The others, and all when decoding or without `pipeline`,
    treat `stage` like `fsdp`.
    """

    def apply(layer: Layer, x: Any, context: Any) -> tuple[Any, Result]:
        block, cache, index = layer
        x, cache, notes = block(x, context, cache, index)
        return x, (cache, notes)

    # Under either, layers of one form are traced and differentiated once.
    if compute.remat == "none":
        apply = jax.jit(apply)
    else:
        apply = jax.checkpoint(apply, policy=functools.partial(_remat_policy, compute))
    in_turn = functools.partial(_in_turn, apply, compute.scan_layers)
    layers = list(zip(blocks, caches or [None] * len(blocks), range(len(blocks)), strict=True))

    stages = free_axes().get("stage", 1)
    start, depth = 0, 0
    if pipeline and stages > 1 and caches is None:
        start, depth = pipeline_span([form(block) for block in blocks], stages)
        _report_pipeline(start, depth, stages, len(blocks))
    end = start + depth * stages
    x, results = in_turn(layers[:start], x, context)
    if depth:
        # Entry i holds the i-th layer of every stage.
        weights = [_stack(layers[start + offset : end : depth]) for offset in range(depth)]
        x, by_offset = run_pipeline(in_turn, weights, x, context, microbatches)
        results += itertools.chain.from_iterable(_unstack(by_offset, stages))
    x, last = in_turn(layers[end:], x, context)
    results += last
    return x, None if caches is None else [cache for cache, _ in results], [notes for _, notes in results]


def _remat_policy(compute: ComputeConfig, primitive: Any, *inputs: Any, **parameters: Any) -> Any:
    """What a recomputed layer keeps, on the device or in the host's memory, by the names given to `checkpoint_name`."""
    products = compute.remat == "matmuls"
    name = parameters["name"] if primitive.name == "name" else None
    if primitive.name == FORWARD_PRIMITIVE:
        name = "attention"
    if name in compute.remat_offload:
        return Offloadable(src="device", dst="pinned_host")
    if products and jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *inputs, **parameters):
        return Saveable
    return Saveable if name in compute.remat_keep or (products and name in KERNEL_RESULTS) else Recompute


def pipeline_span(forms: Sequence[Any], stages: int) -> tuple[int, int]:
    """The first layer and the layers per stage of the longest stretch in which every stage has the same forms."""
    for depth in range(len(forms) // stages, 0, -1):
        for start in range(len(forms) - depth * stages + 1):
            if all(forms[index] == forms[index + depth] for index in range(start, start + depth * (stages - 1))):
                return start, depth
    return 0, 0


def _in_turn(
    apply: Callable[..., tuple[Any, Result]], scan: bool, layers: Sequence[Layer], x: Any, context: Any
) -> tuple[Any, list[Result]]:
    results = []
    for _, group in itertools.groupby(layers, lambda layer: form(layer[0]) if scan else None):
        run = list(group)
        if scan and len(run) > 1:
            x, stacked = jax.lax.scan(lambda x, layer: apply(layer, x, context), x, _stack(run))
            results += _unstack(stacked, len(run))
        else:
            for layer in run:
                x, result = apply(layer, x, context)
                results.append(result)
    return x, results


def form(block: Any) -> Any:
    """Equal for blocks that differ only in the values of their arrays."""
    leaves, structure = jax.tree.flatten(block)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _unstack(tree: Any, count: int) -> list[Any]:
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, [leaf[index] for leaf in leaves]) for index in range(count)]


@functools.cache
def _report_pipeline(start: int, depth: int, stages: int, layers: int) -> None:
    if depth:
        last = start + depth * stages - 1
        logger.info("Pipeline: layers %d to %d of %d, %d in each of %d stages", start, last, layers, depth, stages)
    else:
        logger.warning("No stretch of %d layers cuts into %d like stages, so mesh.stage acts like fsdp", layers, stages)
