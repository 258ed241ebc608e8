"""Restarts, kills and long runs, in real processes."""

import os
import random
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from lmc.training.step_lines import read_lines
from tests.runs import TINY, checksums, metrics


def wait_for(condition, alive, pause=0.01):
    while not condition():
        assert alive(), "the run ended too soon"
        time.sleep(pause)


def last_step(folder):
    return max((line["step"] for line in read_lines(folder / "metrics.jsonl")), default=0)


@contextmanager
def running(*words, before="", **environment):
    """The real entry point, with the settings that it gives a process of its own."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    code = f"{before}\nfrom lmc.cli.main import run; run()"
    with subprocess.Popen([sys.executable, "-c", code, *words], env=inherited | environment) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_a_restart_compiles_nothing(tiny_text, tmp_path):
    folder, compiled = tmp_path / "run", []
    words = ["train", *TINY, f"--data-path={tiny_text}", f"--run-dir={folder}", "--max_step=100000"]
    for _ in range(2):
        goal = last_step(folder) + 6  # past an evaluation and a save
        with running(*words, XDG_CACHE_HOME=str(tmp_path)) as process:
            wait_for(lambda: last_step(folder) >= goal, lambda: process.poll() is None)  # noqa: B023
            process.terminate()
            assert process.wait() == 143
        compiled.append({path.name for path in tmp_path.glob("lmc/compiled/**/*-cache")})
    assert any("_step" in name for name in compiled[0]) and compiled[1] == compiled[0]


@pytest.mark.full
def test_fifty_kills_at_random_moments_change_nothing(children, train_tiny, tiny_text, tmp_path):
    """Each delay is a random share of what the same work has just taken, so the machine's speed does not matter."""
    flags = ["--max_step=400", "--logging-frequency=1", "--eval-frequency=50"]
    folder, chance, opening = tmp_path / "killed", random.Random(0), 0.0
    words = ["train", *TINY, *flags, "--save-frequency=1", f"--data-path={tiny_text}", f"--run-dir={folder}"]

    def until(child, cue):
        start, said = time.monotonic(), child.output.with_suffix(".err")
        wait_for(lambda: said.exists() and re.search(cue, said.read_text(), re.S), child.process.is_alive)
        return time.monotonic() - start

    for kill in range(50):
        child = children.start(*words)
        until(child, "Devices: ")
        if kill % 4 == 3:  # while it restores, tidies and rewrites
            time.sleep(chance.uniform(0, opening))
        else:
            opening = until(child, "Run folder: ")
            until(child, r"(\nstep \d+/.*?){3}")
            time.sleep(chance.uniform(0, 2) * until(child, r"(\nstep \d+/.*?){4}"))
        child.process.kill()
        outcome = child.wait()
        assert outcome.status == -9 and "damaged" not in outcome.err and "Traceback" not in outcome.err, outcome.err
    cleaned = sum("left unfinished" in child.wait().err for child in children.started)
    assert cleaned and last_step(folder) > 50

    assert train_tiny(folder, *flags, "--save-frequency=400").status == 0
    assert train_tiny(tmp_path / "whole", *flags, "--save-frequency=400").status == 0
    assert checksums(folder, 400) == checksums(tmp_path / "whole", 400)
    assert metrics(folder) == metrics(tmp_path / "whole") and len(metrics(folder)) == 400


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_twenty_thousand_steps(tiny_text, tmp_path):
    cadence = ["--max_step=30000", "--logging-frequency=50", "--eval-frequency=250", "--save-frequency=250"]
    words = ["train", *TINY, *cadence, f"--data-path={tiny_text}", f"--run-dir={tmp_path}"]
    drawn_once = "from lmc.training.curves import draw_curves; draw_curves({'': [{'step': 1, 'loss': 1}]})"
    megabytes = []
    with running(*words, before=drawn_once) as process:
        for step in range(2000, 22001, 4000):
            wait_for(lambda: last_step(tmp_path) >= step, lambda: process.poll() is None, 1)  # noqa: B023
            pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
            megabytes.append(pages * os.sysconf("SC_PAGE_SIZE") // 10**6)
    print("Resident megabytes:", megabytes)
    assert max(megabytes) - megabytes[0] < 30
