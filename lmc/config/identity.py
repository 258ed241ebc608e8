"""Which options make a run the run that it is, and the folder name that follows from them."""

import hashlib
import json
import re
from typing import Any

from lmc.config.schema import Config

Differences = dict[str, tuple[Any, Any]]  # option -> (old, new)

FIXED = {
    name
    for name, field in Config.options()
    if not (isinstance(field.json_schema_extra, dict) and field.json_schema_extra["changeable"])
}


def identity(config: Config) -> dict[str, Any]:
    return {name: value for name, value in config.flat().items() if name in FIXED}


def differences(old: Config, new: Config) -> tuple[Differences, Differences]:
    """How two resolved configs differ: in identity, and otherwise."""
    before, after = (config.flat() | {"wandb.enabled": config.wandb.on, "run.fresh": None} for config in (old, new))
    changed = {name: (before[name], value) for name, value in after.items() if before[name] != value}
    return (
        {name: pair for name, pair in changed.items() if name in FIXED},
        {name: pair for name, pair in changed.items() if name not in FIXED},
    )


def run_name(config: Config, *fingerprints: str | None) -> str:
    """A readable name for a resolved config, ending in a hash of all its identity.

    `fingerprints` stand for the data and the base, whose paths may change. Options at their default stay out of the
    hash, so that a new option does not rename old runs.
    """
    model, defaults = config.model, identity(Config())
    chosen = {name: value for name, value in identity(config).items() if value != defaults[name]}
    text = json.dumps(
        [chosen, [item for item in fingerprints if item]], sort_keys=True, default=lambda x: x.model_dump()
    )
    parts = [
        config.data.dataset,
        config.adapter.kind,
        f"layer{model.layers}-embd{model.width}-heads{model.heads}-{model.positions}",
        model.mla_layers and "mla",
        model.moe_layers and f"shared{model.moe.shared_experts}-routed{model.moe.experts}-topk{model.moe.chosen}",
        f"lr{config.optim.learning_rate:g}-size{config.data.batch_size}-seed{config.seed}",
        hashlib.sha256(text.encode()).hexdigest()[:8],
    ]
    return re.sub(r"[^\w.-]", "_", "-".join(str(part) for part in parts if part))
