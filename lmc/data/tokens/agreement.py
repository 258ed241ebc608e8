"""Tokens were made before the run, so its tokenizer and options have to agree with what made them."""

import os
from collections.abc import Sequence
from typing import Any

from lmc.config.data import DataConfig
from lmc.data.sources.splits import DataSource
from lmc.data.templates import template_name
from lmc.data.tokenizers import Tokenizer
from lmc.data.tokens.manifest import APPLIED, Manifest, applied_options, stored_tokenizer
from lmc.errors import UserError


def _manifests(sources: Sequence[DataSource]) -> dict[str, Manifest | None]:
    """Of each source of tokens. Other tools' files have none."""
    return {
        source.path: split.stored.manifest for source in sources for split in source.splits.values() if split.stored
    }


def own_tokenizer(config: DataConfig, sources: Sequence[DataSource]) -> Tokenizer | None:
    """The one that shards carry, unless another is named. None if it is for `data.tokenizer` to say."""
    manifests, name = _manifests(sources), applied_options(config).get("tokenizer")
    for folder, manifest in manifests.items():
        if manifest and (name is None or (name == manifest.options.get("tokenizer") and not _is_folder(config))):
            return stored_tokenizer(folder, manifest.tokenizer)
    if manifests and (name in (None, "char") or config.bpe_size):
        raise UserError(
            f"{next(iter(manifests))} holds token ids, from which no tokenizer can be made. Name the one that made "
            "them, as in --tokenizer openai-community/gpt2. nanoGPT's meta.pkl is a pickle, which is never read: for "
            "its characters, train on the text with --tokenizer char"
        )
    return None


def _is_folder(config: DataConfig) -> bool:
    return os.path.isdir(os.path.expanduser(config.tokenizer or ""))


def check_tokenizer(config: DataConfig, sources: Sequence[DataSource], tokenizer: Tokenizer) -> None:
    """The run's tokenizer may have more tokens than the shards', but must read their ids and lay chats out alike."""
    formats = set()
    for folder, manifest in _manifests(sources).items():
        if manifest and manifest.tokenizer != tokenizer.fingerprint:
            theirs = stored_tokenizer(folder, manifest.tokenizer)
            ids = range(theirs.vocab_size)
            same = tokenizer.vocab_size >= len(ids) and tokenizer.decode(ids) == theirs.decode(ids)
            if not same or (manifest.prompt_format == "template" and tokenizer.chat_template != theirs.chat_template):
                made = {name: manifest.options.get(name) for name in ("tokenizer", "special_tokens")}
                raise UserError(
                    f"{folder} was prepared with another {'chat template' if same else 'tokenizer'} "
                    f"({' '.join(str(x) for x in made.values() if x) or theirs.unit}, of {len(ids):,} tokens) than "
                    f"this run's, of {tokenizer.vocab_size:,}. Leave --tokenizer out, or prepare the data with this one"
                )
        if manifest and manifest.prompt_format:
            raw = [split for source in sources for split in source.splits.values() if not split.stored]
            if config.prompt_format not in (None, "none") or any(split.kind == "chat" for split in raw):
                formats.add(template_name(tokenizer, config.prompt_format))
            formats.add(manifest.prompt_format)
            if len(formats) > 1:
                raise UserError(
                    f"The chats in {folder} were prepared with data.prompt_format {manifest.prompt_format}, but the "
                    f"run also has {min(formats - {manifest.prompt_format})}. Give it the one, or prepare them again"
                )


def without_applied(config: DataConfig, sources: Sequence[DataSource]) -> DataConfig:
    """The options that are left to take effect. Those that made the shards may be given again, as by a recipe."""
    manifests, given = _manifests(sources), applied_options(config)
    foreign = [source for source in sources if source.dataset == "tokens" and not manifests[source.path]]
    if config.token_dtype and not foreign:
        raise UserError("data.token_dtype does not apply to this data: it needs another tool's files of tokens")
    if config.join_documents and not any(split.kind == "text" for own in foreign for split in own.splits.values()):
        raise UserError("data.join_documents does not apply to this data: it needs files of tokens with no index")
    only_tokens, done = all(source.dataset == "tokens" for source in sources), dict[str, Any]()
    if any(manifests.values()):
        done["skip_bad"] = 0
    for name in sorted(given.keys() - {"tokenizer", "special_tokens", "skip_other_files"}) if manifests else ():
        unlike = {}
        for folder, manifest in manifests.items():
            if (manifest.options if manifest else {"holdout": "tail"}).get(name) != given[name]:
                unlike[folder] = manifest
        if len(unlike) < len(manifests) and name in APPLIED:
            done[name] = DataConfig.model_fields[name].default
        elif unlike and only_tokens:
            raise UserError(
                f"data.{name} acts before there are tokens, and {min(unlike)} was made without this value. "
                "Leave it out, or give it to lmc prepare"
            )
    return config.model_copy(update=done)
