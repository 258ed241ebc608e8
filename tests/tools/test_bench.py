import importlib
import itertools
import json
import multiprocessing
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from lmc.errors import RunError

TOOLS = Path(__file__).parents[2] / "tools"
# Sides are pickled, so they must live in a module that a new process can import.
SIDES = """
def write(clock, path, letter):
    while True:
        with open(path, "a") as file:
            file.write(letter)
        clock.tick(1)

def fail(clock):
    raise SystemExit(1)
"""


@pytest.fixture
def load(monkeypatch, tmp_path):
    (tmp_path / "toy_sides.py").write_text(SIDES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(TOOLS)
    return importlib.import_module


def test_sides_warm_up_and_then_take_turns(load, tmp_path):
    turns, log = load("benchmarks.turns"), tmp_path / "log"
    sides = [turns.Side(letter, partial(load("toy_sides").write, path=log, letter=letter)) for letter in "ab"]
    timings = turns.alternate(sides, rounds=2, seconds=0.02)
    assert log.read_text().startswith("aaabbba")
    assert "".join(letter for letter, _ in itertools.groupby(log.read_text())) == "ababab"
    assert [len(timing.rates) for timing in timings] == [2, 2]


def test_a_side_that_dies_is_named_and_the_others_are_ended(load, tmp_path):
    turns, toys, before = load("benchmarks.turns"), load("toy_sides"), multiprocessing.active_children()
    sound = turns.Side("sound", partial(toys.write, path=tmp_path / "log", letter="a"))
    with pytest.raises(RunError, match="'broken' ended early"):
        turns.alternate([sound, turns.Side("broken", toys.fail)], rounds=1, seconds=0)
    assert set(multiprocessing.active_children()) <= set(before)


def test_ratios_are_taken_round_by_round(load):
    turns, report = load("benchmarks.turns"), load("benchmarks.report")
    facts = {"first_step_seconds": 2.0, "peak_bytes": 1.5e9}
    ours = turns.Timing(turns.Side("ours", print), [100, 300, 200], facts | {"flops_per_token": 5})
    theirs = turns.Timing(turns.Side("theirs", print), [100, 100, 50], facts)
    assert report.table(report.compare([ours, theirs], peak_flops=2000)).splitlines()[2:] == [
        "| ours | 200 |  | 50% | 2.0 | 1.50 |",
        "| theirs | 100 | 3.00 (1.00-4.00) | 25% | 2.0 | 1.50 |",
    ]


@pytest.mark.parametrize(
    ("argv", "cause"), [(["shakespeare"], "--data-path"), (["char", "--rounds", "0"], "--rounds"), (["chr"], "'char'")]
)
def test_mistakes_are_refused_before_anything_runs(load, capsys, argv, cause):
    with pytest.raises(SystemExit, match="2"):
        load("bench").main(argv)
    assert cause in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parity
def test_the_real_loop_races_pytorch():
    command = [
        sys.executable,
        TOOLS / "bench.py",
        "char",
        "--peers",
        "eager",
        "--rounds",
        "1",
        "--seconds",
        "0",
        "--json",
    ]
    ours, theirs = map(json.loads, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines())
    assert (ours["side"], theirs["side"]) == ("lmc", "PyTorch eager")
    assert theirs["ratio"][0] == pytest.approx(ours["tokens_per_second"] / theirs["tokens_per_second"])
