"""Sources at addresses and under patterns, which must read as the same files in a local folder do."""

import gzip
import json

import pytest

from lmc.config.data import DataConfig
from lmc.data import remote
from lmc.errors import TransientError, UserError
from tests.data.samples import assert_same, chat, counts, everything, marked, opened, prose, steps, write

DOCUMENTS = [{"text": f"{number} {line}"} for number, line in enumerate(prose(60).splitlines())]
CHATS = [chat(f"Q{number}", f"A{number}") for number in range(30)]


def upload(gs, folder):
    for path in folder.rglob("*.*"):
        gs.store(f"set/{path.relative_to(folder)}", path.read_bytes())


@pytest.fixture
def fetched(monkeypatch):
    """The address and size of each range that is read."""
    ranges, read = [], remote.read_range

    def noted(file, start, stop):
        ranges.append((file.address, len(data := read(file, start, stop))))
        return data

    monkeypatch.setattr(remote, "read_range", noted)
    return ranges


@pytest.mark.parametrize("kind", ["text", "packed", "table", "parquet", "chats"])
def test_a_folder_in_a_bucket_reads_as_on_disk_and_only_once(gs, tmp_path, fetched, kind):
    if kind == "text":
        write(tmp_path / "train/1.txt", prose().encode("utf-16"))
        write(tmp_path / "train/2.md", prose(seed=1))
        write(tmp_path / "valid.txt", prose(seed=2))
    elif kind == "packed":
        write(tmp_path / "a.jsonl.gz", gzip.compress("\n".join(map(json.dumps, DOCUMENTS)).encode()))
    elif kind == "table":
        write(tmp_path / "a.csv", "id;text\n" + "".join(f"1;{record['text']}\n" for record in DOCUMENTS))
    elif kind == "parquet":
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        parquet.write_table(arrow.Table.from_pylist(DOCUMENTS), tmp_path / "a.parquet", row_group_size=7)
    else:
        write(tmp_path / "a.jsonl", CHATS)
    upload(gs, tmp_path)
    dataset = "chat" if kind == "chats" else "text"
    local, there = (opened(path, dataset, length=40) for path in (tmp_path, "gs://bucket/set"))
    assert there.fingerprint == local.fingerprint and fetched
    assert_same(everything(there), everything(local))
    fetched.clear()
    assert opened("gs://bucket/set/**", dataset, length=40).fingerprint == local.fingerprint and not fetched


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_faults_of_a_real_store_change_no_row(s3, tmp_path, monkeypatch, streaming):
    store = remote.filesystem("s3://bucket")
    for name, records in {"train-0": DOCUMENTS[:25], "train-1": DOCUMENTS[25:50], "valid": DOCUMENTS[50:]}.items():
        store.pipe(f"bucket/set/{name}.jsonl", write(tmp_path / f"set/{name}.jsonl", records).read_bytes())
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.001)
    s3.fault_every = 7
    there, local = (opened(f"{root}/set/*.jsonl", streaming=streaming) for root in ("s3://bucket", tmp_path))
    assert_same(steps(there, 20), steps(local, 20))
    assert s3.faults >= 2
    s3.fault_every = 0
    [file] = remote.list_files("s3://bucket/set/valid.jsonl")
    store.pipe(file.address, b"shorter")
    with pytest.raises(UserError, match="changed while it was being read"):
        remote.read_range(file, 100, 200)


def test_a_replaced_object_is_read_again(gs):
    gs.store("a.txt", b"a" * 99)
    before = opened("gs://bucket/a.txt").fingerprint
    gs.store("a.txt", b"b" * 99)
    assert opened("gs://bucket/a.txt").fingerprint != before


