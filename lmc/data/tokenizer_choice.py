"""Which tokenizer a run gets. One of characters or words, or a new BPE, is made from its data."""

import logging
import string
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from lmc.data.cache import DiskCache
from lmc.data.files import existing
from lmc.data.sources.corpora import RULES, corpus_tokenizer
from lmc.data.sources.splits import DataSource, Split
from lmc.data.token_cache import SplitTokens
from lmc.data.tokenizers import BYTES, END, Tokenizer, Vocabulary, load_tokenizer
from lmc.data.tokenizers.bpe import REACH, SAMPLE, sample, train_bpe
from lmc.data.tokenizers.pretrained import Pretrained
from lmc.data.tokenizers.vocabulary import count_symbols
from lmc.errors import UserError

log = logging.getLogger(__name__)


def new_tokenizer(
    name: str | None, revisions: Mapping[str, str], sources: Sequence[DataSource], more_text: str, cache: DiskCache
) -> Tokenizer:
    """The one that is named, or a corpus's own, or else bytes. One of characters also has those of `more_text`."""
    splits = [split for source in sources for split in source.splits.values()]
    end = [END] if any(split.kind != "text" for split in splits) else []
    if name is None and len(sources) == 1 and sources[0].dataset in RULES:
        return corpus_tokenizer(sources[0].dataset, existing(sources[0].path), sources[0].splits, cache)
    if name in (None, "byte"):
        return BYTES.with_tokens(end)
    if name != "char":
        return load_tokenizer(name, revisions.get(name))
    if any(split.stream for split in splits):
        raise UserError("data.tokenizer char must read all the text first, so it cannot stream: use byte")
    found = [cache.value(["characters", split.key, split.kind], partial(_characters, split)) for split in splits]
    return Vocabulary("char", sorted(set(chain(map(ord, more_text), *found)))).with_tokens(end)


def trained_tokenizer(size: int, trained: Sequence[SplitTokens], cache: DiskCache) -> Tokenizer:
    """A BPE of these training splits. Each gives a share of the sample by its weight, if it has that much."""
    total = sum(own.source.weight for own in trained)
    shares = [int(SAMPLE * own.source.weight / total) for own in trained]

    def train() -> str:
        log.info("Training a tokenizer of %s tokens", f"{size:,}")
        texts: list[str] = []
        for own, share in zip(trained, shares, strict=True):
            reach = share if own.split.stream else REACH * share
            texts += sample(own.texts(), list(own.context.tokenizer.specials), share, reach)
        return train_bpe(texts, size)

    key = ["bpe", size, shares, [own.examples_key() for own in trained], [bool(own.split.stream) for own in trained]]
    return Pretrained(cache.value(key, train), {"eos_token": END}, None)


def _characters(split: Split) -> list[int]:
    if split.kind == "text":
        return list(count_symbols(Vocabulary("char", ()), split.read()))
    found = set(string.printable if split.kind == "chat" else "")  # for the chat templates
    for record in split.read():
        values = [record.value]
        while values:
            value = values.pop()
            if isinstance(value, dict | list):
                values += value.values() if isinstance(value, dict) else value
            elif isinstance(value, str | bytes):
                with suppress(UnicodeError):  # Other bytes are media.
                    found.update(value if isinstance(value, str) else value.decode())
    return sorted(map(ord, found))
