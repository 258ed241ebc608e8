"""An export's lmc.json: what lmc needs of a model that the other libraries' files cannot hold."""

from typing import Any

from lmc.config import Config, ModelConfig
from lmc.config.data import DataConfig
from lmc.config.migration import check_version
from lmc.data.templates import template_name
from lmc.errors import UserError
from lmc.weights.huggingface.base_paths import full_name
from lmc.weights.huggingface.config_json import Options, parsing
from lmc.weights.huggingface.files import NOTES, Folder
from lmc.weights.source import Source

MODEL_OPTIONS = ("video.", "max_positions")  # how their names start
# The options of the data that it may hold, besides the record format's own.
LAYOUT = {"format", "extend_template", "question_system"}
CHATS, TASKS = {"dataset", "prompt_format"}, {"task_templates", "length"}


def prompting_of(source: Source) -> dict[str, Any]:
    """The data options with which `lmc generate` lays prompts out as in training."""
    if source.config is None:
        return dict(source.prompting)
    data, tokenizer = source.config.data, source.tokenizer
    options = data.model_dump(mode="json", include={*LAYOUT, *(data.model_extra or ())}, exclude_defaults=True)
    can_end = tokenizer.eos_id is not None or tokenizer.chat_template  # as every turn of a chat must
    if (data.chats or source.model.slot_tokens) and can_end:
        options |= {"dataset": "chat", "prompt_format": template_name(tokenizer, data.prompt_format)}
    if data.task_templates:
        options |= data.model_dump(mode="json", include=TASKS)
    return options


def read_prompting(folder: Folder) -> dict[str, Any]:
    where = f"{folder.name}/{NOTES}"
    prompting: dict[str, Any] = check_version(folder.optional(NOTES), where).get("data", {})
    with parsing(f"{where} is damaged. Its data"):
        if strays := (prompting.keys() - LAYOUT - CHATS - TASKS) & DataConfig.model_fields.keys():
            raise UserError(f"{min(strays)} has no place there.")
        Config().data.replace(prompting)
    return prompting


def noted_options(model: ModelConfig, base: ModelConfig | None) -> Options:
    """The model's options to note: those that a PEFT adapter's `base`, or else config.json, would not give back."""
    theirs = (base or ModelConfig(max_positions=model.max_positions)).flat()
    return {
        name: value for name, value in model.flat().items() if name.startswith(MODEL_OPTIONS) and value != theirs[name]
    }


def with_noted_options(model: ModelConfig, folder: Folder) -> ModelConfig:
    options = folder.optional(NOTES).get("model", {})
    with parsing(f"{folder.name}/{NOTES} is damaged. Its model"):
        for name, value in options.items():
            wrong_context = name == "max_positions" and (model.positions == "learned" or not value)
            if wrong_context or not name.startswith(MODEL_OPTIONS):
                raise UserError(f"{name} has no place there.")
        return model.replace(options) if options else model


def kept_base_of(export: str) -> str | None:
    """For an adapter's export in a local folder: where its run keeps a copy of the base."""
    folder = Folder(export)
    kept = folder.optional(NOTES).get("kept_base")
    return full_name(kept, folder.path) if isinstance(kept, str) else None
