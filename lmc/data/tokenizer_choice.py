"""Which tokenizer a run gets. One of characters or words is made from its data."""

import string
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from lmc.config.data import DataConfig
from lmc.data.cache import Cache
from lmc.data.corpora import RULES, corpus_tokenizer
from lmc.data.files import existing
from lmc.data.sources import Source
from lmc.data.splits import Part
from lmc.data.tokenizers import BYTES, END, Tokenizer, Vocabulary, count_symbols, load_tokenizer
from lmc.errors import UserError


def choose_tokenizer(config: DataConfig, sources: Sequence[Source], given: Tokenizer | None, cache: Cache) -> Tokenizer:
    """The given tokenizer, or the one named, or a corpus's own, or else bytes; with `data.special_tokens` added."""
    name, parts = config.tokenizer, [part for source in sources for part in source.parts.values()]
    end = [END] if any(part.kind != "text" for part in parts) else []
    if given is not None:
        if name in ("char", "byte") and name != given.unit:
            raise UserError(f"data.tokenizer is {name}, but the model has its own tokenizer: leave the option out")
        tokenizer = given
    elif name is None and len(sources) == 1 and sources[0].dataset in RULES:
        tokenizer = corpus_tokenizer(sources[0].dataset, existing(sources[0].path), sources[0].parts, cache)
    elif name in (None, "byte"):
        tokenizer = BYTES.with_tokens(end)
    elif name == "char":
        if any(part.stream for part in parts):
            raise UserError("data.tokenizer char must read all the text first, so it cannot stream: use byte")
        found = [cache.value(["characters", part.key, part.kind], partial(_characters, part)) for part in parts]
        frames = [ord(character) for task in config.task_templates for character in task.prompt_template]
        tokenizer = Vocabulary("char", sorted(set(chain(frames, *found)))).with_tokens(end)
    else:
        tokenizer = load_tokenizer(name, config.revision_of.get(name))
    return tokenizer.with_tokens(config.special_tokens)


def _characters(part: Part) -> list[int]:
    if part.kind == "text":
        return list(count_symbols(Vocabulary("char", ()), part.read()))
    found = set(string.printable if part.kind == "chat" else "")  # for the prompt formats
    for record in part.read():
        values = [record.value]
        while values:
            value = values.pop()
            if isinstance(value, dict | list):
                values += value.values() if isinstance(value, dict) else value
            elif isinstance(value, str | bytes):
                with suppress(UnicodeError):  # Other bytes are media.
                    found.update(value if isinstance(value, str) else value.decode())
    return sorted(map(ord, found))
