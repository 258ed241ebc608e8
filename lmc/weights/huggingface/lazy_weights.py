"""A model on its way out, whose weights are fetched only as they are written."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from lmc.config import AdapterConfig, ModelConfig
from lmc.model.decoder import Decoder
from lmc.model.parameters import Spec, specs
from lmc.weights.loading import abstract_params
from lmc.weights.source import Source

Arrays = dict[str, np.ndarray]


class Weights(NamedTuple):
    """A model whose parameters come to the host a few at a time, in float32."""

    model: ModelConfig
    adapter: AdapterConfig
    specs: dict[str, Spec]
    fetch: Callable[[Iterable[str]], Arrays]


def weights_of(source: Source) -> Weights:
    model = Decoder(source.model, source.adapter)
    abstract = abstract_params(model, None)

    def fetch(names: Iterable[str]) -> Arrays:
        return {name: np.asarray(value) for name, value in source.read({n: abstract[n] for n in names}).items()}

    return Weights(source.model, source.adapter, specs(model), fetch)
