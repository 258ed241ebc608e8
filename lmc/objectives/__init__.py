"""What is minimised, one objective to a file. The training step and evaluation call the same one."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from lmc import plugins
from lmc.batch import Batch
from lmc.config.schema import ObjectiveConfig
from lmc.model.decoder import Decoder

Metrics = dict[str, tuple[Array, Array]]  # name -> (sum, count); a sum is a number or a vector


def mean(total: Any, count: Any) -> Any:
    """A metric's value on the host, as a float or a list. It is NaN if nothing was counted."""
    return (total / np.where(count, count, np.nan)).tolist()


class Objective:
    """A sum over rows, which is divided by the sum of their `counts`. So no mesh or microbatch changes it."""

    def __init__(self, options: Any = None) -> None:
        self.options = options

    def counts(self, batch: Batch) -> Float[Array, " B"]:
        """What each row adds to the divisor: by default, its targets."""
        return batch.weights.sum(1)

    def loss(self, model: Decoder, hidden: Float[Array, "B T D"], batch: Batch) -> tuple[Float[Array, ""], Metrics]:
        """The sum for these rows, and any further metrics. `model` holds its weights, and has computed `hidden`."""
        raise NotImplementedError

    def scaled_loss(self, model: Decoder, hidden: Array, batch: Batch, scale: Array) -> tuple[Array, Metrics]:
        """What the step differentiates."""
        total, metrics = self.loss(model, hidden, batch)
        return total * scale, metrics


def chosen_objective(config: ObjectiveConfig) -> Objective:
    """One object for equal options, so that whatever is compiled for it is compiled once."""
    return _made(plugins.find("objective", config.name), config)


@functools.cache
def _made(kind: type[Objective], config: ObjectiveConfig) -> Objective:
    return kind(config.options_of("objective", config.name))
