"""Tables of weight names. One table serves import and export, so the two cannot drift apart.

A table maps our modules to theirs, with # for a layer's number and * for an expert's:

    {"layers.#.attention.query": "model.layers.#.self_attn.q_proj", "final_norm": "model.norm"}

Within a module, `kernel`, `scale` and `table` become `weight`, and `bias` stays. A key that names one parameter maps
to one tensor. Modules with the same counterpart are fused there, in the table's order.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from lmc.errors import UserError
from lmc.model.parameters import Params, Spec
from lmc.weights.huggingface.files import Tensors
from lmc.weights.source import Abstract

LEAVES = {"kernel": "weight", "scale": "weight", "table": "weight", "bias": "bias"}


class Entry(NamedTuple):
    """A counterpart that is not laid out like a `torch.nn.Linear`, whose matrix is [outputs, inputs]."""

    name: str
    inputs_first: bool = False  # [inputs, outputs], as in GPT-2
    by_head: bool = False  # fused modules alternate head by head, instead of following one another
    shape: tuple[int, ...] = ()  # any other layout: the shape of their tensor (but not of its bias) ...
    order: tuple[int, ...] = ()  # ... and the transposition after which it reshapes to ours


Table = Mapping[str, str | Entry]


class Link(NamedTuple):
    """One of their tensors, and the parameters of ours that it holds, or holds one expert of."""

    entry: Entry
    members: dict[str, Spec]
    expert: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.entry.shape:
            return self.entry.shape
        rows, groups, widths = self._grid()
        first = next(iter(self.members.values()))
        if first.role == "embedding":
            return first.shape
        if not _inputs(first):
            return (groups * sum(widths),)
        return (rows, groups * sum(widths)) if self.entry.inputs_first else (groups * sum(widths), rows)

    def join(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Their tensor, from the value of each member (for one expert, if they are stacked)."""
        if shape := self.entry.shape:
            order = self.entry.order or range(len(shape))
            return arrays[0].reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
        rows, groups, _ = self._grid()
        matrix = np.concatenate([array.reshape(rows, groups, -1) for array in arrays], -1).reshape(rows, -1)
        return (matrix if self.entry.inputs_first else matrix.T).reshape(self.shape)

    def part(self, tensor: np.ndarray, name: str) -> np.ndarray:
        """One member's value, from their tensor."""
        shape = self._own_shape(self.members[name])
        if self.entry.shape:
            return tensor.transpose(self.entry.order or range(tensor.ndim)).reshape(shape)
        rows, groups, widths = self._grid()
        matrix = tensor.T if _inputs(self.members[name]) and not self.entry.inputs_first else tensor
        parts = np.split(matrix.reshape(rows, groups, -1), np.cumsum(widths)[:-1], axis=-1)
        return parts[list(self.members).index(name)].reshape(shape)

    def _own_shape(self, spec: Spec) -> tuple[int, ...]:
        return spec.shape if self.expert is None else spec.shape[1:]

    def _grid(self) -> tuple[int, int, list[int]]:
        """Each member is viewed as [inputs, groups, its width], and fusing joins the widths."""
        first = next(iter(self.members.values()))
        rows = math.prod(first.shape[axis] for axis in _inputs(first))
        groups = first.shape[-2] if self.entry.by_head else 1
        return rows, groups, [math.prod(self._own_shape(spec)) // (rows * groups) for spec in self.members.values()]


def _inputs(spec: Spec) -> tuple[int, ...]:
    return (0,) if spec.role == "router" else spec.inputs


def counterpart(table: Table, name: str) -> Entry | None:
    """The table's entry for one of our modules or parameters, with its layer numbers filled in."""
    found = table.get(name) or table.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "#", name))
    if found is None:
        return None
    entry, numbers = Entry(found) if isinstance(found, str) else found, iter(re.findall(r"\.(\d+)(?=\.|$)", name))
    return entry._replace(name=re.sub("#", lambda _: next(numbers), entry.name))


def links(table: Table, wanted: Mapping[str, Spec]) -> dict[str, Link]:
    """Their tensors by name, for the parameters in `wanted`, all of which the table must cover."""
    places = {key: place for place, key in enumerate(table)}
    found: dict[str, Link] = {}
    for name in sorted(wanted, key=lambda name: places.get(re.sub(r"\.\d+\.", ".#.", name).rpartition(".")[0], 0)):
        module, _, leaf = name.rpartition(".")
        if (entry := counterpart(table, name)) is None:
            entry = counterpart(table, module)
            assert entry is not None, f"the table lacks {name}"
            entry = entry._replace(name=f"{entry.name}.{LEAVES[leaf]}", shape=() if leaf == "bias" else entry.shape)
        for expert in range(wanted[name].shape[0]) if "*" in entry.name else (None,):
            link = found.setdefault(entry.name.replace("*", str(expert)), Link(entry, {}, expert))
            link.members[name] = wanted[name]
    return found


def renamed(table: Table, rename: Callable[[str], str]) -> Table:
    """The same table with their names changed, as when a model lies inside another."""
    return {
        ours: rename(theirs) if isinstance(theirs, str) else theirs._replace(name=rename(theirs.name))
        for ours, theirs in table.items()
    }


def check_tensors(tensors: Tensors, expected: Mapping[str, tuple[int, ...]], ignored: str = "(?!)") -> None:
    """Refuse files that do not hold just these shapes, and tensors in whose names the pattern `ignored` is found."""
    held = tensors.shapes
    problems = {
        "Missing": expected.keys() - held.keys(),
        "Unexpected": [
            name for name in held.keys() - expected.keys() if all(held[name]) and not re.search(ignored, name)
        ],
        "Wrong shape": [
            f"{name} is {list(held[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if held.get(name, shape) != shape
        ],
    }
    if lines := [f"{kind} ({len(names)}): {_some(names)}" for kind, names in problems.items() if names]:
        raise UserError("\n".join([f"The weights of {tensors.where} do not fit its config.", *lines]))


def _some(names: Collection[str], most: int = 20) -> str:
    return ", ".join(sorted(names)[:most]) + (", ..." if len(names) > most else "")


def reader(tensors: Tensors, linked: Mapping[str, Link], ignored: str = "(?!)") -> Callable[[Abstract], Params]:
    """Check the files, and return a `Source.read`. The host holds one parameter at a time."""
    check_tensors(tensors, {name: link.shape for name, link in linked.items()}, ignored)
    holders: dict[str, list[str]] = {}
    for theirs, link in linked.items():
        for ours in link.members:
            holders.setdefault(ours, []).append(theirs)

    def value(name: str) -> np.ndarray:
        parts = [linked[theirs].part(tensors[theirs], name) for theirs in holders[name]]
        return parts[0] if linked[holders[name][0]].expert is None else np.stack(parts)

    return lambda wanted: {name: place(value(name), like) for name, like in wanted.items()}


def place(value: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Give each of this host's devices its slice of `value`, in the type asked for."""
    sharding = like.sharding or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    return jax.make_array_from_callback(like.shape, sharding, lambda at: np.ascontiguousarray(value[at], like.dtype))
