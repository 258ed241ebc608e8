"""LayerNorm and RMSNorm over the last axis, computed in float32."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def rms_norm(x: Float[Array, "... D"], scale: Float[Array, " D"], eps: float) -> Float[Array, "... D"]:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps) * scale).astype(x.dtype)


def layer_norm(
    x: Float[Array, "... D"], scale: Float[Array, " D"], bias: Float[Array, " D"] | None, eps: float
) -> Float[Array, "... D"]:
    wide = x.astype(jnp.float32)
    y = rms_norm(wide - jnp.mean(wide, -1, keepdims=True), scale, eps)
    return (y if bias is None else y + bias).astype(x.dtype)
