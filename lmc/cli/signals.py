"""How the process ends: on a signal, when it stalls, and when it is one host of several."""

import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from lmc.cli.main import say
from lmc.config import HostsConfig
from lmc.errors import RunError, TransientError, UserError, is_out_of_memory

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
LINGER_SECONDS = 5
STACK_FRAMES = 8
NETWORK_LAYERS = ("Gloo", "NCCL", "coordination service", "CoordinationService")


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
    _leave_soon(TransientError.status)
    stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0], limit=STACK_FRAMES)
    cursor = "\x1b[?25h\n" if os.isatty(2) else ""  # the progress bar hid it
    _tell(f"{cursor}error: {message} Start it again to resume. It was waiting here:\n{''.join(stack)}".encode())
    os._exit(TransientError.status)


@contextmanager
def one_of_many(config: HostsConfig) -> Iterator[bool]:
    """Join the job, if there is one, and yield whether this process is its leader.

    After a failure JAX would wait at exit for hosts that are gone or stuck, so the process gives them a few seconds,
    or none if the job itself has broken.
    """
    import jax

    from lmc.parallel import hosts

    launched = config.distributed or config.coordinator
    if launched:
        _reserve_standard_output()
    hosts.join(config)
    if jax.process_count() == 1:
        try:
            yield True
        except Exception as error:
            if launched and _broke_the_job(error):  # a launcher restarts a job of one host as it does any other
                raise TransientError(f"The job failed: {error}") from None
            raise
        return
    if not hosts.is_leader():
        logging.getLogger("lmc").setLevel(logging.ERROR)
    try:
        yield hosts.is_leader()
    except BaseException as error:
        if _broke_the_job(error):
            say(f"error: The job failed on process {jax.process_index()}: {error}")
            _leave(TransientError.status)
        _leave_soon(_status(error))
        raise


def _broke_the_job(error: BaseException) -> bool:
    """Whether the devices or the network failed. A lost host and a bad set-up look alike: only a restart tells."""
    import jax

    if isinstance(error, UserError | RunError) or is_out_of_memory(error):
        return False
    return isinstance(error, jax.errors.JaxRuntimeError) or any(layer in str(error) for layer in NETWORK_LAYERS)


def _status(error: BaseException) -> int:
    if isinstance(error, UserError | RunError):
        return error.status
    if isinstance(error, SystemExit):
        return int(error.code or 0)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _reserve_standard_output() -> None:
    """Gloo and NCCL report on descriptor 1, which would spoil the results. From here on only Python writes there."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        sys.stdout.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
        os.dup2(2, 1)


def _leave_soon(status: int) -> None:
    timer = threading.Timer(LINGER_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()


def _leave(status: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
