"""A chosen and a rejected answer to one prompt. An objective that takes no pairs trains on the chosen one."""

import os
import re
from typing import Any

from lmc.data.example import Example
from lmc.data.formats import FormatContext, detected, is_chat
from lmc.data.formats._chats import DETAILS, REQUESTS, as_context, history
from lmc.data.formats._media import listed_turns
from lmc.data.formats._turns import as_turns, role_of
from lmc.data.formats.completions import completed
from lmc.data.formats.instructions import asked_turns
from lmc.data.records import BadRecord, Fields, first_given, given_name, has, text_of

CHOSEN_FIELDS = ("chosen", "chosen_response", "response_chosen", "preferred_output")
REJECTED_FIELDS = ("rejected", "rejected_response", "response_rejected", "non_preferred_output")
ASKERS = ("system", "developer", "user")


def _fits(fields: Fields) -> bool:
    """One side may be empty, so that no other format takes what is left for a good answer."""
    has_both = all(any(name in fields for name in side) for side in (CHOSEN_FIELDS, REJECTED_FIELDS))
    return has_both and has(fields, *CHOSEN_FIELDS, *REJECTED_FIELDS)


@detected("preferences", 0, _fits)
def preferences(fields: Fields, context: FormatContext) -> Example:
    if isinstance(fields.get("input"), dict):  # OpenAI's holds the messages and the tools.
        fields = fields | fields["input"] | {"input": None}
    if has(fields, "history"):
        fields = fields | {"history": as_context(history(fields))}
    chosen = _answer(fields, CHOSEN_FIELDS)
    prompt, shared = _prompt(fields, chosen, context)
    example = completed(fields, prompt, chosen[shared:], context)
    if not context.pairs:
        return example
    rejected = _answer(fields, REJECTED_FIELDS)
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
    turns = as_turns(listed_turns(fields) if is_chat(fields) else fields.get("prompt")) or []
    if isinstance(chosen, list) and role_of(chosen[0]) in ASKERS:  # It has the prompt too.
        rejected = as_turns(first_given(fields, *REJECTED_FIELDS))
        if not rejected or (context.pairs and role_of(rejected[0]) not in ASKERS):
            rejected = chosen
        shared = min(len(os.path.commonprefix([[*map(repr, chosen)], [*map(repr, rejected)]])), len(chosen) - 1)  # noqa: RUF071
        system = [turn for turn in turns[:1] if role_of(turn) == "system" and role_of(chosen[0]) == "user"]
        return system + chosen[:shared], shared
    if turns:
        answered = is_chat(fields) and role_of(turns[-1]) == "assistant"
        return turns[:-1] if answered else turns, 0
    if has(fields, "prompt") and not has(fields, "instruction", *DETAILS):
        return text_of(fields, "prompt"), 0
    if has(fields, *REQUESTS, *DETAILS) or not isinstance(chosen, str):
        return asked_turns(fields), 0
    # Two whole texts, as in Anthropic's HH-RLHF. Their prompt is what they share, up to the last speaker's name.
    both = [chosen, str(_answer(fields, REJECTED_FIELDS))]
    common = os.path.commonprefix(both)  # noqa: RUF071
    prompt = re.match(r".*\n\nAssistant:|.*\S(?=\s)|", common, re.DOTALL)
    size = prompt.end() if prompt else 0
    return chosen[:size], size


def _answer(fields: Fields, names: tuple[str, ...]) -> Any:
    """A text, or a list of turns."""
    name = given_name(fields, *names)
    if name is None:
        raise BadRecord(f"it has no answer in {', '.join(names)}, only {list(fields)[:10]}")
    return as_turns(fields[name]) or as_turns([fields[name]]) or text_of(fields, name)
