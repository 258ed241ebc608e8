"""Other tools' files of tokens, and the order in which a large run of tokens is read."""

import json
import struct
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from lmc.config.data import DataConfig
from lmc.data.loader import open_data
from lmc.data.tokenizers import BYTES, END
from lmc.data.tokens import shards, stored_rows
from lmc.data.tokens.storage import SizedFile
from lmc.errors import UserError
from tests.data.samples import assert_same, everything, prose, steps, subword_tokenizer, targets, write

TOKENIZER = BYTES.with_tokens([END])
TEXTS = [f"{number} {line}" * (1 + 9 * (number % 50 == 0)) for number, line in enumerate(prose(300).splitlines())]
DOCUMENTS = [[*text.encode(), 256] for text in TEXTS]


def ids(documents, dtype="<u2"):
    return np.concatenate(documents).astype(dtype).tobytes()


def nanogpt(stem, documents, dtype="<u2"):
    write(stem.with_suffix(".bin"), ids(documents, dtype))


def llmc(stem, documents, wide=False):
    header = np.zeros(256, "<i4")
    header[:3] = *((20240801, 7) if wide else (20240520, 1)), sum(map(len, documents))
    write(stem.with_suffix(".bin"), header.tobytes() + ids(documents, "<u4" if wide else "<u2"))


def megatron(stem, documents, dtype="<u2", sentences=1):
    lengths = np.array([len(part) for document in documents for part in np.array_split(document, sentences)])
    offsets, firsts = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize, np.arange(len(documents) + 1)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(firsts))
    arrays = lengths.astype("<i4"), offsets.astype("<i8"), (firsts * sentences).astype("<i8")
    write(stem.with_suffix(".idx"), header + b"".join(array.tobytes() for array in arrays))
    nanogpt(stem, documents, dtype)


def datatrove(stem, documents, width=2):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    file = TokenizedFile(str(stem.parent), f"{stem.name}.ds", save_final_metadata=True, token_size=width)
    for document in documents:
        file.write(document, None)
    file.close()


def opened(path, dataset="tokens", seed=0, **options):
    config = DataConfig(dataset=dataset, path=str(path), **{"length": 16, "batch_size": 4} | options)
    return open_data(config, seed, TOKENIZER)


def written(folder, writer, *more):
    for name, part in {"x_train_1": DOCUMENTS[:100], "x_train_2": DOCUMENTS[100:270], "x_val": DOCUMENTS[270:]}.items():
        writer(folder / name, part, *more)
    return folder


@pytest.fixture
def in_blocks(monkeypatch):
    """Some 50 blocks in 7 groups, and an index of several pages."""
    for name, value in {"SMALL": 0, "BLOCK": 256, "GROUP": 8, "SCORED_BLOCK": 64}.items():
        monkeypatch.setattr(stored_rows, name, value)
    monkeypatch.setattr(shards, "PAGE", 8)


@pytest.fixture
def source(tmp_path):
    write(tmp_path / "source/train.jsonl", [{"text": text} for text in TEXTS[:270]])
    write(tmp_path / "source/valid.jsonl", [{"text": text} for text in TEXTS[270:]])
    return tmp_path / "source"


@pytest.mark.parametrize(
    "how",
    [(nanogpt,), (llmc,), (llmc, True), (megatron,), (megatron, "<i4", 2), (datatrove,), (datatrove, 4)],
    ids=lambda how: f"{how[0].__name__}{how[1:]}",
)
def test_each_format_gives_the_rows_of_its_source(tmp_path, source, monkeypatch, how):
    monkeypatch.setattr(shards, "PAGE", 8)
    folder = written(tmp_path / "ids", *how)
    packing = [{"packing_buffer": 20}] * (how[0] in (megatron, datatrove))
    for options in ({}, {"context": 5, "eval_stride": 7}, {"shuffle": False}, *packing):
        ours, theirs = opened(folder, **options), opened(source, "text", **options)
        assert ours.steps_per_epoch == theirs.steps_per_epoch
        assert_same(steps(ours, 12, 150), steps(theirs, 12, 150))
        assert_same(everything(ours, size=32), everything(theirs, size=32))


def test_a_path_may_be_a_prefix_an_index_or_a_pattern_and_a_last_tenth_validates(tmp_path):
    megatron(tmp_path / "a", DOCUMENTS)
    each = [opened(tmp_path / name) for name in ("a", "a.idx", "*.bin", "")] + [opened(tmp_path / "a.bin", "text")]
    assert len({data.fingerprint for data in each}) == 1
    train, valid = (report.tokens for report in each[0].reports())
    assert train in np.cumsum(list(map(len, DOCUMENTS))) and 0.09 < valid / (train + valid) < 0.12


