"""Records as prompts for generation, laid out exactly as in training."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lmc.batch import Batch
from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.encode import ExampleEncoder
from lmc.data.example import Example, Span
from lmc.data.formats import TYPED, SplitKind, detect, kind_of
from lmc.data.formats._chats import CHAT_FIELDS, DETAILS, REQUESTS
from lmc.data.formats._media import listed_media
from lmc.data.media.files import ANYWHERE, KINDS, MediaRoot, PlacedMedium
from lmc.data.media.slots import slots_used
from lmc.data.options import format_context, slot_layout
from lmc.data.records import Fields, Record, has
from lmc.data.rows.collate import Collator
from lmc.data.rows.order import Undecoded
from lmc.data.templates import stop_ids
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError


class Prompt(NamedTuple):
    ids: list[int]
    stop_ids: list[int]  # the tokens that end a reply
    media: Sequence[PlacedMedium] = ()  # whose features take the place of some ids
    collator: Collator | None = None  # decodes them, only when the prompt's batch is made
    slots: Mapping[str, int] = dict.fromkeys(KINDS, 0)


def typed_record(text: str, chat: bool, system: str | None = None) -> Fields:
    """Text to continue or, with `chat`, a user's turn to answer."""
    fields = {"messages": [{"role": "user", "content": text}], "system": system} if chat else {"prompt": text}
    return {TYPED: True, **fields}


class Prompter:
    def __init__(self, model: ModelConfig, config: DataConfig, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.skip_bad, self._chats = tokenizer, config.skip_bad, config.chats
        self.length, self._row_length = model.max_positions or config.length, config.length
        self._context = format_context(config, model, tokenizer, asking=True)
        self._encoder = ExampleEncoder(tokenizer, slot_layout(config, model))
        self.collator = Collator(self._encoder.layout, config.workers, 0)

    def prompt(self, record: Record, root: MediaRoot = ANYWHERE) -> Prompt:
        """Any record without its last answer, or one with a `prompt` or text field. Its paths start from `root`."""
        try:
            fields = record.fields
            fitting = detect(fields)
            text_fields = [self._context.text_field] if fitting else ["prompt", self._context.text_field]
            kind = "chat" if self._chats and fitting else kind_of(fields, *text_fields)
            if kind == "documents" and (listed_media(fields) or self._is_request(fields)):
                kind = "chat"
            return self.encode(self.example(fields, kind), root, record.where)
        except UserError as error:
            raise UserError(f"{record.where}: {error}") from None

    def _is_request(self, fields: Fields) -> bool:
        """Whether a record without its answer is a user's turn, and not a text to continue."""
        if "prompt" in fields:
            return any(name in fields for name in CHAT_FIELDS)
        return self._context.text_field not in fields and has(fields, *REQUESTS, *DETAILS)

    def example(self, fields: Fields, kind: SplitKind) -> Example:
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
        tokens, _, media, *_ = self._encoder.encode(example, limit, slots, root, where, whole=True)
        stops = list(example.stop_ids or stop_ids(self.tokenizer))
        return Prompt(tokens.tolist(), stops, media, self.collator if media else None, slots_used(media))


def with_equal_slots(prompts: Sequence[Prompt]) -> list[Prompt]:
    """The same prompts, each with as many slots as any needs, so that their batches share a compilation."""
    slots = {kind: max((prompt.slots[kind] for prompt in prompts), default=0) for kind in KINDS}
    return [prompt._replace(slots=slots) for prompt in prompts]


def with_media(batch: Batch, prompts: Sequence[Prompt]) -> Batch:
    """A batch of these prompts, each ending in the last column, with their media decoded."""
    collator = next((prompt.collator for prompt in prompts if prompt.media), None)
    if collator is None:
        return batch
    width, slots = batch.tokens.shape[1], with_equal_slots(prompts)[0].slots
    placed = [(row, medium.moved(width - len(own.ids))) for row, own in enumerate(prompts) for medium in own.media]
    return collator.collate(Undecoded(batch, placed), {kind: count for kind, count in slots.items() if count})
