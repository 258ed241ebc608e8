"""Hugging Face data sets, streamed or not, and TensorFlow Datasets. All are local."""

import json
import socket
import sys
from contextlib import closing

import pytest

from lmc.config import Config
from lmc.config.data import DataConfig
from lmc.data.loader import open_data
from lmc.data.rows import split_rows
from lmc.data.sources import streams
from lmc.errors import TransientError, UserError
from lmc.parallel.mesh import build_mesh
from lmc.training.prepare import prepare
from tests.data.samples import (
    CHATML,
    assert_same,
    chat,
    counts,
    everything,
    marked,
    opened,
    prose,
    steps,
    subword_tokenizer,
    write,
)

DOCUMENTS = [{"text": f"<{number}> {line}"} for number, line in enumerate(prose(60).splitlines())]
CHATS = [chat(f"{number}?", f"<{number}>") for number in range(60)]


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    asked = []

    def refuse(host, *rest, **options):
        asked.append(host)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert not asked


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    return datasets


def numbers(data, batches):
    """Which of CHATS these rows hold."""
    return [int(text.split("[<")[1].split(">")[0]) for text in marked(data, batches)]


def shards(folder, records, ending):
    """Three files of training records."""
    import pyarrow.parquet

    folder.mkdir(parents=True, exist_ok=True)
    for number in range(3):
        path, some = folder / f"train-0000{number}-of-00003{ending}", records[number * 20 :][:20]
        if ending == ".parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(some), path, row_group_size=7)
        else:
            write(path, some if ending == ".jsonl" else "text\n" + "".join(record["text"] + "\n" for record in some))
    return folder


@pytest.mark.parametrize(("records", "kind"), [(DOCUMENTS, "text"), (CHATS, "chat")], ids=["documents", "chats"])
def test_every_layout_gives_the_tokens_of_json_lines(tmp_path, datasets, records, kind):
    expected = opened(write(tmp_path / "a.jsonl", records), kind, length=64).fingerprint
    datasets.Dataset.from_list(records).save_to_disk(tmp_path / "saved")
    hub_like = shards(tmp_path / "repository" / "data", records, ".parquet").parent
    for path in (tmp_path / "a.jsonl", hub_like / "data", hub_like, tmp_path / "saved"):
        assert opened(path, "hf", length=64).fingerprint == expected


def test_a_file_that_is_renamed_into_another_split_is_read_there(tmp_path, datasets):
    folder = shards(tmp_path / "repository" / "data", DOCUMENTS, ".parquet")
    for path, name in zip(sorted(folder.iterdir()), ("train-0", "train-1", "validation-1"), strict=True):
        path.rename(folder / f"{name}.parquet")
    assert counts(opened(folder.parent, "hf"))["records read"] == 40
    (folder / "train-1.parquet").rename(folder / "validation-0.parquet")
    assert counts(opened(folder.parent, "hf"))["records read"] == 20


def test_a_subset_is_chosen_by_name(tmp_path, datasets):
    folder = tmp_path / "repository"
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in ("few", "many"))
    write(folder / "README.md", f"---\nconfigs:\n{configs}---\n")
    write(folder / "few.jsonl", DOCUMENTS[:10])
    write(folder / "many.jsonl", DOCUMENTS)
    assert [counts(opened(folder, "hf", subset=name, holdout="tail"))["records read"] for name in ("few", "many")] == [
        9,
        54,
    ]
    with pytest.raises(UserError, match=r"Cannot read the data set .*few"):
        opened(folder, "hf", subset="other")


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("below", ["", "data"])
def test_splits_with_other_names_are_chosen(tmp_path, datasets, below, streaming):
    own = {"train_sft": CHATS[:20], "test_sft": CHATS[20:25], "train_gen": CHATS[25:50], "test_gen": CHATS[50:]}
    for name, records in own.items():
        write(tmp_path / "chats" / below / f"{name}-00000-of-00001.jsonl", records)
    options = {"streaming": streaming, "length": 64}
    data = opened(tmp_path / "chats", "hf", splits=["train=train_sft", "valid=test_sft", "test=test_gen"], **options)
    assert sorted(numbers(data, steps(data, 10))) == list(range(20))
    assert numbers(data, everything(data)) == list(range(20, 25))
    assert numbers(data, everything(data, "test")) == list(range(50, 60))
    with pytest.raises(UserError, match=r"has no split tset_sft, only .*test_sft"):
        opened(tmp_path / "chats", "hf", splits=["train=train_sft", "valid=tset_sft"], **options)
    if below:
        with pytest.raises(UserError, match=r"has the splits .*train_sft.*--data.splits train=NAME"):
            opened(tmp_path / "chats", "hf", **options)


