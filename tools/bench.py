"""Time lmc against PyTorch on this machine's CPU or accelerator. docs/performance.md explains the figures."""

import argparse
import importlib.util
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import compiled, decoding, language, large, llava, memory, merging, preferences, quality, shards
from benchmarks.devices import find_gpu
from benchmarks.report import Row, table
from benchmarks.setting import PEERS, Bench
from benchmarks.start_up import start_up

from lmc.errors import RunError, UserError

Workload = Callable[[Bench], list[Row]]
SMALL: dict[str, Workload] = {
    "char": language.char,
    "word": language.word,
    "word-dropout": language.word_dropout,
    "experts": language.experts,
    "llava": llava.llava,
    "lora": language.lora,
    "adapters": language.adapters,
    "dpo": preferences.dpo,
    "decode-1": decoding.decode_1,
    "decode-8": decoding.decode_8,
    "decode-qwen3": decoding.decode_qwen3,
    "loss-memory": memory.loss_memory,
    "distill-memory": memory.distill_memory,
    "frozen-bytes": memory.frozen_bytes,
    "merge-memory": merging.merge_memory,
    "moe-layer": compiled.moe_layer,
    "shakespeare": quality.shakespeare,
    "start-up": start_up,
    "prepare": shards.prepare,
    "shard-rows": shards.shard_rows,
    "shard-start": shards.shard_start,
}
LARGE: dict[str, Workload] = {
    "gpt2-124m": large.gpt2_124m,
    "moe-small": large.moe_small,
    "decode-1b": large.decode_1b,
}
WORKLOADS = SMALL | LARGE
ALL_LARGE = "gpu"


def parse(argv: list[str]) -> argparse.Namespace:
    listing = "workloads:\n" + "\n".join(f"  {name:16}{workload.__doc__}" for name, workload in WORKLOADS.items())
    listing += f"\n  {ALL_LARGE:16}The large workloads, which are sized for an H100: {', '.join(LARGE)}"
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=[*WORKLOADS, ALL_LARGE], metavar="WORKLOAD")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        metavar="PEER",
        help=f"any of {', '.join(PEERS)}, or none;\ndefault the first two, or eager and compile for a large workload",
    )
    parser.add_argument("--rounds", type=int, default=5, help="turns that each side gets; default 5")
    parser.add_argument("--seconds", type=float, help="least length of a turn; default 1, or 3 for a large workload")
    parser.add_argument("--reduced", action="store_true", help="shrink the large workloads, to try them on any machine")
    parser.add_argument(
        "--timeout",
        type=float,
        default=420.0,
        metavar="SECONDS",
        help="how long a large workload's side may take to warm up; default 420",
    )
    parser.add_argument("--data-path", type=Path, metavar="FILE", help="Tiny Shakespeare's input.txt")
    parser.add_argument("--megabytes", type=int, default=1000, help="of the text for prepare; default 1000")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each side")
    options = parser.parse_args(argv)
    names = [name for given in options.workloads for name in (LARGE if given == ALL_LARGE else [given])]
    options.workloads = list(dict.fromkeys(names))
    if options.rounds < 1 or not 0 <= (options.seconds or 0) < 3600:
        parser.error("--rounds must be at least 1, and --seconds from 0 to an hour")
    if not 0 < options.timeout < 86400:
        parser.error("--timeout must be above 0, and under a day")
    if "shakespeare" in options.workloads and not (options.data_path and options.data_path.is_file()):
        parser.error("shakespeare needs --data-path, the file of Tiny Shakespeare")
    timed = set(options.workloads) - {
        "loss-memory",
        "distill-memory",
        "frozen-bytes",
        "merge-memory",
        "moe-layer",
        "start-up",
        "prepare",
        "shard-rows",
        "shard-start",
    }
    if options.peers != [] and timed and not importlib.util.find_spec("torch"):
        parser.error("the peers need PyTorch: pip install -e '.[hf,parity]', or end the command with a bare --peers")
    options.gpu = None
    if LARGE.keys() & options.workloads:
        try:
            options.gpu = find_gpu(with_torch=options.peers != [])
        except UserError as error:
            parser.error(str(error))
        if not options.gpu and not options.reduced:
            parser.error("the large workloads need a GPU, and JAX finds none; --reduced runs them anywhere")
    elif options.reduced:
        parser.error(f"--reduced applies only to {', '.join(LARGE)}")
    return options


def bench_for(options: argparse.Namespace, scratch: Path, is_large: bool) -> Bench:
    peers, seconds = (["eager", "compile"], 3.0) if is_large else (["eager", "eager+malloc"], 1.0)
    if options.peers is not None:
        peers = options.peers
    if options.seconds is not None:
        seconds = options.seconds
    bench = Bench(scratch, peers, options.rounds, seconds, options.data_path, options.megabytes)
    if is_large:
        bench.gpu, bench.reduced, bench.timeout = options.gpu, options.reduced, options.timeout
    return bench


def show(name: str, rows: list[Row], bench: Bench, as_json: bool) -> None:
    if as_json:
        setting = {"gpu": bench.gpu, "reduced": bench.reduced} if name in LARGE else {}
        print(*(json.dumps({"workload": name} | setting | row) for row in rows), sep="\n", flush=True)
        return
    title = f"{name}, at a reduced size" if bench.reduced else f"{name}: {WORKLOADS[name].__doc__}"
    paragraphs = [title, table(rows)]
    if bench.gpu:
        paragraphs.append(f"Each side had the same {bench.gpu} to itself.")
    if rows[0].get("peak_share"):
        paragraphs.append(f"The peak, a large matrix product, is {bench.peak_flops / 1e9:,.0f} GFLOP/s.")
    print(*paragraphs, sep="\n\n", end="\n\n", flush=True)


def main(argv: list[str]) -> int:
    options, status = parse(argv), 0
    with tempfile.TemporaryDirectory() as scratch:
        benches = {is_large: bench_for(options, Path(scratch), is_large) for is_large in (False, True)}
        for name in options.workloads:
            bench = benches[name in LARGE]
            try:
                show(name, WORKLOADS[name](bench), bench, options.json)
            except RunError as error:
                bench.failures.append(str(error))
            for failure in bench.failures:
                print(f"error: {name}: {failure}", file=sys.stderr)
                status = 1
            if bench.failures and name in SMALL:  # time on a GPU is too dear to give up the other large ones
                break
            bench.failures.clear()
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
