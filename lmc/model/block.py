"""The one transformer block, built from a `LayerSpec`."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Int

from lmc import plugins
from lmc.config import ComputeConfig, ModelConfig
from lmc.config.layers import LayerSpec
from lmc.errors import UserError
from lmc.model.context import Context, Notes
from lmc.model.layers import Identity, residual_norm
from lmc.model.parameters import ONES, parameter
from lmc.model.sublayers import Attention, FeedForward, LayerArgs, LayerCache
from lmc.ops.dropout import add_with_dropout, fold
from lmc.ops.shapes import Hidden
from lmc.parallel.axes import constrain


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, spec: LayerSpec, compute: ComputeConfig) -> None:
        def build(kind: str, name: str) -> Any:
            return plugins.find(kind, name)(LayerArgs(config, spec, compute, config.options_of(kind, name)))

        def gain() -> nnx.Param | None:
            return parameter((config.width,), (None,), "gain", ONES) if spec.layer_scale else None

        self.spec, self.dropout = spec, config.dropout
        self.attention: Attention = build("attention", spec.attention)
        self.ffn: FeedForward = build("ffn", spec.ffn)
        before, after = spec.norm_placement != "post", spec.norm_placement != "pre"
        self.attention_norm = residual_norm(config) if before else Identity()
        self.ffn_norm = residual_norm(config) if before else Identity()
        self.attention_post_norm = residual_norm(config) if after else Identity()
        self.ffn_post_norm = residual_norm(config) if after else Identity()
        self.attention_gain, self.ffn_gain = nnx.data(gain()), nnx.data(gain())
        self.attention_adapter: nnx.Module | None = nnx.data(None)
        self.ffn_adapter: nnx.Module | None = nnx.data(None)

    def __call__(
        self, x: Hidden, context: Context, cache: LayerCache, layer: int | Int[Array, ""]
    ) -> tuple[Hidden, LayerCache, Notes]:
        context = replace(context, key=fold(context.key, layer), layer=layer, notes={})
        x = received = checkpoint_name(x, "input")
        with jax.named_scope("attention"):
            y, filled = self.attention(self._read(x, "attention", context), context.at(0), cache)
            if context.cached_segments is not None and not _adds_to(cache, filled):
                raise UserError(f"The attention {self.spec.attention} does not fill its cache, so it cannot generate.")
            x = self._add(x, y, "attention", context.at(1))
        with jax.named_scope("ffn"):
            y = self.ffn(self._read(received if self.spec.parallel else x, "ffn", context), context.at(2))
            x = self._add(x, y, "ffn", context.at(3))
        context.observe("stream", lambda: x)
        return x, filled, context.notes

    def _read(self, x: Hidden, sublayer: str, context: Context) -> Hidden:
        """Sequence parallelism splits the stream between sublayers; inside one, the tensor axis needs every token."""
        x = constrain(getattr(self, f"{sublayer}_norm")(x), "batch", "length", None)
        context.observe(f"{sublayer}_norm.output", lambda: x)
        return x

    def _add(self, x: Array, branch: Array, sublayer: str, context: Context) -> Array:
        """Add a sublayer's output to the stream. As in NeMo, a Houlsby adapter sees it before the bias."""
        adapter, norm, gain = (getattr(self, f"{sublayer}_{part}") for part in ("adapter", "post_norm", "gain"))
        bias = getattr(self, sublayer).output_bias()
        branch = constrain(branch, "batch", "sequence", None)
        if adapter is not None:
            context.observe(f"{sublayer}_adapter.down.input", partial(adapter.read, branch))
            branch = branch + adapter(branch, context.dropout_key(0))
        if bias is not None:
            branch = branch + bias.astype(x.dtype)
        branch = norm(branch)
        if gain is not None:
            branch = branch * gain[...].astype(x.dtype)
        context.observe(f"{sublayer}.output", lambda: branch)
        return add_with_dropout(x, branch.astype(x.dtype), self.dropout, context.dropout_key(1))


def _adds_to(cache: LayerCache, filled: LayerCache) -> bool:
    return bool(cache and filled and all(filled[name] is not cache[name] for name in cache))
