"""Named, sharded arrays in Orbax's format, with the checksums that it lacks.

Orbax is imported at first use, since that takes a second which a new run need not wait for.
"""

import asyncio
import errno
import os
import re
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax import Array, lax

from lmc.config import migration
from lmc.errors import RunError, TransientError
from lmc.parallel import hosts
from lmc.weights.storage import exists, is_remote, is_storage_error, listing

T = TypeVar("T")

INDEX = "manifest.ocdbt"  # joins the stores that the hosts wrote
LARGEST_ON_HOST = 2**18  # NumPy sums this many values in a hundredth of the time that a new shape takes to compile
READ_PAUSES = (2, 10)  # seconds before each further try of a read that failed
# How TensorStore reports a file that is missing, cut short or garbled.
DAMAGE_CODES = ("NOT_FOUND", "DATA_LOSS", "OUT_OF_RANGE", "FAILED_PRECONDITION", "INVALID_ARGUMENT")


class Damaged(RunError):
    """Stored data that is missing, or is not what was written."""


class ArrayInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    checksum: int


@jax.jit
def checksum(array: Array) -> Array:
    """A 32-bit hash of each element's bits and place, summed. Integer sums are exact, so no sharding changes it.

    The mixing is one-to-one, so a change to a single element is always seen.
    """
    bits = lax.bitcast_convert_type(array if array.dtype.itemsize == 4 else array.astype(jnp.float32), jnp.uint32)
    place = jnp.uint32(0)
    for axis, size in enumerate(array.shape):
        place = place * jnp.uint32(size) + lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    return _hashed_sum(bits, place)


def _hashed_sum(bits: Any, place: Any) -> Any:
    bits = bits + (place + 1) * np.uint32(0x9E3779B1)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 16)) * np.uint32(factor)
    return (bits ^ (bits >> 16)).sum(dtype=np.uint32)


def entries(arrays: Mapping[str, Array]) -> dict[str, ArrayInfo]:
    """Describe each array. One call per array, rather than one for all, compiles once per distinct shape.

    Each sum is a collective, and is awaited before the next is queued: hundreds at once deadlock a mesh of CPUs.
    """
    return {name: ArrayInfo(array.shape, str(array.dtype), _read_checksum(array)) for name, array in arrays.items()}


def _read_checksum(array: Array) -> int:
    whole = isinstance(array, np.ndarray) or array.is_fully_replicated
    if array.size <= LARGEST_ON_HOST and array.dtype.itemsize == 4 and whole:
        return int(_hashed_sum(np.asarray(array).ravel().view(np.uint32), np.arange(array.size, dtype=np.uint32)))
    return int(checksum(array).block_until_ready())


def start_writing(folder: epath.Path, arrays: Mapping[str, Array]) -> Callable[[], None]:
    """Copy this host's shards off the devices and write them in the background.

    The arrays may be donated once this returns. The result waits until all hosts are done; failures are OSErrors.
    """
    import orbax.checkpoint as ocp

    # Creating folders in the background would leave the writers waiting for minutes when that fails.
    options = ocp.options.AsyncOptions(create_directories_asynchronously=False)
    # On GPUs Orbax would keep all the shards in XLA's pinned memory, of which a process gets only 64 GB.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, enable_pinned_host_transfer=False)
    writer = ocp.AsyncCheckpointer(handler, async_options=options)
    with _as_os_error(), ExitStack() as starting:
        writer.save(starting.enter_context(plain_path(folder)), args=ocp.args.PyTreeSave(dict(arrays)))
        link = starting.pop_all()

    def wait() -> None:
        with _as_os_error(), link:
            writer.close()

    return wait


def check_written(folder: epath.Path, names: Collection[str]) -> None:
    """Raise an OSError unless each of these arrays opens. It uses no device and no other host."""
    import orbax.checkpoint as ocp

    with _as_os_error(), plain_path(folder) as plain:
        found = retried(lambda: ocp.PyTreeCheckpointHandler().metadata(plain))
    if missing := set(names) - set(found.keys()):
        raise OSError(f"{min(missing)} does not open after it was written")


