"""lmc plot: the curves of one run or several, as a PNG."""

import argparse

from lmc.cli.arguments import parse_with_options
from lmc.cli.main import show
from lmc.errors import UserError


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("lmc plot", description="Draw the curves of one run or several.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder")
    parser.add_argument("--out", metavar="FILE.png", help="default curves.png here, or the next free name")
    args, _ = parse_with_options(parser, argv)

    from lmc.training.curves import draw_curves, drawn_part
    from lmc.training.metrics_file import read_metrics
    from lmc.weights.run_source import parse_ref
    from lmc.weights.storage import locate, reading, write_file, write_new, writing

    out = locate(args.out or "curves.png")
    if out.suffix.lower() != ".png":
        raise UserError(f"--out must name a .png file; got {args.out}.")
    folders = [parse_ref(name)[0] for name in args.runs]
    short = len({folder.path.name for folder in folders}) == len(folders)
    runs = {}
    for name, folder in zip(args.runs, folders, strict=True):
        with reading(folder.metrics):
            lines = read_metrics(folder.metrics)
        if not lines:
            raise UserError(f"{name} has no metrics to draw: {folder.metrics} is missing or empty.")
        runs[folder.path.name if short else name] = [drawn_part(line) for line in lines]
    with writing(out, UserError):
        if args.out:
            write_file(out, draw_curves(runs))
        else:
            [out] = write_new({out: draw_curves(runs)})
    show(out)
    return 0
