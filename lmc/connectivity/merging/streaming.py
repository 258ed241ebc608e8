"""Sequences of models that stay on the disk, so that a merge of many holds no more than a merge of two."""

import tempfile
from collections.abc import Callable, Iterable, MutableSequence, Sequence
from typing import Any

import numpy as np
from etils import epath

from lmc.errors import UserError
from lmc.symmetry.slots import Weights
from lmc.weights.storage import exists, is_remote, locate, writing


class OnDemand(Sequence[Weights]):
    """The models that `read` gives for `indices`, each read again whenever it is asked for."""

    def __init__(self, read: Callable[[int], Weights], indices: Sequence[int]) -> None:
        self._read, self._indices = read, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return OnDemand(self._read, self._indices[index])
        return self._read(self._indices[index])


class Spilled(MutableSequence[Weights]):
    """Models in temporary files beside the folder `out`, since /tmp is often held in memory.

    The files have no names, so the system frees them however the process ends.
    """

    def __init__(self, out: epath.Path, models: Iterable[Weights]) -> None:
        near = locate(".") if is_remote(out) else out
        self._folder = next(filter(exists, [near, *near.parents]))
        self._files: list[np.lib.npyio.NpzFile] = []
        self.extend(models)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return OnDemand(self.__getitem__, range(len(self))[index])
        return dict(self._files[index])

    def __setitem__(self, index: Any, weights: Any) -> None:
        self._files[index] = self._write(weights)

    def __delitem__(self, index: Any) -> None:
        del self._files[index]

    def insert(self, index: int, weights: Weights) -> None:
        self._files.insert(index, self._write(weights))

    def _write(self, weights: Weights) -> np.lib.npyio.NpzFile:
        with writing(f"an aligned model to {self._folder}", UserError):
            file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            np.savez(file, **weights)
        return np.lib.npyio.NpzFile(file, own_fid=True)
