"""lmc merge: one model from several, as a run folder."""

import os

from lmc.cli.arguments import parse_with_options
from lmc.cli.connect import alignment, new_parser
from lmc.cli.main import show
from lmc.connectivity.options import MERGES, METHODS, Merge
from lmc.errors import UserError
from lmc.escapes import as_json


def run(argv: list[str]) -> int:
    parser = new_parser("merge", "Align models and combine their weights.")
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="the new run folder")
    add("--method", choices=MERGES, default="average", help="task is task arithmetic [average]")
    add("--align", choices=(*METHODS, "none"), help="how to fit the symmetries [weights; none for task and ties]")
    add("--weights", nargs="+", type=float, metavar="W", help="one for each model [1 each]")
    add("--base", metavar="MODEL", help="for task and ties: the model from which all were fine-tuned")
    add("--scale", type=float, metavar="X", help=f"for task and ties: multiplies the task vector [{Merge.scale}]")
    add("--density", type=float, metavar="X", help=f"for ties: the share of differences to keep [{Merge.density}]")
    args, overrides = parse_with_options(parser, argv, ("data",))

    for flag, methods in (("base", ("task", "ties")), ("scale", ("task", "ties")), ("density", ("ties",))):
        if getattr(args, flag) is not None and args.method not in methods:
            raise UserError(f"--{flag} needs --method {' or '.join(methods)}.")
    weights = tuple(args.weights or [1.0] * len(args.models))
    if len(weights) != len(args.models):
        raise UserError(f"--weights needs one number for each of the {len(args.models)} models; got {len(weights)}.")
    given = {flag: getattr(args, flag) for flag in ("scale", "density") if getattr(args, flag) is not None}
    how = Merge(weights, args.method, **given)
    if how.needs_base and not args.base:
        raise UserError(f"--method {args.method} needs --base, the model from which the others were fine-tuned.")
    args.align = args.align or ("none" if how.needs_base else "weights")
    options = alignment(args)
    if os.path.isfile(os.path.expanduser(args.out)):
        raise UserError(f"{args.out} is a file. Give --out a folder.")
    path = os.path.expanduser(overrides.get("data.path") or "")
    if os.path.exists(path):
        overrides["data.path"] = os.path.abspath(path)  # the new run remembers it

    from lmc.connectivity.compared_models import ComparedModels
    from lmc.connectivity.merge import merge
    from lmc.weights.run_folder import RunFolder

    with RunFolder(args.out) as folder:  # refuses now what `write_run` would refuse after the work
        if folder.config_file.exists():
            raise UserError(f"{folder.path} already holds a run. Give --out another folder.")
    models = ComparedModels([*args.models, *filter(None, [args.base])], overrides, args.split, args.batches)
    result = merge(models, how, options, args.out)
    if args.json:
        print(as_json(result))
        return 0
    rows = [(parent["loss"], f"{parent['weight']:g}", parent["model"]) for parent in result["parents"]]
    if result["base"]:
        rows.append((result["base"]["loss"], "base", result["base"]["model"]))
    show(f"{'loss':9}{'weight':8}model")
    for loss, weight, name in [*rows, (result["loss"], "merged", args.out)]:
        show(f"{loss:<9.4f}{weight:8}{name}")
    return 0
