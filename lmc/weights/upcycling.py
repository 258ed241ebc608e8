"""Turning a dense base into an MoE: every expert starts as a copy of its layer's MLP, so the logits do not change."""

import re
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from lmc.config import Config
from lmc.config.model import MoeConfig
from lmc.errors import UserError
from lmc.model.parameters import Params, full
from lmc.weights.source import Abstract, Source

# The copies, and what the shared experts write, which starts at zero. Routers and the rest are drawn.
COPIED = re.compile(r"layers\.\d+\.ffn\.experts\.")
SILENT = re.compile(r"layers\.\d+\.ffn\.shared\.down\.")


def upcycled_options(config: Config, source: Source) -> dict[str, Any]:
    """The options under `model.moe`. The gates must sum to 1, or the copies would not add up to the MLP."""
    base, moe = source.model, config.model.moe
    if base.moe.experts or base.ffn or source.adapter.kind:
        raise UserError(f"init.upcycle needs a base with plain MLPs and no adapter, which {source.name} is not.")
    if moe.chosen < 2:
        raise UserError("init.upcycle needs model.moe.experts and model.moe.top_k of 2 or more.")
    needed = {"normalize": True, "scaling_factor": 1.0, "expert_width": base.ffn_width, "biases": base.bias}
    given = moe.flat(given=True)
    for name, value in needed.items():
        if given.get(name) not in (None, value):
            raise UserError(f"init.upcycle keeps the base's logits only with model.moe.{name} {value}: leave it out.")
    options = MoeConfig().flat() | {"shared_experts": 0} | given | needed
    return {f"moe.{name}": value for name, value in options.items()}


def upcycled_names(config: Config, names: Iterable[str]) -> list[str]:
    return [name for name in names if config.init.upcycle and (COPIED.match(name) or SILENT.match(name))]


def read_upcycled(config: Config, source: Source, wanted: Abstract) -> Params:
    params = {}
    for name in upcycled_names(config, wanted):
        like, dense = wanted[name], name.replace(".experts.", ".")
        assert isinstance(like.sharding, NamedSharding)
        if SILENT.match(name):
            params[name] = full(like.shape, like.dtype.type(0), like.sharding)
            continue
        sharding = NamedSharding(like.sharding.mesh, PartitionSpec(*like.sharding.spec[1:]))
        one = source.read({dense: jax.ShapeDtypeStruct(like.shape[1:], like.dtype, sharding=sharding)})[dense]
        params[name] = jax.jit(jnp.broadcast_to, static_argnums=1, out_shardings=like.sharding)(one, like.shape)
    return params
