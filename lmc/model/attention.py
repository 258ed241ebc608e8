"""Ordinary (multi-head or grouped-query) attention, and multi-head latent attention."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from lmc.config import ModelConfig
from lmc.model.layers import Dims, Key, Linear, Norm, input_init, output_init
from lmc.model.positions import Rotation, rotate
from lmc.ops.attention import attend
from lmc.ops.dropout import fold
from lmc.ops.local_attention import Mask
from lmc.parallel.axes import constrain

LayerCache = dict[str, Float[Array, "B S G K"]] | None
LATENT_NORM_EPS = 1e-6


class Context(NamedTuple):
    """What every layer needs to know about the rows."""

    segments: Int[Array, "B T"]
    rotations: dict[int, Rotation]  # by the number of values that rotate
    key: Key = None
    cached_segments: Int[Array, "B S"] | None = None
    cache_index: Int[Array, ""] | None = None  # where these tokens go in the cache; None if it is empty


class SelfAttention(nnx.Module):
    """What both kinds share. Their output lacks `out`'s bias, which the block adds after any Houlsby adapter."""

    out: Linear
    cached: tuple[tuple[str, int, int], ...]  # name, heads and size of what is kept of each token
    fused: tuple[str, ...]  # the projections that other libraries hold as one, and that may share a LoRA factor

    def __init__(self, config: ModelConfig, kernel: str, causal: bool, rotated: int, score_size: int) -> None:
        self.kernel_name, self.causal, self.window = kernel, causal, config.window
        self.rotated, self.pairing = rotated, config.rope.pairing
        self.scale = score_size**-0.5
        self.dropout = config.attention_dropout_rate
        self.lora_a: nnx.Param | None = nnx.data(None)

    def empty_cache(self, rows: int, length: int, dtype: jax.typing.DTypeLike) -> LayerCache:
        return {name: jnp.zeros((rows, length, heads, size), dtype) for name, heads, size in self.cached}

    def _rotate(self, x: Array, context: Context) -> Array:
        return rotate(x, context.rotations[self.rotated], self.pairing) if self.rotated else x

    def _remember(self, cache: dict[str, Array], name: str, new: Array, context: Context) -> Array:
        index = 0 if context.cache_index is None else context.cache_index
        return jax.lax.dynamic_update_slice_in_dim(cache[name], new, index, axis=1)

    def _attend(self, q: Array, k: Array, v: Array, context: Context, key: Key) -> Array:
        if context.cache_index is None:
            # Only encoders are not causal, and each of their rows is one picture or one window of sound.
            mask = Mask(context.segments, context.segments, None, self.causal, self.window, single=not self.causal)
        else:
            assert context.cached_segments is not None
            index = context.cache_index + jnp.arange(q.shape[1])
            mask = Mask(context.segments, context.cached_segments, index, self.causal, self.window)
        q = constrain(q, "batch", "length", "heads", None)
        return attend(q, k, v, mask, scale=self.scale, dropout=self.dropout, key=fold(key, 0), kernel=self.kernel_name)

    def _project_out(self, mixed: Array, key: Key) -> Array:
        return checkpoint_name(self.out.project(mixed, fold(key, 4)), "out")

    def _output(self, config: ModelConfig, value_size: int, bias: bool) -> Linear:
        bias = bias if config.attention_out_bias is None else config.attention_out_bias
        heads: Dims = (("heads", config.heads), (None, value_size))
        return Linear(heads, (("embed", config.width),), output_init(config), bias)

    def _fused_key(self, key: Key, site: int) -> Key:
        """Projections that share a LoRA factor also share its dropout mask."""
        return fold(key, site if self.lora_a is None else 1)


class Attention(SelfAttention):
    def __init__(self, config: ModelConfig, kernel: str = "auto", causal: bool = True) -> None:
        size, kv_heads, init = config.ordinary_head_size, config.kv_heads or config.heads, input_init(config)
        super().__init__(config, kernel, causal, (config.rope.dim or size) * (config.positions == "rope"), size)
        bias = config.bias if config.attention_bias is None else config.attention_bias
        stream: Dims = (("embed", config.width),)
        self.query = Linear(stream, (("heads", config.heads), (None, size)), init, bias)
        self.key = Linear(stream, (("kv_heads", kv_heads), (None, size)), init, bias)
        self.value = Linear(stream, (("kv_heads", kv_heads), (None, size)), init, bias)
        self.out = self._output(config, size, bias)
        self.query_norm = nnx.data(Norm(size, "rms", config.norm_eps) if config.qk_norm else None)
        self.key_norm = nnx.data(Norm(size, "rms", config.norm_eps) if config.qk_norm else None)
        self.cached = (("key", kv_heads, size), ("value", kv_heads, size))
        self.fused = ("query", "key", "value")

    def __call__(
        self, x: Float[Array, "B T D"], context: Context, cache: LayerCache, key: Key
    ) -> tuple[Float[Array, "B T D"], LayerCache]:
        q = checkpoint_name(self.query(x, self._fused_key(key, 1), self.lora_a), "qkv")
        k = checkpoint_name(self.key(x, self._fused_key(key, 2), self.lora_a), "qkv")
        v = checkpoint_name(self.value(x, self._fused_key(key, 3), self.lora_a), "qkv")
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        q, k = self._rotate(q, context), self._rotate(k, context)
        if cache is not None:
            cache = {name: self._remember(cache, name, new, context) for name, new in (("key", k), ("value", v))}
            if context.cache_index is not None:
                k, v = cache["key"], cache["value"]
        return self._project_out(self._attend(q, k, v, context, key), key), cache


