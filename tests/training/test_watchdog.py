"""A stalled run ends, and a healthy one never does."""

from functools import partial

import pytest

from lmc.training import run
from lmc.training.watchdog import Watchdog
from tests.runs import EVAL_BATCH, STEP, TINY, before_call, checkpoints, checksums, hang_at

DAY = 24 * 3600


@pytest.fixture
def train_with_a_wait(train_tiny, tmp_path, monkeypatch):
    """Lets a day pass, for the watchdog alone, at one call of a function. Returns what the watchdog said."""

    def train(function, call, *flags):
        def watchdog(minutes, on_stall):
            made.append(Watchdog(minutes, said.append))
            return made[-1]

        made, said, waits = [], [], []
        monkeypatch.setattr(run, "Watchdog", watchdog)
        before_call(function, lambda count: count == call and waits.append(made[0].tick(DAY)), monkeypatch.setattr)
        assert train_tiny(tmp_path, "--data.eval_batch_size=2", *flags).status == 0 and waits
        return said

    return train


@pytest.mark.parametrize(
    ("function", "call", "stalled"),
    [
        (STEP, 1, False),  # it compiles
        (STEP, 3, True),
        (STEP, 5, True),  # the first after an evaluation and a save
        (EVAL_BATCH, 1, False),
        (EVAL_BATCH, 2, False),
        (EVAL_BATCH, 3, True),
        ("lmc.weights.arrays.start_writing", 1, False),
        ("lmc.training.finish.export_adapter", 1, False),
    ],
)
def test_only_waits_of_a_known_length_are_watched(train_with_a_wait, function, call, stalled):
    assert len(train_with_a_wait(function, call)) == stalled


def test_0_minutes_turn_it_off(train_with_a_wait):
    assert train_with_a_wait(STEP, 3, "--run.watchdog_minutes=0") == []


def test_steps_that_are_slower_than_the_limit_raise_it():
    said = []
    watchdog = Watchdog(30, said.append)
    for seconds in (3600, 1, 3600, 7000):
        watchdog.tick(seconds)
        watchdog.beat()
    watchdog.tick(21_000)
    assert not said
    watchdog.tick(60)
    assert said == ["Training has stalled for 351 minutes (see run.watchdog_minutes)."]


@pytest.mark.slow
def test_a_run_that_hangs_ends_with_75_says_where_and_resumes(children, train_tiny, tiny_text, tiny_run, tmp_path):
    flags = [f"--data-path={tiny_text}", f"--run-dir={tmp_path}", "--run.watchdog_minutes=0.05"]
    status, _, err = children.start("train", *TINY, *flags, trap=partial(hang_at, STEP, 10)).wait()
    assert status == 75 and "Training has stalled" in err and "to_devices" in err and checkpoints(tmp_path)
    assert train_tiny(tmp_path).status == 0 and checksums(tmp_path) == checksums(tiny_run)
