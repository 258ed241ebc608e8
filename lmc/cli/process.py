"""Settings of the whole process, which the command line makes before JAX starts and a library never should."""

import atexit
import ctypes
import gc
import glob
import logging
import os
import platform
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
ACCELERATOR_DEVICES = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/accel*", "/dev/vfio/[0-9]*")
CACHE_BYTES = 2 * 10**9


def tune() -> None:
    """Do nothing if JAX is already imported, as it is when a test or a program calls the command line."""
    if "jax" in sys.modules:
        return
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not any(map(glob.glob, ACCELERATOR_DEVICES)):
        keep_freed_memory()
        run_in_the_calling_thread()
    claim_gpu_memory()
    cache_compilations()
    quieten_orbax()
    gc.set_threshold(10_000)  # or it searches the libraries' objects again and again while they load and JAX traces
    atexit.register(gc.freeze)  # or Python spends half a second collecting the libraries' objects as it exits


def claim_gpu_memory() -> None:
    """JAX would leave a quarter of each GPU unused. Its variable has two names, and it refuses to get both."""
    if not (os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")):
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.9"


def quieten_orbax() -> None:
    """A failed save or restore is reported in a sentence. Orbax would add pages of tracebacks from its threads."""
    from absl.logging import get_absl_logger

    def report(unraisable: "sys.UnraisableHookArgs") -> None:
        abandoned = "orbax" in getattr(getattr(unraisable.object, "cr_code", None), "co_filename", "")  # a coroutine
        if not abandoned and str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    get_absl_logger().addFilter(lambda record: not (record.exc_info and "orbax" in record.pathname))
    logging.getLogger("asyncio").addFilter(lambda record: "never retrieved" not in record.getMessage())
    sys.unraisablehook = report


def keep_freed_memory() -> None:
    """XLA frees its CPU scratch buffer after each step, and glibc would hand the pages back, to fault them in again.

    LMC_MALLOC=default leaves the allocator alone.
    """
    if platform.libc_ver()[0] == "glibc" and os.environ.get("LMC_MALLOC") != "default":
        libc = ctypes.CDLL(None)
        for parameter, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1)):
            libc.mallopt(parameter, value)


def run_in_the_calling_thread() -> None:
    """glibc keeps large blocks only for the main thread, so that must be the one that asks for the scratch buffer.

    One heap for all threads would do too, but they would queue for its lock, in steps and while compiling.
    """
    os.environ.setdefault("JAX_CPU_ENABLE_ASYNC_DISPATCH", "false")


def cache_compilations() -> None:
    """A restarted run finds its compiled step on disk. JAX's own variables win."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    warnings.showwarning = partial(_show_warning, warnings.showwarning)
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lmc", "compiled")
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # private, since its files are run
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            _prune(folder)


def _show_warning(show: Callable[..., None], warning: Warning | str, *details: Any, **more: Any) -> None:
    """JAX warns of a truncated cache entry but never replaces it. So remove it, and JAX writes it again."""
    unread = re.match(r"Error reading persistent compilation cache entry for '(.+?)'", str(warning))
    if not (unread and _remove_damaged(unread[1])):
        show(warning, *details, **more)


def _remove_damaged(program: str) -> bool:
    from jax._src.compilation_cache import decompress_executable  # it chooses among three formats

    removed = False
    for path in Path(os.environ.get("JAX_COMPILATION_CACHE_DIR", "")).glob(f"{glob.escape(program)}-*-cache"):
        try:
            decompress_executable(path.read_bytes())
        except Exception:  # each format has its own errors
            with suppress(OSError):
                path.unlink()
                removed = True
    return removed


def _prune(folder: Path) -> None:
    """Keep the most recently used programs. JAX's own eviction fails for good if a kill interrupts a write."""
    entries = [(path.stat(), path) for path in folder.glob("*-cache")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime)):
        total += status.st_size
        if total > CACHE_BYTES:
            path.unlink(missing_ok=True)
