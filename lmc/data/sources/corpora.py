"""The six corpora of Transformer-XL: where their files lie, and how their vocabularies are made."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from lmc.data.cache import DiskCache
from lmc.data.files import (
    EXTENSIONS,
    PACKED,
    BadFile,
    between,
    extension,
    read_bytes,
    read_joined,
    read_text,
    whole_words,
)
from lmc.data.sources.splits import SPLIT_NAMES, Split, find_splits
from lmc.data.tokenizers.vocabulary import Vocabulary, count_symbols
from lmc.errors import UserError

RULES = {
    "wt103": Vocabulary("word", (), newline="<eos>", unknown="<unk>"),
    "wt2": Vocabulary("word", (), newline="<eos>", unknown="<unk>"),
    "ptb": Vocabulary("word", (), lower=True, newline="<eos>", unknown="<unk>"),
    # One <S> between sentences is both the last target of one and the first input of the next.
    "lm1b": Vocabulary("word", (), newline="<S>", opening=True, unknown="<UNK>"),
    "enwik8": Vocabulary("byte", (), newline=""),
    "text8": Vocabulary("char", (), lower=True, newline=""),
}
LM1B = "1-billion-word-language-modeling-benchmark-r13output"
LM1B_TRAIN = "training-monolingual.tokenized.shuffled/news.en-*"
LM1B_HELD_OUT = "heldout-monolingual.tokenized.shuffled/news.en.heldout-00000-of-00050"
LM1B_VOCABULARY = "1b_word_vocab.txt"
# Names in the original downloads, below the folder into which they were unpacked.
ORIGINALS = {
    "wt103": ("wiki.{}.tokens", "wikitext-103/wiki.{}.tokens"),
    "wt2": ("wiki.{}.tokens", "wikitext-2/wiki.{}.tokens"),
    "ptb": ("ptb.{}.txt", "data/ptb.{}.txt", "simple-examples/data/ptb.{}.txt"),
}


def _files(name: str, folder: Path, split: str) -> list[Path]:
    if name == "lm1b":
        pattern = LM1B_TRAIN if split == "train" else LM1B_HELD_OUT
        patterns: Sequence[str] = (pattern, f"{LM1B}/{pattern}")
    else:
        patterns = [pattern.format(split) for pattern in ORIGINALS.get(name, ())]
    for pattern in (f"{split}.txt", *patterns):
        if paths := sorted(folder.glob(pattern)):
            return paths
    return [path for path in find_splits(folder).get(split, []) if path.suffix != ".raw"]


def _as_text(blocks: Iterable[bytes]) -> Iterator[str]:
    """Bytes as text that encodes to the same bytes again, even where a split begins inside a character."""
    return codecs.iterdecode(blocks, "utf-8", "surrogateescape")


def _prepared(name: str, paths: Sequence[Path]) -> Iterator[str]:
    """The text that prepared files spell out: enwik8's as numbers, and text8's with a space after each letter."""
    if name == "enwik8":
        chunks = whole_words(read_joined(paths))
        try:
            yield from _as_text(bytes(map(int, chunk.replace("\n", " 10 ").split())) for chunk in chunks)
        except ValueError:
            raise BadFile(f"{paths[0]} should hold numbers from 0 to 255; for plain text use --dataset text") from None
    elif name == "text8":
        for chunk in whole_words(read_joined(paths)):
            if re.search(r"\S\S", chunk):
                raise BadFile(f"{paths[0]} should have spaces between letters; for plain text use --dataset text")
            yield "".join(chunk.split()).replace("_", " ")
    else:
        yield from read_joined(paths, end_line=True)


def raw_split(name: str, path: Path, split: str | None) -> Iterator[str]:
    """A split of the original enwik8 or text8, or all of it. The last two twentieths validate and test."""
    size = sum(map(len, read_bytes(path)))
    cuts = (0, size - size // 20 * 2, size - size // 20, size)
    start, stop = (0, size) if split is None else cuts[list(SPLIT_NAMES).index(split) :][:2]
    chunks = _as_text(between(read_bytes(path), start, stop))
    if name == "enwik8":
        yield from chunks
        return
    space = None  # White space is held back until a letter follows, which trims both ends.
    for chunk in chunks:
        text = chunk.lstrip() if space is None else space + chunk
        if text:
            yield text.rstrip()
            space = text[len(text.rstrip()) :]


def corpus_splits(name: str, path: Path, cache: DiskCache, whole_file: bool) -> dict[str, Split]:
    """The splits of a corpus, from Transformer-XL's layout or that of the original download."""

    def prepared(paths: list[Path]) -> Split:
        if extension(paths[0]) in EXTENSIONS:
            raise UserError(f"{paths[0]} holds records, which {name} does not: use --dataset text, chat or tasks")
        return Split.of_files(paths, name, cache, lambda: _prepared(name, paths))

    def raw(split: str | None) -> Split:
        return Split.of_files([path], [name, "raw", split], cache, lambda: raw_split(name, path, split))

    if path.is_dir():
        if found := {split: prepared(paths) for split in SPLIT_NAMES if (paths := _files(name, path, split))}:
            return found
        if not (path / name).is_file():
            raise UserError(
                f"{path} has no train.txt, valid.txt or test.txt, nor the files of the {name} download. Fetch them "
                f"with: python tools/prepare_data.py {name} {path}. For your own text, use --dataset text"
            )
        path = path / name
    if RULES[name].unit == "word" or re.fullmatch(r"(train|valid|test)\.txt", PACKED.sub("", path.name.lower())):
        return {"train": prepared([path])}
    return {"train": raw(None)} if whole_file else {split: raw(split) for split in SPLIT_NAMES}


def corpus_tokenizer(name: str, path: Path, splits: dict[str, Split], cache: DiskCache) -> Vocabulary:
    """The corpus's own vocabulary: the line marker, then symbols by falling count and first appearance."""
    rule = RULES[name]
    if name == "lm1b":
        return replace(rule, symbols=_listed_words(path))
    counted = [splits[split] for split in SPLIT_NAMES if split in splits and (split == "train" or name != "wt103")]

    def symbols() -> list[Any]:
        counts = count_symbols(rule, chain.from_iterable(own.read() for own in counted))
        ranked = sorted(counts, key=lambda symbol: -counts[symbol])
        return list(dict.fromkeys([rule.newline] * bool(rule.newline) + ranked + [rule.unknown] * (name == "wt103")))

    return replace(rule, symbols=cache.value(["vocabulary", name, [own.key for own in counted]], symbols))


def _listed_words(path: Path) -> list[str]:
    places = [folder / LM1B_VOCABULARY for folder in (path, path.absolute().parent)]
    file = next((place for place in places if place.is_file()), None)
    if file is None:
        raise UserError(f"lm1b needs {places[0]}. Fetch it with: python tools/prepare_data.py lm1b {path}")
    words = dict.fromkeys(line.split()[0] for line in "".join(read_text(file)).split("\n") if line.strip())
    if missing := {"<S>", "<UNK>"} - set(words):
        raise UserError(f"{file} must list {' and '.join(sorted(missing))}")
    return list(words)
