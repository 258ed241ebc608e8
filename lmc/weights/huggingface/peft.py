"""LoRA and IA3 adapters as PEFT folders, in and out.

PEFT adapts whole modules of transformers, and some are several of our projections fused. Read in, those projections
share one LoRA factor. Written out, their own factors are stacked into one of a higher rank.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from lmc.config import AdapterConfig, ModelConfig
from lmc.data.hub import is_hub_name
from lmc.data.tokenizers import VOCABULARY_FILE, load_tokenizer
from lmc.errors import UserError
from lmc.model.adapters import FUSED_TARGETS, is_adapter
from lmc.model.decoder import Decoder
from lmc.model.parameters import Spec, specs
from lmc.weights.huggingface.config_json import Settings, parsing, require
from lmc.weights.huggingface.family import Conversion, find_counterpart
from lmc.weights.huggingface.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, NOTES, WEIGHTS, Folder, Tensors, full_name
from lmc.weights.huggingface.lazy_weights import Arrays, LazyWeights, in_halves, with_pairing
from lmc.weights.huggingface.tables import Link, WeightNames, check_tensors, layout_of, links, place, weight_name
from lmc.weights.source import BaseRef, Source

PREFIX = "base_model.model."
LORA_A, LORA_B, IA3 = ".lora_A.weight", ".lora_B.weight", ".ia3_l"
FINGERPRINT, STEP = "lmc_base_fingerprint", "lmc_base_step"
# Variants that compute something else, or that change the base before they train.
UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("target_parameters", "trainable_token_indices", "arrow_config", "kasa_config", "monteclora_config"),
)


def open_peft(folder: Folder, moved: str | None, open_base: Callable[[str], Source]) -> Source:
    """The adapter in a PEFT folder, whose base may have `moved`. Its tensors say which modules it adapts."""
    if folder.has(WEIGHTS) or folder.has(f"{WEIGHTS}.index.json"):
        raise UserError(f"{folder.name} holds both a model and a PEFT adapter. Give each a folder of its own.")
    settings, where = folder.json(ADAPTER_CONFIG), f"The PEFT adapter {folder.name}"
    base, tensors = open_base(moved or _base_name(folder, settings, where)), Tensors(folder, ADAPTER_WEIGHTS)
    with parsing(where):
        require(settings, peft_type=("LORA", "IA3"), init_lora_weights=(True, False, "gaussian", "eva", "orthogonal"))
        require({name: settings.get(name) or None for name in UNSUPPORTED}, **dict.fromkeys(UNSUPPORTED, ()))
        theirs = in_halves(base.model)
        model, adapter, values = _from_peft(settings, tensors, theirs)
        if theirs is not base.model:
            model, values = model.replace({"rope.pairing": "adjacent"}), with_pairing(values, "adjacent")
        known = _known_base(tensors.metadata, base)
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


def _base_name(folder: Folder, settings: Settings, where: str) -> str:
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not (name and isinstance(name, str)):
        raise UserError(f"{where} names no base. Point to it with --base.")
    if revision not in (None, "main") and is_hub_name(name) and not os.path.exists(name):
        return f"{name}@{revision}"
    return full_name(name, folder.path) if folder.has(NOTES) else name


def _known_base(notes: Mapping[str, str], found: Source) -> BaseRef:
    step, fingerprint = notes.get(STEP), notes.get(FINGERPRINT)
    if step is None:
        return BaseRef(found.name, found.step, fingerprint)
    if found.step is not None:
        return BaseRef(found.name, int(step), fingerprint)
    # A run reaches PEFT as an export, whose files have another fingerprint.
    if found.checkpoint and found.checkpoint != fingerprint:
        raise UserError(
            f"{found.name} is an export of other weights than it was trained on, which were step {step} of a run. "
            f"Export those, with: lmc export RUN@{step} OUT"
        )
    return BaseRef(found.name, None, None)


def _from_peft(settings: Settings, tensors: Tensors, model: ModelConfig) -> tuple[ModelConfig, AdapterConfig, Arrays]:
    lacking, _, table, *_ = find_counterpart(model)
    if lacking:
        raise UserError(f"its base is no transformers model, having {', '.join(lacking)}.")
    embed, head = weight_name(table, "embed"), weight_name(table, "head")
    keys = {key.removeprefix(PREFIX).replace(".base_layer.", "."): key for key in tensors.shapes}
    model, duplicate = _with_stored_tables(settings, tensors, keys.get(embed), keys.get(head), model)
    linked = {name: link for name, link in links(table, specs(Decoder(model))).items() if link.expert is None}
    modules, lora = projections(linked), settings["peft_type"] == "LORA"
    endings = (LORA_A, LORA_B) if lora else (IA3,)
    held = {name for name in modules if any(name + ending in keys for ending in endings)}
    chosen = {name: link for name, link in modules.items() if name in held or _surely_targeted(settings, name)}
    stored = {name: link for name, link in linked.items() if name in keys}

    expected = {name: link.shape for name, link in stored.items()}
    ranks = {name: _patterned(settings, "rank_pattern", name, "r") for name in chosen} if lora else {}
    for name, link in chosen.items():
        outputs, inputs = link.shape[::-1] if link.layout.inputs_first else link.shape
        if lora:
            expected |= {name + LORA_A: (ranks[name], inputs), name + LORA_B: (outputs, ranks[name])}
            continue
        expected[name + IA3] = (1, inputs) if scales_input(link) else (outputs, 1)
        if name in held and (tensors.shapes[keys[name + IA3]][:1] == (1,)) != scales_input(link):
            raise UserError(f"feedforward_modules: lmc scales the input of an MLP's last projection alone; see {name}.")
    copies = rf"{duplicate}|\.(modules_to_save|original_module)\.bias$"  # a saved module's bias, twice more
    check_tensors(tensors, {keys.get(name, PREFIX + name): shape for name, shape in expected.items()}, copies)
    if not chosen:
        raise UserError("it adapts no module.")

    values = {
        member: link.part(tensors[keys[name]], member) for name, link in stored.items() for member in link.members
    }
    targets = shortest(list(map(target_of, chosen.values())), list(map(target_of, modules.values())))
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
    settings: Settings, tensors: Tensors, embed: str | None, head: str | None, model: ModelConfig
) -> tuple[ModelConfig, str]:
    """The model, resized or untied for the embedding and head in the adapter, and a pattern for a duplicate head."""
    held = embed or head
    if held:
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
    owner = module_of(module_of(link.first)) if len(link.members) > 1 else module_of(link.first)
    up = factor_link(link, len(a))
    values = {f"{module_of(member)}.lora_b": up.part(b, member) for member in link.members}
    return values | {f"{owner}.lora_a": a.T.reshape(*link.spec.shape[: len(link.spec.inputs)], -1)}


def _split_vector(link: Link, vector: np.ndarray) -> Arrays:
    if scales_input(link):
        return {f"{target_of(link)}.ia3": vector[0]}
    return {f"{module_of(member)}.ia3": factor_link(link, 1).part(vector, member)[0] for member in link.members}


def _patterned(settings: Settings, patterns: str, module: str, default: str) -> int:
    matching = (value for key, value in (settings.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", module))
    return next(matching, settings.get(default, 8))


def peft_obstacles(weights: LazyWeights, own: Collection[str], found: Conversion) -> list[str]:
    """What keeps an adapter, whose files hold the parameters `own`, from being a PEFT folder on `found`."""
    if weights.adapter.kind == "houlsby":
        return ["adapter.kind houlsby"]
    if any(not re.match(r"(layers|embed|positions|head|final_norm)\.", name) for name in own):
        return ["encoders or projectors that train with the adapter"]
    if any(re.search(r"\.(experts\.|router\.kernel)", name) for name in own):
        return ["adapters on routed experts, or a router that trains"]
    layouts = [layout_of(found.names, module_of(name)) for name in own if is_adapter(name)]
    if any(layout and layout.transforms for layout in layouts):
        return ["adapters on matrices whose values the family transforms"]
    return found.lacking


def to_peft(weights: LazyWeights, own: Collection[str], names: WeightNames, base: BaseRef) -> tuple[Settings, Arrays]:
    """adapter_config.json and the tensors. Parts of the base that also trained are stored whole."""
    adapter, linked = weights.adapter, links(names, specs(Decoder(weights.model)))
    values, modules = weights.fetch([name for name in own if is_adapter(name)]), projections(linked)
    tensors: Arrays = {}
    adapted = {module_of(name) for name in values}
    chosen = [name for name, link in modules.items() if adapted & set(map(module_of, link.members))]
    repository, _, commit = base.name.partition("@")
    on_hub = base.step is None and not base.name.startswith((".", "/"))
    settings: Settings = {
        "peft_type": str(adapter.kind).upper(),
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repository if on_hub else base.name,
        "revision": commit if on_hub and commit else None,
        "inference_mode": True,
        "target_modules": shortest(chosen, modules),
        "fan_in_fan_out": any(modules[name].layout.inputs_first for name in chosen),
    }
    if adapter.kind == "lora":
        for name in chosen:
            tensors[name + LORA_A], tensors[name + LORA_B] = _joined_factors(modules[name], values)
        ranks = {name: len(tensors[name + LORA_A]) for name in chosen}
        wider = {name: rank for name, rank in ranks.items() if rank != adapter.size}
        scale = adapter.lora_scale
        settings |= {"r": adapter.size, "lora_alpha": scale * adapter.size, "lora_dropout": adapter.dropout}
        settings |= {"rank_pattern": wider, "alpha_pattern": {name: scale * rank for name, rank in wider.items()}}
    else:
        tensors |= {name + IA3: _joined_vector(modules[name], values) for name in chosen}
        inward = shortest([name for name in chosen if scales_input(modules[name])], modules)
        settings["feedforward_modules"] = inward

    trained = {module_of(name) for name in own if not is_adapter(name) or name.endswith(".added")}
    trained -= {name for name in trained if name.endswith(".router") and not weights.model.moe.bias_rate}
    stored = {name: link for name, link in linked.items() if trained & set(map(module_of, link.members))}
    stored = {name: link for name, link in stored.items() if link.spec.role != "router"}
    values |= weights.fetch({member for link in stored.values() for member in link.members})
    for name, link in stored.items():
        module, _, leaf = name.rpartition(".")
        arrays = [_with_added_rows(member, values) for member in link.members]
        tensors[f"{module}.base_layer.{leaf}" if module in chosen else name] = link.join(arrays)
    norms = sorted({module_of(name) for name, link in stored.items() if link.spec.role == "gain"})
    return settings | {"modules_to_save": norms or None}, {PREFIX + name: value for name, value in tensors.items()}


def _joined_factors(link: Link, values: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """PEFT's A, [rank, inputs], and B, [outputs, rank]. Each projection's part of B is zero outside its own ranks."""
    owners = {}
    for member in link.members:
        module = module_of(member)
        if f"{module}.lora_b" in values:
            owners[member] = f"{module}.lora_a" if f"{module}.lora_a" in values else f"{module_of(module)}.lora_a"
    factors = list(dict.fromkeys(owners.values()))
    rank = values[factors[0]].shape[-1]
    up = factor_link(link, rank * len(factors))
    parts = {member: np.zeros(spec.shape, np.float32) for member, spec in up.members.items()}
    for member, factor in owners.items():
        parts[member][factors.index(factor) * rank :][:rank] = values[f"{module_of(member)}.lora_b"]
    return np.concatenate([values[factor].reshape(-1, rank).T for factor in factors]), up.join(list(parts.values()))


def _joined_vector(link: Link, values: Arrays) -> np.ndarray:
    if scales_input(link):
        return values[f"{module_of(link.first)}.ia3"].reshape(1, -1)
    out = factor_link(link, 1)
    return out.join([values.get(f"{module_of(n)}.ia3", np.ones(s.shape, np.float32)) for n, s in out.members.items()])


def _with_added_rows(name: str, values: Arrays) -> np.ndarray:
    added = values.get(f"{module_of(name)}.added")
    return values[name] if added is None else np.concatenate([values[name], added])


def base_notes(base: BaseRef) -> dict[str, str]:
    """What the weights' file says of the base, since PEFT warns of unknown settings in its config."""
    notes = {FINGERPRINT: base.fingerprint, STEP: base.step}
    return {key: str(value) for key, value in notes.items() if value is not None}


