"""A symmetry: a group, and the places in the weights on which it acts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from lmc.config import ModelConfig
from lmc.symmetry.groups import Array, Group, Order, Sides

# Parameters by name, on the host. For activation matching it also holds what modules received or returned, as
# [tokens, values] under MODULE.input or MODULE.output, and these move with the weights.
Weights = dict[str, Array]
WHOLE = slice(None)


def is_activation(name: str) -> bool:
    return name.endswith((".input", ".output"))


class Slot(NamedTuple):
    """One axis of one array. A slot whose array the model lacks, such as a bias, is passed over."""

    name: str
    axis: int  # counted from the front
    power: int = 1  # 1 writes the space, -1 reads it, and 0 only follows its order
    stack: int | None = None  # the axis of heads or experts
    span: slice = WHOLE
    source: str | None = None  # the activations that a writing kernel receives

    def rows(self, array: Array, count: int | None = None) -> Array:
        """As [count, rows, size], in which neighbours along `stack` share a space; by default each has its own."""
        moved = self._to_front(array)[..., self.span]
        return moved.reshape(count or len(moved), -1, moved.shape[-1])

    def changed(self, array: Array, count: int, change: Callable[[Array], Array]) -> Array:
        """`array` with `change` made to its rows."""
        xp, moved = array.__array_namespace__(), self._to_front(array)
        new = change(self.rows(array, count)).reshape(*moved.shape[:-1], -1)
        if new.shape != moved.shape:
            start, stop, _ = self.span.indices(moved.shape[-1])
            new = xp.concat([moved[..., :start], new, moved[..., stop:]], axis=-1)
        if self.stack is None:
            return xp.moveaxis(new[0], -1, self.axis)
        return xp.moveaxis(new, (0, -1), (self.stack, self.axis))

    def _to_front(self, array: Array) -> Array:
        xp = array.__array_namespace__()
        if self.stack is None:
            return xp.moveaxis(array, self.axis, -1)[None]
        return xp.moveaxis(array, (self.stack, self.axis), (0, -1))


def writer(
    linear: str, axis: int, source: str | None, stack: int | None = None, span: slice = WHOLE, power: int = 1
) -> tuple[Slot, ...]:
    """An output axis of a kernel, and of its bias, which lacks the kernel's axis of inputs."""
    kernel = Slot(f"{linear}.kernel", axis, power, stack, span, source)
    return kernel, Slot(f"{linear}.bias", axis - 1, power, stack and stack - 1, span)


def gather(weights: Mapping[str, Array], slots: Sequence[Slot], count: int | None = None) -> Array:
    """The rows of all `slots`. Where a kernel's input was captured, its outputs stand in for it and its bias."""
    arrays = {slot.name: weights[slot.name] for slot in slots if slot.name in weights}
    for slot in slots:
        if slot.name in arrays and slot.source and slot.source in weights:
            kernel, seen = arrays[slot.name], weights[slot.source]
            experts = slot.stack == 0  # [experts, inputs, units], where others have their inputs first
            outputs = seen @ kernel if experts else np.tensordot(seen, kernel, 1)
            if (bias := arrays.pop(slot.name.replace(".kernel", ".bias"), None)) is not None:
                outputs = outputs + (bias[:, None] if experts else bias)
            arrays[slot.name] = outputs
    return np.concatenate([slot.rows(arrays[slot.name], count) for slot in slots if slot.name in arrays], axis=1)


class Place(NamedTuple):
    """Where a layer stands, for it to state its symmetries."""

    config: ModelConfig
    part: str  # the start of its parameters' names, such as layers.3.attention
    source: str  # the name of the activations that it receives
    expert_cost: str  # how experts are compared
    even_gains: frozenset[str]  # the norms' gains that are one number throughout, in every model


@dataclass(frozen=True, eq=False)
class Symmetry:
    kind: str  # one of `lmc.connectivity.options.KINDS`
    part: str  # the module, such as layers.3.attention
    group: Group
    slots: tuple[Slot, ...]
    size: int
    count: int = 1
    # For an order: [count, A's entries, B's entries], unchanged by the symmetries inside an entry.
    similarity: Callable[[Weights, Weights], Array] | None = None
    # For a space that many parts share: the arrays that no other symmetry moves, from which a first fit can start.
    anchors: tuple[str, ...] = ()
    # Norms whose gains must first be folded into these readers.
    folds: Mapping[str, tuple[Slot, ...]] = field(default_factory=dict)
    # Where a plainer layer would have a larger group: what this one leaves undone, and why.
    left_alone: str = ""

    @property
    def layer(self) -> int | None:
        return int(self.part.split(".")[1]) if self.part.startswith("layers.") else None

    def sides(self, weights: Weights) -> Sides:
        writers, readers = ([slot for slot in self.slots if slot.power == power] for power in (1, -1))
        written = gather(weights, writers, self.count)
        return written, gather(weights, readers, self.count) if readers else written[:, :0]

    def apply(self, weights: Weights, element: Array) -> Weights:
        """Other weights that compute the same function."""
        if isinstance(self.group, Order) and (element == np.arange(self.size)).all():
            return weights
        moved = dict(weights)
        for slot in self.slots:
            if slot.name in moved:
                act = partial(self.group.act, element=element, power=slot.power)
                moved[slot.name] = slot.changed(moved[slot.name], self.count, act)
        return moved
