"""What adapter_config.json says. Any key that is not listed here is refused, unless it is switched off."""

import re
from collections.abc import Iterable

from lmc.errors import UserError
from lmc.weights.huggingface.config_json import Settings, require

HONOURED = (
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "lora_dropout"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
)
# These say what the tensors show anyway, or only how PEFT began and ran the training.
WITHOUT_EFFECT = (
    *("bias", "fan_in_fan_out", "feedforward_modules", "layers_pattern", "auto_mapping", "inference_mode"),
    *("init_ia3_weights", "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("velora_config", "qalora_group_size", "megatron_config", "megatron_core", "runtime_config"),
)
KEEPING_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# PEFT takes the adapter's first value out of the base. These two can be worked out again from the base alone.
REPEATABLE = ("pissa", "olora")


def check_settings(settings: Settings) -> None:
    require(settings, peft_type=("LORA", "IA3"), task_type=("CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"))
    others = {key: value for key, value in settings.items() if value and key not in HONOURED + WITHOUT_EFFECT}
    require(others, **dict.fromkeys(others, ()))
    if initialisation(settings) not in KEEPING_THE_BASE + REPEATABLE:
        raise UserError(
            f"init_lora_weights is {initialisation(settings)[:40]}, which changed the base in a way that lmc cannot "
            "repeat. Save the adapter with PEFT's path_initial_model_for_weight_conversion, or else merged."
        )


def initialisation(settings: Settings) -> str:
    return str(settings.get("init_lora_weights") or False).lower()


def is_named(name: str, endings: Iterable[str] | None) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings or ())


def is_copied(settings: Settings, module: str) -> bool:
    """Whether the adapter has its own copy of a module, or of one around it."""
    return any(f".{name}." in f".{module}." for name in settings.get("modules_to_save") or ())


def is_targeted(settings: Settings, module: str) -> bool | None:
    """None if only the tensors can tell."""
    targets, excluded = settings.get("target_modules"), settings.get("exclude_modules")
    if is_named(f"{module}.weight", settings.get("target_parameters")):
        return True
    if is_copied(settings, module) or _matches(module, excluded):
        return False
    if targets is None or str(targets).lower() == "all-linear":
        return None
    layers = settings.get("layers_to_transform")
    if isinstance(targets, str) or module in targets or layers in (None, []):
        return _matches(module, targets)
    numbers = layers if isinstance(layers, list) else [layers]
    return _matches(module, targets) and any(f".{number}." in module for number in numbers)


def _matches(module: str, targets: str | list[str] | None) -> bool:
    return bool(re.fullmatch(targets, module)) if isinstance(targets, str) else is_named(module, targets)


def rank_and_scale(settings: Settings, module: str) -> tuple[int, float]:
    if is_named(f"{module}.weight", settings.get("target_parameters")):
        module += ".weight"
    names = (module, module.replace(".mlp.", ".block_sparse_moe."))  # Mixtral's, before transformers 5

    def patterned(patterns: str, default: str) -> int:
        for pattern, value in (settings.get(patterns) or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names):
                return value
        return settings.get(default, 8)

    rank = patterned("rank_pattern", "r")
    return rank, patterned("alpha_pattern", "lora_alpha") / rank ** (0.5 if settings.get("use_rslora") else 1)
