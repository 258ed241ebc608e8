"""Hugging Face tokenizers. They run on the `tokenizers` library alone, which starts far sooner than transformers."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from lmc.data.example import Span
from lmc.data.tokenizers.base import END, Tokenizer
from lmc.errors import import_extra

STRETCH = 2**14  # Characters that are tokenised at once; the library needs some hundred bytes for each.
# The last place to cut a text that no token offsets: before a lone space, or failing that after a lone line break.
CUTS = (
    re.compile(r".*\S(?= \S)", re.DOTALL),
    re.compile(r".*\w\n(?=\w)", re.DOTALL),
    re.compile(r".*\w(?=\W)", re.DOTALL),
)


class Pretrained(Tokenizer):
    unit = "subword"

    def __init__(self, definition: str, named: dict[str, str], chat_template: str | None) -> None:
        self.definition, self.named, self.chat_template = definition, named, chat_template
        self.backend = import_extra("tokenizers", "hf").Tokenizer.from_str(definition)
        self.backend.no_truncation()
        self.backend.no_padding()
        probe = self.backend.encode("a")
        self.start_ids = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
        self.backend.post_processor = None  # It adds the markers, and trims white space out of offsets.
        self.vocab_size = max(self.backend.get_vocab().values(), default=-1) + 1
        self.specials = {token.content: index for index, token in self.backend.get_added_tokens_decoder().items()}
        end, unknown = named.get("eos_token") or named.get("sep_token") or END, named.get("unk_token", "")
        self.eos_id = self.specials.get(end)
        self.unknown_id = None if unknown in (end, END) else self.specials.get(unknown)  # GPT-2 names its end token so.
        self.template_tokens = ({"eos_token": end} if end in self.specials else {}) | named

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        decoder = json.dumps(json.loads(self.definition)["decoder"])

        def length(token: str) -> int:
            if "ByteLevel" in decoder:
                return len(token)
            if "WordPiece" in decoder:
                return len(token[2:].encode()) if token.startswith("##") else len(token.encode()) + 1
            return 1 if re.fullmatch("<0x..>", token) else len(token.replace("▁", " ").replace("</w>", " ").encode())

        lengths = np.zeros(self.vocab_size, np.int64)
        for token, index in self.backend.get_vocab().items():
            lengths[index] = length(token)
        for index, token in self.backend.get_added_tokens_decoder().items():
            lengths[index] = 0 if token.special else len(token.content.encode())
        return lengths

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        # Bytes that are not UTF-8, as in enwik8 or a terminal's arguments, arrive as lone surrogates.
        texts = [text if text.isascii() else text.encode(errors="replace").decode() for text in texts]
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts)]

    def _after(self, befores: Sequence[str], texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text where it follows another, without the space that some tokenizers put at a start."""
        heads, wholes = self._ids(befores), self._ids([a + b for a, b in zip(befores, texts, strict=True)])
        return [
            whole[len(head) :] if whole[: len(head)] == head else self._ids([text])[0]
            for head, whole, text in zip(heads, wholes, texts, strict=True)
        ]

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        short = iter(self._ids([text for text in texts if len(text) <= 16 * STRETCH]))
        return [
            np.array(next(short), np.int32)
            if len(text) <= 16 * STRETCH
            else np.concatenate([*self.encode_stream([text], Counter())])
            for text in texts
        ]

    def parts(self, chunks: Iterable[str]) -> Iterator[list[str]]:
        """Some stretches, after the character that comes before them."""
        each, before = stretches(chunks, STRETCH), ""
        while group := list(islice(each, 16)):
            yield [before, *group]
            before = group[-1][-1:]

    def encode_part(self, part: list[str], counts: Counter[str]) -> np.ndarray:
        befores = [stretch[-1:] for stretch in part[:-1]]
        return np.concatenate([np.array(ids, np.int32) for ids in self._after(befores, part[1:])])

    def encode_spans(self, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        text = "".join(span.text for span in spans)
        encoding, sizes = self.backend.encode(text), [len(span.text) for span in spans]
        ids, offsets = np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int64).reshape(-1, 2)
        offsets[:, 1] = np.minimum(np.maximum(offsets[:, 1], offsets[:, 0] + 1), len(text))

        def touching(flags: Sequence[bool]) -> np.ndarray:
            totals = np.concatenate([[0], np.cumsum(np.repeat(flags, sizes))])
            return totals[offsets[:, 1]] > totals[offsets[:, 0]]

        flags = [span.trained for span in spans]
        trained, cuts = touching(flags), {}  # tokens to spell in two halves, each with the place of its cut
        # A token may join an answer to the spaces before it, but not to more: a prompt has to end between tokens.
        for place in np.flatnonzero(trained & touching([not flag for flag in flags])):
            start, stop = offsets[place]
            cut = start + int(np.argmax(np.repeat(flags, sizes)[start:stop]))
            shares_a_character = np.count_nonzero((offsets[:, 0] < stop) & (offsets[:, 1] > start)) > 1
            if text[start:cut].strip(" ") and not shares_a_character and ids[place] not in self.specials.values():
                cuts[place] = cut, False
        if any(span.literal and self.special_pattern.search(span.text) for span in spans):
            forged = np.isin(ids, list(self.reserved(spans))) & ~touching([not span.literal for span in spans])
            for place in np.flatnonzero(forged):  # In two halves, a marker is ordinary text.
                if len(marker := text[slice(*offsets[place])].lstrip()) > 1 and marker.rstrip() in self.specials:
                    cuts[place] = offsets[place, 1] - len(marker) + 1, trained[place]
        if not cuts:
            return ids, trained
        parts = [[pair] for pair in zip(ids, trained, strict=True)]
        for place, (cut, first_trained) in cuts.items():
            first, second = self._after(["0", "0"], [text[offsets[place, 0] : cut], text[cut : offsets[place, 1]]])
            parts[place] = [(index, first_trained) for index in first] + [(index, trained[place]) for index in second]
        pairs = np.array([pair for part in parts for pair in part], np.int32)
        return pairs[:, 0], pairs[:, 1].astype(bool)

    def decode(self, ids: Iterable[int]) -> str:
        return str(self.backend.decode([int(index) for index in ids], skip_special_tokens=False))

    def with_tokens(self, tokens: Sequence[str]) -> "Pretrained":
        if not (new := [token for token in dict.fromkeys(tokens) if token not in self.specials]):
            return self
        backend = type(self.backend).from_str(self.definition)
        backend.add_special_tokens(new)
        return Pretrained(backend.to_str(), self.named, self.chat_template)

    def tokens(self) -> list[str | None]:
        return [self.backend.id_to_token(index) for index in range(self.vocab_size)]

    def files(self) -> dict[str, bytes]:
        # The general class takes tokenizer.json as it is, where a model's own class would rebuild parts of it.
        config = self.template_tokens | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        files = {
            "tokenizer.json": self.definition,
            "tokenizer_config.json": json.dumps(config, indent=2, sort_keys=True),
        }
        files |= {"chat_template.jinja": self.chat_template} if self.chat_template else {}
        return {name: text.encode() for name, text in files.items()}


def stretches(chunks: Iterable[str], size: int) -> Iterator[str]:
    """The same text in stretches that can be tokenised apart."""
    text = ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > size:
            match = next(filter(None, (cut.match(text, start, start + size) for cut in CUTS)), None)
            end = match.end() if match else start + size
            yield text[start:end]
            start = end
        text = text[start:]
    yield text
