"""lmc runs: a table of runs."""

import argparse
import re
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from lmc.cli.arguments import parse_with_options
from lmc.cli.main import printable, show
from lmc.errors import UserError
from lmc.escapes import as_json
from lmc.spreadsheet import as_csv

if TYPE_CHECKING:
    from lmc.training.summary import Summary

MAX_OPTIONS = 6  # columns


def add_formats(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print a list, with an object for each run")
    formats.add_argument("--csv", action="store_true", help="print a row for each run, for a spreadsheet")


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("lmc runs", description="List runs, with the options in which they differ.")
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run, or a folder with runs at any depth")
    add_formats(parser)
    args, _ = parse_with_options(parser, argv)

    from lmc.training.summary import find_runs, summarise_all
    from lmc.weights.storage import listing, locate, reading

    for name in args.folders:
        with reading(name):
            if not listing(locate(name)):
                raise UserError(f"{name} holds no runs: it is empty, or not a folder.")
    if not (folders := find_runs(args.folders)):
        raise UserError(f"There are no runs in or under {', '.join(args.folders)}.")
    report(summarise_all(sorted(folders, key=_by_numbers)), args)
    return 0


def _by_numbers(path: object) -> list[Any]:
    """So that seed=10 follows seed=9, and 1e-05 comes before 0.001."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", str(path))
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def report(runs: Sequence["Summary"], args: argparse.Namespace) -> None:
    from lmc.training.comparison import as_records

    if args.json:
        print(as_json(as_records(runs)))
    elif args.csv:
        rows = as_records(runs)
        for row in rows:
            row |= row.pop("options")
        print(printable(as_csv(rows)), end="")
    else:
        show(printable(table(runs)))


def table(runs: Sequence["Summary"]) -> str:
    from lmc.training.comparison import SEEDS, differing, over_seeds, scale, short_names, shown, telling

    options, names = telling(runs, MAX_OPTIONS), short_names(runs)
    scales = list(dict.fromkeys(filter(None, map(scale, runs))))

    def described(run: "Summary", columns: Sequence[str]) -> dict[str, str]:
        kind = scale(run)
        data = f"#{scales.index(kind) + 1}" if kind and len(scales) > 1 else ""
        return {name: shown(run, name) for name in columns} | {"data": data}

    # A sweep's folders already spell their options out.
    unsaid = [
        option
        for option in options
        if not all(f"{option}={shown(run, option)}" in run.path.name.split(",") for run in runs)
    ]
    rows = [{"run": name} | described(run, unsaid) | _progress(run) for name, run in zip(names, runs, strict=True)]
    parts, groups = [_aligned(rows)], over_seeds(runs)
    if any(len(group.runs) + group.left_out > 1 for group in groups):
        rows = []
        for group in groups:
            seeds = f"{len(group.runs)}" + f" of {len(group.runs) + group.left_out}" * bool(group.left_out)
            figures = {"seeds": seeds, "mean best loss": _text(group.mean, ".4f"), "std": _text(group.std, ".4f")}
            rows.append(described(group.runs[0], [name for name in options if name not in SEEDS]) | figures)
        parts.append(_aligned(rows))
    notes = [f"{name}: {run.error}" for name, run in zip(names, runs, strict=True) if run.error]
    if len(scales) > 1:
        notes.append("Runs with another number under data had other data, tokenizers or objectives: compare with care.")
    if any(run.options.get("run.eval_batches") and run.best_loss is not None for run in runs):
        notes.append("* Evaluations were capped, by run.eval_batches.")
    if others := [name for name in differing(runs) if name not in options]:
        notes.append(f"They also differ in {', '.join(others[:3])}{', ...' * (len(others) > 3)}; --csv shows all.")
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def _progress(run: "Summary") -> dict[str, str]:
    steps, loss = run.options.get("optim.steps"), _text(run.best_loss, ".4f")
    return {
        "status": run.status,
        "step": _text(run.step, "d") + f"/{steps}" * (steps not in (None, run.step) and run.step is not None),
        "best loss": loss + "*" * bool(loss and run.options.get("run.eval_batches")),
        "test loss": _text(run.test_loss, ".4f"),
        "time": "" if run.seconds is None else str(timedelta(seconds=round(run.seconds))),
        "tokens": _text(run.tokens, ",.0f"),
        "FLOPs": _text(run.flops, ".2e"),
    }


def _text(number: float | None, form: str) -> str:
    return "" if number is None else format(number, form)


def _aligned(rows: Sequence[dict[str, str]]) -> str:
    """Under a header, and without the columns that are empty."""
    columns = [[name, *(row[name] or "-" for row in rows)] for name in rows[0] if any(row[name] for row in rows)]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))