def projections(linked: Mapping[str, Link]) -> dict[str, Link]:
    """The decoder's modules that can take an adapter, with their matrices. None fits a matrix that is transformed."""
    return {
        module_of(name): link
        for name, link in linked.items()
        if link.spec.role == "kernel" and link.expert is None and target_of(link).startswith("layers.")
        if not link.layout.transforms
    }


def factor_link(link: Link, rank: int) -> Link:
    """The layout of an [outputs, rank] matrix beside the module's own."""

    def narrowed(spec: Spec) -> Spec:
        return replace(spec, shape=(rank, *spec.shape[len(spec.inputs) :]), inputs=(0,))

    return Link(link.layout._replace(inputs_first=False), {name: narrowed(spec) for name, spec in link.members.items()})


def target_of(link: Link) -> str:
    """The module's name in `adapter.targets`."""
    first, parts = module_of(link.first), tuple(name.split(".")[-2] for name in link.members)
    return next((f"{module_of(first)}.{name}" for name, members in FUSED_TARGETS.items() if members == parts), first)


def shortest(chosen: Collection[str], among: Collection[str]) -> list[str]:
    """Names of modules, without the layer's number where the module is chosen in every layer that has it."""
    inner = {name: re.sub(r".*\.\d+\.", "", name) for name in among}
    partial = {inner[name] for name in among if name not in chosen}
    return sorted({name if inner[name] in partial else inner[name] for name in chosen})


def scales_input(link: Link) -> bool:
    return target_of(link).endswith(".down")


def module_of(name: str) -> str:
    return name.rpartition(".")[0]
