"""Ways to make one set of weights from several. An array in which all agree is kept bit for bit.

Each takes its models one at a time and keeps only sums, so `models` may be a sequence that reads them from a disk.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from lmc.symmetry.groups import Array
from lmc.symmetry.slots import Weights

Numbers = Sequence[float] | Mapping[str, Sequence[float]]  # one for each model, for all arrays or by an array's name
Thin = Callable[[Array, int, str], Array]  # makes a difference sparse, given its model's place and its name
PARALLEL = 0.9995  # above this cosine an arc is a line, and its formula divides by almost nothing


def _of(numbers: Numbers, name: str) -> list[float]:
    return [float(number) for number in (numbers[name] if isinstance(numbers, Mapping) else numbers)]


def _differences(
    base: Weights, models: Sequence[Weights], thin: Thin | None = None, start: int = 0
) -> Iterator[tuple[int, str, Array]]:
    for index in range(start, len(models)):
        for name, array in models[index].items():
            if not np.array_equal(array, base[name]):
                change = array - base[name]
                yield index, name, thin(change, index, name) if thin else change


def average(models: Sequence[Weights], shares: Numbers) -> Weights:
    """Weighted by `shares`, which need not sum to 1."""
    first = models[0]
    merged = dict(first)
    for index, name, change in _differences(first, models, start=1):
        parts = _of(shares, name)
        merged[name] = merged[name] + parts[index] / sum(parts) * change
    return merged


def slerp(a: Weights, b: Weights, shares: Numbers) -> Weights:
    """Each array goes along the arc from A to B, and so keeps the length that the chord would lose."""
    merged = average([a, b], shares)
    for name in a:
        x, y = (model[name].ravel().astype(np.float64) for model in (a, b))
        lengths = np.linalg.norm(x) * np.linalg.norm(y)
        if lengths and abs(cosine := x @ y / lengths) <= PARALLEL:
            angle, parts = np.arccos(cosine), np.array(_of(shares, name))
            of_a, of_b = (np.sin(parts / parts.sum() * angle) / np.sin(angle)).tolist()
            merged[name] = of_a * a[name] + of_b * b[name]
    return merged


def task_arithmetic(
    base: Weights, models: Sequence[Weights], factors: Numbers, scale: float = 1.0, thin: Thin | None = None
) -> Weights:
    """The base plus each model's difference from it, times its factor and `scale`."""
    merged = dict(base)
    for index, name, change in _differences(base, models, thin):
        merged[name] = merged[name] + scale * _of(factors, name)[index] * change
    return merged


def ties(base: Weights, models: Sequence[Weights], shares: Numbers, scale: float, thin: Thin) -> Weights:
    """Elect a sign for each value of the thinned differences, and average those that have it.

    The winner is not known until the last model has voted, so rises and falls are summed apart.
    """
    sums: dict[tuple[str, int], Array] = defaultdict(float)
    voters: dict[tuple[str, int], Array] = defaultdict(float)
    for index, name, change in _differences(base, models, thin):
        for sign in (1, -1):
            votes = np.float32(_of(shares, name)[index]) * (sign * change > 0)
            sums[name, sign] += votes * change
            voters[name, sign] += votes
    merged = dict(base)
    for name in {name for name, _ in sums}:
        rise, fall = (sums.pop((name, sign)) for sign in (1, -1))
        rising, falling = (voters.pop((name, sign)) for sign in (1, -1))
        agreed = rise * (rise > -fall) + fall * (rise < -fall)
        count = np.where(rise > -fall, rising, falling)
        merged[name] = base[name] + scale * agreed / np.where(count > 0, count, 1)
    return merged


def keep_largest(densities: Numbers) -> Thin:
    """The trimming of TIES (Yadav et al., 2023)."""

    def thin(change: Array, index: int, name: str) -> Array:
        sizes, kept = np.abs(change), max(1, round(_of(densities, name)[index] * change.size))
        return np.where(sizes >= np.partition(sizes.ravel(), -kept)[-kept], change, 0)

    return thin


def keep_random(densities: Numbers, seed: int) -> Thin:
    """DARE (Yu et al., 2023): what is kept is scaled up, so that each value's expectation stays.

    Each array of each model has its own generator, so no mask depends on what was drawn before it.
    """

    def thin(change: Array, index: int, name: str) -> Array:
        density, generator = _of(densities, name)[index], np.random.default_rng([seed, index, *name.encode()])
        return np.where(generator.random(change.shape, np.float32) < density, change / density, 0)

    return thin
