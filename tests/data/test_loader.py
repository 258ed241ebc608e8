"""Windows of text and documents, their order, mixtures, and data that cannot serve."""

import gzip
import random
from collections import Counter

import numpy as np
import pytest

from lmc.config.data import DataConfig
from lmc.data.loader import open_data
from lmc.data.rows.order import Draws, shuffled
from lmc.data.rows.prefetch import TrainBatches
from lmc.data.tokenizers import BYTES
from lmc.errors import UserError
from tests.data.samples import (
    assert_same,
    chat,
    counts,
    everything,
    marked,
    opened,
    prose,
    steps,
    stream_of,
    targets,
    write,
)

DISTINCT = "".join(map(chr, range(0x4E00, 0x4E00 + 230)))  # With the char tokenizer, an id is its place.
DOCUMENTS = [{"text": line} for line in prose(60).splitlines()]


@pytest.fixture
def distinct(tmp_path):
    return write(tmp_path / "distinct.txt", DISTINCT)


@pytest.mark.parametrize("tokenizer", ["char", "byte"])
def test_the_last_tenth_of_a_file_validates(tmp_path, tokenizer):
    text = prose()
    data, cut = opened(write(tmp_path / "a book.txt", text), tokenizer=tokenizer), len(text) * 9 // 10
    assert data.splits == ("train", "valid")
    assert data.tokenizer.decode(stream_of(data, "train")) == text[:cut]
    assert data.tokenizer.decode(stream_of(data, "valid")) == text[cut:]
    first = text[cut].encode() if tokenizer == "char" else b"."
    assert data.target_bytes("valid") == len(text[cut:].encode()) - len(first)


def test_a_whole_file_can_be_scored(distinct):
    data = open_data(DataConfig(dataset="text", path=str(distinct)), 0, BYTES, ["valid"], whole_file=True)
    assert bytes(stream_of(data, "valid")) == DISTINCT.encode()


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("TRAIN.TXT", "Validation.txt", "test-00.txt"),
        ("train/a.txt", "dev/a.txt", "test/deep/a.txt"),
        ("my_train.txt", "my_val.txt", "test_set.txt"),
        ("train_data.txt", "eval_data.txt", "test_data.txt"),
    ],
)
def test_a_folder_names_its_splits(tmp_path, names):
    texts = {split: f"the text that is in {split}\n" for split in ("train", "valid", "test")}
    for name, text in zip(names, texts.values(), strict=True):
        write(tmp_path / name, text)
    data = opened(tmp_path)
    assert {split: bytes(stream_of(data, split)).decode() for split in data.splits} == texts


def test_the_files_that_are_read_are_named_and_backups_are_not_read(tmp_path):
    for name in ("train.txt", "train.text", "train.txt.bak", "train.txt~", "valid.txt", "README.md"):
        write(tmp_path / "data" / name, f"the text of {name}")
    data = opened(tmp_path / "data")
    assert bytes(stream_of(data, "valid")) == b"the text of valid.txt"
    assert next(data.reports()).source.endswith("train.text and train.txt")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["dev_notes_train.txt", "dev_notes_test.txt"], "dev_notes_train.txt is named like both the train and the val"),
        (["valid.txt", "test.txt"], "name the training files train"),
        (["train.bin", "val.bin"], "holds token ids, from which no tokenizer can be made"),
        (["a.txt", "a.txt.GZ"], "a.txt and a.txt.GZ look like the same data twice"),
        (["train.csv", "train.jsonl"], "train.csv and train.jsonl look like the same data twice"),
        (["a.txt.LZ4"], "not a text file. Unpack it"),
    ],
)
def test_a_folder_that_would_mislead_is_refused(tmp_path, names, message):
    for name in names:
        write(tmp_path / "data" / name, np.arange(1, 99, dtype="<u2").tobytes())
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "data")


def test_a_folder_without_splits_is_one_text(tmp_path):
    write(tmp_path / "b" / "c.md.gz", gzip.compress(b"second file, packed\n"))
    write(tmp_path / "a.txt", "first file")
    for name in (".hidden", "a.txt~", "~$a.txt", "Thumbs.db"):
        write(tmp_path / name, b"\0")
    data = opened(tmp_path)
    assert bytes(stream_of(data, "train") + stream_of(data, "valid")) == b"first file\nsecond file, packed\n"


