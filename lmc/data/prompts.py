"""Records as prompts for generation, laid out exactly as in training."""

from typing import Any, NamedTuple

from lmc.config.data import DataConfig
from lmc.data.chat import chat_format, is_chat, read_turns
from lmc.data.records import BadRecord, Record, text_of
from lmc.data.tasks import encode_task, template_of
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError


class Prompt(NamedTuple):
    ids: list[int]
    stop_ids: list[int]  # the tokens that end a reply
    media: Any = None  # a `PromptMedia`, if features take the place of some ids


def record_prompt(record: Record | dict[str, Any], tokenizer: Tokenizer, config: DataConfig) -> Prompt:
    """The prompt of a chat or a task, without its final answer, or of a record with a `prompt` or text field."""
    if isinstance(record, dict):
        record = Record("The prompt", record)
    try:
        fields = record.fields
        stops = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
        if is_chat(fields):
            turns, layout = read_turns(fields), chat_format(tokenizer, config.prompt_format)
            turns = turns[:-1] if turns[-1].role == "assistant" else turns
            if not turns:
                raise BadRecord("nothing comes before the answer")
            stops += [tokenizer.specials[token] for token in tokenizer.special_pattern.findall(layout.end)]
            ids = layout.start_ids + tokenizer.encode_pieces(layout.render(turns, prompt=True))[0].tolist()
        elif "taskname" in fields:
            task = template_of(fields, config.task_templates)
            ids = tokenizer.start_ids + encode_task(fields, task, tokenizer, config.length, None)[0].tolist()
        else:
            name = config.text_field if config.text_field in fields and "prompt" not in fields else "prompt"
            ids = tokenizer.start_ids + tokenizer.encode(text_of(fields, name))
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None
    return Prompt(ids, list(dict.fromkeys(stops)))
