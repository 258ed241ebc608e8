"""Opening a folder or a hub name as a model: one of transformers, a PEFT adapter, or an export of ours."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import numpy as np

from lmc.config import AdapterConfig
from lmc.data.tokenizers import load_tokenizer
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import Params, specs
from lmc.weights.huggingface.auxiliary_configs import read_inherited
from lmc.weights.huggingface.config_json import Settings
from lmc.weights.huggingface.export_notes import read_prompting, with_noted_options
from lmc.weights.huggingface.family import Architecture, read_config
from lmc.weights.huggingface.files import ADAPTER_CONFIG, NOTES, Folder
from lmc.weights.huggingface.native import MODEL_TYPE, open_native
from lmc.weights.huggingface.peft.reading import open_peft
from lmc.weights.huggingface.safetensors_io import Tensors
from lmc.weights.huggingface.weight_names import links, reader, weight_name, with_prefixes
from lmc.weights.source import Abstract, Source

log = logging.getLogger(__name__)


def open_pretrained(ref: str, moved: str | None, open_base: Callable[[str], Source]) -> Source:
    """A PEFT adapter cannot be read without its base, which may have `moved`."""
    folder = Folder(ref)
    prompting = read_prompting(folder)
    if folder.has(ADAPTER_CONFIG):
        source = open_peft(folder, moved, open_base)
    else:
        settings = folder.settings()
        source = (open_native if settings.get("model_type") == MODEL_TYPE else _open_transformers)(folder, settings)
    return dataclasses.replace(
        source,
        model=with_noted_options(source.model, folder),
        prompting=prompting,
        inherited=read_inherited(folder),
        checkpoint=folder.optional(NOTES).get("checkpoint"),
    )


def _open_transformers(folder: Folder, settings: Settings) -> Source:
    found, tensors = read_config(settings, folder.name), cache(lambda: Tensors(folder))
    stored = cache(lambda: _as_stored(found, tensors()))

    @cache
    def checked() -> Callable[[Abstract], Params]:
        if stored().model != model:
            raise UserError(f"{folder.name} has now been fetched, and its head is not tied. Run the command again.")
        return reader(tensors(), links(stored().names, specs(Decoder(model))), stored().ignored)

    # The hub's weights wait until they are needed, which for `lmc plan` is never.
    look = found.model.tie_embeddings and (folder.has_weights() or _has_own_head(folder, found))
    model = stored().model if look else found.model
    if not folder.on_hub:
        checked()
    return Source(
        name=folder.name,
        model=model,
        adapter=AdapterConfig(),
        tokenizer=load_tokenizer(folder.path),
        read=lambda wanted: checked()(wanted),
        fingerprint=lambda: tensors().fingerprint,
        files=None if folder.on_hub else lambda: folder.files(tensors().paths),
    )


def _has_own_head(folder: Folder, architecture: Architecture) -> bool:
    """Whether a hub model's head begins otherwise than its embedding. Many store a tied head a second time."""
    embed, head = (weight_name(architecture.names, table) for table in ("embed", "head"))
    with suppress(Exception):  # If the hub cannot say now, the weights will when they are fetched.
        return (start := folder.first_bytes(head)) is not None and start != folder.first_bytes(embed)
    return False


def _as_stored(architecture: Architecture, tensors: Tensors) -> Architecture:
    """With the names that these files use. As in transformers, a stored head wins over tie_word_embeddings."""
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
    if head not in tensors.shapes:
        if embed in tensors.shapes and not model.tie_embeddings:  # transformers would draw a head at random
            raise UserError(
                f"{tensors.where} has no {head}. If the embedding is its head, set tie_word_embeddings to true."
            )
    elif model.tie_embeddings and embed not in tensors.shapes:  # of two tied names, some writers keep the head's
        names = names | {"embed": names["head"]}
    elif model.tie_embeddings and np.array_equal(tensors[embed], tensors[head]):
        ignored += f"|^{head}$"
    elif model.tie_embeddings:
        log.warning("%s has tie_word_embeddings, but its %s differs from %s, and is used.", tensors.where, head, embed)
        model = model.replace({"tie_embeddings": False})
    return Architecture(model, names, ignored, prefixes)
