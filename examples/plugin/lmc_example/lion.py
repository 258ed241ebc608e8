"""--optim.name lion: the sign of a momentum (Chen et al. 2023)."""

import optax

from lmc.extend import OptimizerArgs, UserError, register


@register("optimizer", "lion")
def lion(args: OptimizerArgs) -> optax.GradientTransformation:
    config = args.config
    if config.eps != config.field("eps").default:
        raise UserError("Lion divides by nothing, so optim.eps would change nothing.")
    return optax.lion(1.0, config.beta1, config.beta2, weight_decay=config.weight_decay, mask=args.decayed)
