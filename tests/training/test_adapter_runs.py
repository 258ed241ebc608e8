"""Runs that train an adapter on another run."""

import json
import shutil
import signal
from dataclasses import replace

import pytest

from lmc.cli.main import main
from lmc.inference.evaluation import score_model
from lmc.weights.opening import _alone, open_model
from tests.runs import STEP, TINY, checkpoints, checksums, contents, metrics, signal_at

LORA = ["--adapter=lora", "--adapter.rank=2", "--optim.train", "final_norm"]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, tiny_run, tiny_text):
    folder = tmp_path_factory.mktemp("adapter") / "run"
    flags = [f"--data-path={tiny_text}", f"--run-dir={folder}", f"--init-from={tiny_run}", *LORA]
    assert main(["train", *TINY, "--mesh.data=1", *flags]) == 0
    return folder


@pytest.fixture
def loss(command):
    def run(*words):
        status, out, err = command("eval", *words, "--mesh.data=1", "--json")
        return json.loads(out)["loss"] if status == 0 else (status, err)

    return run


def test_a_checkpoint_holds_only_what_trains_and_names_its_base(adapter, tiny_run, loss):
    manifest = json.loads((adapter / "checkpoints/12/checkpoint.json").read_text())
    weights = {name for name in manifest["entries"] if name.startswith("params.")}
    assert len(weights) > 2 and all("lora" in name or "final_norm" in name for name in weights)
    base = manifest["notes"]["base"]
    assert (base["name"], base["step"], len(base["fingerprint"])) == (f"{tiny_run}@12", 12, 32)
    assert loss(adapter) == metrics(adapter)[-1]["eval_loss"] < loss(adapter, "--no-adapter") == loss(tiny_run)


def test_with_and_without_an_adapter_the_same_text_is_scored(adapter, tiny_run, tiny_text, command, tmp_path):
    """The adapter's data decides what is held out, whatever its base trained on."""
    published = replace(open_model(tiny_run), name="someone/model", config=None, trained_on=None)
    alone = _alone(published, open_model(f"{adapter}/checkpoints/12"))
    copy = shutil.copy(tiny_text, tmp_path / "copy.txt")
    assert score_model(alone, {"data.path": str(copy), "mesh.data": 1})["split"] == "valid"
    assert "has no checkpoint 'bets'" in command("eval", f"{adapter}@bets").err


@pytest.mark.slow
def test_without_its_copy_a_moved_base_can_be_pointed_to(train_tiny, adapter, tiny_run, loss, tmp_path):
    base, moved, other, run = (tmp_path / name for name in ("base", "moved", "other", "run"))
    shutil.copytree(tiny_run, base)
    with pytest.MonkeyPatch.context() as patch:
        signal_at(STEP, 5, signal.SIGTERM, patch.setattr)
        assert train_tiny(run, f"--init-from={base}", *LORA).status == 143
    before = loss(run)
    shutil.move(base, moved)
    shutil.rmtree(run / "kept-base")
    assert loss(run)[0] == 2 and "--base" in loss(run)[1]
    assert loss(run, f"--base={moved}") == before

    with pytest.MonkeyPatch.context() as patch:
        signal_at(STEP, 3, signal.SIGTERM, patch.setattr)
        train_tiny(other)
    assert loss(run, f"--base={other}@3")[0] == 2
    status, _, err = train_tiny(run, f"--init-from={other}", *LORA)
    assert status == 2 and "is not the same model" in err

    # The base has trained on, and has a new best, but the adapter stays with the step that it began on.
    assert train_tiny(moved, "--max_step=16").status == 0
    assert checkpoints(moved) == ["12", "16"]
    assert train_tiny(run, f"--init-from={moved}", *LORA).status == 0
    assert (checksums(run), metrics(run)) == (checksums(adapter), metrics(adapter))
    shutil.rmtree(moved)
    assert loss(run) == loss(adapter)


def test_an_adapter_that_goes_on_from_another_needs_only_their_base(train_tiny, adapter, tiny_run, loss, tmp_path):
    first = shutil.copytree(adapter, tmp_path / "first")
    status, _, err = train_tiny(tmp_path / "second", f"--init-from={first}", "--optim.freeze", "final_norm")
    assert status == 2 and "belongs to the adapter" in err
    assert train_tiny(tmp_path / "second", f"--init-from={first}").status == 0
    shutil.rmtree(first)
    assert loss(tmp_path / "second") == metrics(tmp_path / "second")[-1]["eval_loss"] < loss(adapter)
    assert loss(tmp_path / "second", "--no-adapter") == loss(tiny_run)


@pytest.mark.slow
def test_two_hosts_export_the_best_adapter_at_the_end(children, adapter, tiny_run, tiny_text, loss, tmp_path):
    flags = [f"--data-path={tiny_text}", f"--init-from={tiny_run}", *LORA, f"--adapter.output={tmp_path}/out"]
    run = shutil.copytree(adapter, tmp_path / "run")
    leader, other = children.job("train", *TINY, *flags, f"--run-dir={run}")
    assert (leader.status, other.status) == (0, 0) and f"Adapter: {tmp_path}/out" in leader.out, leader.err + other.err
    data = [f"--data-path={tiny_text}", "--split=valid"]
    assert loss(tmp_path / "out", *data) == pytest.approx(loss(adapter), rel=1e-6)


@pytest.mark.parametrize(("output", "message"), [("mine", "already holds notes.txt"), ("runs", "the run's folder")])
def test_an_output_that_would_replace_other_files_is_refused_at_once(train_tiny, tiny_run, tmp_path, output, message):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").touch()
    flags = [f"--init-from={tiny_run}", *LORA, f"--adapter.output={tmp_path / output}"]
    status, _, err = train_tiny(tmp_path / "runs/a", *flags)
    assert status == 2 and message in err and not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_an_output_never_costs_another_export(train_tiny, command, adapter, tiny_run, loss, tiny_text, tmp_path):
    run, out = shutil.copytree(adapter, tmp_path / "run"), tmp_path / "out"
    flags, data = [f"--init-from={tiny_run}", *LORA, f"--adapter.output={out}"], [f"--data-path={tiny_text}"]
    for model in (tiny_run, adapter):
        assert command("export", model, out, "--overwrite").status == 0
        before = contents(out)
        status, _, err = train_tiny(tmp_path / "other", *flags)
        assert status == 2 and "this run did not write" in err and contents(out) == before
    shutil.rmtree(out)

    assert train_tiny(run, *flags).status == train_tiny(run, *flags).status == 0
    first = loss(out, *data)
    assert not (tmp_path / "out.old").exists() and train_tiny(run, *flags, "--max_step=16").status == 0
    assert loss(tmp_path / "out.old", *data) == first > loss(out, *data)


@pytest.mark.slow
def test_dora_on_a_tied_head_trains_resumes_and_merges(train_tiny, command, tiny_run, tiny_text, loss, tmp_path):
    run, flags = tmp_path / "run", [f"--init-from={tiny_run}", "--adapter=dora", "--adapter.targets", "ffn", "head"]
    assert train_tiny(run, *flags, "--max_step=8").status == train_tiny(run, *flags).status == 0
    assert loss(run) == metrics(run)[-1]["eval_loss"] < loss(tiny_run)
    assert command("export", run, tmp_path / "merged", "--merge").status == 0
    assert loss(tmp_path / "merged", f"--data-path={tiny_text}", "--split=valid") == pytest.approx(loss(run), rel=1e-5)
