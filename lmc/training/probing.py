"""Probes watch a run. They call programs of their own, between steps, and so change no bit of it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from lmc import plugins
from lmc.batch import Batch
from lmc.config.patterns import select
from lmc.errors import UserError
from lmc.model.parameters import Params, Spec, bind, specs
from lmc.ops.precision import full_precision
from lmc.training.state import TrainState
from lmc.training.step import Trainer


@dataclass(frozen=True)
class Snapshot:
    """The model after a step, with that step's rows. Gradients and activations are computed only if asked for."""

    step: int
    params: Params  # the next step takes over their memory, so copy any that must last
    specs: dict[str, Spec]
    batch: Batch
    gradients: Callable[[], Params]  # of what trains, before clipping
    activations: Callable[..., dict[str, jax.Array]]  # those that match any of the patterns, in one microbatch
    options: Any  # the probe's own


class Probes:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._config = trainer, trainer.config.run
        self._probes = {name: plugins.find("probe", name) for name in self._config.probes}
        self._gradients = jax.jit(lambda state, batch: trainer.gradients(state, batch)[0])
        self._activations = jax.jit(self._find_activations, static_argnums=2)

    def due(self, step: int) -> bool:
        return bool(self._probes) and step % (self._config.probe_every or self._config.log_every) == 0

    def run(self, step: int, state: TrainState, batch: Batch) -> dict[str, Any]:
        """The probes' numbers, as PROBE/NAME. Every host must call this."""
        gradients = functools.cache(lambda: self._gradients(state, batch))

        def activations(*patterns: str) -> dict[str, jax.Array]:
            return self._activations(state.params, batch, patterns)

        values, shapes = {}, specs(self._trainer.model)
        for name, probe in self._probes.items():
            options = self._config.options_of("probe", name)
            with jax.set_mesh(self._trainer.mesh), full_precision(self._trainer.model.dtype):
                found = probe(Snapshot(step, state.params, shapes, batch, gradients, activations, options))
            for key, value in found.items():
                if np.ndim(value):
                    raise UserError(f"The probe {name} gave {key} the shape {np.shape(value)}. It must be one number.")
                values[f"{name}/{key}"] = float(value)
        return values

    def _find_activations(self, params: Params, batch: Batch, patterns: tuple[str, ...]) -> dict[str, jax.Array]:
        microbatch = jax.tree.map(lambda x: x[:: self._trainer.accumulation], batch)
        found = bind(self._trainer.model, params).activations(microbatch)
        return {name: found[name] for name in select(patterns, found, "A probe's activations")}
