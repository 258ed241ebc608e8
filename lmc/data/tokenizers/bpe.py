"""Training a byte-level BPE like GPT-2's, on a sample of bounded size."""

import re
from collections.abc import Iterable, Iterator, Sequence

from lmc.data.tokenizers.base import END, any_of
from lmc.data.tokenizers.pretrained import stretches
from lmc.errors import UserError, import_extra

SAMPLE = 2**26  # bytes
DISTINCT = 2**23  # bytes of distinct words, for each of which the library needs about 140
REACH = 16  # The sample is spread over at most this many times its size.
PIECE = 2**11  # characters. Merging takes time in the square of a word's length.


def sample(texts: Iterable[str], markers: Sequence[str], size: int, reach: int) -> list[str]:
    """Up to `size` bytes, evenly from the first `reach` of the texts, without the markers that are tokens already."""
    kept: list[bytes] = []
    step, held, seen = 1, 0, 0
    for number, piece in enumerate(_pieces(texts, markers)):
        seen += len(piece) + 64  # A short text still takes room.
        if seen > reach and kept:
            break
        if number % step == 0:
            kept.append(piece)
            held += len(piece) + 64
        if held > size:
            kept, step = kept[::2], 2 * step
            held = sum(len(piece) + 64 for piece in kept)
    return [piece.decode() for piece in kept]


def _pieces(texts: Iterable[str], markers: Sequence[str]) -> Iterator[bytes]:
    marker = re.compile(any_of({END, *markers}))
    for text in texts:
        for part in filter(None, marker.split(text)):
            yield from (piece.encode(errors="replace") for piece in stretches([part], PIECE))


def train_bpe(texts: Sequence[str], size: int) -> str:
    """The tokenizer.json of `size` tokens: the end token, the 256 bytes and the merges. It is deterministic."""
    while sum(len(word.encode()) for word in {word for text in texts for word in text.split()}) > DISTINCT:
        texts = texts[::2]  # In Chinese, say, nearly every word is new.
    library = import_extra("tokenizers", "hf")
    byte_level = library.pre_tokenizers.ByteLevel
    backend = library.Tokenizer(library.models.BPE())
    backend.pre_tokenizer, backend.decoder = byte_level(add_prefix_space=False), library.decoders.ByteLevel()
    options = {"special_tokens": [END], "initial_alphabet": byte_level.alphabet(), "show_progress": False}
    backend.train_from_iterator(texts, library.trainers.BpeTrainer(vocab_size=size, **options))
    if (found := backend.get_vocab_size()) < size:
        raise UserError(
            f"The training text has only enough for --tokenizer bpe:{found}. Give that or less, or more text"
        )
    return str(backend.to_str())
