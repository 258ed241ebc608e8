"""lmc plot: the curves of one run or several."""

import argparse
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lmc.cli.arguments import parse_with_options
from lmc.cli.main import show
from lmc.errors import UserError, suggestion
from lmc.escapes import spelt_out
from lmc.training.curves import Layout, Line, draw_curves, drawn_part, points

if TYPE_CHECKING:
    from etils import epath

    from lmc.training.summary import Summary

log = logging.getLogger(__name__)

FORMATS = ("png", "pdf", "svg")
MAX_OPTIONS = 4  # in a run's label


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("lmc plot", description="Draw the curves of one run or several.")
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run, or a folder of runs")
    add("--out", metavar="FILE", help="a .png, .pdf or .svg; default curves.png here, or the next free name")
    add("--metric", nargs="+", action="extend", default=[], metavar="NAME", help="keys of metrics.jsonl, a panel each")
    add("--x", choices=["step", "tokens", "flops", "epoch"], default="step", help="the horizontal axis [step]")
    add("--log-x", action="store_true", help="make it logarithmic")
    add("--log-y", action="store_true", help="the same for the vertical axes")
    args, _ = parse_with_options(parser, argv)

    from lmc.training.summary import summarise_all
    from lmc.weights.storage import locate, write_file, write_new, writing

    out = locate(args.out or "curves.png")
    layout = Layout(list(dict.fromkeys(args.metric)), args.x, args.log_x, args.log_y, out.suffix[1:].lower())
    if layout.format not in FORMATS:
        raise UserError(f"--out must name a .png, .pdf or .svg file; got {args.out}.")
    metrics = {folder: lines for name in args.runs for folder, lines in _metrics(name).items()}
    runs = dict(zip(_labels(summarise_all(list(metrics))), metrics.values(), strict=True))
    _check(runs, layout)

    from matplotlib import rc_context

    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        picture = draw_curves(runs, layout)
    with writing(out, UserError):
        if args.out:
            write_file(out, picture)
        else:
            [out] = write_new({out: picture})
    show(out)
    return 0


def _metrics(name: str) -> dict["epath.Path", list[Line]]:
    """The lines of each run in or under a folder that has any."""
    from lmc.training.discovery import find_runs
    from lmc.training.step_lines import read_lines
    from lmc.weights.run_ref import split_ref
    from lmc.weights.storage import locate

    folders = find_runs([name])
    if locate(name) in folders:  # and not the runs that may lie inside it
        folders = [locate(name)]
    elif not folders:  # RUN@STEP, say
        folders = [locate(split_ref(name)[0])]
    lines = {folder: read_lines(folder / "metrics.jsonl") for folder in folders}
    if not any(lines.values()):
        raise UserError(f"{name} has no metrics to draw: {folders[0] / 'metrics.jsonl'} is missing or empty.")
    for folder in folders:
        if not lines[folder]:
            log.warning("%s has no metrics, and is left out.", folder)
    return {folder: [drawn_part(line, list(line)) for line in own] for folder, own in lines.items() if own}


def _labels(runs: Sequence["Summary"]) -> list[str]:
    """What differs between the runs, after their folders' names where those add something."""
    from lmc.training.comparison import distinguishing, loss_basis, short_names, value_text

    if len({(run.data, run.options.get("objective.name")) for run in runs if loss_basis(run)}) > 1:
        log.warning("These runs differ in their data, tokenizer or objective, so their losses may not compare.")
    options = distinguishing(runs, MAX_OPTIONS)
    labels = [", ".join(f"{name}={value_text(run, name)}" for name in options if name in run.options) for run in runs]
    distinct = len(set(labels)) == len(labels)
    named = []
    for name, label in zip(short_names(runs), labels, strict=True):
        is_generated = "=" in name or len(name) > 30  # a sweep's folder, or a default one
        named.append(label if distinct and label and is_generated else ": ".join(filter(None, (name, label))))
    return [spelt_out(label).encode(errors="replace").decode() for label in named]


def _check(runs: dict[str, list[Line]], layout: Layout) -> None:
    names = {name for lines in runs.values() for line in lines for name in line} - {"step"}
    for metric in layout.metrics:
        if not any(points(lines, metric) for lines in runs.values()):
            known = sorted(name for name in names if any(points(lines, name) for lines in runs.values()))
            raise UserError(
                f"There is no metric {metric} to draw.{suggestion(metric, known)} There are: {', '.join(known)}."
            )
    for label, lines in runs.items():
        if not points(lines, layout.x):
            raise UserError(f"--x {layout.x}: the run {label} has not recorded that.")
        if missing := [metric for metric in layout.metrics if not points(lines, metric)]:
            log.warning("%s has no %s.", label, ", ".join(missing))
