"""A stream in lanes. Each lane fills its own rows of every batch, so a host reads only the lanes of its rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lmc.data.rows.order import Draws, Undecoded, gather


class Laned(Draws):
    """Lane n gives the nth of the equal parts of each batch. Only the `lanes` that are given can be drawn from."""

    def __init__(self, lanes: Mapping[int, Draws], width: int, batch_size: int) -> None:
        self.lanes, self.width, self.batch_size = lanes, width, batch_size

    def take(self, draws: np.ndarray) -> Undecoded:
        steps, rows = np.divmod(draws, self.batch_size)
        lanes, places = np.divmod(rows, self.width)
        numbers = sorted(self.lanes)
        return gather([self.lanes[n] for n in numbers], np.searchsorted(numbers, lanes), steps * self.width + places)

    def bookmark(self) -> Any:
        return {str(number): lane.bookmark() for number, lane in self.lanes.items()}


class Strided(Draws):
    """One lane's share of a source that is no stream."""

    def __init__(self, source: Draws, lane: int, lanes: int) -> None:
        self.source, self.lane, self.lanes = source, lane, lanes

    def take(self, draws: np.ndarray) -> Undecoded:
        return self.source.take(draws * self.lanes + self.lane)


def joined_state(states: Sequence[Any]) -> Any:
    """The state of all lanes, from each host's. Where several hosts read the same, any one's serves."""
    if not isinstance(states[0], dict):
        return states[0]
    return {key: value for state in reversed(states) for key, value in state.items()}
