"""Sinusoidal and rotary positions. Angles are always float32: in bfloat16, neighbouring positions would merge."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lmc.config import RopeConfig


class Rotation(NamedTuple):
    cos: Float[Array, "B T 1 P"]
    sin: Float[Array, "B T 1 P"]


def sinusoids(positions: Int[Array, "B T"], width: int) -> Float[Array, "B T D"]:
    """All sines, then all cosines, as in Transformer-XL."""
    angles = positions[..., None].astype(jnp.float32) * frequencies(RopeConfig(), width)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def frequencies(rope: RopeConfig, size: int) -> Float[np.ndarray, " P"]:
    """Radians per position, for each of the `size / 2` pairs."""
    pairs = np.arange(size // 2)
    plain = rope.base ** (-2.0 * pairs / size)
    slow, fast = rope.turns
    turns = (rope.original_length or 1) / (2 * math.pi)
    if rope.scaling == "llama3":
        stretched = np.clip((fast - turns * plain) / (fast - slow), 0, 1)
    elif rope.scaling == "yarn":
        first, last = (size / 2 * math.log(turns / count, rope.base) for count in (fast, slow))
        first, last = max(math.floor(first), 0), min(math.ceil(last), size - 1)
        stretched = np.clip((pairs - first) / ((last - first) or 1e-3), 0, 1)
    else:
        stretched = np.ones(len(pairs))
    return (plain * (1 - stretched + stretched / rope.factor)).astype(np.float32)


def rotation(positions: Int[Array, "B T"], rope: RopeConfig, size: int) -> Rotation:
    amplitude = rope.amplitude or (1 + math.log(rope.factor) / 10 if rope.scaling == "yarn" else 1.0)
    angles = positions[..., None, None].astype(jnp.float32) * frequencies(rope, size)
    return Rotation(jnp.cos(angles) * amplitude, jnp.sin(angles) * amplitude)


def rotate(x: Float[Array, "B T H K"], by: Rotation, pairing: str) -> Float[Array, "B T H K"]:
    """Turn the first values of each head in pairs, and leave the rest alone."""
    pairs = by.cos.shape[-1]
    turning, rest = x[..., : 2 * pairs].astype(jnp.float32), x[..., 2 * pairs :]
    shape, member = ((pairs, 2), -1) if pairing == "adjacent" else ((2, pairs), -2)
    a, b = jnp.unstack(turning.reshape(*x.shape[:-1], *shape), axis=member)
    turned = jnp.stack([a * by.cos - b * by.sin, b * by.cos + a * by.sin], axis=member)
    return jnp.concatenate([turned.reshape(turning.shape).astype(x.dtype), rest], axis=-1)
