"""Noticing that a run has stalled, as in a collective that never ends while every host's heartbeat goes on."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

SLACK = 3  # a stall also lasts this many times the longest healthy wait so far


class Watchdog:
    """Calls `on_stall` with a message, from another thread, when beats that had begun cease for `minutes`.

    It counts its own ticks rather than reading a clock, so the time for which a process is suspended is not counted.
    """

    def __init__(self, minutes: float, on_stall: Callable[[str], None]) -> None:
        self._limit, self._on_stall = 60 * minutes, on_stall
        self._quiet = 0.0  # seconds since the last beat
        self._allowed: float | None = None  # None until the first beat
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        if self._limit:
            threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()

    def beat(self) -> None:
        """Some work has ended on the devices, and what follows needs no compiling."""
        if self._limit:
            self._allowed = max(self._allowed or self._limit, SLACK * self._quiet)
        self._quiet = 0.0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work of unknown length. It is watched only from a beat of its own, if it has any."""
        allowed, self._allowed, self._quiet = self._allowed, None, 0.0
        try:
            yield
        finally:
            self._quiet, self._allowed = 0.0, allowed

    def _watch(self) -> None:
        seconds = min(1.0, max(0.01, self._limit / 10))
        while not self._closed.wait(seconds):
            self.tick(seconds)

    def tick(self, seconds: float) -> None:
        """So much time has passed."""
        self._quiet += seconds
        if self._quiet > (self._allowed or math.inf):
            self._allowed = None
            self._on_stall(f"Training has stalled for {self._quiet / 60:.3g} minutes (see run.watchdog_minutes).")
