"""Writing an adapter as PEFT's config and tensors."""

from collections.abc import Collection, Mapping

import numpy as np

from lmc.config.patterns import matches
from lmc.model.adapters import is_adapter
from lmc.weights.huggingface.config_json import Settings
from lmc.weights.huggingface.family import Conversion
from lmc.weights.huggingface.lazy_weights import Arrays, LazyWeights, merged
from lmc.weights.huggingface.peft import modules as peft
from lmc.weights.huggingface.peft.modules import module_of
from lmc.weights.huggingface.weight_names import Link, WeightNames, layout_of
from lmc.weights.source import BaseRef

FINGERPRINT, STEP = "lmc_base_fingerprint", "lmc_base_step"


def peft_obstacles(weights: LazyWeights, own: Collection[str], found: Conversion, tied_base: bool) -> list[str]:
    """What keeps an adapter, whose files hold the parameters `own`, from being a PEFT folder on `found`."""
    kind = weights.adapter.kind
    if kind == "houlsby":
        return ["adapter.kind houlsby"]
    if any(matches("experts.*.kernel", name) or matches("experts.*.bias", name) for name in own):
        return ["routed experts that train"]
    adapted = _adapted(weights, own, tied_base)
    if kind != "lora" and any(matches("experts", name) or matches("router", name) for name in adapted):
        return [f"adapter.kind {kind} on routed experts or routers"]
    if not adapted:
        return ["adapters on nothing but tables that also train"]
    if any(layout and layout.transforms for layout in (layout_of(found.names, name) for name in adapted)):
        return ["adapters on matrices whose values the family transforms"]
    return found.lacking


def _parted(weights: LazyWeights, own: Collection[str], tied_base: bool) -> set[str]:
    """Tables that PEFT must copy, with their adapters folded in, since its own layers for them share one tensor."""
    if weights.model.tie_embeddings or not tied_base:
        return set()
    return {table for table in ("embed", "head") if f"{table}.table" in own or f"{table}.added" in own}


def _adapted(weights: LazyWeights, own: Collection[str], tied_base: bool) -> set[str]:
    return {module_of(name) for name in own if name.endswith((".lora_b", ".ia3"))} - _parted(weights, own, tied_base)


def to_peft(
    weights: LazyWeights, own: Collection[str], names: WeightNames, base: BaseRef, tied_base: bool
) -> tuple[Settings, Arrays]:
    """adapter_config.json and the tensors."""
    linked, adapted = peft.weight_links(names, weights.model), _adapted(weights, own, tied_base)
    modules = peft.adaptable({name: link for name, link in linked.items() if peft.in_decoder(link.first)}, True)
    chosen = {name: link for name, link in modules.items() if adapted & set(map(module_of, link.members))}
    repository, _, commit = base.name.partition("@")
    on_hub = base.step is None and not base.name.startswith((".", "/"))
    settings: Settings = {
        "peft_type": "LORA" if weights.adapter.low_rank else "IA3",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repository if on_hub else base.name,
        "revision": commit if on_hub and commit else None,
        "inference_mode": True,
        "target_modules": peft.shortest([name for name in chosen if not _parameter(name, chosen[name])], modules),
        "fan_in_fan_out": any(link.layout.inputs_first for link in chosen.values()),
    }
    values = weights.fetch(filter(is_adapter, own))
    if weights.adapter.low_rank:
        factors = {name: _without_padding(*peft.joined_factors(link, values)) for name, link in chosen.items()}
        if weights.model.tie_embeddings and "embed" in adapted:
            head = peft.table_module(names, "head")
            factors[head] = peft.transposed(*factors[peft.table_module(names, "embed")])
            settings |= {"target_modules": [*settings["target_modules"], head], "ensure_weight_tying": True}
        settings |= _lora_settings(weights, modules, factors)
        tensors = _lora_tensors(modules, factors)
    else:
        inward = [name for name, link in chosen.items() if peft.scales_input(link)]
        settings["feedforward_modules"], tensors = peft.shortest(inward, modules), {}
    for name, link in chosen.items():
        tensors |= {name + ending: vector for ending, vector in _vectors(weights, link, values).items()}
    settings["modules_to_save"], stored = _trained_along(weights, own, linked, chosen, tied_base)
    return settings, {peft.PREFIX + name: value for name, value in (tensors | stored).items()}


def _parameter(name: str, link: Link | None) -> str | None:
    """Routed experts and routers are no linear layers in transformers, so PEFT adapts their parameters."""
    if link and link.spec.role == "router":
        return f"{name}.weight"
    return name if link and link.expert is not None else None


def _without_padding(a: np.ndarray, b: np.ndarray) -> peft.Factors:
    """Ranks that are zero in both factors get no gradient, so an imported adapter keeps its own ranks."""
    used = a.any((0, 2)) | b.any((0, 1))
    return (a[:, used], b[:, :, used]) if used.any() else (a, b)


