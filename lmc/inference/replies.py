"""A reply as it grows: its tokens, its text, and why it ended."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from lmc.data.prompts import Prompt
from lmc.data.tokenizers import Tokenizer

Finish = Literal["stop", "length"]
Show = Callable[[str], object]  # given each new piece of the text


class Completion(NamedTuple):
    text: str  # the new text, without the stop token or stop text
    tokens: list[int]  # every id that was generated, with any stop token
    finish: Finish


class Reply:
    def __init__(self, number: int, prompt: Prompt, tokenizer: Tokenizer, limit: int, stops: Sequence[str]) -> None:
        self.number, self.prompt, self.limit = number, prompt, limit
        self.tokens: list[int] = []
        self.finish: Finish | None = None
        self.tokenizer, self._stops, self._shown = tokenizer, stops, 0

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.prompt.stop_ids or (self._stops and self._cut(self._decoded()) is not None):
            self.finish = "stop"
        elif len(self.tokens) == self.limit:
            self.finish = "length"

    def text(self) -> str:
        text = self._decoded()
        return text[: self._cut(text)]

    def news(self) -> str:
        """The text not shown before. Half a character, or what may become a stop text, waits for the next token."""
        text = self.text()
        if not self.finish:
            text = text.rstrip("\ufffd")
            begun = (size for stop in self._stops for size in range(len(stop)) if text.endswith(stop[:size]))
            text = text[: len(text) - max(begun, default=0)]
        news, self._shown = text[self._shown :], max(self._shown, len(text))
        return news

    def completion(self) -> Completion:
        assert self.finish
        return Completion(self.text(), self.tokens, self.finish)

    def _decoded(self) -> str:
        """Decoded after the end of the prompt, because some tokenizers drop the space that starts a text."""
        tokens, decode = [token for token in self.tokens if token not in self.prompt.stop_ids], self.tokenizer.decode
        end = [token for token in self.prompt.ids[-4:] if token < self.tokenizer.vocab_size]
        before, whole = decode(end), decode([*end, *tokens])
        return whole[len(before) :] if whole.startswith(before) else decode(tokens)

    def _cut(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stops if stop in text), default=None)
