"""How a command ends when the machine, and not the user, lets it down."""

import os
import signal
import subprocess
import sys

import jax
import pytest

from tests.runs import STEP, TINY, checkpoints, signal_at


def failing_with(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.mark.parametrize("error", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9 GiB\nand a page")])
def test_running_out_of_memory_is_reported_in_a_sentence(command, monkeypatch, error):
    monkeypatch.setattr("lmc.cli.train.run", failing_with(error))
    status, _, err = command("train")
    assert status == 1 and "--optim.rows_per_device" in err and err.count("\n") == 1


def test_a_bug_keeps_its_traceback(command, monkeypatch):
    monkeypatch.setattr("lmc.cli.train.run", failing_with(KeyError("bug")))
    with pytest.raises(KeyError):
        command("train")


def test_characters_that_the_locale_lacks_are_spelt_out(tiny_text):
    words = [sys.executable, "-m", "lmc", "inspect", *TINY, f"--data-path={tiny_text}"]
    result = subprocess.run(words, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0 and rb"\u27e6marked" in result.stdout, result.stderr


def test_ctrl_c_saves_even_though_it_killed_the_reader_of_the_log(train_tiny, tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    original = os.dup(2)
    signal_at(STEP, 3, signal.SIGINT, patch=monkeypatch.setattr)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        os.dup2(writer, 2)
        try:
            status = train_tiny(tmp_path).status
        finally:
            os.dup2(original, 2)
            os.close(original)
    assert (status, checkpoints(tmp_path)) == (130, ["3"])


def test_a_model_that_no_memory_could_hold_is_refused_before_it_is_drawn(train_tiny, tmp_path):
    status, _, err = train_tiny(tmp_path / "run", "--n_embd=4000000")
    assert status == 2 and "GiB on each device" in err and not (tmp_path / "run").exists()


def test_a_misspelt_flag_is_matched_only_with_those_of_its_command(command):
    assert "Did you mean --log-x?" in command("plot", "run", "--logx").err
    assert "Did you mean --sweep?" in command("sweep", "--swep=seed=0,1").err
    status, _, err = command("runs", "run", "--out=table")
    assert status == 2 and "Unknown option --out" in err and "dropout" not in err
