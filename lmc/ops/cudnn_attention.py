"""NVIDIA's flash attention, in three forms that differ in how they keep a row's segments apart.

JAX's public function takes neither offsets nor values narrower than keys, so this calls the one beneath it.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as library
from jaxtyping import Array, Bool, Int

from lmc.ops.leftovers import Method, with_leftovers
from lmc.ops.local_attention import Mask, blockwise
from lmc.ops.shapes import Keys, Mixed, Queries, Values

# The most segments in a row that `packed` gives to cuDNN, which keeps a row's worth of statistics for each.
MAX_SEGMENTS = 32
# What a rematerialisation policy must keep, so that the forward kernel runs once.
FORWARD_PRIMITIVE = "dot_product_attention_fwd_wrapper"


def on_hopper() -> bool:
    """Whether the GPU is an H100 or later."""
    return library.check_compute_capability("9.0")


def obstacle(form: str, head_size: int, grouped: bool) -> str | None:
    """Why a form cannot serve on this GPU, where that is known without trying."""
    if head_size > (most := 256 if on_hopper() else 128):
        return f"it takes heads of at most {most} values on this GPU"
    if form == "cudnn-packed" and not on_hopper():
        return "it needs an H100 or a later GPU"
    if form == "cudnn-packed" and grouped and jax.__version_info__ < (0, 11, 2):
        return "JAX before 0.11.2 gives it wrong offsets for grouped heads"
    return None


def unmasked(q: Queries, k: Keys, v: Values, mask: Mask, *, scale: float) -> Mixed:
    """For rows of one segment, as plain text has. cuDNN skips the blocks that causality or the window hides."""

    def call(inputs: tuple[Array, Array, Array], mask: Mask) -> Array:
        unequal = on_hopper() and library.check_cudnn_version() >= 91000
        rows, length = inputs[0].shape[:2]
        options: Any = {"mask_type": library.MaskType.CAUSAL if mask.causal else library.MaskType.NO_MASK}
        if length % 2:  # as a picture has with its class token. JAX refuses the gradient of an odd length.
            inputs = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))), inputs)
            kind = library.MaskType.PADDING_CAUSAL if mask.causal else library.MaskType.PADDING
            options = {"mask_type": kind} | dict.fromkeys(("q_seqlen", "kv_seqlen"), jnp.full(rows, length, jnp.int32))
        return _call(*inputs, unequal, scale=scale, sliding_window_length=_window(mask), **options)[:, :length]

    if mask.single:
        return call((q, k, v), mask)
    # Under a causal mask, no real token sees the padding that follows it.
    segments = mask.q_segments
    strays = _opens(segments)[:, 1:] & ((segments[:, 1:] > 0) | (not mask.causal))
    return _redoing(call, strays.any(1), q, k, v, mask, scale)


def packed(q: Queries, k: Keys, v: Values, mask: Mask, *, scale: float) -> Mixed:
    """For packed or left-padded rows: cuDNN is told where each segment starts. Padding counts as one."""

    def call(inputs: tuple[Array, Array, Array], mask: Mask) -> Array:
        lengths, offsets = _extents(mask.q_segments)
        kind = library.MaskType.PADDING_CAUSAL if mask.causal else library.MaskType.PADDING
        extents = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}
        # One table of offsets serves keys and values, so they must be of one size.
        return _call(*inputs, False, scale=scale, mask_type=kind, sliding_window_length=_window(mask), **extents)

    segments, opens = mask.q_segments, _opens(mask.q_segments)
    highest = jax.lax.cummax(segments, axis=1)
    reopens = opens[:, 1:] & (segments[:, 1:] > 0) & (segments[:, 1:] <= highest[:, :-1])
    return _redoing(call, reopens.any(1) | (opens.sum(1) > MAX_SEGMENTS), q, k, v, mask, scale)


def masked(q: Queries, k: Keys, v: Values, mask: Mask, *, scale: float) -> Mixed:
    """For any rows on any GPU, at the cost of a T x S bias for each row."""
    kind = library.MaskType.CAUSAL if mask.causal and mask.q_index is None else library.MaskType.NO_MASK
    return _call(q, k, v, False, mask=mask.dense()[:, None], scale=scale, mask_type=kind)


def _call(q: Array, k: Array, v: Array, unequal: bool, **options: Any) -> Array:
    """cuDNN wants head sizes that are multiples of 8. Zeros change neither the scores nor the values that are kept."""
    key_size = 8 * math.ceil(max(k.shape[-1], v.shape[-1]) / 8)
    value_size = 8 * math.ceil(v.shape[-1] / 8) if unequal else key_size

    def widened(x: Array, size: int) -> Array:
        return jnp.pad(x, [(0, 0)] * 3 + [(0, size - x.shape[-1])])

    y: Any = library.dot_product_attention(
        widened(q, key_size), widened(k, key_size), widened(v, value_size), **options
    )
    return y[..., : v.shape[-1]]


def _window(mask: Mask) -> int | None:
    return mask.window if mask.window and mask.window < mask.kv_segments.shape[1] else None


def _opens(segments: Int[Array, "B T"]) -> Bool[Array, "B T"]:
    """Where a run of equal numbers starts."""
    return jnp.diff(segments, axis=1, prepend=-1) != 0


def _extents(segments: Int[Array, "B T"]) -> tuple[Int[Array, "B M"], Int[Array, "B M+1"]]:
    """The length and the start of each of a row's runs, and then -1. The last takes in any beyond `MAX_SEGMENTS`."""
    runs = jnp.minimum(jnp.cumsum(_opens(segments), axis=1), MAX_SEGMENTS) - 1
    lengths = jnp.sum(runs[:, None] == jnp.arange(MAX_SEGMENTS + 1)[:, None], axis=2, dtype=jnp.int32)
    starts = jnp.cumsum(lengths, axis=1) - lengths
    return jnp.where(lengths > 0, lengths, -1)[:, :-1], jnp.where(lengths > 0, starts, -1)


def _redoing(
    call: Callable[..., Array], wrong: Bool[Array, " B"], q: Array, k: Array, v: Array, mask: Mask, scale: float
) -> Array:
    """`call`, after which the portable kernel redoes the `wrong` rows, such as the one where a text wraps round."""

    def places(plan: tuple[Mask, Array], trip: Array) -> tuple[Any, Array]:
        row = plan[1][trip]
        return (row, row, row), row

    def redo(parts: tuple[Array, Array, Array], plan: tuple[Mask, Array], trip: Array) -> Array:
        q, k, v = (part[None] for part in parts)
        own = jax.tree.map(lambda segments: jax.lax.dynamic_index_in_dim(segments, plan[1][trip]), plan[0])
        return blockwise(q, k, v, own, scale=scale)[0]

    method = Method(lambda inputs, plan: call(inputs, plan[0]), places, redo, replaces=True)
    return with_leftovers(method, (q, k, v), (mask, jnp.argsort(~wrong)), wrong.sum())
