"""Hugging Face models in and out, with no PyTorch."""

from collections.abc import Callable
from functools import cache

import numpy as np

from lmc.config import AdapterConfig, ModelConfig
from lmc.data.tokenizers import load_tokenizer
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import Params, specs
from lmc.weights.huggingface.families import Family, read_config
from lmc.weights.huggingface.files import CONFIG, Folder, Tensors
from lmc.weights.huggingface.settings import Settings
from lmc.weights.huggingface.tables import counterpart, links, reader, renamed
from lmc.weights.source import Abstract, Source


def open_pretrained(ref: str, base: str | None = None) -> Source:
    """A folder or hub name: a transformers model, a PEFT adapter (whose base may have moved), or an export of ours."""
    folder = Folder(ref)
    settings = folder.json(CONFIG)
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
    )


def _reader(tensors: Tensors, family: Family, settings: Settings, model: ModelConfig) -> Callable[[Abstract], Params]:
    table, ignored = family.table(model), [family.ignored]
    embed, head = (f"{entry.name}.weight" for part in ("embed", "head") if (entry := counterpart(table, part)))
    trunk, _, bare = embed.partition(".")
    if bare in tensors.shapes:  # saved without a head, as the first GPT-2 models were
        table, embed = renamed(table, lambda name: name.removeprefix(f"{trunk}.")), bare
    if model.tie_embeddings and tensors.shapes.keys() >= {embed, head}:
        if not np.array_equal(tensors[embed], tensors[head]):
            raise UserError(f"{head} in {tensors.where} differs from {embed}: set tie_word_embeddings to false.")
        ignored.append(f"^{head}$")
    if settings.get("num_nextn_predict_layers"):  # DeepSeek-V3's extra layer only drafts tokens
        ignored.append(rf"^model\.layers\.{model.layers}\.")
    return reader(tensors, links(table, specs(Decoder(model))), "|".join(ignored))
