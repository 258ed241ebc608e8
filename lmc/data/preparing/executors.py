"""The step that every executor runs for each task, and the executor of this machine."""

import json
import os
import pickle
import traceback
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from functools import lru_cache, partial

from loky import cpu_count

from lmc.data.preparing.worker import Orders, Worker
from lmc.data.tokens.storage import listing, write
from lmc.data.workers import process_pool, work
from lmc.errors import RunError, TransientError, UserError


class Step:
    """A step of a datatrove pipeline. It leaves a fault in the folder `faults`, as a cluster would not hand it back."""

    def __init__(self, orders: Orders, numbers: Sequence[int], faults: str) -> None:
        # datatrove copies the step for each task, which takes no time if it is one string.
        self.out, self.faults, self.packed = orders.out, faults, pickle.dumps((orders, numbers, faults))

    def __call__(self, data: None, rank: int, world_size: int = 1) -> None:
        if listing(f"{self.out}/{self.faults}"):
            return
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A worker has one core.
        try:
            worker, numbers = _unpacked(self.packed)
            worker.run(numbers[rank])
        except (UserError, RunError) as error:
            self._leave_fault(rank, error.status, str(error))
        except Exception:
            self._leave_fault(rank, RunError.status, traceback.format_exc())

    def _leave_fault(self, rank: int, status: int, message: str) -> None:
        write(self.out, f"{self.faults}/{rank:06d}", json.dumps([status, message]).encode())

    def raise_any_fault(self) -> None:
        for file in listing(f"{self.out}/{self.faults}"):
            status, message = json.loads(file.read())
            kind = {UserError.status: UserError, TransientError.status: TransientError}.get(status, RunError)
            raise kind(message)


@lru_cache(maxsize=1)
def _unpacked(packed: bytes) -> tuple[Worker, Sequence[int]]:
    """A process makes its worker once for each attempt."""
    orders, numbers, _ = pickle.loads(packed)
    return Worker(orders), numbers


def run_locally(step: Step, tasks: int, workers: int | None) -> None:
    workers = min(workers or cpu_count(), tasks)
    if workers == 1:
        for rank in range(tasks):
            step(None, rank)
        return
    pool = process_pool(partial(step, None), workers)
    try:
        for result in [pool.submit(work, rank) for rank in range(tasks)]:
            result.result()
    except BrokenExecutor:
        raise TransientError(
            "A worker was killed, perhaps for its memory. The same command does what is missing; if it happens again, "
            "lower --workers"
        ) from None
    finally:
        pool.shutdown(kill_workers=True)
