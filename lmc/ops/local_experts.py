"""Dropless routed experts on one device.

Letters: N tokens, k choices per token, E experts, D width, F hidden units.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lmc.ops.activations import ACTIVATIONS


class ExpertWeights(NamedTuple):
    """An expert computes `act(x @ up) @ down`, or with a gate `(act(x @ gate) * (x @ up)) @ down`."""

    up: Float[Array, "E D F"]
    gate: Float[Array, "E D F"] | None
    down: Float[Array, "E F D"]


def batched(
    x: Float[Array, "N D"],
    choices: Int[Array, "N k"],
    gates: Float[Array, "N k"],
    weights: ExpertWeights,
    activation: str,
) -> Float[Array, "N D"]:
    """Each token's sum over its chosen experts, weighted by `gates`. A choice outside [0, E) adds nothing."""
    up, gate, down = (None if w is None else w.astype(x.dtype) for w in weights)
    act = ACTIVATIONS[activation]
    hidden = x @ up
    hidden = act(hidden) if gate is None else act(x @ gate) * hidden
    share = jnp.sum((choices[..., None] == jnp.arange(len(weights.up))) * gates[..., None], axis=1)
    return jnp.einsum("end,ne->nd", hidden @ down, share.astype(x.dtype))


tiled = batched
