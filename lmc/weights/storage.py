"""Small files on a disk or in a bucket, written so that a kill or a full disk leaves the old version."""

import errno
import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count

from etils import epath

from lmc.errors import TransientError, UserError, import_extra

BUCKET_LIBRARIES = ("gcsfs", "aiohttp", "google.")  # whose errors are not OSErrors
OUTAGES = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EHOSTDOWN)
LINKED_BYTES = 2**24
ADVICE = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space",
    errno.EFBIG: "Raise the limit on the size of a file",
    errno.EROFS: "Choose a folder that can be written",
    errno.EACCES: "Choose a folder that can be written",
}


def is_remote(path: epath.PathLike) -> bool:
    return os.fspath(path).startswith("gs://")


def locate(name: epath.PathLike) -> epath.Path:
    """An absolute local path, or a gs:// one."""
    name = os.fspath(name)
    if is_remote(name):
        if odd := re.search(r"[][*?#\\]", name):
            raise UserError(f"{name} holds {odd[0]}, which a bucket's libraries take for a pattern. Name it otherwise.")
        import_extra("gcsfs", "gcs")
        # Other hosts and TensorStore write there too, so a remembered listing would be wrong.
        import_extra("fsspec.config", "gcs").conf.setdefault("gcs", {})["use_listings_cache"] = False
        return epath.Path(name)
    if "://" in name:
        raise UserError(f"{name} is neither a local folder nor a gs:// path.")
    return epath.Path(os.path.abspath(os.path.expanduser(name)))


def exists(path: epath.Path) -> bool:
    """Unlike `Path.exists`, this raises when the look-up fails, and so never takes an outage for an absence."""
    try:
        path.stat() if is_remote(path) else os.stat(path)  # etils needs the owner's name, which a container may lack
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) or error.errno == errno.ENAMETOOLONG:
            return False
        raise
    return True


def listing(folder: epath.Path) -> list[str]:
    """The names in a folder, or none if there is no such folder. Any other failure is raised."""
    try:
        return sorted(path.name for path in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def write_file(path: epath.Path, content: bytes | str) -> None:
    """Create or replace a file, all at once."""
    data = content.encode() if isinstance(content, str) else content
    if is_remote(path):
        path.write_bytes(data)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with suppress(OSError):
            os.remove(partial)


def write_new(files: Mapping[epath.Path, bytes]) -> list[epath.Path]:
    """Write files whose names the user did not choose, as NAME-2 and so on where that would replace other content."""
    for number in count(1):
        renamed = {path.with_stem(f"{path.stem}-{number}") if number > 1 else path: files[path] for path in files}
        if not any(exists(path) and path.read_bytes() != content for path, content in renamed.items()):
            break
    for path, content in renamed.items():
        write_file(path, content)
    return list(renamed)


def files_in(folder: epath.Path) -> list[epath.Path]:
    """Every file in or below a folder. `walk` would pass over what it fails to list."""
    files = []
    for path in folder.iterdir():
        is_folder = path.stat().is_directory if is_remote(path) else stat.S_ISDIR(os.stat(path).st_mode)
        files += files_in(path) if is_folder else [path]
    return files


def link_or_copy(file: epath.Path, copy: epath.Path) -> None:
    """A large file on the same disk is linked, which takes no room. Editors rewrite small ones in place."""
    if not is_remote(copy):
        copy.parent.mkdir(parents=True, exist_ok=True)
        if not is_remote(file) and os.path.getsize(file) > LINKED_BYTES:
            with suppress(OSError):  # another disk, or another user's file
                os.link(os.path.realpath(file), copy)
                return
    file.copy(copy, overwrite=True)
    if not is_remote(copy):
        with open(copy, "rb") as written:
            os.fsync(written.fileno())


def copy_tree(folder: epath.Path, copy: epath.Path) -> None:
    for file in files_in(folder):
        link_or_copy(file, copy / file.relative_to(folder))


def free_name(path: epath.Path, label: str) -> epath.Path:
    """The first of PATH.label, PATH.label-2, ... that does not exist."""
    candidate, number = path.with_name(f"{path.name}.{label}"), 1
    while exists(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}.{label}-{number}")
    return candidate


def is_storage_error(error: BaseException) -> bool:
    return isinstance(error, OSError) or type(error).__module__.startswith(BUCKET_LIBRARIES)


def _is_outage(error: Exception) -> bool:
    """Whether the storage is out of reach, rather than wrongly chosen."""
    if isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith("aiohttp"):
        return True
    return getattr(error, "errno", None) in OUTAGES or getattr(error, "code", None) in (408, 429, 500, 502, 503, 504)


def reading(what: object) -> AbstractContextManager[None]:
    """As `writing`, for a look-up or a read."""
    return writing(what, UserError, "read")


@contextmanager
def writing(what: object, kind: type[Exception] = TransientError, verb: str = "write") -> Iterator[None]:
    """Turn the system's refusal to write `what` into an error of this `kind` that says what to do.

    An outage is a `TransientError` whatever the `kind`.
    """
    try:
        yield
    except Exception as error:
        if not is_storage_error(error):
            raise
        if _is_outage(error):
            kind = TransientError
        advice = (verb == "write" and ADVICE.get(getattr(error, "errno", None) or 0)) or "Put that right"
        raise kind(
            f"Cannot {verb} {what}: {getattr(error, 'strerror', None) or error}. {advice} and run the command again; "
            "what was saved before is intact."
        ) from None
