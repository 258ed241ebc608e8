"""Opening a PEFT folder."""

import os
from collections.abc import Callable, Mapping
from functools import cache

from lmc.config import AdapterConfig, ModelConfig
from lmc.data.hub import is_hub_name
from lmc.data.tokenizers import VOCABULARY_FILE, load_tokenizer
from lmc.errors import UserError
from lmc.model.adapters import is_adapter
from lmc.model.decoder import Decoder
from lmc.model.parameters import specs
from lmc.weights.huggingface.base_paths import full_name
from lmc.weights.huggingface.config_json import Settings, parsing
from lmc.weights.huggingface.counterpart import find_counterpart
from lmc.weights.huggingface.family import decoder_modules
from lmc.weights.huggingface.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, NOTES, WEIGHTS, Folder
from lmc.weights.huggingface.lazy_weights import Arrays, LazyWeights, paired_in_halves, weights_of, with_pairing
from lmc.weights.huggingface.peft import modules as peft
from lmc.weights.huggingface.peft.factors import read_adapter
from lmc.weights.huggingface.peft.settings import check_settings, is_copied, is_targeted
from lmc.weights.huggingface.peft.tensors import AdapterTensors
from lmc.weights.huggingface.peft.towers import read_folded, with_processor
from lmc.weights.huggingface.peft.vocabulary import read_tables
from lmc.weights.huggingface.peft.writing import FINGERPRINT, STEP
from lmc.weights.huggingface.safetensors_io import Tensors
from lmc.weights.huggingface.weight_names import Link, place, with_prefixes
from lmc.weights.source import BaseRef, Source


def open_peft(folder: Folder, moved: str | None, open_base: Callable[[str], Source]) -> Source:
    """The adapter in a PEFT folder, whose base may have `moved`."""
    if folder.has(WEIGHTS) or folder.has(f"{WEIGHTS}.index.json"):
        raise UserError(f"{folder.name} holds both a model and a PEFT adapter. Give each a folder of its own.")
    settings, where = folder.json(ADAPTER_CONFIG), f"The PEFT adapter {folder.name}"
    with parsing(where):
        check_settings(settings)
    base, tensors = open_base(moved or _base_name(folder, settings, where)), Tensors(folder, ADAPTER_WEIGHTS)
    has_tokenizer = any(map(folder.has, ("tokenizer.json", "tokenizer.model", "vocab.json", VOCABULARY_FILE)))
    tokenizer = load_tokenizer(folder.path) if has_tokenizer else base.tokenizer
    tokens = tokenizer.vocab_size if tokenizer.vocab_size > base.tokenizer.vocab_size else 0
    with parsing(where):
        theirs = paired_in_halves(weights_of(base))
        within = decoder_modules(base.inherited.model_type) if base.step is None else {}
        file = AdapterTensors(tensors, settings, without_tower=bool(within))
        model, adapter, replaced, read_own = _from_peft(settings, file, theirs, tokens, within)
        model = with_processor(model, folder.image_processor())
        shapes = {name: spec.shape for name, spec in specs(Decoder(model, adapter)).items()}
        known = _known_base(tensors.metadata, base)

    @cache
    def values() -> Arrays:
        found = {name: value.reshape(shapes[name]) for name, value in read_own().items()}
        return found if theirs.model is base.model else with_pairing(found, "adjacent")

    return Source(
        name=folder.name,
        model=model if theirs.model is base.model else model.replace({"rope.pairing": "adjacent"}),
        adapter=adapter,
        tokenizer=tokenizer,
        read=lambda wanted: {name: place(values()[name], like) for name, like in wanted.items()},
        fingerprint=lambda: tensors.fingerprint,
        base=known,
        names=frozenset([*replaced, *filter(is_adapter, shapes)]),
    )


def _base_name(folder: Folder, settings: Settings, where: str) -> str:
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not (name and isinstance(name, str)):
        raise UserError(f"{where} names no base. Point to it with --base.")
    if revision not in (None, "main") and is_hub_name(name) and not os.path.exists(name):
        return f"{name}@{revision}"
    if not folder.has(NOTES):
        return name
    with parsing(f"{folder.name}/{NOTES}"):  # which has the path from the export, where PEFT's is from elsewhere
        return full_name(folder.json(NOTES).get("base", {}).get(name, name), folder.path)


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


def _from_peft(
    settings: Settings, file: AdapterTensors, base: LazyWeights, tokens: int, within: Mapping[str, str]
) -> tuple[ModelConfig, AdapterConfig, set[str], Callable[[], Arrays]]:
    """The model, its adapter, the base's weights that the file replaces, and a reader of all that it holds."""
    lacking, _, names, *_ = find_counterpart(base.model)
    if lacking:
        raise UserError(f"its base is no transformers model, having {', '.join(lacking)}.")
    names = with_prefixes(names, within)
    ends = {ours: peft.table_module(names, ours) for ours in ("embed", "head")}
    tables = read_tables(file, settings, base, ends, tokens)
    if tables.size < tokens:
        raise UserError(f"its tokenizer has {tokens} tokens, and its embedding only {tables.size} rows.")
    linked = peft.weight_links(names, base.model.replace({"vocab_size": tables.size, "tie_embeddings": False}))
    media = {name: link for name, link in linked.items() if not peft.in_decoder(link.first)}
    modules = peft.adaptable({name: link for name, link in linked.items() if name not in media}, file.fused_experts)
    if settings["peft_type"] == "IA3":
        modules = {name: link for name, link in modules.items() if link.spec.role == "kernel"}
    chosen = _chosen(settings, file, modules)

    others = {name: link for name, link in linked.items() if peft.module_of(name) not in ends.values()}
    stored = {name: link for name, link in others.items() if name in file or is_copied(settings, peft.module_of(name))}
    file.expect({name: link.shape for name, link in stored.items()})
    values: Arrays = dict(tables.values)
    options, factors = read_adapter(file, settings, chosen, base)
    folded, read_media = read_folded(file, settings, media, base, values)
    file.check()
    if not chosen:
        raise UserError("it adapts no module of the language model.")
    if tables.tied:  # the head's factors are then the embedding's
        chosen.pop(ends["head"], None)

    for name, link in stored.items():
        values |= {member: link.part(file[name], member) for member in link.members}
    targets = peft.shortest(list(map(peft.target_of, chosen.values())), list(map(peft.target_of, modules.values())))
    adapter = AdapterConfig().replace(options | {"targets": targets, "new_tokens": tables.new_tokens})
    model = base.model.replace({"vocab_size": tables.size, "tie_embeddings": tables.tied})

    def read() -> Arrays:
        return values | read_media() | {key: value for name in chosen for key, value in factors(name).items()}

    return model, adapter, {*values, *folded}, read


def _chosen(settings: Settings, file: AdapterTensors, modules: Mapping[str, Link]) -> dict[str, Link]:
    """What the config targets. For experts and routers, that has changed between versions, so the tensors decide."""
    chosen = {}
    for name, link in modules.items():
        held = any(name.replace("*", "0") + ending in file for ending in (*peft.factor_endings(link), peft.IA3))
        routed = link.expert is not None or link.spec.role == "router"
        follows = peft.target_of(link) == "head" and settings.get("ensure_weight_tying")
        targeted = None if routed or follows else is_targeted(settings, name)
        if held if targeted is None else targeted:
            chosen[name] = link
    return chosen
