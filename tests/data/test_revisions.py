"""A name on the hub keeps, for a run, the meaning that it had when the run began."""

import json
import signal
from pathlib import Path

import pytest
import yaml

from lmc.config.data import DataConfig
from lmc.data.loader import open_data
from lmc.data.revisions import pinned_revisions
from lmc.errors import TransientError, UserError
from tests.data.samples import CHATML, marked, steps, subword_tokenizer
from tests.runs import STEP, checksums, signal_at

NAME, KEY = "someone/notes", "datasets/someone/notes"


def notes(first, second):
    """A data set of two shards, in each of which every document has that word."""
    shards = ("".join(json.dumps({"text": f"{word} {n}"}) + "\n" for n in range(30)) for word in (first, second))
    return {"README.md": b"Notes", **{f"train-{n}.jsonl": text.encode() for n, text in enumerate(shards)}}


def pinned(earlier=None, **options):
    config = DataConfig(**{"dataset": "hf", "path": NAME, "length": 16, "batch_size": 2} | options)
    return config.replace({"revisions": pinned_revisions(config, earlier, has_tokenizer=False)})


def words(config):
    data = open_data(config, 0)
    return {word for word in ("old", "new") if word in "".join(marked(data, steps(data, 20))).replace("[", "")}


def go_offline(monkeypatch):
    for module in ("huggingface_hub.constants", "datasets.config"):
        monkeypatch.setattr(f"{module}.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"path": "", "mixture": [f"hf:{NAME}=1"]}], ids=str)
def test_a_revision_of_a_data_set_is_kept_or_chosen(hub, options):
    old = hub.push(KEY, notes("old", "old"), "v1")
    first = pinned(**options)
    new = hub.push(KEY, notes("new", "new"))
    assert first.revision_of == {KEY: old} and pinned(**options).revision_of == {KEY: new}
    assert pinned(first, **options) == pinned(revisions=[f"{KEY}=v1"], **options) == first
    assert (words(first), words(pinned(**options))) == ({"old"}, {"new"})


def test_without_the_hub_only_the_download_of_that_commit_is_read(hub, monkeypatch):
    configs = []
    for word in ("absent", "old", "new"):
        hub.push(KEY, notes(word, word))
        configs.append(pinned())
    absent, old, new = configs
    words(old), words(new), go_offline(monkeypatch)
    assert (words(old), words(new), pinned()) == ({"old"}, {"new"}, new)
    for config in (absent, new.replace({"streaming": True})):
        with pytest.raises(TransientError, match=f"The hub does not give {NAME}"):
            words(config)


def test_a_tokenizer_is_pinned_apart_from_a_data_set_of_its_name(hub, tmp_path):
    def push(template):
        folder = Path(subword_tokenizer(tmp_path / "tokenizer", "bpe", template))
        return hub.push(NAME, {file.name: file.read_bytes() for file in folder.iterdir()})

    commits = {KEY: hub.push(KEY, notes("old", "old")), NAME: push(CHATML)}
    first = pinned(tokenizer=NAME)
    push(None)
    assert first.revision_of == commits
    templates = [open_data(config, 0).tokenizer.chat_template for config in (first, pinned(tokenizer=NAME))]
    assert templates == [CHATML, None]


def test_a_revision_that_cannot_serve_is_refused(hub):
    hub.push(KEY, notes("old", "old"))
    for item, why in ((f"{NAME}=main", f"Did you mean {KEY}"), (f"{KEY}=v9", "Cannot read the data set")):
        with pytest.raises(UserError, match=why):
            pinned(revisions=[item])


@pytest.mark.slow
def test_a_branch_means_what_it_did_and_another_revision_is_another_run(hub, train_tiny, tmp_path):
    def train(*revisions):
        flags = ["--dataset=hf", f"--data-path={NAME}", f"--model-save-dir={tmp_path}/runs", "--max_step=2"]
        assert train_tiny(None, *flags, *(f"--data.revisions={KEY}={name}" for name in revisions)).status == 0
        return len(list((tmp_path / "runs").iterdir()))

    hub.push(KEY, notes("old", "old"))
    assert train("main") == 1
    hub.push(KEY, notes("old", "new"), "v2")
    hub.push(KEY, notes("new", "new"))
    assert (train("main"), train("v2"), train()) == (1, 2, 3)


@pytest.mark.slow
def test_a_stream_is_not_resumed_in_another_commit_that_starts_alike(hub, train_tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("lmc.data.sources.streams.EVAL_RECORDS", 20)
    flags = ["--dataset=hf", f"--data-path={NAME}", "--data.streaming", "--data.stream_buffer=10", "--max_step=2"]
    commit = hub.push(KEY, notes("old", "old"))
    assert train_tiny(tmp_path / "run", *flags).status == 0
    hub.push(KEY, notes("old", "new"), "v2")
    status, _, err = train_tiny(tmp_path / "run", *flags, f"--data.revisions={KEY}=v2")
    assert status == 2 and f"give --data.revisions {KEY}={commit}" in err


@pytest.mark.parametrize("named", [False, True], ids=["default folder", "named folder"])
@pytest.mark.parametrize("flags", [[], ["--data.streaming", "--data.stream_buffer=10"]], ids=["whole", "streamed"])
@pytest.mark.slow
def test_a_run_goes_on_with_its_commit_after_the_hub_has_moved(
    hub, train_tiny, command, tmp_path, monkeypatch, named, flags
):
    commit = hub.push(KEY, notes("old", "old"))
    flags = ["--dataset=hf", f"--data-path={NAME}", *flags]
    assert train_tiny(tmp_path / "whole", *flags).status == 0
    flags.append(f"--run-dir={tmp_path}/runs/a" if named else f"--model-save-dir={tmp_path}/runs")
    with monkeypatch.context() as patch:
        signal_at(STEP, 2, signal.SIGTERM, patch.setattr)
        assert train_tiny(None, *flags).status == 143
    hub.push(KEY, notes("new", "new"))
    status, _, err = train_tiny(None, *flags)
    [folder] = (tmp_path / "runs").iterdir()
    assert status == 0 and "Resuming from step 2" in err and checksums(folder) == checksums(tmp_path / "whole")
    assert yaml.safe_load((folder / "config.yaml").read_text())["data"]["revisions"] == [f"{KEY}={commit}"]
    assert json.loads(command("eval", folder, "--mesh.data=1", "--json").out)["held_out"]
