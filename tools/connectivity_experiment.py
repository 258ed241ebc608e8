"""Pretrain, redraw layers, fine-tune them under several seeds, connect every pair, and write a table and a figure.

    python tools/connectivity_experiment.py --data-path input.txt --out experiment

Recipes and the flags of `lmc train` go on top of the recipe `connectivity`. The same command resumes.
"""

import argparse
import dataclasses
import json
import logging
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from lmc.cli.arguments import parse_run
from lmc.cli.connect import batches, count, points
from lmc.cli.main import Messages
from lmc.cli.process import tune
from lmc.cli.signals import stop_requests
from lmc.config import Config
from lmc.connectivity.options import METHODS, Alignment
from lmc.errors import RunError, UserError

if TYPE_CHECKING:
    from lmc.connectivity.barriers import Report

log = logging.getLogger("lmc.experiment")

# A study's `parts` take these options, under any that the user gives with the same prefix.
PARTS: dict[str, dict[str, Any]] = {
    "moe": {"model.moe.experts": 4, "model.moe.expert_width": 128, "model.moe.balance_loss": 0.01},
    "mla": {
        "model.mla.q_rank": 32,
        "model.mla.kv_rank": 16,
        "model.mla.nope_size": 16,
        "model.mla.rope_size": 8,
        "model.mla.value_size": 16,
    },
    "rope": {"model.positions": "rope"},
}
OURS = ("run.dir", "run.restore", "run.fresh", "run.save_dir", "init.base", "init.redraw", "adapter.", "hosts.")


class Study(NamedTuple):
    title: str
    parts: tuple[str, ...] = ()
    base: str | None = None  # the study whose first run is the frozen base; None trains whole models
    redraw: str | None = None


STUDIES = {
    "moe-layer": Study("Redrawn MoE", ("moe",), "dense", "ffn"),
    "attention-layer": Study("Redrawn attention", (), "dense", "attention"),
    "rope-layer": Study("Redrawn RoPE attention", (), "rope", "attention"),
    "mla-layer": Study("Redrawn MLA", ("mla",), "dense", "attention"),
    "dense": Study("Whole dense models"),
    "moe-mla": Study("Whole MoE + MLA models", ("moe", "mla", "rope")),
    "rope": Study("Whole RoPE models", ("rope",)),
}
DEFAULT_STUDIES = [name for name in STUDIES if name != "rope"]
FINETUNE_STEPS = 500


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.prog, parser.description = "connectivity_experiment.py", __doc__
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="for the runs, table.md and figure.png")
    add("--studies", nargs="+", choices=STUDIES, default=DEFAULT_STUDIES, metavar="NAME", help=", ".join(STUDIES))
    add("--seeds", type=count, default=3, metavar="N", help="runs in each study [3]")
    add("--finetune-steps", type=count, default=FINETUNE_STEPS, metavar="N", help="of redrawn layers [%(default)s]")
    add("--align", nargs="+", choices=METHODS, default=METHODS, help="[all]")
    add("--refine-steps", type=count, default=Alignment.steps, metavar="N", help=f"[{Alignment.steps}]")
    add("--points", type=points, default=13, metavar="N", help="on each path [13]")
    add("--batches", type=batches, default=2, metavar="N|all", help="validation batches at each point [2]")


