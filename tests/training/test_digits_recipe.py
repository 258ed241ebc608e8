"""The digits recipe, run as a user runs it, on real data. `-s` shows the figures."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.full
TOOL = Path(__file__).parents[2] / "tools/prepare_digits.py"


def python(*words, folder):
    """In a process of its own, without the suite's simulated devices, compiler flags and compiled programs."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "JAX_"))}
    command, start = [sys.executable, *map(str, words)], time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    print(f"{time.perf_counter() - start:.0f} s: {' '.join(command[1:])}\n{done.stdout}")
    return done.stdout


@pytest.fixture(scope="module")
def digits(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    sources = "--mnist", real_data / "mnist.npz", "--spoken", real_data / "spoken-digits.tar.xz"
    python(TOOL, "data", *sources, folder=folder)
    return folder / "data"


def test_one_model_names_the_digit_in_a_picture_or_a_recording(digits, tmp_path):
    python("-m", "lmc", "train", "digits", "--data-path", digits, "--run-dir", "run", folder=tmp_path)
    scores = json.loads(python("-m", "lmc", "eval", "run@last", "--answers.shuffle_media", "--json", folder=tmp_path))
    for kind in ("image", "audio"):
        assert scores[f"exact_match_{kind}"] >= 92
        assert scores[f"exact_match_{kind}_shuffled"] < 18
