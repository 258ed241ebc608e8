"""Listing and reading at addresses, against stores on loopback."""

import sys

import pytest

from lmc.data import remote
from lmc.errors import TransientError, UserError
from tests import bucket as stand_in

FILES = {"set/a.txt": b"abc", "set/b.jsonl": b"{}", "set/deep/c.txt": b"0123456789", "settings.txt": b"x"}


@pytest.fixture(params=["gs", "hub"])
def root(request):
    server = request.getfixturevalue(request.param)
    if request.param == "hub":
        server.push("datasets/me/files", FILES)
        return "hf://datasets/me/files"
    for name, content in FILES.items():
        server.store(name, content)
    return "gs://bucket"


def test_files_folders_and_patterns_are_listed_and_read(root):
    def names(address):
        return [file.address.removeprefix(f"{root}/") for file in remote.list_files(f"{root}/{address}")]

    assert names("set") == names("set/") == ["set/a.txt", "set/b.jsonl", "set/deep/c.txt"]
    assert names("set/*.txt") == names("set/a.txt") == ["set/a.txt"]
    assert names("set/**/*.txt") == ["set/a.txt", "set/deep/c.txt"]
    assert names("*.txt") == ["settings.txt"]
    [file] = remote.list_files(f"{root}/set/deep/c.txt")
    assert file.size == 10 and file.version and remote.read_range(file, 7, 99) == b"789"
    with remote.open_file(file) as opened:
        opened.seek(-4, 2)
        assert opened.read() == b"6789"
    for address in ("se", "set/*.csv"):
        with pytest.raises(remote.NotFound):
            names(address)


def test_a_file_that_changes_is_noticed_and_one_on_the_hub_keeps_its_commit(gs, hub):
    gs.store("a.txt", b"old")
    hub.push("datasets/me/files", {"a.txt": b"old"})
    [in_bucket], [on_hub] = map(remote.list_files, ["gs://bucket/a.txt", "hf://datasets/me/files/a.txt"])
    gs.store("a.txt", b"new")
    hub.push("datasets/me/files", {"a.txt": b"new"})
    assert remote.read_range(on_hub, 0, 3) == b"old"
    with pytest.raises(UserError, match="changed while it was being read"):
        remote.read_range(in_bucket, 0, 3)


def test_a_passing_fault_is_retried_and_a_lasting_one_is_no_empty_folder(gs, monkeypatch):
    gs.store("set/a.txt", b"abc")
    answer, faults = stand_in.Handler.answer, []

    def faulty(*request):
        return (faults.pop(), {"error": {"message": "no"}}) if faults else answer(*request)

    monkeypatch.setattr(stand_in.Handler, "answer", faulty)
    monkeypatch.setattr("gcsfs.retry.is_retriable", lambda error: False)  # or it would wait for half a minute itself
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.001)
    [file] = remote.list_files("gs://bucket/set")
    faults[:] = [503] * 5
    assert remote.read_range(file, 0, 3) == b"abc" and not faults
    monkeypatch.setattr(remote, "PATIENCE", 0.02)
    for status, kind, words in [(503, TransientError, "once the store answers"), (403, UserError, "gcloud auth")]:
        faults[:] = [status] * 1000
        with pytest.raises(kind, match=words):
            remote.list_files("gs://bucket/set")


@pytest.mark.parametrize("address", ["s3://me:hush/hush@b/a", "s3://b/a?X-Amz-Signature=hush", "hf://hf_hush@a/b"])
def test_a_secret_is_refused_and_not_repeated(address):
    with pytest.raises(UserError, match="password, token or signature") as error:
        remote.list_files(address)
    assert "hush" not in str(error.value)


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(UserError, match="extra s3"):
        remote.list_files("s3://bucket/a")
