"""Keeping the token cache within its size. Whoever uses an entry holds a shared lock on its index."""

import fcntl
import logging
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

INDEX = "index"
ENTRY = re.compile(r"[0-9a-f]{32}(\.partial)?")  # The user may keep other things in the same folder.
GRACE_SECONDS = 24 * 3600  # A preempted job holds no lock while it waits to run again.


def evict(cache: Path, limit_gb: float | None) -> None:
    """Remove this user's entries that were used longest ago, until the rest fit or are all in use.

    With no limit given, the cache may take half of the room that it has, and keeps what was used in the last day.
    """
    entries = []
    for folder in filter(_is_entry, cache.iterdir()):
        with suppress(OSError):  # Another process may be evicting too.
            size = sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file())
            entries.append((folder.stat().st_mtime, size, folder))
    total = sum(size for _, size, _ in entries)
    limit = (total + shutil.disk_usage(cache).free) / 2 if limit_gb is None else limit_gb * 1e9
    before, freed = time.time() - GRACE_SECONDS if limit_gb is None else float("inf"), 0
    for used, size, folder in sorted(entries):
        if total - freed > limit and used < before and _removed(folder):
            freed += size
    if freed:
        log.info(
            "Removed %.3g GB from the token cache, which may hold %.3g GB (data.cache_gb)", freed / 1e9, limit / 1e9
        )


def _is_entry(path: Path) -> bool:
    with suppress(OSError):
        is_ours = ENTRY.fullmatch(path.name) and path.with_suffix(".lock").exists()
        return bool(is_ours) and path.is_dir() and path.stat().st_uid == os.getuid()
    return False


def _removed(folder: Path) -> bool:
    """An entry stays if it is in use or being built."""
    with suppress(OSError), folder.with_suffix(".lock").open("r+b") as building:
        fcntl.flock(building, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with (folder / INDEX).open("ab") as index:
            fcntl.flock(index, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Nobody finds half of an entry, and a kill leaves only what the next build clears away.
            partial = folder.rename(folder.with_suffix(".partial"))
        shutil.rmtree(partial)
        return True
    return False
