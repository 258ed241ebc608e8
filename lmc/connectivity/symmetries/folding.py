"""Other forms of a model, with the same outputs and more symmetries."""

import math
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np

from lmc.config import ModelConfig
from lmc.connectivity.symmetries.symmetry import Weights
from lmc.errors import UserError
from lmc.model.positions import sinusoids

# What each norm feeds, beside it in the model.
READERS = {
    "attention_norm": ("attention.query_down", "attention.kv_down"),
    "ffn_norm": (
        "ffn.up",
        "ffn.gate",
        "ffn.router",
        "ffn.experts.up",
        "ffn.experts.gate",
        "ffn.shared.up",
        "ffn.shared.gate",
    ),
    "query_norm": ("query",),
    "kv_norm": ("key", "value"),
}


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


def fold(weights: Weights, norms: Iterable[str]) -> Weights:
    """Move the gains of `norms` into the kernels that they feed. Unlike `loosen`, this changes the path between models.

    A LayerNorm's bias goes into the readers' biases if all have one, and otherwise stays, divided by the gain.
    """
    weights = dict(weights)
    for norm in norms:
        gain, shift = weights[f"{norm}.scale"], weights.get(f"{norm}.bias")
        readers = _readers(norm, weights)
        biases = [name.rpartition(".")[0] + ".bias" for name in readers]
        if shift is not None and norm != "final_norm" and all(name in weights for name in biases):
            for kernel, bias in zip(readers, biases, strict=True):
                weights[bias] = weights[bias] + np.tensordot(shift, weights[kernel], 1)
            weights[f"{norm}.bias"] = np.zeros_like(shift)
        elif shift is not None:
            if not gain.all():
                raise UserError(f"{norm} has a gain of 0 and cannot be folded. Give --without residual-rotation.")
            weights[f"{norm}.bias"] = shift / gain
        for name in readers:
            axis = int(name == "head.table" or ".experts." in name)
            weights[name] = weights[name] * gain.reshape(-1, *[1] * (weights[name].ndim - axis - 1))
        weights[f"{norm}.scale"] = np.ones_like(gain)
    return weights


def _readers(norm: str, weights: Weights) -> list[str]:
    if norm == "final_norm":
        return ["head.table"]
    parent, _, kind = norm.rpartition(".")
    names = READERS[kind]
    if kind == "attention_norm" and f"{parent}.attention.query_down.kernel" not in weights:
        latent = f"{parent}.attention.kv_down.kernel" in weights
        names = ("attention.query", *(names if latent else ("attention.key", "attention.value")))
    return [kernel for name in names if (kernel := f"{parent}.{name}.kernel") in weights]
