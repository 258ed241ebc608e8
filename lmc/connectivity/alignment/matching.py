"""Weight matching, and activation matching, which is the same with captured activations among the weights."""

import logging
import time
from collections.abc import Sequence

import numpy as np

from lmc.symmetry.groups import Array, Gains, Order, Orthogonal, Signs
from lmc.symmetry.slots import Symmetry, Weights, is_activation

log = logging.getLogger(__name__)

SLOW_SECONDS = 5  # longer sweeps are reported
MAX_SWEEPS = 12
ENOUGH = 0.005  # a sweep that shortens the squared distance by a smaller share is the last


def match(symmetries: Sequence[Symmetry], a: Weights, b: Weights) -> Weights:
    """B, moved close to A by fitting each symmetry in turn.

    Parts affect one another only through a shared space, the residual stream or a latent. Its first fit rests on the
    arrays that nothing else moves; later sweeps bring in the parts, as those line up.
    """
    signed = any(isinstance(symmetry.group, Signs) and symmetry.anchors for symmetry in symmetries)
    repeat = any(symmetry.anchors for symmetry in symmetries) and not _captured(a)
    best, nearest = b, np.inf
    for sweep in range(MAX_SWEEPS if repeat else 1):
        start = time.monotonic()
        for symmetry in symmetries:
            element = _fit_shared(symmetry, a, b, sweep == 0, signed) if symmetry.anchors else fit(symmetry, a, b)
            b = symmetry.apply(b, element)
        now = distance(a, b)
        if (seconds := time.monotonic() - start) > SLOW_SECONDS:
            log.info("Sweep %d took %.0f s. The squared distance is %.6g.", sweep + 1, seconds, now)
        if now < nearest:
            best = b
        if now >= nearest * (1 - ENOUGH):
            break
        nearest = now
    return best


def restore_lengths(symmetries: Sequence[Symmetry], a: Weights, b: Weights) -> Weights:
    """A matched B, with the gains under which the kernels halfway to A are as long as those of the two."""
    for symmetry in symmetries:
        if isinstance(symmetry.group, Gains) and symmetry.group.restores:
            b = symmetry.apply(b, fit(symmetry, a, b))
    return b


def fit(symmetry: Symmetry, a: Weights, b: Weights) -> Array:
    if isinstance(symmetry.group, Order) and symmetry.similarity:
        return symmetry.group.best(symmetry.similarity(a, b))
    return symmetry.group.fit(symmetry.sides(a), symmetry.sides(b))


def distance(a: Weights, b: Weights) -> float:
    """Squared, over all parameters."""
    return sum(float(np.square(a[name] - b[name]).sum()) for name in a if not is_activation(name))


def _fit_shared(symmetry: Symmetry, a: Weights, b: Weights, first: bool, signed: bool) -> Array:
    slots = [slot for slot in symmetry.slots if slot.name in a and slot.power]
    if _captured(a):
        slots = [slot for slot in slots if is_activation(slot.name)]
    elif first:
        slots = [slot for slot in slots if slot.name in symmetry.anchors]
    overlap = np.zeros((1, symmetry.size, symmetry.size))
    for slot in slots:
        ours, theirs = slot.rows(a[slot.name]), slot.rows(b[slot.name])
        overlap += theirs.mT @ ours / ours.shape[1] ** 0.5  # or a large vocabulary would outvote all the layers
    group = symmetry.group
    if isinstance(group, Orthogonal):
        return group.nearest(overlap)
    if isinstance(group, Order):
        return group.best(np.abs(overlap.mT) if signed else overlap.mT)
    return np.where(overlap.diagonal(0, 1, 2) < 0, -1.0, 1.0)


def _captured(weights: Weights) -> bool:
    return any(map(is_activation, weights))
