"""--fork-from: a new run from another's whole state."""

import json
import logging
import shutil
import signal

import pytest

import lmc
from lmc.parallel.mesh import build_mesh
from lmc.training.prepare import prepare
from lmc.weights.run_folder import RunFolder
from tests.runs import STEP, checkpoints, checksums, contents, metrics, signal_at, trainer_with_shared_step, write_text


@pytest.fixture
def parent(train_tiny, tmp_path, monkeypatch):
    """The run `a`, which has kept steps 4, 8 and 12."""
    monkeypatch.chdir(tmp_path)
    assert train_tiny("a", "--keep-every=4").status == 0
    monkeypatch.setattr("lmc.training.trackers.draw_curves", lambda runs: b"")
    monkeypatch.setattr("lmc.training.run.Trainer", trainer_with_shared_step)
    return tmp_path / "a"


def test_a_fork_with_nothing_changed_is_its_parent_and_leaves_it_alone(parent, command, tmp_path):
    before = contents(parent)
    for step in (0, 8):
        assert command("train", f"--fork-from=a@{step}", f"--run-dir=b{step}").status == 0
        fork = tmp_path / f"b{step}"
        assert checksums(fork) == checksums(parent)
        assert metrics(fork) == metrics(parent)
        assert RunFolder(fork).config().init.fork == f"{parent}@{step}"
    assert checkpoints(fork) == ["12"]  # The step that both share is not the fork's to call best.
    assert contents(parent) == before


def test_a_fork_does_not_pass_its_parents_steps_off_as_its_own(parent, command, monkeypatch):
    with monkeypatch.context() as patch:
        signal_at(STEP, 1, signal.SIGTERM, patch.setattr)
        assert command("train", "--fork-from=a@8", "--run-dir=b").status == 128 + signal.SIGTERM
    [run] = json.loads(command("runs", "b", "--json").out)
    assert (run["status"], run["best_step"], run["best_loss"]) == ("stopped", None, None)
    for step in (0, 4):
        status, _, err = command("train", f"--fork-from=b@{step}")
        assert status == 2 and f"began as a fork of {parent}@8" in err, err


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_new_seed_that_cannot_reorder_the_data_gets_a_warning(parent, caplog, monkeypatch, shuffle):
    monkeypatch.setattr("lmc.training.fork.log", logging.getLogger("fork"))
    config = lmc.load_config({"init.fork": "a@4", "seed": 1, "data.shuffle": shuffle})
    prepare(config, build_mesh(config.mesh))
    assert ("read in order" in caplog.text) != shuffle


def test_what_a_fork_cannot_change_is_refused_by_name(parent, command, tmp_path):
    for flags, problem in {
        "--fork-from=a@4 --n_inner=32": "model.ffn_width [--n_inner] was 16 and is now 32",
        "--fork-from=a@0 --optim.name=muon": "optim.name was adamw and is now muon",
        "--fork-from=a@5": "at 0, 4, 8, 12. A run keeps every Nth step if it is trained with --keep-every",
        "--fork-from=a@12": "larger --max_step",
        "--fork-from=c@4": "is not a run folder",
        "--fork-from=a@4 --run-dir=a --fresh": "the run's own folder",
    }.items():
        outcome = command("train", *flags.split())
        assert (outcome.status, problem in outcome.err) == (2, True), outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.slow
def test_a_new_seed_changes_the_noise_and_not_the_first_weights(parent, command, train_tiny, tmp_path):
    assert command("train", "--fork-from=a@0", "--seed=1", "--run-dir=b").status == 0
    assert train_tiny("c", "--seed=1", "--init.seed=0").status == 0
    assert checksums(tmp_path / "b") == checksums(tmp_path / "c") != checksums(parent)


@pytest.mark.slow
@pytest.mark.parametrize("place", [[], ["--run-dir=b"]])
def test_a_fork_resumes_by_its_command_once_its_parent_is_gone(parent, command, tmp_path, monkeypatch, place):
    whole = lmc.train(lmc.load_config({"init.fork": "a@4", "seed": 1, "run.dir": "whole"}))
    assert whole.best_step > 4
    words = ["train", "--fork-from=a@4", "--seed=1", *place]
    with monkeypatch.context() as patch:
        signal_at(STEP, 3, signal.SIGTERM, patch.setattr)
        assert command(*words).status == 128 + signal.SIGTERM
    assert checksums(tmp_path / "whole") != checksums(parent)
    assert metrics(tmp_path / "whole")[:2] == metrics(parent)[:2]
    shutil.rmtree(parent)
    outcome = command(*words)
    assert (outcome.status, "Resuming from step 7" in outcome.err) == (0, True), outcome.err
    [fork] = [tmp_path / "b"] if place else (tmp_path / "artifacts").iterdir()
    assert (checksums(fork), metrics(fork)) == (checksums(tmp_path / "whole"), metrics(tmp_path / "whole"))
    assert command("train", fork).status == 0


@pytest.mark.slow
def test_a_fork_takes_other_data_with_its_parents_tokenizer(parent, command, tmp_path):
    (tmp_path / "other.txt").write_text("a cat sat " * 99)
    assert command("train", "--fork-from=a@8", "--data-path=other.txt", "--batch-size=4", "--run-dir=b").status == 0
    fork = tmp_path / "b"
    assert list(contents(fork / "tokenizer").values()) == list(contents(parent / "tokenizer").values())
    assert metrics(fork)[-1]["tokens"] == (8 * 8 + 4 * 4) * 16
    assert json.loads((fork / "history.jsonl").read_text())["changed"]["data.batch_size"] == [8, 4]
    assert "was forked from" in command("train", "--fork-from=a@4", "--run-dir=b").err


@pytest.mark.slow
def test_a_fork_of_an_adapter_needs_only_the_copy_of_the_base(parent, command, tmp_path):
    flags = "--init-from=a --adapter=lora --max_step=2 --keep-every=1 --mesh.data=1 --run-dir=lora"
    assert command("train", *flags.split()).status == 0
    shutil.rmtree(parent)
    for step in (0, 1):
        assert command("train", f"--fork-from=lora@{step}", f"--run-dir=b{step}").status == 0
        assert checksums(tmp_path / f"b{step}", 2) == checksums(tmp_path / "lora", 2)
    shutil.rmtree(tmp_path / "lora")
    assert command("train", "--fork-from=lora@0", "--run-dir=b0").status == 0


def test_a_base_that_is_a_run_lends_its_data_unless_other_data_is_given(tiny_run, tiny_text, tmp_path):
    data = lmc.load_config({"init.base": f"{tiny_run}@last", "data.length": 8}).data
    assert (data.dataset, data.path, data.batch_size, data.length) == ("text", str(tiny_text), 8, 8)
    other = {"data.dataset": "text", "data.path": write_text(tmp_path / "other.txt")}
    assert lmc.load_config({"init.base": tiny_run}, other).data == lmc.load_config(other).data
