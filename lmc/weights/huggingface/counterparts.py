"""Finding the transformers family that computes exactly what a model of ours does."""

import math
from collections import Counter
from typing import Any

from lmc.config import ModelConfig
from lmc.config.model import TRAINING_ONLY
from lmc.errors import UserError
from lmc.weights.huggingface.family import Conversion, families, read_config, resolved_options


def find_counterpart(model: ModelConfig) -> Conversion:
    """Write the model as each family, read that back, and see what was lost.

    Every option is compared, a plug-in's too. So one that no family knows keeps the model in our own format.
    """
    ours, found = behaviour(model), []
    for name, family in families().items():
        if not family.architecture:
            continue
        try:
            settings = {"model_type": name, "architectures": [family.architecture]} | family.write(model)
            read = read_config(settings, name)
        except UserError:
            continue
        theirs = behaviour(read.model)
        lost = {key: value for key, value in ours.items() if not _same(value, theirs.get(key))}
        found.append(Conversion(_described(lost), settings, read.names))
    nothing = Conversion([f"model.heads {model.heads} with model.width {model.width}"], {}, {})
    return min(found, key=lambda conversion: len(conversion.lacking), default=nothing)


def behaviour(model: ModelConfig) -> dict[str, Any]:
    """The options that decide the logits, with defaults worked out, so that equal models have equal values."""
    moe, rope, latent = model.moe, model.rope, len(model.mla_layers) == model.layers
    attention_bias, out_bias = model.attention_biases(model.bias and not latent)
    dense, grouped = len(model.moe_layers) < model.layers, (moe.top_groups or moe.groups) < moe.groups
    values = resolved_options(model) | {
        "bias": model.bias and (dense or model.norm == "layer"),
        "attention_bias": attention_bias,
        "attention_out_bias": out_bias,
        "rope.dim": 0 if rope.dim == model.ordinary_head_size else rope.dim,
        "rope.slow_turns": rope.turns[0],
        "rope.fast_turns": rope.turns[1],
        "rope.amplitude": rope.scale,
        "attention": None if model.attention in ("ordinary", "mla") else model.attention,  # see mla.layers
        "ffn": None if model.ffn in ("mlp", "moe") else model.ffn,
        "mla.layers": sorted(model.mla_layers),
        "moe.layers": sorted(model.moe_layers),
        "moe.groups": moe.groups if grouped else 1,
        "moe.top_groups": moe.top_groups if grouped else 1,
    }
    for name in (*TRAINING_ONLY, "max_positions"):
        del values[name]
    # With a rate, a softmax router gains the balancing bias that a sigmoid one always has.
    values["moe.bias_rate"] = moe.bias_rate if moe.router == "softmax" else 0.0
    used = {"mla": model.mla_layers, "moe": model.moe_layers, "rope": model.mla_layers or model.positions == "rope"}
    used |= {"ffn_width": dense, "kv_heads": not latent, "head_size": not latent}
    return {key: value for key, value in values.items() if used.get(key.split(".")[0], True) or key.endswith(".layers")}


def _same(ours: Any, theirs: Any) -> bool:
    both = isinstance(ours, float) and isinstance(theirs, float)
    return math.isclose(ours, theirs, rel_tol=1e-9) if both else bool(ours == theirs)


def _described(lost: dict[str, Any]) -> list[str]:
    """A part that is lost altogether, such as the experts, is named once."""
    counts = Counter(name.partition(".")[0] for name in lost)
    whole = [f"model.{part}" for part, count in counts.items() if count > 3]
    return whole + [f"model.{name} {value}" for name, value in lost.items() if counts[name.partition(".")[0]] <= 3]
