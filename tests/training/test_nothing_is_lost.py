"""No failed look-up, and no way of stopping a run, costs what was saved or trained."""

import errno
import itertools
import os
import pty
import shutil
import signal
from types import SimpleNamespace

import pytest

from lmc.training import loop, resume
from lmc.weights import arrays
from tests.runs import STEP, TINY, before_call, checkpoints, checksums, contents, metrics, signal_at


class Begun(Exception):
    """The run is about to take its first step."""


@pytest.mark.slow
def test_no_failed_look_up_is_taken_for_an_empty_folder(train_tiny, tiny_run, tmp_path, monkeypatch):
    """Each look-up in the run's folder fails in turn, from the start of the command to its first step."""

    def failing(function):
        def look_up(path, *arguments, **options):
            if str(path).startswith(str(run)) and "/arrays" not in str(path) and next(calls) == turn:
                failed.append(path)
                raise OSError(errno.ESTALE, "Stale file handle")
            return function(path, *arguments, **options)

        return look_up

    def begin(self, resumed):
        raise Begun(resumed and resumed.step)

    monkeypatch.setattr(loop.Loop, "run", begin)
    monkeypatch.setattr(arrays, "READ_PAUSES", (0, 0))
    run = shutil.copytree(tiny_run, tmp_path / "run")
    for turn in itertools.count():  # noqa: B007
        calls, failed = itertools.count(), []
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", failing(os.stat))
            patch.setattr(os, "listdir", failing(os.listdir))
            try:
                status, _, err = train_tiny(run)
                assert status in (2, 75) and "command again" in err, (failed, err)
            except Begun as begun:
                assert begun.args == (12,), failed
        assert (checksums(run), metrics(run)) == (checksums(tiny_run), metrics(tiny_run)), failed
        if not failed:
            break
    assert turn > 10


def test_a_checkpoint_that_shows_up_late_stops_the_run(train_tiny, tiny_run, tmp_path, monkeypatch):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    monkeypatch.setattr(resume.RunFolder, "steps", lambda self: [])
    status, _, err = train_tiny(run)
    assert status == 75 and "checkpoint 12" in err
    assert (checksums(run), metrics(run)) == (checksums(tiny_run), metrics(tiny_run))


def test_a_failed_read_at_the_end_does_not_drop_the_best(train_tiny, tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    losses, evaluate = iter([1, 2, 3, 4]), loop.evaluate
    monkeypatch.setattr(loop, "evaluate", lambda *args: evaluate(*args)._replace(loss=next(losses)))
    with monkeypatch.context() as patch:
        patch.setattr(arrays, "_restore", fail)
        patch.setattr(arrays, "time", SimpleNamespace(sleep=lambda seconds: None))
        assert train_tiny(tmp_path, "--run.eval_batches=1").status == 75
    before = contents(tmp_path / "checkpoints")
    status, out, _ = train_tiny(tmp_path, "--run.eval_batches=1")
    assert status == 0 and "checkpoints/4" in out and contents(tmp_path / "checkpoints") == before


def close_the_terminal_in_step_5():
    def close(call):
        if call == 5:
            os.close(terminal)
            signal.raise_signal(signal.SIGHUP)

    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    terminal, output = pty.openpty()
    os.dup2(output, 1), os.dup2(output, 2)
    before_call(STEP, close)


@pytest.mark.slow
def test_a_closed_terminal_saves(children, tiny_text, tmp_path):
    train = ["train", *TINY, f"--data-path={tiny_text}", f"--run-dir={tmp_path}"]
    assert children.start(*train, trap=close_the_terminal_in_step_5).wait().status == 128 + signal.SIGHUP
    assert checkpoints(tmp_path) == ["4", "5"]


def test_under_nohup_a_closed_terminal_changes_nothing(train_tiny, tmp_path, monkeypatch):
    signal_at(STEP, 5, signal.SIGHUP, monkeypatch.setattr)
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train_tiny(tmp_path).status == 0 and checkpoints(tmp_path) == ["12"]
    finally:
        signal.signal(signal.SIGHUP, previous)


CONNECT_FILES = [f"connectivity{ending}" for ending in (".json", ".png", ".pdf", ".csv", "-barriers.csv")]


@pytest.mark.parametrize(
    ("words", "variant", "first"),
    [
        (["connect", "run", "run", "--points=3"], "--points=5", CONNECT_FILES),
        (["plot", "run"], "./run/../other", ["curves.png"]),
        (["inspect", "--model-provider=mock", "--rows=1"], "--step=2", ["lmc-batch.png"]),
    ],
)
def test_a_file_that_the_user_did_not_name_replaces_no_other(
    command, tiny_run, tmp_path, monkeypatch, words, variant, first
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_run, "run"), shutil.copytree(tiny_run, "other")
    assert command(*words).status == 0
    before = contents(tmp_path)
    status, out, err = command(*words, variant)
    second = [name.replace(".", "-2.") for name in first]
    assert status == 0 and second[0] in out + err and contents(tmp_path).items() > before.items()
    assert command(*words).status == 0  # the same result needs no third name
    assert {path.name for path in tmp_path.glob("*.*")} == {*first, *second}
