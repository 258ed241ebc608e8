"""Time lmc against PyTorch on this machine's CPU or accelerator. docs/performance.md explains the figures."""

import argparse
import importlib.util
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import decoding, language, llava, memory, quality
from benchmarks.report import Row, table
from benchmarks.setting import PEERS, Bench

from lmc.errors import RunError

WORKLOADS: dict[str, Callable[[Bench], list[Row]]] = {
    "char": language.char,
    "word": language.word,
    "word-dropout": language.word_dropout,
    "experts": language.experts,
    "llava": llava.llava,
    "lora": language.lora,
    "adapters": language.adapters,
    "decode-1": decoding.decode_1,
    "decode-8": decoding.decode_8,
    "loss-memory": memory.loss_memory,
    "shakespeare": quality.shakespeare,
}


def parse(argv: list[str]) -> argparse.Namespace:
    listing = "workloads:\n" + "\n".join(f"  {name:14}{workload.__doc__}" for name, workload in WORKLOADS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS, metavar="WORKLOAD")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=["eager", "eager+malloc"],
        metavar="PEER",
        help=f"any of {', '.join(PEERS)}, or none; default the first two",
    )
    parser.add_argument("--rounds", type=int, default=5, help="turns that each side gets; default 5")
    parser.add_argument("--seconds", type=float, default=1.0, help="least length of a turn; default 1")
    parser.add_argument("--data-path", type=Path, metavar="FILE", help="Tiny Shakespeare's input.txt")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each side")
    options = parser.parse_args(argv)
    if options.rounds < 1 or not 0 <= options.seconds < 3600:
        parser.error("--rounds must be at least 1, and --seconds from 0 to an hour")
    if "shakespeare" in options.workloads and not (options.data_path and options.data_path.is_file()):
        parser.error("shakespeare needs --data-path, the file of Tiny Shakespeare")
    if options.peers and options.workloads != ["loss-memory"] and not importlib.util.find_spec("torch"):
        parser.error("the peers need PyTorch: pip install -e '.[hf,parity]', or end the command with a bare --peers")
    return options


def main(argv: list[str]) -> int:
    options = parse(argv)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), options.peers, options.rounds, options.seconds, options.data_path)
        for name in dict.fromkeys(options.workloads):
            try:
                rows = WORKLOADS[name](bench)
            except RunError as error:
                print(f"error: {name}: {error}", file=sys.stderr)
                return 1
            if options.json:
                print(*(json.dumps({"workload": name} | row) for row in rows), sep="\n", flush=True)
                continue
            print(f"{name}: {WORKLOADS[name].__doc__}\n\n{table(rows)}\n", flush=True)
            if rows[0].get("peak_share"):
                print(f"The peak, a large matrix product, is {bench.peak_flops / 1e9:,.0f} GFLOP/s.\n", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
