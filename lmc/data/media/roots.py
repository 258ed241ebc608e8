"""Where the paths in records start, and where they may lead. A downloaded data set must not name private files."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lmc.data.records import BadRecord


@dataclass(frozen=True)
class MediaRoot:
    own: Path | None  # the data's folder, unless it is on the hub
    chosen: Path | None = None  # the folder that `option` names, which is tried first
    option: str = "data.media_root"
    also: tuple[Path, ...] = ()  # further folders into which a path may lead

    @cached_property
    def _bounds(self) -> list[Path]:
        folders = [Path(os.path.realpath(folder)) for folder in (self.own, self.chosen, *self.also) if folder]
        # In Hugging Face's cache, each file of a snapshot is a link into the blobs beside it.
        snapshots = [parent for folder in folders for parent in folder.parents if parent.name == "snapshots"]
        return folders + [parent.with_name("blobs") for parent in snapshots]

    def place(self, path: str) -> Path:
        """The file that a record means, which may be missing or out of bounds."""
        places = [folder / path for folder in (self.chosen, self.own) if folder] or [Path(path)]
        return next((place for place in places if os.path.exists(place)), places[0])

    def checked(self, path: str) -> Path:
        place = self.place(path)
        real = Path(os.path.realpath(place))
        if not any(map(real.is_relative_to, self._bounds)):
            raise BadRecord(
                f"it lies outside the data's folder, in {real.parent}. To allow that, give {self.option} a folder "
                "that holds it"
            )
        return place


ANYWHERE = MediaRoot(Path(), also=(Path("/"),))  # for the files that a user names in a command or a call
