"""What a layer is told about the rows that it runs on."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jaxtyping import Array, Bool, Int

from lmc.model.layers import Key
from lmc.model.routing import RouterStats
from lmc.ops.dropout import fold
from lmc.ops.positions import Rotation

Notes = dict[str, Array | RouterStats | None]  # each leaf starts with the row axis
PEAK_SCORES = "peak scores"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    segments: Int[Array, "B T"]
    rotations: dict[str, Rotation]  # each is computed once, for all the layers that use it
    key: Key = None
    cached_segments: Int[Array, "B S"] | None = None
    cache_index: Int[Array, ""] | None = None  # where these tokens go in the cache; None if it is empty
    layer: Any = None  # counted from 0, and traced
    notes: Notes = field(default_factory=dict)  # what a layer reports besides its output
    observed: bool = field(default=False, metadata={"static": True})
    peaks: bool = field(default=False, metadata={"static": True})  # whether attention notes its PEAK_SCORES

    @property
    def real(self) -> Bool[Array, "B T"]:
        """Which tokens are not padding."""
        return self.segments > 0

    def dropout_key(self, site: int) -> Key:
        """Independent keys for each place in a layer that drops values. Attention's weights take site 0."""
        return fold(self.key, site)

    def at(self, site: int) -> "Context":
        return replace(self, key=self.dropout_key(site))

    def observe(self, name: str, value: Callable[[], Array]) -> None:
        """Offer an activation to probes and to `lmc.forward`. Training never calls `value`."""
        if self.observed:
            self.notes[name] = value()
