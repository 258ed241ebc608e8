"""Our tokenizers and Hugging Face's, behind one interface."""

import random
from collections import Counter

import numpy as np
import pytest

from lmc.config.data import DataConfig
from lmc.data.loader import open_data
from lmc.data.tokenizers import BYTES, Vocabulary, load_tokenizer, pretrained
from lmc.errors import UserError
from tests.data.samples import CHATML, WORDS, chat, counts, opened, prose, stream_of, subword_tokenizer, write

TEXT = prose(60).replace("cat", "cat<new>").replace("hill ", "hill  \n\n ")


@pytest.fixture(scope="module", params=["byte", "char", "word", "bpe", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    ours = {
        "byte": BYTES,
        "char": Vocabulary("char", sorted(map(ord, set(TEXT)))),
        "word": Vocabulary("word", ["<eos>", *WORDS], newline="<eos>"),
    }
    if request.param in ours:
        return ours[request.param].with_tokens(["<new>"])
    folder = subword_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param, CHATML)
    return load_tokenizer(folder).with_tokens(["<new>"])


def test_text_in_any_chunks_gives_the_ids_of_the_whole(tokenizer, monkeypatch):
    monkeypatch.setattr(pretrained, "STRETCH", 200)
    rng, whole = random.Random(0), tokenizer.encode(TEXT)
    for _ in range(10):
        cuts = [0, *sorted(rng.sample(range(1, len(TEXT)), 300)), len(TEXT)]
        chunks = (TEXT[cuts[index] : cuts[index + 1]] for index in range(301))
        assert np.concatenate([*tokenizer.encode_stream(chunks, Counter())]).tolist() == whole
    if tokenizer.unit != "word":
        assert tokenizer.decode(whole) == TEXT


def test_an_added_token_takes_the_next_id_once(tokenizer):
    assert tokenizer.encode("<new>") == [tokenizer.vocab_size - 1]
    assert tokenizer.with_tokens(["<new>"]).fingerprint == tokenizer.fingerprint
    grown = tokenizer.with_tokens(["<newer>"])
    assert grown.encode("<newer>") == [tokenizer.vocab_size] == [grown.vocab_size - 1]
    assert grown.fingerprint != tokenizer.fingerprint


def test_a_saved_tokenizer_reads_back_the_same(tokenizer, tmp_path):
    for name, content in tokenizer.files().items():
        write(tmp_path / name, content)
    again = load_tokenizer(tmp_path)
    for name in ("fingerprint", "eos_id", "start_ids", "chat_template", "vocab_size", "unit"):
        assert getattr(again, name) == getattr(tokenizer, name)
    assert again.encode(TEXT) == tokenizer.encode(TEXT)
    for name in tokenizer.files():
        write(tmp_path / name, "{")
    with pytest.raises(UserError, match=tmp_path.name):
        load_tokenizer(tmp_path)


def test_tokens_account_for_every_byte(tokenizer):
    text = prose(20)
    # Words and SentencePiece put a space before the start of a line or a text.
    spaces = 20 if tokenizer.unit == "word" else len(tokenizer.start_ids)
    assert tokenizer.byte_lengths[tokenizer.encode(text + "<new>")].sum() == len(text.encode()) + spaces


def test_the_files_of_a_tokenizer_may_be_utf_16_and_a_damaged_one_is_named(tmp_path):
    expected = load_tokenizer(subword_tokenizer(tmp_path, "bpe", CHATML)).fingerprint
    for path in tmp_path.iterdir():
        write(path, path.read_bytes().decode().encode("utf-16"))
    assert load_tokenizer(tmp_path).fingerprint == expected
    write(tmp_path / "config.json", "[" * 10**5)
    with pytest.raises(UserError, match=r"config\.json is damaged"):
        load_tokenizer(tmp_path)


def test_a_start_marker_opens_a_text_and_added_tokens_reach_the_data(tmp_path):
    folder = subword_tokenizer(tmp_path / "tokenizer", "sentencepiece")
    data = opened(write(tmp_path / "a.txt", TEXT), tokenizer=folder, special_tokens=["<new>"])
    ids = stream_of(data, "train")
    assert ids[0] == 0 and ids.count(0) == 1
    assert ids.count(load_tokenizer(folder).vocab_size) == TEXT[: len(TEXT) * 9 // 10].count("<new>") > 0


@pytest.mark.parametrize(
    ("dataset", "name", "content"),
    [("text", "txt", "a z a z"), ("text", "jsonl", [{"text": "a z"}] * 2), ("chat", "jsonl", [chat("a z", "z")])],
)
def test_text_that_a_tokenizer_cannot_spell_is_counted(tmp_path, dataset, name, content):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<unk>", "</s>", "a", "User:", "Assistant:"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    write(tmp_path / "words" / "tokenizer.json", backend.to_str())
    write(tmp_path / "words" / "tokenizer_config.json", '{"unk_token": "<unk>", "eos_token": "</s>"}')
    for split in ("train", "valid"):
        write(tmp_path / f"{split}.{name}", content)
    data = opened(tmp_path, dataset, tokenizer=str(tmp_path / "words"), length=8 if dataset == "chat" else 2)
    assert counts(data)["unknown tokens"] == 2


def test_a_character_that_a_model_never_saw_is_named(tmp_path):
    config = DataConfig(dataset="text", path=str(write(tmp_path / "new.txt", "abaé")))
    with pytest.raises(UserError, match=r"new\.txt: 'é' is not among"):
        open_data(config, 0, Vocabulary("char", [97, 98]), ["valid"], whole_file=True)
