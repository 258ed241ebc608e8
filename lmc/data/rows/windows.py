"""Rows cut from one long run of tokens. Pair i is token i as input and token i + 1 as its target."""

from typing import NamedTuple

import numpy as np

from lmc.batch import Batch
from lmc.data.cache import read
from lmc.data.rows.order import Draws, Undecoded, scramble, shuffled


class Text(NamedTuple):
    """Tokens, and where each document ends if there are several. No attention or target crosses an end."""

    tokens: np.ndarray
    ends: np.ndarray | None = None

    @property
    def pairs(self) -> int:
        return len(self.tokens) - 1

    def cut(self, start: np.ndarray, scored: np.ndarray, stop: np.ndarray, width: int) -> Undecoded:
        """Rows of the pairs from `start` to `stop`, with weight from `scored` on, padded to `width`.

        Numbers outside the text wrap round, into a new segment.
        """
        columns = np.arange(width, dtype=np.int32)
        index = start[:, None] + columns
        real = index < stop[:, None]
        weights = real & (index >= scored[:, None])
        index %= self.pairs
        opens = index == 0
        if self.ends is not None:
            end = self.ends[np.searchsorted(self.ends, index, "right")]
            weights &= index + 1 < end
            opens[:, 1:] |= end[:, 1:] != end[:, :-1]
        opens[:, 0] = True
        tokens, targets = read(self.tokens, np.stack([index, index + 1])).astype(np.int32) * real
        positions = (columns - np.maximum.accumulate(opens * columns, axis=1)) * real
        segments = np.cumsum(opens, axis=1, dtype=np.int32) * real
        return Undecoded(Batch(tokens, targets, weights.astype(np.float32), positions, segments))


class Sliding:
    """Windows that score every target once: `first` of them in the first window, and `stride` in each later one.

    The rest of a window's `width` is the text before its targets.
    """

    def __init__(self, text: Text, width: int, first: int, stride: int) -> None:
        self.text, self.width, self.first, self.stride = text, width, first, stride

    def __len__(self) -> int:
        return 1 + max(0, -((self.first - self.text.pairs) // self.stride))

    def take(self, numbers: np.ndarray) -> Undecoded:
        scored = np.where(numbers > 0, self.first + (numbers - 1) * self.stride, 0)
        stop = np.where(numbers < 0, 0, np.minimum(self.first + numbers * self.stride, self.text.pairs))
        return self.text.cut(np.maximum(0, scored - (self.width - self.stride)), scored, stop, self.width)


class Lanes:
    """Transformer-XL's order: the text is dealt into `lanes` equal stretches, and a batch moves along all of them."""

    def __init__(self, text: Text, length: int, context: int, lanes: int) -> None:
        self.text, self.length, self.context, self.lanes = text, length, context, lanes
        self.size = (text.pairs + 1) // lanes

    def __len__(self) -> int:
        return -(-(self.size - 1) // self.length) * self.lanes

    def take(self, numbers: np.ndarray) -> Undecoded:
        step, lane = np.divmod(numbers, self.lanes)
        origin = lane * self.size
        scored = origin + step * self.length
        stop = np.minimum(scored + self.length, origin + self.size - 1)
        return self.text.cut(np.maximum(origin, scored - self.context), scored, stop, self.context + self.length)


class Shuffled(Draws):
    """Full windows that cover the text once an epoch. Each epoch has its own order and cuts at its own places."""

    def __init__(self, text: Text, length: int, context: int, seed: int) -> None:
        self.text, self.length, self.context, self.seed = text, length, context, seed
        self.per_epoch = self.count = -(-text.pairs // length)

    def take(self, draws: np.ndarray) -> Undecoded:
        shift = (scramble(draws // self.count, self.seed) % np.uint64(self.length)).astype(np.int64)
        scored = shuffled(draws, self.count, self.seed) * self.length + shift
        return self.text.cut(scored - self.context, scored, scored + self.length, self.context + self.length)
