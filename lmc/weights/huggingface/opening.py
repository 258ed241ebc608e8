"""Opening a folder or a hub name as a model: one of transformers, a PEFT adapter, or an export of ours."""

import dataclasses
from collections.abc import Callable
from functools import cache

import numpy as np

from lmc.config import AdapterConfig, Config, ModelConfig
from lmc.config.data import DataConfig
from lmc.config.migration import check_version
from lmc.data.tokenizers import load_tokenizer
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import Params, specs
from lmc.weights.huggingface.config_json import Settings, parsing
from lmc.weights.huggingface.family import Architecture, read_config
from lmc.weights.huggingface.files import ADAPTER_CONFIG, GENERATION, NOTES, Folder, Tensors, full_name
from lmc.weights.huggingface.native import MODEL_TYPE, open_native
from lmc.weights.huggingface.peft.reading import open_peft
from lmc.weights.huggingface.tables import links, reader, weight_name, with_prefixes
from lmc.weights.source import Abstract, Source


def open_pretrained(ref: str, moved: str | None, open_base: Callable[[str], Source]) -> Source:
    """A PEFT adapter cannot be read without its base, which may have `moved`."""
    folder = Folder(ref)
    prompting = _read_prompting(folder)
    if folder.has(ADAPTER_CONFIG):
        source = open_peft(folder, moved, open_base)
    else:
        settings = folder.settings()
        source = (open_native if settings.get("model_type") == MODEL_TYPE else _open_transformers)(folder, settings)
    return dataclasses.replace(source, prompting=prompting, checkpoint=folder.optional(NOTES).get("checkpoint"))


def kept_base_of(export: str) -> str | None:
    """For an adapter's export in a local folder: where its run keeps a copy of the base."""
    folder = Folder(export)
    kept = folder.optional(NOTES).get("kept_base")
    return full_name(kept, folder.path) if isinstance(kept, str) else None


def _read_prompting(folder: Folder) -> Settings:
    """The data options with which an export of ours lays its prompts out."""
    where = f"{folder.name}/{NOTES}"
    prompting: Settings = check_version(folder.optional(NOTES), where).get("data", {})
    with parsing(f"{where} is damaged. Its data"):
        layout = {"dataset", "format", "prompt_format", "question_system", "task_templates", "length"}
        unknown = (prompting.keys() - layout) & DataConfig.model_fields.keys()  # Other keys are the format's own.
        if unknown:
            raise UserError(f"{min(unknown)} has no place there.")
        Config().data.replace(prompting)
    return prompting


def _open_transformers(folder: Folder, settings: Settings) -> Source:
    found = read_config(settings, folder.name)
    model, tensors = found.model, cache(lambda: Tensors(folder))
    checked = cache(lambda: _reader(tensors(), found))
    if not folder.on_hub:  # the hub's weights wait until they are needed, which for `lmc plan` is never
        checked()
    return Source(
        name=folder.name,
        model=model,
        adapter=AdapterConfig(),
        tokenizer=load_tokenizer(folder.path),
        read=lambda wanted: checked()(wanted),
        fingerprint=lambda: tensors().fingerprint,
        stop_ids=_stop_ids(folder.json(GENERATION) if folder.has(GENERATION) else settings, model),
        files=None if folder.on_hub else lambda: folder.files(tensors()),
    )


def _stop_ids(settings: Settings, model: ModelConfig) -> tuple[int, ...]:
    """Chat models often end on several tokens, of which the tokenizer names only one."""
    ends = settings.get("eos_token_id")
    listed = ends if isinstance(ends, list) else [ends]
    return tuple(end for end in listed if isinstance(end, int) and 0 <= end < (model.vocab_size or 0))


def _reader(tensors: Tensors, architecture: Architecture) -> Callable[[Abstract], Params]:
    model, names, ignored, prefixes = architecture
    in_use = {}
    for usual, others in prefixes.items():
        held = (prefix for prefix in (usual, *others) if any(name.startswith(prefix) for name in tensors.shapes))
        in_use[usual] = next(held, usual)
    names = with_prefixes(names, in_use)

    embed, head = weight_name(names, "embed"), weight_name(names, "head")
    trunk, _, bare = embed.partition(".")
    if bare in tensors.shapes:  # saved without a head, as the first GPT-2 models were
        names, embed = with_prefixes(names, {f"{trunk}.": ""}), bare
    if model.tie_embeddings and tensors.shapes.keys() >= {embed, head}:
        if not np.array_equal(tensors[embed], tensors[head]):
            raise UserError(f"{head} in {tensors.where} differs from {embed}: set tie_word_embeddings to false.")
        ignored += f"|^{head}$"
    elif model.tie_embeddings and head in tensors.shapes:  # of two tied names, some writers keep the head's
        names = names | {"embed": names["head"]}
    return reader(tensors, links(names, specs(Decoder(model))), ignored)
