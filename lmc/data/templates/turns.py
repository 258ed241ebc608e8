"""A conversation, whichever way its record spelt it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # as records and templates name it
# What stands for a medium in a turn's text: Unicode noncharacters, which no real text has.
MARKS = {"image": "\ufdd3", "video": "\ufdd4", "audio": "\ufdd5"}


class ToolCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    id: str | None = None


class Turn(NamedTuple):
    role: str  # one of ROLES
    content: str
    trained: bool | None = None  # by default, whether it is the assistant's
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    untrained: Sequence[tuple[int, int]] = ()  # stretches of an answer's content, by their start and stop
    extra: Mapping[str, Any] = {}  # further fields for the template, such as a result's `tool_call_id`

    @property
    def is_trained(self) -> bool:
        return self.role == "assistant" if self.trained is None else self.trained

    def with_reasoning_inline(self) -> "Turn":
        if not self.reasoning:
            return self
        thought = f"<think>\n{self.reasoning.strip()}\n</think>\n\n"
        moved = [(start + len(thought), stop + len(thought)) for start, stop in self.untrained]
        return self._replace(content=thought + self.content, reasoning="", untrained=moved)

    def with_reasoning_apart(self) -> "Turn":
        thought = re.match(r"\s*<think>(.*?)</think>\s*", self.content, re.DOTALL)
        if not thought or self.reasoning or self.untrained:
            return self
        return self._replace(content=self.content[thought.end() :], reasoning=thought[1].strip())


class Chat(NamedTuple):
    turns: Sequence[Turn]
    tools: Sequence[Any] = ()  # as OpenAI defines them
    variables: Mapping[str, Any] = {}  # of the template, such as `enable_thinking`
