"""SGD with momentum."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from lmc.plugins import register
from lmc.training.update import OptimizerArgs, StartsAtZero


@register("optimizer", "sgd")
def sgd(args: OptimizerArgs) -> optax.GradientTransformation:
    """`mu` is a decaying sum of the gradients, not their mean. Weight decay does not pass through it."""

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        mu = {name: args.config.sgd_momentum * state["mu"][name] + grad for name, grad in grads.items()}
        return args.descent(mu, params), {"mu": mu}

    return StartsAtZero(lambda params: {"mu": jax.tree.map(jnp.zeros_like, params)}, update)
