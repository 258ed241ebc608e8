"""Media in prompts for generation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmc.batch import Batch
from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.chat import is_chat
from lmc.data.media.expansion import Item, slots_used
from lmc.data.media.rows import MediaData
from lmc.data.media.samples import KINDS, Sample, listed_media, read_sample
from lmc.data.media.slots import SlotFiller
from lmc.data.prompts import Prompt, record_prompt
from lmc.data.records import BadRecord, Record
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError


class TooLong(BadRecord):
    def __init__(self, tokens: int, most: int) -> None:
        super().__init__(f"it makes {tokens:,} tokens, but the model reads {most:,} at most")


class PromptMedia(NamedTuple):
    """What `Prompt.media` holds. The files are decoded only when the prompt's batch is made."""

    items: Sequence[Item]
    filler: SlotFiller
    slots: Mapping[str, int]


class Prompter:
    """Records as prompts for a model, which may read media. Prompts are laid out exactly as in training."""

    def __init__(self, model: ModelConfig, config: DataConfig, tokenizer: Tokenizer) -> None:
        self.model, self.config, self.tokenizer = model, config, tokenizer
        self.media, self.length = MediaData(model, config, tokenizer), model.max_positions or config.length

    def prompt(self, record: Record, root: Path) -> Prompt:
        """Any record that `record_prompt` takes, or one with media, whose paths start from `root`."""
        try:
            fields = record.fields
            if "taskname" not in fields and (listed_media(fields) or (is_chat(fields) and self.model.slot_tokens)):
                return self.ask(read_sample(fields, self.config, self.model.slot_tokens), root, record.where)
        except UserError as error:
            raise UserError(f"{record.where}: {error}") from None
        return record_prompt(record, self.tokenizer, self.config)

    def ask(self, sample: Sample, root: Path, where: str) -> Prompt:
        expander, length = self.media.expander, self.length
        tokens, _, items = expander.expand(sample.question, root, where, length, self.media.limits, prompt=True)
        if len(tokens) > length:
            raise TooLong(len(tokens), length)
        ends = [self.tokenizer.specials[token] for token in self.tokenizer.special_pattern.findall(expander.layout.end)]
        stops = [token for token in dict.fromkeys([self.tokenizer.eos_id, *ends]) if token is not None]
        media = PromptMedia(items, self.media.filler, slots_used(items)) if items else None
        return Prompt(tokens.tolist(), stops, media)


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
    filler: SlotFiller = own[0].filler
    return filler.fill(batch._replace(media=rows), slots)
