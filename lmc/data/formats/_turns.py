"""A record's list of turns, as `Turn`s: their roles, typed parts, reasoning, tool calls and train flags."""

import json
import re
import reprlib
from collections.abc import Collection, Sequence
from typing import Any

from lmc.data.formats._media import part_kind
from lmc.data.formats._tools import TAGGED_CALL, calls_of
from lmc.data.media.files import KINDS
from lmc.data.records import BadRecord, Fields, first_given, given_name, is_given, structured, text_of
from lmc.data.templates.turns import REASONING_FIELDS, Turn

OTHER_ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "chatbot", "ai", "bing", "bard"], "assistant"),
    **dict.fromkeys(["function", "observation", "ipython", "environment", "tool_response", "tool_result"], "tool"),
    **dict.fromkeys(["function_response", "function_result"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
}
ROLE_FIELDS, TEXT_FIELDS = ("from", "role", "speaker"), ("value", "content", "text", "refusal")
CALL_FIELDS = ("tool_calls", "function_call")
FLAGS = (
    *("weight", "train", "training", "trainable", "masked"),
    *("loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
)
DETAIL_FIELDS = ("train_detail", "training_detail")  # axolotl's flags for stretches of a turn
READ_FIELDS = {*ROLE_FIELDS, *TEXT_FIELDS, *REASONING_FIELDS, *CALL_FIELDS, *FLAGS, *DETAIL_FIELDS}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_PARTS = ("thinking", "reasoning")
CALL_PARTS, RESULT_PARTS = ("tool_call", "tool_use"), ("tool_response", "tool_result")
TAGGED_RESULT = re.compile(r"<tool_response>((?:(?!<tool_response>).)*?)</tool_response>", re.DOTALL)
# Other JSON is the text of a question or an answer.
SPELT_TURNS = re.compile(
    r"""\s*\[\s*\{(?=.*['"](role|from|speaker|user|human)['"] ?:)(?=.*['"](content|value|text|assistant)['"] ?:)""",
    re.DOTALL,
)


def as_turns(value: Any) -> list[Fields] | None:
    """The value, if it is a list of turns. A table's cell holds one as text, and TFDS as a list for each field."""
    if isinstance(value, str) and SPELT_TURNS.match(value):
        value = structured(value)
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=False)]
    return value if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value) else None


def read_turns(listed: Sequence[Fields], tools: Sequence[Any], media_kinds: Collection[str]) -> list[Turn]:
    turns: list[Turn] = []
    for number, fields in enumerate(listed, 1):
        try:
            for turn in _turns(fields, tools, media_kinds):
                if turn.role == "call":  # It is one answer with any words or calls just before it.
                    turn = turn._replace(role="assistant")
                    if turns and turns[-1].role == "assistant" and turns[-1].is_trained == turn.is_trained:
                        before = turns.pop()
                        reasoning = "\n".join(filter(None, [before.reasoning, turn.reasoning]))
                        words = "\n".join(filter(None, [before.content, turn.content]))
                        turn = before._replace(content=words, calls=[*before.calls, *turn.calls], reasoning=reasoning)
                turns.append(turn)
        except BadRecord as error:
            raise BadRecord(f"turn {number}: {error}") from None
    return turns


def role_of(fields: Fields) -> str:
    """By its name in `ROLES`, or "call" for an answer whose content is calls."""
    role = text_of(fields, given_name(fields, *ROLE_FIELDS) or "role").strip().lower()
    return OTHER_ROLES.get(role.replace("-", "_").replace(" ", "_"), role)


