"""Other forms of a model, with the same outputs and more symmetries."""

import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from lmc.config import ModelConfig
from lmc.errors import UserError
from lmc.ops.positions import sinusoids
from lmc.symmetry.slots import Slot, Weights


def loosened(config: ModelConfig, untie: bool, length: int) -> ModelConfig:
    """The architecture in which the residual stream can move: a table for sinusoids, and with `untie` its own head."""
    changes: dict[str, object] = {"tie_embeddings": False} if untie else {}
    if config.positions == "sinusoidal":
        changes |= {"positions": "learned", "max_positions": max(config.max_positions or 0, length)}
        changes["tie_embeddings"] = False  # the embeddings take in their factor of sqrt(width), which the head lacks
    return config.replace(changes) if changes else config


def loosen(weights: Weights, old: ModelConfig, new: ModelConfig) -> Weights:
    """The weights for that architecture. The change is linear, so the losses along a path stay as they were."""
    weights = dict(weights)
    if old.tie_embeddings and not new.tie_embeddings:
        weights["head.table"] = weights["embed.table"]
    if old.positions != new.positions:
        weights["embed.table"] = weights["embed.table"] * np.float32(math.sqrt(old.width))
        weights["positions.table"] = np.asarray(sinusoids(jnp.arange(new.max_positions or 0)[None], old.width))[0]
    return weights


def fold(weights: Weights, norms: Mapping[str, Sequence[Slot]]) -> Weights:
    """Move the gains of `norms` into the kernels that they feed. Unlike `loosen`, this changes the path between models.

    A LayerNorm's bias goes into the readers' biases if all have one, and otherwise stays, divided by the gain.
    """
    weights = dict(weights)
    for norm, slots in norms.items():
        gain, shift = weights[f"{norm}.scale"], weights.get(f"{norm}.bias")
        readers = {slot.name: slot.axis for slot in slots}
        biases = [name.rpartition(".")[0] + ".bias" for name in readers]
        if shift is not None and norm != "final_norm" and all(name in weights for name in biases):
            for kernel, bias in zip(readers, biases, strict=True):
                weights[bias] = weights[bias] + np.tensordot(shift, weights[kernel], 1)
            weights[f"{norm}.bias"] = np.zeros_like(shift)
        elif shift is not None:
            if not gain.all():
                raise UserError(f"{norm} has a gain of 0 and cannot be folded. Give --without residual-rotation.")
            weights[f"{norm}.bias"] = shift / gain
        for name, axis in readers.items():
            weights[name] = weights[name] * gain.reshape(-1, *[1] * (weights[name].ndim - axis - 1))
        weights[f"{norm}.scale"] = np.ones_like(gain)
    return weights
