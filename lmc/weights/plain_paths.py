"""Symlinks for checkpoints with odd paths: Orbax reads a path as a glob, and TensorStore a backslash as a slash."""

import asyncio
import os
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from etils import epath

from lmc.config import migration
from lmc.weights.storage import exists, is_remote, listing

INDEX = "manifest.ocdbt"  # joins the stores that the hosts wrote


@contextmanager
def plain_path(folder: epath.Path) -> Iterator[epath.Path]:
    """Another name for a folder of arrays, whose parent exists."""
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
    parts = {name: place / name for place in places for name in listing(place) if name != "d"}  # d holds the index
    with tempfile.TemporaryDirectory(prefix="lmc-") as scratch:
        for name, part in parts.items():
            os.symlink(part, epath.Path(scratch, name))
        if any(name.startswith("ocdbt.process_") for name in parts):
            context = type_handlers.get_ts_context()
            merge = type_handlers.merge_ocdbt_per_process_files(epath.Path(scratch), context, use_zarr3=False)
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already has an event loop
                thread.submit(asyncio.run, merge).result()
        yield epath.Path(scratch)
