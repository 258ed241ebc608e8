"""Choosing the next token."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from lmc.errors import UserError
from lmc.inference.penalties import Marks, penalised

NOT_FINITE = -1  # stands in for a token where the logits hold a NaN or an infinity


@dataclass(frozen=True)
class Sampling:
    """The logits are divided by the temperature, then cut by top-k, top-p and min-p in turn, as in transformers."""

    temperature: float | None = None  # 0 is greedy; the default is 0, or 1 with any of the cuts
    top_k: int | None = None  # 0 keeps all
    top_p: float | None = None
    min_p: float | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise UserError(f"The temperature must be 0 (greedy) or more; got {self.temperature}.")
        if self.top_k is not None and self.top_k < 0:
            raise UserError(f"top-k must be at least 1, or 0 to keep all tokens; got {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top-p must be above 0 and at most 1; got {self.top_p}.")
        if self.min_p is not None and not 0 <= self.min_p <= 1:
            raise UserError(f"min-p must be from 0 to 1; got {self.min_p}.")
        if self.temperature == 0 and not self.greedy:
            raise UserError("min-p, top-k and top-p need a temperature above 0, since 0 takes the likeliest token.")

    @property
    def greedy(self) -> bool:
        return not (self.temperature or self.top_k or self.top_p or self.min_p)


@functools.partial(jax.jit, static_argnums=(0, 1))
def choose(
    sampling: Sampling,
    vocab_size: int,
    logits: Float[Array, "B V"],
    keys: UInt32[Array, "B 2"],
    marks: Marks | None = None,
) -> Int[Array, " B"]:
    """A token for each row, from that row's key alone. Ids from `vocab_size` on have no text, and never win."""
    logits = logits[:, :vocab_size]
    finite = jnp.isfinite(logits).all(-1)
    if marks is not None:
        logits = penalised(logits, marks)
    if sampling.greedy:
        tokens = jnp.argmax(logits, -1)
    else:
        keys = jax.random.wrap_key_data(keys, impl="threefry2x32")
        tokens = jax.vmap(jax.random.categorical)(keys, _filtered(sampling, logits))
    return jnp.where(finite, tokens, NOT_FINITE).astype(jnp.int32)


def _filtered(sampling: Sampling, logits: Float[Array, "B V"]) -> Float[Array, "B V"]:
    # With the largest logit at 0, no temperature can make it overflow.
    logits = (logits - logits.max(-1, keepdims=True)) / max(sampling.temperature or 1.0, 1e-30)
    if sampling.top_k and sampling.top_k < logits.shape[-1]:
        logits = jnp.where(logits >= jax.lax.top_k(logits, sampling.top_k)[0].min(-1, keepdims=True), logits, -jnp.inf)
    if sampling.top_p and sampling.top_p < 1:
        logits = jnp.where(_nucleus(jax.nn.softmax(logits), sampling.top_p), logits, -jnp.inf)
    if sampling.min_p:
        logits = jnp.where(logits >= math.log(sampling.min_p), logits, -jnp.inf)
    return logits


def _nucleus(shares: Float[Array, "B V"], mass: float) -> Array:
    """The fewest tokens that hold `mass`. Floats are ordered like their bits, so the bar is found without sorting."""
    bits = jax.lax.bitcast_convert_type(shares, jnp.int32)

    def try_bit(index: Array, bar: Array) -> Array:
        higher = bar | (1 << (29 - index))  # a share is at most 1, whose highest bit is 29
        return jnp.where(jnp.where(bits >= higher, shares, 0).sum(-1, keepdims=True) >= max(mass, 1e-30), higher, bar)

    return bits >= jax.lax.fori_loop(0, 30, try_bit, jnp.zeros_like(bits[:, :1]))
