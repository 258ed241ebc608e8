"""Time to a good model, as a user waits for it: the whole command, with nothing cached."""

import json
import os
import subprocess
import sys
import time
from statistics import median

from benchmarks.language import CHAR, char_peers
from benchmarks.report import Row
from benchmarks.setting import Bench
from benchmarks.turns import alternate
from lmc.errors import RunError

PEER_STEPS = 2000


def shakespeare(bench: Bench) -> list[Row]:
    """All of lmc train shakespeare on --data-path, against 2,000 char steps at PyTorch's measured rate"""
    run = bench.scratch / "shakespeare"
    command = [sys.executable, "-m", "lmc", "train", "shakespeare", "--data-path", str(bench.data_path)]
    started = time.perf_counter()
    done = subprocess.run(
        [*command, "--run-dir", str(run), "--data.cache_dir", str(bench.scratch / "tokens")],
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(bench.scratch / "compiled")},
        capture_output=True,
        text=True,
    )
    seconds = time.perf_counter() - started
    if done.returncode:
        raise RunError(f"lmc train shakespeare failed:\n{done.stderr}")
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    loss = last.get("best_eval_loss", last["eval_loss"])
    rows = [{"side": "lmc", "seconds": seconds, "valid_loss": loss, "time_share": None}]
    for timing in alternate(char_peers(bench), bench.rounds, bench.seconds):
        theirs = PEER_STEPS * CHAR["data.batch_size"] * CHAR["data.length"] / median(timing.rates)
        rows.append({"side": timing.side.name, "seconds": theirs, "valid_loss": None, "time_share": seconds / theirs})
    return rows
