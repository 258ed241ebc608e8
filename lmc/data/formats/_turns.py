"""A record's list of turns, as `Turn`s: their roles, typed parts, reasoning, tool calls and train flags."""

import json
import re
import reprlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from lmc.data.formats._media import part_kind
from lmc.data.formats._tools import calls_of
from lmc.data.media.files import KINDS
from lmc.data.records import BadRecord, Fields, first_given, is_given, structured, text_of
from lmc.data.templates import Turn

OTHER_ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "chatbot", "ai", "bing", "bard"], "assistant"),
    **dict.fromkeys(["function", "observation", "ipython", "environment", "tool_response", "tool_result"], "tool"),
    **dict.fromkeys(["function_response", "function_result"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
}
ROLE_FIELDS, TEXT_FIELDS = ("from", "role", "speaker"), ("value", "content", "text", "refusal")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
CALL_FIELDS = ("tool_calls", "function_call")
FLAGS = ("weight", "train", "training", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "masked")
DETAIL_FIELDS = ("train_detail", "training_detail")  # axolotl's flags for stretches of a turn
READ_FIELDS = {*ROLE_FIELDS, *TEXT_FIELDS, *REASONING_FIELDS, *CALL_FIELDS, *FLAGS, *DETAIL_FIELDS}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_PARTS = ("thinking", "reasoning")
CALL_PARTS, RESULT_PARTS = ("tool_call", "tool_use"), ("tool_response", "tool_result")


def as_turns(value: Any) -> list[Fields] | None:
    """The value, if it is a list of turns. A table's cell holds one as text, and TFDS as a list for each field."""
    if isinstance(value, str) and re.match(r"\s*\[\s*\{\s*['\"]", value):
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
                        turn = before._replace(calls=[*before.calls, *turn.calls], reasoning=reasoning)
                turns.append(turn)
        except BadRecord as error:
            raise BadRecord(f"turn {number}: {error}") from None
    return turns


def _turns(fields: Fields, tools: Sequence[Any], media_kinds: Collection[str]) -> Iterator[Turn]:
    """The turn, after any results of tools that stand among its parts."""
    role_field = next((name for name in ROLE_FIELDS if is_given(fields.get(name))), "role")
    role = re.sub(r"[- ]", "_", text_of(fields, role_field).strip().lower())
    role, content = OTHER_ROLES.get(role, role), first_given(fields, *TEXT_FIELDS)
    extra = {name: value for name, value in fields.items() if name not in READ_FIELDS and is_given(value)}
    turn = Turn(role, "", _flag(fields), _reasoning(fields), extra=extra)
    if is_given(calls := first_given(fields, *CALL_FIELDS)):
        turn = turn._replace(calls=calls_of(calls, tools))
    if role == "call" and content is not None:
        if isinstance(content, str):
            turn = turn._replace(content=content).with_reasoning_apart()
        turn = turn._replace(content="", calls=calls_of(turn.content or content, tools))
    elif role == "tool" and content is not None:
        turn = turn._replace(content=_result(content, media_kinds))
    elif isinstance(content, list):
        results = [part for part in content if part_kind(part) in RESULT_PARTS]
        yield from (_result_turn(part, media_kinds) for part in results)
        if len(results) == len(content):
            return
        turn = _with_parts(turn, [part for part in content if part not in results], tools, media_kinds)
    elif content is not None or not (turn.calls or turn.reasoning or extra or "" in map(fields.get, TEXT_FIELDS)):
        usual = "value" if role_field == "from" else "content"
        name = next((name for name in TEXT_FIELDS if is_given(fields.get(name))), usual)
        turn = turn._replace(content=str(content) if type(content) in (int, float) else text_of(fields, name))
    if is_given(details := first_given(fields, *DETAIL_FIELDS)):
        turn = turn._replace(untrained=_outside(details, len(turn.content)))
    if (turn.calls or turn.reasoning or turn.untrained) and role not in ("assistant", "call"):
        raise BadRecord(f"only an answer may have tool calls, reasoning or flags for its parts, and this is {role!r}")
    wholly_untrained = sum(stop - start for start, stop in turn.untrained) == len(turn.content) > 0
    yield turn._replace(trained=False) if wholly_untrained and not (turn.calls or turn.reasoning) else turn


def _flag(fields: Fields) -> bool | None:
    """Whether a turn or part asks to be trained."""
    flags = set()
    for name in FLAGS:
        if (value := fields.get(name)) is not None:
            if value not in (0, 1):
                raise BadRecord(f"{name!r} is {reprlib.repr(value)}, but text is either trained (1) or not (0)")
            flags.add(bool(value) != (name == "masked"))
    return all(flags) if flags else None


def _reasoning(fields: Fields) -> str:
    name = next((name for name in REASONING_FIELDS if is_given(fields.get(name))), None)
    if name is None:
        return ""
    if not isinstance(fields[name], list):
        return text_of(fields, name)
    if any(isinstance(part, dict) and _flag(part) is False for part in fields[name]):
        raise BadRecord(f"a part of {name!r} is flagged as not trained, which only a part of the content can be")
    return "".join(map(_part_text, fields[name]))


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
            reasoning += _reasoning(part) or _part_text(part)
        elif kind in CALL_PARTS:
            calls += calls_of(first_given(part, "value", "tool_call") or part, tools)
        elif kind in TEXT_PARTS or isinstance(part, str) or (isinstance(part, dict) and part.get("type") is None):
            text += _part_text(part)
            flags.add(turn.is_trained if flag is None else flag)
            untrained += [(start, len(text))] * (flag is False)
        else:
            raise BadRecord(f"it has a part of type {kind or reprlib.repr(part)}, which lmc does not read")
    if turn.role != "assistant" and turn.trained is None and True in flags:
        turn = turn._replace(trained=True)
        untrained += [(0, 0)] * (False in flags)  # which only an answer may have
    return turn._replace(content=text, reasoning=reasoning, calls=calls, untrained=untrained * turn.is_trained)


def _part_text(part: Any) -> str:
    fields = part if isinstance(part, dict) else {"text": part}
    text = text_of(fields, next((name for name in TEXT_FIELDS if fields.get(name) is not None), "text"))
    return text + "\n" if fields.get("has_newline") and not text.endswith("\n") else text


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
