"""lmc connect: the loss barriers between models, before and after alignment."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from lmc.cli.arguments import parse_with_options
from lmc.cli.main import say, show
from lmc.connectivity.options import EXPERT_COSTS, FEW_EXPERTS, KINDS, METHODS, Alignment
from lmc.errors import UserError

if TYPE_CHECKING:
    from lmc.connectivity.barriers import Report

MAX_POINTS = 1001


def run(argv: list[str]) -> int:
    parser = new_parser("connect", "Align each pair of models, and score the straight line between them.")
    parser.add_argument("--align", choices=METHODS, default="weights", help="how to fit the symmetries [weights]")
    parser.add_argument("--points", type=points, default=25, metavar="N", help="on each path; odd, to hold 0.5 [25]")
    parser.add_argument("--out", default=".", metavar="DIR", help="for connectivity.json and connectivity.png [.]")
    args, overrides = parse_with_options(parser, argv, ("data",))
    if len(args.models) < 2:
        raise UserError("Give at least two models to connect.")
    options = alignment(args)
    assert options

    from lmc.connectivity.barriers import connect
    from lmc.connectivity.compared_models import ComparedModels
    from lmc.connectivity.figure import draw_paths
    from lmc.weights.storage import locate, write_new, writing

    models, out = ComparedModels(args.models, overrides, args.split, args.batches), locate(args.out)
    with writing(out, UserError):
        out.mkdir(parents=True, exist_ok=True)
    (report,) = connect(models, [options], args.points)
    show(json.dumps(report) if args.json else _table(report))
    title = f"Loss barriers on {report['tokens']:,} {args.split} targets"
    numbers, picture = json.dumps(report, indent=1).encode(), draw_paths({title: {f"aligned by {args.align}": report}})
    with writing(out, UserError):
        files = write_new({out / "connectivity.json": numbers, out / "connectivity.png": picture})
    (say if args.json else show)(f"Curves: {files[0]}, {files[1]}")
    return 0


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
    add("--seed", type=seed, metavar="N", help="of the training batches on which an alignment is fitted [0]")
    add("--split", choices=["valid", "test"], default="valid", help="the data to score [valid]")
    add("--batches", type=batches, default=8, metavar="N|all", help="how many of its batches [8]")
    add("--json", action="store_true", help="print the result as JSON")
    return parser


def alignment(args: argparse.Namespace) -> Alignment | None:
    """What the flags ask for. One that would change nothing is refused."""
    methods = {"refine_steps": ("learned",), "seed": ("activations", "learned")}
    given: dict[str, Any] = {}
    for flag in ("symmetries", "without", "layers", "expert_cost", "refine_steps", "seed"):
        value, needed = getattr(args, flag), methods.get(flag, METHODS)
        if value is None:
            continue
        if args.align not in needed:
            raise UserError(f"--{flag.replace('_', '-')} needs --align {' or '.join(needed)}.")
        given[flag.removeprefix("refine_")] = tuple(value) if isinstance(value, list) else value
    return None if args.align == "none" else Alignment(args.align, **given)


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


def _table(report: "Report") -> str:
    from lmc.connectivity.barriers import spread

    pairs = report["pairs"]
    forms = list(dict.fromkeys(pair["parameterization"] for pair in pairs))
    paths = ["naive", *["naive_folded"] * (forms != ["stored"]), "aligned"]
    rows = [[*(path.replace("_", ", ") for path in paths), "ratio", "models"]]
    for line in pairs + [report] * (len(pairs) > 1):
        ratio = "-" if line["ratio"] is None else f"{line['ratio']:.1%}"
        name = f"{line['a']}  {line['b']}" if "a" in line else "mean ± standard deviation"
        rows.append([*(spread(line, path) for path in paths), ratio, name])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([f"Barriers in nats. Parameterisation of the aligned path: {', '.join(forms)}.", *lines])
