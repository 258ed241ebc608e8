"""Held-out data is held out, and a folder's splits come only from names that clearly are splits."""

import json
import random
import re

import pytest

from lmc.data.sources import streams
from lmc.errors import UserError
from tests.data.media import making
from tests.data.samples import chat, everything, marked, opened, steps, stream_of, write

TASK = {"taskname": "t", "prompt_template": "{text}"}
FORMS = {
    "documents": (lambda text: {"text": text}, {"packing_buffer": 1, "eval_length": 2000}),
    "chats": (lambda text: chat("?", text), {"dataset": "chat"}),
    "tasks": (lambda text: {"taskname": "t", "text": text}, {"dataset": "tasks", "task_templates": [TASK]}),
    "a stream": (lambda text: chat("?", text), {"dataset": "hf", "streaming": True, "stream_buffer": 50}),
}


def sides(path, form, numbers, **options):
    """The numbers of the records that train, and of those that validate."""
    record, own = FORMS[form]
    records = [record(f"-<{n}>") | ({} if form == "tasks" else {"id": place}) for place, n in enumerate(numbers)]
    data = opened(write(path, records), length=32, batch_size=len(records), **own | options)
    found = (re.findall(r"<(\d+)>", "".join(marked(data, rows))) for rows in (steps(data, 1), everything(data)))
    return [set(map(int, side)) for side in found]


@pytest.mark.parametrize("form", FORMS)
def test_a_record_keeps_its_side_wherever_and_however_often_it_stands(tmp_path, form):
    trained, held_out = sides(tmp_path / "sorted.jsonl", form, range(500))
    assert trained | held_out == set(range(500)) and not trained & held_out
    assert 30 < len(held_out) < 70 and {number // 100 for number in held_out} == set(range(5))
    more = [*range(600), *range(600)]
    random.Random(0).shuffle(more)
    now_trained, now_held_out = sides(tmp_path / "more.jsonl", form, more)
    assert trained < now_trained and held_out < now_held_out and not now_trained & now_held_out


@pytest.mark.parametrize("count", range(2, 12))
def test_a_few_records_leave_neither_side_empty(tmp_path, count):
    trained, held_out = sides(tmp_path / "a.jsonl", "chats", range(100 * count, 101 * count))
    assert trained and held_out and len(trained) + len(held_out) == count


def test_a_few_records_that_are_repeated_all_train_and_their_score_is_not_called_held_out(tmp_path):
    assert sides(tmp_path / "a.jsonl", "chats", [1, 2] * 20) == [{1, 2}, {1, 2}]
    assert "only repeats records that train" in "".join(opened(tmp_path / "a.jsonl", "chat", length=32).describe())


def test_the_tail_can_be_asked_for(tmp_path):
    assert sides(tmp_path / "a.jsonl", "chats", range(30), holdout="tail") == [set(range(27)), {27, 28, 29}]


def test_a_stream_never_trains_on_a_later_copy_of_what_validates(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "EVAL_RECORDS", 60)
    trained, held_out = sides(tmp_path / "a.jsonl", "a stream", [*range(100), *range(100)])
    assert max(held_out) < 60 and trained == set(range(100)) - held_out


def test_pictures_with_one_caption_are_held_out_one_by_one(tmp_path):
    for number in range(100):
        write(tmp_path / f"{number}.png", making.grey(number))
    records = [{"image": f"{number}.png", "text": "ab"[number // 50]} for number in range(100)]
    data = making.opened(write(tmp_path / "a.jsonl", records), dataset="hf")
    labels = [record.fields["text"] for record in data.parts("valid")[0].read()]
    assert set(labels) == {"a", "b"} and len(labels) < 25


@pytest.mark.parametrize("files", [{"a.txt": "text " * 9}, dict.fromkeys(["train.csv", "val.csv"], "text\nabcdefghij")])
def test_a_hash_is_refused_where_nothing_is_held_out_by_it(tmp_path, files):
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(UserError, match=r"data\.holdout does not apply"):
        opened(tmp_path, holdout="hash")


def read(folder, names, **options):
    """For each split, the files whose text it holds."""
    for name in names:
        text = f"<{name}>" * 3
        write(folder / name, json.dumps({"text": text}) if name.endswith(".jsonl") else text)
    data = opened(folder, **options)
    texts = {split: data.tokenizer.decode(stream_of(data, split)) for split in data.splits}
    return {split: {name for name in names if f"<{name}>" in text} for split, text in texts.items()}


@pytest.mark.parametrize(
    "titles",
    [
        ["the_night_train.txt", "the_test_pilot.txt"],
        ["train to paris.txt", "a test.txt", "val_and_i.txt"],
        ["night_train/1.txt", "test_pilot/1.txt"],
        ["night_train.jsonl", "test_pilot.jsonl"],
    ],
)
def test_a_title_is_no_split(tmp_path, titles):
    ending = titles[0].rpartition(".")[2]
    names = [*titles, *(f"{name}.{ending}" for name in ("emma", "kim", "she", "zadig"))]
    found = read(tmp_path, names, holdout="tail")
    assert "test" not in found and found["train"] | found["valid"] == set(names) and found["train"] >= set(titles)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("wiki.train.tokens", "wiki.test.tokens"),
        ("reviews_train_01.txt", "reviews_test.txt"),
        ("imdb_train.jsonl", "held_out_test.jsonl"),
        ("book.txt", "test.txt"),
    ],
)
def test_a_clear_name_is_a_split(tmp_path, train, test):
    valid = train.replace("train", "val") if "train" in train else "val.txt"
    assert read(tmp_path, [train, valid, test]) == {"train": {train}, "valid": {valid}, "test": {test}}


@pytest.mark.parametrize(
    "names",
    [
        ["train.txt", "emma.txt"],
        ["train.txt", "valid.txt", "train_extra.txt"],
        ["the_train.txt", "the_test.txt", "emma.txt"],
        ["train/a.txt", "valid/a.txt", "more/a.txt"],
    ],
)
def test_no_file_is_left_out_unless_that_is_asked_for(tmp_path, names):
    with pytest.raises(UserError, match=f"none has {names[-1]}. .*--data.skip_other_files"):
        read(tmp_path, [*names, "README.txt"])
    assert set().union(*read(tmp_path, names, skip_other_files=True).values()) == set(names[:-1])


def test_a_run_inside_the_data_folder_is_not_data(tmp_path):
    before = read(tmp_path, ["a.txt", "b.txt"])
    for name in ("config.yaml", ".lock", "tokenizer/vocabulary.json"):
        write(tmp_path / "artifacts/run" / name, "\0")
    assert read(tmp_path, ["a.txt", "b.txt"]) == before


def test_no_shard_is_left_out_and_none_loses_its_questions_for_its_name(tmp_path):
    members = {"llava/0.png": making.grey(0), "llava/0.json": {"question": "Which?", "answer": "this"}}
    for name in ("llava-train-0.tar", "llava-val-0.tar"):
        making.shard(tmp_path / name, members)
    assert "Which?" in making.texts(making.opened(tmp_path, dataset="webdataset"))[0]
    making.shard(tmp_path / "more.tar", members)
    with pytest.raises(UserError, match=r"none has more\.tar"):
        making.opened(tmp_path, dataset="webdataset")
