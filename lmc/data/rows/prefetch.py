"""Batches made ahead of time in a thread."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from lmc.batch import Batch
from lmc.data.rows.order import Draws

DEPTH = 4


class TrainBatches(Iterator[Batch]):
    """The batch that `make` takes from `draws` for each step from `start` on. `next` raises the thread's error."""

    def __init__(self, draws: Draws, make: Callable[[int], Batch], start: int) -> None:
        self._ready: queue.Queue[Any] = queue.Queue(DEPTH)
        self._state, self._closed = draws.bookmark(), threading.Event()
        self._thread = threading.Thread(target=self._produce, args=(draws, make, start), name="lmc-data", daemon=True)
        self._thread.start()

    def _produce(self, draws: Draws, make: Callable[[int], Batch], start: int) -> None:
        try:
            for step in itertools.takewhile(lambda _: not self._closed.is_set(), itertools.count(start)):
                # A stream's place before this batch: every host has reached it, and all later rows lie beyond it.
                state = draws.bookmark()
                self._ready.put((make(step), state))
        except BaseException as error:
            self._ready.put(error)

    def __next__(self) -> Batch:
        if self._closed.is_set():
            raise StopIteration
        item = self._ready.get()
        if isinstance(item, BaseException):
            self._ready.put(item)  # for any later call
            raise item
        batch, self._state = item
        return batch

    def state(self) -> Any:
        """JSON that lets a stream resume quickly at the last batch or any later one; None for other data.

        The `joined_state` of all hosts serves any others, however many there are.
        """
        return self._state

    def close(self) -> None:
        self._closed.set()
        while not self._ready.empty():
            self._ready.get_nowait()
        # A thread that is still inside a library's C++ when Python exits aborts the process. A stalled one is left.
        self._thread.join(timeout=5)