def _turns(fields: Fields, tools: Sequence[Any], media_kinds: Collection[str]) -> list[Turn]:
    """The turn, after any results of tools that stand among its parts."""
    role, text_field = role_of(fields), given_name(fields, *TEXT_FIELDS)
    content = fields[text_field] if text_field else None
    if len(fields) == 2 and text_field and isinstance(content, str) and role not in ("call", "tool"):
        return [Turn(role, text_of(fields, text_field))]  # Most turns have no more.
    if fields.get("channel") == "analysis":
        raise BadRecord("its channel is analysis: give that text as the reasoning_content of the answer")
    extra = {name: value for name, value in fields.items() if name not in READ_FIELDS and is_given(value)}
    calls = calls_of(first_given(fields, *CALL_FIELDS), tools)
    turn, results = Turn(role, "", _flag(fields), _reasoning(fields), calls, extra=extra), []
    if role == "call" and content is not None:
        turn = _with_calls(turn, content, tools)
    elif role == "tool" and fields.keys() & TEXT_FIELDS:
        *earlier, last = _results(fields.get("content") if content is None else content, media_kinds)
        turn, results = turn._replace(content=last), [turn._replace(content=text) for text in earlier]
    elif isinstance(content, list):
        results = [_result_turn(part, media_kinds) for part in content if part_kind(part) in RESULT_PARTS]
        if len(results) == len(content):
            return results
        turn = _with_parts(turn, [part for part in content if part_kind(part) not in RESULT_PARTS], tools, media_kinds)
    elif type(content) in (int, float):
        turn = turn._replace(content=str(content))
    elif (
        text_field
        or role == "tool"
        or not (turn.calls or turn.reasoning or extra or "" in map(fields.get, TEXT_FIELDS))
    ):
        turn = turn._replace(content=text_of(fields, text_field or ("value" if "from" in fields else "content")))
    if turn.reasoning and turn._replace(reasoning="").with_reasoning_apart().reasoning == turn.reasoning.strip():
        turn = turn._replace(reasoning="")  # It stands in the text as well.
    if is_given(details := first_given(fields, *DETAIL_FIELDS)):
        turn = turn._replace(untrained=_outside(details, len(turn.content)))
    if (turn.calls or turn.reasoning or turn.untrained) and role not in ("assistant", "call"):
        raise BadRecord(f"only an answer may have tool calls, reasoning or flags for its parts, and this is {role!r}")
    wholly_untrained = sum(stop - start for start, stop in turn.untrained) == len(turn.content) > 0
    return [*results, turn._replace(trained=False) if wholly_untrained and not (turn.calls or turn.reasoning) else turn]


def _with_calls(turn: Turn, content: Any, tools: Sequence[Any]) -> Turn:
    """A turn whose role says that its content is calls. Reasoning may precede them, and words stand beside tags."""
    words = ""
    if isinstance(content, str):
        turn = turn._replace(content=content).with_reasoning_apart()
        content = turn.content
        words = TAGGED_CALL.sub("", content).strip() if TAGGED_CALL.search(content) else ""
    return turn._replace(content=words, calls=[*turn.calls, *calls_of(content, tools)])


def _flag(fields: Fields) -> bool | None:
    """Whether a turn or part asks to be trained."""
    flags = set()
    for name in FLAGS:
        if is_given(value := fields.get(name)):
            if value not in (0, 1):
                raise BadRecord(f"{name!r} is {reprlib.repr(value)}, but text is either trained (1) or not (0)")
            flags.add(bool(value) != (name == "masked"))
    return all(flags) if flags else None


def _reasoning(fields: Fields) -> str:
    name = given_name(fields, *REASONING_FIELDS)
    if name is None:
        return ""
    if not isinstance(fields[name], list):
        return text_of(fields, name)
    if any(isinstance(part, dict) and _flag(part) is False for part in fields[name]):
        raise BadRecord(f"a part of {name!r} is flagged as not trained, which only a part of the content can be")
    return "".join(map(part_text, fields[name]))


