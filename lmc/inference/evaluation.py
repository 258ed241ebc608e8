"""What `lmc eval` does: choosing a saved model's data, loading it, and scoring its loss and its answers."""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from etils import epath
from jax.sharding import Mesh

from lmc.config import Config
from lmc.data.opened import Data
from lmc.errors import UserError
from lmc.inference.answers import AnswerEvaluator
from lmc.inference.perplexity import eval_batch_size, evaluate
from lmc.inference.scored_data import open_scored
from lmc.model.decoder import Decoder, shared_decoder
from lmc.model.kernels import choose_kernels
from lmc.model.parameters import Params
from lmc.objectives import chosen_objective
from lmc.ops.kernel_cases import Usage
from lmc.parallel.hosts import leader_first, together
from lmc.parallel.mesh import build_mesh, check_mesh
from lmc.weights.frozen_models import check_teacher, has_reference, read_reference, reopen_teacher, with_teachers_model
from lmc.weights.loading import abstract_params, load_model, open_together
from lmc.weights.run_source import choose_checkpoint, is_run, parse_ref
from lmc.weights.source import BaseRef, Source

log = logging.getLogger(__name__)

DATA, QUESTIONS = {"data.path", "data.dataset"}, {"answers.path"}
INAPPLICABLE = {
    "data.tokenizer": "a model is scored with its own tokenizer",
    "data.special_tokens": "a model is scored with its own tokenizer",
    "data.shuffle": "every target is scored once, in any order",
    "answers.best": "there is one checkpoint, and no best to choose",
    "compute.remat": "there is no backward pass",
}


def score_model(source: Source, overrides: Mapping[str, Any], split: str | None = None) -> dict[str, Any]:
    """The model's scores. `overrides` are data, objective, answers, mesh and compute options. All hosts call this."""
    config = scoring_config(source, overrides)
    objective, mesh = chosen_objective(config.objective), build_mesh(config.mesh)
    rows, dtype = eval_batch_size(config, mesh), config.compute.chosen_dtype(mesh.devices.flat[0].platform != "cpu")
    config = config.replace({"data.batch_size": rows, "data.eval_batch_size": None, "compute.dtype": dtype})
    check_mesh(config, mesh)
    only_answers = not split and overrides.keys() & QUESTIONS and not overrides.keys() & DATA
    opened = partial(open_scored, config, source, split, objective.pairs)
    data, part, held_out = (None, "", None) if only_answers else leader_first(opened)
    scored = "valid" if part == "all" else part
    asked = any(name.startswith("answers.") for name in overrides) or (data and data.records(scored))
    answers = AnswerEvaluator(config, source.tokenizer, data, scored) if config.answers.on and asked else None

    usage = Usage(rows, config.data.row_length, training=False)
    if data:
        usage = replace(usage, slots=data.slots(scored), segments=partial(_first_segments, data, scored, usage))
    model, params = load_model(source, mesh, choose_kernels(config, mesh, usage))
    model = shared_decoder(model.config, model.adapter, model.compute)
    result: dict[str, Any] = {"step": source.step}
    if data:
        teacher, beside = None, {}
        if "reference" in objective.frozen:
            beside["reference"] = _reference(source, model, mesh)
        if config.objective.teacher:
            teacher, beside["teacher"] = _teacher(config, source, mesh, usage)
        score = evaluate(model, params, data, scored, mesh, rows, objective, teacher=teacher, beside=beside)
        if not score.tokens:
            raise UserError(f"{config.data.path} has no targets to score in its {part} split.")
        numbers = {name: value for name, value in score._asdict().items() if name != "capped"}
        result |= {"split": part, "held_out": held_out, "objective": config.objective.name, **numbers}
        for name, further in data.valid_sets.items():
            own = evaluate(
                model, params, data, further, mesh, rows, objective, teacher=teacher, beside=beside
            )._asdict()
            result |= {f"eval_{number}/{name}": own[number] for number in ("loss", "ppl", "bits_per_byte", "tokens")}
        result["vocab_size"] = source.model.vocab_size
    if answers:
        folder = config.answers.dir
        file = epath.Path(folder).expanduser() / f"eval-step-{source.step or 0}.jsonl" if folder else None
        result |= answers.run(model, params, mesh, file)
    return result


def _reference(source: Source, model: Decoder, mesh: Mesh) -> Params:
    """The weights in which the model's reference differs from it."""
    if is_run(source.name) and has_reference(folder := parse_ref(source.name)[0]):
        return read_reference(folder, abstract_params(model, mesh))
    log.info("%s keeps no reference, so it is its own, as in the first step of a run.", source.name)
    return {}


def _teacher(config: Config, source: Source, mesh: Mesh, usage: Usage) -> tuple[Decoder, Params]:
    """The run's own teacher as the run keeps it, or else the one that is named."""
    name = str(config.objective.teacher)
    folder, step = parse_ref(source.name) if is_run(source.name) else (None, None)
    noted = choose_checkpoint(folder, step).notes.get("teacher") if folder else None
    if folder and noted and name == folder.config().objective.teacher:
        teacher = together(partial(reopen_teacher, folder, BaseRef(**noted | {"name": name})))
    else:
        teacher = open_together(name)
    check_teacher(config, source.tokenizer, teacher, mesh)
    model, params = load_model(teacher, mesh, choose_kernels(with_teachers_model(config, teacher), mesh, usage))
    return shared_decoder(model.config, model.adapter, model.compute), params


def _first_segments(data: Data, split: str, usage: Usage) -> np.ndarray:
    first = next(data.eval_batches(split, usage.rows, range(usage.rows)), None)
    return np.ones((1, usage.length), np.int32) if first is None else np.asarray(first.segments)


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
