"""lmc merge: one model from several, as a run folder."""

import re
from typing import Any

from lmc.cli.arguments import parse_with_options
from lmc.cli.connect import new_parser
from lmc.cli.main import show
from lmc.connectivity.merging.options import DENSITIES, MERGES, Merge
from lmc.connectivity.options import METHODS, PARAMETERIZATIONS
from lmc.escapes import as_json


def run(argv: list[str]) -> int:
    parser = new_parser("merge", "Align models and combine their weights.")
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # or argparse takes the gradient -1:0 for a flag
    add, defaults = parser.add_argument, ", ".join(f"{method} {density}" for method, density in DENSITIES.items())
    rule: dict[str, Any] = {"nargs": "+", "action": "append"}
    add("--out", required=True, metavar="DIR", help="the new run folder")
    add("--method", choices=MERGES, default="average", help="task is task arithmetic [average]")
    add("--align", choices=(*METHODS, "none"), help="how to fit the symmetries [weights; none with --base]")
    add("--parameterization", choices=PARAMETERIZATIONS, default="factors", help="of each head [factors]")
    add("--weights", nargs="+", metavar="W", help="one for each model; 1:0 runs from the first layer to the last [1]")
    add("--weights-for", **rule, metavar=("PATTERN", "W"), help="--weights for the arrays that match; repeatable")
    add("--base", metavar="MODEL", help="for task, ties and dare: the model from which all were fine-tuned")
    add("--scale", type=float, metavar="X", help="with --base: multiplies the whole change to it [1]")
    add("--density", metavar="X", help=f"the share of differences to keep, or a gradient [{defaults}]")
    add("--density-for", **rule, metavar=("PATTERN", "X"), help="for the arrays that match: one, or one for each model")
    add("--fit-routers", action="store_true", help="fit each MoE router to route as the parents do, on training data")
    args, overrides = parse_with_options(parser, argv, ("data",))
    flags = vars(args)
    for flag in ("weights_for", "density_for"):
        flags[flag] = flags[flag] and [(pattern, values) for pattern, *values in flags[flag]]
    how = Merge.parse(len(args.models), flags)

    from lmc.connectivity.merging.merge import merge

    result = merge([*args.models, *filter(None, [args.base])], overrides, how, args.out, args.split, args.batches)
    if args.json:
        print(as_json(result))
    else:
        show(_table(result, how))
    return 0


def _table(result: dict[str, Any], how: Merge) -> str:
    weights = [":".join(f"{number:g}" for number in gradient) for gradient in how.weights.default]
    rows = [
        (parent["loss"], weight, parent["model"]) for parent, weight in zip(result["parents"], weights, strict=True)
    ]
    if result["base"]:
        rows.append((result["base"]["loss"], "base", result["base"]["model"]))
    rows.append((result["loss"], "merged", result["out"]))
    width = max(len(weight) for _, weight, _ in rows) + 2
    lines = [
        f"{'loss':9}{'weight':{width}}model",
        *(f"{loss:<9.4f}{weight:{width}}{name}" for loss, weight, name in rows),
    ]
    if routers := result["routers"]:
        lines.append(
            "Fitting the routers took the loss from {loss_before:.4f} to {loss_after:.4f}, and their agreement with "
            "the parents from {agreement_before:.1%} to {agreement_after:.1%}.".format(**routers)
        )
    return "\n".join(lines)
