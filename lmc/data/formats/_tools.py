"""Tools and calls to them, in the spellings of OpenAI, ShareGPT, axolotl and Anthropic."""

import re
import reprlib
from collections.abc import Sequence
from typing import Any

from lmc.data.records import BadRecord, Fields, first_given, is_given, structured, text_of
from lmc.data.templates import ToolCall

PLAIN_TYPES = ("string", "number", "integer", "boolean", "array", "object")
TAGGED_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)


def listed_tools(fields: Fields) -> list[Any]:
    """A record's tools, each as OpenAI defines one."""
    tools = []
    for given in _items(first_given(fields, "tools", "functions")):
        tool = _without_nulls(given) if _is_padded(given) else given
        if not (isinstance(tool, dict) and tool.keys() & {"function", "name", "type"}):
            raise BadRecord(f"a tool must be a JSON object with a name, not {reprlib.repr(given)}")
        if "function" not in tool and "name" in tool:
            renamed = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
            tool = {"type": "function", "function": {key: value for key, value in renamed.items() if key != "type"}}
        tools.append(tool)
    return tools


def lists_tools(text: str, tools: Sequence[Any]) -> bool:
    """Whether a system message has these tools written out already, as in Hermes's records."""
    return "<tools>" in text and all(str(_function(tool).get("name")) in text for tool in tools)


def _items(value: Any) -> list[Any]:
    """Of one object or a list, which may be JSON text, as may each item. An object of nulls stands for none."""
    value = structured(value) or []
    items = map(structured, value if isinstance(value, list) else [value])
    return [item for item in items if _without_nulls(item) not in (None, {})]


def _is_padded(value: Any) -> bool:
    """Parquet gives every tool the keys of all the others, with null for a value. A default may be null by right."""
    if isinstance(value, dict):
        return any(_is_padded(inner) or (inner is None and key != "default") for key, inner in value.items())
    return isinstance(value, list) and any(map(_is_padded, value))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def calls_of(value: Any, tools: Sequence[Any]) -> list[ToolCall]:
    """From one call or a list, as objects, as JSON text, or as JSON between <tool_call> tags."""
    if isinstance(value, str):
        value = TAGGED_CALL.findall(value) or value
    return [_call(call, tools) for call in _items(value)]


def _call(call: Any, tools: Sequence[Any]) -> ToolCall:
    function = structured(call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and is_given(function.get("name"))):
        raise BadRecord(f"a tool call must be a JSON object with a name and arguments, not {reprlib.repr(call)}")
    name, given = text_of(function, "name"), first_given(function, "arguments", "parameters", "input", "args")
    arguments = {} if given is None else structured(given)
    if not isinstance(arguments, dict):
        raise BadRecord(f"the arguments of its call to {name} must be a JSON object, not {reprlib.repr(given)}")
    schema = next((own.get("parameters") for own in map(_function, tools) if own.get("name") == name), None)
    if isinstance(given, dict) and isinstance(schema, dict):  # Parquet's nulls again
        arguments = {key: value for key, value in arguments.items() if value is not None or _takes_null(schema, key)}
    id_ = first_given(call, "id", "call_id")
    return ToolCall(name, arguments, None if id_ is None else str(id_))


def _function(tool: Fields) -> Fields:
    return tool["function"] if isinstance(tool.get("function"), dict) else {}


def _takes_null(schema: Fields, name: str) -> bool:
    known = schema.get("properties", schema)
    own = known.get(name) if isinstance(known, dict) else None
    if not isinstance(own, dict):
        return own is not None
    return own.get("type") not in PLAIN_TYPES or bool(own.get("nullable")) or own.get("default", 0) is None
