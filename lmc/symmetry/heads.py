"""The symmetries that every kind of attention has, and how alike two models' heads are."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from lmc.symmetry.groups import TINY, Array, General, Order, Rotary
from lmc.symmetry.slots import Slot, Symmetry, Weights, gather, writer


def value_map(part: str, source: str, size: int, groups: int) -> Symmetry:
    """Any invertible map between the projections `value` and `out`."""
    slots = (*writer(f"{part}.value", 2, source, 1), Slot(f"{part}.out.kernel", 1, -1, 0))
    return Symmetry("head-maps", part, General(), slots, size, groups)


def head_order(part: str, maps: list[Symmetry], heads: int, groups: int) -> Symmetry:
    """Whatever the maps treat head by head moves with its head. `maps` starts with that of the values."""
    axes = {slot.name: slot.stack for inner in maps for slot in inner.slots if slot.stack is not None}
    slots = (*(Slot(name, axis) for name, axis in axes.items()), Slot(f"{part}.sinks", 0))
    similarity = partial(_head_similarity, maps[0], maps[1:], heads)
    return Symmetry("heads", part, Order(heads // groups), slots, heads, similarity=similarity)


def _head_similarity(values: Symmetry, scores: Sequence[Symmetry], heads: int, a: Weights, b: Weights) -> Array:
    """Inner products of the heads' value/output products and of their query/key products, which count equally."""
    total = 0
    for maps in ([values], scores):
        products = sum(_product_overlap(symmetry, heads, a, b) for symmetry in maps)
        products = np.asarray(products, np.float64)  # squares of products of activations can pass float32's range
        total = total + products / (np.linalg.norm(products) + TINY)
    return np.asarray(total)[None]


def _product_overlap(symmetry: Symmetry, heads: int, a: Weights, b: Weights) -> Array:
    """Found from small overlaps, without multiplying any head out. Under RoPE each frequency is its own product."""
    overlaps, group = [], symmetry.group
    pairing = getattr(group, "pairing", None)
    for power in (1, -1):
        slots = [slot for slot in symmetry.slots if slot.power == power]
        ours, theirs = (np.repeat(rows, heads // len(rows), 0) for rows in (gather(a, slots), gather(b, slots)))
        if pairing:
            ours, theirs = (Rotary(pairing).as_complex(rows).transpose(2, 0, 1) for rows in (ours, theirs))
            overlaps.append((ours.conj() @ theirs.mT).transpose(1, 2, 0))
        else:
            overlaps.append(np.tensordot(ours, theirs, (1, 1)).swapaxes(1, 2).reshape(heads, heads, -1))
    return (overlaps[0] * overlaps[1].conj()).real.sum(-1)
