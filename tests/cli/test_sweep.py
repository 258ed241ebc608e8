"""lmc sweep: the grid, what a repeated command does, and the Slurm array."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from lmc.cli.series import train_all
from lmc.config.grid import grid
from lmc.errors import TransientError
from tests.runs import STEP, TINY, before_call, checksums, contents, signal_at, trainer_with_shared_step, write_text
from tests.support import load_config


@pytest.fixture
def sweep(command, tiny_text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lmc.training.trackers.draw_curves", lambda runs: b"")
    monkeypatch.setattr("lmc.training.run.Trainer", trainer_with_shared_step)
    return lambda *flags: command("sweep", *TINY, "--mesh.data=1", f"--data-path={tiny_text}", *flags)


def test_a_folder_is_named_by_its_values_however_they_are_spelt():
    [one], [other] = grid(["lr=1e-3", "seed=1"], ()), grid(["--seed=01", "optim.learning_rate=0.0010"], ())
    assert one.name == other.name == "optim.learning_rate=0.001,seed=1"
    points = grid(["""data-path="a,b",a/b,a_b,../..,gs://b/c""", "model.moe.layers=[0,1],[1]"], ())
    assert [point.options["data.path"] for point in points[::2]] == ["a,b", "a/b", "a_b", "../..", "gs://b/c"]
    assert len({point.name for point in points}) == 10 and not any("/" in point.name for point in points)
    assert grid(["fork-from=/home/me/run@4"], ())[0].name.startswith("init.fork=run_4-")  # which W&B gets
    assert load_config([*points[0].words, "--model.moe.experts=2"]).model.moe.layers == (0, 1)


def test_the_default_folder_ignores_a_flag_that_no_value_of_the_axes_could_use(sweep):
    def out(flags):
        status, printed, err = sweep(*flags.split(), "--slurm=job.sh")
        assert status == 0, err
        return printed.split()[-1]

    assert out("--sweep=seed=0") == out("--sweep=seed=0,1 --topk=2 --rotary-dim=4")
    assert out("--sweep=seed=0 --num-routed-experts=4") != out("--sweep=seed=0 --num-routed-experts=4 --topk=1")
    assert out("--sweep=num-routed-experts=0 --topk=1") == out("--sweep=num-routed-experts=0,4 --topk=1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give --sweep"),
        ("--sweep seed", "KEY=A,B,C"),
        ("--sweep seed=0,,1", "KEY=A,B,C"),
        ("--sweep sed=0,1", "Did you mean seed"),
        ("--sweep dropout=0.1,1e-1", "0.1 and 1e-1 are the same"),
        ("--sweep lr=1,2", "both swept and given"),
        ("--sweep dropout=0 --sweep model.dropout=0.1", "swept twice"),
        ("--sweep seed=[0,1]", "takes no list"),
        ("--sweep seed=0,x", "seed=x: seed: input should be a valid integer"),
        ("--sweep tokenizer=char,./missing", "missing"),
        ("--sweep seed=0 --run-dir a", "no --run-dir"),
        ("--sweep seed=0 --out a --model-save-dir b", "give only one"),
        ("--sweep seed=0 --fresh", "--fresh"),
        ("--sweep seed=0 --point 1", "from 0 to 0"),
        ("--sweep seed=0 --sbatch=-c4", "needs --slurm"),
        ("--sweep seed=0 --slurm a.sh --sbatch=-c4\nls", "on one line"),
    ],
)
def test_a_mistake_anywhere_in_the_grid_is_refused_before_anything_trains(sweep, tmp_path, flags, message):
    status, _, err = sweep(*filter(None, flags.split(" ")))
    assert status == 2 and message in err and not list(tmp_path.iterdir()), err


