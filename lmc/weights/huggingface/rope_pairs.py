"""Moving between RoPE's two pairings: adjacent values, or a head's two halves as in transformers."""

import re

import numpy as np

from lmc.config import ModelConfig
from lmc.weights.huggingface.lazy_weights import Arrays, LazyWeights


def paired_in_halves(weights: LazyWeights) -> LazyWeights:
    model = in_halves(weights.model)
    if model is weights.model:
        return weights
    return weights._replace(model=model, fetch=lambda names: with_pairing(weights.fetch(names), "halves"))


def in_halves(model: ModelConfig) -> ModelConfig:
    """The model as transformers would hold it, which is the same object if no weight has to move."""
    whole_heads = model.positions == "rope" and model.rope.dim in (0, model.ordinary_head_size) and not model.mla_layers
    return model.replace({"rope.pairing": "halves"}) if whole_heads and model.rope.pairing == "adjacent" else model


def with_pairing(arrays: Arrays, pairing: str) -> Arrays:
    """Reordering the values of queries and keys alike changes no score, and turns the other pairing into this one."""
    moved = re.compile(r"layers\.\d+\.attention\.(query|key)(_norm)?\.(?!lora_a)")
    pairs = (-1, 2) if pairing == "halves" else (2, -1)
    return {
        name: value[..., np.arange(value.shape[-1]).reshape(pairs).T.reshape(-1)] if moved.match(name) else value
        for name, value in arrays.items()
    }
