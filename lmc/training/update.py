"""From gradients to new weights: the schedule, and an entry of the table of optimisers."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lmc import plugins
from lmc.config import OptimConfig
from lmc.config.patterns import select
from lmc.model.mup import Scaling
from lmc.model.parameters import Params, Spec, full

DECAYED_ROLES = ("kernel", "embedding", "router")


class Schedule(NamedTuple):
    """The numbers that shape the learning rate: Python's on the host, and arrays in the step."""

    peak: Any
    floor: Any
    warmup: Any
    steps: Any
    decay: Any  # the last steps, over which the rate falls

    @classmethod
    def of(cls, config: OptimConfig) -> "Schedule":
        peak, warmup, steps = config.learning_rate, config.warmup_steps, config.steps
        assert peak and steps and warmup is not None, "the config must be resolved"
        floor = peak if config.schedule == "constant" else config.min_learning_rate
        decay = steps - warmup if config.schedule == "cosine" else min(config.decay_fraction * steps, steps - warmup)
        return cls(float(peak), float(floor), warmup, steps, float(max(decay, 1)))

    def rate(self, kind: str, step: Any) -> Any:
        """At a step counted from 0. A traced step gives a traced rate, and an integer costs no device call."""
        xp: Any = jnp if isinstance(step, jax.Array) else np
        peak, floor, warmup, steps, decay = self
        if kind == "cosine":
            height = (1 + xp.cos(math.pi * xp.clip((step - warmup) / decay, 0, 1))) / 2
        else:
            height = xp.clip((steps - step) / decay, 0, 1)
        return xp.where(step < warmup, peak * (step / xp.maximum(warmup, 1)), floor + (peak - floor) * height)


def learning_rate(config: OptimConfig, step: Any) -> Any:
    return Schedule.of(config).rate(config.schedule, step)


class OptimizerArgs(NamedTuple):
    """What an optimiser is made from. It is an optax transform at a rate of 1, whose updates the schedule scales."""

    config: OptimConfig
    specs: dict[str, Spec]  # of the parameters that train
    rates: dict[str, float]  # a factor on each one's rate, which the optimiser may change
    options: Any  # a plug-in's own
    mup: Mapping[str, Scaling] = {}

    @property
    def decayed(self) -> dict[str, bool]:
        """The mask for weight decay."""
        return {name: spec.role in DECAYED_ROLES for name, spec in self.specs.items()}

    def descent(self, directions: Any, params: Params) -> Params:
        """Updates against these directions, with decoupled weight decay, which muP leaves the same at every width."""
        if self.mup:
            directions = {name: direction * self.mup[name].step for name, direction in directions.items()}
        decay = {name: self.config.weight_decay * decayed for name, decayed in self.decayed.items()}
        return {name: -(direction + decay[name] * params[name]) for name, direction in directions.items()}


class StartsAtZero(optax.GradientTransformation):
    """A transform whose first state is all zeros, and so can be made without compiling."""


class Optimizer:
    def __init__(self, config: OptimConfig, specs: dict[str, Spec], mup: Mapping[str, Scaling] = {}) -> None:
        self.config, self.rates, self._mup = config, dict.fromkeys(specs, 1.0), mup
        args = OptimizerArgs(config, specs, self.rates, config.options_of("optimizer", config.name), mup)
        self._transform = plugins.find("optimizer", config.name)(args)
        for pattern, factor in config.scales.items():
            for name in select([pattern], specs, "optim.rate_scales"):
                self.rates[name] *= factor
        shapes = {name: jax.ShapeDtypeStruct(spec.shape, jnp.float32) for name, spec in specs.items()}
        self._like = jax.eval_shape(self._transform.init, shapes)

    def initial_state(self, params: Params, abstract: Any) -> Any:
        if isinstance(self._transform, StartsAtZero):
            return jax.tree.map(lambda leaf: full(leaf.shape, leaf.dtype.type(0), leaf.sharding), abstract)
        return jax.jit(self.init, out_shardings=jax.tree.map(lambda leaf: leaf.sharding, abstract))(params)

    def init(self, params: Params) -> Any:
        """Each array is a copy, since the step takes over its memory."""
        return jax.tree.map(jnp.copy, _savable(self._transform.init(params)))

    def abstract_state(self, params: dict[str, Any], replicated: jax.sharding.Sharding) -> Any:
        """An array with the name and shape of a parameter is sharded like it."""

        def placed(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
            owners = [params[key.key] for key in path if getattr(key, "key", None) in params]
            sharding = next((owner.sharding for owner in owners if owner.shape == leaf.shape), replicated)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(placed, jax.eval_shape(_savable, self._like))

    def unmultiplied(self, grads: Params) -> Params:
        """Under muP, the gradients of the weights without the multipliers that are folded into them."""
        return {name: grad * self._mup[name].multiplier for name, grad in grads.items()} if self._mup else grads

    def update(self, params: Params, grads: Params, state: Any, rate: Any, **extra: Any) -> tuple[Params, Any]:
        """`extra` goes to a transform that takes optax's extra arguments."""
        state = jax.tree.map(lambda x, like: jax.random.wrap_key_data(x) if _is_key(like) else x, state, self._like)
        updates, state = optax.with_extra_args_support(self._transform).update(grads, state, params, **extra)
        moved = {name: value + rate * self.rates[name] * updates[name] for name, value in params.items()}
        return moved, _savable(state)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _savable(state: Any) -> Any:
    """A checkpoint holds a random key as its integers."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, jax.tree.map(jnp.asarray, state))