def test_a_sweep_does_only_what_is_left(sweep, tiny_run, tmp_path, monkeypatch):
    out = tmp_path / "out"
    with monkeypatch.context() as patch:
        signal_at(STEP, 6, signal.SIGTERM, patch.setattr)
        assert sweep("--sweep=init.seed=0,1", "--out=out").status == 143
    assert os.listdir(out) == ["init.seed=0"]
    status, table, err = sweep("--sweep=init.seed=0,1", "--out=out")
    assert status == 0 and "Resuming from step 6" in err and table.count("finished") == 2 and "std" in table
    assert checksums(out / "init.seed=0") == checksums(tiny_run) != checksums(out / "init.seed=1")

    before = contents(out)
    status, listed, _ = sweep("--sweep=dropout=0.1", "--sweep=init.seed=1,0", "--out=out", "--json")
    assert status == 0 and [run["path"] for run in json.loads(listed)] == [f"{out}/init.seed={n}" for n in (1, 0)]
    status, rows, err = sweep("--sweep=init.seed=0", "--out=out", "--logging-frequency=3", "--csv")
    assert status == 0 and rows.startswith("path,status,") and "run.log_every was 2 and is now 3" in err
    other = write_text(tmp_path / "other.txt", seed=1)
    for change, cause in {
        "--max_step=20": "optim.steps was 12",
        "--n_inner=8": "ffn",
        f"--data-path={other}": "data",
    }.items():
        status, _, err = sweep("--sweep=init.seed=2,0", "--out=out", change)
        assert status == 2 and cause in err.partition("holds a different run")[2], err
    assert contents(out) == before
    assert "1 of 1 to train" in sweep("--sweep=init.seed=0", "--sweep=run.save_minutes=5", "--out=out").err


def test_a_run_that_fails_shows_and_does_not_stop_the_rest(sweep, command, monkeypatch):
    def fail_first(call):
        if call == 1:
            raise TransientError("The disk is away.")

    before_call("lmc.training.run._first_state", fail_first, monkeypatch.setattr)
    status, table, _ = sweep("--sweep=init.seed=0,1")
    assert status == 75 and "1 of 2" in table and "init.seed=0: The disk is away." in table
    assert [run["status"] for run in json.loads(command("runs", "artifacts", "--json").out)] == ["failed", "finished"]
    status, table, err = sweep("--sweep=init.seed=0,1")
    assert status == 0 and "1 of 2 to train" in err and table.count("finished") == 2


@pytest.mark.slow
def test_a_run_that_diverged_is_not_trained_again(sweep):
    for left in (1, 0):
        status, table, err = sweep("--sweep=seed=0", "--learning-rate=1e30", "--optim.max_bad_steps=2")
        assert status == 1 and " diverged " in table and f"{left} of 1 to train" in err


def test_a_series_leaves_a_finished_run_alone(tiny_run, tiny_text, tmp_path):
    before = contents(shutil.copytree(tiny_run, tmp_path / "run"))
    train_all([load_config([*TINY, "--mesh.data=1", f"--data-path={tiny_text}", f"--run-dir={tmp_path}/run"])])
    assert contents(tmp_path / "run") == before


def test_each_task_of_an_array_trains_one_point(sweep, command, tmp_path):
    out = tmp_path / "it's $(touch x) {a}\nb"
    flags = "--sweep", "init.seed=0,1", "--out", out, "--slurm", "job.sh", "--sbatch=--mem=1G"
    assert sweep(*flags).status == 0 and not out.exists()
    script = (tmp_path / "job.sh").read_text()
    assert "#SBATCH --array=0-1\n" in script and script.count("--mem") == 1
    for name, body in {"srun": "printf '%s\\0' \"$@\" > arguments; exit 143", "scontrol": 'echo "$@" > asked'}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "1"}
    environment = os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.run(["bash", tmp_path / "job.sh"], env=environment, cwd=tmp_path.parent).returncode == 143
    assert (tmp_path / "asked").read_text() == "requeue 7_1\n" and not (tmp_path / "x").exists()
    words = (tmp_path / "arguments").read_text().split("\0")[:-1]
    assert command(*words[words.index("sweep") :]).status == 0 and os.listdir(out) == ["init.seed=1"]
