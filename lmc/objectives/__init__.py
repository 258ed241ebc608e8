"""What is minimised, one objective to a file. The training step and evaluation call the same one."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from lmc import plugins
from lmc.batch import Batch
from lmc.config.schema import ObjectiveConfig
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import Params, bind
from lmc.parallel.axes import per_row

Metrics = dict[str, tuple[Array, Array]]  # name -> (sum, count); a sum is a number or a vector
FrozenWeights = dict[str, Params]  # all of the teacher's, and those in which the reference differs from the model
FROZEN = ("reference", "teacher")


def mean(total: Any, count: Any) -> Any:
    """A metric's value on the host, as a float or a list. It is NaN if nothing was counted."""
    return (total / np.where(count, count, np.nan)).tolist()


class Frozen(NamedTuple):
    """A frozen model with its weights, and what it made of the rows, with no dropout."""

    model: Decoder
    hidden: Float[Array, "B T D"]


class Objective:
    """A sum over rows, which is divided by the sum of their `counts`. So no mesh or microbatch changes it."""

    pairs = False  # whether rows hold pairs of a chosen and a rejected answer, which are then what is counted
    frozen: tuple[str, ...] = ()  # what `loss` gets by name: "reference", the model as its run began, and "teacher"
    dropout = True  # whether the model trains with its dropout
    learning_rate: float | None = None  # the default, if not the usual one

    def __init__(self, options: Any = None) -> None:
        self.options = options

    def counts(self, batch: Batch) -> Float[Array, " B"]:
        """What each row adds to the divisor: by default, its targets or its pairs."""
        return (whole_pairs(batch) if self.pairs else batch.weights).sum(1)

    def loss(
        self, model: Decoder, hidden: Float[Array, "B T D"], batch: Batch, **frozen: Frozen
    ) -> tuple[Float[Array, ""], Metrics]:
        """The sum for these rows, and any further metrics. `model` holds its weights, and has computed `hidden`."""
        raise NotImplementedError

    def scaled_loss(
        self, model: Decoder, hidden: Array, batch: Batch, scale: Array, **frozen: Frozen
    ) -> tuple[Array, Metrics]:
        """What the step differentiates."""
        total, metrics = self.loss(model, hidden, batch, **frozen)
        return total * scale, metrics


def pair_sums(values: Float[Array, "B T"], batch: Batch) -> Float[Array, "B P 2"]:
    """The sums over the chosen and the rejected side of each pair that a row could hold."""
    most = (values.shape[1] + 1) // 2
    add_up = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=2 * most))
    return per_row(add_up, values, batch.segments - 1).reshape(-1, most, 2)  # Padding's -1 is dropped.


def whole_pairs(batch: Batch) -> Float[Array, "B P"]:
    """1 for each pair of `pair_sums` that has targets on both sides, and otherwise 0."""
    return (pair_sums(batch.weights, batch) > 0).all(2).astype(np.float32)


def run_frozen(
    model: Decoder, teacher: Decoder | None, params: Params, weights: FrozenWeights, batch: Batch
) -> dict[str, Frozen]:
    """`model` and `teacher` are abstract. The reference shares those of the model's `params` that never change."""
    frozen = {}
    for name, own in weights.items():
        bound = bind(teacher, own) if teacher and name == "teacher" else bind(model, params | own)
        frozen[name] = Frozen(bound, bound(batch)[0])
    return frozen


def chosen_objective(config: ObjectiveConfig) -> Objective:
    """One object for equal options, so that whatever is compiled for it is compiled once."""
    return _made(plugins.find("objective", config.name), config)


@functools.cache
def _made(kind: type[Objective], config: ObjectiveConfig) -> Objective:
    objective, name = kind(config.options_of("objective", config.name)), config.name
    if not set(objective.frozen) <= set(FROZEN):
        raise UserError(f"The objective {name} asks for the frozen models {objective.frozen!r}, out of {FROZEN}.")
    if "teacher" in objective.frozen and not config.teacher:
        raise UserError(f"The objective {name} needs a model to learn from: give --teacher MODEL.")
    if config.teacher and "teacher" not in objective.frozen:
        raise UserError(f"--teacher would change nothing, as the objective {name} has none: add --objective distill.")
    return objective
