"""A command means one run: repeating it resumes, and whatever would train differently has a folder of its own."""

import json
import logging
import shutil
from pathlib import Path

import pytest

from lmc.config.identity import SETTINGS
from lmc.parallel.mesh import build_mesh
from lmc.training.prepare import prepare
from tests.runs import TINY, checkpoints, checksums, contents, metrics, write_text
from tests.support import load_config

# Of the options that may change on a resume, those that change what is trained, each with a change.
DIFFERENT = {
    "optim.steps": "--max_step=13",
    "optim.epochs": "--epochs=3",
    "optim.schedule": "--optim.schedule=wsd",
    "optim.warmup_steps": "--warmup_step=8",
    "optim.min_learning_rate": "--eta_min=0.001",
    "optim.decay_fraction": "--optim.schedule=wsd --optim.decay_fraction=0.5",
    "compute.dtype": "--dtype=bfloat16",
}
# The rest change only rounding, or reach the run through the fingerprint of its data, base, teacher or parent.
ALIKE = (
    *("optim.accumulate", "optim.rows_per_device", "optim.max_bad_steps", "adapter.output", "init.base"),
    *("init.allow_missing_projector", "compute.", "mesh.", "hosts.", "run.", "answers.", "wandb.", "data."),
    *("objective.teacher", "init.fork"),
)


@pytest.fixture(scope="module")
def first(tmp_path_factory, tiny_text, tiny_run):
    """The name of TINY's default folder."""
    return folder_of(tmp_path_factory.mktemp("empty"), tiny_text).name


@pytest.fixture
def run(first, tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "runs" / first)


def folder_of(place, text, *flags):
    words = [word for word in TINY if "--epochs=3" not in flags or word not in ("--max_step", "12")]
    config = load_config([*words, "--mesh.data=1", f"--data-path={text}", f"--model-save-dir={place}", *flags])
    return Path(prepare(config, build_mesh(config.mesh)).config.run.dir)


def test_every_change_to_what_trains_has_its_own_folder(run, tiny_text):
    assert not {name for name in SETTINGS - DIFFERENT.keys() if not name.startswith(ALIKE)}
    assert run.name.startswith("text-layer1-embd16-heads2-sinusoidal-lr0.01-size8-seed0-")
    changes = [*DIFFERENT.values(), "--seed=1", "--dropout=0", f"--restore-checkpoint-path={run} --max_step=13"]
    changes += [f"--fork-from={run}@0", f"--fork-from={run}@12 --max_step=13"]
    folders = {folder_of(run.parent, tiny_text, *flags.split()) for flags in changes}
    assert len(folders - {run}) == len(changes)


def test_a_default_is_announced_once_though_a_neighbour_is_tried(run, tiny_text, monkeypatch):
    said = []
    monkeypatch.setattr(logging.Logger, "info", lambda self, message, *values: said.append(message % values))
    assert folder_of(run.parent, tiny_text, "--warmup_step=null") != run
    assert [line for line in said if "warm" in line] == [
        "The default warm-up is too long for 12 steps: warming up for 1."
    ]


def test_no_other_change_leaves_the_run(run, tiny_text, tmp_path):
    same = ["--optim.accumulate=2", "--compute.remat=full", "--eval-frequency=1", "--eval_tgt_len=8", "--dtype=float32"]
    same += ["--weight-decay-rate=0.01", f"--restore-checkpoint-path={run}", "--fresh"]
    same += [f"--data-path={shutil.copy(tiny_text, tmp_path)}"]
    assert {flag: folder_of(run.parent, tiny_text, flag) for flag in same} == dict.fromkeys(same, run)


