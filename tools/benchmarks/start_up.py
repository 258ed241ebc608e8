"""What a user waits for besides the steps. Each figure is of a whole process, from the moment that it is started."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import lmc
from benchmarks.language import CHAR, DEEPSEEK, Options, characters
from benchmarks.report import Row, spread
from benchmarks.setting import Bench
from lmc.errors import RunError

STEPS = 20
QUICK = {
    "lmc --help": (["--help"], 0),
    "lmc train --help": (["train", "--help"], 0),
    "A misspelt flag": (["train", "--optim.stpes=1"], 2),
    "A bad value": (["train", "demo", "--optim.steps=-1"], 2),
}
Times = tuple[float, float]  # seconds on the clock, and of CPU


def start_up(bench: Bench) -> list[Row]:
    """Whole processes: help, a mistake, experts up to its first step and a short run of char, cold and warm"""
    common = characters(bench.scratch) | {"optim.steps": STEPS}
    runs = {
        "`experts`, to the first step": (DEEPSEEK | common | {"model.moe.experts": 8}, "step 1/"),
        f"`char`, a whole run of {STEPS} steps": (CHAR | common, None),
    }
    # An installed package has its bytecode already.
    subprocess.run([sys.executable, "-m", "compileall", "-q", *lmc.__path__], check=False)
    times: dict[str, list[Times]] = defaultdict(list)
    for _ in range(bench.rounds):
        for name, (words, status) in QUICK.items():
            times[name].append(timed(words, bench.scratch, status=status))
        for name, (options, until) in runs.items():
            caches = Path(tempfile.mkdtemp(dir=bench.scratch))
            for state in ("cold", "warm"):
                times[f"{name}, {state}"].append(timed(_train(options, caches, state), caches, until))
    return [
        {"side": name, "wall_seconds": spread([wall for wall, _ in each]), "cpu_seconds": median(c for _, c in each)}
        for name, each in times.items()
    ]


def _train(options: Options, caches: Path, name: str) -> list[str]:
    options = options | {"run.dir": caches / name, "data.cache_dir": caches / "tokens"}
    return ["train", *(f"--{option}={value}" for option, value in options.items())]


def timed(words: list[str], caches: Path, until: str | None = None, status: int = 0) -> Times:
    """Run `lmc` to its end, or until a line of its log starts with `until`."""
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(caches / "compiled")}
    command, log = [sys.executable, "-m", "lmc", *words], []
    cpu_before, started = _children_cpu(), time.perf_counter()
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            log.append(line)
            if until and line.startswith(until):
                seconds = time.perf_counter() - started
                process.kill()
                break
        else:
            if process.wait() != status or until:
                raise RunError(f"lmc {words[0]} ended with status {process.returncode}:\n{''.join(log)}")
            seconds = time.perf_counter() - started
    return seconds, _children_cpu() - cpu_before


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
