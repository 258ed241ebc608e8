"""A Jinja chat template, run in the sandbox as transformers runs it. What it can lay out is found by trying."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple, NoReturn

from lmc.data.records import BadRecord
from lmc.data.templates.extension import extended
from lmc.data.templates.turns import MARKS, REASONING_FIELDS, Chat, ToolCall, Turn

PROBE = "lmc_probe"
QUESTION, ANSWER = Turn("user", "a"), Turn("assistant", "b")
HIDDEN_TAG = "\ufdd7"  # stands for </think>, before a template that would cut the reasoning away


class CallStyle(NamedTuple):
    """How a template wants a tool call."""

    empty: str | None = ""  # the content of an answer that only calls
    as_text: bool = False  # whether its arguments are JSON text
    needs_ids: bool = False


class Renderer:
    def __init__(self, source: str, tokens: Mapping[str, str], *, as_trained: bool, media: bool) -> None:
        """Without `as_trained`, it need only serve for prompts. With `media`, the turns may hold marks."""
        self.source, self._as_trained = source, as_trained
        # The date is fixed, or the same records would give other tokens tomorrow.
        self._globals = {**tokens, "raise_exception": _refuse, "strftime_now": datetime(2025, 1, 1).strftime}
        self._own = _compiled(source)
        # A multimodal template takes a list of parts, and writes <image> for an image. Other kinds stay marks.
        self.takes_parts = False
        if re.search(r"""['"]image['"]""", source):
            self.takes_parts = media or not self._shows([Turn("user", PROBE)], PROBE)
        self.kinds = {mark: kind for kind, mark in MARKS.items() if self.takes_parts}
        for mark, kind in list(self.kinds.items()):
            if not self._shows([Turn("user", mark + "a")], f"<{kind}>"):
                del self.kinds[mark]

    def mentions(self, name: str) -> bool:
        return name in self._words

    def adapted(self, chat: Chat) -> tuple[Chat, bool]:
        """The chat with its roles and reasoning as this template takes them, and whether it needs the extension."""
        turns, needs = list(chat.turns), {"tools"} if chat.tools else set()
        last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
        for index, turn in enumerate(turns):
            if turn.role == "developer" and not self.mentions("developer"):
                turn = turn._replace(role="system")
            if turn.role == "assistant" and "</think>" in turn.content and self._doubles_reasoning:
                turn = turn.with_reasoning_apart()
            if turn.reasoning and not self._has_reasoning:
                turn = turn.with_reasoning_inline()
            if index > last_question and "</think>" in turn.content and self._cuts_reasoning:
                turn = turn._replace(content=turn.content.replace("</think>", HIDDEN_TAG * len("</think>")))
            needs.add("calls" if turn.calls else "results" if turn.role == "tool" else turn.role)
            turns[index] = turn
        if "calls" in needs and self._call_style and self._call_style.needs_ids:
            turns = _with_ids(turns)
        return chat._replace(turns=turns), bool(needs - {"user", "assistant"} and needs & self.lacks)

    def text(self, chat: Chat, prompt: bool = False, extend: bool = False) -> str:
        """With `prompt`, the header of the next answer follows the turns."""
        has_tools = any(turn.calls or turn.role == "tool" for turn in chat.turns)
        style = (self._call_style if has_tools else None) or CallStyle()
        return self._run(self._extended if extend else self._own, chat, prompt, style)

    @cached_property
    def lacks(self) -> set[str]:
        """What the template leaves out or refuses, in the words of `extended`."""
        tool = {"name": PROBE, "description": "c", "parameters": {"type": "object", "properties": {}}}
        call = ANSWER._replace(content="", calls=[ToolCall("c", {})]) if self._call_style else ANSWER
        # Some write the system message only while a user's turn is last, so that training would never see it.
        instructed = [Turn("system", PROBE), QUESTION, *[ANSWER] * self._as_trained]
        shown = {
            "system": self._shows(instructed, PROBE),
            "tools": self._shows([QUESTION, ANSWER], PROBE, tools=[{"type": "function", "function": tool}]),
            "calls": self._call_style,
            "results": self._shows([QUESTION, call, Turn("tool", PROBE), ANSWER], PROBE, self._call_style),
        }
        return {name for name, found in shown.items() if not found}

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self.source))

    @cached_property
    def _call_style(self) -> CallStyle | None:
        turns = [QUESTION, Turn("assistant", "", calls=[ToolCall("c", {"d": PROBE})])]
        styles = (CallStyle(*choice) for choice in product(("", None), (False, True), (False, True)))
        return next((style for style in styles if self._shows(turns, PROBE, style)), None)

    @cached_property
    def _has_reasoning(self) -> bool:
        return self._shows([QUESTION, ANSWER._replace(reasoning=PROBE)], PROBE)

    @cached_property
    def _cuts_reasoning(self) -> bool:
        return not self._shows([QUESTION, ANSWER._replace(reasoning=PROBE).with_reasoning_inline()], PROBE)

    @cached_property
    def _doubles_reasoning(self) -> bool:
        """Whether it writes an empty block of its own before one that stands in the text."""
        turns = [QUESTION, ANSWER._replace(reasoning=PROBE).with_reasoning_inline()]
        return self._has_reasoning and self._shows(turns, r"</think>\s*<think>")

    @cached_property
    def _extended(self) -> Any:
        return _compiled(extended(self.source, self.lacks))

    def _shows(self, turns: list[Turn], pattern: str, style: CallStyle | None = None, tools: Any = ()) -> bool:
        turns = _with_ids(turns) if style and style.needs_ids else turns
        try:
            text = self._run(self._own, Chat(turns, tools), turns[-1].role == "user", style or CallStyle())
        except BadRecord:
            return False
        return bool(re.search(pattern, text))

    def _run(self, template: Any, chat: Chat, prompt: bool, style: CallStyle) -> str:
        messages = _messages(chat, style, self._parts if self.takes_parts else str)
        given = {"messages": messages, "tools": list(chat.tools) or None, "add_generation_prompt": prompt}
        try:
            text = template.render({"documents": None, **chat.variables, **self._globals, **given})
        except Exception as error:
            raise BadRecord(f"the chat template refuses it: {error}") from None
        return str(text).replace(HIDDEN_TAG * len("</think>"), "</think>")

    def _parts(self, text: str) -> list[dict[str, str]]:
        """The template supplies the line breaks around media, so those that a record has there are dropped."""
        pieces = re.split(f"\n?([{''.join(self.kinds)}])\n?", text) if self.kinds else [text]
        parts = [{"type": self.kinds[p]} if p in self.kinds else {"type": "text", "text": p} for p in pieces if p]
        return parts or [{"type": "text", "text": ""}]


