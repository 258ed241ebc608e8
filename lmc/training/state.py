"""What a run carries from step to step, and which of its weights train."""

from typing import Any, NamedTuple

import jax

from lmc.config import Config
from lmc.config.patterns import select
from lmc.errors import UserError
from lmc.model.adapters import check_dropout, is_adapter
from lmc.model.parameters import Params, Spec
from lmc.objectives import FrozenWeights
from lmc.training.update import Schedule
from lmc.weights.redrawing import redrawn


class Settings(NamedTuple):
    """Inputs of the step rather than constants in it, so that runs which differ only in these compile it once."""

    seed: Any
    schedule: Schedule


class TrainState(NamedTuple):
    """Arrays only. The step donates it."""

    step: jax.Array
    trainable: Params
    frozen: Params
    buffers: Params
    opt_state: Any
    loss_scale: jax.Array  # read only in float16
    bad_steps: jax.Array  # non-finite gradients in a row
    beside: FrozenWeights  # of the frozen models that the objective runs; no checkpoint holds them
    settings: Settings  # nor these

    @property
    def params(self) -> Params:
        return self.frozen | self.trainable | self.buffers


def trainable_names(config: Config, specs: dict[str, Spec]) -> set[str]:
    """The adapter or the redrawn layers with `optim.train`, or else everything; less `optim.freeze`."""
    names = {name for name, spec in specs.items() if spec.role != "buffer"}
    chosen = names
    if config.adapter.kind or (config.init.base and config.init.layers):
        chosen = {name for name in names if is_adapter(name) or redrawn(config, name)}
        chosen |= select(config.optim.train, names, "optim.train")
    frozen = select(config.optim.freeze, names, "optim.freeze")
    if config.adapter.kind:
        check_dropout(config.adapter, names, config.model.tie_embeddings)
        for name in sorted(filter(is_adapter, frozen)):
            raise UserError(f"optim.freeze matches {name}: choose what is adapted with adapter.layers and targets.")
    if not chosen - frozen:
        raise UserError("optim.freeze leaves nothing to train.")
    return chosen - frozen
