"""Batches made ahead of time in a thread."""

import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from lmc.batch import Batch
from lmc.data.rows.order import Draws, Undecoded

DEPTH = 4


class TrainBatches:
    """The given rows of each step from `start` on, without end. An error in the thread is raised by `next`."""

    def __init__(
        self,
        draws: Draws,
        collate: Callable[[Undecoded], Batch],
        size: int,
        start: int,
        rows: Sequence[int],
        state: Any,
    ) -> None:
        self._collate = collate
        draws.seek(state)
        self._state = draws.bookmark()
        self._ready: queue.Queue[Any] = queue.Queue(DEPTH)
        self._closed = threading.Event()
        self._error: BaseException | None = None
        arguments = (draws, size, start, np.asarray(rows, np.int64))
        self._thread = threading.Thread(target=self._produce, args=arguments, name="lmc-data", daemon=True)
        self._thread.start()

    def _produce(self, draws: Draws, size: int, start: int, rows: np.ndarray) -> None:
        try:
            for step in itertools.count(start):
                if self._closed.is_set():
                    return
                # A stream's place before this batch: every host has reached it, and all later rows lie beyond it.
                state = draws.bookmark()
                self._ready.put((self._collate(draws.take(step * size + rows)), state))
        except BaseException as error:
            self._ready.put(error)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._closed.is_set():
            raise StopIteration
        item = self._error or self._ready.get()
        if isinstance(item, BaseException):
            self._error = item
            raise item
        batch, self._state = item
        return batch

    def state(self) -> Any:
        """JSON that lets a stream resume quickly at the last batch or any later one; None for other data.

        Any host's state serves all hosts, however many there are.
        """
        return self._state

    def close(self) -> None:
        self._closed.set()
        while not self._ready.empty():
            self._ready.get_nowait()
        # A thread that is still inside a library's C++ when Python exits aborts the process. A stalled one is left.
        self._thread.join(timeout=5)