def test_a_repository_on_the_hub_keeps_its_splits_apart(hub, tmp_path):
    files = {"train-00000-of-00001.jsonl": DOCUMENTS[:50], "test-00000-of-00001.jsonl": DOCUMENTS[50:]}
    files = {f"data/{name}": write(tmp_path / name, records).read_bytes() for name, records in files.items()}
    hub.push("datasets/me/set", files | {"README.md": b"About", ".gitattributes": b"*"})
    data = opened("", mixture=["hf://datasets/me/set=1"])
    assert (data.splits, data.fingerprint) == (("train", "valid", "test"), opened(tmp_path).fingerprint)
    with pytest.raises(UserError, match=r"data\.subset does not apply"):
        opened("hf://datasets/me/set", "hf", subset="en")


def test_a_stream_fetches_only_what_it_has_reached(gs, fetched):
    gs.store("set/valid.jsonl", b'{"text": "held out"}')
    for number in range(4):
        gs.store(f"set/train-{number}.jsonl", "\n".join(map(json.dumps, DOCUMENTS)).encode())
    steps(opened("gs://bucket/set", streaming=True, stream_buffer=10), 2)
    assert {address for address, _ in fetched} == {"gs://bucket/set/valid.jsonl", "gs://bucket/set/train-0.jsonl"}


@pytest.mark.parametrize("name", ["a.txt", "a.parquet"])
def test_an_outage_is_not_taken_for_a_bad_file(gs, monkeypatch, name):
    def fail(*arguments, **options):
        raise ConnectionError("reset")

    gs.store(name, b"PAR1" * 9)
    monkeypatch.setattr("gcsfs.core.GCSFileSystem._cat_file", fail)
    monkeypatch.setattr(remote, "PATIENCE", 0)
    with pytest.raises(TransientError, match="reset"):
        opened(f"gs://bucket/{name}")


def test_a_local_pattern_chooses_files_and_is_anchored(tmp_path, monkeypatch):
    folder = tmp_path / "odd [1]"
    for place in (folder / "in", tmp_path / "same"):
        write(place / "train.jsonl", DOCUMENTS[:50])
        write(place / "valid.jsonl", DOCUMENTS[50:])
    write(folder / "in/train.txt", "not matched")
    monkeypatch.chdir(folder)
    path = DataConfig(path="in/*.jsonl").anchored().path
    monkeypatch.chdir(tmp_path)
    assert opened(path).fingerprint == opened("same").fingerprint == opened("odd*/**/*.jsonl").fingerprint
    with pytest.raises(UserError, match=r"No file matches same/\*\.csv"):
        opened("same/*.csv")
    with pytest.raises(UserError, match="only as data of --dataset text"):
        opened("same/*", "wt103")


@pytest.mark.parametrize("option", ["--data-path={}", "--data.mixture={}=1"])
def test_a_secret_in_an_address_is_neither_shown_nor_saved(command, tmp_path, option):
    outcome = command("train", "--dataset=text", option.format("s3://me:hush@b/a"), f"--run-dir={tmp_path}/run")
    assert outcome.status == 2 and "password" in outcome.err and "hush" not in outcome.err + outcome.out
    assert not list(tmp_path.iterdir())


def test_each_file_can_be_a_document(tmp_path):
    for name, text in {
        "train/a.txt": "one",
        "train/b/c.json": "[2]",
        "train/d.md": "",
        "valid/e.txt": "x\r\ny",
    }.items():
        write(tmp_path / name, text)
    write(tmp_path / "train/f.png", b"\x89PNG\0")
    with pytest.raises(UserError, match=r"f\.png: .*--data\.skip_bad"):
        opened(tmp_path, documents="file")
    data = opened(tmp_path, documents="file", skip_bad=1, packing_buffer=2)
    assert set(marked(data, steps(data, 2))) == {"o[ne<|endoftext|>]", "[[2]<|endoftext|>]"}
    assert marked(data, everything(data)) == ["x[\ny<|endoftext|>]"] and counts(data)["records read"] == 4
    with pytest.raises(UserError, match=r"data\.documents does not apply"):
        opened(write(tmp_path / "g.jsonl", DOCUMENTS), documents="file")