def test_evaluation_scores_every_target_once_with_the_context_asked_for(distinct):
    rng = random.Random(0)
    for _ in range(40):
        length, context = rng.randint(1, 250), rng.choice([0, rng.randint(1, 9)])
        stride = rng.choice([None, rng.randint(1, length + context)])
        data = opened(distinct, tokenizer="char", eval_length=length, context=context, eval_stride=stride)
        batches = everything(data, "train", rng.randint(1, 7))
        assert targets(batches) == list(range(1, 207))
        for batch in batches:
            scored, least = batch.weights > 0, length + context - stride if stride else context
            assert batch.tokens.shape[1] == length + context
            assert (batch.targets == batch.tokens + 1)[scored].all()
            assert (batch.positions >= np.minimum(least, batch.tokens))[scored].all()


def test_hosts_share_out_evaluation_even_when_one_has_no_row(distinct):
    data = opened(distinct, tokenizer="char", eval_length=64)
    first, second = (list(data.eval_batches("valid", 2, [row])) for row in (0, 1))
    assert (len(first), len(second)) == (1, 1)
    assert (targets(first), targets(second)) == (list(range(208, 230)), [])


def test_shuffled_windows_cover_the_text_in_a_new_order_each_epoch(distinct):
    data = opened(distinct, tokenizer="char", context=3)
    assert data.steps_per_epoch == 13
    batches = steps(data, 26)
    for epoch in (batches[:13], batches[13:]):
        assert set(targets(epoch)) == set(range(1, 207))
    assert all(batch.weights.tolist() == [[0] * 3 + [1] * 8] * 2 for batch in batches)
    assert all((batch.targets == batch.tokens + 1).all() for batch in batches)
    assert targets(batches[:13]) != targets(batches[13:])
    assert targets(steps(opened(distinct, tokenizer="char", context=3, seed=1), 13)) != targets(batches[:13])
    assert targets(steps(opened(distinct, tokenizer="char", shuffle=False), 1))[:8] == list(range(1, 9))


@pytest.mark.parametrize("count", [1, 2, 3, 17, 64, 1000])
def test_each_epoch_is_a_permutation(count):
    for epoch in (0, 1, 2**40):
        assert sorted(shuffled(epoch * count + np.arange(count), count, 5)) == list(range(count))


def test_the_shuffle_is_even():
    firsts = Counter(shuffled(np.arange(5000) * 10, 10, 0).tolist())
    assert len(firsts) == 10 and all(400 < count < 600 for count in firsts.values())


@pytest.mark.parametrize("kind", ["text", "ordered", "documents", "packed", "chat", "mixture"])
def test_a_row_depends_only_on_its_step_and_number(tmp_path, kind):
    text, documents = write(tmp_path / "a.txt", prose(20)), write(tmp_path / "b.jsonl", DOCUMENTS[:20])
    talk = write(tmp_path / "c.jsonl", [chat("?", str(number)) for number in range(20)])
    options = {
        "text": {"path": text},
        "ordered": {"path": text, "shuffle": False},
        "documents": {"path": documents},
        "packed": {"path": documents, "packing_buffer": 8},
        "chat": {"path": talk, "dataset": "chat"},
        "mixture": {"path": "", "mixture": [f"{text}=1", f"{documents}=2", f"chat:{talk}=1"]},
    }[kind] | {"length": 40, "batch_size": 4}
    data = opened(**options)
    assert data.steps_per_epoch < 18
    whole = steps(data, 20)
    assert_same(steps(opened(**options), 13, start=7), whole[7:])
    share = steps(opened(**options), 20, rows=[3, 1])
    assert_same(share, [[leaf[[3, 1]] for leaf in batch[:5]] for batch in whole])
    far = steps(data, 2, start=3_000_000_000)
    assert_same(steps(data, 1, start=3_000_000_001), far[1:])


