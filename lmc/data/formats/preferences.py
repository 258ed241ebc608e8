"""A chosen and a rejected answer to one prompt. An objective that takes no pairs trains on the chosen one."""

import os
import re
from typing import Any

from lmc.data.example import Example
from lmc.data.formats import FormatContext, detected, is_chat
from lmc.data.formats._chats import user
from lmc.data.formats._media import listed_turns
from lmc.data.formats._turns import as_turns, read_turns
from lmc.data.formats.completions import completed
from lmc.data.formats.instructions import DETAILS, REQUESTS, request_of
from lmc.data.records import BadRecord, Fields, first_given, has, text_of

CHOSEN = ("chosen", "chosen_response", "response_chosen", "preferred_output")
REJECTED = ("rejected", "rejected_response", "response_rejected", "non_preferred_output")


def _fits(fields: Fields) -> bool:
    return has(fields, *CHOSEN) and any(name in fields for name in REJECTED)


@detected("preferences", 0, _fits)
def preferences(fields: Fields, context: FormatContext) -> Example:
    if isinstance(fields.get("input"), dict):  # OpenAI's holds the messages and the tools.
        fields = fields | fields["input"] | {"input": None}
    chosen = _answer(fields, CHOSEN)
    prompt, shared = _prompt(fields, chosen, context)
    example = completed(fields, prompt, chosen[shared:], context)
    if not context.pairs:
        return example
    rejected = _answer(fields, REJECTED)
    if rejected[:shared] == chosen[:shared]:
        rejected = rejected[shared:]
    if rejected == []:
        raise BadRecord("its rejected conversation ends before any answer")
    other = completed(fields, prompt, rejected, context)
    if (example.question is None) != (other.question is None):
        raise BadRecord("one of its answers is a text and the other a list of turns")
    return example._replace(rejected=other)


def _prompt(fields: Fields, chosen: Any, context: FormatContext) -> tuple[Any, int]:
    """A text or a list of turns, and how much of the start of `chosen` only repeats it."""
    if isinstance(chosen, list) and _role(chosen[0], context) != "assistant":  # It has the prompt too.
        rejected = as_turns(first_given(fields, *REJECTED))
        if not rejected or (context.pairs and _role(rejected[0], context) == "assistant"):
            rejected = chosen
        shared = min(len(os.path.commonprefix([[*map(repr, chosen)], [*map(repr, rejected)]])), len(chosen) - 1)  # noqa: RUF071
        return chosen[:shared], shared
    turns = as_turns(listed_turns(fields) if is_chat(fields) else fields.get("prompt"))
    if turns:
        answered = is_chat(fields) and _role(turns[-1], context) == "assistant"
        return turns[:-1] if answered else turns, 0
    if has(fields, "prompt") and not has(fields, "instruction", *DETAILS):
        return text_of(fields, "prompt"), 0
    if has(fields, *REQUESTS, *DETAILS) or not isinstance(chosen, str):
        return [user(request_of(fields))], 0
    # Two whole texts, as in Anthropic's HH-RLHF. Their prompt is what they share, up to the last speaker's name.
    both = [chosen, str(_answer(fields, REJECTED))]
    common = os.path.commonprefix(both)  # noqa: RUF071
    prompt = re.match(r".*\n\nAssistant:|.*\S(?=\s)|", common, re.DOTALL)
    size = prompt.end() if prompt else 0
    return chosen[:size], size


def _answer(fields: Fields, names: tuple[str, ...]) -> Any:
    """A text, or a list of turns."""
    name = next((name for name in names if has(fields, name)), None)
    if name is None:
        raise BadRecord(f"it has no answer in {', '.join(names)}, only {list(fields)[:10]}")
    return as_turns(fields[name]) or as_turns([fields[name]]) or text_of(fields, name)


def _role(turn: Fields, context: FormatContext) -> str:
    return read_turns([turn], (), context.media_kinds)[0].role
