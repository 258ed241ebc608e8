"""--data.valid"""

import json

import pytest

from lmc.config.data import DataConfig
from lmc.errors import UserError
from tests.data.samples import chat, everything, marked, opened, prose, write
from tests.runs import TINY, checksums, metrics, write_text


def test_further_sets_are_scored_and_change_nothing_else(command, tiny_text, tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text(tmp_path / "other.txt", 200, seed=1)
    write(tmp_path / "notes.jsonl", [{"text": "the cat sat"}] * 3)
    train = [*TINY, "--mesh.data=1", f"--data-path={tiny_text}", "--model-save-dir=runs"]
    sets = ["--data.valid", "other=other.txt", "notes=notes.jsonl"]
    assert "; notes " in command("train", *train, *sets).err
    [run] = (tmp_path / "runs").iterdir()
    lines = metrics(run)
    assert checksums(run) == checksums(tiny_run) and sum("eval_loss/notes" in line for line in lines) == 3
    assert [{name: line[name] for name in line if "/" not in name} for line in lines] == metrics(tiny_run)
    assert (
        "valid/notes: " in (shown := command("inspect", *train, *sets, "--valid-set=notes").out) and "he cat" in shown
    )

    monkeypatch.chdir("/")
    scored = json.loads(command("eval", f"{run}@last", "--mesh.data=1", "--json").out)
    alone = json.loads(
        command("eval", f"{run}@last", "--mesh.data=1", "--json", f"--data-path={tmp_path}/other.txt").out
    )
    assert scored["eval_loss/other"] == lines[-1]["eval_loss/other"] == alone["loss"] and "eval_loss/other" not in alone
    monkeypatch.chdir(tmp_path)
    assert command("train", *train).status == 0 and list((tmp_path / "runs").iterdir()) == [run]


def test_a_set_is_of_any_kind_and_gives_its_held_out_split(tmp_path):
    write(tmp_path / "splits/train.txt", "trains " * 9)
    write(tmp_path / "splits/test.txt", "tests")
    talk, text = write(tmp_path / "talk.jsonl", [chat("Q", "A")]), write(tmp_path / "a.jsonl", [{"text": prose()}] * 2)
    data = opened(text, valid=[f"talk=chat:{talk}", f"splits={tmp_path}/splits"], length=64)
    assert data.fingerprint == opened(text, length=64).fingerprint
    assert [marked(data, everything(data, split)) for split in data.valid_sets.values()] == [
        ["User:\nQ\nAssistant:\n[A<|endoftext|>]"],
        ["t[ests]"],
    ]


def test_a_set_that_cannot_be_told_apart_or_read_is_refused(tmp_path):
    for items in (["a.txt"], ["a="], ["a=x", "a=y"], ["a/b=x"]):
        with pytest.raises(UserError, match=r"data\.valid takes"):
            DataConfig().replace({"valid": items})
    one, other = (write(tmp_path / name, prose()) for name in ("one", "other"))
    with pytest.raises(UserError, match=r"data\.valid: there is no file"):
        opened(one, valid=["a=missing.txt"])
    with pytest.raises(UserError, match="eval_loss/one is the loss of a source"):
        opened("", mixture=[f"{one}=1", f"{other}=1"], valid=[f"one={other}"])
