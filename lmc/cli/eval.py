"""lmc eval: a model's loss and perplexity on a split of its data, or on other text."""

from typing import Any

from lmc.cli.arguments import model_parser, parse_with_options
from lmc.cli.job import joined_job
from lmc.cli.main import printable, show
from lmc.config import Config
from lmc.errors import UserError
from lmc.escapes import as_json


def run(argv: list[str]) -> int:
    parser = model_parser("eval", "Score a model. Data options go on top of the run's own.")
    parser.add_argument("--checkpoint", metavar="best|last|STEP", help="the same as MODEL@best, @last or @STEP")
    parser.add_argument("--split", choices=["valid", "test"], help="default valid, or all of a new file")
    parser.add_argument("--no-adapter", action="store_true", help="score an adapter's base alone")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    sections = ("data", "objective", "answers", "mesh", "compute", "hosts", "online_evaluation_config")
    args, overrides = parse_with_options(parser, argv, sections)
    hosts = Config().replace({name: value for name, value in overrides.items() if name.startswith("hosts.")}).hosts
    with joined_job(hosts) as leader:
        from lmc.inference.evaluation import score_model
        from lmc.weights.opening import open_together
        from lmc.weights.run_source import is_run, parse_ref

        ref = args.model
        if args.checkpoint:
            if not is_run(ref) or parse_ref(ref)[1] not in (None, args.checkpoint):
                raise UserError(f"--checkpoint chooses within a run folder, and {ref} is not just a run folder.")
            ref = f"{parse_ref(ref)[0].path}@{args.checkpoint}"
        result = score_model(open_together(ref, args.base, not args.no_adapter), overrides, args.split)
        if leader:
            show(as_json(result) if args.json else printable(_as_table(result)))
    return 0


def _as_table(result: dict[str, Any]) -> str:
    flat: dict[str, Any] = {}
    for name, value in result.items():
        flat |= {f"{name}/{key}": value[key] for key in value} if isinstance(value, dict) else {name: value}
    width = max(map(len, flat)) + 2
    shown = {name: f"{value:.6g}" if isinstance(value, float) else value for name, value in flat.items()}
    return "\n".join(f"{name:{width}}{value}" for name, value in shown.items() if value is not None)
