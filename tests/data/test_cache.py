"""The token cache: when it is reused, when it is rebuilt, and what it needs."""

import errno
import gc
import json
import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from lmc.data import cache, files
from lmc.data.cache import DiskCache
from lmc.data.tokenizers import Vocabulary
from lmc.errors import RunError, UserError
from tests.data.samples import CHATML, chat, everything, marked, opened, prose, stream_of, subword_tokenizer, write


def test_text_is_tokenised_once_even_if_it_moves(tmp_path, monkeypatch):
    path = write(tmp_path / "a.txt", prose())
    first = opened(path)
    monkeypatch.setattr(Vocabulary, "encode_part", None)
    assert opened(path.rename(tmp_path / "b.txt"), length=5).fingerprint == first.fingerprint


@pytest.mark.parametrize("always_hashed", [cache.ALWAYS_HASHED, 0])
def test_an_edit_that_keeps_size_and_time_is_noticed(tmp_path, monkeypatch, always_hashed):
    monkeypatch.setattr(cache, "ALWAYS_HASHED", always_hashed)
    monkeypatch.setattr(cache, "SETTLED_SECONDS", 0)
    path = write(tmp_path / "a.txt", "ab" * 50)
    before, stat = opened(path), path.stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        os.utime(write(path, "ba" * 50), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = opened(path)
    assert bytes(stream_of(after, "valid")) == b"ba" * 5
    assert after.fingerprint != before.fingerprint


def test_swapped_ids_and_an_edited_template_are_noticed(tmp_path):
    folder = subword_tokenizer(tmp_path / "tokenizer", "bpe", CHATML)
    path = write(tmp_path / "a.txt", "XZ" * 50)
    x, z = stream_of(opened(path, tokenizer=folder), "valid")[:2]
    definition = json.loads((tmp_path / "tokenizer/tokenizer.json").read_text())
    definition["model"]["vocab"] |= {"X": z, "Z": x}
    write(tmp_path / "tokenizer/tokenizer.json", json.dumps(definition))
    assert stream_of(opened(path, tokenizer=folder), "valid")[:2] == [z, x]

    talk = write(tmp_path / "a.jsonl", [chat("a", "b")] * 2)
    opened(talk, "chat", tokenizer=folder, length=64)
    write(tmp_path / "tokenizer/chat_template.jinja", "Edited" + CHATML)
    data = opened(talk, "chat", tokenizer=folder, length=64)
    assert marked(data, everything(data))[0].startswith("Edited")


def test_large_ids_do_not_wrap(tmp_path):
    write(tmp_path / "train.txt", " ".join(f"w{number}" for number in range(1, 70_001)))
    write(tmp_path / "valid.txt", "w70000 w4464")
    assert stream_of(opened(tmp_path, "wt103"), "valid") == [70_000, 4464, 0]


@pytest.mark.parametrize("name", ["tokens", "index"])
@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_entry_is_built_again(tmp_path, name, damage):
    path = write(tmp_path / "a.txt", prose())
    expected = stream_of(opened(path, cache_dir=str(tmp_path / "cache")), "train")
    victims = list(tmp_path.glob(f"cache/*/{name}"))
    assert victims
    for victim in victims:
        content = bytearray(victim.read_bytes())
        content[-5] ^= 1
        victim.unlink()
        if damage != "remove":
            victim.write_bytes(content if damage == "flip" else content[:-6])
    assert stream_of(opened(path, cache_dir=str(tmp_path / "cache")), "train") == expected


def test_a_file_in_the_place_of_an_entry_is_replaced(tmp_path):
    store = cache.DiskCache(str(tmp_path))
    write(tmp_path / cache.hash_of([cache.VERSION, os.getuid(), "key"]), "not a folder")
    assert store.value("key", lambda: 7) == 7


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="needs Linux's account of memory")
def test_reading_a_large_array_leaves_none_of_it_resident(tmp_path, monkeypatch):
    def resident():
        lines = Path("/proc/self/smaps").read_text().partition(str(tmp_path / "cache"))[2]
        return int(lines.partition("Rss:")[2].split()[0])

    array = DiskCache(str(tmp_path / "cache")).arrays("key", lambda _: [{"tokens": np.arange(9999)}]).named["tokens"]
    assert cache.read(array, np.array([7, 9000])).tolist() == [7, 9000] and resident() > 0
    monkeypatch.setattr(cache, "KEPT_MAPPED", 0)
    assert cache.read(array, np.array([7, 9000])).tolist() == [7, 9000] and resident() == 0


def test_the_data_folder_is_never_written(tmp_path):
    folder = write(tmp_path / "corpus" / "train.txt", prose()).parent
    folder.chmod(0o555)
    before = folder.stat().st_mtime_ns
    assert opened(folder, "wt103").splits == ("train", "valid")
    assert (folder.stat().st_mtime_ns, os.listdir(folder)) == (before, ["train.txt"])
    folder.chmod(0o755)


def test_a_cache_that_cannot_be_written_is_explained_and_leaves_nothing(tmp_path):
    def filling(facts):
        yield {"tokens": np.arange(3)}
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(RunError, match=r"No space left.*data\.cache_dir"):
        DiskCache(str(tmp_path)).arrays("key", filling)
    assert [path.suffix for path in tmp_path.iterdir()] == [".lock"]
    with pytest.raises(UserError, match=r"data\.cache_dir"):
        DiskCache(str(write(tmp_path / "file", "") / "below")).arrays("key", filling)


def test_one_of_several_readers_builds_an_entry(tmp_path):
    built = []

    def compute():
        built.append(1)
        time.sleep(0.05)
        return "value"

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: DiskCache(str(tmp_path)).value("key", compute), range(4))) == {"value"}
    assert built == [1]


@pytest.mark.parametrize("dataset", ["text", "wt103"])
def test_preparing_holds_far_less_than_the_text(tmp_path, monkeypatch, dataset):
    monkeypatch.setattr(files, "CHUNK", 2**12)
    path = write(tmp_path / "a.txt", "a_rather_long_word and_another_one\n" * 60_000)
    tracemalloc.start()
    try:
        opened(path, dataset, cache_dir=str(tmp_path / "cache"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_the_cache_loses_what_was_used_longest_ago_but_nothing_in_use(tmp_path):
    def use(letter, **options):
        return opened(write(tmp_path / f"{letter}.txt", letter * 100_000), cache_dir=str(tmp_path / "cache"), **options)

    def kept():
        return "".join(sorted(chr(path.read_bytes()[0]) for path in tmp_path.glob("cache/*/tokens")))

    own = write(tmp_path / "cache" / ("0" * 32) / "notes", "not lmc's")
    running = use("a")
    for letter in "bcb":
        time.sleep(0.02)
        use(letter)
    gc.collect()
    assert kept() == "aabbcc"
    use("d", cache_gb=0.00062)
    assert kept() == "aabbdd"
    gc.collect()
    use("d", cache_gb=0)
    assert kept() == "aadd" and own.exists() and set(stream_of(running, "valid")) == {ord("a")}


def test_by_default_only_a_full_disk_costs_entries_and_only_old_ones(tmp_path, monkeypatch):
    def build(name, age):
        store = DiskCache(str(tmp_path))
        store.arrays(name, lambda _: [{name: np.zeros(1000, np.uint8)}])
        os.utime(next(tmp_path.glob(f"*/{name}")).parent, (time.time() - age,) * 2)
        store.trim(None)
        return sorted(path.name for path in tmp_path.glob("*/?"))

    build("a", 10**6)
    assert build("b", 3600) == ["a", "b"]
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    assert build("c", 0) == ["b", "c"]
