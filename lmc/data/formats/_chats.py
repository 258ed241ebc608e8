"""What the built-in formats of chats share: the fields that any of their records may have beside its turns."""

import reprlib
from collections.abc import Sequence
from typing import Any

from lmc.data.example import Example
from lmc.data.formats import FormatContext
from lmc.data.formats._media import listed_media
from lmc.data.formats._tools import listed_tools
from lmc.data.formats._turns import REASONING_FIELDS, as_turns, read_turns
from lmc.data.records import BadRecord, Fields, first_given, is_given, structured
from lmc.data.templates import alternating

SYSTEM_FIELDS = ("system", "system_prompt", "system_message")


def chat_of(
    fields: Fields, turns: Sequence[Fields], context: FormatContext, *, system: str = "", references: Sequence[str] = ()
) -> Example:
    """The example of these turns, which are spelt as a record's. `system` serves where the record has no such field."""
    # Megatron's questions have no system message in its mistral format.
    if not any(name in fields for name in SYSTEM_FIELDS) and context.prompt_format != "mistral":
        fields = fields | {"system": system}
    turns, tools = [*_history(fields), *turns], listed_tools(fields)
    variables = structured(first_given(fields, "chat_template_kwargs") or {})
    if not isinstance(variables, dict):
        raise BadRecord(f"chat_template_kwargs must be a JSON object, not {reprlib.repr(variables)}")
    if context.template.renderer.mentions("documents") and is_given(fields.get("documents")):
        variables = variables | {"documents": structured(fields["documents"])}
    return context.chat(
        read_turns(turns, tools, context.media_kinds),
        listed_media(fields | {"conversations": turns}),
        system=first_given(fields, *SYSTEM_FIELDS),
        references=references,
        tools=tools,
        variables={name: value for name, value in variables.items() if value is not None},
    )


def exchange(fields: Fields, question: str, answer: str) -> list[Fields]:
    """A question and its answer as turns, with the reasoning that the record has in a field of its own."""
    reasoning = first_given(fields, *REASONING_FIELDS)
    is_thought = isinstance(reasoning, str) and reasoning not in ("on", "off") and reasoning not in answer
    return [user(question), {"role": "assistant", "content": answer, "reasoning": reasoning if is_thought else None}]


def user(content: Any) -> Fields:
    return {"role": "user", "content": content}


def as_context(turns: Sequence[Fields]) -> list[Fields]:
    """The turns of a prompt, whose answers are not trained."""
    return [turn | {"train": False} for turn in turns]


def _history(fields: Fields) -> list[Fields]:
    """Earlier turns, which Alpaca's records list as pairs of texts."""
    history = structured(first_given(fields, "history") or [])
    if turns := as_turns(history):
        return turns
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise BadRecord(f"its history must list pairs of a question and an answer, not {reprlib.repr(history)}")
    return [{"role": turn.role, "content": turn.content} for pair in history for turn in alternating(pair)]
