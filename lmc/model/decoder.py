"""The language model, and the modalities that feed it. Training, prefill and decoding share its one forward pass."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from lmc.batch import Batch
from lmc.config import AdapterConfig, ComputeConfig, ModelConfig
from lmc.model.adapters import attach
from lmc.model.attention import Context, LayerCache
from lmc.model.block import Block
from lmc.model.layers import Key, Table, input_init, residual_norm
from lmc.model.media import Encode, Hearing, Projector, Sight, fill
from lmc.model.moe import RouterStats
from lmc.model.parameters import ZEROS, parameter
from lmc.model.positions import rotation, sinusoids
from lmc.ops.dropout import dropout, fold
from lmc.ops.precision import full_precision
from lmc.ops.stack import run_layers
from lmc.parallel.axes import constrain

NO_ADAPTER, DEFAULT_COMPUTE = AdapterConfig(), ComputeConfig()


class Cache(NamedTuple):
    """What decoding keeps of earlier tokens. All rows fill the same slots, so short prompts are padded on the left."""

    layers: list[LayerCache]
    segments: Int[Array, "B S"]
    filled: Int[Array, ""] | None  # slots in use. While it is None, tokens attend as they do in training.


class Decoder(nnx.Module):
    """Built abstract, with no memory: see `lmc.model.parameters`."""

    def __init__(
        self,
        config: ModelConfig,
        adapter: AdapterConfig = NO_ADAPTER,
        compute: ComputeConfig = DEFAULT_COMPUTE,
        pipeline_microbatches: int | None = None,
    ) -> None:
        assert config.vocab_size and config.max_positions, "the config must be resolved first"
        self.config, self.adapter, self.compute = config, adapter, compute
        self.pipeline_microbatches = pipeline_microbatches
        self.dtype = jnp.dtype(compute.dtype or "float32")
        rows, width, init = config.vocab_size - adapter.new_tokens, config.width, input_init(config)
        learned = config.positions == "learned"
        head = Table(rows, width, ZEROS if config.zero_init_outputs else init, bias=config.head_bias)

        self.embed = Table(rows, width, init)
        self.positions = nnx.data(Table(config.max_positions, width, init, axis=None) if learned else None)
        self.layers = nnx.List([Block(config, layer, compute) for layer in range(config.layers)])
        self.final_norm = residual_norm(config)
        self.head = nnx.data(None if config.tie_embeddings else head)
        self.image = nnx.data(Sight(config, compute) if config.image.on else None)
        self.audio = nnx.data(Hearing(config, compute) if config.audio.on else None)
        if adapter.kind:
            attach(list(self.layers), width, adapter)
        if adapter.new_tokens:
            for table in (self.embed, head):
                table.added = parameter((adapter.new_tokens, width), (None, "embed"), "embedding", init)

    def __call__(
        self, batch: Batch, cache: Cache | None = None, key: Key = None
    ) -> tuple[Float[Array, "B T D"], Cache | None, dict[int, RouterStats]]:
        """Hidden states, the cache with these tokens added, and each MoE layer's routing. No key means no dropout."""
        with full_precision(self.dtype):
            return self._forward(batch, cache, key)

    def _forward(
        self, batch: Batch, cache: Cache | None, key: Key
    ) -> tuple[Array, Cache | None, dict[int, RouterStats]]:
        config = self.config
        rate = config.dropout if config.embedding_dropout is None else config.embedding_dropout
        x = constrain(dropout(self._embed(batch, fold(key, 2)), rate, fold(key, 0)), "batch", "sequence", None)

        rotated = {block.attention.rotated for block in self.layers} - {0}
        rotations = {size: rotation(batch.positions, config.rope, size) for size in rotated}
        context = Context(batch.segments, rotations, fold(key, 1))
        if cache is not None:
            filled = jnp.zeros((), jnp.int32) if cache.filled is None else cache.filled
            segments = jax.lax.dynamic_update_slice_in_dim(cache.segments, batch.segments, filled, axis=1)
            context = context._replace(cached_segments=segments, cache_index=cache.filled)

        x, layers, stats = run_layers(
            list(self.layers),
            x,
            context,
            None if cache is None else cache.layers,
            remat=self.compute.remat,
            scan=self.compute.scan_layers,
            keep=self.compute.remat_keep,
            offload=self.compute.remat_offload,
            microbatches=self.pipeline_microbatches,
        )
        if cache is not None:
            cache = Cache(layers, segments, filled + x.shape[1])
        return self.final_norm(x), cache, {layer: stats[layer] for layer in config.moe_layers}

    def _embed(self, batch: Batch, key: Key) -> Float[Array, "B T D"]:
        """Features of media take the place of their tokens' embeddings, and get positions as those do."""
        media, tokens, sinusoidal = batch.media or {}, batch.tokens, self.config.positions == "sinusoidal"
        for part in media.values():
            tokens = jnp.where(part.index < 0, tokens, 0)
        x = self.embed(tokens, self.dtype).astype(jnp.float32)
        if sinusoidal:  # unscaled, embeddings of deviation 0.02 would be swamped by waves of amplitude 1
            x = x * math.sqrt(self.config.width)
        for site, name in enumerate(("image", "video", "audio")):
            if name in media:
                with jax.named_scope(name):
                    x = fill(x, media[name], *self.readers()[name], fold(key, site))
        if self.positions is not None:
            x = x + self.positions(batch.positions)
        elif sinusoidal:
            x = x + sinusoids(batch.positions, self.config.width)
        return x.astype(self.dtype)

    def readers(self) -> dict[str, tuple[Encode, Projector]]:
        """How the model turns the slots of each of its modalities into embeddings."""
        readers: dict[str, tuple[Encode, Projector]] = {}
        if (image := self.image) is not None:
            readers |= {"image": (image.tiles, image.projector), "video": (image.frames, image.projector)}
        if (audio := self.audio) is not None:
            readers["audio"] = (audio.windows, audio.projector)
        return readers

    def head_weights(self) -> tuple[Float[Array, "V D"], Float[Array, " V"] | None]:
        """The output table and its bias, for losses that never hold all the logits."""
        head = self.embed if self.head is None else self.head
        return head.rows(), head.offsets()

    def logits(self, hidden: Float[Array, "... D"]) -> Float[Array, "... V"]:
        table, bias = self.head_weights()
        with full_precision(hidden.dtype):
            logits = jnp.einsum("...d,vd->...v", hidden, table.astype(hidden.dtype), preferred_element_type=jnp.float32)
        return logits if bias is None else logits + bias

    def empty_cache(self, rows: int, length: int) -> Cache:
        layers = [block.attention.empty_cache(rows, length, self.dtype) for block in self.layers]
        return Cache(layers, jnp.zeros((rows, length), jnp.int32), None)
