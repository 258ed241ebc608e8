"""The base classes of attention and feed-forward layers, built in or not."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from lmc.config import ComputeConfig, ModelConfig
from lmc.config.layers import LayerSpec
from lmc.errors import UserError
from lmc.model.context import PEAK_SCORES, Context
from lmc.model.layers import Dims, Key, Linear, input_init, output_init
from lmc.model.parameters import ZEROS, parameter
from lmc.ops.attention import attend
from lmc.ops.local_attention import Dropout, Mask, attention_weights
from lmc.ops.peak_scores import peak_scores
from lmc.ops.positions import Rope, rotate
from lmc.ops.shapes import Experts, Heads, Hidden, Keys, Mixed, Queries, Values
from lmc.parallel.axes import constrain
from lmc.symmetry.slots import Place, Symmetry

LayerCache = dict[str, Float[Array, "B S G K"]] | None


class LayerArgs(NamedTuple):
    """What a layer is built from."""

    config: ModelConfig
    spec: LayerSpec
    compute: ComputeConfig
    options: Any = None  # a plug-in's own


class Doubled(NamedTuple):
    """How a kind of attention computes the same with heads of twice the size, half of it zero."""

    options: dict[str, Any]  # of the model
    gains: dict[str, float]  # on the weights of these modules


class Sublayer(nnx.Module):
    def output_bias(self) -> Array | None:
        """A bias that is left out of the output, for the block to add after any Houlsby adapter."""
        return None

    def flops(self, length: int) -> float:
        """Per token of a training step on rows of this length, beyond the products with the layer's kernels."""
        return 0

    def symmetries(self, place: Place) -> Iterable[Symmetry] | None:
        """The changes of weights that keep the output, each before those inside it. None if they are unknown."""
        return None

    def describe(self) -> str:
        """The layer's sizes, in a few words."""
        return ""


class FeedForward(Sublayer):
    """Treats each token by itself."""

    kernel_shape: Experts | None = None  # of its routed experts

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        raise NotImplementedError


class Attention(Sublayer):
    """Mixes tokens. `heads` is the shape of its calls to `attend`. RoPE turns the first `rotated` values of a head."""

    fused: tuple[str, ...] = ()  # projections that other libraries hold as one, and that may share a LoRA factor
    linear_query: str | None = None  # for muP: the module to whose weights all scores are proportional

    def __init__(self, args: LayerArgs, heads: Heads, rotated: int) -> None:
        config, spec = args.config, args.spec
        self.kernel_name = args.compute.attention
        self.kernel_shape = heads._replace(
            causal=spec.causal, window=spec.window, dropout=config.attention_dropout_rate, sinks=config.attention_sinks
        )
        self.rope = Rope(spec.rope, rotated) if spec.rope else None
        self.scale = config.attention_scale or heads.key_size**-0.5
        self.sinks = nnx.data(parameter((heads.heads,), ("heads",), "bias", ZEROS) if config.attention_sinks else None)
        # The name, heads and size of what decoding keeps of each token.
        self.cached: tuple[tuple[str, int, int], ...] = (
            ("key", heads.kv_heads, heads.key_size),
            ("value", heads.kv_heads, heads.value_size),
        )
        self.lora_a: nnx.Param | None = nnx.data(None)

    def __call__(self, x: Hidden, context: Context, cache: LayerCache) -> tuple[Hidden, LayerCache]:
        raise NotImplementedError

    def empty_cache(self, rows: int, length: int, dtype: jax.typing.DTypeLike) -> LayerCache:
        return {name: jnp.zeros((rows, length, heads, size), dtype) for name, heads, size in self.cached}

    def flops(self, length: int) -> float:
        shape = self.kernel_shape
        reach = min(shape.window or length, length)
        keys = reach - reach * (reach - 1) / (2 * length) if shape.causal else length  # that a query sees, on average
        return 6 * shape.heads * (shape.key_size + shape.value_size) * keys

    def score_factors(self, shrink: Float[Array, " H"]) -> dict[str, Array]:
        """For QK-clip: a factor on each of some projections that multiplies the heads' scores by `shrink`."""
        return {}

    def doubled(self, config: ModelConfig) -> Doubled | None:
        """For interpolating the heads' products. None if that cannot be done."""
        return None

    def rotate(self, x: Float[Array, "B T H K"], context: Context) -> Float[Array, "B T H K"]:
        """Apply this layer's RoPE, if it has one."""
        return rotate(x, context.rotations[self.rope.name], self.rope.config.pairing) if self.rope else x

    def remember(self, cache: dict[str, Array], context: Context, **new: Array) -> dict[str, Array]:
        """The cache with these tokens' entries written in."""
        index = 0 if context.cache_index is None else context.cache_index
        filled = dict(cache)
        for name, x in new.items():
            if f"cached {name}" in context.notes:
                raise UserError(f"{type(self).__name__} caches its {name} twice: join the calls along the heads.")
            context.notes[f"cached {name}"] = None
            filled[name] = jax.lax.dynamic_update_slice_in_dim(cache[name], x.astype(cache[name].dtype), index, axis=1)
        return filled

    def attend(self, q: Queries, k: Keys, v: Values, context: Context, cache: LayerCache) -> tuple[Mixed, LayerCache]:
        """Softmax attention over these tokens' keys and values and those in the cache, to which they are added."""
        found, stated = tuple(x.shape[2:] for x in (q, k, v)), self.kernel_shape.per_token
        if found != stated:
            raise UserError(f"{type(self).__name__} attends with heads and sizes {found}, but its Heads say {stated}.")
        if cache is not None:
            cache = self.remember(cache, context, key=k, value=v)
            if context.cache_index is not None:
                k, v = cache["key"], cache["value"]
        return self.mix(q, k, v, context), cache

    def mix(self, q: Queries, k: Keys, v: Values, context: Context) -> Mixed:
        """The same, where `k` and `v` are already all that there is to see."""
        shape = self.kernel_shape
        if context.cache_index is None:
            # Only encoders are not causal, and each of their rows is one picture or one window of sound.
            mask = Mask(context.segments, context.segments, None, shape.causal, shape.window, single=not shape.causal)
        else:
            assert context.cached_segments is not None
            index = context.cache_index + jnp.arange(q.shape[1])
            mask = Mask(context.segments, context.cached_segments, index, shape.causal, shape.window)
        q = constrain(q, "batch", "length", "heads", None)
        sinks = None if self.sinks is None else self.sinks[...]
        context.observe("attention.weights", lambda: attention_weights(q, k, mask, self.scale, sinks))
        if context.peaks:
            context.notes[PEAK_SCORES] = peak_scores(q, k, mask, self.scale)
        key = context.dropout_key(0)
        dropout = Dropout(shape.dropout, key) if shape.dropout and key is not None else None
        return attend(q, k, v, mask, scale=self.scale, dropout=dropout, sinks=sinks, kernel=self.kernel_name)

    def fused_key(self, context: Context, site: int) -> Key:
        """Projections that share a LoRA factor also share its dropout mask."""
        return context.dropout_key(site if self.lora_a is None else 1)


def head_projection(config: ModelConfig, axis: str, heads: int, size: int, bias: bool) -> Linear:
    """From the stream to heads, whose `axis` is "heads" or "kv_heads"."""
    return Linear((("embed", config.width),), ((axis, heads), (None, size)), input_init(config), bias)


def output_projection(config: ModelConfig, size: int, bias: bool) -> Linear:
    """From the heads back to the stream."""
    heads: Dims = (("heads", config.heads), (None, size))
    return Linear(heads, (("embed", config.width),), output_init(config), bias)
