"""LoRA and IA3 adapters as PEFT folders, in and out.

PEFT adapts whole modules of transformers, and some of those are several of our projections fused. Coming in, the
projections share the module's LoRA factor. Going out, their own factors are stacked into one of a higher rank.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from lmc.config import AdapterConfig, ModelConfig
from lmc.data.tokenizers import VOCABULARY_FILE, load_tokenizer
from lmc.errors import UserError
from lmc.model.adapters import FUSED_TARGETS, is_adapter
from lmc.model.decoder import Decoder
from lmc.model.parameters import Spec, specs
from lmc.weights.huggingface.config_json import Settings, require
from lmc.weights.huggingface.counterparts import find_counterpart
from lmc.weights.huggingface.families import FAMILIES
from lmc.weights.huggingface.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Folder, Tensors
from lmc.weights.huggingface.rewriting import Arrays, Weights, in_halves, with_pairing
from lmc.weights.huggingface.tables import Link, Table, check_tensors, links, place
from lmc.weights.source import BaseRef, Source

PREFIX = "base_model.model."
LORA_A, LORA_B, IA3 = ".lora_A.weight", ".lora_B.weight", ".ia3_l"
FINGERPRINT, STEP = "lmc_base_fingerprint", "lmc_base_step"
# Variants that compute something else, or that change the base before they train.
UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("target_parameters", "trainable_token_indices", "arrow_config", "kasa_config", "monteclora_config"),
)


def peft_obstacles(weights: Weights, own: Collection[str]) -> list[str]:
    """What keeps an adapter, whose files hold the parameters `own`, from being a PEFT folder."""
    if weights.adapter.kind == "houlsby":
        return ["adapter.kind houlsby"]
    if any(not re.match(r"(layers|embed|positions|head|final_norm)\.", name) for name in own):
        return ["encoders or projectors that train with the adapter"]
    if any(re.search(r"\.(experts\.|router\.kernel)", name) for name in own):
        return ["adapters on routed experts, or a router that trains"]
    return find_counterpart(weights.model).lacking


def to_peft(weights: Weights, own: Collection[str], base: BaseRef) -> tuple[Settings, Arrays]:
    """adapter_config.json and the tensors. Parts of the base that trained along are stored whole."""
    adapter, linked = weights.adapter, links(_table(weights.model), specs(Decoder(weights.model)))
    values, modules = weights.fetch([name for name in own if is_adapter(name)]), _projections(linked)
    tensors: Arrays = {}
    chosen = [name for name, link in modules.items() if any(_slots(member) & values.keys() for member in link.members)]
    settings: Settings = {
        "peft_type": str(adapter.kind).upper(),
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "inference_mode": True,
        "target_modules": _shortest(chosen, modules),
        "fan_in_fan_out": any(modules[name].entry.inputs_first for name in chosen),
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
        inward = _shortest([name for name in chosen if _scales_input(modules[name])], modules)
        settings["feedforward_modules"] = inward

    along = {name.rpartition(".")[0] for name in own if not is_adapter(name) or name.endswith(".added")}
    along -= {name for name in along if name.endswith(".router") and not weights.model.moe.bias_rate}
    stored = {name: link for name, link in linked.items() if along & {_module(member) for member in link.members}}
    stored = {name: link for name, link in stored.items() if _role(link) != "router"}
    values |= weights.fetch({member for link in stored.values() for member in link.members})
    for name, link in stored.items():
        module, _, leaf = name.rpartition(".")
        arrays = [_with_added_rows(member, values) for member in link.members]
        tensors[f"{module}.base_layer.{leaf}" if module in chosen else name] = link.join(arrays)
    norms = sorted({_module(name) for name, link in stored.items() if _role(link) == "gain"})
    return settings | {"modules_to_save": norms or None}, {PREFIX + name: value for name, value in tensors.items()}


def _joined_factors(link: Link, values: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """PEFT's A, [rank, inputs], and B, [outputs, rank]. Each projection's part of B is zero outside its own ranks."""
    owners = {}
    for member in link.members:
        if f"{(module := _module(member))}.lora_b" in values:
            owners[member] = f"{module}.lora_a" if f"{module}.lora_a" in values else f"{_module(module)}.lora_a"
    factors = list(dict.fromkeys(owners.values()))
    rank = values[factors[0]].shape[-1]
    up = _factor_link(link, rank * len(factors))
    parts = {member: np.zeros(spec.shape, np.float32) for member, spec in up.members.items()}
    for member, factor in owners.items():
        parts[member][factors.index(factor) * rank :][:rank] = values[f"{_module(member)}.lora_b"]
    return np.concatenate([values[factor].reshape(-1, rank).T for factor in factors]), up.join(list(parts.values()))


def _joined_vector(link: Link, values: Arrays) -> np.ndarray:
    if _scales_input(link):
        return values[f"{_module(next(iter(link.members)))}.ia3"].reshape(1, -1)
    out = _factor_link(link, 1)
    return out.join([values.get(f"{_module(n)}.ia3", np.ones(s.shape, np.float32)) for n, s in out.members.items()])


def _with_added_rows(name: str, values: Arrays) -> np.ndarray:
    added = values.get(f"{_module(name)}.added")
    return values[name] if added is None else np.concatenate([values[name], added])


def open_peft(folder: Folder, base: Source) -> Source:
    """The adapter in a PEFT folder. Its tensors say which modules it adapts."""
    settings, tensors = folder.json(ADAPTER_CONFIG), Tensors(folder, ADAPTER_WEIGHTS)
    try:
        require(settings, peft_type=("LORA", "IA3"), init_lora_weights=(True, False, "gaussian", "eva", "orthogonal"))
        require({name: settings.get(name) or None for name in UNSUPPORTED}, **dict.fromkeys(UNSUPPORTED, ()))
        model, adapter, values = _from_peft(settings, tensors, theirs := in_halves(base.model))
        if theirs is not base.model:
            model, values = model.replace({"rope.pairing": "adjacent"}), with_pairing(values, "adjacent")
        known = _known_base(tensors.metadata, base)
    except UserError as error:
        raise UserError(f"The PEFT adapter {folder.name}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError, re.error) as error:
        raise UserError(f"{folder.name}/{ADAPTER_CONFIG} has a missing or wrong value: {error}") from None
    has_tokenizer = any(map(folder.has, ("tokenizer.json", "tokenizer.model", "vocab.json", VOCABULARY_FILE)))
    return Source(
        name=folder.name,
        model=model,
        adapter=adapter,
        tokenizer=load_tokenizer(folder.path) if has_tokenizer else base.tokenizer,
        read=lambda wanted: {name: place(values[name], like) for name, like in wanted.items()},
        fingerprint=lambda: tensors.fingerprint,
        base=known,
        names=frozenset(values),
    )


def base_notes(base: BaseRef) -> dict[str, str]:
    """What the weights' file says of the base, since PEFT warns of unknown settings in its config."""
    return {key: str(value) for key, value in ((FINGERPRINT, base.fingerprint), (STEP, base.step)) if value is not None}


