"""What a recomputed layer keeps for the backward pass, on the device or in the host's memory."""

from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.ad_checkpoint import Offloadable, Recompute, Saveable

from lmc.ops.cudnn_attention import FORWARD_PRIMITIVE

# The products that `dots_with_no_batch_dims_saveable` does not see: they are batched, or lie within a kernel.
KERNEL_RESULTS = ("attention", "mlp")


def policy(remat: str, keep: Collection[str] = (), offload: Collection[str] = ()) -> Callable[..., Any]:
    """A policy for `jax.checkpoint`. The names are those that the layers give to `checkpoint_name`."""
    products = remat == "matmuls"
    keep = (*keep, *KERNEL_RESULTS) if products else keep

    def decide(primitive: Any, *inputs: Any, **parameters: Any) -> Any:
        name = parameters["name"] if primitive.name == "name" else None
        if primitive.name == FORWARD_PRIMITIVE:
            name = "attention"
        if name in offload:
            return Offloadable(src="device", dst="pinned_host")
        if products and jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *inputs, **parameters):
            return Saveable
        return Saveable if name in keep else Recompute

    return decide
