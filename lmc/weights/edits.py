"""A model whose weights a program has changed in memory."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lmc.errors import UserError, suggestion
from lmc.model.parameters import Params
from lmc.ops.quantized import held_as, unquantized
from lmc.weights.source import Abstract, Source

Edits = dict[str, Any]  # arrays of JAX or NumPy, by name


def find_edits(saved: Params, params: Mapping[str, Any]) -> Edits:
    """The entries of `params` that are no longer the saved arrays. One that cannot take their place is refused."""
    for name in sorted(params.keys() - saved.keys()):
        raise UserError(f"params has {name}, which the model lacks.{suggestion(name, saved)}")
    for name in sorted(saved.keys() - params.keys()):
        raise UserError(f"params has lost {name}. To take a weight out, set it to zero.")
    edits = {name: value for name, value in params.items() if value is not saved[name]}
    for name, value in edits.items():
        if np.shape(value) != saved[name].shape:
            raise UserError(f"{name} in params has the shape {np.shape(value)}, and must have {saved[name].shape}.")
    return edits


def place_edits(edits: Edits, likes: Mapping[str, Any]) -> Params:
    """The edits that `likes` names, each with the type and sharding of its entry there."""
    params = {}
    for name in sorted(edits.keys() & likes.keys()):
        like = unquantized(likes[name])
        params[name] = held_as(jax.device_put(jnp.asarray(edits[name], like.dtype), like.sharding), likes[name])
    return params


def with_edits(source: Source, edits: Edits) -> Source:
    """The fingerprint changes, so that no adapter takes the edited model for its base."""
    if not edits:
        return source

    def read(wanted: Abstract) -> Params:
        others = {name: like for name, like in wanted.items() if name not in edits}
        return (source.read(others) if others else {}) | place_edits(edits, wanted)

    return dataclasses.replace(source, read=read, fingerprint=lambda: "edited", checkpoint="edited")