def _lora_settings(weights: LazyWeights, modules: Mapping[str, Link], factors: Mapping[str, peft.Factors]) -> Settings:
    adapter, parameters = weights.adapter, {name: _parameter(name, modules.get(name)) for name in factors}
    ranks = {parameters[name] or name: a.shape[1] for name, (a, _) in factors.items() if a.shape[1] != adapter.size}
    settings: Settings = {
        "r": adapter.size,
        "lora_alpha": adapter.lora_scale * adapter.size,
        "lora_dropout": adapter.dropout,
        "rank_pattern": ranks,
        "alpha_pattern": {name: adapter.lora_scale * rank for name, rank in ranks.items()},
    }
    if targeted := list(filter(None, parameters.values())):  # on which PEFT refuses dropout, as training here does
        among = list(filter(None, (_parameter(name, link) for name, link in modules.items())))
        settings |= {"target_parameters": peft.shortest(targeted, among), "lora_dropout": 0.0}
    switches = {"use_dora": adapter.kind == "dora", "lora_bias": adapter.lora_bias}
    return settings | {name: True for name, on in switches.items() if on}  # older versions refuse unknown keys


def _lora_tensors(modules: Mapping[str, Link], factors: Mapping[str, peft.Factors]) -> Arrays:
    tensors = {}
    for name, (a, b) in factors.items():
        link, key = modules.get(name), name
        if link and link.expert is not None:  # the first parameter's wrapper lies within the second's
            inner = name.endswith(peft.GATE_UP) and module_of(name) + peft.DOWN in factors
            key = module_of(name) + (".base_layer" if inner else "")
        a_ending, b_ending = peft.factor_endings(link) if link else peft.LINEAR_FACTORS
        tensors[key + a_ending] = a.reshape(-1, a.shape[2])
        tensors[key + b_ending] = b.transpose(1, 2, 0).reshape(b.shape[1], -1)
    return tensors


def _vectors(weights: LazyWeights, link: Link, values: Arrays) -> Arrays:
    """A module's vector, if it has one, by its ending. A fused projection with no adapter gets neutral values."""
    adapter = weights.adapter
    if adapter.kind == "lora" and not adapter.lora_bias:
        return {}
    leaf = {"ia3": "ia3", "dora": "lora_magnitude", "lora": "lora_bias"}[str(adapter.kind)]
    parts = []
    for name, spec in link.members.items():
        part = values.get(f"{module_of(name)}.{leaf}")
        if part is None and adapter.kind == "dora":
            part = np.linalg.norm(weights.fetch([name])[name].reshape(-1, peft.width_of(spec)), axis=0)
        elif part is None:
            part = np.full(peft.width_of(spec), adapter.kind == "ia3", np.float32)
        parts.append(part.reshape(1, 1, -1))
    column = peft.joined_outputs(link, parts)[0]
    if adapter.kind == "ia3":
        return {peft.IA3: column.T if peft.scales_input(link) else column}
    return {peft.MAGNITUDE if adapter.kind == "dora" else peft.LORA_BIAS: column[:, 0]}


def _trained_along(
    weights: LazyWeights, own: Collection[str], linked: Mapping[str, Link], chosen: Collection[str], tied_base: bool
) -> tuple[list[str] | None, Arrays]:
    """`modules_to_save`, and the base's tensors that the adapter replaces."""
    trained = {name.replace(".added", ".table") for name in own}
    if not weights.model.moe.bias_rate:  # every checkpoint holds the balancing biases
        trained -= {name for name in trained if name.endswith(".balance_bias")}
    parted = {f"{table}.table" for table in _parted(weights, own, tied_base)}
    # A copy of the embedding would part it from a tied head.
    whole = {*own, *parted} - ({"embed.table"} if weights.model.tie_embeddings else set())
    copied = {module_of(name) for name, link in linked.items() if name.endswith(".weight") and link.first in whole}
    copied -= set(chosen)
    tensors = {}
    for name, link in linked.items():
        module, _, leaf = name.rpartition(".")
        if module in copied or trained & link.members.keys():
            arrays = merged(weights).fetch(link.members) if link.first in parted else _unadapted(weights, link)
            key = f"{module}.base_layer.{leaf}" if module in chosen else name
            tensors[key] = link.join([arrays[member] for member in link.members])
    return sorted(copied) or None, tensors


def _unadapted(weights: LazyWeights, link: Link) -> Arrays:
    added = f"{module_of(link.first)}.added"
    if added not in weights.specs:
        return weights.fetch(link.members)
    table = weights.fetch([link.first, added])
    return {link.first: np.concatenate([table[link.first], table[added]])}


def base_notes(base: BaseRef) -> dict[str, str]:
    """What the weights' file says of the base, since PEFT warns of unknown settings in its config."""
    notes = {FINGERPRINT: base.fingerprint, STEP: base.step}
    return {key: str(value) for key, value in notes.items() if value is not None}
