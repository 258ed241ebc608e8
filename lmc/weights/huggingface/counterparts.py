"""Finding the transformers family that computes exactly what a model of ours does."""

import math
from collections import Counter
from typing import Any, NamedTuple

from lmc.config import ModelConfig
from lmc.errors import UserError
from lmc.weights.huggingface.config_json import Settings, amplitude
from lmc.weights.huggingface.families import FAMILIES, read_config

# Options that change no logit, or that only say in another way what `behaviour` spells out.
IRRELEVANT = (
    *("dropout", "attention_dropout", "embedding_dropout", "init_std", "zero_init_outputs", "moe.balance_loss"),
    *("max_positions", "attention"),
)


class Counterpart(NamedTuple):
    settings: Settings  # the nearest family's config.json
    lacking: list[str]  # the options that it cannot express; with none, the model is one of that family


def find_counterpart(model: ModelConfig) -> Counterpart:
    """Write the model as each family, read that back, and see what was lost."""
    ours, found = behaviour(model), []
    for name, family in FAMILIES.items():
        if family.write is None:
            continue
        try:
            settings = {"model_type": name, "architectures": [family.architecture]} | family.write(model)
            theirs = behaviour(read_config(settings, name)[1])
        except UserError:
            continue
        lost = {key: value for key, value in ours.items() if not _same(value, theirs.get(key))}
        found.append(Counterpart(settings, _described(lost)))
    nothing = Counterpart({}, [f"model.heads {model.heads} with model.width {model.width}"])
    return min(found, key=lambda counterpart: len(counterpart.lacking), default=nothing)


def behaviour(model: ModelConfig) -> dict[str, Any]:
    """The options that decide the logits, with defaults worked out, so that equal models have equal values."""
    moe, rope, latent = model.moe, model.rope, len(model.mla_layers) == model.layers
    attention_bias = (model.bias and not latent) if model.attention_bias is None else model.attention_bias
    dense, grouped = len(model.moe_layers) < model.layers, (moe.top_groups or moe.groups) < moe.groups
    spelt_out = model.model_copy(
        update={name: getattr(model, name).replace(getattr(model, name).spelt_out()) for name in ("image", "audio")}
    )
    values = spelt_out.flat() | {
        "kv_heads": model.kv_heads or model.heads,
        "head_size": model.ordinary_head_size,
        "bias": model.bias and (dense or model.norm == "layer"),
        "attention_bias": attention_bias,
        "attention_out_bias": attention_bias if model.attention_out_bias is None else model.attention_out_bias,
        "rope.dim": 0 if rope.dim == model.ordinary_head_size else rope.dim,
        "rope.slow_turns": rope.turns[0],
        "rope.fast_turns": rope.turns[1],
        "rope.amplitude": amplitude(rope),
        "mla.layers": sorted(model.mla_layers),
        "moe.layers": sorted(model.moe_layers),
        "moe.top_k": moe.chosen,
        "moe.normalize": moe.normalizes,
        "moe.expert_width": moe.expert_width or model.ffn_width,
        "moe.groups": moe.groups if grouped else 1,
        "moe.top_groups": moe.top_groups if grouped else 1,
        "moe.bias_rate": moe.bias_rate if moe.router == "softmax" else 0.0,  # sigmoid routers always have the bias
    }
    used = {"mla": model.mla_layers, "moe": model.moe_layers, "rope": model.mla_layers or model.positions == "rope"}
    used |= {"ffn_width": dense, "kv_heads": not latent, "head_size": not latent}
    return {
        name: value
        for name, value in values.items()
        if name not in IRRELEVANT and (used.get(name.partition(".")[0], True) or name.endswith(".layers"))
    }


def _same(ours: Any, theirs: Any) -> bool:
    both = isinstance(ours, float) and isinstance(theirs, float)
    return math.isclose(ours, theirs, rel_tol=1e-9) if both else bool(ours == theirs)


def _described(lost: dict[str, Any]) -> list[str]:
    """A part that is lost altogether, such as the experts, is named once."""
    counts = Counter(name.partition(".")[0] for name in lost)
    whole = [f"model.{part}" for part, count in counts.items() if count > 3]
    return whole + [f"model.{name} {value}" for name, value in lost.items() if counts[name.partition(".")[0]] <= 3]
