"""Aligning models to the first of them, and checking that each still computes what it did."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from lmc.batch import Batch
from lmc.connectivity.alignment.matching import match, restore_lengths
from lmc.connectivity.alignment.plan import AlignmentPlan
from lmc.connectivity.alignment.refinement import refine
from lmc.connectivity.measurement import capture, check_unchanged, first_tokens, mean_loss
from lmc.connectivity.merge_methods import average
from lmc.errors import RunError
from lmc.symmetry.slots import Weights

log = logging.getLogger(__name__)

Training = Callable[[int], AbstractContextManager[Iterator[Batch]]]  # opens training batches, given a seed
Store = Callable[[Iterable[Weights]], MutableSequence[Weights]]
CAPTURED_TOKENS = 4096
RESERVED_TOKENS = 2048  # of the training split, on which `learned` chooses its start and its best step
ROUNDS = 2  # in which each of three or more models is matched to the mean of the others


class Aligned(NamedTuple):
    weights: Sequence[Weights]  # for `plan.model`
    change: float  # in any model's outputs, in nats
    seconds: float  # spent on folding and fitting
    plan: AlignmentPlan  # as it was carried out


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
        return Aligned(runs, 0.0, 0.0, plan)
    start = time.monotonic()
    models = _fit(plan, runs, training, shares, store)
    seconds = time.monotonic() - start
    pairs = zip(runs, models, strict=True)
    try:
        change = max(check_unchanged((plan.stored, old), (plan.model, new), check) for old, new in pairs)
    except RunError:
        if "norm-scales" not in plan.kinds or plan.options.symmetries:
            raise
        # Only they are inexact, and by how much depends on the activations, so the weights alone cannot tell.
        del models, pairs
        return align(plan.without_norm_scales(), runs, training, check, shares, store)
    log.info("Aligned %s in %.1f s. Outputs moved by %.1e nats.", ", ".join(plan.kinds), seconds, change)
    return Aligned(models, change, seconds, plan)


def _fit(
    plan: AlignmentPlan, runs: Sequence[Weights], training: Training, shares: Sequence[float], store: Store
) -> Sequence[Weights]:
    options, models = plan.options, store(map(plan.fold, runs))

    def others(index: int) -> Weights:
        return average(models, [0 if i == index else x for i, x in enumerate(shares)]) if shares else models[0]

    with nullcontext(iter(())) if options.method == "weights" else training(options.seed) as batches:
        sample = [] if options.method == "weights" else first_tokens(batches, CAPTURED_TOKENS)
        reserved = first_tokens(batches, RESERVED_TOKENS) if options.method == "learned" else []
        for index in range(1, len(models)):
            models[index] = _match(plan, models[0], models[index], sample, reserved)
        if shares and len(models) > 2:
            for index in [*range(1, len(models))] * ROUNDS:
                models[index] = _match(plan, others(index), models[index], sample, reserved)
        if options.method == "learned":
            for index in range(1, len(models)):
                log.info("Refining for %d steps.", options.steps)
                share = shares[index] / sum(shares) if shares else None
                models[index] = refine(plan, others(index), models[index], batches, reserved, share)
        elif len(models) == 2:
            models[1] = restore_lengths(plan.symmetries, models[0], models[1])
    return models


def _match(plan: AlignmentPlan, a: Weights, b: Weights, sample: Sequence[Batch], reserved: Sequence[Batch]) -> Weights:
    """By activations if there is a `sample`, unless weights do better on the `reserved` batches."""
    if not sample:
        return match(plan.matched, a, b)
    seen = match(plan.matched, *(weights | capture(plan.model, weights, plan.matched, sample) for weights in (a, b)))
    by_activations = {name: seen[name] for name in b}
    if not reserved:
        return by_activations
    del seen
    starts = match(plan.matched, a, b), by_activations
    return min(starts, key=lambda start: mean_loss(plan.path_model, plan.mix([a, start], [1, 1]), reserved))
