"""Arrays that are computed once and then memory-mapped.

An entry is a folder named after a hash of all that its contents depend on. One process builds it under a lock, it
appears by a rename, and it is checked against its own digest whenever it is opened. It holds the data
itself, so only its owner may read it, and users who share a cache each get their own. An entry that has been opened
is safe from eviction for as long as its `DiskCache` lives.
"""

import errno
import fcntl
import hashlib
import json
import logging
import mmap
import os
import shutil
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from lmc.data.eviction import INDEX, evict
from lmc.data.files import files_under
from lmc.data.fingerprint import hash_of
from lmc.data.listing import File
from lmc.data.remote import RemoteFile
from lmc.errors import RunError, UserError

log = logging.getLogger(__name__)

VERSION = 7  # Raise it when an entry's facts change. The arrays of tokens are a frozen format: see `fingerprint`.
ALWAYS_HASHED = 2**28  # Above this many bytes, files are hashed again only when their size, times or inode change.
SETTLED_SECONDS = 2  # A file written more recently could change again within the resolution of its timestamps.
PRIVATE = 0o700
KEPT_MAPPED = 2**25  # A larger array gives its pages back after each use.
ArrayChunk = dict[str, np.ndarray]  # what to append to the arrays of these names
Build = Callable[[dict[str, Any]], Iterable[ArrayChunk]]  # It stores JSON in the dict of facts that it is given.


class Arrays(NamedTuple):
    named: dict[str, np.ndarray]
    facts: dict[str, Any]
    digest: str  # of the arrays; empty if they are only in memory


def in_memory(build: Build) -> Arrays:
    """What the cache would hold, for data that is not kept."""
    facts: dict[str, Any] = {}
    chunks = defaultdict(list)
    for arrays in build(facts):
        for name, array in arrays.items():
            chunks[name].append(array)
    return Arrays({name: np.concatenate(own) for name, own in chunks.items()}, facts, "")


def _hash_files(paths: Sequence[Path]) -> str:
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hash_of(digests)