def test_a_bare_file_can_be_wider_or_one_text_and_a_loss_mask_is_kept(tmp_path):
    narrow, wide = written(tmp_path / "narrow", nanogpt), written(tmp_path / "wide", nanogpt, "<u4")
    assert_same(steps(opened(wide, token_dtype="uint32"), 3), steps(opened(narrow), 3))
    assert targets(everything(opened(narrow, join_documents=True))) == np.concatenate(DOCUMENTS[270:])[1:].tolist()
    masked = written(tmp_path / "masked", datatrove)
    write(masked / "x_val.ds.loss", (np.concatenate(DOCUMENTS[270:]) == 256).tobytes())
    assert targets(everything(opened(masked))) == [256] * 30
    write(masked / "x_train_1.ds.loss", (np.concatenate(DOCUMENTS[:100]) == 256).tobytes())
    with pytest.raises(UserError, match=r"x_train_2\.ds has no loss mask"):
        opened(masked)
    write(narrow / "x_train_3.bin", b"")
    with pytest.raises(UserError, match=r"x_train_3\.bin is empty"):
        opened(narrow)


@pytest.mark.parametrize("end", [[], [1]])
def test_a_start_token_opens_a_document(tmp_path, end):
    tokenizer, documents = subword_tokenizer(tmp_path / "t", "sentencepiece"), [[0, 7, 8, *end], [0, 9, *end]] * 10
    for split in ("train", "val"):
        llmc(tmp_path / "ids" / split, documents, wide=True)
    data = open_data(DataConfig(dataset="tokens", path=f"{tmp_path}/ids", tokenizer=tokenizer, length=16), 0)
    batches = everything(data)
    assert targets(batches) == [token for document in documents for token in document[1:]]
    assert not any(batch.positions[batch.tokens == 0].any() for batch in batches)


def test_packed_rows_follow_an_edit_that_the_fingerprint_misses(tmp_path):
    documents = [[7] * 99 + [256] for _ in range(2000)]
    megatron(tmp_path / "val", documents[:3])
    for token in (7, 250):
        documents[90][5] = token
        megatron(tmp_path / "train", documents)
        assert token in targets(steps(opened(tmp_path, packing_buffer=4, length=100, batch_size=2000), 1))


def test_tokens_can_be_a_further_validation_set(tmp_path, source):
    nanogpt(tmp_path / "more", DOCUMENTS[270:])
    data = opened(source, "text", valid=[f"more=tokens:{tmp_path}/more.bin"])
    assert_same(everything(data, data.valid_sets["more"]), everything(data))


def test_the_fingerprint_follows_the_tokens_and_not_their_place(tmp_path):
    one, other = (written(tmp_path / name, nanogpt) for name in "ab")
    assert opened(one).fingerprint == opened(other).fingerprint
    nanogpt(other / "x_train_2", DOCUMENTS[100:270][::-1])
    assert opened(one).fingerprint != opened(other).fingerprint


@pytest.mark.parametrize(
    ("how", "damage", "options", "message"),
    [
        ((llmc,), (".bin", -2), {}, r"x_train_2\.bin is cut short: .* its header gives"),
        ((megatron,), (".bin", -2), {}, r"x_train_2\.bin is cut short: .*x_train_2\.idx gives"),
        ((megatron,), (".idx", -8), {}, r"x_train_2\.idx is cut short"),
        ((megatron,), (".idx", None), {}, r"x_train_2\.bin has no index"),
        ((megatron,), (".bin", None), {}, r"x_train_2\.bin, which is missing"),
        ((datatrove,), (".ds", -2), {}, r"x_train_2\.ds is cut short"),
        ((datatrove,), (".ds.index", -8), {}, r"x_train_2\.ds has .* but its index ends at"),
        ((nanogpt,), (".bin", -1), {}, r"x_train_2\.bin is cut short"),
        ((nanogpt, "<u4"), None, {}, r"x_train_1\.bin has the wrong width.*token_dtype uint32"),
        ((nanogpt, ">u2"), None, {}, r"x_train_1\.bin: token 0 has the id 12,288, beyond the tokenizer's vocabulary"),
        ((llmc,), None, {"token_dtype": "uint32"}, r"x_train_1\.bin holds uint16"),
        ((nanogpt,), None, {"packing_buffer": 9}, "packing_buffer does not apply"),
        ((megatron,), None, {"join_documents": True}, "join_documents does not apply"),
        ((megatron,), None, {"text_field": "body"}, "text_field acts before there are tokens"),
    ],
)
def test_files_and_options_that_would_mislead_are_refused(tmp_path, how, damage, options, message):
    written(tmp_path, *how)
    if damage:
        file = tmp_path / f"x_train_2{damage[0]}"
        file.write_bytes(file.read_bytes()[: damage[1]]) if damage[1] else file.unlink()
    with pytest.raises(UserError, match=message):
        opened(tmp_path, **options)


