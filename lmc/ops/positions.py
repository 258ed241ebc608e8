"""Sinusoidal and rotary positions. Angles are always float32: in bfloat16, neighbouring positions would merge."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lmc.config import RopeConfig
from lmc.ops.cpu import fence, stored

_MEMBER_AXIS = {"adjacent": -1, "halves": -2}  # tells a pair's two values apart, once a head is cut into pairs


class Rotation(NamedTuple):
    """A turned value is `cos` times itself plus `sin` times its partner, so a pair's first `sin` is negated."""

    cos: Float[Array, "B T 1 2*P"]
    sin: Float[Array, "B T 1 2*P"]


class Rope(NamedTuple):
    """One layer's RoPE, which turns the first `size` values of a head."""

    config: RopeConfig
    size: int

    @property
    def name(self) -> str:
        return f"{self.size} values, {self.config}"


def sinusoids(positions: Int[Array, "B T"], width: int) -> Float[Array, "B T D"]:
    """All sines, then all cosines, as in Transformer-XL."""
    angles = positions[..., None].astype(jnp.float32) * frequencies(RopeConfig(), width)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def frequencies(rope: RopeConfig, size: int) -> Float[np.ndarray, " P"]:
    """Radians per position, for each of the `size / 2` pairs, in a text within the original length."""
    pairs = np.arange(size // 2)
    plain = rope.base ** (-2.0 * pairs / size) * (pairs < rope.fraction * size // 2)
    slow, fast = rope.turns
    turns = (rope.original_length or 1) / (2 * math.pi)
    if rope.scaling == "longrope":
        return (plain / rope.short_factors).astype(np.float32)
    if rope.scaling == "llama3":
        stretched = np.clip((fast - turns * plain) / (fast - slow), 0, 1)
    elif rope.scaling == "yarn":
        first, last = (size / 2 * math.log(turns / count, rope.base) for count in (fast, slow))
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        stretched = np.clip((pairs - first) / ((last - first) or 1e-3), 0, 1)
    else:
        stretched = np.full(len(pairs), float(rope.scaling == "linear"))
    return (plain * (1 - stretched + stretched / rope.factor)).astype(np.float32)


def _further_stretch(rope: RopeConfig, size: int, lengths: Int[Array, "B T"]) -> Float[Array, "B T 1 P"]:
    """What divides the frequencies of dynamic NTK scaling or of LongRoPE, in texts of these lengths."""
    assert rope.original_length
    excess = jnp.maximum(lengths - rope.original_length, 0)[..., None, None].astype(jnp.float32)
    if rope.scaling == "longrope":
        return jnp.where(excess > 0, np.divide(rope.long_factors, rope.short_factors, dtype=np.float32), 1)
    # The base grows so that the fastest pair keeps its pace, and the slowest stretches fully.
    return (1 + rope.factor * excess / rope.original_length) ** np.linspace(0, 1, size // 2, dtype=np.float32)


def _text_lengths(positions: Int[Array, "B T"], segments: Int[Array, "B T"]) -> Int[Array, "B T"]:
    """For each token, one more than the last position of its segment, so that a text's neighbours do not matter."""
    last = positions.shape[1] - 1
    ends = jnp.where(segments != jnp.roll(segments, -1, axis=1), jnp.arange(last + 1), last)
    return jnp.take_along_axis(positions, jax.lax.cummin(ends, axis=1, reverse=True), axis=1) + 1


def rotation(
    positions: Int[Array, "B T"], rope: RopeConfig, size: int, segments: Int[Array, "B T"] | None = None
) -> Rotation:
    """Without `segments`, each row is one text."""
    radians: Array | np.ndarray = frequencies(rope, size)
    if rope.scaling in ("dynamic", "longrope"):
        lengths = _text_lengths(positions, jnp.ones_like(positions) if segments is None else segments)
        radians = radians / _further_stretch(rope, size, lengths)
    angles = positions[..., None, None].astype(jnp.float32) * radians
    cos, sin = jnp.cos(angles) * rope.scale, jnp.sin(angles) * rope.scale
    pairs = (jnp.stack(pair, _MEMBER_AXIS[rope.pairing]) for pair in ((cos, cos), (-sin, sin)))
    return Rotation(*(stored(values.reshape(*positions.shape, 1, -1)) for values in pairs))


def rotate(x: Float[Array, "B T H K"], by: Rotation, pairing: str) -> Float[Array, "B T H K"]:
    """Turn the first values of each head in pairs, and leave the rest alone."""
    size = by.cos.shape[-1]
    turning = fence(x[..., :size].astype(jnp.float32))
    pairs = turning.reshape(*x.shape[:-1], *((-1, 2) if pairing == "adjacent" else (2, -1)))
    partners = jnp.flip(pairs, _MEMBER_AXIS[pairing]).reshape(turning.shape)
    turned = fence(turning * by.cos + partners * by.sin).astype(x.dtype)
    return turned if size == x.shape[-1] else jnp.concatenate([turned, x[..., size:]], axis=-1)
