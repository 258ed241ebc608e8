"""A run stands alone: nothing that happens to the models that it began from harms it."""

import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest

from lmc.cli.main import main
from lmc.data.tokenizers import BYTES
from lmc.training.saved_run import SavedRun
from lmc.weights import storage
from lmc.weights.run_folder import RunFolder
from tests.runs import STEP, TINY, checksums, contents, signal_at

GPT2 = ["--position-embeddings=learned", "--tgt_len=16"]  # which transformers can express
KINDS = {"full": [], "lora": ["--adapter=lora", "--adapter.rank=2"]}
COMMITS = "a" * 40, "b" * 40


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_text):
    """A run with the checkpoints 4, 8 and 12, and an export of each."""
    folder = tmp_path_factory.mktemp("models")
    flags = [*TINY, *GPT2, "--mesh.data=1", f"--data-path={tiny_text}", "--keep-every=4"]
    assert main(["train", *flags, f"--run-dir={folder}/run"]) == 0
    for step in ("4", "12"):
        assert main(["export", f"{folder}/run@{step}", f"{folder}/{step}"]) == 0
    return folder


@pytest.fixture
def stop_at_5(train_tiny):
    def run(folder, *flags):
        with pytest.MonkeyPatch.context() as patch:
            signal_at(STEP, 5, signal.SIGTERM, patch.setattr)
            outcome = train_tiny(folder, *flags)
        assert outcome.status == 143, outcome.err

    return run


@pytest.fixture
def loss(command, tiny_text):
    def run(*words):
        status, out, err = command(
            "eval", *words, f"--data-path={tiny_text}", "--split=valid", "--mesh.data=1", "--json"
        )
        assert status == 0, err
        return json.loads(out)["loss"]

    return run


def prune(base, models):
    shutil.rmtree(base / "checkpoints/12")


def overwrite_in_place(base, models):
    for name in ("model.safetensors", "config.json"):
        (base / name).write_bytes((models / "4" / name).read_bytes())


def remove(base, models):
    shutil.rmtree(base)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "form", "harms"),
    [
        ("full", "run", (prune, remove)),
        ("lora", "run", (prune, remove)),
        ("lora", "12", (overwrite_in_place, remove)),
        pytest.param("full", "12", (overwrite_in_place, remove), marks=pytest.mark.full),
    ],
)
def test_a_run_outlives_its_local_base(
    models, train_tiny, stop_at_5, command, loss, tmp_path, monkeypatch, kind, form, harms
):
    monkeypatch.chdir(tmp_path)
    base, flags = Path(shutil.copytree(models / form, "base")), ["--init-from=base", *KINDS[kind]]
    assert train_tiny("whole", *flags).status == command("export", "whole", "out").status == 0
    stop_at_5(None, *flags)
    [run] = Path("artifacts").iterdir()
    expected, stopped = loss("whole"), shutil.copytree(run, "stopped")
    for harm in harms:
        harm(base, models)
        shutil.rmtree(run), shutil.copytree(stopped, run)
        status, _, err = train_tiny(None, *flags)
        assert status == 0 and "Resuming from step 5" in err, err
        assert ("now means other weights" in err) == (harm is not remove)
        assert checksums(run) == checksums(Path("whole")) and loss(run) == expected
        assert loss("out") == pytest.approx(expected, rel=1e-6)
    shutil.move(stopped, "elsewhere")
    assert [command(name, "elsewhere").status for name in ("inspect", "plan", "train")] == [0, 0, 0]
    assert checksums(Path("elsewhere")) == checksums(run)


@pytest.mark.slow
@pytest.mark.parametrize(("form", "change"), [("run", prune), ("12", overwrite_in_place)])
def test_a_finished_run_s_result_is_not_given_for_other_weights(models, train_tiny, tmp_path, form, change):
    base = Path(shutil.copytree(models / form, tmp_path / "base"))
    flags = [f"--init-from={base}", f"--model-save-dir={tmp_path}/runs"]
    first = train_tiny(None, *flags)
    [run] = (tmp_path / "runs").iterdir()
    before = contents(run)
    assert train_tiny(None, *flags).out == first.out
    change(base, models)
    status, out, err = train_tiny(None, *flags)
    assert status == 0 and f"A new run begins. {run} has finished, and {base} now means other weights" in err
    [second] = set((tmp_path / "runs").iterdir()) - {run}
    assert contents(run) == before and checksums(second) != checksums(run)
    assert train_tiny(None, *flags).out == out


@pytest.mark.slow
def test_a_run_outlives_its_local_tokenizer_but_gives_no_result_for_another(train_tiny, stop_at_5, tmp_path):
    def write_tokenizer(extra):
        for name, content in BYTES.with_tokens([extra]).files().items():
            storage.write_file(tmp_path / "words" / name, content)

    flags = [f"--tokenizer={tmp_path}/words", "--data.special_tokens=<c>", f"--model-save-dir={tmp_path}/runs"]
    write_tokenizer("<a>")
    stop_at_5(None, *flags)
    write_tokenizer("<b>")
    err = train_tiny(None, *flags).err
    assert "Resuming from step 5" in err and "now holds another tokenizer" in err
    assert "has finished, and" in train_tiny(None, *flags).err and len(os.listdir(tmp_path / "runs")) == 2
    status, _, err = train_tiny(None, *flags)
    assert status == 0 and "Resuming from step 12" in err and "another tokenizer" not in err