class DiskCache:
    def __init__(self, folder: str | None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lmc", "tokens")
        self.folder, self._is_default = Path(folder or default).expanduser().absolute(), not folder
        self._held: set[int] = set()  # the inodes of the indexes that are locked
        self._has_grown = False

    def trim(self, limit_gb: float | None) -> None:
        """To be called once all that is needed has been opened."""
        if self._has_grown or limit_gb is not None:
            with suppress(OSError):  # A cache that cannot be written can still be read.
                evict(self.folder, limit_gb)

    def folder_digest(self, place: Path) -> str:
        """A hash of a file or folder whose names matter too, as they do where they give splits or labels."""
        paths = files_under(place)
        return hash_of([self.digest(paths), [str(path.relative_to(place)) for path in paths]])

    def private_folder(self, key: Any) -> Path:
        """A folder in which a library may keep its own copy of the data."""
        folder = self._place(key)
        with self._writing(), _create(folder.with_suffix(".lock")) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            folder.mkdir(PRIVATE, exist_ok=True)
            _create(folder / INDEX).close()
            self._hold(folder)
        return folder

    def digest(self, files: Sequence[File]) -> str:
        """A hash of the files' contents. For those at an address, sizes and version tags stand in."""
        if remote := [[file.size, file.version] for file in files if isinstance(file, RemoteFile)]:
            return hash_of(remote)
        paths = [file for file in files if isinstance(file, Path)]
        try:
            stats = [path.stat() for path in paths]
            age = time.time() - max((stat.st_ctime for stat in stats), default=0)
            if sum(stat.st_size for stat in stats) <= ALWAYS_HASHED or age < SETTLED_SECONDS:
                return _hash_files(paths)
            key = [
                [str(path.absolute()) for path in paths],
                [(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in stats],
            ]
            return str(self.value(["digest", key], lambda: _hash_files(paths)))
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}") from None

    def value(self, key: Any, compute: Callable[[], Any]) -> Any:
        """The JSON value that `compute` returns, computed once for each key."""

        def build(facts: dict[str, Any]) -> tuple[()]:
            facts["value"] = compute()
            return ()

        return self.arrays(key, build).facts["value"]

    def arrays(self, key: Any, build: Build) -> Arrays:
        """The entry for `key`, built first if it is missing or damaged."""
        folder = self._place(key)
        if entry := self._open(folder):
            return entry
        with self._writing(), _create(folder.with_suffix(".lock")) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if entry := self._open(folder):
                return entry
            if folder.exists():
                log.warning("The cached data in %s is damaged; building it again", folder)
                shutil.rmtree(folder) if folder.is_dir() else folder.unlink()
            self._write(folder, build)
            self._has_grown = True
            if entry := self._open(folder):
                return entry
        raise RunError(f"{folder} does not read back as it was written: set data.cache_dir to another disk")

    def _place(self, key: Any) -> Path:
        return self.folder / hash_of([VERSION, os.getuid(), key])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.folder.mkdir(PRIVATE, parents=True, exist_ok=True)
            if self._is_default:
                with suppress(PermissionError):  # another user's, or on a disk without modes
                    self.folder.chmod(PRIVATE)
            yield
        except OSError as error:
            kind = RunError if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else UserError
            raise kind(f"Cannot write the token cache in {self.folder} ({error}): set data.cache_dir") from None

    def _write(self, folder: Path, build: Build) -> None:
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(PRIVATE)
        try:
            facts: dict[str, Any] = {}
            types, files = {}, {}
            with ExitStack() as stack:
                for arrays in build(facts):
                    for name, array in arrays.items():
                        if name not in files:
                            types[name], files[name] = array.dtype.str, stack.enter_context(_create(partial / name))
                        files[name].write(np.ascontiguousarray(array, types[name]).data)
            index = {"types": types, "facts": facts, "digest": _hash_files([partial / name for name in sorted(types)])}
            text = json.dumps(index)
            with _create(partial / INDEX) as file:
                file.write(f"{hash_of(text)}\n{text}".encode())
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _hold(self, folder: Path) -> None:
        """Lock an entry against eviction, and note the time of its use."""
        index = folder / INDEX
        if index.stat().st_ino not in self._held:
            file = os.open(index, os.O_RDONLY)
            weakref.finalize(self, os.close, file)
            fcntl.flock(file, fcntl.LOCK_SH)
            self._held.add(os.fstat(file).st_ino)
        with suppress(OSError):
            os.utime(folder)

    def _open(self, folder: Path) -> Arrays | None:
        try:
            with (folder / INDEX).open() as file:
                fcntl.flock(file, fcntl.LOCK_SH)  # Checking may take minutes.
                check, text = file.read().split("\n")
                if check != hash_of(text):
                    return None
                index = json.loads(text)
                if self.digest([folder / name for name in sorted(index["types"])]) != index["digest"]:
                    return None
                self._hold(folder)
            arrays = {name: _mapped(folder / name, dtype) for name, dtype in index["types"].items()}
        except (OSError, ValueError, UserError):
            return None
        return Arrays(arrays, index["facts"], index["digest"])


def _create(path: Path) -> IO[bytes]:
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))


def _mapped(path: Path, dtype: str) -> np.ndarray:
    if not (size := path.stat().st_size):
        return np.empty(0, dtype)
    with path.open("rb") as file:
        return np.ndarray(size // np.dtype(dtype).itemsize, dtype, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def read(array: np.ndarray, index: np.ndarray | slice) -> np.ndarray:
    """`array[index]`. A large mapped array's pages are released, so that resident memory does not grow."""
    values = array[index]
    if isinstance(array.base, mmap.mmap) and array.nbytes > KEPT_MAPPED:
        array.base.madvise(mmap.MADV_DONTNEED)
    return values
