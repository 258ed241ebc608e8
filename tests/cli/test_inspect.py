"""lmc inspect, and the exit status of data that cannot serve."""

import json

import pytest

from lmc.cli.main import main
from tests.data.samples import chat, prose, write


def inspect(capsys, path, *flags):
    status = main(["inspect", "--data-path", str(path), *map(str, flags)])
    return status, *capsys.readouterr()


@pytest.fixture
def talk(tmp_path):
    write(tmp_path / "train.jsonl", [chat("[b]?\x1b", "yes"), {"id": 2}, chat("a", "b" * 99), chat("a" * 99, "b")])
    write(tmp_path / "valid.jsonl", [chat("held", "out")])
    return tmp_path, "--dataset", "chat", "--tgt_len", 40, "--data.skip_bad", 1, "--data.shuffle", "false"


def test_counts_places_and_marked_rows_are_shown(capsys, talk):
    status, out, _ = inspect(capsys, *talk)
    assert status == 0
    assert "4 records read, 1 bad record skipped, 2 records truncated, 1 record left with nothing to train on" in out
    assert "train.jsonl, line 2: a chat needs a list of turns" in out
    assert "2 rows, 82.5% real tokens" in out
    assert r"User:\n[b]?\x1b\nAssistant:\n⟦yes<|endoftext|>⟧" in out


def test_json_gives_the_same_facts(capsys, talk):
    result = json.loads(inspect(capsys, *talk, "--json", "--split", "valid")[1])
    assert result["vocab_size"] == 257
    assert [(split["split"], split["trained"]) for split in result["splits"]] == [("train", 26), ("valid", 4)]
    spans = [{"text": "User:\nheld\nAssistant:\n", "trained": False}, {"text": "out<|endoftext|>", "trained": True}]
    assert result["rows"] == [[spans]]


def test_a_step_and_its_rows_can_be_chosen(capsys, tmp_path):
    flags = ["--dataset", "text", "--tgt_len", 4, "--batch-size", 2, "--data.shuffle", "false"]
    path = write(tmp_path / "a.txt", "abcdefghijklmnopqrstuvwxyz" * 2)
    out = inspect(capsys, path, *flags, "--step", 2, "--rows", 1)[1]
    assert out.endswith("\n  e⟦fghi⟧\n")
    assert inspect(capsys, path, *flags, "--split", "valid", "--step", 9)[0] == 2
    assert "no test split" in inspect(capsys, path, *flags, "--split", "test")[2]


def test_task_templates_are_read_in_nemo_spelling(capsys, tmp_path):
    recipe = """
model:
  task_templates:
  - taskname: sum
    prompt_template: "{a} + {b} = {c}"
    total_virtual_tokens: 0
    virtual_token_splits: []
    truncate_field: null
    answer_only_loss: True
    answer_field: c
"""
    path = write(tmp_path / "a.jsonl", [{"taskname": "sum", "a": "1", "b": "2", "c": "3"}] * 2)
    status, out, error = inspect(capsys, path, "--dataset", "tasks", write(tmp_path / "tasks.yaml", recipe))
    assert (status, error) == (0, "")
    assert "1 + 2 =⟦ 3<|endoftext|>⟧" in out


@pytest.mark.parametrize("dataset", ["text", "wt103"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no file or folder"),
        ("", "empty, or too short"),
        (prose(3), "Too little to train on"),
        (b"na\xc3\xafve\ncaf\xe9\n", "byte 0xe9 is not valid UTF-8"),
        (b"PK\3\4\0\0", "not a text file"),
    ],
    ids=["missing", "empty", "short", "undecodable", "binary"],
)
def test_data_that_cannot_serve_is_a_mistake(capsys, tmp_path, dataset, content, message):
    path = tmp_path / "book.txt"
    if content is not None:
        write(path, content)
    status, out, error = inspect(capsys, path, "--dataset", dataset)
    assert (status, out) == (2, "")
    assert message in error and "book.txt" in error


def test_a_split_and_a_further_set_cannot_both_be_shown(command):
    status, _, err = command("inspect", "demo", "--split=test", "--valid-set=wiki")
    assert status == 2 and "not allowed with" in err
