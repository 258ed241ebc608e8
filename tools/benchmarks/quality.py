"""Time to a good model, as a user waits for it: the whole command, with nothing cached."""

import itertools
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.language import CHAR, char_peers
from benchmarks.report import Row, spread
from benchmarks.setting import Bench
from benchmarks.turns import WARM_UP_STEPS, Clock, Side, alternate

PEER_TOKENS = 2000 * CHAR["data.batch_size"] * CHAR["data.length"]


def shakespeare(bench: Bench) -> list[Row]:
    """All of lmc train shakespeare on --data-path, against 2,000 char steps at PyTorch's measured rate"""
    side = Side("lmc", partial(_whole_runs, text=bench.data_path, scratch=bench.scratch))
    ours, *peers = alternate([side, *char_peers(bench)], bench.rounds, bench.seconds)
    seconds = [1 / rate for rate in ours.rates]
    rows = [{"side": "lmc", "seconds": median(seconds), "worst_loss": ours.facts["worst_loss"], "time_share": None}]
    for peer in peers:
        theirs = [PEER_TOKENS / rate for rate in peer.rates]
        shares = spread([a / b for a, b in zip(seconds, theirs, strict=True)])
        rows.append({"side": peer.side.name, "seconds": median(theirs), "worst_loss": None, "time_share": shares})
    return rows


def _whole_runs(clock: Clock, text: Path | None, scratch: Path) -> None:
    """Each tick is a run with the next seed. None is spent on warming up, since each is to start cold."""
    for _ in range(WARM_UP_STEPS):
        clock.tick(0)
    for seed in itertools.count():
        folder = scratch / f"shakespeare-{seed}"
        places = [f"--data-path={text}", f"--run-dir={folder}/run", f"--data.cache_dir={folder}/tokens"]
        done = subprocess.run(
            [sys.executable, "-m", "lmc", "train", "shakespeare", f"--seed={seed}", *places],
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stderr)
        loss = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
        clock.facts["worst_loss"] = max(loss, clock.facts.get("worst_loss", 0))
        clock.tick(1)
