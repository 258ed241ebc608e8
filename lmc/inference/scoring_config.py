"""The options under which a saved model is scored: its run's own, beneath those that are given."""

import itertools
from collections.abc import Mapping
from typing import Any

from lmc.config import Config
from lmc.errors import UserError
from lmc.objectives import chosen_objective
from lmc.weights.source import Source

DATA, QUESTIONS = {"data.path", "data.dataset"}, {"answers.path"}
INAPPLICABLE = {
    "data.tokenizer": "a model is scored with its own tokenizer",
    "data.special_tokens": "a model is scored with its own tokenizer",
    "data.shuffle": "every target is scored once, in any order",
    "answers.best": "there is one checkpoint, and no best to choose",
    "compute.remat": "there is no backward pass",
}


def scoring_config(source: Source, overrides: Mapping[str, Any]) -> Config:
    """The model, and its run's data and dtype, under the options given. The mesh and kernels are this machine's."""
    for name, start in itertools.product(sorted(overrides), INAPPLICABLE):
        if name.startswith(start):
            raise UserError(f"{name} does not apply to evaluation: {INAPPLICABLE[start]}.")
    if run := source.config:
        own = {f"data.{name}": value for name, value in run.data.flat(given=True).items()}
        own |= {"compute.dtype": run.compute.dtype, "compute.frozen_dtype": run.compute.frozen_dtype}
        own |= {"data.length": run.data.eval_length or run.data.length, "data.eval_length": None}
        own |= {"data.batch_size": run.data.eval_batch_size or run.microbatch_rows()}
        own |= {"data.eval_batch_size": None, "data.special_tokens": ()}  # the tokenizer has those that the model has
        if overrides.get("objective.name", run.objective.name) == run.objective.name:
            own |= {f"objective.{name}": value for name, value in run.objective.flat().items()}
        if overrides.keys() & {*DATA, "data.mixture"}:
            own["data.valid"] = ()
        own |= _run_answers(run, overrides) | ({"data.path": ""} if overrides.get("data.mixture") else {})
    else:
        if not overrides.keys() & (DATA | QUESTIONS):
            raise UserError(f"{source.name} is not a run, so it has no data of its own. Give --data-path.")
        length = min(source.model.max_positions or 1024, 1024)
        own = {f"data.{name}": value for name, value in source.prompting.items()}  # an export's layout of records
        own = {"data.length": length} | own | {"data.dataset": "text", "data.batch_size": 1}
    init = Config().init.replace({"base": source.name})  # without it, the default rows may be too long for the model
    config = Config(model=source.model, init=init).replace(own | dict(overrides))
    config = config.replace({"data.length": config.data.eval_length or config.data.length})
    as_trained = run and run.objective.name == config.objective.name
    if not (as_trained or "data.length" in overrides or config.data.eval_length):
        config = _with_room_for_pairs(config)
    if source.model.positions == "learned" and config.data.row_length > (known := source.model.max_positions or 0):
        raise UserError(
            f"Rows of {config.data.row_length} tokens are too long for a model that learned {known} positions. "
            "Lower data.eval_length or data.context."
        )
    return config


def _run_answers(run: Config, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """How the run scored its answers, but uncapped, and without whatever belongs to questions that are replaced."""
    own = {name: value for name, value in run.answers.flat(given=True).items() if name not in ("best", "dir", "limit")}
    if overrides.keys() & QUESTIONS or overrides.get("answers.scores") in ([], ()):
        return {}
    if overrides.keys() & DATA and run.answers.path:
        return {}
    own["scores"] = run.answers.chosen
    return {f"answers.{name}": value for name, value in own.items()}


def _with_room_for_pairs(config: Config) -> Config:
    """A length that was meant for one text becomes that of each side."""
    if not chosen_objective(config.objective).pairs:
        return config
    length, model = 2 * config.data.length, config.model
    most = model.max_positions if model.positions == "learned" else None
    return config.replace({"data.length": min(length, most or length)})
