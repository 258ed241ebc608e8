"""Conversations: OpenAI's `messages` and ShareGPT's `conversations`."""

from lmc.data.example import Example
from lmc.data.formats import FormatContext, detected, is_chat
from lmc.data.formats._chats import chat_of
from lmc.data.formats._media import listed_turns
from lmc.data.formats._turns import as_turns
from lmc.data.records import BadRecord, Fields, text_of


def _megatron_turns(fields: Fields) -> list[Fields] | None:
    """Among them are The Cauldron's pairs. A list of passages is no list of turns."""
    listed = (as_turns(fields.get(name)) for name in ("texts", "context"))
    return next((turns for turns in listed if turns and turns[0].keys() & {"user", "role", "from"}), None)


@detected("chat", 5, lambda fields: is_chat(fields) or _megatron_turns(fields))
def chat(fields: Fields, context: FormatContext) -> Example:
    turns = as_turns(listed_turns(fields)) if is_chat(fields) else _megatron_turns(fields)
    if turns is None and is_chat(fields):
        raise BadRecord(f"its turns must be a list of JSON objects, not {listed_turns(fields)!r:.80}")
    if turns is None:
        raise BadRecord(
            "a chat needs a list of turns in 'conversations' or 'messages', or else a pair such as 'question' and "
            f"'answer', 'instruction' and 'output', or 'prompt' and 'completion'; it has {list(fields)[:10]}. "
            "For other records, give --data.field_map or --data.format"
        )
    if not context.media_kinds:  # To a model of text, these are columns like any other.
        fields = fields | {"img": None, "speech": None}
    system = "" if is_chat(fields) else context.question_system
    if not turns[0].keys() & {"role", "from"} and "assistant" in turns[0]:
        asker, system = "human" if "human" in turns[0] else "user", ""
        turns = [{"role": role, "content": text_of(pair, role)} for pair in turns for role in (asker, "assistant")]
    return chat_of(fields, turns, context, system=system)
