"""Transformer-XL's corpora: their layouts, vocabularies and order."""

import numpy as np
import pytest

from lmc.data.sources.corpora import LM1B
from lmc.errors import UserError
from tests.data.samples import counts, everything, opened, steps, stream_of, targets, write

SPLITS = {"train": "b a A\n\na c\n", "valid": " d d  d a\n", "test": "e a"}


def corpus(folder, splits=SPLITS, name="{}.txt"):
    for split, text in splits.items():
        write(folder / name.format(split), text)
    return folder


def small(path, name, **options):
    return opened(path, name, length=2, batch_size=1, **options)


@pytest.mark.parametrize(
    ("name", "symbols", "valid"),
    [
        ("wt103", ["<eos>", "a", "b", "A", "c", "<unk>"], [5, 5, 5, 1, 0]),
        ("wt2", ["<eos>", "a", "d", "b", "A", "c", "e"], [2, 2, 2, 1, 0]),
        ("ptb", ["<eos>", "a", "d", "b", "c", "e"], [2, 2, 2, 1, 0]),
    ],
)
def test_words_are_ranked_by_count_and_then_first_appearance(tmp_path, name, symbols, valid):
    data = small(corpus(tmp_path), name)
    assert list(data.tokenizer.symbols) == symbols
    assert stream_of(data, "valid") == valid
    assert data.tokenizer.decode(stream_of(data, "train")).lower() == " b a a\n\n a c\n"
    assert stream_of(data, "test")[-1] == 0
    assert counts(data, "valid") == ({"unseen words, read as <unk>": 3} if name == "wt103" else {})


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("wt103", "wikitext-103/wiki.{}.tokens"), ("wt2", "wiki.{}.tokens"), ("ptb", "simple-examples/data/ptb.{}.txt")],
)
def test_an_unpacked_download_reads_like_the_prepared_folder(tmp_path, name, pattern):
    original = corpus(tmp_path / "original", name=pattern)
    write(original / pattern.format("char.train"), "x y z\n" * 9)
    assert small(original, name).fingerprint == small(corpus(tmp_path / "prepared"), name).fingerprint


def test_ordered_rows_match_the_reference_iterator(tmp_path):
    data = opened(corpus(tmp_path, {"train": " ".join("abcdefghijkl"), "valid": "a b"}), "wt103", length=3)
    first, second, again = steps(data, 3)
    assert (first.tokens - 1).tolist() == [[0, 1, 2], [6, 7, 8]]
    assert (second.tokens[:, :2] - 1).tolist() == [[3, 4], [9, 10]]
    assert second.weights.tolist() == [[1, 1, 0]] * 2
    assert [target - 1 for target in targets([first, second])] == [1, 2, 3, 7, 8, 9, 4, 5, 10, 11]
    np.testing.assert_array_equal(again.tokens, first.tokens)
    assert data.steps_per_epoch == 2


def test_context_comes_from_the_same_lane_and_is_not_scored(tmp_path):
    data = opened(corpus(tmp_path, {"train": " ".join("abcdefghijkl"), "valid": "a b"}), "wt103", length=3, context=2)
    first, second = steps(data, 2)
    assert first.weights.tolist() == [[1, 1, 1, 0, 0]] * 2
    assert (second.tokens[:, :4] - 1).tolist() == [[1, 2, 3, 4], [7, 8, 9, 10]]
    assert second.weights.tolist() == [[0, 0, 1, 1, 0]] * 2


def test_enwik8_loses_its_newlines_and_splits_between_bytes(tmp_path):
    raw = ("é\r\nAb" * 20).encode()[:100]  # 90, 5 and 5 bytes, the last from inside a character
    data = small(write(tmp_path / "raw" / "enwik8", raw).parent, "enwik8")
    parts = {"train": raw[:90], "valid": raw[90:95], "test": raw[95:]}
    for split, part in parts.items():
        assert bytes(data.tokenizer.symbols[i] for i in stream_of(data, split)) == part.replace(b"\n", b"")
    spelt = {split: " ".join("\n" if byte == 10 else str(byte) for byte in part) for split, part in parts.items()}
    assert small(corpus(tmp_path / "prepared", spelt), "enwik8").fingerprint == data.fingerprint
    assert (data.tokenizer.unit, data.tokenizer.vocab_size) == ("byte", 5)
    whole = small(tmp_path / "prepared", "enwik8", tokenizer="byte")
    assert bytes(stream_of(whole, "train")) == raw[:90]


def test_text8_trims_each_split(tmp_path):
    raw = " ab c" * 20
    data = small(write(tmp_path / "text8", raw), "text8")
    assert data.tokenizer.decode(stream_of(data, "train")) == raw[:90].strip()
    assert data.tokenizer.decode(stream_of(data, "test")) == "ab c"
    spelt = {"train": " ".join(raw[:90].strip().replace(" ", "_")), "valid": "a b _ c", "test": "a b _ c"}
    assert small(corpus(tmp_path / "prepared", spelt), "text8").fingerprint == data.fingerprint


def test_lm1b_follows_its_word_list_and_never_predicts_the_opening_marker(tmp_path):
    write(tmp_path / "1b_word_vocab.txt", "the 9\n<S> 8\ncat 7\nthe 1\n<UNK> 3\n")
    for number in (1, 2):
        write(tmp_path / LM1B / f"training-monolingual.tokenized.shuffled/news.en-0000{number}-of-00100", "the cat\n")
    write(tmp_path / LM1B / "heldout-monolingual.tokenized.shuffled/news.en.heldout-00000-of-00050", "The cat\nthe\n")
    data = small(tmp_path, "lm1b")
    assert list(data.tokenizer.symbols) == ["the", "<S>", "cat", "<UNK>"]
    assert stream_of(data, "train") == [1, 0, 2, 1, 0, 2, 1]
    assert targets(everything(data, "valid")) == targets(everything(data, "test")) == [3, 2, 1, 0, 1]
    write(tmp_path / "1b_word_vocab.txt", "the\n<S>\n")
    with pytest.raises(UserError, match="must list <UNK>"):
        small(tmp_path, "lm1b")


def test_one_file_of_words_is_cut_between_words(tmp_path):
    data = small(write(tmp_path / "book.txt", "alphabetical " * 13), "wt2")
    assert list(data.tokenizer.symbols) == ["<eos>", "alphabetical"]
    assert len(stream_of(data, "train")) + len(stream_of(data, "valid")) == 14


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("wt103", "notes.md", "prepare_data.py wt103"),
        ("wt103", "train.jsonl", "holds records"),
        ("enwik8", "train.txt", "numbers from 0 to 255"),
        ("text8", "train.txt", "spaces between letters"),
        ("lm1b", "train.txt", "1b_word_vocab.txt"),
    ],
)
def test_the_wrong_kind_of_folder_is_explained(tmp_path, name, file, message):
    with pytest.raises(UserError, match=message):
        small(write(tmp_path / "corpus" / file, "plain words\n" * 20).parent, name)


def test_wikitext_has_its_known_counts(real_data):
    data = opened(real_data / "wikitext-mini", "wt103")
    assert [report.tokens for report in data.reports()] == [217_646, 30_523, 25_769]
    assert data.tokenizer.vocab_size == 13_777
    assert opened(real_data / "wikitext-mini", "wt2").tokenizer.vocab_size == 15_005