class LatentAttention(SelfAttention):
    """DeepSeek's MLA: keys and values come from one small latent, and all heads share one rotary key."""

    def __init__(self, config: ModelConfig, kernel: str = "auto", causal: bool = True) -> None:
        mla, init, bias = config.mla, input_init(config), bool(config.attention_bias)
        super().__init__(config, kernel, causal, mla.rope_size, mla.nope_size + mla.rope_size)
        self.scale *= mla.scale_factor
        self.rank, self.plain = mla.kv_rank, mla.nope_size
        stream: Dims = (("embed", config.width),)
        q_latent: Dims = ((None, mla.q_rank),)
        kv_latent: Dims = ((None, mla.kv_rank),)
        heads = ("heads", config.heads)
        self.query_down = nnx.data(Linear(stream, q_latent, init, bias) if mla.q_rank else None)
        self.query_norm = nnx.data(Norm(mla.q_rank, "rms", LATENT_NORM_EPS) if mla.q_rank else None)
        self.query = Linear(q_latent if mla.q_rank else stream, (heads, (None, mla.nope_size + mla.rope_size)), init)
        self.kv_down = Linear(stream, ((None, mla.kv_rank + mla.rope_size),), init, bias)
        self.kv_norm = Norm(mla.kv_rank, "rms", LATENT_NORM_EPS)
        self.key = Linear(kv_latent, (heads, (None, mla.nope_size)), init)
        self.value = Linear(kv_latent, (heads, (None, mla.value_size)), init)
        self.out = self._output(config, mla.value_size, bias)
        self.cached = (("latent", 1, mla.kv_rank + mla.rope_size),)
        self.fused = ("key", "value")

    def __call__(
        self, x: Float[Array, "B T D"], context: Context, cache: LayerCache, key: Key
    ) -> tuple[Float[Array, "B T D"], LayerCache]:
        source = x
        if self.query_down is not None and self.query_norm is not None:
            source = self.query_norm(self.query_down(x, fold(key, 5)))
        q_plain, q_rotary = jnp.split(checkpoint_name(self.query(source, fold(key, 3)), "qkv"), [self.plain], axis=-1)
        latent, k_rotary = jnp.split(checkpoint_name(self.kv_down(x, fold(key, 6)), "qkv"), [self.rank], axis=-1)
        latent = self.kv_norm(latent)
        q_rotary, k_rotary = self._rotate(q_rotary, context), self._rotate(k_rotary[:, :, None], context)

        if cache is not None:
            new = jnp.concatenate([latent[:, :, None], k_rotary], axis=-1)
            cache = {"latent": self._remember(cache, "latent", new, context)}
        if cache is None or context.cache_index is None:
            k_plain = checkpoint_name(self.key(latent, self._fused_key(key, 1), self.lora_a), "qkv")
            v = checkpoint_name(self.value(latent, self._fused_key(key, 2), self.lora_a), "qkv")
            k = jnp.concatenate([k_plain, jnp.broadcast_to(k_rotary, q_rotary.shape)], axis=-1)
            mixed = self._attend(jnp.concatenate([q_plain, q_rotary], axis=-1), k, v, context, key)
        else:
            # Moving the key and value projections to the query's side lets every head read the latent as it is.
            k = cache["latent"]
            q_latent = jnp.einsum("bthk,rhk->bthr", q_plain, self.key.matrix(self.lora_a).astype(x.dtype))
            mixed = self._attend(jnp.concatenate([q_latent, q_rotary], axis=-1), k, k[..., : self.rank], context, key)
            mixed = jnp.einsum("bthr,rhk->bthk", mixed, self.value.matrix(self.lora_a).astype(x.dtype))
        return self._project_out(mixed, key), cache
