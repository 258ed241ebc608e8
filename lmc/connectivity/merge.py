"""What `lmc merge` does: align models, combine them, score the result and write it as a run."""

import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lmc.config import Config
from lmc.connectivity import merge_methods
from lmc.connectivity.alignment.align import align
from lmc.connectivity.alignment.plan import AlignmentPlan, make_plan
from lmc.connectivity.compared_models import ComparedModels
from lmc.connectivity.measurement import mean_loss
from lmc.connectivity.options import Alignment, Merge
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.symmetry.slots import Weights
from lmc.weights.run_folder import write_run

log = logging.getLogger(__name__)

KEPT = ("seed", "data.", "answers.", "compute.dtype", "compute.frozen_dtype")


def merge(models: ComparedModels, how: Merge, options: Alignment | None, out: str) -> dict[str, Any]:
    """Write the run `out`, and return its loss and its parents'. A method's base is the last of `models`."""
    first = models.sources[0]
    for ref, source in zip(models.refs, models.sources, strict=True):
        if first.base and source.base and not (source.base.is_same(first.base) and source.names == first.names):
            raise UserError(
                f"The adapters {models.refs[0]} and {ref} differ in their base, or in which of its weights they train. "
                "Fold each into its base with lmc export --merge, and merge those."
            )
    runs = [models.weights(index) for index in range(len(models.refs))]
    losses = [mean_loss(models.model, run, models.batches) for run in runs]
    frozen = {name: array for name, array in runs[0].items() if first.names and name not in first.names}
    if how.needs_base:
        runs.insert(0, runs.pop())
    plan = AlignmentPlan(models.model, models.model, [], [], Alignment())
    if options:
        plan = make_plan(models.model, runs, options, models.config.data.eval_row_length)
        runs = align(plan, runs, models.training, models.batches[0], () if how.needs_base else how.weights).weights
    model, merged = plan.model, _combine(runs, how)
    loss = mean_loss(model, merged, models.batches)
    if not loss <= max(losses):
        log.warning("The merged model is worse than each parent. lmc connect shows the barrier between two of them.")
    if model.config.positions != first.model.positions:
        log.info("The sinusoids are now a table of %d learned positions.", model.config.max_positions)

    # An adapter also keeps what alignment moved in its base, such as the frozen bias of a kernel that it trained.
    own = {name: x for name, x in merged.items() if name not in frozen or not np.array_equal(x, frozen[name])}
    write_run(out, _config(models, model), first.tokenizer, jax.device_put(own), first)
    scored = [{"model": ref, "loss": loss} for ref, loss in zip(models.refs, losses, strict=True)]
    base = scored.pop() if how.needs_base else None
    parents = [parent | {"weight": weight} for parent, weight in zip(scored, how.weights, strict=True)]
    result = {"out": out, "method": how.method, "align": options.method if options else "none", "loss": loss}
    return result | {"parents": parents, "base": base, "split": models.split, "tokens": models.tokens} | plan.report()


def _combine(runs: Sequence[Weights], how: Merge) -> Weights:
    if how.method == "average":
        return merge_methods.average(runs, how.weights)
    if how.method == "slerp":
        return merge_methods.slerp(runs[0], runs[1], how.weights[1] / sum(how.weights))
    if how.method == "task":
        return merge_methods.task_arithmetic(runs[0], runs[1:], [how.scale * weight for weight in how.weights])
    return merge_methods.ties(runs[0], runs[1:], how.weights, how.density, how.scale)


def _config(models: ComparedModels, model: Decoder) -> Config:
    """The first parent's data, for `lmc eval`, and nothing of how it was trained or where it started."""
    first = models.sources[0]
    run = first.config or models.config
    options = {name: value for name, value in run.flat(given=True).items() if name.startswith(KEPT)}
    options |= {f"model.{name}": value for name, value in model.config.flat().items()}
    if (models.config.data.path, models.config.data.dataset) != (run.data.path, run.data.dataset):
        options |= {f"data.{name}": value for name, value in models.config.data.flat().items()}
    if first.base:
        options |= {f"adapter.{name}": value for name, value in first.adapter.flat().items() if name != "output"}
        options |= {"init.base": first.base.name, "optim.train": run.optim.train}
    return Config().replace(options)
