"""lmc connect: the barriers between models, before and after alignment."""

import argparse
import json
import os
from collections.abc import Collection, Sequence

from lmc.cli.arguments import parse_with_options
from lmc.cli.main import say, show
from lmc.connectivity.options import EXPERT_COSTS, FEW_EXPERTS, KINDS, METHODS, PARAMETERIZATIONS, Alignment
from lmc.connectivity.request import MAX_POINTS, SPLITS, Request, alignments
from lmc.errors import UserError, suggestion

LISTS = {"--align": METHODS, "--parameterization": PARAMETERIZATIONS, "--split": SPLITS, "--steps": ("all",)}


def run(argv: list[str]) -> int:
    parser = new_parser("connect", "Align each pair of models, and score the straight line between them.")
    add = parser.add_argument
    add("--align", nargs="+", choices=METHODS, default=["weights"], help="how to fit the symmetries [weights]")
    add("--parameterization", nargs="+", choices=PARAMETERIZATIONS, default=["factors"], help="of each head [factors]")
    add("--steps", nargs="+", type=_step, default=[], metavar="N|all", help="the runs' checkpoints to connect [best]")
    add("--points", type=points, default=25, metavar="N", help="on each path; odd, to hold 0.5 [25]")
    add("--out", default=".", metavar="DIR", help="for connectivity.json, .csv, .png and .pdf [.]")
    args, overrides = parse_with_options(parser, _with_lists_closed(argv), ("data",))
    if len(args.models) < 2:
        raise UserError("Give at least two models to connect.")
    options = alignments(args.align, args.parameterization, vars(args))
    request = Request(options, args.split, args.steps, args.points, args.batches)

    from lmc.connectivity import connection, tables

    report = connection.measure(args.models, overrides, request, args.out)
    show(json.dumps(report) if args.json else tables.as_text(report["results"]))
    (say if args.json else show)(f"Curves: {', '.join(map(str, connection.write(report, args.out)))}")
    return 0


def _with_lists_closed(argv: Sequence[str]) -> list[str]:
    """Models may follow the values of LISTS, and argparse would take them for more values.

    So each list leaves `--flag=FIRST` in its place, which takes one word only, and comes again whole at the end.
    """
    words, lists, rest = [], {}, list(argv)
    while rest and rest[0] != "--":
        word = rest.pop(0)
        flag, joined, first = word.partition("=")
        if flag not in LISTS or not (joined or rest):
            words.append(word)
            continue
        values = [first if joined else rest.pop(0)]
        while rest and _is_value(rest[0], flag, LISTS[flag]):
            values.append(rest.pop(0))
        words.append(f"{flag}={values[0]}")
        lists[flag] = values
    return words + [word for flag, values in lists.items() for word in (flag, *values)] + rest


def _is_value(word: str, flag: str, known: Collection[str]) -> bool:
    if any(os.path.isfile(os.path.join(word, name)) for name in ("config.yaml", "config.json", "adapter_config.json")):
        if word in known:
            say(f"warning: {word} is taken for the model in that folder. As a value, it must come first after {flag}.")
        return False
    misspelt = word.isalpha() and bool(suggestion(word, known))
    return word in known or misspelt or (flag == "--steps" and word.isdecimal())


def new_parser(command: str, description: str) -> argparse.ArgumentParser:
    """The arguments that `lmc connect` and `lmc merge` share."""
    parser = argparse.ArgumentParser(
        f"lmc {command}",
        usage="%(prog)s MODEL MODEL ... [flags]",
        description=f"{description}\nData options go on top of the first model's own.",
        epilog="symmetries:\n" + "".join(f"  {kind:19}{what}\n" for kind, what in KINDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a run folder, a Hugging Face folder or a hub name")
    add("--symmetries", nargs="+", metavar="KIND", help="use only these [all, in each part whose weights differ]")
    add("--without", nargs="+", metavar="KIND", help="leave these out")
    add("--layers", nargs="+", type=int, metavar="N", help="align only these layers, and not the residual stream")
    add("--expert-cost", choices=EXPERT_COSTS, help=f"what pairs the experts [units; gate above {FEW_EXPERTS}]")
    add("--refine-steps", type=count, metavar="N", help=f"steps of --align learned [{Alignment.steps}]")
    masks = ", and of DARE's masks" if command == "merge" else ""
    add("--seed", type=seed, metavar="N", help=f"of the training batches on which a fit is made{masks} [0]")
    if command == "connect":
        add("--split", nargs="+", choices=SPLITS, default=["valid"], help="the data to score [valid]")
    else:
        add("--split", choices=["valid", "test"], default="valid", help="the data to score [valid]")
    add("--batches", type=batches, default=8, metavar="N|all", help="how many of its batches [8]")
    add("--json", action="store_true", help="print the result as JSON")
    return parser


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"needs a whole number above 0; got {text}")
    return int(text)


def seed(text: str) -> int:
    return 0 if text == "0" else count(text)


def batches(text: str) -> int | None:
    return None if text == "all" else count(text)


def points(text: str) -> int:
    if not (text.isdecimal() and 3 <= int(text) <= MAX_POINTS and int(text) % 2):
        raise argparse.ArgumentTypeError(f"needs an odd number from 3 to {MAX_POINTS}; got {text}")
    return int(text)


def _step(text: str) -> int | str:
    return text if text == "all" else seed(text)
