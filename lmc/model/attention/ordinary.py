"""Multi-head and grouped-query attention."""

from collections.abc import Iterator
from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from lmc.config import ModelConfig
from lmc.model.context import Context
from lmc.model.layers import Norm
from lmc.model.parameters import ONES, parameter
from lmc.model.sublayers import Attention, Doubled, LayerArgs, LayerCache, head_projection, output_projection
from lmc.ops.norms import rms_norm
from lmc.ops.shapes import Heads, Hidden
from lmc.plugins import register
from lmc.symmetry.groups import Gains, General, Group, Length, Orthogonal, Rotary, Signs
from lmc.symmetry.heads import head_order, value_map
from lmc.symmetry.slots import Place, Slot, Symmetry, writer

TOWER_NORM_EPS = 1e-6  # of InternViT's norms on queries and keys


class AllHeadsNorm(nnx.Module):
    """An RMSNorm of queries or keys over all heads at once, as in OLMo 2 and InternViT."""

    def __init__(self, axis: str, heads: int, size: int, eps: float) -> None:
        self.scale, self.eps = parameter((heads, size), (axis, None), "gain", ONES), eps

    def __call__(self, x: Float[Array, "B T H K"]) -> Float[Array, "B T H K"]:
        return rms_norm(x.reshape(*x.shape[:2], -1), self.scale[...].reshape(-1), self.eps).reshape(x.shape)


@register("attention", "ordinary")
class OrdinaryAttention(Attention):
    fused = ("query", "key", "value")

    def __init__(self, args: LayerArgs) -> None:
        config, spec = args.config, args.spec
        size, kv_heads = config.ordinary_head_size, config.kv_heads or config.heads
        super().__init__(args, Heads(config.heads, kv_heads, size, size), rotated=config.rope.dim or size)
        bias, out_bias = config.attention_biases(config.bias)
        self.query = head_projection(config, "heads", config.heads, size, bias)
        self.key = head_projection(config, "kv_heads", kv_heads, size, bias and spec.key_bias)
        self.value = head_projection(config, "kv_heads", kv_heads, size, bias)
        self.out = output_projection(config, size, out_bias)
        self.limit = config.qkv_limit

        def norm(axis: str, heads: int) -> nnx.Module | None:
            if spec.qk_norm == "all heads":
                return AllHeadsNorm(axis, heads, size, config.norm_eps if config.qk_norm else TOWER_NORM_EPS)
            return Norm(size, "rms", config.norm_eps) if spec.qk_norm else None

        self.query_norm, self.key_norm = nnx.data(norm("heads", config.heads)), nnx.data(norm("kv_heads", kv_heads))
        self.linear_query = None if self.limit else "query_norm" if spec.qk_norm else "query"

    def __call__(self, x: Hidden, context: Context, cache: LayerCache) -> tuple[Hidden, LayerCache]:
        q = checkpoint_name(self.query(x, self.fused_key(context, 1), self.lora_a), "qkv")
        k = checkpoint_name(self.key(x, self.fused_key(context, 2), self.lora_a), "qkv")
        v = checkpoint_name(self.value(x, self.fused_key(context, 3), self.lora_a), "qkv")
        if callable(self.query_norm) and callable(self.key_norm):
            q, k = self.query_norm(q), self.key_norm(k)
        if self.limit:
            q, k, v = (jnp.clip(part, -self.limit, self.limit) for part in (q, k, v))
        mixed, cache = self.attend(self.rotate(q, context), self.rotate(k, context), v, context, cache)
        return checkpoint_name(self.out.project(mixed, context.dropout_key(4)), "out"), cache

    def output_bias(self) -> Array | None:
        return self.out.offset()

    def score_factors(self, shrink: Float[Array, " H"]) -> dict[str, Array]:
        if self.linear_query != "query":
            return {}
        if self.kernel_shape.kv_heads < self.kernel_shape.heads:  # a shared key would shrink other heads too
            return {"query": shrink[:, None]}
        return dict.fromkeys(("query", "key"), shrink[:, None] ** 0.5)

    def doubled(self, config: ModelConfig) -> Doubled | None:
        if self.limit:
            return None
        size, root = self.kernel_shape.key_size, 2**0.5
        options = {"head_size": 2 * size} | ({"rope.dim": config.rope.dim or size} if self.rope else {})
        scores = 1 if config.attention_scale else root
        if self.query_norm is None:
            return Doubled(options, {"query": scores})
        return Doubled(options, {"query": root, "key": root, "query_norm": scores / root, "key_norm": 1 / root})

    def describe(self) -> str:
        shape = self.kernel_shape
        grouped = f" sharing {shape.kv_heads} key/value heads" if shape.kv_heads < shape.heads else ""
        return f"ordinary attention ({shape.heads} heads of {shape.key_size}{grouped})"

    def symmetries(self, place: Place) -> Iterator[Symmetry]:
        part, source, shape, pairing = place.part, place.source, self.kernel_shape, place.config.rope.pairing
        normed, rotated = self.query_norm is not None, self.rope.size if self.rope else 0
        turning: Group = Rotary(pairing, rigid=normed)
        still: Group = Orthogonal() if normed else General()
        values, left = value_map(part, source, shape.value_size, shape.kv_heads), ""
        gains = {f"{part}.query_norm.scale", f"{part}.key_norm.scale"}
        if self.limit:
            left = "queries, keys and values only change sign, as they are clamped"
            values = replace(values, group=Signs())
        elif normed and not gains <= place.even_gains:
            left = "queries and keys only change sign, as their norms have learned gains"
        if left:
            turning, still = Signs(pairing), Signs()

        maps = [values]
        for group, span in ((turning, slice(0, rotated)), (still, slice(rotated, shape.key_size))):
            if span.stop > span.start:
                slots = writer(f"{part}.query", 2, source, 1, span) + writer(f"{part}.key", 2, source, 1, span, -1)
                size = span.stop - span.start
                maps.append(Symmetry("head-maps", part, group, slots, size, shape.kv_heads, left_alone=left))
        order = head_order(part, maps, shape.heads, shape.kv_heads)
        if isinstance(self.query_norm, AllHeadsNorm):
            order = replace(order, slots=(*order.slots, *(Slot(name, 0) for name in sorted(gains))))
        yield order
        yield from maps
        if normed:
            yield from self._hidden_scales(place, rotated)

    def _hidden_scales(self, place: Place, rotated: int) -> Iterator[Symmetry]:
        """The length of what the norms on queries and keys read, and a factor between their gains."""
        part, shape, joint = place.part, self.kernel_shape, isinstance(self.query_norm, AllHeadsNorm)
        for name, heads in (("query", shape.heads), ("key", shape.kv_heads)):
            slots = writer(f"{part}.{name}", 2, None, 1)
            yield Symmetry("norm-scales", part, Length(), slots, shape.key_size, 1 if joint else heads)
        for pairing, span in ((place.config.rope.pairing, slice(0, rotated)), (None, slice(rotated, shape.key_size))):
            if span.stop > span.start and not self.limit:
                query = Slot(f"{part}.query_norm.scale", int(joint), span=span)
                key = query._replace(name=f"{part}.key_norm.scale", power=-1)
                yield Symmetry("gains", part, Gains(pairing=pairing), (query, key), span.stop - span.start)
