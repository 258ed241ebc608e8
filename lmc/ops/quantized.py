"""Frozen matrices in 4 or 8 bits, as in QLoRA. Along one axis, each block of values shares a scale.

A `Quantized` stands where its array would, among the parameters, and is read with `[...]` as a parameter is. Both of
its parts keep the array's axes, so they shard and stack as it does.
"""

from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

BLOCK = 64  # or the largest size below it that divides the axis


def _normal_float_levels() -> np.ndarray:
    """NF4: an exact zero, and 7 negative and 8 positive quantiles of a normal distribution, scaled to reach 1."""
    last = 1 - (1 / 30 + 1 / 32) / 2
    below, above = ([NormalDist().inv_cdf(p) for p in np.linspace(0.5, last, count)] for count in (8, 9))
    return (np.concatenate([-np.flip(below[1:]), above]) / above[-1]).astype(np.float32)


NF4 = _normal_float_levels()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    codes: Any  # int8; or uint8, which holds the NF4 codes of two neighbours
    scales: Any  # bfloat16
    axis: int = field(metadata={"static": True})  # counted from the end, since a scan adds an axis in front

    @property
    def packed(self) -> bool:
        return self.codes.dtype == jnp.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        return _resized(self.codes.shape, self.axis, self.codes.shape[self.axis] * (1 + self.packed))

    def astype(self, dtype: DTypeLike) -> Array:
        if self.packed:
            shifts = jnp.array([0, 4], jnp.uint8).reshape(2, *[1] * (-1 - self.axis))
            values = _level((jnp.expand_dims(self.codes, self.axis) >> shifts) & 15, NF4)
        else:
            values = self.codes.astype(jnp.float32)
        blocks = _split(values.reshape(self.shape), self.axis, self.scales.shape[self.axis])
        return (blocks * jnp.expand_dims(self.scales.astype(jnp.float32), self.axis)).astype(dtype).reshape(self.shape)

    def __getitem__(self, index: Any) -> Array:
        return self.astype(jnp.float32)[index]


def is_quantized(value: Any) -> bool:
    return isinstance(value, Quantized)


def quantized_shapes(shape: tuple[int, ...], axis: int, kind: str) -> Quantized:
    """The parts' shapes and types. An axis of odd length cannot be packed, and takes int8."""
    length = shape[axis]
    block = max(size for size in range(1, BLOCK + 1) if length % size == 0)
    packed = kind == "nf4" and length % 2 == 0
    codes = jax.ShapeDtypeStruct(_resized(shape, axis, length // (1 + packed)), jnp.uint8 if packed else jnp.int8)
    return Quantized(
        codes, jax.ShapeDtypeStruct(_resized(shape, axis, length // block), jnp.bfloat16), axis - len(shape)
    )


def unquantized(like: Any) -> Any:
    """The shape, type and place in which to read the array that `like` stands for."""
    return jax.ShapeDtypeStruct(like.shape, jnp.float32, sharding=like.codes.sharding) if is_quantized(like) else like


def held_as(x: Array, like: Any) -> Any:
    """`x`, quantised if `like` is, in the same form and on the same devices. No sharding changes a bit of it."""
    if not is_quantized(like):
        return x
    places = jax.tree.map(lambda part: part.sharding, like)
    run = jax.jit(_quantize, static_argnums=(1, 2, 3), out_shardings=places)
    return run(x, like.axis, like.scales.shape[like.axis], like.packed)


def _quantize(x: Array, axis: int, count: int, packed: bool) -> Quantized:
    blocks = _split(x.astype(jnp.float32), axis, count)
    largest = jnp.abs(blocks).max(axis, keepdims=True)
    # The codes are fitted to the scale as it is stored. A plain cast there and back would be compiled away.
    scales = jax.lax.reduce_precision(largest if packed else largest / 127, exponent_bits=8, mantissa_bits=7)
    ratios = (blocks / jnp.where(scales > 0, scales, 1)).reshape(x.shape)
    if packed:
        nearest: Any = sum((ratios > edge).astype(jnp.uint8) for edge in (NF4[1:] + NF4[:-1]) / 2)
        low, high = jnp.unstack(_split(nearest, axis, x.shape[axis] // 2), axis=axis)
        codes = low | (high << 4)
    else:
        codes = jnp.clip(jnp.round(ratios), -127, 127).astype(jnp.int8)
    return Quantized(codes, scales.squeeze(axis).astype(jnp.bfloat16), axis)


def _level(codes: Array, levels: np.ndarray) -> Any:
    """`levels[codes]` as a tree of selections, which fuses and shards where a gather might not."""
    half = len(levels) // 2
    if not half:
        return levels[0]
    return jnp.where((codes & half) > 0, _level(codes, levels[half:]), _level(codes, levels[:half]))


def _resized(shape: tuple[int, ...], axis: int, *sizes: int) -> tuple[int, ...]:
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _split(x: Array, axis: int, count: int) -> Array:
    """With that axis cut into `count` blocks. A negative `axis` then runs within a block."""
    return x.reshape(_resized(x.shape, axis, count, x.shape[axis] // count))
