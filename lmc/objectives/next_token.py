"""The cross-entropy of each target."""

from jaxtyping import Array, Float

from lmc.batch import Batch
from lmc.model.decoder import Decoder
from lmc.objectives import Frozen, Metrics, Objective
from lmc.ops.loss import sharded_cross_entropy
from lmc.plugins import register


@register("objective", "next_token")
class NextToken(Objective):
    def loss(
        self, model: Decoder, hidden: Float[Array, "B T D"], batch: Batch, **frozen: Frozen
    ) -> tuple[Float[Array, ""], Metrics]:
        return sharded_cross_entropy(hidden, *model.head_weights(), batch.targets, batch.weights), {}

    def scaled_loss(
        self, model: Decoder, hidden: Array, batch: Batch, scale: Array, **frozen: Frozen
    ) -> tuple[Array, Metrics]:
        """The scale goes into the weights, because the chunked loss makes its float16 gradients on the way forwards."""
        return self.loss(model, hidden, batch._replace(weights=batch.weights * scale))
