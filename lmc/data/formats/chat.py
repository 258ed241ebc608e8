"""Conversations: OpenAI's `messages` and ShareGPT's `conversations`."""

from lmc.data.example import Example
from lmc.data.formats import FormatContext, detected, is_chat
from lmc.data.formats._chats import ANSWERS, DETAILS, OUTPUTS, REQUESTS, answer_of, chat_of, in_turn
from lmc.data.formats._media import listed_turns
from lmc.data.formats._turns import ROLE_FIELDS, as_turns, role_of
from lmc.data.formats.instructions import instructions
from lmc.data.records import BadRecord, Fields, given_name, has, text_of

PAIRS = {"assistant": ("user", "human"), "output": ("input", "instruction")}  # an answer's name, and its question's


def _megatron_turns(fields: Fields) -> list[Fields] | None:
    """Among them are The Cauldron's pairs. A list of passages is no list of turns."""
    listed = (as_turns(fields.get(name)) for name in ("texts", "context"))
    return next((turns for turns in listed if turns and turns[0].keys() & {"user", "role", "from"}), None)


@detected("chat", 5, lambda fields: is_chat(fields) or _megatron_turns(fields))
def chat(fields: Fields, context: FormatContext) -> Example:
    listed = listed_turns(fields)
    if isinstance(listed, list) and listed and all(isinstance(text, str) for text in listed):  # as LIMA has them
        listed = in_turn(listed)
    turns = _megatron_turns(fields) if listed is None else as_turns(listed)
    if turns is None and listed is not None:
        raise BadRecord(f"its turns must be a list of JSON objects, not {listed!r:.80}")
    if turns is None and context.asking and has(fields, *REQUESTS, *DETAILS):
        return instructions(fields, context)
    if turns is None:
        raise BadRecord(
            "a chat needs a list of turns in 'conversations' or 'messages', or else a pair such as 'question' and "
            f"'answer', 'instruction' and 'output', or 'prompt' and 'completion'; it has {list(fields)[:10]}. "
            "For other records, give --data.field_map or --data.format"
        )
    if not context.media_kinds:  # To a model of text, these are columns like any other.
        fields = fields | {"img": None, "speech": None}
    system, references = context.question_system if listed is None else "", list[str]()
    if not has(turns[0], *ROLE_FIELDS) and turns[0].keys() & PAIRS.keys():
        turns, system = [turn for pair in turns for turn in _of_pair(pair)], ""
    if has(fields, *OUTPUTS, *ANSWERS) and role_of(turns[-1]) not in ("assistant", "call"):
        answer, references = answer_of(fields)
        turns = [*turns, *answer]
    return chat_of(fields, turns, context, system=system, references=references)


def _of_pair(pair: Fields) -> list[Fields]:
    """A question and its answer in one object, as The Cauldron, ms-swift and XTuner list them."""
    answer = "output" if "output" in pair else "assistant"
    question = given_name(pair, *PAIRS[answer]) or PAIRS[answer][0]
    system = [{"role": "system", "content": pair["system"]}] if has(pair, "system") else []
    return system + in_turn([text_of(pair, question), text_of(pair, answer)])
