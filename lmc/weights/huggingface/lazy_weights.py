"""A model on its way out, whose weights are fetched only as they are written."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lmc.config import AdapterConfig, ModelConfig
from lmc.model.decoder import Decoder
from lmc.model.parameters import Spec, specs
from lmc.weights.source import Source

Arrays = dict[str, np.ndarray]


class LazyWeights(NamedTuple):
    """A model whose parameters come to the host a few at a time, in float32."""

    model: ModelConfig
    adapter: AdapterConfig
    specs: dict[str, Spec]
    fetch: Callable[[Iterable[str]], Arrays]


def weights_of(source: Source) -> LazyWeights:
    own = specs(Decoder(source.model, source.adapter))
    one_device = NamedSharding(Mesh(jax.local_devices()[:1], ("data",)), PartitionSpec())
    abstract = {name: jax.ShapeDtypeStruct(spec.shape, "float32", sharding=one_device) for name, spec in own.items()}

    def fetch(names: Iterable[str]) -> Arrays:
        return {name: np.asarray(value) for name, value in source.read({n: abstract[n] for n in names}).items()}

    return LazyWeights(source.model, source.adapter, own, fetch)
