"""Conversations: OpenAI's `messages` and ShareGPT's `conversations`, with text or typed parts."""

from collections.abc import Collection
from typing import Any

from lmc.data.example import Example
from lmc.data.formats import FormatContext, detected, is_chat
from lmc.data.formats._media import listed_media, listed_turns, part_kind
from lmc.data.media.files import KINDS
from lmc.data.records import BadRecord, Fields, text_of
from lmc.data.templates import Turn

OTHER_ROLES = {"human": "user", "gpt": "assistant"}
# Fields of a turn with which other trainers change what is trained, so that passing over them would mislead.
ASIDE_FIELDS = ("tool_calls", "function_call", "reasoning_content", "thinking")
WEIGHT_FIELDS = ("weight", "loss", "train", "training")


def _is_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) for turn in value)


def _megatron_turns(fields: Fields) -> Any:
    return next(filter(_is_turns, map(fields.get, ("texts", "context"))), None)


@detected("chat", 0, lambda fields: is_chat(fields) or _megatron_turns(fields))
def chat(fields: Fields, context: FormatContext) -> Example:
    if not context.media_kinds:  # To a model of text, these are columns like any other.
        fields = fields | {"img": None, "speech": None}
    listed = listed_turns(fields) if is_chat(fields) else _megatron_turns(fields)
    system = fields.get("system", None if is_chat(fields) else context.question_system)
    if isinstance(listed, dict) and all(isinstance(column, list) for column in listed.values()):  # as TFDS stores them
        listed = [dict(zip(listed, row, strict=True)) for row in zip(*listed.values(), strict=False)]
    if not _is_turns(listed):
        raise BadRecord(
            "a chat needs a list of turns in 'conversations' or 'messages', or a 'question' and an 'answer'; "
            f"it has {list(fields)[:10]}. For other records, give --data.field_map or --data.format"
        )
    if "user" in listed[0] and not is_chat(fields):  # pairs, as in The Cauldron
        listed = [{"role": role, "content": text_of(pair, role)} for pair in listed for role in ("user", "assistant")]
        system = None
    turns = [_turn(turn, number, context.media_kinds) for number, turn in enumerate(listed, 1)]
    return context.chat(turns, listed_media(fields), system=system)


def _turn(turn: Fields, number: int, media_kinds: Collection[str]) -> Turn:
    """A part that is a medium becomes a tag in the text."""
    role_field, text_field = ("from", "value") if "from" in turn else ("role", "content")
    role = text_of(turn, role_field).strip().lower()
    role = OTHER_ROLES.get(role, role)
    for name in filter(turn.get, ASIDE_FIELDS):
        raise BadRecord(f"turn {number} has the field {name!r}: write that into its text")
    for name in WEIGHT_FIELDS:
        if role == "assistant" and turn.get(name) not in (None, 1):
            raise BadRecord(f"turn {number} sets {name!r}, but every answer is trained alike")
    parts = turn.get(text_field)
    if not (isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
        return Turn(role, text_of(turn, text_field))
    kinds = [part_kind(part) for part in parts]
    for kind in set(kinds) & set(KINDS):
        if role == "assistant":
            raise BadRecord("an answer holds a medium, but a model writes only text")
        if kind not in media_kinds:
            raise BadRecord(f"turn {number} has {kind}, which the model does not read")
    texts = (f"<{kind}>" if kind in KINDS else text_of(part, "text") for kind, part in zip(kinds, parts, strict=True))
    return Turn(role, "".join(texts))
