"""AdamW."""

from typing import Any

import optax

from lmc.plugins import register
from lmc.training.update import OptimizerArgs, StartsAtZero


@register("optimizer", "adamw")
def adamw(args: OptimizerArgs) -> optax.GradientTransformation:
    """The state is a plain dict of `count`, `mu` and `nu`, which are their names in a checkpoint."""
    adam = optax.scale_by_adam(args.config.beta1, args.config.beta2, args.config.eps)

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        directions, moments = adam.update(grads, optax.ScaleByAdamState(**state))
        return args.descent(directions, params), moments._asdict()

    return StartsAtZero(lambda params: adam.init(params)._asdict(), update)
