"""Preparing shards, and reading them. Each side is a process of its own, whose time and peak memory are the figures."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.report import Row
from benchmarks.setting import Bench
from benchmarks.store import s3_store
from lmc.config.data import DataConfig
from lmc.data import remote
from lmc.data.loader import open_data
from lmc.data.tokenizers import load_tokenizer
from lmc.data.tokenizers.published import download_tokenizer
from lmc.data.tokens.manifest import MANIFEST, Manifest
from lmc.data.tokens.opening import NO_FACTS
from lmc.errors import RunError

GPT2 = "distilbert/distilgpt2"  # which has GPT-2's own tokenizer
SHARD, BATCH, LENGTH = 2**26, 512, 1024
LAYOUTS = {"windows": 0, "packed": 1000}  # with their packing buffers
# A child inherits its parent's peak memory, so a small process stands between.
METER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"""


def measured(command: list[Any], environment: Mapping[str, str] = {}) -> tuple[Row, str]:
    """The command's seconds and the peak memory of its largest process, and its output."""
    paths = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path[1:]])}
    start, words = time.perf_counter(), [sys.executable, "-c", METER, sys.executable, *map(str, command)]
    ended = subprocess.run(words, env=os.environ | paths | dict(environment), stdout=subprocess.PIPE, text=True)
    if ended.returncode:
        raise RunError(f"{' '.join(words[3:])} failed")
    *output, usage = ended.stdout.splitlines()
    cpu, kilobytes = map(float, usage.split())
    figures = {"seconds": time.perf_counter() - start, "cpu_seconds": cpu, "peak_gigabytes": kilobytes * 1024 / 1e9}
    return figures, "\n".join(output)


def _call(function: Any, *arguments: Any) -> list[str]:
    return ["-c", f"from benchmarks.shards import {function.__name__} as run; run(*{arguments!r})"]


def write_corpus(file: Path, megabytes: int) -> Path:
    """Documents of about 4 KB, from the paragraphs of Python's own help."""
    paragraphs, rng = [" ".join(text.split()) for text in "\n\n".join(topics.values()).split("\n\n")], random.Random(0)
    file.parent.mkdir(exist_ok=True)
    with file.open("w") as lines:
        while lines.tell() < megabytes * 10**6:
            lines.write(json.dumps({"text": "\n\n".join(rng.choices(paragraphs, k=rng.randint(2, 40)))}) + "\n")
    return file


