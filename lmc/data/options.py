"""Picks from `DataConfig` the few values that each stage needs, and refuses options that would change nothing."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lmc import plugins
from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.cache import DiskCache
from lmc.data.formats import FormatContext
from lmc.data.listing import is_listed, is_one_file
from lmc.data.media.files import KINDS, Limits
from lmc.data.media.slots import SlotLayout
from lmc.data.sources.opening import SourceOpener
from lmc.data.sources.splits import WINDOWED, DataSource
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError

T = TypeVar("T")


def picked(stage: Callable[..., T], config: DataConfig, **others: Any) -> T:
    """A stage's values: the `others`, and for each of its remaining fields the option of that name."""
    names = inspect.signature(stage).parameters.keys() - others.keys()
    return stage(**{name: getattr(config, name) for name in names}, **others)


def source_opener(
    config: DataConfig, cache: DiskCache, media_kinds: Sequence[str] = (), *, whole_file: bool = False
) -> SourceOpener:
    return picked(SourceOpener, config, cache=cache, media_kinds=media_kinds, whole_file=whole_file, holds_out=True)


def format_context(
    config: DataConfig, model: ModelConfig, tokenizer: Tokenizer, *, asking: bool, pairs: bool = False
) -> FormatContext:
    """The format that is named is looked for only at its first use, so a typed prompt needs no plug-in."""
    known = config.format and config.format in plugins.names("format")
    options = config.options_of("format", str(config.format)) if known else None
    kinds = list(model.slot_tokens)
    return picked(
        FormatContext, config, tokenizer=tokenizer, asking=asking, pairs=pairs, options=options, media_kinds=kinds
    )


def slot_layout(config: DataConfig, model: ModelConfig) -> SlotLayout:
    slots = {kind: getattr(config, f"{kind}_slots") for kind in KINDS if kind in model.slot_tokens}
    most = {kind: count for kind, count in slots.items() if count}
    return SlotLayout(model, picked(Limits, config), most, config.prompt_format)


def check_options(config: DataConfig, sources: Sequence[DataSource], training: bool, media: Sequence[str]) -> None:
    """Refuse options that would change nothing. Evaluation passes over those that a run's own data needed."""
    splits = [split for source in sources for split in source.splits.values()]
    kinds, records = {split.kind for split in splits}, [split for split in splits if split.kind != "text"]
    if config.format and records:  # Plain text is scored without the plug-in.
        plugins.require("format", config.format)
    data_sets = {source.dataset for source in sources if not os.path.isfile(source.path)}
    needs: dict[str, tuple[Any, str]] = {"eval_stride": (kinds & set(WINDOWED), "text or documents")}
    if training:
        windows = kinds <= ({"text"} if config.packing_buffer else set(WINDOWED))
        held_out = config.holdout != "hash" or any(split.held_out for split in records)
        hub = [source.path for source in sources if source.dataset == "hf" and not is_listed(source.path)]
        named = not all(map(os.path.isfile, hub))
        texts = [source.path for source in sources if source.dataset == "text"]
        of_documents = config.documents and "documents" in kinds and not all(map(is_one_file, texts))
        streams = any(source.dataset == "hf" for source in sources) or any(split.stream for split in splits)
        needs |= {
            "documents": (of_documents, "data.dataset text, and a folder or a pattern"),
            "mixture": (not config.path, "an empty data.path"),
            "subset": (named, "data.dataset hf, and a hub name or a folder"),
            "splits": (data_sets & {"hf", "tfds"}, "data.dataset hf or tfds, and a name or a folder"),
            "streaming": (streams, "data.dataset hf, an address or a pattern"),
            "stream_buffer": (config.streaming, "data.streaming"),
            "stream_lanes": (config.streaming, "data.streaming"),
            "holdout": (held_out, "records, such as JSON Lines, and no validation split"),
            "text_field": ("documents" in kinds, "documents, such as JSON Lines"),
            "task_templates": ("tasks" in kinds, "data.dataset tasks"),
            "field_map": (kinds & {"documents", "chat"}, "records other than tasks"),
            "context": (windows, "windows of text or of unpacked documents"),
            "media_root": (media and any(source.dataset != "mock" for source in sources), "media files"),
        }
        needs |= dict.fromkeys(["format", "skip_bad", "packing_buffer"], (records, "records, such as JSON Lines"))
        needs |= dict.fromkeys(["prompt_format", "question_system"], ("chat" in kinds, "chats or questions"))
        decoding = ["caption_prompts", "max_pixels", "max_seconds"]
        needs |= dict.fromkeys(decoding, (media and "chat" in kinds, "a model and records with media"))
        needs |= {f"{kind}_slots": (kind in media, f"a model that reads {kind}") for kind in KINDS}
    for name, (met, need) in needs.items():
        if not met and getattr(config, name) != DataConfig.model_fields[name].default:
            raise UserError(f"data.{name} does not apply to this data: it needs {need}")


def check_prompt_format(prompt_format: str | None, *, has_chats: bool) -> None:
    """Whether records are chats is known only once they have been read."""
    if prompt_format and (prompt_format == "none") == has_chats:
        raise UserError(
            f"data.prompt_format {prompt_format} does not apply to this data. Chats need a layout, and a "
            "prompt and completion get none: to make them a chat, give --data.field_map instruction=prompt"
        )
