"""Between a train state and the named arrays of a checkpoint."""

from typing import Any

import jax

from lmc.config import Config
from lmc.ops.quantized import is_quantized
from lmc.training.state import TrainState
from lmc.weights.checkpoints import PARAMS

UNSAVED: dict[str, Any] = {"beside": {}, "settings": None}


def _name(path: Any) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    part, _, rest = name.partition(".")
    return PARAMS + rest if part in ("trainable", "frozen", "buffers") else name


def saved_arrays(state: TrainState, config: Config) -> dict[str, Any]:
    """The leaves of a real or abstract state that go into a checkpoint, by name. An adapter leaves its base out."""
    added = tuple(f"{part}." for part in config.adapter.new_parts)
    frozen = {name: leaf for name, leaf in state.frozen.items() if name.startswith(added) or not config.adapter.kind}
    kept = state._replace(frozen=frozen, **UNSAVED)
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(kept)}


def state_from(arrays: dict[str, jax.Array], abstract: TrainState) -> TrainState:
    return jax.tree.map_with_path(
        lambda path, _: arrays[_name(path)], abstract._replace(**UNSAVED), is_leaf=is_quantized
    )
