"""Finding the family of transformers that computes what a model of ours does, or else what it lacks."""

import math
from collections import Counter
from typing import Any

from lmc.config import ModelConfig
from lmc.config.model import TRAINING_ONLY
from lmc.errors import UserError
from lmc.weights.huggingface.family import Conversion, families, read_config, resolved_options
from lmc.weights.huggingface.files import VIDEO_PROCESSOR
from lmc.weights.huggingface.lazy_weights import LazyWeights, in_halves
from lmc.weights.huggingface.weight_names import with_prefixes
from lmc.weights.source import Source


def find_counterpart(model: ModelConfig) -> Conversion:
    """The nearest family, found by writing the model as each, reading that back, and seeing what was lost.

    Every option is compared, a plug-in's too. So one that no family knows keeps the model in our own format.
    """
    if model.image.on:
        wholes = filter(None, (family.write_whole(model) for family in families().values()))
        return min(wholes, key=lambda conversion: len(conversion.lacking))
    ours, found = _behaviour(model), []
    for name, family in families().items():
        if not family.architecture:
            continue
        try:
            settings = {"model_type": name, "architectures": [family.architecture]} | family.write(model)
            read = read_config(settings, name)
        except UserError:
            continue
        theirs = _behaviour(read.model)
        lost = {key: value for key, value in ours.items() if not _same(value, theirs.get(key))}
        found.append(Conversion(_described(lost), settings, read.names))
    nothing = Conversion([f"model.heads {model.heads} with model.width {model.width}"])
    return min(found, key=lambda conversion: len(conversion.lacking), default=nothing)


def counterpart_for_export(weights: LazyWeights, source: Source) -> Conversion:
    """The family in which `source` leaves with these `weights`.

    Of equally near families for a model with a vision tower, the one that it came from.
    """
    known, origin = families(), str(source.inherited.model_type)
    base = source.base if weights.adapter.kind else None
    if not weights.model.image.on:
        found = find_counterpart(weights.model)
        if not (base and base.step is None and origin in known and not known[origin].architecture):
            return found
        if within := known[origin].decoder_modules:
            return found._replace(names=with_prefixes(found.names, within))
        return Conversion(["an adapter that leaves its base's vision tower out"])
    attempts = (known[name].convert(weights, source.tokenizer) for name in sorted(known, key=origin.__ne__))
    found = min(filter(None, attempts), key=lambda attempt: len(attempt.lacking))
    if found.settings.get("model_type") == origin and source.inherited.video_processor:
        found = found._replace(files={**found.files, VIDEO_PROCESSOR: source.inherited.video_processor})
    if not base or found.lacking:
        return found
    if found.tokenizer and found.tokenizer.vocab_size > source.tokenizer.vocab_size:
        return Conversion(["a base without a token for pictures"])
    own = find_counterpart(weights.model)
    unlike = _unlike_base(own, source)
    return Conversion(unlike) if unlike else found._replace(names=own.names, weights=None)


def _unlike_base(own: Conversion, source: Source) -> list[str]:
    """PEFT builds the model from its base's config.json, so an adapter can change only weights and the processor."""
    base = source.base_model or source.model
    if not base.image.on:
        return ["a vision tower that its base lacks"]
    lacking, settings, *_ = find_counterpart(in_halves(base))
    keys = sorted(own.settings.keys() - {"text_config", "tie_word_embeddings"})
    return lacking or [f"another {key} than its base's" for key in keys if own.settings[key] != settings.get(key)]


def _behaviour(model: ModelConfig) -> dict[str, Any]:
    """The options that decide the logits, with defaults worked out, so that equal models have equal values."""
    moe, rope, latent = model.moe, model.rope, len(model.mla_layers) == model.layers
    attention_bias, out_bias = model.attention_biases(model.bias and not latent)
    dense, grouped = len(model.moe_layers) < model.layers, moe.limits_groups
    windowed = [layer for layer, spec in enumerate(model.layer_specs()) if spec.window]
    rotating = [layer for layer, spec in enumerate(model.layer_specs()) if spec.rope]
    plain_rope = (rope.scaling, rope.fraction, rope.scale) == ("none", 1, 1)
    one_rope = not windowed or (plain_rope and model.window_rope_base == rope.base)
    rope_layers = model.rope_layers and tuple(sorted(model.rope_layers))
    usual_scale = not model.mla_layers and _same(model.attention_scale, model.ordinary_head_size**-0.5)
    values = resolved_options(model) | {
        "attention_scale": None if usual_scale else model.attention_scale,
        "rope_layers": None if len(rotating) == model.layers else rope_layers,
        "window_rope_base": None if one_rope else model.window_rope_base,
        "bias": model.bias and (dense or model.norm == "layer"),
        "attention_bias": attention_bias,
        "attention_out_bias": out_bias,
        "rope.dim": 0 if rope.dim == model.ordinary_head_size else rope.dim,
        "rope.scaling": "none" if (rope.scaling, rope.factor) == ("linear", 1) else rope.scaling,
        "window": model.window if windowed else None,
        "window_layers": None if len(windowed) in (0, model.layers) else windowed,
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
