"""Chats and streams, through training and out again."""

import json

import pytest

from lmc.cli.main import main
from tests.data.samples import chat, prose, write

TINY = "--n_layer 1 --n_head 2 --n_embd 32 --n_inner 32 --tgt_len 48 --batch-size 8 --dropout 0"


def train(folder, flags, *more):
    return main(["train", *TINY.split(), *flags.split(), "--run-dir", str(folder), *map(str, more)])


@pytest.mark.slow
def test_a_model_trained_on_packed_chats_answers_and_stops(tmp_path, capsys):
    records = [chat("a", "yes"), chat("b", "no")]
    path = write(tmp_path / "talk.jsonl", records * 10)
    flags = "--dataset chat --packing-buffer-size 9 --max_step 150 --learning-rate 0.01"
    assert train(tmp_path / "run", flags, "--data-path", path) == 0
    capsys.readouterr()
    asked = write(tmp_path / "asked.jsonl", records)
    flags = "--temperature 0 --max-new-tokens 12 --json"
    assert main(["generate", str(tmp_path / "run"), "--input", str(asked), *flags.split()]) == 0
    assert [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()] == ["yes", "no"]


@pytest.mark.full
def test_a_run_on_a_stream_resumes_with_the_losses_of_an_unbroken_one(tmp_path):
    pytest.importorskip("datasets")
    path = write(tmp_path / "documents.jsonl", [{"text": line} for line in prose(60).splitlines()])
    flags = "--dataset hf --data.streaming --data.stream_buffer 10 --logging-frequency 1 --warmup_step 0"
    flags += " --learning-rate 0.001 --eta_min 0.001"
    for name, lengths in (("whole", [12]), ("parts", [4, 8, 12])):
        for steps in lengths:
            assert train(tmp_path / name, flags, "--data-path", path, "--max_step", steps) == 0
    whole, parts = (
        [json.loads(line)["loss"] for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()]
        for name in ("whole", "parts")
    )
    assert whole == parts and len(whole) == 12
