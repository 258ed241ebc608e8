"""Records as prompts for generation, laid out exactly as in training."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lmc.batch import Batch
from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.encode import ExampleEncoder
from lmc.data.example import Example, Span
from lmc.data.formats import TYPED, Kind, kind_of
from lmc.data.formats._media import listed_media
from lmc.data.media.files import ANYWHERE, KINDS, MediaRoot, PlacedMedium
from lmc.data.media.slots import slots_used
from lmc.data.options import format_context, slot_layout
from lmc.data.records import Fields, Record
from lmc.data.rows.collate import Collator
from lmc.data.rows.order import Undecoded
from lmc.data.templates import stop_ids
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError


class PromptMedia(NamedTuple):
    """The files are decoded only when the prompt's batch is made."""

    items: Sequence[PlacedMedium]
    collator: Collator
    slots: Mapping[str, int]


class Prompt(NamedTuple):
    ids: list[int]
    stop_ids: list[int]  # the tokens that end a reply
    media: PromptMedia | None = None  # if features take the place of some ids


def typed_record(text: str, chat: bool, system: str | None = None) -> Fields:
    """Text to continue or, with `chat`, a user's turn to answer."""
    fields = {"messages": [{"role": "user", "content": text}], "system": system} if chat else {"prompt": text}
    return {TYPED: True, **fields}


class Prompter:
    def __init__(self, model: ModelConfig, config: DataConfig, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.skip_bad = tokenizer, config.skip_bad
        self.length, self._row_length = model.max_positions or config.length, config.length
        self._context = format_context(config, model, tokenizer, asking=True)
        self._encoder = ExampleEncoder(tokenizer, slot_layout(config, model))
        self.collator = Collator(self._encoder.layout, config.workers, 0)

    def prompt(self, record: Record, root: MediaRoot = ANYWHERE) -> Prompt:
        """Any record without its last answer, or one with a `prompt` or text field. Its paths start from `root`."""
        try:
            fields = record.fields
            kind = kind_of(fields, "prompt", self._context.text_field)
            kind = "chat" if kind == "documents" and listed_media(fields) else kind
            return self.encode(self.example(fields, kind), root, record.where)
        except UserError as error:
            raise UserError(f"{record.where}: {error}") from None

    def example(self, fields: Fields, kind: Kind) -> Example:
        """The spans before the record's answer, which becomes the reference if there is no other."""
        example, _ = self._context.example(fields, kind)
        spans, answer = list(example.spans), ""
        end = Span(self.tokenizer.template_tokens.get("eos_token", ""), trained=True)
        while any(span.trained for span in spans) and not spans[-1].trained:
            spans.pop()
        while spans and spans[-1].trained:
            span = spans.pop()
            answer = ("" if span == end else span.text) + answer
        return example._replace(spans=spans, references=example.references or [answer] * bool(answer.strip()))

    def encode(self, example: Example, root: MediaRoot, where: str) -> Prompt:
        """An expendable span is cut as in training, to fit a row. The result may still be too long for the model."""
        limit = self._row_length if any(span.expendable for span in example.spans) else self.length
        slots = self._encoder.layout.most_slots
        tokens, _, items, _ = self._encoder.encode(example, limit, slots, root, where, whole=True)
        media = PromptMedia(items, self.collator, slots_used(items)) if items else None
        return Prompt(tokens.tolist(), list(example.stop_ids or stop_ids(self.tokenizer)), media)


def with_equal_slots(prompts: Sequence[Prompt]) -> list[Prompt]:
    """The same prompts, each with as many slots as any needs, so that their batches share a compilation."""
    slots = {kind: max((prompt.media.slots[kind] for prompt in prompts if prompt.media), default=0) for kind in KINDS}
    return [prompt._replace(media=prompt.media._replace(slots=slots)) if prompt.media else prompt for prompt in prompts]


def with_media(batch: Batch, prompts: Sequence[Prompt]) -> Batch:
    """A batch of these prompts, each ending in the last column, with their media decoded."""
    own = {row: prompt.media for row, prompt in enumerate(with_equal_slots(prompts)) if prompt.media}
    if not own:
        return batch
    width, (_, collator, slots) = batch.tokens.shape[1], next(iter(own.values()))
    placed = [(row, item.moved(width - len(prompts[row].ids))) for row, media in own.items() for item in media.items]
    return collator.collate(Undecoded(batch, placed), {kind: count for kind, count in slots.items() if count})
