"""DeepSeek's multi-head latent attention: keys and values come from one small latent, and heads share a rotary key."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from lmc.config import ModelConfig
from lmc.model.context import Context
from lmc.model.layers import Dims, Linear, Norm, input_init
from lmc.model.sublayers import Attention, Doubled, LayerArgs, LayerCache, output_projection
from lmc.ops.shapes import Heads, Hidden, Mixed
from lmc.plugins import register
from lmc.symmetry.groups import General, Length, Orthogonal, Rotary
from lmc.symmetry.heads import head_order, value_map
from lmc.symmetry.slots import Place, Slot, Symmetry, writer

NORM_EPS = 1e-6


@register("attention", "mla")
class LatentAttention(Attention):
    fused = ("key", "value")
    linear_query = "query"

    def __init__(self, args: LayerArgs) -> None:
        config, mla, init = args.config, args.config.mla, input_init(args.config)
        key_size = mla.nope_size + mla.rope_size
        super().__init__(args, Heads(config.heads, config.heads, key_size, mla.value_size), rotated=mla.rope_size)
        self.scale *= mla.scale_factor
        self.cached = (("latent", 1, mla.kv_rank + mla.rope_size),)
        self.mla = mla
        bias, out_bias = config.attention_biases(False)
        stream: Dims = (("embed", config.width),)
        q_latent: Dims = ((None, mla.q_rank),)
        kv_latent: Dims = ((None, mla.kv_rank),)
        heads = ("heads", config.heads)
        self.query_down = nnx.data(Linear(stream, q_latent, init, bias) if mla.q_rank else None)
        self.query_norm = nnx.data(Norm(mla.q_rank, "rms", NORM_EPS) if mla.q_rank else None)
        self.query = Linear(q_latent if mla.q_rank else stream, (heads, (None, key_size)), init)
        self.kv_down = Linear(stream, ((None, mla.kv_rank + mla.rope_size),), init, bias)
        self.kv_norm = Norm(mla.kv_rank, "rms", NORM_EPS)
        self.key = Linear(kv_latent, (heads, (None, mla.nope_size)), init)
        self.value = Linear(kv_latent, (heads, (None, mla.value_size)), init)
        self.out = output_projection(config, mla.value_size, out_bias)

    def __call__(self, x: Hidden, context: Context, cache: LayerCache) -> tuple[Hidden, LayerCache]:
        source, rank = x, self.mla.kv_rank
        if self.query_down is not None and self.query_norm is not None:
            source = self.query_norm(self.query_down(x, context.dropout_key(5)))
            context.observe("attention.query_norm.output", lambda: source)
        q = checkpoint_name(self.query(source, context.dropout_key(3)), "qkv")
        q_plain, q_rotary = jnp.split(q, [self.mla.nope_size], axis=-1)
        latent, k_rotary = jnp.split(checkpoint_name(self.kv_down(x, context.dropout_key(6)), "qkv"), [rank], axis=-1)
        latent = self.kv_norm(latent)
        context.observe("attention.kv_norm.output", lambda: latent)
        q_rotary, k_rotary = self.rotate(q_rotary, context), self.rotate(k_rotary[:, :, None], context)

        if cache is not None:
            cache = self.remember(cache, context, latent=jnp.concatenate([latent[:, :, None], k_rotary], axis=-1))
        if cache is None or context.cache_index is None:
            mixed = self._expanded(q_plain, q_rotary, latent, k_rotary, context)
        elif self.key.lora_bias is None and self.value.lora_bias is None:
            mixed = self._absorbed(q_plain, q_rotary, cache["latent"], context)
        else:  # a bias cannot move to the query's side
            latent, k_rotary = jnp.split(cache["latent"], [rank], axis=-1)
            mixed = self._expanded(q_plain, q_rotary, latent[:, :, 0], k_rotary, context)
        return checkpoint_name(self.out.project(mixed, context.dropout_key(4)), "out"), cache

    def _expanded(self, q_plain: Array, q_rotary: Array, latent: Array, k_rotary: Array, context: Context) -> Mixed:
        """Attention over each head's own keys and values, which are made from the latent."""
        k_plain = checkpoint_name(self.key(latent, self.fused_key(context, 1), self.lora_a), "qkv")
        v = checkpoint_name(self.value(latent, self.fused_key(context, 2), self.lora_a), "qkv")
        k_rotary = jnp.broadcast_to(k_rotary, (*k_plain.shape[:-1], self.mla.rope_size))
        k = jnp.concatenate([k_plain, k_rotary], axis=-1)
        return self.mix(jnp.concatenate([q_plain, q_rotary], axis=-1), k, v, context)

    def _absorbed(self, q_plain: Array, q_rotary: Array, cached: Array, context: Context) -> Mixed:
        """Moving the key and value projections to the query's side lets every head read the cache as it is."""
        q_latent = jnp.einsum("bthk,rhk->bthr", q_plain, self.key.matrix(self.lora_a).astype(q_plain.dtype))
        q = jnp.concatenate([q_latent, q_rotary], axis=-1)
        mixed = self.mix(q, cached, cached[..., : self.mla.kv_rank], context)
        return jnp.einsum("bthr,rhk->bthk", mixed, self.value.matrix(self.lora_a).astype(q_plain.dtype))

    def output_bias(self) -> Array | None:
        return self.out.offset()

    def score_factors(self, shrink: Float[Array, " H"]) -> dict[str, Array]:
        """The rotary key is shared, so the query's rotary part takes the whole factor."""
        root, plain = shrink[:, None] ** 0.5, jnp.arange(self.kernel_shape.key_size) < self.mla.nope_size
        return {"query": jnp.where(plain, root, shrink[:, None]), "key": root}

    def doubled(self, config: ModelConfig) -> Doubled:
        mla, size = self.mla, self.kernel_shape.key_size
        scores = 1 if config.attention_scale else (1 + mla.nope_size / size) ** 0.5
        return Doubled({"mla.nope_size": 2 * mla.nope_size, "mla.value_size": 2 * mla.value_size}, {"query": scores})

    def describe(self) -> str:
        mla = self.mla
        heads = f"{self.kernel_shape.heads} heads of {mla.nope_size}+{mla.rope_size}/{mla.value_size}"
        return f"MLA ({heads}, ranks {mla.q_rank or 'none'} and {mla.kv_rank})"

    def symmetries(self, place: Place) -> Iterator[Symmetry]:
        part, mla, heads = place.part, self.mla, self.kernel_shape.heads
        for name, rank, readers in (("query", mla.q_rank, ("query",)), ("kv", mla.kv_rank, ("key", "value"))):
            if rank:
                down, norm = writer(f"{part}.{name}_down", 1, None, span=slice(0, rank)), f"{part}.{name}_norm"
                up = tuple(Slot(f"{part}.{reader}.kernel", 0, -1) for reader in readers)
                slots, anchors = (*down, *up, Slot(f"{norm}.output", 1)), tuple(slot.name for slot in down)
                yield Symmetry("latents", part, Orthogonal(), slots, rank, anchors=anchors, folds={norm: up})
                yield Symmetry("norm-scales", part, Length(), down, rank)

        latent = f"{part}.kv_norm.output"
        query = partial(writer, f"{part}.query", 2, f"{part}.query_norm.output" if mla.q_rank else place.source, 1)
        plain = query(slice(0, mla.nope_size)) + writer(f"{part}.key", 2, latent, 1, power=-1)
        shared_key = writer(f"{part}.kv_down", 1, place.source, span=slice(mla.kv_rank, None), power=-1)
        rotary = query(slice(mla.nope_size, None)) + shared_key
        maps = [
            value_map(part, latent, mla.value_size, heads),
            Symmetry("head-maps", part, General(), plain, mla.nope_size, heads),
            Symmetry("head-maps", part, Rotary(place.config.rope.pairing), rotary, mla.rope_size),
        ]
        yield head_order(part, maps, heads, heads)
        yield from maps
