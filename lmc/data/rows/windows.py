"""Rows cut from one long run of tokens. Place i has token i as its input and token i + 1 as its target."""

from typing import Any, NamedTuple

import numpy as np

from lmc.batch import Batch
from lmc.data.cache import read
from lmc.data.rows.order import Draws, Undecoded, scramble, shuffled


class Text(NamedTuple):
    """Tokens, and where each document ends if there are several. No attention or target crosses an end."""

    tokens: np.ndarray
    ends: np.ndarray | None = None

    @property
    def target_count(self) -> int:
        return len(self.tokens) - 1

    def cut(self, start: np.ndarray, scored: np.ndarray, stop: np.ndarray, width: int) -> Undecoded:
        """Rows of the places from `start` to `stop`, with weight from `scored` on, padded to `width`.

        Numbers outside the text wrap round, into a new segment.
        """
        index = start[:, None] + np.arange(width)
        real = index < stop[:, None]
        weights = real & (index >= scored[:, None])
        index %= self.target_count
        opens = index == 0
        if self.ends is not None:
            end = self.ends[np.searchsorted(self.ends, index, "right")]
            weights &= index + 1 < end
            opens[:, 1:] |= end[:, 1:] != end[:, :-1]
        opens[:, 0] = True
        tokens, targets = read(self.tokens, np.stack([index, index + 1])).astype(np.int32) * real
        return Undecoded(segmented(tokens, targets, weights, opens, real))


def segmented(
    tokens: np.ndarray, targets: np.ndarray, weights: np.ndarray, opens: np.ndarray, real: np.ndarray
) -> Batch:
    """Rows in which a segment begins wherever `opens` is set. What is not `real` is padding."""
    columns = np.arange(tokens.shape[1], dtype=np.int32)
    positions = (columns - np.maximum.accumulate(opens * columns, axis=1)) * real
    segments = np.cumsum(opens, axis=1, dtype=np.int32) * real
    return Batch(tokens, targets, weights.astype(np.float32), positions, segments)


class Sliding:
    """Windows that score every target once: `first` of them in the first window, and `stride` in each later one.

    The rest of a window's `width` is the text before its targets.
    """

    def __init__(self, text: Text, width: int, first: int, stride: int) -> None:
        self.text, self.width, self.first, self.stride = text, width, first, stride

    def __len__(self) -> int:
        return 1 + max(0, -((self.first - self.text.target_count) // self.stride))

    def take(self, numbers: np.ndarray) -> Undecoded:
        scored = np.where(numbers > 0, self.first + (numbers - 1) * self.stride, 0)
        stop = np.where(numbers < 0, 0, np.minimum(self.first + numbers * self.stride, self.text.target_count))
        return self.text.cut(np.maximum(0, scored - (self.width - self.stride)), scored, stop, self.width)


class InOrder:
    """Transformer-XL's order: the text is dealt into a stretch for each row of a batch, which moves along them all."""

    def __init__(self, text: Text, length: int, context: int, batch_size: int) -> None:
        self.text, self.length, self.context, self.batch_size = text, length, context, batch_size
        self.size = (text.target_count + 1) // batch_size

    def __len__(self) -> int:
        return -(-(self.size - 1) // self.length) * self.batch_size

    def take(self, numbers: np.ndarray) -> Undecoded:
        step, row = np.divmod(numbers, self.batch_size)
        origin = row * self.size
        scored = origin + step * self.length
        stop = np.minimum(scored + self.length, origin + self.size - 1)
        return self.text.cut(np.maximum(origin, scored - self.context), scored, stop, self.context + self.length)


class Shuffled(Draws):
    """Full windows that cover the text once an epoch. Each epoch has its own order and cuts at its own places."""

    def __init__(self, text: Any, length: int, context: int, seed: int) -> None:
        self.text, self.length, self.context, self.seed = text, length, context, seed
        self.per_epoch = self.count = -(-text.target_count // length)

    def take(self, draws: np.ndarray) -> Undecoded:
        return self.windows(shuffled(draws, self.count, self.seed), draws // self.count)

    def windows(self, numbers: np.ndarray, epochs: np.ndarray) -> Undecoded:
        shift = (scramble(epochs, self.seed) % np.uint64(self.length)).astype(np.int64)
        scored = numbers * self.length + shift
        return self.text.cut(scored - self.context, scored, scored + self.length, self.context + self.length)
