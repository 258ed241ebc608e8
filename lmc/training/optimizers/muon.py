"""Muon for the layers' matrices, and AdamW for the rest."""

import logging
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from lmc.errors import UserError
from lmc.model.parameters import Params, Spec
from lmc.ops.orthogonal import orthogonalize
from lmc.plugins import register
from lmc.training.optimizers.adamw import adamw
from lmc.training.update import OptimizerArgs, StartsAtZero

log = logging.getLogger(__name__)


@register("optimizer", "muon")
def muon(args: OptimizerArgs) -> optax.GradientTransformation:
    config, adam, beta = args.config, adamw(args), args.config.muon_momentum
    matrices = {name: spec for name, spec in args.specs.items() if spec.role == "kernel"}
    if not matrices:
        raise UserError("optim.name muon would change nothing, as no matrix of a layer trains: use adamw.")
    if len(matrices) == len(args.specs):
        log.warning("Muon trains everything here, at optim.muon_learning_rate. AdamW's rate and betas have no effect.")
    assert config.learning_rate
    args.rates.update(dict.fromkeys(matrices, config.muon_learning_rate / config.learning_rate))

    def others(tree: Params) -> Params:
        return {name: value for name, value in tree.items() if name not in matrices}

    def init(params: Any) -> Any:
        state: Any = adam.init(others(params))
        return state | {"mu": jax.tree.map(jnp.zeros_like, params)}

    def update(grads: Any, old: Any, params: Any = None) -> Any:
        updates: Any
        new: Any
        updates, new = adam.update(others(grads), old | {"mu": others(old["mu"])}, params)
        count, directions = new["count"], {}
        for name, spec in matrices.items():
            mu = new["mu"][name] = beta * old["mu"][name] + (1 - beta) * grads[name]
            # Nesterov's look ahead, with Adam's correction of the bias towards zero.
            ahead = beta / (1 - beta ** (count + 1)) * mu + (1 - beta) / (1 - beta**count) * grads[name]
            directions[name] = _direction(ahead, spec)
        return updates | args.descent(directions, params), new

    return StartsAtZero(init, update)


def _direction(momentum: jax.Array, spec: Spec) -> jax.Array:
    """Heads join into one matrix, while each expert is its own. The gain lets one rate serve wide and narrow ones."""
    first, end = spec.inputs[0], spec.inputs[-1] + 1
    fan_in, fan_out = math.prod(spec.shape[first:end]), math.prod(spec.shape[end:])
    matrices = orthogonalize(momentum.reshape(*spec.shape[:first], fan_in, fan_out))
    return matrices.reshape(spec.shape) * math.sqrt(max(1.0, fan_out / fan_in))
