"""--objective focal: targets that the model already predicts well count for less (Lin et al. 2017)."""

import jax
import jax.numpy as jnp

from lmc.extend import Batch, Decoder, Frozen, Metrics, Objective, Section, option, register


class Options(Section):
    gamma: float = option(2.0, "How steeply a target's weight falls with its probability; 0 is cross-entropy", ge=0)


@register("objective", "focal", Options)
class Focal(Objective):
    def loss(self, model: Decoder, hidden: jax.Array, batch: Batch, **frozen: Frozen) -> tuple[jax.Array, Metrics]:
        nats = model.token_losses(hidden, batch.targets)
        miss = jnp.maximum(-jnp.expm1(-nats), 1e-12)  # 1 - p, kept off 0, where a gamma below 1 has no gradient
        total = jnp.sum(miss**self.options.gamma * nats * batch.weights)
        return total, {"cross_entropy": (jnp.sum(nats * batch.weights), batch.weights.sum())}
