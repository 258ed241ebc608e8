"""A chosen and a rejected answer to one prompt. Only the chosen one is trained."""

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
    if isinstance(chosen, list) and _role(chosen[0], context) != "assistant":  # It has the prompt too.
        rejected = as_turns(first_given(fields, *REJECTED)) or chosen
        shared = min(len(os.path.commonprefix([[*map(repr, chosen)], [*map(repr, rejected)]])), len(chosen) - 1)  # noqa: RUF071
        return completed(fields, chosen[:shared], chosen[shared:], context)
    turns = as_turns(listed_turns(fields) if is_chat(fields) else fields.get("prompt"))
    if turns:
        answered = is_chat(fields) and _role(turns[-1], context) == "assistant"
        return completed(fields, turns[:-1] if answered else turns, chosen, context)
    if has(fields, "prompt") and not has(fields, "instruction", *DETAILS):
        return completed(fields, text_of(fields, "prompt"), chosen, context)
    if has(fields, *REQUESTS, *DETAILS) or not isinstance(chosen, str):
        return completed(fields, [user(request_of(fields))], chosen, context)
    # Two whole texts, as in Anthropic's HH-RLHF. Their prompt is what they share, up to the last speaker's name.
    both = [chosen, str(_answer(fields, REJECTED))]
    common = os.path.commonprefix(both)  # noqa: RUF071
    prompt = re.match(r".*\n\nAssistant:|.*\S(?=\s)|", common, re.DOTALL)
    size = prompt.end() if prompt else 0
    return completed(fields, chosen[:size], chosen[size:], context)


def _answer(fields: Fields, names: tuple[str, ...]) -> Any:
    """A text, or a list of turns."""
    name = next((name for name in names if has(fields, name)), None)
    if name is None:
        raise BadRecord(f"it has no answer in {', '.join(names)}, only {list(fields)[:10]}")
    return as_turns(fields[name]) or as_turns([fields[name]]) or text_of(fields, name)


def _role(turn: Fields, context: FormatContext) -> str:
    return read_turns([turn], (), context.media_kinds)[0].role