@pytest.mark.slow
def test_another_schedule_trains_beside_the_run_and_names_it(train_tiny, run):
    before, flags = contents(run), [f"--model-save-dir={run.parent}", "--warmup_step=8"]
    status, _, err = train_tiny(None, *flags)
    assert status == 0 and f"{run} differs only in how it trains: optim.warmup_steps was 2 and is now 8" in err
    [second] = set(run.parent.iterdir()) - {run}
    assert contents(run) == before and metrics(second)[-1]["eval_loss"] != metrics(run)[-1]["eval_loss"]
    status, _, err = train_tiny(None, *flags)
    assert status == 0 and f"Resuming from step 12 of {second}" in err and "A new run" not in err


def test_the_neighbour_that_is_named_has_the_nearest_schedule(train_tiny, run):
    place = f"--model-save-dir={run.parent}"
    assert train_tiny(None, place, "--warmup_step=8").status == 0
    assert f"To go on with that run instead, add --run-dir {run}\n" in train_tiny(None, place, "--max_step=13").err


@pytest.mark.slow
def test_changed_data_never_starts_again_in_silence(train_tiny, tmp_path):
    flags = [f"--model-save-dir={tmp_path}/runs", f"--data-path={tmp_path}/a.txt"]
    errors = []
    for seed in (0, 1, 0):
        write_text(tmp_path / "a.txt", seed=seed)
        errors.append(train_tiny(None, *flags).err)
    assert "has these options but other data" in errors[1] and "Resuming from step 12" in errors[2]


@pytest.mark.parametrize("flag", ["--warmup_step=8", "--max_step=5", "--max_step=13"])
def test_a_neighbour_is_offered_only_if_it_would_go_on(train_tiny, run, flag):
    offered = f"--run-dir {run}" in train_tiny(None, f"--model-save-dir={run.parent}", flag).err
    assert offered == (train_tiny(run, flag).status == 0) == (flag == "--max_step=13")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--tokenizer=char"], ["--dataset=chat", "--data.fit_length"]])
def test_nor_does_data_that_needs_other_sizes_start_again_in_silence(train_tiny, tmp_path, flags):
    flags = [*flags, f"--model-save-dir={tmp_path}/runs", f"--data-path={tmp_path}/a.jsonl", "--max_step=3"]
    for answer in ("b", "z" * 130):
        texts = [f"{number} {answer}" for number in range(20)]
        turns = [[{"role": "user", "content": "a"}, {"role": "assistant", "content": text}] for text in texts]
        records = [{"text": text, "messages": chat} for text, chat in zip(texts, turns, strict=True)]
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        status, _, err = train_tiny(None, *flags)
    assert status == 0 and "has these options but other data" in err, err


def test_a_run_that_never_saved_says_that_it_starts_again(train_tiny, run):
    assert "no checkpoint" not in train_tiny(run, "--fresh").err
    shutil.rmtree(run / "checkpoints")
    assert f"{run} has no checkpoint, so the run starts at step 0" in train_tiny(run).err


@pytest.mark.parametrize("flag", ["--warmup_step=8", "--optim.schedule=wsd", "--eta_min=0.001", "--max_step=5"])
def test_a_schedule_that_no_step_would_follow_is_refused(train_tiny, run, flag):
    before = contents(run)
    status, out, err = train_tiny(run, flag)
    assert (status, out) == (2, "") and "has reached step 12" in err and contents(run) == before


def test_a_named_run_is_extended_and_keeps_its_earlier_end(train_tiny, tiny_run, tiny_text, run):
    assert train_tiny(run, "--max_step=20").status == 0
    assert checkpoints(run) == ["12", "20"] and checksums(run) == checksums(tiny_run)
    began, extended = map(json.loads, (run / "history.jsonl").read_text().splitlines())
    assert (began["step"], began["options"]["optim.steps"]) == (0, 12)
    assert (extended["step"], extended["changed"]) == (12, {"optim.steps": [12, 20]})

    # It is now neither the run of 12 steps nor one that was planned for 20.
    assert run not in (folder_of(run.parent, tiny_text), folder_of(run.parent, tiny_text, "--max_step=20"))
    again = shutil.copytree(tiny_run, folder_of(run.parent, tiny_text))
    assert folder_of(run.parent, tiny_text) == again
