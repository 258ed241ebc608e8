"""Run folders that released versions wrote, which every later one must open. Never regenerate them.

The language run has latent attention and experts, the adapter is LoRA on it, and the media run has every kind of
encoder, frozen at random values. released-runs.json holds what the version that wrote them went on to do with them.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.runs import metrics

FIXTURES = Path(__file__).parent.parent / "fixtures"
RECORDED = json.loads((FIXTURES / "released-runs.json").read_text(encoding="utf-8"))
TEXT, BASE = f"--data-path={FIXTURES}/text.txt", FIXTURES / "language"
# Where the data and the base of each run are now.
DATA = {"language": [TEXT], "adapter": [TEXT], "media-run": []}

every_run = pytest.mark.parametrize(
    "name", ["language", *(pytest.param(name, marks=pytest.mark.slow) for name in ("adapter", "media-run"))]
)


def result(command, *words, name):
    status, out, err = command(*words, *[f"--base={BASE}"] * (name == "adapter"), "--mesh.data=1", "--json")
    assert status == 0, err
    return json.loads(out)


@every_run
def test_it_scores_as_it_did(command, name):
    loss = result(command, "eval", FIXTURES / name, *DATA[name], name=name)["loss"]
    assert loss == pytest.approx(metrics(FIXTURES / name)[-1]["eval_loss"], rel=1e-5)


@every_run
def test_it_generates_what_it_did(command, tmp_path, name):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png")
    prompt = ["--prompt=Which colour?", f"--image={tmp_path}/a.png"] if name == "media-run" else ["--prompt=a cat sl"]
    text = result(command, "generate", FIXTURES / name, *prompt, "--max-new-tokens=8", name=name)["text"]
    assert text == RECORDED[name]["text"]


@every_run
def test_it_is_found_under_its_default_name_and_resumes_as_it_did(command, tmp_path, monkeypatch, name):
    monkeypatch.setattr("lmc.training.trackers.draw_curves", lambda runs: b"")
    folder = shutil.copytree(FIXTURES / name, tmp_path / RECORDED[name]["folder"])
    places = [f"--model-save-dir={tmp_path}", *DATA[name], *[f"--init-from={BASE}"] * (name == "adapter")]
    step = metrics(folder)[-1]["step"]
    for flags in (places, [f"--max_step={step + 2}"]):
        status, _, err = command("train", folder / "config.yaml", *flags, "--mesh.data=1")
        assert status == 0 and f"Resuming from step {step} of {folder}" in err, err
    assert (folder / "kept-base").exists() == (name == "adapter")
    assert "'best' starts again" not in err
    assert metrics(folder)[-1]["eval_loss"] == pytest.approx(RECORDED[name]["eval_loss_two_steps_later"], rel=1e-4)


@pytest.mark.slow
def test_an_adapter_is_found_after_its_base_has_trained_on(command, tmp_path, monkeypatch):
    monkeypatch.setattr("lmc.training.trackers.draw_curves", lambda runs: b"")
    base = shutil.copytree(BASE, tmp_path / "base")
    folder = shutil.copytree(FIXTURES / "adapter", tmp_path / RECORDED["adapter"]["folder"])
    config = folder / "config.yaml"
    unfinished = config.read_text().replace("  steps: 40\n", "  steps: 41\n")
    config.write_text(re.sub(r"init:\n  base: .*", f"init:\n  base: {base}@40", unfinished))
    assert command("train", base, TEXT, "--mesh.data=1", "--max_step=42").status == 0
    status, _, err = command(
        "train", config, f"--model-save-dir={tmp_path}", f"--init-from={base}", TEXT, "--mesh.data=1"
    )
    assert status == 0 and f"Resuming from step 40 of {folder}" in err and "now means other weights" in err, err
