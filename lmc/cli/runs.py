"""lmc runs: a table of runs."""

import argparse
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lmc.cli.arguments import parse_with_options
from lmc.cli.main import printable, show
from lmc.errors import UserError
from lmc.escapes import as_json
from lmc.spreadsheet import as_csv

if TYPE_CHECKING:
    from lmc.training.summary import Summary


def add_formats(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print a list, with an object for each run")
    formats.add_argument("--csv", action="store_true", help="print a row for each run, for a spreadsheet")


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("lmc runs", description="List runs, with the options in which they differ.")
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run, or a folder with runs at any depth")
    add_formats(parser)
    args, _ = parse_with_options(parser, argv)

    from lmc.training.discovery import find_runs
    from lmc.training.summary import summarise_all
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
    from lmc.cli.run_table import table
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
