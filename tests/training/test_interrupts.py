"""Saving by the clock, and stopping promptly."""

import signal
from functools import partial

import pytest

from lmc.parallel.mesh import is_one_cpu
from lmc.training import interrupts, loop
from lmc.weights.checkpoints import CheckpointWriter
from tests.runs import TINY, checkpoints, checksums, keep_all_checkpoints, metrics, minute_a_step, signal_in_a_slow_step

RARELY = ["--eval-frequency=100", "--save-frequency=100"]


@pytest.fixture
def saved(monkeypatch):
    """The steps that this process saves."""
    steps, save = [], CheckpointWriter.save

    def noted(self, step, *arguments, prune):
        steps.append(step)
        save(self, step, *arguments, prune=prune)

    monkeypatch.setattr(CheckpointWriter, "save", noted)
    return steps


@pytest.mark.parametrize(("minutes", "steps"), [(3, [3, 4, 7, 8, 11, 12]), (0, [4, 8, 12])])
def test_the_clock_saves_between_other_saves_and_changes_no_result(
    train_tiny, tiny_run, tmp_path, monkeypatch, saved, minutes, steps
):
    minute_a_step(monkeypatch.setattr)
    assert train_tiny(tmp_path, f"--run.save_minutes={minutes}").status == 0 and saved == steps
    assert (checksums(tmp_path), metrics(tmp_path)) == (checksums(tiny_run), metrics(tiny_run))


@pytest.mark.slow
def test_one_host_s_clock_makes_all_save_the_same_step_once(children, tiny_text, tmp_path):
    train = ["train", *TINY, *RARELY, f"--data-path={tiny_text}", f"--run-dir={tmp_path}", "--mesh.fsdp=2"]
    leader, other = children.job(*train, "--run.save_minutes=4", traps=(keep_all_checkpoints, minute_a_step))
    assert (leader.status, other.status) == (0, 0), leader.err + other.err
    assert checkpoints(tmp_path) == ["5", "10", "12"]  # a vote is counted a step late


@pytest.mark.slow
def test_a_signal_in_a_slow_step_on_one_host_saves_that_very_step(children, tiny_text, tmp_path):
    train = ["train", *TINY, *RARELY, f"--data-path={tiny_text}", f"--run-dir={tmp_path}"]
    leader, other = children.job(*train, traps=(None, partial(signal_in_a_slow_step, 7)))
    assert (leader.status, other.status) == (143, 143), leader.err + other.err
    assert checkpoints(tmp_path) == ["7"]


@pytest.mark.parametrize(("slow_seconds", "cpu", "last"), [(0, False, "6"), (1e9, False, "7"), (1e9, True, "6")])
def test_no_step_is_queued_behind_a_slow_one_or_on_a_cpu(
    train_tiny, tiny_run, tmp_path, monkeypatch, slow_seconds, cpu, last
):
    def finish_step(self, step, *arguments):
        if step == 6:  # while the host waits for it
            signal.raise_signal(signal.SIGTERM)
        original(self, step, *arguments)

    original = loop.Loop._finish_step
    monkeypatch.setattr(interrupts, "SLOW_STEP_SECONDS", slow_seconds)
    if cpu:
        monkeypatch.setattr(loop, "is_one_cpu", is_one_cpu)
    with monkeypatch.context() as patch:
        patch.setattr(loop.Loop, "_finish_step", finish_step)
        assert train_tiny(tmp_path).status == 143 and checkpoints(tmp_path) == ["4", last]
    assert train_tiny(tmp_path).status == 0
    assert (checksums(tmp_path), metrics(tmp_path)) == (checksums(tiny_run), metrics(tiny_run))
