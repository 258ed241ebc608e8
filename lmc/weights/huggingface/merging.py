"""Folding an adapter into its base."""

from collections.abc import Iterable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from lmc.config import AdapterConfig
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.layers import Linear, Table
from lmc.model.parameters import bind, dotted, specs
from lmc.weights.huggingface.lazy_weights import Arrays, LazyWeights


def merged(weights: LazyWeights) -> LazyWeights:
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

    return LazyWeights(weights.model, AdapterConfig(), plain, fetch)


def _folded(modules: dict[str, nnx.Module], name: str, value: np.ndarray) -> jax.Array | np.ndarray | None:
    path, _, leaf = name.rpartition(".")
    module, owner = modules[path], modules[path.rpartition(".")[0]]
    if isinstance(module, Linear):
        return module.matrix(getattr(owner, "lora_a", None)) if leaf == "kernel" else module.offset()
    if isinstance(module, Table):
        return module.rows() if leaf == "table" else module.offsets()
    return value
