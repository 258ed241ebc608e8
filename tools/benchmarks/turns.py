"""Timing several programs in turn, so that a machine whose speed drifts slows them all alike.

Each side has a process of its own, and so its own allocator and peak memory. It runs its ordinary loop and calls
`Clock.tick` after each step; the call blocks while it is another side's turn.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import NamedTuple

from benchmarks.devices import peak_memory, use_one_gpu
from lmc.cli.process import keep_freed_memory, run_in_the_calling_thread
from lmc.errors import RunError

WARM_UP_STEPS = 3
PAUSE = 0.05  # thread pools spin for a moment after their last task


class Clock:
    def __init__(self, parent: Connection) -> None:
        self._parent = parent
        self._turn: float | None = None  # its length in seconds; None while warming up
        self._steps, self._work = 0, 0.0
        self.facts: dict[str, float] = {}  # sent with each turn, such as "flops_per_token"
        self.start()

    def start(self, settle: Callable[[], object] = lambda: None) -> None:
        """The first step, which may compile, begins now. `settle` waits for work that was queued on a device."""
        self._settle, self._started = settle, time.perf_counter()

    def tick(self, work: float) -> None:
        """A step has done this much work, usually in tokens. After the last turn, the process ends here."""
        self._steps, self._work = self._steps + 1, self._work + work
        self.facts.setdefault("first_step_seconds", time.perf_counter() - self._started)
        if self._steps < WARM_UP_STEPS if self._turn is None else time.perf_counter() - self._started < self._turn:
            return
        self._settle()
        rate = self._work / (time.perf_counter() - self._started)
        try:
            self._parent.send((rate, self.facts | peak_memory()))
            self._turn = self._parent.recv()
        except (EOFError, OSError):
            os._exit(0)
        self._work, self._started = 0.0, time.perf_counter()


class Side(NamedTuple):
    """`run(clock)` must loop for ever, and be picklable: a module's function, or a `partial` of one."""

    name: str
    run: Callable[[Clock], None]
    keep_memory: bool = False  # the settings by which lmc's command line keeps freed memory


@dataclass
class Timing:
    side: Side
    rates: list[float] = field(default_factory=list)  # work per second, in each round
    facts: dict[str, float] = field(default_factory=dict)


def alternate(sides: Sequence[Side], rounds: int, seconds: float, timeout: float | None = None) -> list[Timing]:
    """Warm the sides up one by one, then give each a turn of at least `seconds` in every round.

    A side fails if it takes `timeout` seconds to warm up, or overruns a turn by as much.
    """
    context = multiprocessing.get_context("spawn")
    timings, pipes = [Timing(side) for side in sides], []
    with ExitStack() as cleanup:
        for side in sides:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(side, theirs, len(sides) > 1))
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            pipes.append(ours)
            _report(side, ours, timeout)
        for _ in range(rounds):
            for timing, pipe in zip(timings, pipes, strict=True):
                time.sleep(PAUSE)
                pipe.send(seconds)
                rate, timing.facts = _report(timing.side, pipe, timeout and seconds + timeout)
                timing.rates.append(rate)
    return timings


def _report(side: Side, pipe: Connection, timeout: float | None) -> tuple[float, dict[str, float]]:
    try:
        if not pipe.poll(timeout):
            raise RunError(f"The side '{side.name}' was ended after {timeout:g} s with no result; see --timeout.")
        return pipe.recv()
    except (EOFError, OSError):
        raise RunError(f"The side '{side.name}' ended early; its own message, if any, is above.") from None


def _serve(side: Side, parent: Connection, shares_gpu: bool) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the results
    use_one_gpu()
    if shares_gpu:  # by default JAX takes most of its memory
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if side.keep_memory:
        keep_freed_memory()
        run_in_the_calling_thread()
    side.run(Clock(parent))
