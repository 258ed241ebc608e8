"""Files of tokens on a disk or in a bucket, which are read by ranges and written whole."""

import atexit
import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from lmc.config.addresses import is_address, is_pattern
from lmc.data import remote
from lmc.data.files import files_under
from lmc.errors import TransientError, UserError

IN_FLIGHT = 16  # requests at once, which hides a store's latency
WORK = ".unfinished"  # in a folder that is being prepared
T = TypeVar("T")


@dataclass(slots=True)
class SizedFile:
    """One that a manifest names is looked up only at its first use, since there may be 100,000."""

    address: str
    size: int
    listed: remote.RemoteFile | None = None

    def check(self) -> None:
        found = find(self.address)
        if found is None:
            raise UserError(f"{self.address} is missing. Restore it, or run its lmc prepare again")
        if found.size != self.size:
            raise self._wrong_size(found.size)
        self.listed = found.listed

    def _wrong_size(self, size: int) -> UserError:
        fault = "is cut short" if size < self.size else "has changed"
        return UserError(f"{self.address} {fault}: it has {size:,} bytes, not {self.size:,}. Copy or make it again")

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        stop = self.size if stop is None else min(stop, self.size)
        if is_address(self.address):
            if self.listed is None:
                self.check()
            assert self.listed
            return remote.read_range(self.listed, start, stop)
        with _on_disk("read", self.address), open(self.address, "rb") as file:
            if (size := os.fstat(file.fileno()).st_size) != self.size:
                raise self._wrong_size(size)
            file.seek(start)
            return file.read(max(0, stop - start))

    def array(self, dtype: str, start: int, stop: int, offset: int = 0) -> np.ndarray:
        """Items `start` to `stop` of an array that begins `offset` bytes into the file."""
        width = np.dtype(dtype).itemsize
        return np.frombuffer(self.read(offset + start * width, offset + stop * width), dtype)


@contextmanager
def _on_disk(verb: str, address: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        lasting = isinstance(error, FileNotFoundError | FileExistsError | PermissionError | NotADirectoryError)
        raise (UserError if lasting else TransientError)(f"Cannot {verb} {address}: {error.strerror}") from None


def find(address: str) -> SizedFile | None:
    """The file at an address, or None if there is known to be none."""
    if is_address(address):
        return next((file for file in listing(address) if file.address == address), None)
    with _on_disk("read", address), suppress(FileNotFoundError, NotADirectoryError):
        return SizedFile(address, os.stat(address).st_size)
    return None


def listing(address: str) -> list[SizedFile]:
    """A file itself, those below a folder or those that a pattern matches, in name order."""
    if is_address(address):
        with suppress(remote.NotFound):
            return [SizedFile(file.address, file.size, file) for file in remote.list_files(address)]
        return []
    places = sorted(glob.glob(address, recursive=True)) if is_pattern(address) else [address]
    paths = dict.fromkeys(path for place in places for path in files_under(Path(place)))
    return [file for path in paths if (file := find(str(path)))]


@contextmanager
def staging(out: str) -> Iterator[Path]:
    """A local folder for files that `publish` will move into the folder `out`."""
    with _on_disk("write", out):
        parent = None if is_address(out) else f"{out}/{WORK}"
        if parent:
            os.makedirs(parent, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as staged:
            yield Path(staged)


def write(out: str, name: str, content: bytes) -> None:
    with staging(out) as staged:
        (staged / "file").write_bytes(content)
        publish(staged / "file", f"{out}/{name}")


def publish(staged: Path, address: str) -> None:
    """The file appears whole or not at all."""
    if is_address(address):
        remote.retried(address, lambda: remote.filesystem(address).put_file(str(staged), address), "write")
        return
    with _on_disk("write", address), staged.open("rb") as file:
        os.fsync(file.fileno())
        os.makedirs(os.path.dirname(address), exist_ok=True)
        staged.replace(address)


def remove(address: str) -> None:
    """A file or a folder."""
    if os.path.isfile(address):
        with _on_disk("remove", address):
            os.unlink(address)
    elif not is_address(address):
        shutil.rmtree(address, ignore_errors=True)
    elif addresses := [file.address for file in listing(address)]:
        with suppress(remote.NotFound):
            remote.retried(address, lambda: remote.filesystem(address).rm(addresses), "remove")


@cache
def _threads() -> ThreadPool:
    """Unlike those of an executor, these threads do not hold up the exit for reads that nothing needs any more."""
    pool = ThreadPool(IN_FLIGHT)
    atexit.register(pool.terminate)
    return pool


def in_background(function: Callable[..., Any], *arguments: Any) -> Any:
    """A result to `get` later."""
    return _threads().apply_async(function, arguments)


def side_by_side(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """`map`, with many requests in flight. Of several errors, the first item's is raised."""
    return [result.get() for result in [in_background(function, item) for item in items]]