def read(folder: epath.Path, stored: Mapping[str, ArrayInfo], wanted: Mapping[str, Any]) -> dict[str, Array]:
    """Load and verify the `wanted` arrays, each with the sharding and type of its ShapeDtypeStruct."""
    if not wanted:
        return {}
    target = {
        name: jax.ShapeDtypeStruct(like.shape, jnp.dtype(stored[name].dtype), sharding=like.sharding)
        for name, like in wanted.items()
    }
    problem: tuple[bool, str] | None = None
    try:
        arrays = retried(lambda: _restore(folder, target))
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax raises bare Exceptions
        problem = is_damage(error), _first_line(_root_cause(error))
    # What fits on this host's own devices is read without waiting for the others, so one host may do it alone.
    alone = all(like.sharding.is_fully_addressable for like in target.values())
    # If any host met an outage, what the others took for damage may be part of it.
    for damaged, cause in sorted(filter(None, [problem] if alone else hosts.gather(problem))):
        raise Damaged(f"its arrays cannot be read ({cause})") if damaged else unreadable(folder, cause)
    for name, entry in entries(arrays).items():
        if entry.checksum != stored[name].checksum:
            raise Damaged(f"{name} does not match its checksum")
    return {name: arrays.pop(name).astype(like.dtype) for name, like in wanted.items()}


def _restore(folder: epath.Path, target: dict[str, Any]) -> dict[str, Array]:
    import orbax.checkpoint as ocp

    how = ocp.checkpoint_utils.construct_restore_args(target)
    # A cut file fails only on the host that needs it, and the others would wait in Orbax's barrier.
    me = jax.process_index()
    who = ocp.options.MultiprocessingOptions(me, {me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=who)
    with ocp.Checkpointer(handler, multiprocessing_options=who) as reader, readable_path(folder) as plain:
        return reader.restore(plain, args=ocp.args.PyTreeRestore(target, how, partial_restore=True))


def retried(attempt: Callable[[], T]) -> T:
    """Retry a failed read, even of a missing file: Orbax reports one that it cannot reach as missing."""
    for pause in READ_PAUSES:
        try:
            return attempt()
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:
            time.sleep(0 if is_damage(error) else pause)
    return attempt()


def is_damage(error: Exception) -> bool:
    """Whether a read failed because the data is corrupt or missing, and not because the storage is out of reach."""
    cause = _root_cause(error)
    if is_storage_error(cause):
        return isinstance(cause, FileNotFoundError | NotADirectoryError | IsADirectoryError)
    if code := re.match(r"([A-Z_]+): ", str(cause)):
        return code[1] in DAMAGE_CODES
    return isinstance(cause, ValueError | LookupError | TypeError | AttributeError | AssertionError)  # bad metadata


def unreadable(path: epath.Path, cause: object) -> TransientError:
    return TransientError(
        f"Cannot read {path} ({cause}). It may be sound, so it was left as it is. Run the command again; if this "
        "lasts, move that checkpoint away."
    )


def _root_cause(error: BaseException) -> BaseException:
    """Orbax wraps errors in its own. A storage library's error says more than what it wraps in turn."""
    while error.__cause__ and not is_storage_error(error):
        error = error.__cause__
    return error


@contextmanager
def _as_os_error() -> Iterator[None]:
    """TensorStore reports a full disk as a ValueError, in a page of detail."""
    try:
        yield
    except (OSError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES):
            if os.strerror(code) in f"{error} {error.__cause__}":
                raise OSError(code, os.strerror(code)) from None
        raise OSError(_first_line(error)) from None


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].partition(" [")[0][:200]


@contextmanager
def plain_path(folder: epath.Path) -> Iterator[epath.Path]:
    """A symlink in place of an odd path: Orbax reads a path as a glob, and TensorStore a backslash as a slash."""
    if is_remote(folder) or re.fullmatch(r"[\w./-]+", str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="lmc-") as scratch:
        os.symlink(folder.parent, epath.Path(scratch, "checkpoint"))
        yield epath.Path(scratch, "checkpoint", folder.name)


@contextmanager
def readable_path(folder: epath.Path) -> Iterator[epath.Path]:
    """As `plain_path`. If the index is missing it is made anew, outside the checkpoint, which stays as it is."""
    if is_remote(folder) or exists(folder / INDEX):
        with plain_path(folder) as plain:
            yield plain
        return
    from orbax.checkpoint import type_handlers

    places = (epath.Path(migration.stray_arrays(str(folder))), folder)
    parts = {name: place / name for place in places for name in listing(place)}
    parts.pop("d", None)  # the index's own data
    with tempfile.TemporaryDirectory(prefix="lmc-") as scratch:
        for name, part in parts.items():
            os.symlink(part, epath.Path(scratch, name))
        if any(name.startswith("ocdbt.process_") for name in parts):
            context = type_handlers.get_ts_context()
            merge = type_handlers.merge_ocdbt_per_process_files(epath.Path(scratch), context, use_zarr3=False)
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already has an event loop
                thread.submit(asyncio.run, merge).result()
        yield epath.Path(scratch)
