"""Tools and calls to them, in the spellings of OpenAI, ShareGPT, axolotl and Anthropic."""

import re
import reprlib
from collections.abc import Sequence
from typing import Any

from lmc.data.records import BadRecord, Fields, first_given, is_given, structured, text_of
from lmc.data.templates import ToolCall


def listed_tools(fields: Fields) -> list[Any]:
    """A record's tools, each as OpenAI defines one."""
    listed = structured(first_given(fields, "tools", "functions") or [])
    tools = []
    for given in map(structured, listed if isinstance(listed, list) else [listed]):
        tool = _without_nulls(given)
        if not (isinstance(tool, dict) and tool.keys() & {"function", "name", "type"}):
            raise BadRecord(f"a tool must be a JSON object with a name, not {reprlib.repr(given)}")
        if "function" not in tool and "name" in tool:
            renamed = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
            tool = {"type": "function", "function": {key: value for key, value in renamed.items() if key != "type"}}
        tools.append(tool)
    return tools


def _without_nulls(value: Any) -> Any:
    """Parquet gives every tool the keys of all the others, with null for a value."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def calls_of(value: Any, tools: Sequence[Any]) -> list[ToolCall]:
    """From one call or a list, as objects, as JSON text, or as JSON between <tool_call> tags."""
    if isinstance(value, str):
        value = re.findall(r"<tool_call>(.*?)</tool_call>", value, re.DOTALL) or structured(value)
    return [_call(structured(call), tools) for call in (value if isinstance(value, list) else [value])]


def _call(call: Any, tools: Sequence[Any]) -> ToolCall:
    function = structured(call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and is_given(function.get("name"))):
        raise BadRecord(f"a tool call must be a JSON object with a name and arguments, not {reprlib.repr(call)}")
    name, given = text_of(function, "name"), first_given(function, "arguments", "parameters", "input", "args")
    arguments = {} if given is None else structured(given)
    if not isinstance(arguments, dict):
        raise BadRecord(f"the arguments of its call to {name} must be a JSON object, not {reprlib.repr(given)}")
    if isinstance(given, dict) and (known := _parameters(name, tools)) is not None:  # Parquet's nulls again
        arguments = {key: value for key, value in arguments.items() if value is not None or key in known}
    id_ = first_given(call, "id", "call_id")
    return ToolCall(name, arguments, None if id_ is None else str(id_))


def _parameters(name: str, tools: Sequence[Any]) -> Any:
    for function in (tool.get("function") for tool in tools):
        if isinstance(function, dict) and function.get("name") == name:
            schema = function.get("parameters")
            known = schema.get("properties", schema) if isinstance(schema, dict) else {}
            return known if isinstance(known, dict) else {}
    return None
