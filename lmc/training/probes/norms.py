"""The root mean square of each weight, of its gradient, and of the stream after each layer."""

import jax
import jax.numpy as jnp

from lmc.plugins import register
from lmc.training.probing import Snapshot


@register("probe", "norms")
def norms(snapshot: Snapshot) -> dict[str, jax.Array]:
    groups = {"weight": snapshot.params, "gradient": snapshot.gradients(), "activation": snapshot.activations("stream")}
    return _rms({f"{group}/{name}": x for group, arrays in groups.items() for name, x in arrays.items()})


@jax.jit
def _rms(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {name: jnp.sqrt(jnp.mean(jnp.square(x.astype(jnp.float32)))) for name, x in arrays.items()}
