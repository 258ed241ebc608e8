"""Sharing long work among processes, since templates and formats hold Python's lock."""

import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from lmc.errors import RunError

T = TypeVar("T")
R = TypeVar("R")
ALONE_SECONDS = 2.0  # A process takes about a second to start, so short work is done without any.
LEAST_SECONDS = 0.015  # of CPU time for an item, below which sending it costs about as much as it saves
BUSY = 0.75  # If a tokenizer's own threads keep this share of the cores at work, processes would gain nothing.
MOST = 32
ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
_function: Any = None  # in a worker


def worker_count(asked: int | None) -> int:
    """By default one for each core that affinity and a container's quota allow."""
    from loky import cpu_count  # slow to import, and most runs need no workers

    return asked or min(MOST, cpu_count())


def process_pool(function: Callable[[Any], Any], workers: int) -> Any:
    """An executor in whose processes `work` calls the `function`. They end when this one does, even if it is killed."""
    # loky's processes are neither forks, which JAX's threads would deadlock, nor do they run the user's script again.
    from loky import ProcessPoolExecutor

    arguments = pickle.dumps(function), os.getpid()
    return ProcessPoolExecutor(workers, initializer=_begin, initargs=arguments, env=ONE_THREAD)


def work(item: Any) -> Any:
    return _function(item)


def shared(function: Callable[[T], R], items: Iterable[T], workers: int | None) -> Iterator[tuple[T, R | None]]:
    """Each item in order, with a worker's result, or with None where the caller is to do the work itself.

    That is so until the work has proved long and the workers have started, and for any item on which one raises.
    """
    items, began, spent, used = iter(items), time.monotonic(), time.process_time(), 0.0
    for count, item in enumerate(items, 1):
        before = time.process_time()
        yield item, None
        used, seconds = used + time.process_time() - before, time.monotonic() - began
        if workers != 1 and seconds >= ALONE_SECONDS and used >= count * LEAST_SECONDS:
            workers = worker_count(workers)
            if workers > 1 and time.process_time() - spent < BUSY * workers * seconds:
                yield from _in_pool(function, items, workers)


def _in_pool(function: Callable[[T], R], items: Iterator[T], workers: int) -> Iterator[tuple[T, R | None]]:
    pool = process_pool(function, workers)
    waiting = deque[tuple[T, Future[R]]]()
    with ThreadPoolExecutor(1) as background:
        started = background.submit(pool.submit, int)
        try:
            for item in items:
                if not _is_ready(started):
                    yield item, None
                    continue
                waiting.append((item, pool.submit(work, item)))
                if len(waiting) > 2 * workers:
                    yield _finished(*waiting.popleft())
            while waiting:
                yield _finished(*waiting.popleft())
        except BrokenExecutor:
            raise RunError("A process that tokenises was killed, perhaps for its memory: lower data.workers") from None
        finally:
            background.submit(pool.shutdown, wait=False)


def _is_ready(started: Future[Future[Any]]) -> bool:
    return started.done() and started.result().done()


def _finished(item: T, result: Future[R]) -> tuple[T, R | None]:
    return item, None if result.exception() else result.result()


def _begin(packed: bytes, parent: int) -> None:
    global _function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to report.
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    _function = pickle.loads(packed)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
