"""`lmc train` from start to end, and the ways in which it fails."""

import errno
import itertools
import json
import logging
import math
import os
import resource
import shutil
from unittest.mock import Mock

import jax
import numpy as np
import pytest

from lmc.data.rows.windows import Shuffled
from lmc.training import loop
from lmc.training.run import train
from lmc.training.trackers import Tracker
from tests.runs import TINY, checkpoints, checksums, contents, metrics, write_text
from tests.support import load_config


def test_a_run_learns_and_leaves_a_whole_folder(tiny_run):
    names = {path.name for path in tiny_run.iterdir()}
    files = {"config.yaml", "curves.png", "history.jsonl", "kernels.json", "metrics.jsonl", "starts.jsonl"}
    assert names == {".lock", "checkpoints", "tokenizer"} | files
    assert (tiny_run / "curves.png").read_bytes().startswith(b"\x89PNG")
    lines = metrics(tiny_run)
    assert [line["step"] for line in lines] == [2, 4, 6, 8, 10, 12]
    assert [line["step"] for line in lines if "eval_loss" in line] == [4, 8, 12]
    assert lines[-1]["eval_loss"] < lines[1]["eval_loss"] < math.log(256)
    last = lines[-1]
    assert (last["tokens"], last["eval_tokens"], last["epoch"]) == (12 * 8 * 16, 98, pytest.approx(12 / 7))
    assert last["ppl"] == pytest.approx(math.exp(last["loss"]))
    assert last["eval_bpc"] == pytest.approx(last["eval_loss"] / math.log(2))
    assert lines[0]["learning_rate"] == pytest.approx(0.005)  # of the second update, halfway up


def test_a_line_averages_all_its_steps_and_the_step_compiles_once(tiny_run, tiny_text, tmp_path, caplog, monkeypatch):
    class Watcher(Tracker):
        def advance(self, progress):
            seen.append(progress)

    seen = []
    monkeypatch.setattr(loop, "peak_flops", lambda device, dtype: 1e12)
    flags = [*TINY, "--mesh.data=1", f"--data-path={tiny_text}", f"--run-dir={tmp_path}", "--logging-frequency=1"]
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        result = train(load_config(flags), [Watcher()])
    assert sum(message.startswith("Compiling jit(_step)") for message in caplog.messages) == 1
    assert (result.step, result.model) == (12, f"{tmp_path}@12")
    losses = np.reshape([line["loss"] for line in metrics(tmp_path)], (6, 2))
    assert losses.mean(1) == pytest.approx([line["loss"] for line in metrics(tiny_run)], rel=1e-12)

    assert [progress.step for progress in seen] == list(range(1, 13))
    assert seen[0].tokens_per_second is None  # the step that compiles is not timed
    weights, attention = 6 * 16 * 16 + 256 * 16, 2 * 16 * 17 / 2
    assert seen[5].mfu == pytest.approx(seen[5].tokens_per_second * 6 * (weights + attention) / 1e12)
    assert "mfu" not in (tiny_run / "metrics.jsonl").read_text()  # a CPU's peak is unknown


