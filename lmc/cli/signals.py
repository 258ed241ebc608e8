"""How the process ends: on Ctrl-C and SIGTERM, and when it is one host of several."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from lmc.config import HostsConfig
from lmc.errors import UserError

SIGNALS = (signal.SIGINT, signal.SIGTERM)
LINGER_SECONDS = 5


@contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the number of the first signal received, or 0.

    Until it is first called there is nothing to save, and a signal ends the command at once. So does a second Ctrl-C,
    which is as safe as any kill. Launchers often deliver one signal twice, so other repeats change nothing.
    """
    polled, received, when = False, 0, 0.0

    def poll() -> int:
        nonlocal polled
        polled = True
        return received

    def handle(number: int, frame: object) -> None:
        nonlocal received, when
        if not polled:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        if not received:
            received, when = number, time.monotonic()
            _tell(b"\nSaving, then stopping. Ctrl-C now stops without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - when > 1:
            _tell(b"\x1b[?25h\n" if os.isatty(2) else b"")  # the progress bar hid the cursor
            os._exit(128 + number)

    ours = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in ours}
    try:
        yield poll
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _tell(message: bytes) -> None:
    with suppress(OSError):  # the same signal may have killed the reader of the log
        os.write(2, message)


@contextmanager
def one_of_many(config: HostsConfig) -> Iterator[bool]:
    """Join the job, if there is one, and yield whether this process speaks for it.

    After a failure JAX would wait at exit for hosts that are gone or stuck, so the process gives them a few seconds,
    or none if it knows that one is gone.
    """
    import jax

    from lmc.parallel import hosts

    hosts.join(config)
    if config.distributed or config.coordinator:
        _reserve_standard_output()
    if jax.process_count() == 1:
        yield True
        return
    if not hosts.is_leader():
        logging.getLogger("lmc").setLevel(logging.ERROR)
    try:
        yield hosts.is_leader()
    except BaseException as error:
        if any(sign in str(error) for sign in ("Gloo", "NCCL", "coordination service", "CoordinationService")):
            cause = str(error).partition("\n")[0][:200]
            print(f"error: Lost contact with another host ({cause}). Start the job again to resume.", file=sys.stderr)
            _leave(1)
        status = 2 if isinstance(error, UserError) else 130 if isinstance(error, KeyboardInterrupt) else 1
        timer = threading.Timer(LINGER_SECONDS, _leave, [error.code if isinstance(error, SystemExit) else status])
        timer.daemon = True
        timer.start()
        raise


def _reserve_standard_output() -> None:
    """Gloo and NCCL report on descriptor 1, which would spoil the results. From here on only Python writes there."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        sys.stdout.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
        os.dup2(2, 1)


def _leave(status: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
