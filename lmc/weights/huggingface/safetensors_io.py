"""Safetensors, in one file or in shards, read and written a tensor at a time."""

import hashlib
import math
import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors asks for by name)
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from lmc.errors import RunError, UserError
from lmc.weights.huggingface import mxfp4
from lmc.weights.huggingface.files import WEIGHTS, Folder, json_bytes

SHARD_BYTES = 2 * 2**30  # in float32; about twice this is in memory at once
NAMES_SHOWN = 20
FLOATS = ("F64", "F32", "F16", "BF16")


class Tensors:
    """The tensors of one safetensors file, or of the shards that its index lists. MXFP4 is seen unpacked."""

    def __init__(self, folder: Folder, name: str = WEIGHTS) -> None:
        self.where, index = folder.name, f"{name}.index.json"
        names = [name]
        if folder.has(index) and not folder.has(name):
            listed = folder.json(index).get("weight_map")
            names = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
            if not names or any(Path(shard).name != shard for shard in names):
                raise UserError(f"The weight_map of {folder.name}/{index} must name files in the same folder.")
        self.paths = [folder.weights(shard) for shard in names]
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.metadata: dict[str, str] = {}
        self._places: dict[str, Path] = {}
        for path in self.paths:
            with _open(path) as file:
                self.metadata |= file.metadata() or {}
                for key in file.keys():  # noqa: SIM118
                    if key in self._places:
                        raise UserError(f"{key} is in both {self._places[key]} and {path}. Fetch the model again.")
                    self._places[key], self.shapes[key] = path, tuple(file.get_slice(key).get_shape())
        self.shapes = mxfp4.unpacked_shapes(self.shapes)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._places:
            return mxfp4.unpack(*(self._read(name + ending, ("U8",)) for ending in (mxfp4.BLOCKS, mxfp4.SCALES)))
        return self._read(name, FLOATS)

    def _read(self, name: str, kinds: tuple[str, ...]) -> np.ndarray:
        # A file that stayed open would keep every page that was read in this process's memory.
        with _open(self._places[name]) as file:
            kind = file.get_slice(name).get_dtype()
            if kind not in kinds:
                raise UserError(
                    f"{name} in {self.where} has the type {kind}. Quantised weights are read only in MXFP4."
                )
            return np.asarray(file.get_tensor(name))

    def check(self, expected: Mapping[str, tuple[int, ...]], ignored: str = "(?!)") -> None:
        """Refuse files that do not hold just these shapes. Further tensors may have names that `ignored` finds."""
        held = self.shapes
        extra = [name for name in held.keys() - expected.keys() if all(held[name]) and not re.search(ignored, name)]
        misshapen = [name for name, shape in expected.items() if held.get(name, shape) != shape]
        problems = {
            "Missing": expected.keys() - held.keys(),
            "Unexpected": extra,
            "Wrong shape": [f"{name} is {list(held[name])}, not {list(expected[name])}" for name in misshapen],
        }
        lines = [f"{kind} ({len(names)}): {_some(names)}" for kind, names in problems.items() if names]
        if lines:
            raise UserError("\n".join([f"The weights of {self.where} do not fit its config.", *lines]))

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(sorted(map(_digest, self.paths))).encode()).hexdigest()


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + (", ..." if len(names) > NAMES_SHOWN else "")


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "np")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged or incomplete ({error}). Fetch or copy it again.") from None


def _digest(path: Path) -> str:
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name  # the hub's cache names a large file after its SHA-256
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    try:
        save_file(dict(tensors), path, {"format": "pt", **metadata})
    except SafetensorError as error:
        raise RunError(f"Cannot write {path.name} ({error}). Put that right, and export again.") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library's temporary file is private


def write_shards(
    path: Path, shapes: Mapping[str, tuple[int, ...]], fetch: Callable[[list[str]], Mapping[str, np.ndarray]]
) -> None:
    """One file, or else numbered ones and their index. `fetch` gives the tensors of one file."""
    shards: list[list[str]] = [[]]
    filled = total = 0
    for name, shape in shapes.items():
        size = 4 * math.prod(shape)
        if filled and filled + size > SHARD_BYTES:
            shards, filled = [*shards, []], 0
        shards[-1].append(name)
        filled += size
    places: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = path if len(shards) == 1 else path.with_stem(f"{path.stem}-{number:05}-of-{len(shards):05}")
        tensors = fetch(names)
        write_tensors(file, tensors, {})
        places |= dict.fromkeys(names, file.name)
        total += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if len(shards) > 1:
        Path(f"{path}.index.json").write_bytes(json_bytes({"metadata": {"total_size": total}, "weight_map": places}))


def cast(name: str, value: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "float16" and np.abs(value).max() > np.finfo(np.float16).max:
        raise UserError(f"{name} has values too large for float16. Export in bfloat16 or float32.")
    return np.asarray(value, dtype, "C")  # safetensors writes memory as it lies, whatever the strides
