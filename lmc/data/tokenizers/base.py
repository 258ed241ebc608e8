"""What every tokenizer offers."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from lmc.data.example import Span
from lmc.data.fingerprint import hash_of
from lmc.errors import UserError

END = "<|endoftext|>"  # Characters and bytes gain this token where records need an end marker.


class Tokenizer(ABC):
    """Text to ids and back. `encode` adds no marker: a text for a model starts with `start_ids`."""

    unit: Literal["word", "char", "byte", "subword"]
    vocab_size: int
    eos_id: int | None
    start_ids: list[int]
    specials: dict[str, int]  # the tokens that are recognised whole, wherever they stand in a text
    template_tokens: dict[str, str]  # what a chat template knows as eos_token, bos_token and so on
    unknown_id: int | None = None  # the token that appears only in place of text that the vocabulary cannot spell
    chat_template: str | None = None

    @property
    @abstractmethod
    def byte_lengths(self) -> np.ndarray:
        """The UTF-8 bytes of text for which each token stands. Markers stand for none."""

    @property
    def end_token(self) -> str:
        if self.eos_id is None:
            raise UserError(
                f"This tokenizer has no token to end an answer. In training, add one with --data.special_tokens '{END}'"
            )
        return self.template_tokens["eos_token"]

    @cached_property
    def fingerprint(self) -> str:
        return hash_of({name: hashlib.sha256(content).hexdigest() for name, content in self.files().items()})

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0].tolist()

    def start_before(self, text: str) -> list[int]:
        """The start ids, unless the text spells them itself, as one that has been through a template does."""
        return [] if self._start_text and text.lstrip().startswith(self._start_text) else self.start_ids

    def without_end(self, text: str) -> str:
        """A text that is about to get the end token, without one of its own."""
        end, trimmed = self.template_tokens.get("eos_token"), text.rstrip()
        return trimmed.removesuffix(end) if end and trimmed.endswith(end) else text

    @cached_property
    def _start_text(self) -> str:
        return self.decode(self.start_ids).strip()

    def shortened(self, text: str, tokens: int) -> str:
        """A huge text's start, still well over `tokens` long, which spares tokenising what no row can hold."""
        size = 2**12 + 16 * tokens
        while size < len(text) and len(self.encode(text[:size])) < 2 * tokens + 64:
            size *= 4
        return text[:size]

    @abstractmethod
    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    def encode_stream(self, chunks: Iterable[str], counts: Counter[str]) -> Iterator[np.ndarray]:
        """The ids of one long text, in bounded memory. Unknown words are counted in `counts`."""
        return (self.encode_part(part, counts) for part in self.parts(chunks))

    @abstractmethod
    def parts(self, chunks: Iterable[str]) -> Iterator[Any]:
        """One long text in parts that `encode_part` takes in any order."""

    @abstractmethod
    def encode_part(self, part: Any, counts: Counter[str]) -> np.ndarray: ...

    @abstractmethod
    def encode_spans(self, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the spans' joined text, and whether each belongs to a trained span."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    @abstractmethod
    def with_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """This tokenizer with more special tokens. Those that are new take the next ids."""

    @abstractmethod
    def tokens(self) -> list[str | None]:
        """The vocabulary, in the order of its ids."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The files of a folder that `load_tokenizer` reads back."""

    def reserved(self, spans: Sequence[Span]) -> set[int]:
        """The markers that give these spans their structure, and that a literal span therefore must not produce."""
        frame = "".join(span.text for span in spans if not span.literal)
        return {
            self.specials[token] for token in (*self.special_pattern.findall(frame), *self.template_tokens.values())
        }

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({any_of(self.specials)})")


def any_of(tokens: Iterable[str]) -> str:
    """A pattern that matches the longest of these tokens, or nothing if there are none."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
