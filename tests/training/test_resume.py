"""Stopping a run and going on with it."""

import json
import math
import shutil
import signal
from types import SimpleNamespace

import pytest
from orbax.checkpoint._src.serialization import serialization

from lmc.training import loop
from lmc.weights import arrays
from lmc.weights.run_folder import RunFolder
from tests.runs import EVAL_BATCH, STEP, TINY, checkpoints, checksums, contents, metrics, signal_at, write_text


@pytest.fixture
def copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


@pytest.fixture
def stopped(train_tiny):
    def run(folder, trap, *flags):
        with pytest.MonkeyPatch.context() as patch:
            signal_at(*trap, patch=patch.setattr)
            return train_tiny(folder, *flags)

    return run


def test_a_run_stopped_twice_is_the_uninterrupted_run(stopped, train_tiny, tiny_run, tmp_path):
    status, out, err = stopped(tmp_path, (STEP, 5, signal.SIGTERM))
    assert (status, out) == (143, "") and "saved at step 5" in err
    status, _, err = stopped(tmp_path, (STEP, 3, signal.SIGINT))  # on a step that was due to be scored
    assert status == 130 and "Resuming from step 5" in err and "saved at step 8" in err
    assert train_tiny(tmp_path).status == 0
    assert (checksums(tmp_path), metrics(tmp_path)) == (checksums(tiny_run), metrics(tiny_run))


@pytest.mark.slow
def test_balancing_biases_and_muon_resume_exactly_from_a_stop_during_evaluation(stopped, train_tiny, tmp_path):
    flags = ["--num-routed-experts=4", "--model.moe.bias_rate=0.01", "--optim.name=muon", "--data.eval_batch_size=2"]
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert train_tiny(whole, *flags).status == 0
    assert stopped(parts, (EVAL_BATCH, 2, signal.SIGTERM), *flags).status == 143
    assert checkpoints(parts) == ["4"] and "eval_loss" not in metrics(parts)[-1]  # half a score is no score
    assert train_tiny(parts, *flags).status == 0
    assert (checksums(parts), metrics(parts)) == (checksums(whole), metrics(whole))
    assert any(name.endswith("balance_bias") for name in checksums(whole))
    assert sum(metrics(whole)[-1]["expert_load/0"]) == pytest.approx(1)


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_save_costs_only_that_save(children, train_tiny, tiny_text, tiny_run, tmp_path):
    trap = ("lmc.weights.checkpoints.write_file", 4, signal.SIGKILL)  # step 8's arrays are written, its manifest not
    killed = children.start("train", *TINY, f"--data-path={tiny_text}", f"--run-dir={tmp_path}", trap=trap).wait()
    assert killed.status == -signal.SIGKILL and checkpoints(tmp_path) == ["4", "8", "8.unfinished"]
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step": 14, "lo')
    status, _, err = train_tiny(tmp_path)
    assert status == 0 and "Resuming from step 4" in err
    assert (checksums(tmp_path), metrics(tmp_path)) == (checksums(tiny_run), metrics(tiny_run))


@pytest.mark.slow
def test_another_folder_continues_from_a_restore_path_on_another_mesh(stopped, train_tiny, tiny_run, tmp_path):
    first, same, other = (tmp_path / name for name in ("first", "same", "other"))
    assert stopped(first, (STEP, 7, signal.SIGTERM)).status == 143
    before = contents(first)
    assert train_tiny(same, f"--restore-checkpoint-path={first}").status == 0
    assert (checksums(same), metrics(same)) == (checksums(tiny_run), metrics(tiny_run))
    assert "Ignoring run.restore" in train_tiny(same, f"--restore-checkpoint-path={first}@4").err
    assert metrics(same) == metrics(tiny_run)

    mesh = ["--mesh.data=2", "--mesh.fsdp=2", "--optim.accumulate=2"]
    status, _, err = train_tiny(other, f"--restore-checkpoint-path={first}/checkpoints/4", *mesh)
    assert status == 0 and "Resuming from step 4" in err and "mesh.fsdp was 1 and is now 2" in err
    assert metrics(other) == [pytest.approx(line, rel=1e-4) for line in metrics(tiny_run)]
    assert contents(first) == before


