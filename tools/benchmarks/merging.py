"""How the memory of `lmc merge` follows the number of models."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.report import Row
from benchmarks.setting import Bench
from lmc.config import Config
from lmc.errors import RunError

COUNTS = (2, 4, 8)
MODEL = {"layers": 6, "width": 512, "heads": 8, "ffn_width": 2048, "vocab_size": 256, "max_positions": 32}
WAYS = {
    # Aligning the heads alone takes every model through the disk, and is quick on random weights.
    "aligned average": ["--symmetries=heads"],
    "DARE with TIES": ["--method=dare-ties", "--base=base"],
}


def merge_memory(bench: Bench) -> list[Row]:
    """Peak memory of merging 2, 4 and 8 models of 19M parameters"""
    folder = bench.scratch / "merging"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_write_models, folder).result()
    rows = []
    for number, (way, flags) in enumerate(WAYS.items()):
        peaks = [_peak(folder, [*map(str, range(count)), *flags, f"--out=out-{number}-{count}"]) for count in COUNTS]
        for count, peak in zip(COUNTS, peaks, strict=True):
            rows.append({"side": f"{way}, {count} models", "peak_gigabytes": peak, "ratio_to_two": peak / peaks[0]})
    return rows


def _write_models(folder: Path) -> None:
    import jax

    from lmc.data.tokenizers import BYTES
    from lmc.model.decoder import Decoder
    from lmc.model.parameters import specs
    from lmc.weights.run_folder import write_run

    folder.mkdir()
    (folder / "text.txt").write_text("the cat sat on the mat. " * 200)
    data = {"data.dataset": "text", "data.path": str(folder / "text.txt"), "data.length": 32, "data.batch_size": 2}
    config = Config().replace({f"model.{name}": value for name, value in MODEL.items()} | data)
    shapes, rng = specs(Decoder(config.model)), np.random.default_rng(0)
    for run in ["base", *map(str, range(max(COUNTS)))]:
        weights = {name: 0.02 * rng.standard_normal(spec.shape, np.float32) for name, spec in shapes.items()}
        write_run(folder / run, config, BYTES, jax.device_put(weights))


def _peak(folder: Path, words: list[str]) -> float:
    """The largest resident size of one command, in GB."""
    command = [sys.executable, "-m", "lmc", "merge", *words, "--batches=1"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RunError(f"lmc merge failed: {output.strip()}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
