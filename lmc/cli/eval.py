"""lmc eval: a model's loss and perplexity on a split of its data, or on other text."""

import argparse
import json
import logging
import math
import os
from typing import TYPE_CHECKING, Any

from lmc.cli.arguments import parse_with_options
from lmc.cli.process import tune
from lmc.cli.signals import one_of_many
from lmc.config import Config
from lmc.errors import UserError

if TYPE_CHECKING:
    from lmc.data.loader import Data
    from lmc.weights.source import Source

log = logging.getLogger(__name__)

POINTLESS = {
    "data.tokenizer": "a model is scored with its own tokenizer",
    "data.special_tokens": "a model is scored with its own tokenizer",
    "data.shuffle": "every target is scored once, in any order",
    "compute.remat": "there is no backward pass",
}


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("lmc eval", description="Score a model. Data options go on top of the run's own.")
    parser.add_argument("model", metavar="MODEL", help="a run folder, a Hugging Face folder or a hub name")
    parser.add_argument("--checkpoint", metavar="best|last|STEP", help="the same as MODEL@best, @last or @STEP")
    parser.add_argument("--split", choices=["valid", "test"], help="default valid, or all of a new file")
    parser.add_argument("--no-adapter", action="store_true", help="score an adapter's base alone")
    parser.add_argument("--base", metavar="PATH", help="where an adapter's base is now, if it has moved")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    args, overrides = parse_with_options(parser, argv, ("data", "mesh", "compute", "hosts"))
    for name in sorted(POINTLESS.keys() & overrides.keys()):
        raise UserError(f"{name} does not apply to lmc eval: {POINTLESS[name]}.")
    hosts = Config().replace({name: value for name, value in overrides.items() if name.startswith("hosts.")}).hosts
    tune()
    with one_of_many(hosts) as leader:
        result = _score(args, overrides)
        if leader and args.json:
            finite = {
                name: None for name, value in result.items() if isinstance(value, float) and not math.isfinite(value)
            }
            print(json.dumps(result | finite))
        elif leader:
            for name, value in result.items():
                if value is not None:
                    print(f"{name:14}{value:.6g}" if isinstance(value, float) else f"{name:14}{value}")
    return 0


def _score(args: argparse.Namespace, overrides: dict[str, Any]) -> dict[str, Any]:
    from lmc.inference.perplexity import eval_batch_size, evaluate
    from lmc.ops.kernels import choose_kernels
    from lmc.parallel.hosts import leader_first
    from lmc.parallel.mesh import build_mesh, check_mesh
    from lmc.weights.base import load_model, open_model
    from lmc.weights.run_source import is_run, parse_ref

    ref = args.model
    if args.checkpoint:
        if not is_run(ref) or parse_ref(ref)[1] not in (None, args.checkpoint):
            raise UserError(f"--checkpoint chooses within a run folder, and {ref} is not just a run folder.")
        ref = f"{parse_ref(ref)[0].path}@{args.checkpoint}"
    source = leader_first(lambda: open_model(ref, base=args.base, adapter=not args.no_adapter))
    config = _config(source, overrides)
    mesh = build_mesh(config.mesh)
    rows = eval_batch_size(config, mesh)
    config = config.replace({"data.batch_size": rows, "data.eval_batch_size": None})
    check_mesh(config, mesh)
    data, split = leader_first(lambda: _open_data(config, source, args.split))

    model, params = load_model(source, mesh, choose_kernels(config, mesh))
    score = evaluate(model, params, data, "valid" if split == "all" else split, mesh, rows)
    if not score.tokens:
        raise UserError(f"{config.data.path} has no targets to score in its {split} split.")
    numbers = {name: value for name, value in score._asdict().items() if name != "whole"}
    return {"step": source.step, "split": split, **numbers, "vocab_size": source.model.vocab_size}


def _config(source: "Source", overrides: dict[str, Any]) -> Config:
    """The model, and its run's data and dtype, under the options given. The mesh and kernels are this machine's."""
    if run := source.config:
        own = {f"data.{name}": value for name, value in run.data.flat(given=True).items()}
        own |= {"compute.dtype": run.compute.dtype, "compute.frozen_dtype": run.compute.frozen_dtype}
        own |= {"data.length": run.data.eval_length or run.data.length, "data.eval_length": None}
        own |= {"data.batch_size": run.data.eval_batch_size or run.data.batch_size // run.optim.accumulate}
        own |= {"data.eval_batch_size": None, "data.special_tokens": ()}  # the tokenizer has those that the model has
    else:
        if not overrides.keys() & {"data.path", "data.dataset"}:
            raise UserError(f"{source.name} is not a run, so it has no data of its own. Give --data-path.")
        length = min(source.model.max_positions or 1024, 1024)
        own = {"data.dataset": "text", "data.length": length, "data.batch_size": 1}
    config = Config(model=source.model, init=Config().init.replace({"base": source.name})).replace(own | overrides)
    config = config.replace({"data.length": config.data.eval_length or config.data.length})
    if source.model.positions == "learned" and config.data.row_length > (known := source.model.max_positions or 0):
        raise UserError(
            f"Rows of {config.data.row_length} tokens are too long for a model that learned {known} positions. "
            "Lower data.eval_length or data.context."
        )
    return config


def _open_data(config: Config, source: "Source", split: str | None) -> tuple["Data", str]:
    """The data and the name of the part to score: "all" for a file that the run did not train on."""
    from lmc.data.loader import open_data

    path = config.data.path
    one_file = os.path.isfile(os.path.expanduser(path))
    if one_file and not split and not _trained_on(config, source):
        log.info("Scoring all of %s.", path)
        return open_data(config.data, 0, source.tokenizer, splits=["valid"], whole_file=True), "all"
    split = split or "valid"
    data = open_data(config.data, 0, source.tokenizer, splits=[split])
    log.info("Scoring the %s of %s.", "held-out last tenth" if one_file else f"{split} split", path)
    return data, split


def _trained_on(config: Config, source: "Source") -> bool:
    """Whether `data.path` is the run's own file, under its old name or a new one."""
    from lmc.data.loader import open_data
    from lmc.weights.run_source import choose_checkpoint, parse_ref

    if not (run := source.config):
        return False
    path = os.path.realpath(os.path.expanduser(config.data.path))
    if path in (os.path.realpath(own) for _, own, _ in run.data.sources):
        return True
    try:
        fingerprint = open_data(run.data.replace({"path": path, "mixture": ()}), run.seed, source.tokenizer).fingerprint
    except UserError:  # the run could not have trained on it
        return False
    return fingerprint == choose_checkpoint(*parse_ref(source.name)).notes.get("data")
