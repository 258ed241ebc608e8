"""How the process ends: before its time: on a signal, and when it stalls."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from lmc.errors import TransientError

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
LINGER_SECONDS = 5
STACK_FRAMES = 8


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

    ours = set(SIGNALS if threading.current_thread() is threading.main_thread() else ())
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        ours.discard(signal.SIGHUP)
    previous = {number: signal.signal(number, handle) for number in ours}
    try:
        yield poll
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _tell(message: bytes) -> None:
    with suppress(OSError):  # the same signal may have killed the reader of the log
        os.write(2, message)


def end_stalled_run(message: str) -> None:
    """The main thread is stuck, perhaps in writing to standard error, so the exit waits neither for it nor for that."""
    leave_soon(TransientError.status)
    stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0], limit=STACK_FRAMES)
    cursor = "\x1b[?25h\n" if os.isatty(2) else ""  # the progress bar hid it
    _tell(f"{cursor}error: {message} Start it again to resume. It was waiting here:\n{''.join(stack)}".encode())
    os._exit(TransientError.status)


def leave_soon(status: int) -> None:
    timer = threading.Timer(LINGER_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()
