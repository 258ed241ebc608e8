"""A model being exported, whose weights are fetched, merged and reordered only as they are written."""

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
from lmc.model.layers import Adaptable, Linear, Table
from lmc.model.parameters import Spec, bind, dotted, specs
from lmc.weights.loading import abstract_params
from lmc.weights.source import Source

Arrays = dict[str, np.ndarray]


class LazyWeights(NamedTuple):
    """A model whose parameters come to the host a few at a time, in float32."""

    model: ModelConfig
    adapter: AdapterConfig
    specs: dict[str, Spec]
    fetch: Callable[[Iterable[str]], Arrays]


def weights_of(source: Source) -> LazyWeights:
    model = Decoder(source.model, source.adapter)
    abstract = abstract_params(model, None)

    def fetch(names: Iterable[str]) -> Arrays:
        return {name: np.asarray(value) for name, value in source.read({n: abstract[n] for n in names}).items()}

    return LazyWeights(source.model, source.adapter, specs(model), fetch)


def merged(weights: LazyWeights) -> LazyWeights:
    """A plain model that computes what the adapted one does."""
    if weights.adapter.kind == "houlsby":
        raise UserError(
            "Houlsby adapters cannot be merged: each is a nonlinear layer of its own, which no matrix of the base can "
            "absorb. Without --merge, the adapter is exported as a small folder that lmc loads."
        )
    if weights.adapter.lora_bias:
        weights = _with_biases(weights)
    model, plain = Decoder(weights.model, weights.adapter), specs(Decoder(weights.model))
    adapters = cache(lambda: weights.fetch(weights.specs.keys() - plain.keys()))

    def fetch(names: Iterable[str]) -> Arrays:
        arrays = weights.fetch(names)
        unread = {name: jax.ShapeDtypeStruct(spec.shape, jnp.float32) for name, spec in weights.specs.items()}
        modules = {dotted(path): module for path, module in nnx.iter_modules(bind(model, unread | adapters() | arrays))}
        with jax.default_matmul_precision("highest"):
            return {name: np.asarray(_folded(modules, name, value)) for name, value in arrays.items()}

    return LazyWeights(weights.model, AdapterConfig(), plain, fetch)


def _with_biases(weights: LazyWeights) -> LazyWeights:
    """The same function, in a model that has a bias wherever LoRA has one."""
    needed = {name.replace(".lora_bias", ".bias") for name in weights.specs}
    if needed <= weights.specs.keys():
        return weights
    model = weights.model.replace({"bias": True, "attention_bias": True, "attention_out_bias": True})
    own = specs(Decoder(model, weights.adapter))
    for name in sorted(needed - own.keys()):
        raise UserError(f"adapter.lora_bias cannot be merged, as no plain model has {name}.")

    def fetch(names: Iterable[str]) -> Arrays:
        wanted = set(names)
        zeros = {name: np.zeros(own[name].shape, np.float32) for name in wanted - weights.specs.keys()}
        return zeros | weights.fetch(wanted - zeros.keys())

    return LazyWeights(model, weights.adapter, own, fetch)


def _folded(modules: dict[str, nnx.Module], name: str, value: np.ndarray) -> jax.Array | np.ndarray | None:
    path, _, leaf = name.rpartition(".")
    module, owner = modules[path], modules[path.rpartition(".")[0]]
    if isinstance(module, Adaptable) and leaf in ("kernel", "table"):
        return module.matrix(getattr(owner, "lora_a", None))
    if isinstance(module, Linear):
        return module.offset()
    return module.offsets() if isinstance(module, Table) else value


def paired_in_halves(weights: LazyWeights) -> LazyWeights:
    model = in_halves(weights.model)
    if model is weights.model:
        return weights
    return weights._replace(model=model, fetch=lambda names: with_pairing(weights.fetch(names), "halves"))


def in_halves(model: ModelConfig) -> ModelConfig:
    """The model with RoPE pairing a head's two halves, as in transformers. The same object if no weight moves."""
    ordinary = model.implied()["attention"] == "ordinary"  # `with_pairing` knows the weights of no other
    whole_heads = ordinary and model.positions == "rope" and model.rope.dim in (0, model.ordinary_head_size)
    return model.replace({"rope.pairing": "halves"}) if whole_heads and model.rope.pairing == "adjacent" else model


def with_pairing(arrays: Arrays, pairing: str) -> Arrays:
    """Reordering the values of queries and keys alike changes no score, and turns the other pairing into this one."""
    moved = re.compile(r"layers\.\d+\.attention\.(query|key)(_norm)?\.(?!lora_a)")
    pairs = (-1, 2) if pairing == "halves" else (2, -1)
    return {
        name: value[..., np.arange(value.shape[-1]).reshape(pairs).T.reshape(-1)] if moved.match(name) else value
        for name, value in arrays.items()
    }
