"""What the step minimises besides its objective. None of it is part of the logged loss, or of evaluation."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lmc.batch import Batch
from lmc.config.model import MoeConfig
from lmc.model import routing
from lmc.model.context import Notes
from lmc.model.decoder import Decoder
from lmc.model.mtp import ahead
from lmc.objectives import Metrics
from lmc.objectives.next_token import NextToken
from lmc.ops.loss import sharded_z_loss

# Each function takes `unit`, one target's weight in what is differentiated, and returns its share of that.
Term = tuple[Any, Metrics]


def next_token_with_z_loss(model: Decoder, hidden: jax.Array, batch: Batch, unit: jax.Array, weight: float) -> Term:
    """The cross-entropy, whose gradient also has that of the z-loss, since one pass over the logits serves both."""
    total, squares = sharded_z_loss(weight, hidden, *model.head_weights(), batch.targets, batch.weights * unit)
    squares = jax.lax.stop_gradient(squares)
    return total - weight * squares, {"z_loss": (squares / unit, batch.weights.sum())}


def router_losses(moe: MoeConfig, notes: Sequence[Notes], batch: Batch, counts: jax.Array, unit: jax.Array) -> Term:
    """Summed over layers. A row weighs as much as it does in the objective."""
    routed: Any = {layer: noted["routing"] for layer, noted in enumerate(notes) if "routing" in noted}
    total: Any = 0.0
    metrics = routing.routing_metrics(routed, (batch.segments > 0).sum(dtype=jnp.float32))
    for name, field, weight in (("balance_loss", "balance", moe.balance_loss), ("router_z_loss", "z", moe.z_loss)):
        if by_layer := [rows for stats in routed.values() if (rows := getattr(stats, field)) is not None]:
            loss: Any = sum((rows * counts).sum() for rows in by_layer)
            metrics[name] = (loss / len(by_layer), counts.sum())
            if weight:
                total += weight * unit * loss
    return total, metrics


def mtp_losses(model: Decoder, states: Sequence[jax.Array], batch: Batch, unit: jax.Array) -> Term:
    """The mean over depths. As in DeepSeek-V3, each depth's sum is divided by the main loss's count of targets."""
    total: Any = 0.0
    metrics = {}
    for depth, hidden in enumerate(states, 1):
        later = ahead(batch, depth)
        loss = NextToken().scaled_loss(model, hidden, later, unit)[0]
        total += loss * (model.config.mtp_weight / len(states))
        metrics[f"mtp_loss/{depth}"] = (loss / unit, later.weights.sum())
    return total, metrics
