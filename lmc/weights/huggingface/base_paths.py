"""How an exported adapter names a local base."""

import os
from pathlib import Path


def relative_name(base: str, export: Path) -> str:
    """How an export names a local base. Exports get shared, so it is ../NAME where a path would reveal too much."""
    if not os.path.isabs(base):
        return base
    place = Path(os.path.realpath(Path(base).parent), Path(base).name)
    shared = Path(os.path.commonpath([place, export]))
    if shared == Path(shared.root) or Path.home().name in place.parent.relative_to(shared).parts:
        return f"../{place.name}"
    return os.path.relpath(place, export)


def name_from_here(base: str) -> str | None:
    """PEFT follows a local base's path from the working directory. Given only if it lies within, and names no home."""
    place, here = Path(os.path.realpath(Path(base).parent), Path(base).name), Path.cwd()
    if not (os.path.isabs(base) and place.is_relative_to(here)) or here == Path(here.root):
        return None
    path = place.relative_to(here)
    return None if Path.home().name in path.parent.parts else f"./{path}"


def full_name(base: str, export: Path) -> str:
    """The inverse of `relative_name`."""
    if base.partition("/")[0] != "..":
        return base
    return os.path.normpath(os.path.join(os.path.realpath(export), base))
