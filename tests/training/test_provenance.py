"""starts.jsonl: what a run records of its code, packages, devices and command."""

import json
import signal
import subprocess
from importlib import metadata

import jax
import pytest
from etils import epath

from lmc.training import provenance
from tests.runs import STEP, contents, signal_at


def test_each_start_is_recorded_and_inspect_shows_it(train_tiny, tmp_path, command, monkeypatch):
    run = tmp_path / "run"
    monkeypatch.setenv("WANDB_API_KEY", "key-from-the-environment")
    signal_at(STEP, 3, signal.SIGTERM, monkeypatch.setattr)
    assert [train_tiny(run, f"--run.save_minutes={n}").status for n in (1, 2, 3)] == [128 + signal.SIGTERM, 0, 0]
    first, second = json.loads(command("inspect", run, "--json").out)["starts"]  # The third had nothing to train.
    assert (first["step"], second["step"]) == (0, 3)
    assert (second["command"][:2], second["command"][-1]) == (["lmc", "train"], "--run.save_minutes=2")
    assert (first["device"], first["devices"], first["processes"]) == ("cpu", 1, 1)
    assert (first["version"], first["packages"]["jax"]) == (metadata.version("lmc"), jax.__version__)
    assert "start 2 of 2, from step 3" in command("inspect", run).out
    assert not any(b"key-from-the-environment" in content for content in contents(run).values())


def recorded(folder, *words):
    provenance.record_start(epath.Path(folder), 0, words, jax.devices()[:1])
    return provenance.read_starts(epath.Path(folder))[-1]


@pytest.mark.parametrize(
    ("word", "kept"),
    [
        ("--x=https://me:p@ss@host/a", "--x=https://***@host/a"),
        ("s3://key:se/cret@bucket/a", "s3://***@bucket/a"),
        ("https://host/a?sig=1&b=2", "https://host/a?***"),
        ("hf_" + "a" * 34, "***"),
        ("hf://datasets/a/b@main/c", "hf://datasets/a/b@main/c"),
        ("gs://bucket/run@100", "gs://bucket/run@100"),
    ],
)
def test_secrets_are_cut_from_the_command(tmp_path, word, kept):
    assert recorded(tmp_path, word)["command"] == [kept]


def test_the_commit_is_that_of_lmcs_own_checkout_alone(tmp_path, monkeypatch):
    def git(*words):
        who = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", "-C", tmp_path, *who, *words], text=True).strip()

    def state(checkout):
        monkeypatch.setattr(provenance, "CHECKOUT", checkout)
        return [recorded(tmp_path / "run")[key] for key in ("commit", "dirty")]

    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "First")
    assert state(tmp_path) == [git("rev-parse", "HEAD"), False]
    (tmp_path / "lmc").mkdir()
    (tmp_path / "lmc/new.py").touch()
    assert state(tmp_path) == [git("rev-parse", "HEAD"), True]
    (tmp_path / "site-packages").mkdir()
    assert state(tmp_path / "site-packages") == [None, None]
