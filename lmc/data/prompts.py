"""Records as prompts for generation, laid out exactly as in training."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lmc.batch import Batch
from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.chat import chat_format, is_chat, read_turns, stop_ids, unanswered
from lmc.data.media.placeholders import Item, slots_used
from lmc.data.media.roots import ANYWHERE, MediaRoot
from lmc.data.media.rows import MediaData
from lmc.data.media.samples import KINDS, Sample, listed_media, read_sample
from lmc.data.media.slots import SlotFiller
from lmc.data.records import BadRecord, Record, text_of
from lmc.data.tasks import encode_task, template_of
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError


class PromptMedia(NamedTuple):
    """The files are decoded only when the prompt's batch is made."""

    items: Sequence[Item]
    filler: SlotFiller
    slots: Mapping[str, int]


class Prompt(NamedTuple):
    ids: list[int]
    stop_ids: list[int]  # the tokens that end a reply
    media: PromptMedia | None = None  # if features take the place of some ids


class TooLong(BadRecord):
    def __init__(self, tokens: int, most: int) -> None:
        super().__init__(f"it makes {tokens:,} tokens, but the model reads {most:,} at most")


def record_prompt(record: Record, tokenizer: Tokenizer, config: DataConfig) -> Prompt:
    """The prompt of a chat or a task, without its final answer, or of a record with a `prompt` or text field."""
    try:
        fields, start, layout = record.fields, tokenizer.start_ids, None
        if is_chat(fields):
            turns, layout = unanswered(read_turns(fields)), chat_format(tokenizer, config.prompt_format)
            ids = layout.start_ids + tokenizer.encode_pieces(layout.render(turns, prompt=True))[0].tolist()
        elif "taskname" in fields:
            task = template_of(fields, config.task_templates)
            ids = start + encode_task(fields, task, tokenizer, config.length - len(start), None)[0].tolist()
        else:
            name = config.text_field if config.text_field in fields and "prompt" not in fields else "prompt"
            ids = start + tokenizer.encode(text_of(fields, name))
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None
    return Prompt(ids, stop_ids(tokenizer, layout))


class Prompter:
    """Records as prompts for a model, which may read media. Prompts are laid out exactly as in training."""

    def __init__(self, model: ModelConfig, config: DataConfig, tokenizer: Tokenizer) -> None:
        self.model, self.config, self.tokenizer = model, config, tokenizer
        self.media, self.length = MediaData(model, config, tokenizer), model.max_positions or config.length

    def prompt(self, record: Record, root: MediaRoot = ANYWHERE) -> Prompt:
        """Any record that `record_prompt` takes, or one with media, whose paths start from `root`."""
        try:
            fields = record.fields
            if "taskname" not in fields and (listed_media(fields) or (is_chat(fields) and self.model.slot_tokens)):
                return self.ask(read_sample(fields, self.config, self.model.slot_tokens), root, record.where)
        except UserError as error:
            raise UserError(f"{record.where}: {error}") from None
        return record_prompt(record, self.tokenizer, self.config)

    def ask(self, sample: Sample, root: MediaRoot, where: str) -> Prompt:
        expander, length = self.media.expander, self.length
        question = sample._replace(turns=unanswered(sample.turns))
        tokens, _, items = expander.expand(question, root, where, length, self.media.limits, prompt=True)
        if len(tokens) > length:
            raise TooLong(len(tokens), length)
        media = PromptMedia(items, self.media.filler, slots_used(items)) if items else None
        return Prompt(tokens.tolist(), stop_ids(self.tokenizer, expander.layout), media)


def with_equal_slots(prompts: Sequence[Prompt]) -> list[Prompt]:
    """The same prompts, each with as many slots as any needs, so that their batches share a compilation."""
    slots = {kind: max((prompt.media.slots[kind] for prompt in prompts if prompt.media), default=0) for kind in KINDS}
    return [prompt._replace(media=prompt.media._replace(slots=slots)) if prompt.media else prompt for prompt in prompts]


def with_media(batch: Batch, prompts: Sequence[Prompt]) -> Batch:
    """A batch of these prompts, each ending in the last column, with their media decoded."""
    own = [prompt.media for prompt in prompts if prompt.media]
    if not own:
        return batch
    rows, width = np.full(len(prompts), None), batch.tokens.shape[1]
    for row, prompt in enumerate(prompts):
        rows[row] = prompt.media and [item.moved(width - len(prompt.ids)) for item in prompt.media.items]
    slots = {kind: count for kind in KINDS if (count := max(media.slots[kind] for media in own))}
    return own[0].filler.fill(batch._replace(media=rows), slots)
