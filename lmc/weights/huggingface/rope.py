"""The rotary positions of a config.json, read and written."""

import logging
import math

from lmc.config import ModelConfig, RopeConfig
from lmc.errors import UserError
from lmc.weights.huggingface.config_json import Options, Settings, require

log = logging.getLogger(__name__)

ORIGINAL_LENGTH, PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
FULL, SLIDING = "full_attention", "sliding_attention"
# Each type of transformers, and the keys that it reads.
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor", PARTIAL),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_slow", "beta_fast", "truncate", "attention_factor", "mscale", "mscale_all_dim"),
    "longrope": ("factor", "short_factor", "long_factor", "attention_factor"),
}
COMMON_KEYS = ("rope_type", "type", "rope_theta", "finetuned", ORIGINAL_LENGTH)


def read_rope(settings: Settings, latent: bool = False) -> Options:
    """From `rope_theta` and `rope_scaling`, or from `rope_parameters`, which holds both since transformers 5."""
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope = {key: settings[key] for key in ("rope_theta", PARTIAL) if key in settings} | given
    kind = rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    _check_keys(rope, latent)

    length = settings["max_position_embeddings"]
    options = {"positions": "rope", "max_positions": length, "rope.base": rope["rope_theta"]}
    if kind == "default":
        return options
    original = settings.get(ORIGINAL_LENGTH) or rope.get(ORIGINAL_LENGTH) or length
    if kind == "dynamic":  # whose config keeps the length before stretching
        original = length
    if kind == "proportional":
        kind, rope = "linear", {"factor": 1.0} | rope
        options["rope.fraction"] = rope.get(PARTIAL, 1.0)
    if kind == "longrope":  # where the factor decides only the amplitude
        rope["factor"] = max(rope.get("factor") or length / original, 1)
    factor = rope["factor"] or length / original
    options |= {"rope.scaling": kind, "rope.factor": factor}
    if kind != "linear":
        options["rope.original_length"] = original
    if kind in ("yarn", "dynamic"):
        options["max_positions"] = max(length, int(original * factor))

    # mscale_all_dim scales whole scores, and the rotated values make up the difference to mscale.
    rotated, whole = (1 + (rope.get(key) or 0) * math.log(factor) / 10 for key in ("mscale", "mscale_all_dim"))
    if latent:
        options["mla.scale_factor"] = whole**2
    if kind == "llama3":
        options |= {"rope.slow_turns": rope["low_freq_factor"], "rope.fast_turns": rope["high_freq_factor"]}
    if kind == "longrope":
        options |= {"rope.short_factors": rope["short_factor"], "rope.long_factors": rope["long_factor"]}
        options["rope.amplitude"] = rope.get("attention_factor")
    if kind == "yarn":
        both = rope.get("mscale") and rope.get("mscale_all_dim")
        options |= {
            "rope.slow_turns": rope.get("beta_slow") or None,
            "rope.fast_turns": rope.get("beta_fast") or None,
            "rope.truncate": bool(rope.get("truncate", True)),
            "rope.amplitude": rope.get("attention_factor") or (rotated / whole if both else None),
        }
    return options


def _check_keys(rope: Settings, latent: bool) -> None:
    """Refuse the keys that no type has, and name those that transformers does not read for this one."""
    kind = rope["rope_type"]
    require(rope, rope_type=tuple(ROPE_KEYS))
    known = {*COMMON_KEYS, *(key for keys in ROPE_KEYS.values() for key in keys)}
    require(rope, **dict.fromkeys(rope.keys() - known, ()))
    if kind not in ("default", "proportional"):  # transformers' attention then fails on the shapes
        require(rope, partial_rotary_factor=(1,))
    read = {*COMMON_KEYS, *ROPE_KEYS[kind], *(["mscale_all_dim"] if latent and kind != "default" else [])}
    for key in sorted(rope.keys() - read):
        if rope[key] not in (None, 1):
            log.warning("The model's %s has no effect with rope_type %s, here as in transformers.", key, kind)


def write_rope(rope: RopeConfig, scale_factor: float = 1.0) -> Settings:
    """In the older spelling, which every version of transformers and most other tools read."""
    settings: Settings = {"rope_theta": rope.base}
    scaling: Settings = {"rope_type": rope.scaling, "factor": rope.factor}
    slow, fast = rope.turns
    whole, unit = math.sqrt(scale_factor), math.log(rope.factor) / 10
    if whole != 1 and unit:
        scaling["mscale_all_dim"] = (whole - 1) / unit
    if rope.scaling in ("none", "linear") and rope.fraction < 1:
        scaling |= {"rope_type": "proportional", PARTIAL: rope.fraction}
    if rope.scaling == "dynamic":
        settings["max_position_embeddings"] = rope.original_length
    if rope.scaling == "llama3":
        scaling |= {ORIGINAL_LENGTH: rope.original_length, "low_freq_factor": slow, "high_freq_factor": fast}
    if rope.scaling == "longrope":
        scaling |= {ORIGINAL_LENGTH: rope.original_length, "attention_factor": rope.scale}
        scaling |= {"short_factor": list(rope.short_factors), "long_factor": list(rope.long_factors)}
    if rope.scaling == "yarn":
        scaling |= {ORIGINAL_LENGTH: rope.original_length, "beta_slow": slow, "beta_fast": fast}
        if not rope.truncate:
            scaling["truncate"] = False
        if "mscale_all_dim" in scaling:
            scaling["mscale"] = (rope.scale * whole - 1) / unit
        if rope.amplitude and not scaling.get("mscale"):
            scaling["attention_factor"] = rope.amplitude
    return settings if scaling["rope_type"] == "none" else settings | {"rope_scaling": scaling}


def read_layer_ropes(settings: Settings, layer_types: list[str], window_base: float) -> Options:
    """For a family with a RoPE for each type of layer. `rope_theta` and `rope_scaling` are the full layers' alone."""
    given = settings.get("rope_parameters") or {}
    if strays := sorted(given.keys() - {FULL, SLIDING}):
        raise UserError(f"rope_parameters has {strays[0]}, where it must have {FULL} and {SLIDING}.")

    def read(kind: str, base: float, scaling: Settings) -> Options:
        shared = {key: settings[key] for key in ("max_position_embeddings", PARTIAL) if key in settings}
        rope = (given.get(kind) or {"rope_type": "default"}) | scaling
        return read_rope(shared | {"rope_theta": base, "rope_parameters": rope})

    full = read(FULL, settings["rope_theta"], settings.get("rope_scaling") or {})
    sliding = read(SLIDING, window_base, {})
    if SLIDING not in layer_types or sliding == full:
        return full
    if FULL not in layer_types:
        return sliding
    if "rope.scaling" in sliding:
        raise UserError(f"rope_parameters of {SLIDING} must be unscaled, or the same as those of {FULL}.")
    return full | {"window_rope_base": sliding["rope.base"]}


def write_layer_ropes(model: ModelConfig) -> Settings:
    """In both spellings, since the older one cannot say all."""
    older = write_rope(model.rope)
    full = older.get("rope_scaling", {"rope_type": "default"}) | {"rope_theta": model.rope.base}
    sliding = {"rope_type": "default", "rope_theta": model.window_rope_base} if model.window_rope_base else full
    return older | {"rope_parameters": {FULL: full, SLIDING: sliding}}