@pytest.mark.slow
def test_best_and_last_are_kept_across_a_restart_and_a_nan(stopped, train_tiny, command, tmp_path, monkeypatch):
    losses, evaluate = iter([3, 1, 2, 1.5, math.nan]), loop.evaluate
    monkeypatch.setattr(loop, "evaluate", lambda *args: evaluate(*args)._replace(loss=next(losses)))
    flags = ["--max_step=10", "--eval-frequency=2", "--save-frequency=2"]
    assert stopped(tmp_path / "run", (STEP, 7, signal.SIGTERM), *flags).status == 143
    status, _, err = train_tiny(tmp_path / "run", *flags)
    assert status == 1 and "validation loss at step 10 is not finite" in err
    assert checkpoints(tmp_path / "run") == ["4", "8", "10"]  # a save that scores NaN replaces no other

    losses = iter([1.25])
    status, out, _ = train_tiny(tmp_path / "branch", *flags, f"--restore-checkpoint-path={tmp_path}/run@8")
    assert status == 0 and "branch/checkpoints/4 (valid loss 1.0000)" in out
    assert checksums(tmp_path / "branch", 4) == checksums(tmp_path / "run", 4)

    shutil.move(tmp_path / "run", tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    choices = (["moved"], ["moved@last"], ["moved", "--checkpoint=8"])
    steps = [json.loads(command("eval", *words, "--mesh.data=1", "--json").out)["step"] for words in choices]
    assert steps == [4, 10, 8]


def test_a_changed_identity_or_text_is_refused_and_nothing_is_touched(train_tiny, copy, tmp_path):
    before = contents(copy)
    status, _, err = train_tiny(copy, "--learning-rate=0.02")
    assert status == 2 and "optim.learning_rate was 0.01 and is now 0.02" in err
    assert "--init-from" in err and "--fresh" in err
    status, _, err = train_tiny(copy, f"--data-path={write_text(tmp_path / 'other.txt', seed=1)}")
    assert status == 2 and "trained on other data" in err and "--fresh" not in err
    assert contents(copy) == before


def test_a_longer_run_on_moved_text_goes_on_with_a_warning_about_its_rate(train_tiny, tiny_run, copy, tmp_path):
    status, _, err = train_tiny(copy, "--max_step=16", f"--data-path={write_text(tmp_path / 'moved.txt')}")
    assert status == 0 and "optim.steps was 12 and is now 16" in err and "learning rate jump" in err
    assert metrics(copy)[:6] == metrics(tiny_run)
    assert metrics(copy)[6]["learning_rate"] == pytest.approx(0.005 * (1 + math.cos(math.pi * 11 / 14)), rel=1e-4)


@pytest.mark.parametrize("name", ["config.yaml", "."])
def test_the_saved_config_or_its_folder_resumes_its_run(command, stopped, tiny_run, tmp_path, name):
    assert stopped(tmp_path, (STEP, 5, signal.SIGTERM)).status == 143
    status, _, err = command("train", tmp_path / name)
    assert status == 0 and "Changed" not in err and checksums(tmp_path) == checksums(tiny_run)


def test_fresh_moves_the_old_run_aside_and_leaves_other_files(train_tiny, tiny_run, copy, tmp_path):
    (copy / "notes.txt").write_text("mine")
    assert train_tiny(copy, "--fresh", "--seed=1", "--max_step=2").status == 0
    assert checkpoints(copy) == ["2"] and (copy / "notes.txt").exists()
    old = tmp_path / "run.old"
    assert (checksums(old), metrics(old)) == (checksums(tiny_run), metrics(tiny_run))


def flip_a_bit(checkpoint):
    """One in every 4 KiB, and so in the embedding table, since Orbax packs arrays into files in no fixed order."""
    for file in (checkpoint / "arrays").glob("ocdbt.process_0/d/*"):
        data = bytearray(file.read_bytes())
        data[2048::4096] = bytes(byte ^ 1 for byte in data[2048::4096])
        file.write_bytes(data)


def test_a_damaged_checkpoint_is_named_kept_and_passed_over(stopped, train_tiny, command, tiny_run, tmp_path):
    assert stopped(tmp_path, (STEP, 6, signal.SIGTERM)).status == 143
    flip_a_bit(tmp_path / "checkpoints/6")
    status, _, err = command("eval", f"{tmp_path}@last", "--mesh.data=1")
    assert status == 1 and "checkpoints/6 is damaged" in err and "other checkpoints: @4" in err
    status, _, err = train_tiny(tmp_path)
    assert status == 0 and "checkpoints/6 is damaged" in err and "Resuming from step 4" in err
    assert checkpoints(tmp_path) == ["12", "6.damaged"]
    assert (checksums(tmp_path), metrics(tmp_path)) == (checksums(tiny_run), metrics(tiny_run))

    flip_a_bit(tmp_path / "checkpoints/12")
    before = contents(tmp_path)
    status, _, err = train_tiny(tmp_path)
    assert status == 1 and "no sound checkpoint" in err and contents(tmp_path) == before


def test_an_outage_in_reading_is_waited_out_and_never_condemns_a_checkpoint(train_tiny, copy, monkeypatch):
    async def read_shard(**arguments):
        if outage:
            raise ValueError("UNAVAILABLE: HTTP response code: 503")
        return await original(**arguments)

    outage, original, before = [True], serialization._read_shard, contents(copy)
    monkeypatch.setattr(serialization, "_read_shard", read_shard)
    monkeypatch.setattr(arrays, "time", SimpleNamespace(sleep=lambda seconds: None))
    status, _, err = train_tiny(copy, "--max_step=13")
    assert status == 75 and "503" in err and contents(copy) == before

    monkeypatch.setattr(arrays, "time", SimpleNamespace(sleep=lambda seconds: outage.clear()))
    status, _, err = train_tiny(copy, "--max_step=13")
    assert status == 0 and "Resuming from step 12" in err and "damaged" not in err


def test_two_runs_cannot_write_one_folder(train_tiny, copy):
    before = contents(copy)
    with RunFolder(copy):
        status, _, err = train_tiny(copy, "--fresh")
    assert status == 2 and "Another run is writing" in err and contents(copy) == before


def test_a_new_stride_starts_best_again(train_tiny, copy):
    status, _, err = train_tiny(copy, "--max_step=13", "--data.eval_stride=8")
    assert status == 0 and "'best' starts again" in err and checkpoints(copy) == ["12", "13"]


@pytest.mark.full
def test_a_model_of_hundreds_of_arrays_saves_and_resumes_on_a_mesh_of_cpus(children, tiny_text, tmp_path):
    """In a process of its own, since XLA answers a deadlock by aborting."""
    flags = ["--n_layer=6", "--num-routed-experts=4", "--mesh.fsdp=2", "--compute.scan_layers", "--dropout=0"]
    train = ["train", *TINY, *flags, f"--data-path={tiny_text}", f"--run-dir={tmp_path}"]
    assert children.start(*train, devices=2, trap=(STEP, 5, signal.SIGTERM)).wait().status == 143
    status, _, err = children.start(*train, devices=2).wait()
    assert status == 0 and "Resuming from step 5" in err and len(checksums(tmp_path)) > 300
