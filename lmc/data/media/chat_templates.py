"""The chat templates of multimodal models, which take a turn as a list of parts and place the media themselves."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from lmc.data.chat import ChatFormat, TemplateFormat, Turn, chat_format, end_token, format_name
from lmc.data.media.samples import MARKS
from lmc.data.tokenizers import Piece, Tokenizer

READS_PARTS = re.compile(r"""['"]image['"]""")


class PartsFormat(TemplateFormat):
    """Such a template writes <image> for an image part. A kind that it does not know stays in the text, as a mark."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.known: dict[str, str] = {}
        super().__init__(tokenizer)
        for kind, mark in MARKS.items():
            self.known[mark] = kind
            try:
                written = f"<{kind}>" in self._run([Turn("user", mark + "a")], False)
            except Exception:  # Some templates refuse a part that they do not know.
                written = False
            if not written:
                del self.known[mark]
        start = tokenizer.decode(tokenizer.start_ids)
        self.start_ids = [] if self._run([Turn("user", "a")], False).startswith(start) else tokenizer.start_ids
        # LLaVA's template ends an answer with a space, from which a model could not learn to stop.
        self.closing = None if self.markers.search(self.end) else end_token(tokenizer)

    def _parts(self, content: str) -> list[dict[str, str]]:
        """The template supplies the line breaks around media, so those that a record has there are dropped."""
        wrapped = content[:1] in (self.OTHER, self.ANSWER) and content.endswith(self.CLOSE)
        opening, text, closing = (content[0], content[1:-1], self.CLOSE) if wrapped else ("", content, "")
        pieces = re.split(f"\n?([{''.join(self.known)}])\n?", text) if self.known else [text]
        parts = [
            {"type": self.known[piece]} if piece in self.known else {"type": "text", "text": opening + piece + closing}
            for piece in pieces
            if piece
        ]
        return parts or [{"type": "text", "text": ""}]

    def _run(self, turns: Sequence[Turn], prompt: bool) -> str:
        listed: Any = [(role, self._parts(content)) for role, content in turns]
        return super()._run([Turn(*turn) for turn in listed], prompt)

    def render(self, turns: Sequence[Turn], *, prompt: bool = False) -> list[Piece]:
        pieces: list[Piece] = []
        for piece in super().render(turns, prompt=prompt):
            if self.closing and piece.trained and not piece.literal and piece.text == self.end and not prompt:
                piece = piece._replace(text=self.closing) if pieces and pieces[-1].trained else piece
            for mark, kind in () if piece.literal else self.known.items():
                piece = piece._replace(text=piece.text.replace(f"<{kind}>", mark))
            pieces.append(piece)
        return pieces


_parts_format = lru_cache(maxsize=4)(PartsFormat)


def media_format(tokenizer: Tokenizer, name: str | None) -> ChatFormat:
    """As `chat_format`, for turns that hold marks."""
    if format_name(tokenizer, name) == "template" and READS_PARTS.search(str(tokenizer.chat_template)):
        return _parts_format(tokenizer)
    return chat_format(tokenizer, name)