def _with_parts(turn: Turn, parts: Sequence[Any], tools: Sequence[Any], media_kinds: Collection[str]) -> Turn:
    """A part that is a medium becomes a tag in the text."""
    text, reasoning, calls, untrained, flags = "", turn.reasoning, list(turn.calls), [], set()
    for part in parts:
        kind, flag = part_kind(part), _flag(part) if isinstance(part, dict) else None
        start = len(text)
        if kind in KINDS:
            if turn.role == "assistant":
                raise BadRecord("an answer holds a medium, but a model writes only text")
            if kind not in media_kinds:
                raise BadRecord(f"it has {kind}, which the model does not read")
            text += f"<{kind}>"
            continue
        if flag is False and turn.is_trained and kind in (*REASONING_PARTS, *CALL_PARTS):
            raise BadRecord(f"a part of type {kind} is flagged as not trained, which only text or a whole turn can be")
        if kind in REASONING_PARTS:
            reasoning += _reasoning(part) or part_text(part)
        elif kind in CALL_PARTS:
            calls += calls_of(first_given(part, "value", "tool_call") or part, tools)
        elif kind in TEXT_PARTS or isinstance(part, str) or (isinstance(part, dict) and part.get("type") is None):
            text += part_text(part)
            flags.add(turn.is_trained if flag is None else flag)
            untrained += [(start, len(text))] * (flag is False)
        else:
            raise BadRecord(f"it has a part of type {kind or reprlib.repr(part)}, which lmc does not read")
    if turn.role != "assistant" and turn.trained is None and True in flags:
        turn = turn._replace(trained=True)
        untrained += [(0, 0)] * (False in flags)  # which only an answer may have
    return turn._replace(content=text, reasoning=reasoning, calls=calls, untrained=untrained * turn.is_trained)


def part_text(part: Any) -> str:
    fields = part if isinstance(part, dict) else {"text": part}
    text = text_of(fields, next((name for name in TEXT_FIELDS if fields.get(name) is not None), "text"))
    return text + "\n" if fields.get("has_newline") and not text.endswith("\n") else text


def _results(content: Any, media_kinds: Collection[str]) -> list[str]:
    """Those of one turn. Hermes's records put each between tags, which are the template's to write."""
    text = "" if content is None else _result(content, media_kinds)
    tagged = [result.strip() for result in TAGGED_RESULT.findall(text)]
    return tagged if tagged and not TAGGED_RESULT.sub("", text).strip() else [text]


def _result(content: Any, media_kinds: Collection[str]) -> str:
    """What a tool gave: text, typed parts, or any other JSON."""
    if isinstance(content, list) and content and all(part_kind(part) in RESULT_PARTS for part in content):
        return "\n".join(_result_turn(part, media_kinds).content for part in content)
    if isinstance(content, list) and content and all(part_kind(part) in (*TEXT_PARTS, *KINDS) for part in content):
        return _with_parts(Turn("tool", ""), content, (), media_kinds).content
    if isinstance(content, str | bytes):
        return text_of({"content": content}, "content")
    return json.dumps(content, ensure_ascii=False, default=str)


def _result_turn(part: Fields, media_kinds: Collection[str]) -> Turn:
    result = part["value"] if isinstance(part.get("value"), dict) and "content" in part["value"] else part
    names = {"name": result.get("name"), "tool_call_id": first_given(result, "tool_call_id", "tool_use_id", "id")}
    content = first_given(result, *TEXT_FIELDS)
    text = "" if content is None else _result(content, media_kinds)
    return Turn("tool", text, extra={name: value for name, value in names.items() if value})


def _outside(details: Any, size: int) -> list[tuple[int, int]]:
    """The stretches that none of axolotl's details trains. Each `end_offset` is that of its last character."""
    try:
        trained = sorted((int(d["begin_offset"]), int(d["end_offset"]) + 1) for d in details if d["train"])
    except (LookupError, TypeError, ValueError, OverflowError):
        raise BadRecord("each item of its train_detail needs a begin_offset, an end_offset and train") from None
    stretches, start = [], 0
    for begin, end in [*trained, (size, size)]:
        stretches.append((start, min(begin, size)))
        start = max(start, end)
    return [(start, stop) for start, stop in stretches if start < stop]
