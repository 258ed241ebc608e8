"""Aligning models to the first of them, and checking that each still computes what it did."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from lmc.batch import Batch
from lmc.connectivity.alignment.matching import match
from lmc.connectivity.alignment.plan import AlignmentPlan
from lmc.connectivity.alignment.refinement import refine
from lmc.connectivity.measurement import capture, check_unchanged
from lmc.connectivity.merge_methods import weighted_sum
from lmc.connectivity.options import Alignment
from lmc.symmetry.slots import Weights

log = logging.getLogger(__name__)

CAPTURED_TOKENS = 4096
ROUNDS = 2  # in which each of three or more models is matched to the mean of the others


class Aligned(NamedTuple):
    weights: list[Weights]  # for `plan.model`
    change: float  # in any model's outputs, in nats
    seconds: float  # spent on folding and fitting


def align(
    plan: AlignmentPlan,
    runs: Sequence[Weights],
    options: Alignment,
    training: Callable[[int], AbstractContextManager[Iterator[Batch]]],
    check: Batch,
    shares: Sequence[float] | None = None,
) -> Aligned:
    """With `shares`, the models are bound for that average and are fitted to it; otherwise each is, to the first."""
    for part in plan.unaligned:
        log.warning("Not aligned: %s.", part)
    if not plan.symmetries:
        log.info("There is nothing to align: no part that differs has a symmetry among those chosen.")
        return Aligned(list(runs), 0.0, 0.0)
    start, models = time.monotonic(), [plan.fold(run) for run in runs]

    def others(index: int) -> tuple[Weights, float]:
        if shares is None:
            return models[0], 0.5
        rest = [number for number in range(len(models)) if number != index]
        return weighted_sum([models[i] for i in rest], [shares[i] for i in rest]), shares[index] / sum(shares)

    with nullcontext(iter(())) if options.method == "weights" else training(options.seed) as batches:
        sample = _sample(batches) if options.method == "activations" else []
        for index in range(1, len(models)):
            models[index] = _match(plan, models[0], models[index], sample)
        for index in [*range(1, len(models))] * (ROUNDS if shares and len(models) > 2 else 0):
            models[index] = _match(plan, others(index)[0], models[index], sample)
        for index in range(1, len(models)) if options.method == "learned" else ():
            rest, share = others(index)
            log.info("Refining for %d steps.", options.steps)
            models[index] = refine(plan.model, plan.symmetries, rest, models[index], batches, options, share)
    seconds = time.monotonic() - start
    change = max(
        check_unchanged((plan.stored, old), (plan.model, new), check) for old, new in zip(runs, models, strict=True)
    )
    log.info("Aligned %s in %.1f s. Outputs moved by %.1e nats.", ", ".join(plan.kinds), seconds, change)
    return Aligned(models, change, seconds)


def _sample(batches: Iterator[Batch]) -> list[Batch]:
    sample: list[Batch] = []
    while sum((batch.segments > 0).sum() for batch in sample) < CAPTURED_TOKENS:
        sample.append(next(batches))
    return sample


def _match(plan: AlignmentPlan, a: Weights, b: Weights, sample: Sequence[Batch]) -> Weights:
    names = list(b)
    if sample:
        a, b = (weights | capture(plan.model, weights, plan.symmetries, sample) for weights in (a, b))
    matched = match(plan.symmetries, a, b)
    return {name: matched[name] for name in names}
