"""Ways to make one set of weights from several. An array in which all agree is kept bit for bit."""

from collections.abc import Callable, Sequence

import numpy as np

from lmc.symmetry.groups import Array
from lmc.symmetry.slots import Weights

PARALLEL = 0.9995  # above this cosine an arc is a line, and its formula divides by almost nothing


def _each(models: Sequence[Weights], combine: Callable[[list[Array]], Array]) -> Weights:
    merged = {}
    for name, first in models[0].items():
        arrays = [model[name] for model in models]
        same = all(np.array_equal(first, array) for array in arrays[1:])
        merged[name] = first if same else combine(arrays).astype(np.float32, copy=False)
    return merged


def _sum(arrays: Sequence[Array], factors: Sequence[float]) -> Array:
    return sum(float(factor) * array for factor, array in zip(factors, arrays, strict=True))


def average(models: Sequence[Weights], shares: Sequence[float]) -> Weights:
    """Weighted by `shares`, which need not sum to 1."""
    first = models[0]
    merged = dict(first)
    for index in range(1, len(models)):
        for name, array in models[index].items():
            if shares[index] and not np.array_equal(array, first[name]):
                merged[name] = merged[name] + float(shares[index] / sum(shares)) * (array - first[name])
    return merged


def slerp(a: Weights, b: Weights, t: float) -> Weights:
    """Each array goes along the arc from A to B, and so keeps the length that the chord would lose."""

    def arc(arrays: list[Array]) -> Array:
        x, y = (array.ravel().astype(np.float64) for array in arrays)
        lengths = np.linalg.norm(x) * np.linalg.norm(y)
        if not lengths or abs(cosine := x @ y / lengths) > PARALLEL:
            return _sum(arrays, [1 - t, t])
        angle = np.arccos(cosine)
        return _sum(arrays, np.sin([(1 - t) * angle, t * angle]) / np.sin(angle))

    return _each([a, b], arc)


def task_arithmetic(base: Weights, models: Sequence[Weights], factors: Sequence[float]) -> Weights:
    """The base plus each model's difference from it, times its factor."""
    return _each([base, *models], lambda arrays: arrays[0] + _sum([x - arrays[0] for x in arrays[1:]], factors))


def ties(base: Weights, models: Sequence[Weights], shares: Sequence[float], density: float, scale: float) -> Weights:
    """Keep the largest `density` of each array's differences, elect a sign for each value, and average its voters."""

    def elect(arrays: list[Array]) -> Array:
        changes = [_largest(array - arrays[0], density) for array in arrays[1:]]
        sign = np.sign(_sum(changes, shares))
        votes = [change * sign > 0 for change in changes]
        agreed = _sum([change * vote for change, vote in zip(changes, votes, strict=True)], shares)
        voters = _sum(votes, shares)
        return arrays[0] + scale * agreed / np.where(voters > 0, voters, 1)

    return _each([base, *models], elect)


def _largest(values: Array, density: float) -> Array:
    sizes, kept = np.abs(values), max(1, round(density * values.size))
    return np.where(sizes >= np.partition(sizes.ravel(), -kept)[-kept], values, 0)