def test_a_split_that_is_chosen_to_validate_does_not_also_test(tmp_path):
    write(tmp_path / "train.jsonl", CHATS[:50])
    write(tmp_path / "test.jsonl", CHATS[50:])
    data = opened(tmp_path, "hf", splits=["valid=test"], length=64)
    assert data.splits == ("train", "valid") and numbers(data, everything(data)) == list(range(50, 60))


def test_the_order_of_the_splits_is_no_part_of_a_runs_identity():
    assert DataConfig(splits=["valid=b", "train=a"]) == DataConfig(splits=["train=a", "valid=b"])


@pytest.mark.parametrize("items", [["train"], ["train="], ["eval=a"], ["train=a", "train=b"], ["train=a", "valid=a"]])
def test_each_split_needs_a_name_of_its_own(items):
    with pytest.raises(UserError, match=r"data\.splits takes"):
        DataConfig().replace({"splits": items})


@pytest.mark.parametrize("own", [{"subset": "en"}, {"splits": ["train=a"]}, {"streaming": True}])
def test_a_new_file_is_scored_whole_under_the_options_of_a_run(tmp_path, monkeypatch, own):
    monkeypatch.setattr(streams, "EVAL_RECORDS", 10)
    config = DataConfig(dataset="hf", path=str(write(tmp_path / "a.jsonl", CHATS)), length=64, **own)
    data = open_data(config, 0, splits=["valid"], whole_file=True)
    assert numbers(data, everything(data)) == list(range(60))


@pytest.mark.parametrize("layout", ["plain", "template"])
def test_a_run_records_that_its_data_set_held_chats(tmp_path, layout):
    tokenizer = subword_tokenizer(tmp_path / "tokenizer", "bpe", CHATML if layout == "template" else None)
    for records, expected in ((CHATS, layout), (DOCUMENTS, None)):
        options = {"dataset": "hf", "path": str(write(tmp_path / "a.jsonl", records)), "tokenizer": tokenizer}
        given = Config().replace({f"data.{name}": value for name, value in options.items()} | {"optim.steps": 9})
        config, _, data, *_ = prepare(given, build_mesh(given.mesh))
        assert (config.data.prompt_format, config.data.chats) == (expected, bool(expected))
        assert open_data(config.data, 0).fingerprint == data.fingerprint


def test_a_stream_that_breaks_off_is_a_failure_and_not_a_mistake(tmp_path, datasets):
    shards((folder := tmp_path / "stream") / "data", CHATS, ".parquet")
    data = opened(folder, "hf", streaming=True, stream_buffer=10, length=64)
    (folder / "data" / "train-00002-of-00003.parquet").unlink()
    with pytest.raises(TransientError, match="Cannot read the data set"):
        steps(data, 30)


