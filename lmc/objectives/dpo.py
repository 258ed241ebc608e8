"""Direct preference optimisation (Rafailov et al. 2023) and IPO (Azar et al. 2023), with TRL's defaults and metrics."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lmc.batch import Batch
from lmc.config.section import Section, option
from lmc.model.decoder import Decoder
from lmc.objectives import Frozen, Metrics, Objective, pair_sums, whole_pairs
from lmc.ops.target_scores import target_logits, target_scores
from lmc.plugins import register


class Options(Section):
    beta: float = option(0.1, "How closely the model is held to its reference", gt=0)
    loss_type: Literal["sigmoid", "ipo"] = option("sigmoid", "DPO's own loss, or IPO's")
    disable_dropout: bool = option(True, "Train without the dropout of the model and its adapter")


@register("objective", "dpo", Options)
class Dpo(Objective):
    pairs = True
    frozen = ("reference",)
    learning_rate = 1e-6

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.dropout = not options.disable_dropout

    def loss(
        self, model: Decoder, hidden: Float[Array, "B T D"], batch: Batch, **frozen: Frozen
    ) -> tuple[Float[Array, ""], Metrics]:
        beta, real, reference = self.options.beta, whole_pairs(batch), frozen["reference"]
        ours, likeliest = target_scores(_score, [model.head_of(hidden)], batch.targets, batch.weights)
        theirs = -reference.model.target_losses(reference.hidden, batch)
        # Subtracting token by token keeps the digits that two long sums would lose.
        logps, ratios = pair_sums(ours, batch), pair_sums(ours - theirs, batch)
        rewards = beta * ratios
        if self.options.loss_type == "ipo":
            per_token = ratios / jnp.maximum(pair_sums(batch.weights, batch), 1)
            losses = jnp.square(_lead(per_token) - 1 / (2 * beta))
        else:
            losses = -jax.nn.log_sigmoid(_lead(rewards))
        metrics = {
            "preference_accuracy": _lead(logps) > 0,
            "rewards/accuracies": _lead(rewards) > 0,
            "rewards/margins": _lead(rewards),
            "rewards/chosen": rewards[..., 0],
            "rewards/rejected": rewards[..., 1],
            "logps/chosen": logps[..., 0],
            "logps/rejected": logps[..., 1],
        }
        sums = {name: ((values * real).sum(), real.sum()) for name, values in metrics.items()}
        chosen = batch.chosen().weights
        return (losses * real).sum(), sums | {"mean_token_accuracy": ((likeliest * chosen).sum(), chosen.sum())}


def _score(targets: Array, logits: Float[Array, "C V"]) -> tuple[Array, Array]:
    """Each target's log-probability, and whether no token has a higher one."""
    at_target = target_logits(targets, logits)
    return at_target - jax.nn.logsumexp(logits, 1), at_target == logits.max(1)


def _lead(sides: Float[Array, "B P 2"]) -> Float[Array, "B P"]:
    return sides[..., 0] - sides[..., 1]