def test_an_id_that_the_sample_misses_is_refused_when_it_is_read(tmp_path, in_blocks, monkeypatch):
    monkeypatch.setattr("lmc.data.tokens.opening.SAMPLE", 1)
    nanogpt(tmp_path / "a", [*DOCUMENTS[:100], [999], *DOCUMENTS[100:]])
    data = opened(tmp_path)
    with pytest.raises(UserError, match=r"a\.bin: token [\d,]+ has the id 999"):
        steps(data, int(data.steps_per_epoch) + 1)


def rows_of(batches):
    """Each row's segments, as tokens and targets."""
    rows = ((batch, row) for batch in batches for row in range(len(batch.tokens)))
    return [
        [(*batch.tokens[row][inside], *batch.targets[row][inside], *batch.weights[row][inside]) for inside in masks]
        for batch, row in rows
        for masks in [[batch.segments[row] == number for number in range(1, batch.segments[row].max() + 1)]]
    ]


@pytest.mark.parametrize(
    "options", [{}, {"context": 3}, {"packing_buffer": 9}, {"packing_buffer": 9, "shuffle": False}]
)
def test_in_blocks_an_epoch_has_all_that_its_source_has_in_another_order(tmp_path, source, in_blocks, options):
    ours, theirs = opened(written(tmp_path / "ids", megatron), **options), opened(source, "text", **options)
    count = round(theirs.steps_per_epoch * 4)
    expected = Counter(segment for row in rows_of(steps(theirs, count // 4 + 1))[:count] for segment in row)
    rows = rows_of(steps(ours, count // 2 + 40))
    segments = [segment for row in rows for segment in row]
    assert Counter(segments[: expected.total()]) == expected
    assert ours.steps_per_epoch == pytest.approx(theirs.steps_per_epoch, rel=0.15)
    assert (segments[expected.total() :][:20] == segments[:20]) == ("shuffle" in options)
    assert_same(everything(ours, size=32), everything(theirs, size=32))


@pytest.mark.parametrize("options", [{}, {"packing_buffer": 9}, {"shuffle": False}])
@pytest.mark.parametrize("mixed", [False, True])
def test_in_blocks_rows_are_the_same_on_any_hosts_and_after_resuming(tmp_path, source, in_blocks, options, mixed):
    folder = written(tmp_path / "ids", megatron)
    place = {"path": "", "mixture": [f"tokens:{folder}=3", f"text:{source}=1"]} if mixed else {"path": folder}
    whole = steps(opened(**place, **options), 130)
    with closing(opened(**place, **options).train_batches(0, [0])) as batches:
        for _ in range(100):
            next(batches)
        state = json.loads(json.dumps(batches.state()))
    assert bool(state) == ("packing_buffer" in options)
    for rows, bookmark in (([0, 1], state), ([3], None)):
        resumed = steps(opened(**place, **options), 30, 100, rows, bookmark)
        assert_same(resumed, [type(batch)(*(leaf[rows] for leaf in batch[:5])) for batch in whole[100:]])
    if "shuffle" not in options:  # A bookmark of another seed's is no guide.
        other = opened(**place, seed=1, **options)
        assert_same(steps(other, 2, 100, None, state), steps(other, 2, 100))


def test_a_mixture_in_blocks_keeps_its_shares_and_takes_each_row_once(tmp_path, in_blocks):
    for name, first in (("a", 0), ("b", 128)):
        nanogpt(tmp_path / name / "train", [first + np.random.default_rng(0).integers(1, 128, 8001)])
        nanogpt(tmp_path / name / "val", DOCUMENTS[:2])
    rows = rows_of(steps(opened("", mixture=[f"{tmp_path}/a=3", f"{tmp_path}/b=1"]), 100))
    assert sum(row[0][0] < 128 for row in rows) == 300 and len({tuple(row) for row in rows}) == 400


def test_a_host_reads_only_the_blocks_of_its_rows_and_ahead(tmp_path, in_blocks, monkeypatch):
    monkeypatch.setattr(stored_rows, "GROUP", 16)
    monkeypatch.setattr("lmc.data.tokens.opening.SAMPLE", 4)
    nanogpt(tmp_path / "train", [np.random.default_rng(0).integers(1, 256, 256 * 160 + 1)])
    nanogpt(tmp_path / "val", DOCUMENTS[:2])
    starts, array = [], SizedFile.array

    def noted(file, dtype, start, stop, offset):
        starts.append(start)
        return array(file, dtype, start, stop, offset)

    blocks = []
    for rows in ([0, 1], [2, 3]):
        data = opened(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(SizedFile, "array", noted)
            steps(data, 64 * 2 - 8, rows=rows)  # most of two groups, by when the third has been asked for
            for result in list(data._rows["train"][0]._blocks[0].text._blocks.values()):
                result.wait()
        blocks.append(starts[:])
        starts.clear()
    assert [len(own) for own in blocks] == [24, 24] and len({*blocks[0], *blocks[1]}) == 48
