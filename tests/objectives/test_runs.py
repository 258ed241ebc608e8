"""Runs with a reference or a teacher: how they start, resume, stand alone and are scored."""

import dataclasses
import json
import math
import shutil
import signal

import pytest

from lmc import plugins
from lmc.errors import UserError
from lmc.weights.frozen_models import check_teacher
from lmc.weights.opening import open_model
from tests.runs import STEP, TINY, checksums, metrics, signal_at

pytestmark = pytest.mark.slow

LORA = ["--adapter=lora", "--adapter.dropout=0.2"]
REWARDED = """
from lmc.extend import Objective, pair_sums, register, whole_pairs

@register("objective", "lead")
class Lead(Objective):
    pairs, frozen = True, ("reference", "teacher")

    def loss(self, model, hidden, batch, reference, teacher):
        each = (model, hidden), reference, teacher
        ours, first, best = (pair_sums(m.target_losses(h, batch), batch) for m, h in each)
        count = whole_pairs(batch).sum()
        return ours[..., 0].sum(), {"first": (first[..., 0].sum(), count), "best": (best[..., 0].sum(), count)}
"""


@pytest.fixture
def pairs(tmp_path):
    records = [{"prompt": f"{n} ", "chosen": "cat", "rejected": "dog"} for n in range(100)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return [f"--data-path={tmp_path}/pairs.jsonl", "--dataset=chat", "--logging-frequency=1"]


def succeeded(outcome):
    assert outcome.status == 0, outcome.err
    return outcome


def stopped(train_tiny, folder, *flags):
    with pytest.MonkeyPatch.context() as patch:
        signal_at(STEP, 5, signal.SIGTERM, patch.setattr)
        assert train_tiny(folder, *flags).status == 128 + signal.SIGTERM


@pytest.mark.parametrize("start", ["model", pytest.param("trained adapter", marks=pytest.mark.full)])
def test_dpo_starts_at_ln_2_and_keeps_its_reference(command, train_tiny, pairs, tmp_path, start):
    base, whole, parts = tmp_path / "base", tmp_path / "whole", tmp_path / "parts"
    succeeded(train_tiny(base, *pairs, "--max_step=4"))
    if start == "trained adapter":
        succeeded(train_tiny(base := tmp_path / "tuned", *pairs, f"--init-from={tmp_path}/base", *LORA))
    before = json.loads(succeeded(command("eval", base, "--objective=dpo", "--mesh.data=1", "--json")).out)
    assert before["held_out"] and not before["left_out"]
    assert before["loss"] == pytest.approx(math.log(2), abs=1e-6)

    flags = [*pairs, f"--init-from={base}", "--objective=dpo", "--objective.beta=0.5"]
    succeeded(train_tiny(whole, *flags))
    first, *_, last = metrics(whole)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert last["eval_loss"] < first["loss"] and last["eval_rewards/accuracies"] == 1
    kept = json.loads((whole / "kept-reference/0/checkpoint.json").read_text())["entries"]
    assert all("lora" in name for name in kept) == (start == "trained adapter")

    stopped(train_tiny, parts, *flags)
    for gone in {base, tmp_path / "base"}:
        shutil.rmtree(gone)
    succeeded(train_tiny(parts, *flags))
    assert checksums(parts) == checksums(whole) and metrics(parts) == metrics(whole)

    after = json.loads(succeeded(command("eval", f"{parts}@last", "--mesh.data=1", "--json")).out)
    assert after["held_out"] and after["loss"] == pytest.approx(last["eval_loss"], rel=1e-5)
    assert after["metrics"]["preference_accuracy"] == 1 and after["tokens"] == before["tokens"]
    assert "rejected: " in succeeded(command("inspect", parts)).out
    planned = json.loads(succeeded(command("plan", parts, "--json")).out)["bytes_per_device"]
    assert planned["reference"] == planned["gradients"]

    shutil.rmtree(parts / "kept-reference")
    assert "kept-reference is missing" in command("train", parts, "--max_step=13").err


@pytest.mark.parametrize("kind", ["model", pytest.param("adapter", marks=pytest.mark.full)])
def test_a_student_keeps_its_teacher(command, train_tiny, tiny_run, tmp_path, kind):
    teacher, whole, runs = shutil.copytree(tiny_run, tmp_path / "teacher"), tmp_path / "whole", tmp_path / "runs"
    if kind == "adapter":
        succeeded(train_tiny(teacher := tmp_path / "adapter", f"--init-from={tmp_path}/teacher", *LORA))
    flags = ["--objective=distill", f"--teacher={teacher}"]
    place = f"--run.save_dir={runs}"
    succeeded(train_tiny(whole, *flags))
    first, *_, last = metrics(whole)
    assert last["kl"] < first["kl"]

    stopped(train_tiny, None, place, *flags)
    for gone in {teacher, tmp_path / "teacher"}:
        shutil.rmtree(gone)
    succeeded(train_tiny(None, place, *flags))
    (parts,) = runs.iterdir()
    assert checksums(parts) == checksums(whole)
    scored = json.loads(succeeded(command("eval", f"{parts}@last", "--mesh.data=1", "--json")).out)
    assert scored["metrics"]["kl"] == pytest.approx(last["eval_kl"], rel=1e-4)
    assert json.loads(succeeded(command("plan", parts, "--json")).out)["bytes_per_device"]["teacher"] > 0

    assert "has other weights" in train_tiny(parts, "--objective=distill", f"--teacher={whole}").err
    succeeded(train_tiny(None, place, *flags, f"--teacher={whole}"))
    assert len(list(runs.iterdir())) == 2


def test_a_teacher_that_cannot_serve_is_refused(train_tiny, tiny_run, tmp_path):
    distill = ["--objective=distill", f"--teacher={tiny_run}"]
    for flags, message in {
        (distill[0],): "give --teacher",
        (distill[1],): "--teacher would change nothing",
        ("--objective=dpo",): "needs preference pairs",
        (*distill, "--tokenizer=char"): f"The teacher {tiny_run}@12 has another vocabulary",
        (*distill, "--special-tokens=<new>"): "absent against '<new>'",
        (*distill, "--n_head=4", "--mesh.tensor=4"): "model.heads is 2",
        (*distill, "--objective.beta=1"): "objective.beta would change nothing",
    }.items():
        status, _, err = train_tiny(tmp_path / "run", *flags)
        assert status == 2 and message in err, err
    teacher = open_model(tiny_run)
    short = dataclasses.replace(teacher, model=teacher.model.replace({"positions": "learned", "max_positions": 8}))
    with pytest.raises(UserError, match="learned 8 positions, and rows have 16"):
        check_teacher(teacher.config, teacher.tokenizer, short, None)


@pytest.mark.full
def test_a_plug_in_gets_pairs_and_both_frozen_models(train_tiny, pairs, tmp_path):
    succeeded(train_tiny(tmp_path / "teacher", *pairs))
    (tmp_path / "lead.py").write_text(REWARDED)
    flags = [f"--plugin={tmp_path}/lead.py", "--objective=lead", f"--teacher={tmp_path}/teacher", "--dropout=0"]
    try:
        succeeded(train_tiny(tmp_path / "run", *pairs, *flags))
    finally:
        del plugins.TABLES["objective"]["lead"]
    first, *_, last = metrics(tmp_path / "run")
    assert first["best"] < first["first"] == pytest.approx(first["loss"], rel=1e-5) and last["loss"] < last["first"]


@pytest.mark.full
def test_one_host_goes_on_with_the_frozen_models_that_two_kept(children, train_tiny, pairs, tmp_path):
    succeeded(train_tiny(tmp_path / "teacher", *pairs))
    (tmp_path / "lead.py").write_text(REWARDED)
    flags = [*TINY, *pairs, f"--plugin={tmp_path}/lead.py", "--objective=lead", f"--teacher={tmp_path}/teacher"]
    parts, whole = (["train", *flags, f"--run-dir={tmp_path}/{name}"] for name in ("parts", "whole"))
    succeeded(children.start(*whole).wait())
    for host in children.job(*parts, "--mesh.fsdp=2", traps=((STEP, 2, signal.SIGTERM), None)):
        assert host.status == 128 + signal.SIGTERM, host.err
    shutil.rmtree(tmp_path / "teacher")
    succeeded(children.start(*parts).wait())
    assert metrics(tmp_path / "parts")[-1] == pytest.approx(metrics(tmp_path / "whole")[-1], rel=1e-4)
