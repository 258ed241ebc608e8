"""How an adapter's export names a local base. Exports get shared, so they tell nothing of this machine's layout."""

import os
from pathlib import Path


def relative_name(base: str, export: Path) -> str:
    """The base's path relative to the export, or ../NAME where that would reveal a whole path or a home folder."""
    if not os.path.isabs(base):
        return base
    place = Path(os.path.realpath(Path(base).parent), Path(base).name)
    shared = Path(os.path.commonpath([place, export]))
    if shared == Path(shared.root) or Path.home().name in place.parent.relative_to(shared).parts:
        return f"../{place.name}"
    return os.path.relpath(place, export)


def full_name(base: str, export: Path) -> str:
    """The base that an export of ours names."""
    if base.partition("/")[0] != "..":
        return base
    return os.path.normpath(os.path.join(os.path.realpath(export), base))
