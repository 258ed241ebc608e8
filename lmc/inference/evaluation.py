"""What `lmc eval` does: loading a saved model, and scoring its loss and its answers."""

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
from lmc.inference.scoring_config import DATA, QUESTIONS, scoring_config
from lmc.model.decoder import Decoder
from lmc.model.kernels import choose_kernels
from lmc.model.parameters import Params
from lmc.objectives import chosen_objective
from lmc.ops.kernel_cases import Usage
from lmc.parallel.hosts import leader_first, together
from lmc.parallel.mesh import build_mesh, check_mesh
from lmc.weights.frozen_models import check_teacher, has_reference, read_reference, reopen_teacher, with_teachers_model
from lmc.weights.loading import abstract_params, load_weights
from lmc.weights.opening import open_together
from lmc.weights.run_source import choose_checkpoint, is_run, parse_ref
from lmc.weights.source import BaseRef, Source

log = logging.getLogger(__name__)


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
    model, params = load_weights(source, mesh, choose_kernels(config, mesh, usage))
    result: dict[str, Any] = {"step": source.step}
    if data:
        teacher, beside = None, {}
        if "reference" in objective.frozen:
            beside["reference"] = _reference(source, model, mesh)
        if config.objective.teacher:
            teacher, beside["teacher"] = _teacher(config, source, mesh, usage)

        def scores(split: str) -> dict[str, Any]:
            return evaluate(model, params, data, split, mesh, rows, objective, teacher=teacher, beside=beside)._asdict()

        numbers = scores(scored)
        if not numbers["tokens"]:
            raise UserError(f"{config.data.path} has no targets to score in its {part} split.")
        del numbers["capped"]
        result |= {"split": part, "held_out": held_out, "objective": config.objective.name, **numbers}
        for name, further in data.valid_sets.items():
            own = scores(further)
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
    return load_weights(teacher, mesh, choose_kernels(with_teachers_model(config, teacher), mesh, usage))


def _first_segments(data: Data, split: str, usage: Usage) -> np.ndarray:
    first = next(data.eval_batches(split, usage.rows, range(usage.rows)), None)
    return np.ones((1, usage.length), np.int32) if first is None else np.asarray(first.segments)
