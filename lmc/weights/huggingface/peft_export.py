"""Our LoRA and IA3 adapters as PEFT folders. Fused projections' own factors are stacked into one of a higher rank."""

import re
from collections.abc import Collection

import numpy as np

from lmc.model.adapters import is_adapter
from lmc.model.decoder import Decoder
from lmc.model.parameters import specs
from lmc.weights.huggingface import peft_modules as peft
from lmc.weights.huggingface.config_json import Settings
from lmc.weights.huggingface.counterparts import find_counterpart
from lmc.weights.huggingface.lazy_weights import Arrays, LazyWeights
from lmc.weights.huggingface.peft_modules import IA3, LORA_A, LORA_B, module_of, scales_input
from lmc.weights.huggingface.tables import Link, layout_of, links
from lmc.weights.source import BaseRef


def peft_obstacles(weights: LazyWeights, own: Collection[str]) -> list[str]:
    """What keeps an adapter, whose files hold the parameters `own`, from being a PEFT folder."""
    if weights.adapter.kind == "houlsby":
        return ["adapter.kind houlsby"]
    if any(not re.match(r"(layers|embed|positions|head|final_norm)\.", name) for name in own):
        return ["encoders or projectors that train with the adapter"]
    if any(re.search(r"\.(experts\.|router\.kernel)", name) for name in own):
        return ["adapters on routed experts, or a router that trains"]
    found = find_counterpart(weights.model)
    layouts = [layout_of(found.names, module_of(name)) for name in own if is_adapter(name)]
    if any(layout and layout.transforms for layout in layouts):
        return ["adapters on matrices whose values the family transforms"]
    return found.lacking


def to_peft(weights: LazyWeights, own: Collection[str], base: BaseRef) -> tuple[Settings, Arrays]:
    """adapter_config.json and the tensors. Parts of the base that also trained are stored whole."""
    adapter, linked = weights.adapter, links(peft.weight_names(weights.model), specs(Decoder(weights.model)))
    values, modules = weights.fetch([name for name in own if is_adapter(name)]), peft.projections(linked)
    tensors: Arrays = {}
    chosen = [name for name, link in modules.items() if any(_slots(member) & values.keys() for member in link.members)]
    repository, _, commit = base.name.partition("@")
    on_hub = base.step is None and not base.name.startswith((".", "/"))
    settings: Settings = {
        "peft_type": str(adapter.kind).upper(),
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repository if on_hub else base.name,
        "revision": commit if on_hub and commit else None,
        "inference_mode": True,
        "target_modules": peft.shortest(chosen, modules),
        "fan_in_fan_out": any(modules[name].layout.inputs_first for name in chosen),
    }
    if adapter.kind == "lora":
        for name in chosen:
            tensors[name + LORA_A], tensors[name + LORA_B] = _joined_factors(modules[name], values)
        ranks = {name: len(tensors[name + LORA_A]) for name in chosen}
        wider = {name: rank for name, rank in ranks.items() if rank != adapter.size}
        settings |= {
            "r": adapter.size,
            "lora_alpha": adapter.lora_scale * adapter.size,
            "lora_dropout": adapter.dropout,
        }
        settings |= {"rank_pattern": wider, "alpha_pattern": {n: adapter.lora_scale * r for n, r in wider.items()}}
    else:
        tensors |= {name + IA3: _joined_vector(modules[name], values) for name in chosen}
        inward = peft.shortest([name for name in chosen if scales_input(modules[name])], modules)
        settings["feedforward_modules"] = inward

    along = {name.rpartition(".")[0] for name in own if not is_adapter(name) or name.endswith(".added")}
    along -= {name for name in along if name.endswith(".router") and not weights.model.moe.bias_rate}
    stored = {name: link for name, link in linked.items() if along & {module_of(member) for member in link.members}}
    stored = {name: link for name, link in stored.items() if peft.role_of(link) != "router"}
    values |= weights.fetch({member for link in stored.values() for member in link.members})
    for name, link in stored.items():
        module, _, leaf = name.rpartition(".")
        arrays = [_with_added_rows(member, values) for member in link.members]
        tensors[f"{module}.base_layer.{leaf}" if module in chosen else name] = link.join(arrays)
    norms = sorted({module_of(name) for name, link in stored.items() if peft.role_of(link) == "gain"})
    return settings | {"modules_to_save": norms or None}, {peft.PREFIX + name: value for name, value in tensors.items()}


def _joined_factors(link: Link, values: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """PEFT's A, [rank, inputs], and B, [outputs, rank]. Each projection's part of B is zero outside its own ranks."""
    owners = {}
    for member in link.members:
        module = module_of(member)
        if f"{module}.lora_b" in values:
            owners[member] = f"{module}.lora_a" if f"{module}.lora_a" in values else f"{module_of(module)}.lora_a"
    factors = list(dict.fromkeys(owners.values()))
    rank = values[factors[0]].shape[-1]
    up = peft.factor_link(link, rank * len(factors))
    parts = {member: np.zeros(spec.shape, np.float32) for member, spec in up.members.items()}
    for member, factor in owners.items():
        parts[member][factors.index(factor) * rank :][:rank] = values[f"{module_of(member)}.lora_b"]
    return np.concatenate([values[factor].reshape(-1, rank).T for factor in factors]), up.join(list(parts.values()))


def _joined_vector(link: Link, values: Arrays) -> np.ndarray:
    if scales_input(link):
        return values[f"{module_of(next(iter(link.members)))}.ia3"].reshape(1, -1)
    out = peft.factor_link(link, 1)
    return out.join([values.get(f"{module_of(n)}.ia3", np.ones(s.shape, np.float32)) for n, s in out.members.items()])


def _with_added_rows(name: str, values: Arrays) -> np.ndarray:
    added = values.get(f"{module_of(name)}.added")
    return values[name] if added is None else np.concatenate([values[name], added])


def base_notes(base: BaseRef) -> dict[str, str]:
    """What the weights' file says of the base, since PEFT warns of unknown settings in its config."""
    notes = {peft.FINGERPRINT: base.fingerprint, peft.STEP: base.step}
    return {key: str(value) for key, value in notes.items() if value is not None}


def _slots(kernel: str) -> set[str]:
    return {f"{module_of(kernel)}.{slot}" for slot in ("lora_b", "ia3")}
