"""Opening a folder or a hub name as a model: one of transformers, a PEFT adapter, or an export of ours."""

import dataclasses
from collections.abc import Callable
from functools import cache

import numpy as np

from lmc.config import AdapterConfig, Config, ModelConfig
from lmc.config.migration import check_version
from lmc.data.tokenizers import load_tokenizer
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import Params, specs
from lmc.weights.huggingface import llava
from lmc.weights.huggingface.base_names import full_name
from lmc.weights.huggingface.config_json import Settings, reading
from lmc.weights.huggingface.encoders import read_preprocessor
from lmc.weights.huggingface.families import Family, read_config
from lmc.weights.huggingface.files import ADAPTER_CONFIG, CONFIG, GENERATION, NOTES, Folder, Tensors
from lmc.weights.huggingface.native import MODEL_TYPE, open_native
from lmc.weights.huggingface.peft_import import open_peft
from lmc.weights.huggingface.tables import counterpart, links, reader, renamed
from lmc.weights.source import Abstract, Source


def open_pretrained(ref: str, moved: str | None, open_base: Callable[[str], Source]) -> Source:
    """A PEFT adapter cannot be read without its base, which may have `moved`."""
    folder = Folder(ref)
    prompting = _read_prompting(folder) if folder.has(NOTES) else {}
    if folder.has(ADAPTER_CONFIG):
        source = open_peft(folder, moved, open_base)
    elif (settings := folder.json(CONFIG)).get("model_type") == MODEL_TYPE:
        source = open_native(folder, settings)
    else:
        source = _open_transformers(folder, settings)
    checkpoint = folder.json(NOTES).get("checkpoint") if folder.has(NOTES) else None
    return dataclasses.replace(source, prompting=prompting, checkpoint=checkpoint)


def kept_base_of(export: str) -> str | None:
    """The copy of its base that the run keeps, from which this local folder was exported."""
    folder = Folder(export)
    kept = folder.json(NOTES).get("kept_base") if folder.has(NOTES) else None
    return full_name(kept, folder.path) if isinstance(kept, str) else None


def _read_prompting(folder: Folder) -> Settings:
    """The data options with which an export of ours lays its prompts out."""
    where = f"{folder.name}/{NOTES}"
    prompting: Settings = check_version(folder.json(NOTES), where).get("data", {})
    with reading(f"{where} is damaged. Its data"):
        if unknown := prompting.keys() - {"dataset", "prompt_format", "task_templates", "length"}:
            raise UserError(f"{min(unknown)} has no place there.")
        Config().data.replace(prompting)
    return prompting


def _open_transformers(folder: Folder, settings: Settings) -> Source:
    if settings.get("model_type") in llava.MODEL_TYPES:
        family, model = llava.read_whole(settings, read_preprocessor(folder), folder.name)
    else:
        family, model = read_config(settings, folder.name)
    tensors = cache(lambda: Tensors(folder))
    checked = cache(lambda: _reader(tensors(), family, settings, model))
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


def _reader(tensors: Tensors, family: Family, settings: Settings, model: ModelConfig) -> Callable[[Abstract], Params]:
    table, ignored = llava.respelt(family.table(model), tensors.shapes), [family.ignored]
    embed, head = (f"{entry.name}.weight" for part in ("embed", "head") if (entry := counterpart(table, part)))
    trunk, _, bare = embed.partition(".")
    if bare in tensors.shapes:  # saved without a head, as the first GPT-2 models were
        table, embed = renamed(table, lambda name: name.removeprefix(f"{trunk}.")), bare
    if model.tie_embeddings and tensors.shapes.keys() >= {embed, head}:
        if not np.array_equal(tensors[embed], tensors[head]):
            raise UserError(f"{head} in {tensors.where} differs from {embed}: set tie_word_embeddings to false.")
        ignored.append(f"^{head}$")
    elif model.tie_embeddings and head in tensors.shapes:  # of two tied names, some writers keep the head's
        table = renamed(table, lambda name: head.removesuffix(".weight") if f"{name}.weight" == embed else name)
    if settings.get("num_nextn_predict_layers"):  # DeepSeek-V3's extra layer only drafts tokens
        ignored.append(rf"^model\.layers\.{model.layers}\.")
    return reader(tensors, links(table, specs(Decoder(model))), "|".join(ignored))
