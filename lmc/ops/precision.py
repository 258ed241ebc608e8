"""Making float32 mean float32. By default a GPU rounds a product's operands to TF32, and a TPU to bfloat16."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from lmc.parallel.axes import on_cpu


def full_precision(dtype: Any) -> AbstractContextManager[Any]:
    """For tracing products of `dtype`, and their gradients. The user's own JAX_DEFAULT_MATMUL_PRECISION stands."""
    chosen = getattr(jax.config, "jax_default_matmul_precision")  # noqa: B009
    if jnp.dtype(dtype) != jnp.float32 or on_cpu() or chosen:
        return nullcontext()
    return jax.default_matmul_precision("highest")


def float32_einsum(letters: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(letters, left, right, preferred_element_type=jnp.float32)
