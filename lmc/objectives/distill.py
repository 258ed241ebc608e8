"""Distillation on given text (Hinton et al. 2015): alpha T^2 KL(teacher || student) + (1 - alpha) cross-entropy."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lmc.batch import Batch
from lmc.config.section import Section, option
from lmc.model.decoder import Decoder
from lmc.objectives import Frozen, Metrics, Objective
from lmc.ops.target_scores import cross_entropies, summed_scores
from lmc.plugins import register


class Options(Section):
    alpha: float = option(0.5, "The teacher's share of the loss; the data's targets have the rest", gt=0, le=1)
    temperature: float = option(1.0, "Divides both models' logits in the teacher's share", ge=0.01, le=100)


@register("objective", "distill", Options)
class Distill(Objective):
    frozen = ("teacher",)

    def loss(
        self, model: Decoder, hidden: Float[Array, "B T D"], batch: Batch, **frozen: Frozen
    ) -> tuple[Float[Array, ""], Metrics]:
        return self.scaled_loss(model, hidden, batch, jnp.ones(()), **frozen)

    def scaled_loss(
        self, model: Decoder, hidden: Array, batch: Batch, scale: Array, **frozen: Frozen
    ) -> tuple[Array, Metrics]:
        """The scale goes into the weights, because the gradients are made on the way forwards, also in float16."""
        teacher = frozen["teacher"]
        heads = [model.head_of(hidden), teacher.model.head_of(teacher.hidden)]
        total, parts = summed_scores(self.score, heads, batch.targets, batch.weights * scale)
        return total, {name: ((values * batch.weights).sum(), batch.weights.sum()) for name, values in parts.items()}

    def score(
        self, targets: Array, student: Float[Array, "C V"], teacher: Float[Array, "C V"]
    ) -> tuple[Array, dict[str, Array]]:
        alpha, temperature = self.options.alpha, self.options.temperature
        ours, theirs = jax.nn.log_softmax(student / temperature), jax.nn.log_softmax(teacher / temperature)
        kl, nats = (jnp.exp(theirs) * (theirs - ours)).sum(1), cross_entropies(targets, student)[0]
        return alpha * temperature**2 * kl + (1 - alpha) * nats, {"kl": kl, "cross_entropy": nats}
