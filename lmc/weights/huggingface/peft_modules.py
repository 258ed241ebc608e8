"""PEFT's view of a model: it adapts whole modules of transformers, and some are several of our projections fused."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from lmc.config import ModelConfig
from lmc.errors import UserError
from lmc.model.adapters import FUSED_TARGETS
from lmc.model.parameters import Spec
from lmc.weights.huggingface.counterparts import find_counterpart
from lmc.weights.huggingface.tables import Link, WeightNames

PREFIX = "base_model.model."
LORA_A, LORA_B, IA3 = ".lora_A.weight", ".lora_B.weight", ".ia3_l"
FINGERPRINT, STEP = "lmc_base_fingerprint", "lmc_base_step"


def weight_names(model: ModelConfig) -> WeightNames:
    found = find_counterpart(model)
    if found.lacking:
        raise UserError(f"its base is no transformers model, having {', '.join(found.lacking)}.")
    return found.names


def projections(linked: Mapping[str, Link]) -> dict[str, Link]:
    """The decoder's modules that can take an adapter, with their matrices. None fits a matrix that is transformed."""
    return {
        module_of(name): link
        for name, link in linked.items()
        if role_of(link) == "kernel" and link.expert is None and target_of(link).startswith("layers.")
        if not link.layout.transforms
    }


def factor_link(link: Link, rank: int) -> Link:
    """The layout of an [outputs, rank] matrix beside the module's own."""

    def narrowed(spec: Spec) -> Spec:
        return replace(spec, shape=(rank, *spec.shape[len(spec.inputs) :]), inputs=(0,))

    return Link(link.layout._replace(inputs_first=False), {name: narrowed(spec) for name, spec in link.members.items()})


def target_of(link: Link) -> str:
    """The module's name in `adapter.targets`."""
    first, parts = module_of(next(iter(link.members))), tuple(name.split(".")[-2] for name in link.members)
    return next((f"{module_of(first)}.{name}" for name, members in FUSED_TARGETS.items() if members == parts), first)


def shortest(chosen: Collection[str], among: Collection[str]) -> list[str]:
    """Names of modules, without the layer's number where the module is chosen in every layer that has it."""
    inner = {name: re.sub(r".*\.\d+\.", "", name) for name in among}
    partial = {inner[name] for name in among if name not in chosen}
    return sorted({name if inner[name] in partial else inner[name] for name in chosen})


def scales_input(link: Link) -> bool:
    return target_of(link).endswith(".down")


def role_of(link: Link) -> str:
    return next(iter(link.members.values())).role


def module_of(name: str) -> str:
    return name.rpartition(".")[0]