def _known_base(notes: Mapping[str, str], found: Source) -> BaseRef:
    if STEP not in notes:
        return BaseRef(found.name, found.step, notes.get(FINGERPRINT))
    if found.step is None:  # a run reaches PEFT as an export, whose files have another fingerprint
        return BaseRef(found.name, None, None)
    return BaseRef(found.name, int(notes[STEP]), notes.get(FINGERPRINT))


def _from_peft(settings: Settings, tensors: Tensors, model: ModelConfig) -> tuple[ModelConfig, AdapterConfig, Arrays]:
    table = _table(model)
    keys = {key.removeprefix(PREFIX).replace(".base_layer.", "."): key for key in tensors.shapes}
    model, duplicate = _with_stored_tables(settings, tensors, keys, model)
    linked = {name: link for name, link in links(table, specs(Decoder(model))).items() if link.expert is None}
    modules, lora = _projections(linked), settings["peft_type"] == "LORA"
    endings = (LORA_A, LORA_B) if lora else (IA3,)
    held = {name for name in modules if any(name + ending in keys for ending in endings)}
    chosen = {name: link for name, link in modules.items() if name in held or _surely_targeted(settings, name)}
    stored = {name: link for name, link in linked.items() if name in keys}

    expected = {name: link.shape for name, link in stored.items()}
    ranks = {name: _patterned(settings, "rank_pattern", name, "r") for name in chosen} if lora else {}
    for name, link in chosen.items():
        outputs, inputs = link.shape[::-1] if link.entry.inputs_first else link.shape
        if lora:
            expected |= {name + LORA_A: (ranks[name], inputs), name + LORA_B: (outputs, ranks[name])}
            continue
        expected[name + IA3] = (1, inputs) if _scales_input(link) else (outputs, 1)
        if name in held and (tensors.shapes[keys[name + IA3]][:1] == (1,)) != _scales_input(link):
            raise UserError(f"feedforward_modules: lmc scales the input of an MLP's last projection alone; see {name}.")
    copies = rf"{duplicate}|\.(modules_to_save|original_module)\.bias$"  # a saved module's bias, twice more
    check_tensors(tensors, {keys.get(name, PREFIX + name): shape for name, shape in expected.items()}, copies)
    if not chosen:
        raise UserError("it adapts no module.")

    values = {
        member: link.part(tensors[keys[name]], member) for name, link in stored.items() for member in link.members
    }
    targets = _shortest(list(map(_target, chosen.values())), list(map(_target, modules.values())))
    if not lora:
        for name, link in chosen.items():
            values |= _split_vector(link, tensors[keys[name + IA3]])
        return model, AdapterConfig().replace({"kind": "ia3", "targets": targets}), values

    # A model has one rank and one scale here: narrower factors are padded with zeros, and B takes up other scales.
    power = 0.5 if settings.get("use_rslora") else 1
    scales = {name: _patterned(settings, "alpha_pattern", name, "lora_alpha") / ranks[name] ** power for name in chosen}
    rank, scale = max(ranks.values()), max(scales.values())
    for name, link in chosen.items():
        a, b = (tensors[keys[name + ending]].astype(np.float32) for ending in endings)
        padding = ((0, rank - ranks[name]), (0, 0))
        values |= _split_factors(link, np.pad(a, padding), np.pad(b * (scales[name] / scale), padding[::-1]))
    options = {"kind": "lora", "targets": targets, "rank": rank, "alpha": scale * rank}
    return model, AdapterConfig().replace(options | {"dropout": settings.get("lora_dropout") or 0.0}), values