def run_config(config: Config, args: argparse.Namespace, name: str, number: int) -> Config:
    """Run `number` of a study. Redrawn layers start from the seeds after the base's, so none repeats its start."""
    study, given = STUDIES[name], config.flat(given=True)
    seed = config.seed + number + bool(study.base)
    optional = tuple(f"model.{part}." for part in PARTS if part != config.model.positions)  # RoPE may be in every study
    options = {key: value for key, value in given.items() if not key.startswith((*optional, "init.layers"))}
    if study.base:
        options = {key: value for key, value in options.items() if not key.startswith("model.")}
        options |= {"init.base": f"{args.out}/{study.base}/seed{config.seed}", "init.redraw": study.redraw}
        options |= {"init.layers": config.init.layers or (0,), "optim.epochs": None}
        options |= {"optim.steps": args.finetune_steps, "optim.warmup_steps": args.finetune_steps // 10}
    for part in study.parts:
        options |= PARTS[part] | {key: value for key, value in given.items() if key.startswith(f"model.{part}.")}
    return Config().replace(options | {"seed": seed, "run.dir": f"{args.out}/{name}/seed{seed}"})


def train_all(configs: Sequence[Config]) -> None:
    from lmc.cli.progress import Display
    from lmc.training.run import train
    from lmc.weights.loading import open_model

    for config in configs:
        if config.init.base:  # by its step, so that a study is refused if its base has trained on since
            config = config.replace({"init.base": open_model(config.init.base).name})
        with stop_requests() as stop:
            result = train(config, [Display()], stop)
        if number := result.signal or stop():  # a signal may come while a finished run is being saved
            log.info("Stopped and saved. The same command resumes.")
            raise SystemExit(128 + number)


def measure(name: str, configs: Sequence[Config], args: argparse.Namespace) -> dict[str, "Report"]:
    """A study's report for each method. One on disk serves if it came from the same weights and settings."""
    from lmc.connectivity.barriers import connect
    from lmc.connectivity.compared_models import ComparedModels
    from lmc.weights.storage import locate, write_file, writing

    models = ComparedModels([str(config.run.dir) for config in configs], {}, "valid", args.batches)
    inputs = [[source.fingerprint() for source in models.sources], args.points, models.tokens]
    wanted = {method: Alignment(method) for method in args.align}
    if "learned" in wanted:
        wanted["learned"] = Alignment("learned", steps=args.refine_steps)
    keys = {method: json.dumps([*inputs, dataclasses.asdict(options)]) for method, options in wanted.items()}
    files = {method: locate(args.out) / name / f"{method}.json" for method in wanted}

    def saved(method: str) -> Any:
        try:
            report = json.loads(files[method].read_text())
            return report if report["inputs"] == keys[method] else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    if missing := [method for method in wanted if not saved(method)]:
        reports = connect(models, [wanted[method] for method in missing], args.points)
        for method, report in zip(missing, reports, strict=True):
            with writing(files[method]):
                write_file(files[method], json.dumps(report | {"inputs": keys[method]}))
    return {method: saved(method) for method in wanted}


def table(results: dict[str, dict[str, "Report"]]) -> str:
    """Markdown: barriers in nats over all pairs, and in brackets their share of the naive one."""
    from lmc.connectivity.tables import spread

    methods = list(next(iter(results.values())))
    rows = [["Study", "Loss", "Parameterisation", "Naive", "Naive, folded", *map(str.capitalize, methods)]]
    rows.append(["---"] * len(rows[0]))
    for title, reports in results.items():
        first = reports[methods[0]]
        loss, form = (first["naive_curve"][0] + first["naive_curve"][-1]) / 2, first["pairs"][0]["parameterization"]
        row = [title, f"{loss:.2f}", form, spread(first, "naive_barrier")]
        row.append("" if form == "stored" else spread(first, "naive_folded_barrier"))
        for report in reports.values():
            row.append(
                spread(report, "aligned_barrier") + ("" if report["ratio"] is None else f" ({report['ratio']:.1%})")
            )
        rows.append(row)
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def experiment(argv: Sequence[str]) -> None:
    tune()
    config, args = parse_run(["connectivity", *argv], "", add_flags)
    for name in config.flat(given=True):
        if name.startswith(OURS):
            raise UserError(f"{name} does not apply: the experiment trains its own bases, on one host, under --out.")
        part = name.removeprefix("model.").partition(".")[0]
        if part in ("moe", "mla") and not any(part in STUDIES[study].parts for study in args.studies):
            raise UserError(f"{name} would change nothing: none of the --studies has {part}.")
    if args.refine_steps != Alignment.steps and "learned" not in args.align:
        raise UserError("--refine-steps needs --align learned.")
    if (config.init.layers or args.finetune_steps != FINETUNE_STEPS) and not any(STUDIES[s].base for s in args.studies):
        raise UserError("--lmc-layer-indices and --finetune-steps need one of the --studies that redraw layers.")
    if args.seeds < 2:
        raise UserError("--seeds must be at least 2, to make a pair.")
    studies = {name: [run_config(config, args, name, number) for number in range(args.seeds)] for name in args.studies}
    bases = {name: [run_config(config, args, base, 0)] if (base := STUDIES[name].base) else [] for name in studies}

    from lmc.connectivity.figure import draw_paths
    from lmc.weights.storage import locate, write_file, writing

    results, trained, out = {}, set(), locate(args.out)
    for name, configs in studies.items():
        log.info("Study: %s", STUDIES[name].title)
        train_all([run for run in bases[name] + configs if run.run.dir not in trained])
        trained |= {run.run.dir for run in bases[name] + configs}
        results[STUDIES[name].title] = measure(name, configs, args)
    with writing(out):
        write_file(out / "table.md", table(results))
        write_file(out / "figure.png", draw_paths({title: [*each.values()] for title, each in results.items()})["png"])
    print(f"{table(results)}\nWrote {out / 'table.md'} and {out / 'figure.png'}")


def main(argv: Sequence[str]) -> int:
    try:
        experiment(argv)
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    logging.getLogger("lmc").setLevel(logging.INFO)
    logging.getLogger("lmc").addHandler(Messages())
    logging.getLogger("lmc").propagate = False
    sys.exit(main(sys.argv[1:]))