@pytest.mark.slow
def test_the_end_is_scored_and_saved_whatever_the_cadence_and_the_best_meets_the_test_split(
    train_tiny, command, tmp_path
):
    data, folder = tmp_path / "data", tmp_path / "a run, café"
    data.mkdir()
    write_text(data / "train.txt"), write_text(data / "test.txt", 200, seed=1)
    (data / "valid.txt").write_text("ZQXJ" * 70)  # the more the run learns, the worse this scores
    flags = [f"--data-path={data}", "--max_step=11", "--run.eval_batches=1", "--keep-every=7", "--run.profile", 2, 3]
    status, out, err = train_tiny(folder, *flags, "--run.sample_prompt=the [b]")
    assert status == 0 and checkpoints(folder) == ["4", "7", "11"]
    assert "Kernels: " in err and "Parameters: 5,824" in err and "(capped at 1 batch)" in err
    assert "step 10/11  epoch 1.29  loss " in err and "tok/s" in err and " left" in err
    assert f"Best checkpoint: {folder}/checkpoints/4 (capped valid loss" in out and f"{folder}/curves.png" in out
    assert list(folder.glob("profile/**/*.xplane.pb"))

    last = metrics(folder)[-1]
    assert (last["step"], last["best_step"], last["eval_tokens"], last["best_eval_tokens"]) == (11, 4, 7 * 16 + 7, 279)
    test = json.loads(command("eval", folder, "--split=test", "--mesh.data=1", "--json").out)
    assert (test["step"], test["tokens"], test["loss"]) == (4, 199, last["test_loss"])
    sample = command(
        "generate", folder, "--prompt=the [b]", "--temperature=0.7", "--max-new-tokens=256", "--mesh.data=1"
    )
    assert out.endswith(f"Sample:\nthe [b]{sample.out}") and len(sample.out) > 100


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        (["--n_layr=2"], None, "Did you mean --n_layer"),
        (["--n_head=3"], None, "model.heads"),
        (["--num-routed-experts=2", "--topk=3"], None, "top_k"),
        (["--mesh.data=3"], None, "does not divide by 3"),
        (["--model.vocab_size=100"], None, "is 100, but the tokenizer has 256"),
        (["--compute.frozen_dtype=bfloat16", "--optim.freeze=final_norm"], None, "no matrix is frozen"),
        (["--optim.name=muon", "--optim.freeze=layers"], None, "at random values"),
        (["--optim.freeze=embed"], None, "embed.table at random values"),
        (["--lmc-layer-indices=0"], None, "give --init-from"),
        (["--resume"], None, "repeating a command resumes"),
        (["--run.save_minutes="], None, "the value is empty"),
        (["--data-path=missing.txt"], None, "missing.txt"),
        (["--run.profile", 20, 30], None, "after the run's last step"),
        (["--run.sample_prompt", "x" * 17], None, "run.sample_prompt has 17 tokens"),
        (["--restore-checkpoint-path=nowhere"], None, "nothing to restore at nowhere"),
        (["--run-dir=s3://bucket/run"], None, "neither a local folder nor a gs:// path"),
        (["--run-dir=bad.txt"], b"", "is a file"),
        (["--data-path=bad.txt"], b"", "bad.txt"),
        (["--data-path=bad.txt"], b"far too short", "bad.txt"),
        (["--data-path=bad.txt", "--tokenizer=char"], b"na\xc3\xafve caf\xe9 " * 99, "UTF-8"),
    ],
)
def test_a_mistake_ends_the_command_before_anything_is_compiled_or_written(
    train_tiny, tmp_path, monkeypatch, caplog, flags, text, message
):
    monkeypatch.chdir(tmp_path)
    if text is not None:
        (tmp_path / "bad.txt").write_bytes(text)
    with jax.log_compiles():
        status, out, err = train_tiny(tmp_path / "runs/a", *flags)
    assert (status, out) == (2, "") and message in err.splitlines()[-1]
    assert not [message for message in caplog.messages if message.startswith("Compiling")]
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("frozen", "message"),
    [(["layers"], "no matrix of a layer trains"), (["embed", "*norm", "bias"], "Muon trains everything here")],
)
def test_an_optimiser_that_is_idle_in_this_run_is_named(train_tiny, tiny_run, tmp_path, monkeypatch, frozen, message):
    monkeypatch.setattr(loop.Loop, "run", Mock(side_effect=KeyboardInterrupt))
    assert (
        message in train_tiny(tmp_path, f"--init-from={tiny_run}", "--optim.name=muon", "--optim.freeze", *frozen).err
    )


def test_a_run_that_diverges_before_any_save_is_not_told_to_start_from_one(train_tiny, tmp_path, monkeypatch):
    poison(monkeypatch, {1, 2})
    status, _, err = train_tiny(tmp_path, "--optim.max_bad_steps=2")
    assert status == 1 and "lower learning rate" in err and "--init-from" not in err


