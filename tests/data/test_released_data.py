"""What the first release made of every kind of data. Its runs are found and resumed by these: never record anew."""

import json
from pathlib import Path

import pytest

from lmc.config import Config, migration
from lmc.config.files import dump_config
from lmc.config.identity import differences, identity
from lmc.training import prepare
from lmc.training.history import add_to_history
from lmc.weights.run_folder import RunFolder
from tests.data.kinds import KINDS, command_of, observed, prepared, write_files
from tests.data.samples import write

RECORDED = json.loads((Path(__file__).parent.parent / "fixtures/released-data.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    datasets = pytest.importorskip("datasets")
    pytest.importorskip("tensorflow_datasets")
    folder = tmp_path_factory.mktemp("kinds")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "datasets")
        patch.chdir(folder)
        write_files(folder)
        yield


# The kinds that a new run reads as the first release did: plain text, and records whose splits are given.
UNCHANGED = [kind for kind in KINDS if "text" in kind] + [
    *("a folder of books", "a folder of splits", "wt103", "wt2", "ptb", "words in one file", "lm1b", "enwik8"),
    *("chats that are cut", "hf folder", "hf splits", "shards", "a blend", "mock"),
]


def saved_run(kind, place):
    """A run as the first release left it in its default folder, but for the contents of its checkpoint."""
    folder = place / RECORDED[kind]["folder"]
    (folder / "checkpoints/5").mkdir(parents=True)
    (folder / "config.yaml").write_text(json.dumps(RECORDED[kind]["config"]))
    return folder


def recorded(kind):
    return {name: value for name, value in RECORDED[kind].items() if name != "config"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_is_found_by_its_command_and_gets_the_rows_that_it_did(files, tmp_path, kind):
    folder, command = saved_run(kind, tmp_path), command_of(kind)
    config, data = prepared([*command, f"--model-save-dir={tmp_path}"])
    assert observed(config, data) == recorded(kind)
    assert differences(RunFolder(folder).config(), config)[0] == {}

    for _ in ("as the first release wrote it", "as a resumed run writes it again"):
        for words in ([*command, f"--run-dir={folder}"], [str(folder / "config.yaml"), f"--model-save-dir={tmp_path}"]):
            again, data = prepared(words)
            assert (again.run.dir, data.fingerprint) == (str(folder), RECORDED[kind]["fingerprint"])
            assert identity(again) == identity(config)
        (folder / "config.yaml").write_text(dump_config(config))


@pytest.mark.parametrize("kind", UNCHANGED)
def test_a_new_run_gets_the_same_rows_where_they_were_right(files, kind):
    assert observed(*prepared(command_of(kind))) | {"folder": None} == recorded(kind) | {"folder": None}


def test_a_run_that_fresh_began_is_resumed_in_place_of_the_earlier_one(files, tmp_path):
    earlier, command = saved_run("chats", tmp_path), [*command_of("chats"), f"--model-save-dir={tmp_path}"]
    config, _ = prepared([*command, "--fresh"])
    assert config.run.dir != str(earlier) and config.data.holdout is None
    write(Path(config.run.dir, "config.yaml"), dump_config(config))
    add_to_history(RunFolder(config.run.dir), None, 0, config, {})
    assert prepared(command)[0].run.dir == config.run.dir


def test_a_command_with_another_schedule_leaves_the_earlier_run_alone(files, tmp_path):
    earlier, command = saved_run("chats", tmp_path), [*command_of("chats"), f"--model-save-dir={tmp_path}"]
    config, _ = prepared([*command, "--max_step=77"])
    assert config.run.dir != str(earlier) and config.data.holdout is None


def test_a_new_run_that_asks_for_the_tail_is_not_taken_for_an_earlier_one(files, tmp_path):
    command = [*command_of("chats"), f"--model-save-dir={tmp_path}"]
    config, data = prepared([*command, "--data.holdout=tail"])
    assert data.fingerprint == RECORDED["chats"]["fingerprint"]
    write(Path(config.run.dir, "config.yaml"), dump_config(config))
    assert prepared(command)[0].run.dir != config.run.dir


def test_a_run_whose_data_now_reads_differently_is_named(files, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(prepare.log, "handlers", [caplog.handler])
    folder = saved_run("documents", tmp_path)
    folder = folder.rename(folder.with_name(folder.name[:-8] + "0" * 8))  # as another fingerprint would have it
    write(
        folder / "config.yaml", (folder / "config.yaml").read_text().replace("documents.", f"{Path.cwd()}/documents.")
    )
    assert prepared([*command_of("documents"), f"--model-save-dir={tmp_path}"])[0].run.dir != str(folder)
    assert f"{folder} has these options but other data" in caplog.text


def test_a_run_keeps_the_length_at_which_its_answers_were_cut():
    def length(**answers):
        saved = {"format_version": 1, "answers": {"max_new_tokens": 32, "shuffle_media": "false"} | answers}
        return migration.current_options(saved, "config.yaml")["answers"]["max_new_tokens"]

    assert (length(scores=["wer"]), length(scores=[])) == (32, None)
    assert migration.with_former_defaults(Config().replace({"answers.best": "wer"})).answers.max_new_tokens == 32