# Loose files are read by lmc, and a folder laid out as on the hub by `datasets`.
@pytest.mark.parametrize(("below", "ending"), [("", ".csv"), ("data", ".jsonl"), ("data", ".parquet")])
def test_a_stream_resumes_exactly_again_and_again_on_any_hosts(tmp_path, datasets, below, ending):
    shards((folder := tmp_path / "stream") / below, DOCUMENTS, ending)
    data = opened(folder, "hf", streaming=True, stream_buffer=11, length=48, batch_size=4)
    whole = steps(data, 30)
    assert data.steps_per_epoch is None
    state, places = None, set()
    for start in range(0, 30, 3):
        rows = [[0, 1, 2, 3], [3], [0, 1]][start // 3 % 3]
        with closing(data.train_batches(start, rows, state)) as batches:
            some = [next(batches) for _ in range(3)]
            state = json.loads(json.dumps(batches.state()))
        assert_same(some, [[leaf[rows] for leaf in batch[:5]] for batch in whole[start : start + 3]])
        places.add(state["place"] and state["place"]["records"])
    assert len(places) > 3 and state["draw"] > 80


@pytest.mark.parametrize("below", ["", "data"])
def test_a_stream_trains_each_record_once_a_pass_and_never_those_that_validate(tmp_path, datasets, below):
    shards((folder := tmp_path / "stream") / below, CHATS, ".jsonl")
    data = opened(folder, "hf", streaming=True, stream_buffer=20, length=64)
    held_out = numbers(data, everything(data))
    assert held_out == [1, 5, 19, 37, 38, 48]
    seen = numbers(data, steps(data, 54))
    assert sorted(seen[:54]) == sorted(seen[54:]) == [number for number in range(60) if number not in held_out]
    assert seen[:54] != seen[54:]


def test_a_stream_in_a_mixture_resumes_exactly(tmp_path, datasets):
    items = [f"hf:{shards(tmp_path / 'stream', CHATS, '.jsonl')}=2", f"text:{write(tmp_path / 'a.txt', prose())}=1"]
    data = opened("", mixture=items, streaming=True, stream_buffer=10, packing_buffer=10, length=64, batch_size=4)
    with closing(data.train_batches(0, range(4))) as batches:
        for _ in range(6):
            next(batches)
        state = json.loads(json.dumps(batches.state()))
        assert_same(steps(data, 9, start=6, state=state), [next(batches) for _ in range(9)])


def test_a_bad_record_far_into_a_stream_is_named_or_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(split_rows.log, "warning", lambda _, place: warnings.append(place))
    warnings = []
    lines = [*map(json.dumps, CHATS[:25]), "{oops", *map(json.dumps, CHATS[25:])]
    path = write(tmp_path / "a.jsonl", "\r\n".join(lines).encode("utf-16"))
    options = {"streaming": True, "stream_buffer": 10, "length": 64}
    with pytest.raises(UserError, match=r"a\.jsonl, line 26: not valid JSON"):
        steps(opened(path, "hf", **options), 20)
    assert len(steps(opened(path, "hf", skip_bad=1, **options), 70)) == 70
    assert len(warnings) == 1 and "line 26" in warnings[0]


def test_an_arrow_file_is_read_and_a_text_file_streams_its_lines(tmp_path, datasets):
    expected = opened(write(tmp_path / "a.jsonl", DOCUMENTS), length=64)
    datasets.Dataset.from_list(DOCUMENTS).save_to_disk(tmp_path / "saved")
    assert opened(next((tmp_path / "saved").glob("*.arrow")), "hf", length=64).fingerprint == expected.fingerprint
    lines = write(tmp_path / "a.txt", "\r\n\r\n".join(record["text"] for record in DOCUMENTS).encode("utf-16"))
    assert_same(*(steps(opened(path, "hf", streaming=True), 9) for path in (lines, tmp_path / "a.jsonl")))
    assert_same(*(steps(opened(lines, "hf", streaming=True, text_field=name), 9) for name in ("body", "text")))


@pytest.mark.parametrize("streaming", [False, True])
def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path, datasets, streaming):
    with pytest.raises(UserError, match="there is no file or folder"):
        opened("data/missing.jsonl", "hf", streaming=streaming)


def test_tfds_is_read_without_tensorflow(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))

    def prepared(name, features, records):
        class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                return tfds.core.DatasetInfo(
                    builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
                )

            def _split_generators(self, manager):
                return {
                    "train": self._generate_examples(records[:54]),
                    "validation": self._generate_examples(records[54:]),
                }

            def _generate_examples(self, some):
                yield from enumerate(some)

        Builder.name = name
        Builder(data_dir=tmp_path / "tfds", file_format="array_record").download_and_prepare()
        return tmp_path / "tfds" / name

    text = tfds.features.Text()
    turns = tfds.features.Sequence({"role": text, "content": text})
    for name, features, records in (("text", {"text": text}, DOCUMENTS), ("chat", {"messages": turns}, CHATS)):
        expected = opened(write(tmp_path / f"{name}.jsonl", records), name, length=64, holdout="tail")
        for place in (prepared(f"tiny_{name}", features, records), f"tiny_{name}"):
            data = opened(place, "tfds", length=64)
            assert_same(steps(data, 3, start=5) + everything(data), steps(expected, 3, start=5) + everything(expected))
    swapped = opened("tiny_chat", "tfds", length=64, splits=["train=validation", "test=train"])
    assert numbers(swapped, everything(swapped, "test")) == list(range(54))
    assert "tensorflow" not in sys.modules
    with pytest.raises(UserError, match="tfds build"):
        opened(tmp_path / "tfds", "tfds")
