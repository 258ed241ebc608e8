"""What `lmc merge` does: align models, combine them, score the result and write it as a run."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from lmc.config import Config
from lmc.connectivity import merge_methods
from lmc.connectivity.alignment.align import align
from lmc.connectivity.alignment.plan import AlignmentPlan, make_plan
from lmc.connectivity.compared_models import ComparedModels
from lmc.connectivity.measurement import mean_loss
from lmc.connectivity.merging.options import ADDING, RANDOM, Merge
from lmc.connectivity.merging.routers import fit_routers, routers_of
from lmc.connectivity.merging.streaming import OnDemand, Spilled
from lmc.connectivity.options import Alignment
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import specs
from lmc.symmetry.slots import Weights
from lmc.weights.run_folder import RunFolder, write_run
from lmc.weights.source import Source
from lmc.weights.storage import locate

log = logging.getLogger(__name__)

KEPT = ("seed", "data.", "answers.", "compute.dtype", "compute.frozen_dtype")
ByName = dict[str, list[float]]  # a number for each model but the base


def merge(
    refs: Sequence[str | Source], overrides: Mapping[str, Any], how: Merge, out: str, split: str, batches: int | None
) -> dict[str, Any]:
    """Write the run `out`, and return its loss and its parents'. A method's base is the last of `refs`."""
    _check_free(out)
    path = os.path.expanduser(overrides.get("data.path") or "")
    if os.path.exists(path):
        overrides = {**overrides, "data.path": os.path.abspath(path)}  # the new run remembers it
    models = ComparedModels(refs, overrides, split, batches)
    _check_adapters(models)

    plan, merged, routers = _merged(models, how, out)
    model, first = plan.path_model, models.sources[0]
    losses = [mean_loss(models.model, models.weights(index), models.batches) for index in range(len(refs))]
    loss = mean_loss(model, merged, models.batches)
    if not loss <= max(losses):
        advice = "Try a lower --scale." if how.needs_base else "lmc connect shows the barrier between two of them."
        log.warning("The merged model is worse than each parent. %s", advice)
    if routers and routers["loss_after"] > routers["loss_before"]:
        log.warning("Fitting the routers raised the loss. Without --fit-routers it is %.4f.", routers["loss_before"])
    if model.config.positions != first.model.positions:
        log.info("The sinusoids are now a table of %d learned positions.", model.config.max_positions)

    if first.names:  # an adapter also keeps what moved in its base, such as the frozen bias of a kernel that it trained
        frozen = {name: array for name, array in models.weights(0).items() if name not in first.names}
        merged = {name: x for name, x in merged.items() if name not in frozen or not np.array_equal(x, frozen[name])}
    write_run(out, _config(models, model), first.tokenizer, jax.device_put(merged), first)

    scored = [{"model": ref, "loss": loss} for ref, loss in zip(models.refs, losses, strict=True)]
    base = scored.pop() if how.needs_base else None
    weights = [list(gradient) if len(gradient) > 1 else gradient[0] for gradient in how.weights.default]
    parents = [parent | {"weight": weight} for parent, weight in zip(scored, weights, strict=True)]
    aligned_by = how.alignment.method if how.alignment else "none"
    result = {"out": out, "method": how.method, "align": aligned_by, "loss": loss, "parents": parents, "base": base}
    return result | {"split": split, "tokens": models.tokens, "routers": routers} | plan.report()


def _check_free(out: str) -> None:
    """Refuse now what `write_run` would refuse after the work."""
    if os.path.isfile(os.path.expanduser(out)):
        raise UserError(f"{out} is a file. Give --out a folder.")
    with RunFolder(out) as folder:
        if folder.config_file.exists():
            raise UserError(f"{folder.path} already holds a run. Give --out another folder.")


def _check_adapters(models: ComparedModels) -> None:
    first = models.sources[0]
    for ref, source in zip(models.refs, models.sources, strict=True):
        if first.base and source.base and not (source.base.is_same(first.base) and source.names == first.names):
            raise UserError(
                f"The adapters {models.refs[0]} and {ref} differ in their base, or in which of its weights they train. "
                "Fold each into its base with lmc export --merge, and merge those."
            )


def _merged(models: ComparedModels, how: Merge, out: str) -> tuple[AlignmentPlan, Weights, dict[str, Any] | None]:
    """The plan, the weights of its `path_model`, and the report on their routers. A base comes first in `runs`."""
    parents = range(len(how.weights.default))
    runs: Sequence[Weights] = OnDemand(models.weights, [len(parents), *parents] if how.needs_base else parents)
    plan = AlignmentPlan(models.model, models.model, [], [], Alignment(parameterization=how.parameterization))
    if how.alignment:
        plan = make_plan(models.model, runs, how.alignment, models.config.data.eval_row_length)
    names, layers = specs(plan.model), plan.model.config.layers
    weights, densities = how.weights.by_name(names, layers), how.densities.by_name(names, layers)
    shares = [] if how.method in ADDING else _mean_shares(weights, models.refs)
    voices = _router_shares(weights, plan.model) if how.fit_routers else None

    if how.alignment:
        spill = partial(Spilled, locate(out))
        aligned = align(plan, runs, models.training, models.batches[0], () if how.needs_base else shares, spill)
        runs, plan = aligned.weights, aligned.plan
    if plan.products:
        runs = list(runs)
        plan.check_products(runs, models.batches[0])
    merged = plan.mix(runs, shares) if plan.products else _combine(runs, how, weights, densities)
    if not voices:
        return plan, merged, None
    tuned = plan.model, runs[1:] if how.needs_base else runs
    return plan, *fit_routers((plan.path_model, merged), tuned, voices, models.training, how.seed, models.batches)


def _mean_shares(weights: ByName, refs: Sequence[str]) -> list[float]:
    """How much of the result each model is, over all arrays."""
    for name, row in weights.items():
        if not any(row):
            raise UserError(f"Every model has a weight of 0 in {name}. At least one must be above 0.")
    shares = np.mean([np.divide(row, sum(row)) for row in weights.values()], 0).tolist()
    if 0 in shares:
        raise UserError(f"{refs[shares.index(0)]} has a weight of 0 in every array. Leave it out, or raise that.")
    return shares


def _router_shares(weights: ByName, model: Decoder) -> ByName:
    """A model that is subtracted has no say in routing."""
    shares = {name: [max(weight, 0.0) for weight in weights[name]] for name in routers_of(model)}
    for name, row in shares.items():
        if not any(row):
            raise UserError(f"--fit-routers has no model to follow: none has a weight above 0 in {name}.")
    return shares


def _combine(runs: Sequence[Weights], how: Merge, weights: ByName, densities: ByName) -> Weights:
    if how.method == "average":
        return merge_methods.average(runs, weights)
    if how.method == "slerp":
        return merge_methods.slerp(runs[0], runs[1], weights)
    if how.method == "task":
        return merge_methods.task_arithmetic(runs[0], runs[1:], weights, how.scale)
    thin = merge_methods.keep_largest(densities)
    if how.method in RANDOM:
        thin = merge_methods.keep_random(densities, how.seed)
    combine = merge_methods.task_arithmetic if how.method == "dare" else merge_methods.ties
    return combine(runs[0], runs[1:], weights, how.scale, thin)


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
