"""Dropout from a counter hash.

A mask is a pure function of a row's key and an element's index, so no mesh, microbatch or blocking changes it. The
hash is a few integer operations that fuse into their neighbours, where threefry would cost more than a small layer.
"""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from lmc.ops.cpu import fence

RowKeys = UInt32[Array, "B 2"]
_GOLDEN = 0x9E3779B9


def _word(value: ArrayLike) -> Array:
    return jnp.asarray(value, jnp.uint32)


def _mix(x: Array, salt: ArrayLike = 0) -> Array:
    """A bijection of 32 bits in which each input bit flips each high output bit about half the time."""
    x = (x ^ (x >> 16)) * _word(0x21F0AAAD) + _word(salt)
    return (x ^ (x >> 15)) * _word(0x735A2D97)


def _absorb(left: Array, right: Array, n: ArrayLike) -> tuple[Array, Array]:
    """Stir `n` into a 64-bit key. Feistel rounds, so different values of `n` never give the same key."""
    left = left + _word(n) * _word(_GOLDEN)
    for salt in (1, 2, 3):
        left, right = right ^ _mix(left, salt * _GOLDEN % 2**32), left
    return left, right


def row_keys(seed: ArrayLike, step: ArrayLike, rows: Int[Array, " B"]) -> RowKeys:
    """One key for each row of a step; `rows` are numbers within the global batch."""
    return jnp.stack(_absorb(*_absorb(_word(seed), _word(_GOLDEN), step), rows), axis=-1)


def fold(key: RowKeys | None, n: ArrayLike) -> RowKeys | None:
    """Independent keys for site or layer `n`, which may be traced."""
    return None if key is None else jnp.stack(_absorb(key[..., 0], key[..., 1], n), axis=-1)


def keep_mask(key: RowKeys, rate: float, *indices: Array) -> Bool[Array, "B ..."]:
    """Which elements survive. `indices` are their coordinates, and broadcast together behind a leading row axis.

    Put the fastest-varying coordinate last: the work on the others is done once for many elements.
    """
    *outer, column = indices
    key = key.reshape(len(key), *[1] * (column.ndim - 1), 2)
    left, right = key[..., 0], key[..., 1]
    for index in outer:
        left, right = _absorb(left, right, index)
    return _mix(left + _word(column) * _word(_GOLDEN), right) >= _word(int(rate * 2**32))


def dropout(x: Float[Array, "B ..."], rate: float, key: RowKeys | None) -> Float[Array, "B ..."]:
    """Zero a share `rate` of the values and scale the rest up to keep the mean. No key means no dropout."""
    if key is None or rate == 0:
        return x
    indices = jnp.indices((1, *x.shape[1:]), jnp.uint32, sparse=True)[1:]
    return jnp.where(keep_mask(key, rate, *indices), x * (1 / (1 - rate)), 0)


def add_with_dropout(
    x: Float[Array, "B ..."], branch: Float[Array, "B ..."], rate: float, key: RowKeys | None
) -> Array:
    """A residual connection."""
    return fence(x + dropout(branch, rate, key))
