"""The runs, exports and shards that releases wrote, which every later one must open. Never regenerate them.

fixtures/format-1 is by 0.1.0. `language` has latent attention and experts, `adapter` is LoRA on it, and `media-run` has
every kind of encoder, frozen at random values. The native exports are of the first two, and the others of a GPT-2.

fixtures/format-2 is by 0.2.0. `language` also has a trained BPE, and was stopped by SIGTERM two steps before its end.
`adapter` is LoRA on it, `dpo` is LoRA on its export, and `media-run` trained one image encoder by SGD. The exports are
of `language`, `adapter` and, in lmc's own form, `media-run`. `shards` is pairs.jsonl, prepared as chats.

To add a release's own, repeat the commands in format 2's starts.jsonl files with it, in a folder /srv that holds only
the data, so that nothing records a path of yours. Move each run from its default folder to its name above, export, and
prepare. Delete curves.png and .lock, and cut the packages in starts.jsonl to the main ones. Then put in recorded.json
each default folder's name, and what that release gives for the commands below.
"""

import json
import re
import shutil
from pathlib import Path

import jax
import pytest
from etils import epath
from PIL import Image

from lmc.config.migration import FORMAT_VERSION, READABLE
from lmc.weights import arrays
from lmc.weights.checkpoints import Checkpoint
from tests.data.samples import everything, marked, opened, steps
from tests.runs import checkpoints, metrics

FIXTURES = Path(__file__).parent.parent / "fixtures"
RECORDED = {
    f"{file.parent.name}/{name}": facts
    for file in sorted(FIXTURES.glob("format-*/recorded.json"))
    for name, facts in json.loads(file.read_text(encoding="utf-8")).items()
}
QUICK = ("format-1/language", "format-2/shards")

TEXT = f"--data-path={FIXTURES}/text.txt"
# Where the data of each run is now, and the rows on which an export is scored.
DATA = {"language": [TEXT], "adapter": [TEXT], "media-run": [], "dpo": [f"--data-path={FIXTURES}/format-2/pairs.jsonl"]}
TEXT_ROWS = ["--dataset=text", TEXT, "--tgt_len=16", "--batch-size=8", "--split=valid"]
ROWS = {"format-2/exports/native": ["--dataset=mock", "--data-path=image", "--batch-size=8", "--split=valid"]}
# Format 1 named a base by its whole path, and kept no copy.
MOVED_BASES = {
    "format-1/adapter": FIXTURES / "format-1/language",
    "format-1/exports/native-adapter": FIXTURES / "format-1/language",
    "format-1/exports/peft": FIXTURES / "format-1/exports/transformers",
}


def each_with(fact, full=()):
    tiers = dict.fromkeys(QUICK, ()) | dict.fromkeys(full, pytest.mark.full)
    names = [name for name, facts in RECORDED.items() if fact in facts]
    cases = [pytest.param(name, marks=tiers.get(name, pytest.mark.slow)) for name in names]
    return pytest.mark.parametrize("name", cases)


def base_as(flag, name):
    return [f"{flag}={MOVED_BASES[name]}"] if name in MOVED_BASES else []


def result(command, verb, name, *flags):
    status, out, err = command(verb, FIXTURES / name, *flags, *base_as("--base", name), "--mesh.data=1", "--json")
    assert status == 0, err
    return json.loads(out)


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr("lmc.training.trackers.draw_curves", lambda runs: b"")


def test_each_format_up_to_the_current_one_is_read_and_has_fixtures():
    assert tuple(range(1, FORMAT_VERSION + 1)) == READABLE
    assert {name.partition("/")[0] for name in RECORDED} == {f"format-{version}" for version in READABLE}


@pytest.mark.parametrize("version", READABLE)
def test_every_saved_array_has_its_checksum(version):
    manifests = list(FIXTURES.glob(f"format-{version}/**/checkpoint.json"))
    assert manifests
    device = jax.sharding.make_single_device_sharding(jax.devices()[0])
    for manifest in manifests:
        saved = Checkpoint.open(epath.Path(manifest.parent))
        like = {name: jax.ShapeDtypeStruct(*entry[:2], sharding=device) for name, entry in saved.entries.items()}
        assert arrays.entries(saved.read(like)) == saved.entries


@each_with("loss")
def test_it_scores_as_it_did(command, name):
    data = ROWS.get(name, TEXT_ROWS) if "/exports/" in name else DATA[Path(name).name]
    assert result(command, "eval", name, *data)["loss"] == pytest.approx(RECORDED[name]["loss"], rel=1e-5)


@each_with("text", full=["format-2/language"])
def test_it_generates_what_it_did(command, tmp_path, name):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png")
    prompt = ["--prompt=Which colour?", f"--image={tmp_path}/a.png"] if "media" in name else ["--prompt=a cat sl"]
    assert result(command, "generate", name, *prompt, "--max-new-tokens=8")["text"] == RECORDED[name]["text"]


@each_with("folder", full=["format-2/adapter", "format-2/media-run"])
def test_it_is_found_under_its_default_name_and_resumes_as_it_did(command, tmp_path, name):
    folder = shutil.copytree(FIXTURES / name, tmp_path / RECORDED[name]["folder"])
    places = [f"--model-save-dir={tmp_path}", *DATA[Path(name).name], *base_as("--init-from", name)]
    step = int(checkpoints(folder)[-1])
    finished = metrics(folder)[-1]["step"] == step
    for flags in [places, [f"--max_step={step + 2}"]] if finished else [places]:
        status, _, err = command("train", folder / "config.yaml", *flags, "--mesh.data=1")
        assert status == 0 and f"Resuming from step {step} of {folder}" in err, err
    assert (folder / "kept-base").exists() == name.endswith(("adapter", "dpo"))
    assert "'best' starts again" not in err
    last = metrics(folder)[-1]
    assert last["step"] == step + 2
    assert last["eval_loss"] == pytest.approx(RECORDED[name]["eval_loss_two_steps_later"], rel=1e-4)


@each_with("train")
def test_shards_give_the_rows_that_they_did(name):
    data = opened(FIXTURES / name, "tokens", length=16)
    rows = {"train": marked(data, steps(data, 8)), "valid": marked(data, everything(data))}
    assert rows | {"fingerprint": data.fingerprint} == RECORDED[name]


@pytest.mark.slow
def test_an_adapter_of_format_1_is_found_after_its_base_has_trained_on(command, tmp_path):
    base = shutil.copytree(FIXTURES / "format-1/language", tmp_path / "base")
    folder = shutil.copytree(FIXTURES / "format-1/adapter", tmp_path / RECORDED["format-1/adapter"]["folder"])
    config = folder / "config.yaml"
    unfinished = config.read_text().replace("  steps: 40\n", "  steps: 41\n")
    config.write_text(re.sub(r"init:\n  base: .*", f"init:\n  base: {base}@40", unfinished))
    assert command("train", base, TEXT, "--mesh.data=1", "--max_step=42").status == 0
    status, _, err = command(
        "train", config, f"--model-save-dir={tmp_path}", f"--init-from={base}", TEXT, "--mesh.data=1"
    )
    assert status == 0 and f"Resuming from step 40 of {folder}" in err and "now means other weights" in err, err
