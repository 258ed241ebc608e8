"""A PEFT folder as an adapter of ours. The projections of a fused module share its LoRA factor."""

import os
import re
from collections.abc import Callable, Mapping

import numpy as np

from lmc.config import AdapterConfig, ModelConfig
from lmc.data.hub import is_hub_name
from lmc.data.tokenizers import VOCABULARY_FILE, load_tokenizer
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import specs
from lmc.weights.huggingface import peft_modules as peft
from lmc.weights.huggingface.base_names import full_name
from lmc.weights.huggingface.config_json import Settings, parsing, require
from lmc.weights.huggingface.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, NOTES, WEIGHTS, Folder, Tensors
from lmc.weights.huggingface.lazy_weights import Arrays
from lmc.weights.huggingface.peft_modules import IA3, LORA_A, LORA_B, module_of, scales_input
from lmc.weights.huggingface.rope_pairs import in_halves, with_pairing
from lmc.weights.huggingface.tables import Link, check_tensors, links, place, weight_name
from lmc.weights.source import BaseRef, Source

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
    step, fingerprint = notes.get(peft.STEP), notes.get(peft.FINGERPRINT)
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
    table = peft.weight_names(model)
    keys = {key.removeprefix(peft.PREFIX).replace(".base_layer.", "."): key for key in tensors.shapes}
    model, duplicate = _with_stored_tables(settings, tensors, keys, model)
    linked = {name: link for name, link in links(table, specs(Decoder(model))).items() if link.expert is None}
    modules, lora = peft.projections(linked), settings["peft_type"] == "LORA"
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
    check_tensors(tensors, {keys.get(name, peft.PREFIX + name): shape for name, shape in expected.items()}, copies)
    if not chosen:
        raise UserError("it adapts no module.")

    values = {
        member: link.part(tensors[keys[name]], member) for name, link in stored.items() for member in link.members
    }
    targets = peft.shortest(list(map(peft.target_of, chosen.values())), list(map(peft.target_of, modules.values())))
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
    """The model, resized or untied for the embedding and head in the adapter, and a pattern for a duplicate head."""
    embed, head = (keys.get(weight_name(peft.weight_names(model), part)) for part in ("embed", "head"))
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
    first, spec = next(iter(link.members.items()))
    owner = module_of(module_of(first)) if len(link.members) > 1 else module_of(first)
    up = peft.factor_link(link, len(a))
    values = {f"{module_of(member)}.lora_b": up.part(b, member) for member in link.members}
    return values | {f"{owner}.lora_a": a.T.reshape(*spec.shape[: len(spec.inputs)], -1)}


def _split_vector(link: Link, vector: np.ndarray) -> Arrays:
    if scales_input(link):
        return {f"{peft.target_of(link)}.ia3": vector[0]}
    return {f"{module_of(member)}.ia3": peft.factor_link(link, 1).part(vector, member)[0] for member in link.members}


def _patterned(settings: Settings, patterns: str, module: str, default: str) -> int:
    matching = (value for key, value in (settings.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", module))
    return next(matching, settings.get(default, 8))
