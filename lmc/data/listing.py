"""The files at an address, or those that a pattern matches, in the shape of a local folder."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from lmc.config.addresses import is_address, is_pattern
from lmc.data.remote import RemoteFile, fixed_part, list_files
from lmc.errors import UserError

File = Path | RemoteFile


@dataclass(frozen=True, eq=False)
class Folder:
    """It offers as much of `Path` as finding the splits takes."""

    path: str
    files: Mapping[str, File]  # by their paths inside it

    def __str__(self) -> str:
        return self.path

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def is_dir(self) -> bool:
        return True

    def iterdir(self) -> Iterator["File | Folder"]:
        below: dict[str, dict[str, File]] = defaultdict(dict)
        for path, file in self.files.items():
            name, _, rest = path.partition("/")
            if rest:
                below[name][rest] = file
            else:
                yield file
        yield from (Folder(f"{self.path}/{name}", files) for name, files in below.items())


Place = File | Folder


def size_of(file: File) -> int:
    return file.size if isinstance(file, RemoteFile) else file.stat().st_size


def is_listed(name: str) -> bool:
    return is_address(name) or is_pattern(name)


def listed(name: str) -> RemoteFile | Folder:
    """What an address or a pattern leads to."""
    if not is_address(name):
        return _matches(Path(name))
    files = list_files(name)
    root = fixed_part(name) if is_pattern(name) else name.rstrip("/")
    if files[0].address == root:
        return files[0]
    return Folder(root, {file.address.removeprefix(f"{root}/"): file for file in files})


def is_one_file(name: str) -> bool:
    return isinstance(listed(name), RemoteFile) if is_address(name) else os.path.isfile(os.path.expanduser(name))


def _matches(pattern: Path) -> Folder:
    root = next(parent for parent in pattern.parents if os.path.isdir(parent))  # whose own name is no pattern
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    files = {name: root / name for name in names if not (root / name).is_dir()}
    if not files:
        raise UserError(f"No file matches {pattern}." + " For the files in those folders, add /**" * bool(names))
    return Folder(str(root), files)
