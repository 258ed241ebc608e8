"""What every config.json shares: refusals, activations and rotary positions, read and written."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lmc.config import RopeConfig
from lmc.errors import UserError

Settings = dict[str, Any]  # a config.json
Options = dict[str, Any]  # of a ModelConfig, by dotted name

# The first name of each activation is the one that is written.
ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
}
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_slow", "beta_fast", "attention_factor", "mscale", "mscale_all_dim", "finetuned"),
}
ORIGINAL_LENGTH = "original_max_position_embeddings"


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Name the file in each refusal. Its values have no schema, so a wrong one raises whatever it runs into."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{what}: {error}") from None
    except KeyError as error:
        raise UserError(f"{what} lacks a value for {error}.") from None
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError, RecursionError, re.error) as error:
        raise UserError(f"{what} has a value of the wrong kind ({error}).") from None


def require(settings: Mapping[str, Any], **allowed: tuple[Any, ...]) -> None:
    """Refuse each setting that is present, and has none of the values that are implemented."""
    for name, values in allowed.items():
        if settings.get(name) is not None and settings[name] not in values:
            known = f" (only {', '.join(map(json.dumps, values))})" if values else ""
            raise UserError(f"{name} is {json.dumps(settings[name])[:100]}, which lmc does not implement{known}.")


def read_activation(settings: Settings, key: str) -> str:
    require(settings, **{key: tuple(ACTIVATIONS)})
    return ACTIVATIONS[settings[key]]


def write_activation(activation: str) -> str:
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == activation)


def read_rope(settings: Settings, latent: bool = False) -> Options:
    """From `rope_theta` and `rope_scaling`, or from `rope_parameters`, which holds both since transformers 5."""
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope = {key: settings[key] for key in ("rope_theta", "partial_rotary_factor") if key in settings} | given
    kind = rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    require(rope, rope_type=tuple(ROPE_KEYS), partial_rotary_factor=(1,), truncate=(True,))
    common = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "truncate", ORIGINAL_LENGTH)
    require(rope, **{key: () for key in rope if key not in common + ROPE_KEYS[kind]})

    length = settings["max_position_embeddings"]
    options = {"positions": "rope", "max_positions": length, "rope.base": rope["rope_theta"]}
    if kind == "default":
        return options
    original = settings.get(ORIGINAL_LENGTH) or rope.get(ORIGINAL_LENGTH) or length
    factor = rope["factor"] or length / original
    options |= {"rope.scaling": kind, "rope.factor": factor}
    if kind == "llama3":
        turns = {"rope.slow_turns": rope["low_freq_factor"], "rope.fast_turns": rope["high_freq_factor"]}
        options |= turns | {"rope.original_length": original}
    if kind == "yarn":
        # mscale_all_dim scales whole scores, and the rotated values make up the difference to mscale.
        rotated, whole = (1 + (rope.get(key) or 0) * math.log(factor) / 10 for key in ("mscale", "mscale_all_dim"))
        both = rope.get("mscale") and rope.get("mscale_all_dim")
        options |= {
            "max_positions": max(length, int(original * factor)),
            "rope.original_length": original,
            "rope.slow_turns": rope.get("beta_slow") or None,
            "rope.fast_turns": rope.get("beta_fast") or None,
            "rope.amplitude": rope.get("attention_factor") or (rotated / whole if both else None),
        } | ({"mla.scale_factor": whole**2} if latent else {})
    return options


def write_rope(rope: RopeConfig, scale_factor: float = 1.0) -> Settings:
    """In the older spelling, which every version of transformers and most other tools read."""
    scaling: Settings = {"rope_type": rope.scaling, "factor": rope.factor}
    slow, fast = rope.turns
    if rope.scaling == "llama3":
        scaling |= {ORIGINAL_LENGTH: rope.original_length, "low_freq_factor": slow, "high_freq_factor": fast}
    if rope.scaling == "yarn":
        scaling |= {ORIGINAL_LENGTH: rope.original_length, "beta_slow": slow, "beta_fast": fast}
        whole, unit = math.sqrt(scale_factor), math.log(rope.factor) / 10
        if whole != 1 and unit:
            scaling |= {"mscale": (rope.scale * whole - 1) / unit, "mscale_all_dim": (whole - 1) / unit}
        if rope.amplitude and not scaling.get("mscale"):
            scaling["attention_factor"] = rope.amplitude
    return {"rope_theta": rope.base} | ({} if rope.scaling == "none" else {"rope_scaling": scaling})