def with_datatrove(folder: str, out: str, tokenizer: str) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer
    from loguru import logger

    logger.disable("datatrove")
    step = DocumentTokenizer(out, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
    LocalPipelineExecutor([JsonlReader(folder), step], logging_dir=f"{out}/logs").run()


def prepared(corpus: Path, workers: int | None) -> Row:
    """By lmc, or with no `workers` by datatrove on one core."""
    out, tokenizer = corpus.parent.with_name("prepared"), download_tokenizer(GPT2, None)
    flags = ["--dataset=text", f"--data-path={corpus}", f"--tokenizer={tokenizer}", f"--out={out}"]
    command = ["-m", "lmc", "prepare", *flags, f"--workers={workers}"]
    if not workers:
        command = _call(with_datatrove, str(corpus.parent), str(out), str(tokenizer / "tokenizer.json"))
    figures, _ = measured(command, {"TOKENIZERS_PARALLELISM": "false"})
    tokens = sum(file.stat().st_size for file in out.rglob("*.ds")) // 2
    shutil.rmtree(out)
    side = f"lmc prepare --workers {workers}" if workers else "datatrove's DocumentTokenizer"
    size = {"megabytes": round(corpus.stat().st_size / 1e6)}
    return {"side": side} | size | {"tokens_per_second": tokens / figures["seconds"]} | figures


def prepare(bench: Bench) -> list[Row]:
    """lmc prepare and datatrove's own tokenising, on one file of JSON Lines with GPT-2's tokenizer"""
    corpus = write_corpus(bench.scratch / "corpus/a.jsonl", bench.megabytes)
    rows = [prepared(corpus, workers) for workers in (1, 2, None)]
    return [*rows, prepared(write_corpus(corpus, max(1, bench.megabytes // 10)), 1)]


def write_shards(folder: Path, count: int, *, sparse: bool) -> Path:
    """So many shards of 67 million tokens, in documents of 1,000 on average. Each is a link to the first."""
    rng, tokenizer = np.random.default_rng(0), load_tokenizer(GPT2)
    for name in ("train", "valid", "tokenizer"):
        (folder / name).mkdir(parents=True)
    for name, content in tokenizer.files().items():
        (folder / "tokenizer" / name).write_bytes(content)
    ends = np.unique([*rng.integers(2, SHARD, SHARD // 1000), SHARD])
    ends.tofile(folder / "valid/0.ds.index")
    with (folder / "valid/0.ds").open("wb") as file:
        file.truncate(2 * SHARD) if sparse else rng.integers(0, 50257, SHARD, np.uint16).tofile(file)
    for number in range(count):
        for ending in (".ds", ".ds.index"):
            os.link(folder / f"valid/0{ending}", folder / f"train/{number}{ending}")
    shard = {"tokens": SHARD, "documents": len(ends), "sha256": {"tokens": "0" * 64, "ends": "0" * 64}}
    splits = {
        split: {"name": "random ids", "kind": "documents", "held_out": None, "facts": NO_FACTS}
        | {"shards": [shard | {"name": f"{split}/{number}"} for number in range(shards)]}
        for split, shards in (("train", count), ("valid", 1))
    }
    fields: dict[str, Any] = {
        "job": {},
        "options": {},
        "tokenizer": tokenizer.fingerprint,
        "dtype": "<u2",
        "prompt_format": None,
    }
    (folder / MANIFEST).write_text(Manifest.model_validate(fields | {"splits": splits}).model_dump_json(indent=1))
    return folder


def read_rows(path: str, buffer: int, start: int, steps: int) -> None:
    """Prints the tokens a second, from the first request for a batch to the last batch."""
    config = DataConfig(dataset="tokens", path=path, batch_size=BATCH, length=LENGTH, packing_buffer=buffer)
    data, state = open_data(config, 0), None
    if start and buffer:  # A checkpoint lists the rows of every group so far. The first's stands in for them all.
        with closing(data.train_batches(0, [0])) as batches:
            next(batches), next(batches)
            state = batches.state()
        state["groups"] = state["groups"][:1] * (start * BATCH // state["groups"][0])
    began = time.perf_counter()
    with closing(data.train_batches(start, range(BATCH), state)) as batches:
        tokens = sum(np.count_nonzero(batch.segments) for batch in islice(batches, steps))
        print(tokens / (time.perf_counter() - began))


def shard_rows(bench: Bench) -> list[Row]:
    """Batches of 512 x 1,024 from shards, in one process: on a disk, and from S3 with 20 ms added to each request"""
    folder, rows = write_shards(bench.scratch / "dense", 4, sparse=False), []

    def read(place: str, path: Any, steps: int, environment: Mapping[str, str]) -> None:
        for layout, buffer in LAYOUTS.items():
            figures, rate = measured(_call(read_rows, str(path), buffer, 0, steps), environment)
            rows.append({"side": f"{place}, {layout}", "tokens_per_second": float(rate)} | figures)

    read("Disk", folder, 400, {})
    if not shutil.which("minio"):
        raise RunError("the S3 server is MinIO's, and there is no program minio")
    with s3_store(bench.scratch / "store") as relay:
        os.environ.update(relay.environment)
        remote.filesystem("s3://bucket").put(str(folder), "s3://bucket/shards", recursive=True)
        relay.latency = 0.02
        read("S3", "s3://bucket/shards", 250, relay.environment)
    return rows


def shard_start(bench: Bench) -> list[Row]:
    """From a new process to its first batch, on a manifest of 67 million tokens and on one of a trillion"""
    rows = []
    for label, count in {"67M": 1, "1T": -(-(10**12) // SHARD)}.items():
        folder = write_shards(bench.scratch / label, count, sparse=True)
        for layout, buffer in LAYOUTS.items():
            for step in (0, 1_500_000)[: 1 + (count > 1)]:
                figures, _ = measured(_call(read_rows, str(folder), buffer, step, 1))
                rows.append({"side": f"{label} tokens, {layout}, step {step:,}"} | figures)
    return rows
