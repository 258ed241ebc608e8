"""From layers of options to a config: the defaults, then files from left to right, then flags."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lmc.config import megatron
from lmc.config.schema import Config
from lmc.config.section import Options, validated
from lmc.config.unused_flags import ADAM, asks_for_mla, without_unused

# Option -> (the values that do not trigger it; the prefixes of the earlier layers' options that it resets).
SUPERSEDES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "model.attention": (("mla",), ("model.mla.",)),
    "model.positions": (("rope",), ("model.rope.dim",)),
    "optim.name": (("muon",), ("optim.muon_",)),
    "optim.schedule": (("wsd",), ("optim.decay_fraction",)),
    "optim.steps": ((), ("optim.epochs",)),
    "optim.epochs": ((), ("optim.steps",)),
    "optim.accumulate": ((), ("optim.rows_per_device",)),
    "optim.rows_per_device": ((), ("optim.accumulate",)),
    "data.path": ((), ("data.mixture",)),
    "data.mixture": ((), ("data.path",)),
    "data.length": ((), ("data.fit_length",)),
    "run.save_dir": ((), ("run.dir",)),
    **{f"wandb.{name}": ((), ("wandb.enabled",)) for name in ("project", "entity", "group", "name", "tags", "dir")},
}


def merge(layers: Sequence[Options], base: Options | None = None) -> Config:
    """Later layers win, also over the options that they leave no room for, such as a warm-up that outlasts the run.

    `base` has the options of `init.base`, where they are known.
    """
    values: dict[str, Any] = {}
    flags = megatron.given_flags(layers)
    for layer in megatron.expand(flags, layers):
        gone = _superseded(layer, values)
        values = {name: value for name, value in values.items() if not name.startswith(gone)} | layer
    config = validated(Config, without_unused(values, layers, base or {}))
    megatron.check(flags, config)
    return config


def _superseded(layer: Options, earlier: Options) -> tuple[str, ...]:
    dense = str(layer.get("model.moe.experts")) == "0" or layer.get("model.ffn") == "mlp"
    gone = ["model.moe."] if dense else []
    for option, (exceptions, prefixes) in SUPERSEDES.items():
        if layer.get(option) and layer[option] not in exceptions:
            gone += prefixes
    if name := layer.get("optim.name"):
        gone += ADAM if name == "sgd" else ["optim.sgd_momentum"]
    if layer.get("optim.schedule") == "constant":
        gone.append("optim.min_learning_rate")
    # Latent attention rotates beside any positions that there are.
    if "model.rope.dim" in gone and (not asks_for_mla({**earlier, **layer}) or layer.get("model.positions") == "none"):
        gone.append("model.rope.")
    with suppress(KeyError, TypeError, ValueError):
        if int(earlier["optim.warmup_steps"]) >= int(layer["optim.steps"]):
            gone.append("optim.warmup_steps")
    return tuple(gone)
