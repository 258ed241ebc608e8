"""An instruction with its output, as Alpaca, Dolly, OpenOrca and their like name them."""

import string

from lmc.data.example import Example
from lmc.data.formats import FormatContext, detected
from lmc.data.formats._chats import as_context, chat_of, exchange
from lmc.data.formats._turns import as_turns
from lmc.data.formats.captions import has_caption
from lmc.data.formats.questions import CHOICES
from lmc.data.records import BadRecord, Fields, has, texts_of

REQUESTS = ("instruction", "prompt", "query", "problem", "inputs")
DETAILS = ("context", "input", "question")  # each on a line of its own after the request
OUTPUTS = ("output", "response", "solution", "targets", "target", "completion")
ANSWERS = ("answers", "answer")


def _fits(fields: Fields) -> bool:
    if has(fields, "question", "context") and has(fields, *ANSWERS, *CHOICES):
        return has(fields, "instruction") and not has(fields, *CHOICES)
    if has(fields, *REQUESTS, *DETAILS) and has(fields, *OUTPUTS, *ANSWERS):
        return True
    return has(fields, "instruction") and not has_caption(fields)


@detected("instructions", 8, _fits)
def instructions(fields: Fields, context: FormatContext) -> Example:
    answers = texts_of(fields, *OUTPUTS, *ANSWERS)
    if answers[1:] and has(fields, *OUTPUTS):
        raise BadRecord("it has several outputs. Name the good one 'chosen', or take it with --data.field_map")
    if not (answers or context.asking):
        raise BadRecord(f"it has no answer in {', '.join(OUTPUTS + ANSWERS)}, only {list(fields)[:10]}")
    answer = answers[0] if answers else ""
    if listed := [name for name in ("input", "prompt") if as_turns(dict.get(fields, name))]:
        turns = [*as_context(as_turns(fields[listed[0]]) or []), exchange(fields, "", answer)[1]]
    else:
        turns = exchange(fields, request_of(fields), answer)
    return chat_of(fields, turns, context, references=answers)


def request_of(fields: Fields) -> str:
    lines = [*texts_of(fields, *REQUESTS), *(text for name in DETAILS for text in texts_of(fields, name))]
    choices = zip(string.ascii_uppercase, texts_of(fields, *CHOICES), strict=False)
    lines += [f"{letter}. {choice}" for letter, choice in choices]
    if not lines:
        raise BadRecord(f"it has no request in {', '.join(REQUESTS + DETAILS)}, only {list(fields)[:10]}")
    return "\n".join(dict.fromkeys(lines))
