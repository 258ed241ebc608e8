"""Which rows or questions a capped evaluation takes: some of every source, from all through each."""

from collections.abc import Sequence

import numpy as np

from lmc.data.rows.order import scramble


def allot(sizes: Sequence[int], most: int | None) -> list[int]:
    """How many to take of each source: `most` in all, by their sizes, but at least one of each."""
    if most is None or sum(sizes) <= most:
        return list(sizes)
    least = np.minimum(sizes, 1)
    spare, ends = max(0, most - least.sum()), np.cumsum([0, *(sizes - least)])
    counts: list[int] = (least + np.diff(ends * spare // max(1, ends[-1]))).tolist()
    return counts


def spread(numbers: range, count: int) -> Sequence[int]:
    """One number from each of `count` equal stretches. Its place varies, since files may cycle through labels."""
    if count >= len(numbers):
        return numbers
    bounds = numbers.start + np.arange(count + 1) * len(numbers) // count
    offsets = scramble(np.arange(count), 0) % np.diff(bounds).astype(np.uint64)
    chosen: list[int] = (bounds[:-1] + offsets.astype(np.int64)).tolist()
    return chosen


def sample(sources: Sequence[range], most: int | None) -> list[int]:
    """`most` of these numbers, or one of each source if that is more."""
    counts = allot([len(numbers) for numbers in sources], most)
    return [number for numbers, count in zip(sources, counts, strict=True) for number in spread(numbers, count)]


def consecutive(sizes: Sequence[int]) -> list[range]:
    """The numbers of each source's items, when one source follows another."""
    ends = np.cumsum(sizes).tolist()
    return [range(end - size, end) for size, end in zip(sizes, ends, strict=True)]
