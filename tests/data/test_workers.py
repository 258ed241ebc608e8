"""Tokenising in several processes gives what one process does."""

import os

import pytest

from lmc.data import token_cache, workers
from lmc.errors import UserError
from tests.data.samples import CHATML, chat, opened, prose, subword_tokenizer, write

LINES = prose(300).splitlines()
FAULTS = dict.fromkeys([5, 90, 91, 150, 200, 240, 260], {"txet": "?"})  # noqa: RUF024


@pytest.fixture
def from_workers(monkeypatch):
    """Workers take all groups but the first. This lists those that they finished."""
    done, finished = [], workers._finished

    def noted(item, result):
        done.extend([item] * (result.exception() is None))
        return finished(item, result)

    for name, value in {"ALONE_SECONDS": 0, "LEAST_SECONDS": 0, "BUSY": 10**6, "_finished": noted}.items():
        monkeypatch.setattr(workers, name, value)
    monkeypatch.setattr(workers, "_is_ready", lambda started: True)
    monkeypatch.setattr(token_cache, "GROUP_BYTES", 2**13)
    monkeypatch.setattr("lmc.data.tokenizers.pretrained.STRETCH", 64)
    return done


def folder_of(tmp_path, kind):
    if kind == "text":
        write(tmp_path / "data/valid.txt", "the cat")
        return write(tmp_path / "data/train.txt", prose(300)).parent
    records = [chat(line, line) if kind == "chat" else {"text": line} for line in LINES]
    records[120] |= {"source": "unused"}
    write(tmp_path / "data/valid.jsonl", records[:1])
    return write(tmp_path / "data/train.jsonl", [FAULTS.get(n, record) for n, record in enumerate(records)]).parent


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "documents", "chat"])
def test_tokens_and_reports_are_those_of_one_process(tmp_path, from_workers, kind):
    folder, tokenizer = folder_of(tmp_path, kind), subword_tokenizer(tmp_path / "tokenizer", "llama", CHATML)
    options = {"tokenizer": tokenizer, "length": 48} | ({} if kind == "text" else {"skip_bad": 7})
    alone, shared = (
        opened(folder, "chat" if kind == "chat" else "text", workers=n, cache_dir=f"{tmp_path}/{n}", **options)
        for n in (1, 2)
    )
    assert len(from_workers) > 5
    assert (shared.fingerprint, shared.describe()) == (alone.fingerprint, alone.describe())


@pytest.mark.slow
@pytest.mark.parametrize("skip_bad", [1, 5])
def test_the_first_fault_too_many_is_named(tmp_path, from_workers, skip_bad):
    with pytest.raises(UserError, match=rf"line {list(FAULTS)[skip_bad] + 1}: .*The first: .*line 6"):
        opened(folder_of(tmp_path, "documents"), workers=2, skip_bad=skip_bad)
    assert from_workers


def test_no_process_starts_for_short_work_or_on_one_core(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_in_pool", None)
    assert list(workers.shared(str, range(3), 2)) == [(0, None), (1, None), (2, None)]
    monkeypatch.setattr(workers, "ALONE_SECONDS", 0)
    monkeypatch.setattr(workers, "LEAST_SECONDS", 0)
    monkeypatch.setattr(workers, "BUSY", 10**6)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert list(workers.shared(str, range(3), None)) == [(0, None), (1, None), (2, None)]
