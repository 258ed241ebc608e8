"""What the built-in formats of chats share: the fields that any of their records may have beside its turns."""

import re
import reprlib
from collections.abc import Sequence
from typing import Any

from lmc.data.example import Example
from lmc.data.formats import FormatContext
from lmc.data.formats._media import listed_media
from lmc.data.formats._tools import listed_tools, lists_tools
from lmc.data.formats._turns import as_turns, part_text, read_turns
from lmc.data.records import BadRecord, Fields, first_given, given_name, has, is_given, structured, texts_of
from lmc.data.templates.turns import REASONING_FIELDS

SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
CHAT_FIELDS = (*SYSTEM_FIELDS, *REASONING_FIELDS, "tools", "history")  # which only a chat has a place for
REQUESTS = ("instruction", "prompt", "query", "problem", "inputs")
DETAILS = ("context", "input", "question")  # each on a line of its own after the request
OUTPUTS = ("output", "response", "solution", "targets", "target", "completion")
ANSWERS = ("answers", "answer")
CALLS = re.compile(r"""\[\s*\{(?=.*['"]name['"] ?:)(?=.*['"]arguments['"] ?:)""", re.DOTALL)
EFFORTS = ("on", "off", "true", "false", "low", "medium", "high")  # A column of these holds no reasoning.


def chat_of(
    fields: Fields, turns: Sequence[Fields], context: FormatContext, *, system: str = "", references: Sequence[str] = ()
) -> Example:
    """The example of these turns, which are spelt as a record's. `system` serves where the record has no such field."""
    # Megatron's questions have no system message in its mistral format.
    if not any(name in fields for name in SYSTEM_FIELDS) and context.prompt_format != "mistral":
        fields = fields | {"system": system}
    _refuse_flags(fields)
    turns, tools = [*history(fields), *turns], listed_tools(fields)
    read, instructions = read_turns(turns, tools, context.media_kinds), first_given(fields, *SYSTEM_FIELDS)
    if has(fields, "objects") and any(re.search("<bbox>|<ref-object>", turn.content) for turn in read):
        raise BadRecord("its field 'objects' is not read: write the names and boxes in place of their tags")
    if isinstance(instructions, list):  # parts, as Anthropic's and Bedrock's records have them
        instructions = "".join(map(part_text, instructions))
    if tools and lists_tools(str(instructions or (read[0].content if read[0].role == "system" else "")), tools):
        tools = []
    variables = structured(first_given(fields, "chat_template_kwargs") or {})
    if not isinstance(variables, dict):
        raise BadRecord(f"chat_template_kwargs must be a JSON object, not {reprlib.repr(variables)}")
    if context.template.renderer.mentions("documents") and is_given(fields.get("documents")):
        variables = variables | {"documents": structured(fields["documents"])}
    return context.chat(
        read,
        listed_media(fields | {"conversations": turns}),
        system=instructions,
        references=references,
        tools=tools,
        variables={name: value for name, value in variables.items() if value is not None},
    )


def _refuse_flags(fields: Fields) -> None:
    """Those of a whole record, unless they ask for what is done anyway. NeMo's `mask` names who is not trained."""
    refused = [name for name in ("loss_mask", "loss_scale", "loss_weight") if has(fields, name)]
    refused = [name for name in refused if str(fields[name]) not in ("1", "1.0", "default")]
    if str(dict.get(fields, "weight")) in ("0", "0.0"):
        refused.append("weight")
    if "Assistant" in str(dict.get(fields, "mask")).split(","):
        refused.append("mask")
    if refused:
        raise BadRecord(f"its field {refused[0]!r} says what is trained, which only the flags of its turns may")


def answer_of(fields: Fields) -> tuple[list[Fields], list[str]]:
    """The turns of the answer that a record has in a field of its own, if any, and the texts that count as right."""
    given = first_given(fields, *OUTPUTS, *ANSWERS)
    if given_name(fields, *OUTPUTS, *ANSWERS) == "answers" and CALLS.match(str(given)):  # as xLAM has them
        return [{"role": "call", "content": given}], []
    if has(fields, *OUTPUTS) and (turns := as_turns(given)):
        return turns, []
    answers = texts_of(fields, *OUTPUTS, *ANSWERS)
    if answers[1:] and has(fields, *OUTPUTS):
        raise BadRecord("it has several outputs. Name the good one 'chosen', or take it with --data.field_map")
    return exchange(fields, "", answers[0])[1:] if answers else [], answers


def exchange(fields: Fields, question: str, answer: str) -> list[Fields]:
    """A question and its answer as turns, with the reasoning that the record has in a field of its own."""
    reasoning = first_given(fields, *REASONING_FIELDS)
    is_thought = isinstance(reasoning, str) and reasoning.lower() not in EFFORTS and reasoning not in answer
    return [user(question), {"role": "assistant", "content": answer, "reasoning": reasoning if is_thought else None}]


def user(content: Any) -> Fields:
    return {"role": "user", "content": content}


def as_context(turns: Sequence[Fields]) -> list[Fields]:
    """The turns of a prompt, whose answers are not trained."""
    return [turn | {"train": False} for turn in turns]


def history(fields: Fields) -> list[Fields]:
    """Earlier turns, which Alpaca's records list as pairs of texts."""
    pairs = structured(first_given(fields, "history")) or []
    if turns := as_turns(pairs):
        return turns
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise BadRecord(f"its history must list pairs of a question and an answer, not {reprlib.repr(pairs)}")
    return [turn for pair in pairs for turn in in_turn(pair)]


def in_turn(texts: Sequence[Any]) -> list[Fields]:
    """A user's turn, an answer, and so on."""
    return [{"role": "assistant" if number % 2 else "user", "content": text} for number, text in enumerate(texts)]
