"""Tables of weight names. One table serves import and export, so the two cannot drift apart.

A table maps our modules to theirs, with # for a layer's number and * for an expert's:

    {"layers.#.attention.query": "model.layers.#.self_attn.q_proj", "final_norm": "model.norm"}

Within a module, `kernel`, `scale` and `table` become `weight`, and `bias` stays. A key that names one parameter maps
to one tensor. Modules with the same counterpart are fused there, in the table's order.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from lmc.errors import UserError
from lmc.model.parameters import Params, Spec
from lmc.weights.huggingface.safetensors_io import Tensors
from lmc.weights.source import Abstract

LEAVES = {"kernel": "weight", "scale": "weight", "table": "weight", "bias": "bias"}
LAYER_NUMBER = r"(?<=\b(?:layers|blocks)\.)\d+"
Transform = Callable[[np.ndarray], np.ndarray]  # keeps the shape


class TensorLayout(NamedTuple):
    """Their module or tensor, where it differs from a `torch.nn.Linear`, whose matrix is [outputs, inputs]."""

    name: str
    inputs_first: bool = False  # [inputs, outputs], as in GPT-2
    by_head: bool = False  # fused modules alternate head by head, instead of following one another
    shape: tuple[int, ...] | None = None  # any other layout: the shape of their tensor (but not of its bias) ...
    order: tuple[int, ...] = ()  # ... and the transposition after which it reshapes to ours
    transforms: tuple[Transform, Transform] | None = None  # their values to ours, and back; not for a bias
    interleaved: bool = False  # fused modules alternate output by output
    stacked: bool = False  # one tensor holds all experts, with its axes in the order of ours


WeightNames = dict[str, str | TensorLayout]


class Link(NamedTuple):
    """One of their tensors, and the parameters of ours that it holds, or holds one expert of."""

    layout: TensorLayout
    members: dict[str, Spec]
    expert: int | None = None

    @property
    def first(self) -> str:
        return next(iter(self.members))

    @property
    def spec(self) -> Spec:
        """Of the first member. All have its role and inputs."""
        return self.members[self.first]

    @property
    def shape(self) -> tuple[int, ...]:
        if self.layout.shape is not None:
            return self.layout.shape
        rows, groups, widths = self._grid()
        if self.spec.role == "embedding":
            return self.spec.shape
        if self.layout.stacked:
            return (*self.spec.shape[:-1], groups * sum(widths))
        if not _inputs(self.spec):
            return (groups * sum(widths),)
        return (rows, groups * sum(widths)) if self.layout.inputs_first else (groups * sum(widths), rows)

    def join(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Their tensor, from the value of each member (for one expert, if they are stacked)."""
        if self.layout.shape is not None:
            order = self.layout.order or range(len(self.shape))
            tensor = arrays[0].reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))
        else:
            rows, groups, _ = self._grid()
            matrix = np.concatenate([array.reshape(rows, groups, -1) for array in arrays], -1).reshape(rows, -1)
            tensor = (matrix.T if self._transposed else matrix).reshape(self.shape)
        return self.layout.transforms[1](tensor) if self.layout.transforms else tensor

    def part(self, tensor: np.ndarray, name: str) -> np.ndarray:
        """One member's value, from their tensor."""
        shape = self._own_shape(self.members[name])
        if self.layout.transforms:
            tensor = self.layout.transforms[0](tensor.astype(np.float32))
        if self.layout.shape is not None:
            return tensor.transpose(self.layout.order or range(tensor.ndim)).reshape(shape)
        rows, groups, widths = self._grid()
        matrix = tensor.T if _inputs(self.members[name]) and self._transposed else tensor
        parts = np.split(matrix.reshape(rows, groups, -1), np.cumsum(widths)[:-1], axis=-1)
        return parts[list(self.members).index(name)].reshape(shape)

    @property
    def _transposed(self) -> bool:
        return not (self.layout.inputs_first or self.layout.stacked)

    def _own_shape(self, spec: Spec) -> tuple[int, ...]:
        return spec.shape if self.expert is None else spec.shape[1:]

    def _grid(self) -> tuple[int, int, list[int]]:
        """Each member is viewed as [inputs, groups, its width], and fusing joins the widths."""
        shape, layout = self.spec.shape, self.layout
        rows = math.prod(shape[:-1] if layout.stacked else (shape[axis] for axis in _inputs(self.spec)))
        groups = shape[-2] if layout.by_head else shape[-1] if layout.interleaved else 1
        return rows, groups, [math.prod(self._own_shape(spec)) // (rows * groups) for spec in self.members.values()]


def _inputs(spec: Spec) -> tuple[int, ...]:
    return (0,) if spec.role == "router" else spec.inputs


def layout_of(names: WeightNames, name: str) -> TensorLayout | None:
    """Where one of our modules or parameters is kept, with its layer's number filled in."""
    found = names.get(name) or names.get(_with_wildcard(name))
    if found is None:
        return None
    layout = TensorLayout(found) if isinstance(found, str) else found
    number = re.search(LAYER_NUMBER, name)
    return layout._replace(name=layout.name.replace("#", number[0])) if number else layout


def _with_wildcard(name: str) -> str:
    return re.sub(LAYER_NUMBER, "#", name)


def links(names: WeightNames, wanted: Mapping[str, Spec]) -> dict[str, Link]:
    """Their tensors by name, for the parameters in `wanted`."""
    places = {key: place for place, key in enumerate(names)}
    found: dict[str, Link] = {}

    def place_in_table(name: str) -> int:
        key = _with_wildcard(name)
        return places.get(key.rpartition(".")[0], places.get(key, 0))

    for name in sorted(wanted, key=place_in_table):
        layout = layout_of(names, name) or _within_module(names, name)
        for expert in range(wanted[name].shape[0]) if "*" in layout.name else (None,):
            link = found.setdefault(layout.name.replace("*", str(expert)), Link(layout, {}, expert))
            link.members[name] = wanted[name]
    return found


def weight_name(names: WeightNames, module: str) -> str:
    return _within_module(names, f"{module}.kernel").name


def _within_module(names: WeightNames, name: str) -> TensorLayout:
    module, _, leaf = name.rpartition(".")
    layout = layout_of(names, module)
    if layout is None or leaf not in LEAVES:
        raise UserError(f"The model's family does not say where {name} is kept: add it to the family's names.")
    layout = layout._replace(name=f"{layout.name}.{LEAVES[leaf]}")
    return layout._replace(shape=None, transforms=None) if leaf == "bias" else layout


def with_prefixes(names: WeightNames, changes: Mapping[str, str]) -> WeightNames:
    """The same table with the starts of their names replaced, as when a model lies inside another."""

    def moved(theirs: str | TensorLayout) -> str | TensorLayout:
        if isinstance(theirs, TensorLayout):
            return theirs._replace(name=str(moved(theirs.name)))
        return next((new + theirs[len(old) :] for old, new in changes.items() if theirs.startswith(old)), theirs)

    return {ours: moved(theirs) for ours, theirs in names.items()}


def reader(tensors: Tensors, linked: Mapping[str, Link], ignored: str) -> Callable[[Abstract], Params]:
    """Check the files, and return a `Source.read`. The host holds one parameter at a time."""
    tensors.check({name: link.shape for name, link in linked.items()}, ignored)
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
    return jax.make_array_from_callback(like.shape, like.sharding, lambda at: np.asarray(value[at], like.dtype, "C"))
