"""The language model, and the modalities that feed it. Training, prefill and decoding share its one forward pass."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from lmc import plugins
from lmc.batch import Batch
from lmc.config import AdapterConfig, ComputeConfig, ModelConfig
from lmc.errors import UserError
from lmc.model.adapters import attach
from lmc.model.block import Block
from lmc.model.context import Context, Notes
from lmc.model.encoder import Encoder
from lmc.model.layers import Key, Table, input_init, residual_norm
from lmc.model.media import AudioEncoder, Encode, ImageEncoder, Projector, fill
from lmc.model.mtp import MtpModule, ahead
from lmc.model.parameters import ZEROS, parameter
from lmc.model.routing import RouterStats
from lmc.model.sublayers import LayerCache
from lmc.ops.cpu import table_product
from lmc.ops.dropout import dropout, fold
from lmc.ops.logits import Bias, SoftCap, as_logits
from lmc.ops.loss import sharded_token_losses
from lmc.ops.positions import Rotation, rotation, sinusoids
from lmc.ops.precision import full_precision
from lmc.ops.shapes import Hidden
from lmc.ops.stack import run_layers
from lmc.ops.target_scores import Head, cross_entropies, target_scores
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

        # Unscaled, embeddings of deviation 0.02 would be swamped by waves of amplitude 1.
        self.embedding_gain = math.sqrt(width) if config.positions == "sinusoidal" or config.scale_embeddings else 1.0
        self.embed = Table(rows, width, init)
        self.positions = nnx.data(Table(config.max_positions, width, init, axis=None) if learned else None)
        self.layers = nnx.List([Block(config, spec, compute) for spec in config.layer_specs()])
        if not all(self.layers[layer].ffn.kernel_shape for layer in config.moe_layers):
            raise UserError(f"model.moe.experts would change nothing: the ffn {config.ffn} has no experts.")
        self.final_norm = residual_norm(config)
        self.head = nnx.data(None if config.tie_embeddings else head)
        self.mtp_layers = range(config.layers, config.layers + config.mtp_depth)  # numbered on from the others
        self.mtp = nnx.Dict({str(number): MtpModule(config, compute) for number in self.mtp_layers})
        self.image = nnx.data(ImageEncoder(config, compute) if config.image.on else None)
        self.audio = nnx.data(AudioEncoder(config, compute) if config.audio.on else None)
        if adapter.new_tokens:
            for table in (self.embed, head):
                table.added = parameter((adapter.new_tokens, width), (None, "embed"), "embedding", init)
        if adapter.kind:
            tables = {"embed": self.embed, "positions": self.positions, "head": self.head}
            attach(list(self.layers), width, adapter, tables)

    def __call__(
        self, batch: Batch, cache: Cache | None = None, key: Key = None
    ) -> tuple[Hidden, Cache | None, dict[int, RouterStats]]:
        """Hidden states, the cache with these tokens added, and each MoE layer's routing. No key means no dropout."""
        with full_precision(self.dtype):
            hidden, cache, notes = self._forward(batch, cache, key)
        routing: Any = {layer: noted["routing"] for layer, noted in enumerate(notes) if "routing" in noted}
        return hidden, cache, routing

    def for_training(self, batch: Batch, key: Key, peaks: bool = False) -> tuple[list[Hidden], list[Notes]]:
        """The hidden states of the model and of each MTP depth, and the notes of each of `named_blocks`."""
        with full_precision(self.dtype):
            hidden, _, notes = self._forward(batch, None, key, peaks=peaks)
            states = [hidden]
            for depth, number in enumerate(self.mtp_layers, 1):
                context = Context(batch.segments, self._rotations(batch), fold(key, 2 + depth), peaks=peaks)
                hidden, noted = self.mtp[str(number)](self._embed(ahead(batch, depth), None), hidden, context)
                states.append(hidden)
                notes.append(noted)
        return states, notes

    def named_blocks(self) -> dict[str, Block]:
        """All that run in training, in order, by the start of their parameters' names."""
        blocks = {f"layers.{layer}": block for layer, block in enumerate(self.layers)}
        return blocks | {f"mtp.{number}.block": self.mtp[str(number)].block for number in self.mtp_layers}

    def activations(self, batch: Batch) -> dict[str, Any]:
        """All that the layers offer to `Context.observe`, by name, with no dropout. Unread ones compile away."""
        with full_precision(self.dtype):
            hidden, _, notes = self._forward(batch, None, None, observed=True)
            found = {"embed.output": self._embed(batch, None)}
        for layer, noted in enumerate(notes):
            found |= {f"layers.{layer}.{name}": x for name, x in noted.items() if isinstance(x, jax.Array)}
        return found | {"final_norm.output": hidden, "logits": self.logits(hidden)}

    def _forward(
        self, batch: Batch, cache: Cache | None, key: Key, observed: bool = False, peaks: bool = False
    ) -> tuple[Array, Cache | None, list[Notes]]:
        config = self.config
        rate = config.dropout if config.embedding_dropout is None else config.embedding_dropout
        x = constrain(dropout(self._embed(batch, fold(key, 2)), rate, fold(key, 0)), "batch", "sequence", None)

        context = Context(batch.segments, self._rotations(batch), fold(key, 1), observed=observed, peaks=peaks)
        if cache is not None:
            filled = jnp.zeros((), jnp.int32) if cache.filled is None else cache.filled
            segments = jax.lax.dynamic_update_slice_in_dim(cache.segments, batch.segments, filled, axis=1)
            context = replace(context, cached_segments=segments, cache_index=cache.filled)

        caches = None if cache is None else cache.layers
        x, caches, notes = run_layers(list(self.layers), x, context, caches, self.compute, self.pipeline_microbatches)
        if cache is not None:
            cache = Cache(caches, segments, filled + x.shape[1])
        return self.final_norm(x), cache, notes

    def _rotations(self, batch: Batch) -> dict[str, Rotation]:
        ropes = dict.fromkeys(block.attention.rope for block in self.layers if block.attention.rope)
        return {rope.name: rotation(batch.positions, rope.config, rope.size, batch.segments) for rope in ropes}

    def _embed(self, batch: Batch, key: Key) -> Hidden:
        """Features of media take the place of their tokens' embeddings, and get positions as those do."""
        media, tokens = batch.media or {}, batch.tokens
        for part in media.values():
            tokens = jnp.where(part.index < 0, tokens, 0)
        x = self.embed(tokens, self.dtype).astype(jnp.float32)
        if self.embedding_gain != 1:
            x = x * self.embedding_gain
        for site, name in enumerate(("image", "video", "audio")):
            if name in media:
                with jax.named_scope(name):
                    x = fill(x, media[name], *self.readers()[name], fold(key, site))
        if self.positions is not None:
            x = x + self.positions(batch.positions)
        elif self.config.positions == "sinusoidal":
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

    def encoders(self, modality: str) -> dict[str, Encoder]:
        """Those that read a modality, by the start of their parameters' names."""
        part = "audio" if modality == "audio" else "image"
        return {f"{part}.encoders.{number}.": encoder for number, encoder in enumerate(getattr(self, part).encoders)}

    def head_weights(self) -> tuple[Float[Array, "V D"], Bias]:
        """The output table and its bias or cap, for losses that never hold all the logits."""
        head = self.embed if self.head is None else self.head
        return head.matrix(), SoftCap(self.config.logit_cap) if self.config.logit_cap else head.offsets()

    def logits(self, hidden: Float[Array, "... D"]) -> Float[Array, "... V"]:
        table, bias = self.head_weights()
        with full_precision(hidden.dtype):
            return as_logits(table_product(hidden, table.astype(hidden.dtype)), bias)

    def token_losses(self, hidden: Hidden, targets: Int[Array, "B T"]) -> Float[Array, "B T"]:
        """Each target's negative log-probability. Neither this nor its gradient holds all the logits at once."""
        return sharded_token_losses(hidden, *self.head_weights(), targets)

    def target_losses(self, hidden: Hidden, batch: Batch) -> Float[Array, "B T"]:
        """`token_losses` times the batch's weights. It is the quicker where prompts or padding fill much of a row."""
        return target_scores(cross_entropies, [self.head_of(hidden)], batch.targets, batch.weights)[0]

    def head_of(self, hidden: Hidden) -> Head:
        return Head(hidden, *self.head_weights())

    def empty_cache(self, rows: int, length: int) -> Cache:
        layers = [block.attention.empty_cache(rows, length, self.dtype) for block in self.layers]
        return Cache(layers, jnp.zeros((rows, length), jnp.int32), None)


def shared_decoder(config: ModelConfig, adapter: AdapterConfig, compute: ComputeConfig = DEFAULT_COMPUTE) -> Decoder:
    """One object for equal arguments, so that whatever is compiled for it is compiled once."""
    config = config.explicit()
    return _shared(config, adapter, compute, *(plugins.find(*chosen) for chosen in config.chosen_plugins()))


@functools.lru_cache(maxsize=64)
def _shared(config: ModelConfig, adapter: AdapterConfig, compute: ComputeConfig, *classes: type) -> Decoder:
    """`classes` are part of the key, since a notebook may define a layer again."""
    return Decoder(config, adapter, compute)