@pytest.mark.slow
def test_what_is_made_from_an_adapter_stands_alone_too(models, train_tiny, stop_at_5, command, loss, tmp_path):
    base, first = shutil.copytree(models / "run", tmp_path / "base"), tmp_path / "first"
    flags = [f"--init-from={base}", *KINDS["lora"]]
    assert train_tiny(first, *flags).status == 0
    expected = loss(base), loss(first)
    shutil.rmtree(base)
    assert train_tiny(tmp_path / "restored", *flags, f"--restore-checkpoint-path={first}").status == 0
    assert command("merge", first, first, "--align=none", f"--out={tmp_path}/merged").status == 0
    stop_at_5(tmp_path / "second", f"--init-from={first}")
    shutil.rmtree(first)
    assert train_tiny(tmp_path / "second", f"--init-from={first}").status == 0
    assert [loss(tmp_path / name) for name in ("restored", "merged")] == [expected[1]] * 2
    assert loss(tmp_path / "second", "--no-adapter") == loss(tmp_path / "second/kept-base") == expected[0]


@pytest.mark.slow
def test_the_same_base_with_other_options_or_another_step_is_another_run(models, train_tiny, tmp_path):
    flags = [f"--model-save-dir={tmp_path}", "--max_step=2"]
    for number, more in enumerate(["@4", "", "@8", " --dropout=0", " --adapter=ia3"], 1):
        status, _, err = train_tiny(None, *flags, *f"--init-from={models}/run{more}".split())
        assert status == 0 and "Resuming" not in err and len(os.listdir(tmp_path)) == number
    run = next(tmp_path.glob("*ia3*"))
    status, _, err = train_tiny(run, "--max_step=2", f"--init-from={models}/run")
    assert status == 2 and "adapter.kind was ia3" in err


@pytest.mark.slow
def test_a_run_outlives_the_models_that_lent_it_encoders_and_projectors(command, tmp_path, monkeypatch):
    monkeypatch.setattr("lmc.training.trackers.draw_curves", lambda runs: b"")
    saved = Path(__file__).parents[1] / "fixtures/format-1/media-run"
    lender = shutil.copytree(saved, tmp_path / "lender")
    train = ["train", saved, f"--model-save-dir={tmp_path}/runs", "--max_step=1", "--mesh.data=1"]
    train += ["--init.image", *[lender] * 5, "--init.audio", lender, "--init.projector", lender]
    assert command(*train).status == 0
    run = SavedRun.open(RunFolder(next((tmp_path / "runs").iterdir())))
    again = run.config.replace({"init.projector": str(lender)})
    assert run.outdated_by(again) is None
    earlier = run._replace(config=run.config.replace({"init.projector": f"{lender}@100"}))
    assert earlier.outdated_by(again) == f"{lender} now means other weights"
    shutil.rmtree(lender)
    status, _, err = command(*train)
    assert status == 0 and "Resuming from step 1" in err, err


@pytest.mark.slow
def test_large_weights_are_linked_where_they_can_be(models, train_tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LINKED_BYTES", 20_000)
    assert train_tiny(tmp_path, f"--init-from={models}/12", *KINDS["lora"]).status == 0
    linked = [file.name for file in (tmp_path / "kept-base").iterdir() if file.samefile(models / "12" / file.name)]
    assert linked == ["model.safetensors"]


def use_hub_cache(folder, patch=setattr):
    constants = pytest.importorskip("huggingface_hub.constants")
    patch(constants, "HF_HUB_CACHE", str(folder))
    patch(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    """An offline cache with two commits of org/model. The function moves its main branch."""
    use_hub_cache(tmp_path / "hub", monkeypatch.setattr)
    repository = tmp_path / "hub/models--org--model"
    for commit, step in zip(COMMITS, ("12", "4"), strict=True):
        shutil.copytree(models / step, repository / "snapshots" / commit)
    (repository / "snapshots" / COMMITS[1] / "chat_template.jinja").write_text("{{ messages }}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMITS[0])
    return lambda: (repository / "refs/main").write_text(COMMITS[1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_hub_model_is_pinned_to_its_commit(hub, train_tiny, stop_at_5, command, loss, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    flags = ["--init-from=org/model", *KINDS[kind]]
    assert train_tiny("whole", *flags).status == command("export", "whole", "out").status == 0
    stop_at_5(None, *flags)
    expected = loss("whole")
    hub()
    status, _, err = train_tiny(None, *flags)
    [run] = Path("artifacts").iterdir()
    assert status == 0 and "Resuming from step 5" in err and f"org/model@{COMMITS[0]}" in err
    assert loss(run) == expected and loss("out") == pytest.approx(expected, rel=1e-6)
    if kind == "lora":
        settings = json.loads(Path("out/adapter_config.json").read_text())
        assert (settings["base_model_name_or_path"], settings["revision"]) == ("org/model", COMMITS[0])
        assert not (run / "kept-base").exists()

    status, _, err = train_tiny(None, *flags, f"--init-from=org/model@{COMMITS[1]}")
    assert status == 0 and "has these options but other data or weights" in err


@pytest.mark.slow
def test_every_host_takes_the_leader_s_commit(hub, children, tiny_text, tmp_path):
    other = shutil.copytree(tmp_path / "hub", tmp_path / "other")
    (other / "models--org--model/refs/main").write_text(COMMITS[1])
    train = ["train", *TINY, "--max_step=2", f"--data-path={tiny_text}", f"--run-dir={tmp_path}/run"]
    traps = [partial(use_hub_cache, folder) for folder in (tmp_path / "hub", other)]
    outcomes = children.job(*train, "--init-from=org/model", traps=traps)
    assert [outcome.status for outcome in outcomes] == [0, 0], outcomes
    assert f"org/model@{COMMITS[0]}" in (tmp_path / "run/config.yaml").read_text()


@pytest.mark.slow
def test_a_base_that_is_no_run_has_no_data_to_lend(command, models):
    status, _, err = command("train", f"--init-from={models}/4")
    assert status == 2 and "No data is given" in err and "--data-path" in err
