"""The same model with other weights: its adapter folded in, or its rotary pairs laid out as in transformers."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from lmc.config import AdapterConfig, ModelConfig
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.layers import Linear, Table
from lmc.model.parameters import Spec, bind, dotted, specs
from lmc.weights.loading import abstract_params
from lmc.weights.source import Source

Arrays = dict[str, np.ndarray]


class Weights(NamedTuple):
    """A model whose parameters come to the host a few at a time, in float32."""

    model: ModelConfig
    adapter: AdapterConfig
    specs: dict[str, Spec]
    fetch: Callable[[Iterable[str]], Arrays]


def weights_of(source: Source) -> Weights:
    model = Decoder(source.model, source.adapter)
    abstract = abstract_params(model, None)

    def fetch(names: Iterable[str]) -> Arrays:
        return {name: np.asarray(value) for name, value in source.read({n: abstract[n] for n in names}).items()}

    return Weights(source.model, source.adapter, specs(model), fetch)


def merged(weights: Weights) -> Weights:
    """A plain model that computes what the adapted one does."""
    if weights.adapter.kind == "houlsby":
        raise UserError(
            "Houlsby adapters cannot be merged: each is a nonlinear layer of its own, which no matrix of the base can "
            "absorb. Without --merge, the adapter is exported as a small folder that lmc loads."
        )
    model, plain = Decoder(weights.model, weights.adapter), specs(Decoder(weights.model))
    adapters = cache(lambda: weights.fetch(weights.specs.keys() - plain.keys()))

    def fetch(names: Iterable[str]) -> Arrays:
        arrays = weights.fetch(names)
        unread = {name: jax.ShapeDtypeStruct(spec.shape, jnp.float32) for name, spec in weights.specs.items()}
        modules = {dotted(path): module for path, module in nnx.iter_modules(bind(model, unread | adapters() | arrays))}
        with jax.default_matmul_precision("highest"):
            return {name: np.asarray(_folded(modules, name, value)) for name, value in arrays.items()}

    return Weights(weights.model, AdapterConfig(), plain, fetch)


def _folded(modules: dict[str, nnx.Module], name: str, value: np.ndarray) -> jax.Array | np.ndarray | None:
    path, _, leaf = name.rpartition(".")
    module, owner = modules[path], modules[path.rpartition(".")[0]]
    if isinstance(module, Linear):
        return module.matrix(getattr(owner, "lora_a", None)) if leaf == "kernel" else module.offset()
    if isinstance(module, Table):
        return module.rows() if leaf == "table" else module.offsets()
    return value


def paired_in_halves(weights: Weights) -> Weights:
    if (model := in_halves(weights.model)) is weights.model:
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
