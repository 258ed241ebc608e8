"""The one pre-norm transformer block."""

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from lmc.config import ComputeConfig, ModelConfig
from lmc.model.attention import Attention, Context, LatentAttention, LayerCache
from lmc.model.layers import Key, Mlp, residual_norm
from lmc.model.moe import Moe, RouterStats
from lmc.ops.dropout import dropout, fold
from lmc.ops.fences import fence
from lmc.parallel.axes import constrain


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int, compute: ComputeConfig, causal: bool = True) -> None:
        attention = LatentAttention if layer in config.mla_layers else Attention
        self.dropout = config.dropout
        self.attention_norm = residual_norm(config)
        self.attention = attention(config, compute.attention, causal)
        self.ffn_norm = residual_norm(config)
        routed = layer in config.moe_layers
        self.ffn = (
            Moe(config, compute.experts, compute.exchange) if routed else Mlp(config, config.ffn_width, config.bias)
        )
        self.attention_adapter: nnx.Module | None = nnx.data(None)
        self.ffn_adapter: nnx.Module | None = nnx.data(None)
        self.attention_gain: nnx.Param | None = nnx.data(None)  # some vision towers scale each branch
        self.ffn_gain: nnx.Param | None = nnx.data(None)

    def __call__(
        self, x: Float[Array, "B T D"], context: Context, cache: LayerCache, layer: int | Int[Array, ""]
    ) -> tuple[Float[Array, "B T D"], LayerCache, RouterStats | None]:
        key, stats, bias = fold(context.key, layer), None, None
        x = checkpoint_name(x, "input")
        with jax.named_scope("attention"):
            y, cache = self.attention(_gathered(self.attention_norm(x)), context, cache, fold(key, 0))
            x = self._add(x, y, self.attention.out.offset(), self.attention_adapter, self.attention_gain, fold(key, 1))
        with jax.named_scope("ffn"):
            y = _gathered(self.ffn_norm(x))
            if isinstance(self.ffn, Moe):
                y, stats = self.ffn(y, context.segments > 0, fold(key, 2))
            else:
                y, bias = self.ffn(y, fold(key, 2)), self.ffn.down.offset()
            return self._add(x, y, bias, self.ffn_adapter, self.ffn_gain, fold(key, 3)), cache, stats

    def _add(
        self, x: Array, branch: Array, bias: Array | None, adapter: nnx.Module | None, gain: nnx.Param | None, key: Key
    ) -> Array:
        """Add a sublayer's output to the stream. As in NeMo, a Houlsby adapter sees it before the bias."""
        branch = constrain(branch, "batch", "sequence", None)
        if callable(adapter):
            branch = branch + adapter(branch, fold(key, 0))
        if bias is not None:
            branch = branch + bias.astype(x.dtype)
        if gain is not None:
            branch = branch * gain[...].astype(x.dtype)
        return fence(x + dropout(branch, self.dropout, fold(key, 1)))


def _gathered(x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
    """Sequence parallelism splits the stream between sublayers; inside one, the tensor axis needs every token."""
    return constrain(x, "batch", "length", None)