def test_documents_end_with_a_marker_and_share_no_attention_or_target(tmp_path):
    write(tmp_path / "train.jsonl", DOCUMENTS)
    write(tmp_path / "valid.jsonl", [{"text": "abc"}, {"text": " "}, {"text": "de"}])
    data = opened(tmp_path)
    (batch,) = everything(data, size=1)
    assert batch.weights.tolist() == [[1, 1, 1, 0, 1, 1, 0, 0]]
    assert batch.segments.tolist() == [[1, 1, 1, 1, 2, 2, 0, 0]]
    assert batch.positions.tolist() == [[0, 1, 2, 3, 0, 1, 0, 0]]
    assert marked(data, [batch]) == ["a[bc<|endoftext|>]", "d[e<|endoftext|>]"]
    assert counts(data, "valid") == {"records read": 3, "records left with nothing to train on": 1}
    assert data.target_bytes("valid") == 3


def test_the_text_field_can_be_chosen(tmp_path):
    renamed = write(tmp_path / "b.jsonl", [{"text": "other", "Body": record["text"]} for record in DOCUMENTS])
    assert opened(renamed, text_field="body").fingerprint == opened(write(tmp_path / "a.jsonl", DOCUMENTS)).fingerprint


def test_a_mixture_keeps_its_proportions_and_scores_all_its_sources(tmp_path, monkeypatch):
    write(tmp_path / "a=1.txt", "a" * 100)
    write(tmp_path / "b.txt", "b" * 900)
    monkeypatch.chdir(tmp_path)
    data = opened("", mixture=["a=1.txt=3", "text:b.txt=1"], batch_size=8)
    for batch in steps(data, 5):
        assert Counter(batch.tokens[:, 0].tolist()) == {ord("a"): 6, ord("b"): 2}
    assert bytes(targets(everything(data))) == b"a" * 9 + b"b" * 89
    assert opened("", mixture=["a=1.txt=1", "b.txt=1"]).fingerprint != data.fingerprint
    anchored = data.config.anchored()
    monkeypatch.chdir("/")
    assert open_data(anchored, 0).fingerprint == data.fingerprint


@pytest.mark.parametrize("item", ["a.txt", "a.txt=0", "a.txt=-1", "a.txt=nan", "a.txt=inf", "=1", "a.txt=1e-9"])
def test_a_mixture_needs_sound_weights(item):
    with pytest.raises(UserError, match="takes items such as"):
        DataConfig().replace({"mixture": [item, "b.txt=1"]})


def test_a_loader_that_dies_raises_in_the_reader():
    class Failing(Draws):
        def take(self, draws):
            if draws[0] > 0:
                raise MemoryError
            return "batch"

    batches = TrainBatches(Failing(), lambda step: Failing().take([step]), 0)
    assert next(batches) == "batch"
    for _ in range(2):
        with pytest.raises(MemoryError):
            next(batches)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "text", {"subset": "en"}, "data.subset does not apply"),
        ("a.txt", "text", {"dataset": "hf", "splits": ["train=a"]}, "data.splits does not apply"),
        ("a.jsonl", [chat("a", "b")] * 9, {"dataset": "chat", "prompt_format": "template"}, "has no chat template"),
        ("a.txt", "text", {"streaming": True}, "data.streaming does not apply"),
        ("a.txt", "text", {"packing_buffer": 4}, "data.packing_buffer does not apply"),
        ("a.txt", "text", {"prompt_format": "plain"}, "data.prompt_format does not apply"),
        ("a.txt", "text", {"skip_bad": 1}, "data.skip_bad does not apply"),
        ("a.jsonl", [chat("a", "b")], {"dataset": "chat", "context": 4}, "data.context does not apply"),
        ("a.jsonl", [chat("a", "b")], {"dataset": "chat", "eval_stride": 4}, "data.eval_stride does not apply"),
        ("a.jsonl", [chat("a", "b")] * 9, {}, "line 1: this is not a document: use --dataset chat"),
        ("a.jsonl", [{"texts": "a"}] * 9, {}, "data.text_field.*Did you mean texts"),
        ("a.txt", "text", {"tokenizer": "./missing"}, "Cannot load the tokenizer"),
    ],
)
def test_options_that_do_not_suit_the_data_are_refused(tmp_path, name, content, options, message):
    with pytest.raises(UserError, match=message):
        opened(write(tmp_path / name, content), **options)


def test_a_folder_that_links_to_itself_is_refused(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(UserError, match="links to a folder that holds it"):
        opened(tmp_path)
