"""How much of an MoE model's barrier is routing: the middle of a path, scored again with its ends' routing."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from lmc.batch import Batch
from lmc.connectivity.alignment.plan import AlignmentPlan
from lmc.connectivity.measurement import on_device
from lmc.model.decoder import Decoder
from lmc.model.parameters import bind
from lmc.model.routing import Router
from lmc.symmetry.slots import Weights

Routes = dict[int, tuple[jax.Array, jax.Array]]  # each layer's choices and gates


class Replay(nnx.Module):
    """Stands in for a router."""

    def __init__(self, choices: jax.Array, gates: jax.Array) -> None:
        self.choices, self.gates = nnx.data(choices), nnx.data(gates)  # Flax would take tracers for static

    def __call__(self, x: jax.Array, real: jax.Array) -> tuple[jax.Array, jax.Array, None]:
        return self.choices, self.gates, None


def routed_layers(model: Decoder) -> list[int]:
    return [layer for layer, block in enumerate(model.layers) if isinstance(getattr(block.ffn, "router", None), Router)]


def replay(plan: AlignmentPlan, ends: Sequence[Weights], batches: Sequence[Batch]) -> dict[str, float] | None:
    """The middle's loss when each token goes to the experts of both ends, at half their gates, and the ends' agreement.

    The experts then get the tokens and the weights that they would in an ensemble, so no error of routing is left.
    None if no layer shows its routing, as a plug-in's need not.
    """
    middle, ends = on_device((plan.mix(ends, [1, 1]), list(ends)))
    total, agreed, chosen = 0.0, 0, 0
    for batch in batches:
        a, b = (_routes(plan.model, end, batch) for end in ends)
        if not a:
            return None
        losses = np.asarray(_replayed(plan.path_model, middle, a, b, batch))
        total += float(np.sum(losses * batch.weights, dtype=np.float64))
        for layer in a:
            ours, theirs = (np.asarray(routes[layer][0])[batch.segments > 0] for routes in (a, b))
            agreed += int((ours[:, :, None] == theirs[:, None]).sum())
            chosen += ours.size
    return {"loss": total / sum(float(batch.weights.sum()) for batch in batches), "agreement": agreed / chosen}


@functools.partial(jax.jit, static_argnums=0)
def _routes(model: Decoder, weights: Weights, batch: Batch) -> Routes:
    seen = bind(model, weights).activations(batch)
    names = {layer: (f"layers.{layer}.ffn.choices", f"layers.{layer}.ffn.gates") for layer in routed_layers(model)}
    return {n: (seen[choices], seen[gates]) for n, (choices, gates) in names.items() if {choices, gates} <= seen.keys()}


@functools.partial(jax.jit, static_argnums=0)
def _replayed(model: Decoder, weights: Weights, a: Routes, b: Routes, batch: Batch) -> jax.Array:
    bound = bind(model, weights)  # a copy, so its routers can be swapped
    for layer in a:
        choices, gates = (jnp.concatenate(both, -1) for both in zip(a[layer], b[layer], strict=True))
        ffn: Any = bound.layers[layer].ffn
        ffn.router = Replay(choices, gates / 2)
    with jax.default_matmul_precision("highest"):
        return bound.token_losses(bound(batch)[0], batch.targets)
