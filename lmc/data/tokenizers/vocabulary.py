"""Tokenizers of characters, bytes and words."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any, Literal

import numpy as np

from lmc.data.example import Span
from lmc.data.files import whole_words
from lmc.data.tokenizers.base import END, Tokenizer
from lmc.errors import UserError

VOCABULARY_FILE = "vocabulary.json"


@dataclass(unsafe_hash=True)
class Vocabulary(Tokenizer):
    """A list of symbols (words, or the numbers of characters or bytes), and after them any added tokens."""

    unit: Literal["word", "char", "byte"]
    symbols: Sequence[Any]
    added: Sequence[str] = ()
    lower: bool = False
    newline: str | None = None  # The word that a line break becomes. An empty one drops line breaks.
    opening: bool = False  # Whether that word also starts a text.
    unknown: str | None = None  # The word that stands in for any other.

    def __post_init__(self) -> None:
        self._ids = {symbol: index for index, symbol in enumerate(self.symbols)}
        self.vocab_size, end = len(self.symbols) + len(self.added), self.newline or END
        self.specials = {token: index for index, token in enumerate(self.added, len(self.symbols))}
        if self.newline in self._ids:  # A corpus's rule has no symbols yet.
            self.specials[end] = self._ids[end]
        self.eos_id = self.specials.get(end)
        self.start_ids = [self.eos_id] if self.opening and self.eos_id is not None else []
        self.template_tokens = {"eos_token": end} if end in self.specials else {}

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        return np.array([len(self._spelling(index)) for index in range(len(self.symbols))] + [0] * len(self.added))

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.full(256 if self.unit == "byte" else 0x110000, -1, np.int32)
        table[list(self.symbols)] = np.arange(len(self.symbols))
        return table

    def split(self, text: str) -> Any:
        """A text's symbols: a list of words, or an array of numbers."""
        text = text.lower() if self.lower else text
        if self.newline is not None:
            text = text.replace("\n", self.newline and f" {self.newline} ")
        if self.unit == "word":
            return text.split()
        if self.unit == "byte":
            return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)
        return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")

    def _plain(self, text: str, counts: Counter[str]) -> np.ndarray:
        symbols = self.split(text)
        if self.unit == "word":
            ids = np.fromiter(map(self._ids.get, symbols, repeat(-1)), np.int32, len(symbols))
        else:
            ids = self._table[symbols]
        if len(unseen := (ids < 0).nonzero()[0]):
            if self.unknown not in self._ids:
                symbol = symbols[unseen[0]]
                name = {"word": str, "char": chr, "byte": hex}[self.unit](symbol)
                raise UserError(
                    f"{name!r} is not among this tokenizer's {len(self.symbols):,} symbols, which come from the "
                    "text that it was built on. A model trained with --tokenizer byte reads any text"
                )
            ids[unseen] = self._ids[self.unknown]
            counts[f"unseen words, read as {self.unknown}"] += len(unseen)
        return ids

    def _encode(self, text: str, counts: Counter[str], reserved: Iterable[int] = ()) -> np.ndarray:
        if not (self.added and self.special_pattern.search(text)):
            return self._plain(text, counts)
        if text in self.specials and self.specials[text] not in reserved:
            return np.array([self.specials[text]])
        parts = [
            [self.specials[part]] if index % 2 and self.specials[part] not in reserved else self._plain(part, counts)
            for index, part in enumerate(self.special_pattern.split(text))
        ]
        return np.concatenate(parts)

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self._encode(text, Counter()) for text in texts]

    def encode_part(self, part: str, counts: Counter[str]) -> np.ndarray:
        return self._encode(part, counts)

    def parts(self, chunks: Iterable[str]) -> Iterator[str]:
        rest, reach = "", max(map(len, self.added), default=0)
        for chunk in whole_words(chunks) if self.unit == "word" else chunks:
            text = rest + chunk
            cut = len(text)
            if reach and self.unit != "word":  # An added token may straddle two chunks.
                cut = max(0, cut - reach)
                cut = max([cut, *(m.end() for m in self.special_pattern.finditer(text) if m.start() < cut)])
            yield text[:cut]
            rest = text[cut:]
        yield rest

    def encode_spans(self, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        reserved, spans = self.reserved(spans), [span for span in spans if span.text] or spans
        parts = [self._encode(span.text, Counter(), reserved if span.literal else ()) for span in spans]
        return np.concatenate(parts), np.repeat([span.trained for span in spans], list(map(len, parts)))

    def _spelling(self, index: int) -> bytes:
        if not 0 <= index < self.vocab_size:
            raise ValueError(f"id {index} is outside a vocabulary of {self.vocab_size}")
        symbol = self.symbols[index] if index < len(self.symbols) else self.added[index - len(self.symbols)]
        if self.unit == "word":
            return b"\n" if symbol == self.newline else f" {symbol}".encode()
        if isinstance(symbol, str):
            return symbol.encode()
        return bytes([symbol]) if self.unit == "byte" else chr(symbol).encode(errors="replace")

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self._spelling(int(index)) for index in ids).decode(errors="replace")

    def with_tokens(self, tokens: Sequence[str]) -> "Vocabulary":
        new = [token for token in dict.fromkeys(tokens) if token not in self.specials and token not in self._ids]
        return replace(self, added=(*self.added, *new)) if new else self

    def tokens(self) -> list[str | None]:
        return [*(symbol if self.unit == "word" else chr(symbol) for symbol in self.symbols), *self.added]

    def files(self) -> dict[str, bytes]:
        return {VOCABULARY_FILE: json.dumps(asdict(replace(self, symbols=())) | {"symbols": self.symbols}).encode()}


BYTES = Vocabulary("byte", tuple(range(256)))


def count_symbols(rule: Vocabulary, chunks: Iterable[str]) -> Mapping[Any, int]:
    """How often each symbol occurs when `rule` splits the text, in order of first appearance."""
    counts: Counter[Any] = Counter()
    for chunk in whole_words(chunks) if rule.unit == "word" else chunks:
        symbols = rule.split(chunk)
        if rule.unit == "word":
            counts.update(symbols)
            continue
        tally = np.bincount(symbols)
        present = np.flatnonzero(tally).tolist()
        if any(symbol not in counts for symbol in present):
            distinct, firsts = np.unique(symbols, return_index=True)
            present = distinct[np.argsort(firsts)].tolist()
        counts.update({symbol: int(tally[symbol]) for symbol in present})
    return counts