def test_a_folder_of_other_things_is_not_taken_for_a_run(train_tiny, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    assert train_tiny(tmp_path).status == 2
    (tmp_path / "config.yaml").write_text("mine: too")
    assert train_tiny(tmp_path, "--fresh").status == 2
    assert sorted(contents(tmp_path).values()) == [b"mine", b"mine: too"]


def poison(monkeypatch, steps):
    """Give these steps a loss that is not a number."""
    counter, to_devices = itertools.count(1), loop.to_devices

    def poisoned(batch, mesh):
        factor = np.float32(np.nan if next(counter) in steps else 1)
        return to_devices(batch._replace(weights=batch.weights * factor), mesh)

    monkeypatch.setattr(loop, "to_devices", poisoned)


def test_a_bad_step_is_counted_and_many_end_the_run_with_the_last_good_checkpoint(train_tiny, tmp_path, monkeypatch):
    poison(monkeypatch, {3, *range(7, 13)})
    status, _, err = train_tiny(tmp_path, "--optim.max_bad_steps=4", "--eval-frequency=100")
    assert status == 1 and "not finite in 4 steps in a row, up to step 10. Checkpoints kept: 4." in err
    assert checkpoints(tmp_path) == ["4"]
    assert [(line["skipped"], line["loss"] is None) for line in metrics(tmp_path)] == [
        (0, False), (1, False), (0, False), (2, True), (2, True)
    ]  # fmt: skip


def test_a_loader_that_dies_ends_the_run_and_loses_no_step(train_tiny, tiny_run, tmp_path, monkeypatch):
    take = Shuffled.take

    def dying(self, draws):
        if draws[0] >= 5 * 8:
            raise OSError(errno.ESTALE, "Stale file handle")
        return take(self, draws)

    with monkeypatch.context() as patch:
        patch.setattr(Shuffled, "take", dying)
        status, _, err = train_tiny(tmp_path)
    assert status == 75 and "Stale file handle" in err and checkpoints(tmp_path) == ["4", "5"]
    assert train_tiny(tmp_path).status == 0
    assert (checksums(tmp_path), metrics(tmp_path)) == (checksums(tiny_run), metrics(tiny_run))


def test_an_evaluation_that_fails_loses_no_step_and_is_made_up_for(train_tiny, tiny_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loop, "evaluate", Mock(side_effect=MemoryError))
        status, _, err = train_tiny(tmp_path)
    assert status == 1 and "Out of memory" in err and checkpoints(tmp_path) == ["4"]
    assert train_tiny(tmp_path).status == 0
    assert (checksums(tmp_path), metrics(tmp_path)) == (checksums(tiny_run), metrics(tiny_run))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Error writing persistent", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_save_that_does_not_fit_loses_nothing_already_saved(train_tiny, tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run, tmp_path / "run")
    before, limits = contents(folder / "checkpoints/12/arrays"), resource.getrlimit(resource.RLIMIT_FSIZE)
    save = loop.CheckpointWriter.save

    def cramped(self, *args, **kwargs):
        resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, limits[1]))  # less than the embedding table
        try:
            save(self, *args, **kwargs)
            self.wait()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop.CheckpointWriter, "save", cramped)
        status, _, err = train_tiny(folder, "--max_step=14")
    assert status == 75 and f"Cannot write checkpoint {folder}/checkpoints/14: File too large" in err
    assert contents(folder / "checkpoints/12/arrays") == before
    status, _, err = train_tiny(folder, "--max_step=14")
    assert status == 0 and "Resuming from step 12" in err and checkpoints(folder) == ["12", "14"]


@pytest.mark.parametrize(
    ("code", "expected", "message"),
    [(errno.EROFS, 2, "Read-only file system. Choose a folder"), (errno.ESTALE, 75, "Stale file handle")],
)
def test_a_read_only_folder_is_a_mistake_and_an_outage_is_not(
    train_tiny, tmp_path, monkeypatch, code, expected, message
):
    refuse = Mock(side_effect=OSError(code, os.strerror(code)))  # permissions would not stop root
    monkeypatch.setattr("lmc.weights.run_folder.open", refuse, raising=False)
    status, _, err = train_tiny(tmp_path)
    assert status == expected and f"Cannot write {tmp_path}: {message}" in err