def _surely_targeted(settings: Settings, module: str) -> bool:
    """Whether a plain list of targets names the module, whose tensors are then missing if the file lacks them."""
    targets = settings.get("target_modules")
    narrowed = settings.get("exclude_modules") or settings.get("layers_to_transform") is not None
    return isinstance(targets, list) and not narrowed and any(f".{module}".endswith(f".{name}") for name in targets)


def _with_stored_tables(
    settings: Settings, tensors: Tensors, keys: Mapping[str, str], model: ModelConfig
) -> tuple[ModelConfig, str]:
    """The base as the adapter's own embedding and head leave it, and a pattern for a head that is a mere copy."""
    embed, head = (keys.get(f"{_table(model)[part]}.weight") for part in ("embed", "head"))
    if held := embed or head:
        model = model.replace({"vocab_size": tensors.shapes[held][0]})
    if not (model.tie_embeddings and held):
        return model, "(?!)"
    if embed and head and np.array_equal(tensors[embed], tensors[head]):
        return model, f"^{re.escape(head)}$"
    copied = any(held.endswith(f"{name}.weight") for name in settings.get("modules_to_save") or ())
    if not head and copied and not settings.get("ensure_weight_tying"):
        raise UserError("modules_to_save parts the embedding from its tied head, which lmc does not implement.")
    return model.replace({"tie_embeddings": not head}), "(?!)"


def _split_factors(link: Link, a: np.ndarray, b: np.ndarray) -> Arrays:
    first, spec = next(iter(link.members.items()))
    owner, up = _module(_module(first)) if len(link.members) > 1 else _module(first), _factor_link(link, len(a))
    values = {f"{_module(member)}.lora_b": up.part(b, member) for member in link.members}
    return values | {f"{owner}.lora_a": a.T.reshape(*spec.shape[: len(spec.inputs)], -1)}


def _split_vector(link: Link, vector: np.ndarray) -> Arrays:
    if _scales_input(link):
        return {f"{_target(link)}.ia3": vector[0]}
    return {f"{_module(member)}.ia3": _factor_link(link, 1).part(vector, member)[0] for member in link.members}


def _patterned(settings: Settings, patterns: str, module: str, default: str) -> int:
    matching = (value for key, value in (settings.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", module))
    return next(matching, settings.get(default, 8))


def _table(model: ModelConfig) -> Table:
    settings, lacking = find_counterpart(model)
    if lacking:
        raise UserError(f"its base is no transformers model, having {', '.join(lacking)}.")
    return FAMILIES[settings["model_type"]].table(model)


def _projections(linked: Mapping[str, Link]) -> dict[str, Link]:
    """The decoder's modules that can take an adapter, with their matrices."""
    return {
        _module(name): link
        for name, link in linked.items()
        if _role(link) == "kernel" and link.expert is None and _target(link).startswith("layers.")
    }


def _factor_link(link: Link, rank: int) -> Link:
    """The layout of an [outputs, rank] matrix beside the module's own."""

    def narrowed(spec: Spec) -> Spec:
        return replace(spec, shape=(rank, *spec.shape[len(spec.inputs) :]), inputs=(0,))

    return Link(link.entry._replace(inputs_first=False), {name: narrowed(spec) for name, spec in link.members.items()})


def _target(link: Link) -> str:
    """The module's name in `adapter.targets`."""
    first, parts = _module(next(iter(link.members))), tuple(name.split(".")[-2] for name in link.members)
    return next((f"{_module(first)}.{name}" for name, members in FUSED_TARGETS.items() if members == parts), first)


def _shortest(chosen: Collection[str], among: Collection[str]) -> list[str]:
    """Names of modules, without the layer's number where the module is chosen in every layer that has it."""
    inner = {name: re.sub(r".*\.\d+\.", "", name) for name in among}
    partial = {inner[name] for name in among if name not in chosen}
    return sorted({name if inner[name] in partial else inner[name] for name in chosen})


def _scales_input(link: Link) -> bool:
    return _target(link).endswith(".down")


def _slots(kernel: str) -> set[str]:
    return {f"{_module(kernel)}.{slot}" for slot in ("lora_b", "ia3")}


def _role(link: Link) -> str:
    return next(iter(link.members.values())).role


def _module(name: str) -> str:
    return name.rpartition(".")[0]
