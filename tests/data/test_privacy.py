"""Private data stays private: media stay under their root, and the cache is its owner's alone."""

import json
import os
from pathlib import Path

import pytest

from lmc.data.cache import DiskCache
from lmc.errors import UserError
from tests.data.kinds import command_of, prepared, write_files
from tests.data.media.making import beep, chat, film, folder, grey, opened, shard, valid_batch
from tests.data.samples import write

FIXTURES = Path(__file__).parent.parent / "fixtures/format-1"
CONTENTS = {"image": grey(77), "audio": beep(), "video": film([77])}
WAYS_OUT = ["../private/me", "inner/../../private/me", "..\\private\\me", "{top}/private/me", "link", "linked/me"]


def tempted(top, kind):
    """A data folder, beside a private file to which each of WAYS_OUT leads."""
    write(top / "private/me", CONTENTS[kind])
    (top / "data/inner").mkdir(parents=True)
    (top / "data/link").symlink_to("../private/me")
    (top / "data/linked").symlink_to("../private")
    return top / "data"


@pytest.mark.parametrize("kind", CONTENTS)
@pytest.mark.parametrize("path", WAYS_OUT)
def test_a_record_reads_nothing_outside_its_folder_unless_the_root_is_widened(tmp_path, kind, path):
    data = folder(tempted(tmp_path, kind), [chat("Q", "A", **{kind: path.format(top=tmp_path)})])
    assert valid_batch(opened(data, media_root=str(tmp_path))).media[kind].slots.any()
    for narrow in ({}, {"media_root": str(data / "inner")}):  # also when the wider root has filled the cache
        with pytest.raises(UserError, match=r"outside the data's folder.*data\.media_root"):
            opened(data, **narrow)


def test_a_sample_in_a_shard_and_a_shard_in_a_split_are_confined_too(tmp_path):
    data = tempted(tmp_path, "image")
    for split in ("train", "val"):
        shard(data / f"{split}.tar", {"0.json": chat("Q", "A", image="../private/me")})
    with pytest.raises(UserError, match="outside the data's folder"):
        opened(data, dataset="webdataset")
    assert valid_batch(opened(data, dataset="webdataset", media_root=str(tmp_path))).media
    for name in ("../data/train.tar", data / "train.tar"):
        write(tmp_path / "other/.nv-meta/split.yaml", f"split_parts: {{train: [{name}]}}")
        with pytest.raises(UserError, match=r"split\.yaml names .*, outside"):
            opened(tmp_path / "other", dataset="webdataset")


def test_a_data_set_on_the_hub_cannot_read_the_working_folder(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "me.png", grey(0)).parent)
    hub.push(
        "datasets/owner/name", {"README.md": b"", "train.jsonl": json.dumps(chat("Q", "A", img="me.png")).encode()}
    )
    with pytest.raises(UserError, match="outside the data's folder"):
        opened("owner/name", dataset="hf", splits=["valid"])


def test_a_snapshot_in_the_hubs_cache_follows_its_links(tmp_path):
    write(tmp_path / "blobs/123", grey(5))
    (tmp_path / "snapshots").mkdir()
    data = folder(tmp_path / "snapshots/abc", [chat("Q", "A", image="a.png")])
    (data / "a.png").symlink_to("../../blobs/123")
    assert valid_batch(opened(data)).media["image"].slots[0].mean() == 5


@pytest.mark.slow
def test_files_of_prompts_and_questions_are_confined_and_the_users_own_words_are_not(command, tmp_path):
    file = write(tempted(tmp_path, "image") / "a.jsonl", json.dumps(chat("Q", "A", image="../private/me")))
    model = [FIXTURES / "media-run", "--mesh.data=1"]
    for words, option in (
        (["generate", *model, f"--input={file}", "--max-new-tokens=8"], "--media-root"),
        (["eval", *model, f"--answers.path={file}", "--answers.max_new_tokens=8"], "--answers.media_root"),
    ):
        status, _, err = command(*words)
        assert status == 2 and "outside the data's folder" in err and option.removeprefix("--") in err
    words = ["generate", *model, "--max-new-tokens=8"]
    assert command(*words, f"--input={file}", f"--media-root={tmp_path}").status == 0
    assert command(*words, "--prompt=Q", f"--image={tmp_path}/private/me").status == 0


def test_no_other_user_can_read_what_is_cached_of_any_kind_of_data(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "library")
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path)
    (shared := tmp_path / "shared").mkdir(0o777)
    for kind in ("text", "packed chats", "hf folder", "tfds", "pictures", "shards", "mock"):
        prepared([*command_of(kind), f"--data.cache_dir={shared}"])
    assert len(entries := list(shared.iterdir())) > 20
    assert [path for path in entries if path.stat().st_mode & 0o077] == []
    assert not list((tmp_path / "library").rglob("*.arrow"))


def test_the_default_cache_is_closed_even_if_it_was_open(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "lmc/tokens").mkdir(0o755, parents=True)
    DiskCache(None).value("key", lambda: 1)
    assert (tmp_path / "lmc/tokens").stat().st_mode & 0o777 == 0o700


def test_users_who_share_a_cache_need_none_of_each_others_entries(tmp_path, monkeypatch):
    assert DiskCache(str(tmp_path)).value("key", lambda: "mine") == "mine"
    monkeypatch.setattr(os, "getuid", lambda: 12345)
    assert DiskCache(str(tmp_path)).value("key", lambda: "theirs") == "theirs"
