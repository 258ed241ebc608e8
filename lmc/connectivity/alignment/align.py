"""Aligning models to the first of them, and checking that each still computes what it did."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from lmc.batch import Batch
from lmc.connectivity.alignment.matching import match
from lmc.connectivity.alignment.plan import AlignmentPlan
from lmc.connectivity.alignment.refinement import refine
from lmc.connectivity.measurement import capture, check_unchanged
from lmc.connectivity.merge_methods import average
from lmc.symmetry.slots import Weights

log = logging.getLogger(__name__)

Training = Callable[[int], AbstractContextManager[Iterator[Batch]]]  # opens training batches, given a seed
Store = Callable[[Iterable[Weights]], MutableSequence[Weights]]
CAPTURED_TOKENS = 4096
ROUNDS = 2  # in which each of three or more models is matched to the mean of the others


class Aligned(NamedTuple):
    weights: Sequence[Weights]  # for `plan.model`
    change: float  # in any model's outputs, in nats
    seconds: float  # spent on folding and fitting


def align(
    plan: AlignmentPlan,
    runs: Sequence[Weights],
    training: Training,
    check: Batch,
    shares: Sequence[float] = (),
    store: Store = list,
) -> Aligned:
    """Fit each model to the first, and then, if they are to be averaged with `shares`, to the mean of the others.

    Models are taken from `runs` and from the `store` one at a time, so both may lie on a disk.
    """
    for part in plan.unaligned:
        log.warning("Not aligned: %s.", part)
    for limit in plan.left_alone:
        log.info("Left alone: %s.", limit)
    if not plan.symmetries:
        log.info("There is nothing to align: no part that differs has a symmetry among those chosen.")
        return Aligned(runs, 0.0, 0.0)
    options, start = plan.options, time.monotonic()
    models = store(map(plan.fold, runs))

    def others(index: int) -> tuple[Weights, float]:
        if not shares:
            return models[0], 0.5
        rest = [0 if number == index else share for number, share in enumerate(shares)]
        return average(models, rest), shares[index] / sum(shares)

    with nullcontext(iter(())) if options.method == "weights" else training(options.seed) as batches:
        sample = _sample(batches) if options.method == "activations" else []
        for index in range(1, len(models)):
            models[index] = _match(plan, models[0], models[index], sample)
        if shares and len(models) > 2:
            for index in [*range(1, len(models))] * ROUNDS:
                models[index] = _match(plan, others(index)[0], models[index], sample)
        if options.method == "learned":
            for index in range(1, len(models)):
                rest, share = others(index)
                log.info("Refining for %d steps.", options.steps)
                models[index] = refine(plan, rest, models[index], batches, share)
    seconds = time.monotonic() - start
    pairs = zip(runs, models, strict=True)
    change = max(check_unchanged((plan.stored, old), (plan.model, new), check) for old, new in pairs)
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
