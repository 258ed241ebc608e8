"""An instruction with its output, as Alpaca, Dolly, OpenOrca and their like name them."""

import string

from lmc.data.example import Example
from lmc.data.formats import FormatContext, detected
from lmc.data.formats._chats import ANSWERS, DETAILS, OUTPUTS, REQUESTS, answer_of, as_context, chat_of, exchange, user
from lmc.data.formats._turns import as_turns
from lmc.data.formats.captions import has_caption
from lmc.data.formats.questions import CHOICES, RIGHT_CHOICE, multiple_choice
from lmc.data.records import BadRecord, Fields, has, texts_of


def _fits(fields: Fields) -> bool:
    if has(fields, "question", "context") and has(fields, *ANSWERS):
        return has(fields, "instruction") and not has(fields, *CHOICES)
    if has(fields, "question", "context") and has(fields, *CHOICES):
        return has(fields, *OUTPUTS) and not has(fields, *RIGHT_CHOICE)
    if has(fields, *REQUESTS, *DETAILS) and has(fields, *OUTPUTS, *ANSWERS):
        return True
    return has(fields, "instruction") and not has_caption(fields)


@detected("instructions", 8, _fits)
def instructions(fields: Fields, context: FormatContext) -> Example:
    if has(fields, *CHOICES) and has(fields, "answer") and not has(fields, *OUTPUTS):
        return chat_of(fields, exchange(fields, *multiple_choice(_request(fields), fields)), context)
    answer, references = answer_of(fields)
    if not (answer or context.asking):
        raise BadRecord(f"it has no answer in {', '.join(OUTPUTS + ANSWERS)}, only {list(fields)[:10]}")
    answer = answer or exchange(fields, "", "")[1:]
    return chat_of(fields, asked_turns(fields) + answer, context, references=references)


def asked_turns(fields: Fields) -> list[Fields]:
    """The turns that the record lists, or else one with its request and any lettered choices."""
    for name in ("input", "prompt", "context"):
        if as_turns(dict.get(fields, name)):
            return as_context(as_turns(fields[name]) or [])
    choices = zip(string.ascii_uppercase, texts_of(fields, *CHOICES), strict=False)
    return [user("\n".join([_request(fields), *(f"{letter}. {choice}" for letter, choice in choices)]))]


def _request(fields: Fields) -> str:
    lines = [*texts_of(fields, *REQUESTS), *(text for name in DETAILS for text in texts_of(fields, name))]
    if not lines:
        raise BadRecord(f"it has no request in {', '.join(REQUESTS + DETAILS)}, only {list(fields)[:10]}")
    return "\n".join(dict.fromkeys(lines))
