"""lmc study: train variants under several seeds, connect every pair, and write a table and a figure."""

import argparse
import json
import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from lmc.cli.arguments import parse_run
from lmc.cli.connect import batches, count, points, seed
from lmc.cli.main import say, show
from lmc.cli.series import train_all
from lmc.config import Config
from lmc.connectivity.options import METHODS, PARAMETERIZATIONS, Alignment
from lmc.connectivity.request import SPLITS, Request, alignments
from lmc.connectivity.study.catalogue import AS_GIVEN, DEFAULT_STUDIES, STUDIES, variants
from lmc.connectivity.study.runs import FINETUNE_STEPS, Design
from lmc.errors import UserError
from lmc.training.layering import options_in

if TYPE_CHECKING:
    from lmc.connectivity.barriers import Report

log = logging.getLogger(__name__)

DESCRIPTION = """Train variants of a model under several seeds, connect every pair, and write a table and a figure.
Recipes and the flags of lmc train go on top of the recipe connectivity. The same command resumes."""


def run(argv: list[str]) -> int:
    design, request, as_json = parse(argv)

    from lmc.connectivity.study import results

    trained: set[str | None] = set()
    measured = _forks if design.forks else _seeds
    reports = []
    for name, study in design.chosen.items():
        log.info("Study: %s", study.title)
        reports += [{"study": name, "title": study.title} | each for each in measured(design, name, request, trained)]
    show(json.dumps(reports) if as_json else results.as_markdown(reports))
    (say if as_json else show)(f"Wrote {', '.join(map(str, results.write(reports, design.out)))}")
    return 0


def parse(argv: list[str]) -> tuple[Design, Request, bool]:
    config, args = parse_run(["connectivity", *argv], "study", _add_flags)
    if config.run.dir and config.run.dir in (options_in(name).get("run.dir") for name in args.files):
        config = _lent(config)
    chosen = {name: STUDIES[name] for name in args.studies} | variants(args.variant)
    if not chosen:
        chosen = {"base": AS_GIVEN} if args.forks else {name: STUDIES[name] for name in DEFAULT_STUDIES}
    design = Design(config, args.out, chosen, args.seeds, args.finetune_steps, sorted(args.forks))
    design.check()
    options = alignments(args.align, args.parameterization, {"refine_steps": args.refine_steps})
    return design, Request(options, [args.split], (), args.points, args.batches), args.json


def _lent(run: Config) -> Config:
    """A run lends its options, but not its folder, nor the defaults that it spells out for parts that it lacks."""
    default, options = Config().flat(), run.flat(given=True) | {"run.dir": None}
    parts = [name for name in default if name.startswith(("model.moe.", "model.mla."))]
    idle = [name for name in parts if options.get(name) == default[name]]
    return Config().replace({name: value for name, value in options.items() if name not in idle})


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.description = DESCRIPTION
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="for the runs, the table and the figure")
    built_in = f"{', '.join(STUDIES)} [all but rope; none beside --variant or --forks]"
    add("--studies", nargs="+", choices=STUDIES, default=[], metavar="NAME", help=built_in)
    own = "a study of your own; with init.redraw or init.layers it redraws parts of a base. Repeatable"
    add("--variant", nargs="+", action="append", default=[], metavar=("NAME", "KEY=VALUE"), help=own)
    add("--forks", nargs="+", type=seed, default=[], metavar="STEP", help="fork one run at these, and connect forks")
    add("--seeds", type=count, default=Design.seeds, metavar="N", help="runs in a study, or forks of a step [3]")
    add("--finetune-steps", type=count, default=FINETUNE_STEPS, metavar="N", help="of redrawn layers [%(default)s]")
    add("--align", nargs="+", choices=METHODS, default=METHODS, help="how to fit the symmetries [all]")
    add("--parameterization", nargs="+", choices=PARAMETERIZATIONS, default=PARAMETERIZATIONS, help="[both]")
    add("--refine-steps", type=count, metavar="N", help=f"steps of --align learned [{Alignment.steps}]")
    add("--split", choices=SPLITS, default="valid", help="the data to score [valid]")
    add("--points", type=points, default=13, metavar="N", help="on each path; odd, to hold 0.5 [13]")
    add("--batches", type=batches, default=2, metavar="N|all", help="batches at each point [2]")
    add("--json", action="store_true", help="print the reports as JSON")


def _seeds(design: Design, name: str, request: Request, trained: set[str | None]) -> list["Report"]:
    from lmc.connectivity.study.measuring import measure

    runs = [design.run(name, number) for number in range(design.seeds)]
    train_all(_still_to_train([*design.frozen_base(name), *runs], trained))
    return measure(f"{design.out}/{name}", [str(run.run.dir) for run in runs], request)


def _forks(design: Design, name: str, request: Request, trained: set[str | None]) -> Iterator["Report"]:
    from lmc.connectivity.study.measuring import measure
    from lmc.weights.run_folder import RunFolder

    parent = design.parent(name)
    kept = [0, *RunFolder(str(parent.run.dir)).steps()]
    if lost := [step for step in design.forks if step < kept[-1] and step not in kept]:
        raise UserError(
            f"{parent.run.dir} has trained past step {lost[0]} without keeping it. Delete that folder, and this "
            "command trains it again; its forks stay."
        )
    train_all(_still_to_train([*design.frozen_base(name), parent], trained))
    for step in design.forks:
        log.info("Forks of step %d", step)
        forks = [design.fork(name, step, number) for number in range(design.seeds)]
        train_all(forks)
        ends = [f"{fork.run.dir}@last" for fork in forks]
        yield from ({"fork_step": step} | each for each in measure(design.fork_folder(name, step), ends, request))


def _still_to_train(configs: Iterable[Config], trained: set[str | None]) -> Iterator[Config]:
    """Studies share their bases. One is named by its step, so that a study is refused if its base has trained on."""
    from lmc.weights.opening import open_model

    for config in configs:
        if config.run.dir not in trained:
            trained.add(config.run.dir)
            yield config.replace({"init.base": open_model(config.init.base).name}) if config.init.base else config