def _with_ids(turns: Sequence[Turn]) -> list[Turn]:
    """With an id of nine characters for each call that lacks one. Results follow the order of their calls."""
    turns, waiting = list(turns), list[str | None]()
    for index, turn in enumerate(turns):
        if turn.calls:
            calls = [call._replace(id=call.id or f"c{index:05}{number:03}") for number, call in enumerate(turn.calls)]
            turns[index], waiting = turn._replace(calls=calls), [call.id for call in calls]
        elif turn.role == "tool" and waiting:
            turns[index] = turn._replace(extra={"tool_call_id": waiting.pop(0), **turn.extra})
    return turns


@lru_cache(maxsize=16)
def _compiled(source: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # Plain text need not wait for it.

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
    template = jinja.from_string(re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source))
    template.globals = dict(template.globals)  # Jinja copies them for each rendering, and a ChainMap slowly.
    return template


def _messages(chat: Chat, style: CallStyle, content: Callable[[str], Any]) -> list[dict[str, Any]]:
    """The turns as transformers hands them to a template."""
    messages = []
    for turn in chat.turns:
        message = {**turn.extra, "role": turn.role, "content": content(turn.content)}
        if turn.reasoning:
            message |= dict.fromkeys(REASONING_FIELDS, turn.reasoning)
        if turn.calls:
            message["tool_calls"] = [_call(call, style) for call in turn.calls]
            if not turn.content and style.empty is None:
                message["content"] = None
        messages.append(message)
    return messages


def _call(call: ToolCall, style: CallStyle) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if style.as_text else call.arguments
    written = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return written | {"id": call.id} if call.id else written


def _refuse(message: str) -> NoReturn:
    raise BadRecord(message)
