"""Follows a record's words through a chat template, which seldom says where it puts them.

Each fragment is wrapped in Unicode noncharacters with its number, and found again in the output. White space and
the tags that templates look for stay outside, so that trimming and splitting work as they do without the wrapping.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lmc.data.templates.rendering import HIDDEN_TAG
from lmc.data.templates.turns import MARKS, Chat, Turn

OPEN, NUMBER, CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
WRAPPED = re.compile(f"{OPEN}([^{OPEN}{NUMBER}]*){NUMBER}(\\d+){CLOSE}")
UNWRAPPED = re.compile(
    f"(</?(?:think|tools|tool_call|tool_response)>|/(?:no_)?think\\b|[{''.join(MARKS.values())}{HIDDEN_TAG}]+)"
)


class Fragment(NamedTuple):
    turn: int  # -1 for the tools and variables
    field: str  # content, reasoning, call or other
    offset: int = 0  # in that field


class Found(NamedTuple):
    number: int
    start: int
    stop: int


class Traced(NamedTuple):
    """A template's output without the wrapping, and where the fragments stand in it."""

    text: str
    found: Sequence[Found]

    @classmethod
    def of(cls, wrapped: str) -> "Traced":
        text, *rest = WRAPPED.split(wrapped)
        texts, found, size = [text], [], len(text)
        for words, number, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            found.append(Found(int(number), size, size + len(words)))
            texts += [words, after]
            size += len(words) + len(after)
        return cls("".join(texts), found)


class Tracer:
    """Holds the `chat` with its fragments wrapped. Structured values are wrapped only where they spell a `marker`."""

    def __init__(self, chat: Chat, markers: re.Pattern[str]) -> None:
        self.fragments: list[Fragment] = []
        self._markers = markers
        turns = [self._turn(turn, index) for index, turn in enumerate(chat.turns)]
        self.chat = Chat(turns, self._value(chat.tools, -1), self._value(chat.variables, -1))

    def _turn(self, turn: Turn, index: int) -> Turn:
        calls = [
            call._replace(
                name=self._text(call.name, index, "call"),
                arguments=self._value(call.arguments, index),
                id=self._value(call.id, index),
            )
            for call in turn.calls
        ]
        return turn._replace(
            content=self._text(turn.content, index, "content"),
            reasoning=self._text(turn.reasoning, index, "reasoning"),
            calls=calls,
            extra=self._value(turn.extra, index),
        )

    def _text(self, text: str, turn: int, field: str) -> str:
        parts, offset = UNWRAPPED.split(text) if text else [], 0
        for place, part in enumerate(parts):
            if place % 2 == 0 and (words := part.strip()):
                lead = len(part) - len(part.lstrip())
                wrapped = f"{OPEN}{words}{NUMBER}{len(self.fragments)}{CLOSE}"
                parts[place] = part[:lead] + wrapped + part[lead + len(words) :]
                self.fragments.append(Fragment(turn, field, offset + lead))
            offset += len(part)
        return "".join(parts)

    def _value(self, value: Any, turn: int) -> Any:
        if isinstance(value, dict):
            return {self._value(key, turn): self._value(inner, turn) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._value(inner, turn) for inner in value]
        return self._text(value, turn, "other") if isinstance(value, str) and self._markers.search(value) else value
