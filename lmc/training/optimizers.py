"""AdamW and Muon over a flat dict of parameters, and their schedules."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lmc.config import OptimConfig
from lmc.config.patterns import select
from lmc.model.parameters import Params, Spec
from lmc.ops.orthogonal import orthogonalize

DECAYED_ROLES = ("kernel", "embedding", "router")


def learning_rate(config: OptimConfig, step: Any) -> Any:
    """AdamW's rate at a step counted from 0. A traced step gives a traced rate, and an integer costs no device call."""
    assert config.learning_rate and config.steps and config.warmup_steps is not None, "the config must be resolved"
    xp: Any = jnp if isinstance(step, jax.Array) else np
    peak, floor, warmup, steps = config.learning_rate, config.min_learning_rate, config.warmup_steps, config.steps
    if config.schedule == "cosine":
        height = (1 + xp.cos(math.pi * xp.clip((step - warmup) / max(steps - warmup, 1), 0, 1))) / 2
    else:
        decay = min(config.decay_fraction * steps, steps - warmup)
        height = xp.clip((steps - step) / max(decay, 1), 0, 1)
    return xp.where(step < warmup, peak * (step / max(warmup, 1)), floor + (peak - floor) * height)


class Optimizer:
    """Adam or Muon, with a rate and decay for each parameter. The state is plain dicts, since it is saved."""

    def __init__(self, config: OptimConfig, specs: dict[str, Spec]) -> None:
        assert config.learning_rate
        self.config = config
        muon = {name: spec for name, spec in specs.items() if config.name == "muon" and spec.role == "kernel"}
        self.muon_names, self.adam_names = list(muon), [name for name in specs if name not in muon]
        self.adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
        self.muon_specs = muon
        self.decay = {name: config.weight_decay * (spec.role in DECAYED_ROLES) for name, spec in specs.items()}
        self.factor = {
            name: config.muon_learning_rate / config.learning_rate if name in muon else 1.0 for name in specs
        }
        for pattern, factor in config.scales.items():
            for name in select([pattern], specs, "optim.rate_scales"):
                self.factor[name] *= factor

    def state(self, count: Any, like: Callable[[str], Any]) -> dict[str, Any]:
        """The state's tree, with `like(name)` for each moment of each parameter."""
        moments = {"mu": self.adam_names + self.muon_names, "nu": self.adam_names}
        return {"count": count} | {key: {name: like(name) for name in names} for key, names in moments.items() if names}

    def update(self, params: Params, grads: Params, state: dict[str, Any], step: Any) -> tuple[Params, dict[str, Any]]:
        def part(tree: Params, names: list[str]) -> Params:
            return {name: tree[name] for name in names}

        adam_state = optax.ScaleByAdamState(state["count"], part(state["mu"], self.adam_names), state.get("nu", {}))
        direction: Any
        direction, adam = self.adam.update(part(grads, self.adam_names), adam_state)
        mu = dict(adam.mu)
        beta = self.config.muon_momentum
        for name, spec in self.muon_specs.items():
            mu[name] = beta * state["mu"][name] + (1 - beta) * grads[name]
            # Nesterov's look ahead, with Adam's correction of the bias towards zero.
            ahead = beta / (1 - beta ** (adam.count + 1)) * mu[name] + (1 - beta) / (1 - beta**adam.count) * grads[name]
            direction[name] = _muon_direction(ahead, spec)
        rate = learning_rate(self.config, step)
        updated = {
            name: value - rate * self.factor[name] * (direction[name] + self.decay[name] * value)
            for name, value in params.items()
        }
        return updated, {"count": adam.count, "mu": mu} | ({"nu": adam.nu} if self.adam_names else {})


def _muon_direction(momentum: jax.Array, spec: Spec) -> jax.Array:
    """Heads join into one matrix, while each expert is its own. The gain lets one rate serve wide and narrow ones."""
    first, end = spec.inputs[0], spec.inputs[-1] + 1
    fan_in, fan_out = math.prod(spec.shape[first:end]), math.prod(spec.shape[end:])
    matrices = orthogonalize(momentum.reshape(*spec.shape[:first], fan_in, fan_out))
    return matrices.reshape(spec.shape) * math.sqrt(max(1.0, fan_out / fan_in))
