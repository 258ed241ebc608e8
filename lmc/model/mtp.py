"""Multi-token prediction, as in DeepSeek-V3. The module at depth k predicts the token k places after the next."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from lmc.batch import Batch
from lmc.config import ComputeConfig, ModelConfig
from lmc.model.block import Block
from lmc.model.context import Context, Notes
from lmc.model.layers import Linear, Norm, input_init, residual_norm
from lmc.ops.shapes import Hidden
from lmc.ops.stack import run_layers
from lmc.parallel.axes import constrain


class MtpModule(nnx.Module):
    """Its block is like the model's last. It has no embedding or head of its own."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig) -> None:
        self.compute = compute
        self.embed_norm = Norm(config.width, "rms", config.norm_eps)
        self.hidden_norm = Norm(config.width, "rms", config.norm_eps)
        self.join = Linear((("embed", 2 * config.width),), ((None, config.width),), input_init(config))
        self.block = Block(config, config.layer_specs()[-1], compute)
        self.final_norm = residual_norm(config)

    def __call__(self, embedded: Hidden, hidden: Hidden, context: Context) -> tuple[Hidden, Notes]:
        """From the embeddings of the tokens k places on, and the hidden states of depth k - 1."""
        joined = jnp.concatenate([self.embed_norm(embedded), self.hidden_norm(hidden)], axis=-1)
        x = constrain(self.join(constrain(joined, "batch", "length", None)), "batch", "sequence", None)
        x, _, [notes] = run_layers([self.block], x, context, None, self.compute, pipeline=False)
        return self.final_norm(x), notes


def ahead(batch: Batch, depth: int) -> Batch:
    """Each place with the token and target `depth` places on. A place that would see another document keeps its own.

    A target has weight only if it, and every target on the way to it, is trained and in the same document.
    """

    def later(x: Array, places: int) -> Array:
        return jnp.pad(x, ((0, 0), (0, places)))[:, places:]

    inside = later(batch.segments, depth) == batch.segments
    reached = inside
    for places in range(depth):
        reached &= later(batch.weights, places) > 0
    tokens, targets, positions = (
        jnp.where(inside, later(x, depth), x) for x in (batch.tokens, batch.targets, batch.positions)
    )
    return Batch(tokens, targets, jnp.where(reached, later(batch.weights, depth), 0), positions, batch.segments)
