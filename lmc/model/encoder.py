"""What the vision tower and the audio encoder share: the decoder's blocks, with every token seeing every other."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from lmc.config import ComputeConfig, ModelConfig
from lmc.config.layers import LayerSpec
from lmc.config.media import EncoderConfig
from lmc.model.block import Block
from lmc.model.context import Context
from lmc.model.layers import Key, Linear, Norm, residual_norm
from lmc.ops.dropout import fold
from lmc.ops.stack import run_layers
from lmc.parallel.axes import constrain


def projection(inputs: int, width: int, bias: bool) -> Linear:
    """A linear layer into a residual stream, which starts by keeping the size of its input."""
    return Linear(((None, inputs),), (("embed", width),), ("normal", inputs**-0.5), bias)


def block_config(encoder: EncoderConfig, **options: object) -> ModelConfig:
    sizes = {name: getattr(encoder, name) for name in ("layers", "width", "heads", "ffn_width", "dropout")}
    return ModelConfig.model_validate(sizes | options | {"positions": "learned", "attention_out_bias": True})


class Encoder(nnx.Module):
    """Blocks past the feature layer never run, but keep their weights so that a checkpoint can be written back."""

    tokens: int  # of one slot
    stem: tuple[tuple[str, int], ...]  # the projections before the blocks, with the rows that each takes of a slot

    def __init__(
        self, config: EncoderConfig, blocks: ModelConfig, spec: LayerSpec, compute: ComputeConfig, final_norm: bool
    ) -> None:
        self.depth, self.own_output = config.depth, config.feature_layer is None
        attention = compute.encoder_attention or compute.attention
        self.compute = compute = compute.replace({"attention": attention, "remat_keep": (), "remat_offload": ()})
        self.blocks = nnx.List([Block(blocks, spec._replace(causal=False), compute) for _ in range(blocks.layers)])
        self.last_norm: Norm | None = nnx.data(residual_norm(blocks) if final_norm else None)

    @property
    def running_blocks(self) -> list[Block]:
        return list(self.blocks)[: self.depth]

    def transform(self, x: Float[Array, "N T D"], key: Key) -> Float[Array, "N T D"]:
        context = Context(jnp.ones(x.shape[:2], jnp.int32), {}, fold(key, 0))
        x = constrain(x, "batch", "sequence", None)
        x, _, _ = run_layers(self.running_blocks, x, context, None, self.compute, pipeline=False)
        return self.last_norm(x) if self.own_output and self.last_norm is not None else x
