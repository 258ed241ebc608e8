"""Which options make a run the run that it is, and the folder name that follows from them."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

from lmc import plugins
from lmc.config.media import PRESETS, EncoderConfig
from lmc.config.schema import Config
from lmc.config.section import Section, role

Differences = dict[str, tuple[Any, Any]]  # option -> (old, new)

SETTINGS = {name for name, field in Config.options() if role(field) == "setting"}
# What a run may change as it goes on, though it then trains differently.
SCHEDULE = ("optim.steps", "optim.schedule", "optim.warmup_steps", "optim.min_learning_rate", "optim.decay_fraction")


def is_fixed(option: str) -> bool:
    return role(plugins.OPTIONS[option]) != "setting" if option in plugins.OPTIONS else option not in SETTINGS


def identity(config: Config) -> dict[str, Any]:
    """The fixed options that are off their default, as JSON's types. So a later version's options add nothing to it."""
    return {name: value for name, value in _chosen(config).items() if is_fixed(name)}


def _chosen(section: Section) -> dict[str, Any]:
    preset = PRESETS.get(section.kind or "", {}) if isinstance(section, EncoderConfig) else {}
    chosen: dict[str, Any] = {}
    for name, value in section:
        if isinstance(value, Section):
            chosen |= {f"{name}.{key}": inner for key, inner in _chosen(value).items()}
        elif value not in (default := section.field(name).default, preset.get(name, default)):
            is_list = isinstance(value, tuple)
            chosen[name] = [_chosen(x) if isinstance(x, Section) else x for x in value] if is_list else value
    return chosen


def schedule(config: Config) -> dict[str, Any]:
    return {name: getattr(config.optim, name.removeprefix("optim.")) for name in SCHEDULE}


def differences(old: Config, new: Config) -> tuple[Differences, Differences]:
    """How two resolved configs differ: in identity, and otherwise."""
    before, after = (config.flat() | config.implied() | {"run.fresh": None} for config in (old, new))
    pairs = {name: (before.get(name), after.get(name)) for name in before | after}
    changed = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    was, now = identity(old), identity(new)
    return (
        {name: pair for name, pair in changed.items() if was.get(name) != now.get(name)},
        {name: pair for name, pair in changed.items() if not is_fixed(name)},
    )


def listed(changes: Differences) -> str:
    return "; ".join(f"{name} was {old} and is now {new}" for name, (old, new) in changes.items())


def digest(options: dict[str, Any], fingerprints: Iterable[str | None]) -> str:
    text = json.dumps([options, [item for item in fingerprints if item]], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def run_name(config: Config, *fingerprints: str | None) -> str:
    """A readable name for a resolved config, ending in a hash of its identity.

    `fingerprints` stand for all else that tells runs apart, such as the content of the data and the base.
    """
    model = config.model
    parts = [
        config.data.dataset,
        config.adapter.kind,
        f"layer{model.layers}-embd{model.width}-heads{model.heads}-{model.positions}",
        model.mla_layers and "mla",
        model.moe_layers and f"shared{model.moe.shared_experts}-routed{model.moe.experts}-topk{model.moe.chosen}",
        f"lr{config.optim.learning_rate:g}-size{config.data.batch_size}-seed{config.seed}",
        digest(identity(config), fingerprints),
    ]
    return re.sub(r"[^\w.-]", "_", "-".join(str(part) for part in parts if part))
