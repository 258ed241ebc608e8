"""Parameters as a flat dict of named arrays.

A module is built abstract: each parameter holds only its `Spec`. Values come from `initialize` or a file, and `bind`
puts them in. The names are a file format, and also drive sharding, freezing, conversion and alignment.
"""

import math
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Sharding

from lmc.errors import UserError
from lmc.parallel.axes import RULES

Params = dict[str, jax.Array]
Axes = tuple[str | None, ...]
Distribution = Literal["normal", "uniform", "constant", "waves"]
Init = tuple[Distribution, float]
Role = Literal["kernel", "embedding", "router", "gain", "bias", "buffer"]
M = TypeVar("M", bound=nnx.Module)

ZEROS: Init = ("constant", 0.0)
ONES: Init = ("constant", 1.0)
LARGEST_ON_HOST = 2**23  # NumPy draws this many values in less time than a sampler takes to compile


@dataclass(frozen=True)
class Spec:
    """All that is known of a parameter but its value."""

    shape: tuple[int, ...]
    axes: Axes  # a logical name for each dimension
    role: Role  # decides weight decay and the optimiser; a buffer has no gradient
    init: Init
    inputs: tuple[int, ...] = ()  # the dimensions that a kernel sums over


def parameter(shape: tuple[int, ...], axes: Axes, role: Role, init: Init, inputs: tuple[int, ...] = ()) -> nnx.Param:
    for words, known in (([role], get_args(Role)), ([init[0]], get_args(Distribution)), (axes, RULES)):
        for word in set(words) - set(known):
            raise UserError(f"A parameter has {word!r} in place of one of: {', '.join(map(str, known))}.")
    if len(axes) != len(shape) or (role == "kernel" and not inputs):
        raise UserError(f"A parameter of shape {shape} needs a name for each axis, and a kernel needs its `inputs`.")
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), spec=Spec(shape, axes, role, init, inputs))


def dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def specs(model: nnx.Module) -> dict[str, Spec]:
    variables = {dotted(path): variable for path, variable in nnx.to_flat_state(nnx.state(model))}
    for name in (name for name, variable in variables.items() if not hasattr(variable, "spec")):
        raise UserError(f"{name} must be made with the `parameter`, `Linear` or `Norm` of lmc.extend.")
    return {name: variable.spec for name, variable in variables.items()}


def bind(model: M, params: Mapping[str, Any]) -> M:
    """A copy of `model` that holds `params`. It may be called under `jit` and `grad`."""
    graph, state = nnx.split(model)
    filled = {path: variable.replace(params[dotted(path)]) for path, variable in nnx.to_flat_state(state)}
    return nnx.merge(graph, nnx.from_flat_state(filled))


def initialize(wanted: Mapping[str, Spec], seed: int, shardings: Mapping[str, Sharding] | None = None) -> Params:
    """Draw parameters, the large ones already sharded. A value depends on the seed and its name alone."""

    def draw(name: str) -> jax.Array:
        sharding = shardings[name] if shardings else jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return _draw(wanted[name], np.array([seed, zlib.crc32(name.encode())], np.uint32), sharding)

    # NumPy's draws run side by side. Those on the devices must begin in the same order on every host.
    small = [name for name, spec in wanted.items() if math.prod(spec.shape) <= LARGEST_ON_HOST]
    with ThreadPoolExecutor(4) as threads:
        drawn = dict(zip(small, threads.map(draw, small), strict=True))
    return {name: drawn[name] if name in drawn else draw(name) for name in wanted}


def _draw(spec: Spec, key: np.ndarray, sharding: Sharding) -> jax.Array:
    kind, size = spec.init
    if kind == "constant":
        return full(spec.shape, np.float32(size), sharding)
    if kind == "waves":  # Whisper's sinusoids: for each row, sines and then cosines, with periods up to `size`
        angles = np.arange(spec.shape[0])[:, None] * size ** -np.linspace(0, 1, spec.shape[1] // 2)
        values = np.concatenate([np.sin(angles), np.cos(angles)], axis=1)
    elif math.prod(spec.shape) <= LARGEST_ON_HOST:
        rng = np.random.default_rng(key)
        values = size * (rng.standard_normal(spec.shape) if kind == "normal" else rng.uniform(-1, 1, spec.shape))
    else:
        return _sampler(kind, spec.shape, sharding)(key, np.float32(size))
    return jax.make_array_from_callback(spec.shape, sharding, values.astype("f4").__getitem__)


def full(shape: tuple[int, ...], value: np.generic, sharding: Sharding) -> jax.Array:
    """A sharded constant, made without compiling anything."""
    return jax.make_array_from_callback(shape, sharding, lambda _: np.full(sharding.shard_shape(shape), value))


@cache
def _sampler(kind: str, shape: tuple[int, ...], sharding: Sharding) -> Any:
    def draw(key_data: jax.Array, size: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        unit = jax.random.normal(key, shape) if kind == "normal" else jax.random.uniform(key, shape, minval=-1.0)
        return unit * size

    return jax.jit(draw, out_shardings=sharding)
