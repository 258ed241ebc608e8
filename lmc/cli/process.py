"""Settings of the whole process, which the command line makes before JAX starts and a library never should."""

import ctypes
import glob
import os
import platform
import sys
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
ACCELERATOR_DEVICES = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/accel*", "/dev/vfio/[0-9]*")


def tune() -> None:
    """Do nothing if JAX is already imported, as it is when a test or a program calls the command line."""
    if "jax" in sys.modules:
        return
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not any(map(glob.glob, ACCELERATOR_DEVICES)):
        keep_freed_memory()
    cache_compilations()


def keep_freed_memory() -> None:
    """XLA frees its CPU scratch buffer after each step, and glibc would hand the pages back, to fault them in again.

    LMC_MALLOC=default leaves the allocator alone.
    """
    if platform.libc_ver()[0] == "glibc" and os.environ.get("LMC_MALLOC") != "default":
        libc = ctypes.CDLL(None)
        for parameter, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1), (M_ARENA_MAX, 1)):
            libc.mallopt(parameter, value)


def cache_compilations() -> None:
    """A restarted run finds its compiled step on disk. JAX's own variables win."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lmc", "compiled")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(folder, os.W_OK):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
