"""The symmetries of hidden units, and how alike two models' units and experts are."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from lmc.config import MoeConfig
from lmc.ops.activations import Activation, Clamped, activate
from lmc.symmetry.groups import Array, Order, Scales, assign
from lmc.symmetry.slots import Slot, Symmetry, Weights, gather


class RouterColumns(NamedTuple):
    slots: tuple[Slot, ...]
    moe: MoeConfig

    def logits(self, weights: Weights) -> Array:
        """Columns, or logits if the input was captured. Softmax ignores what all experts share, so that is removed."""
        logits = gather(weights, self.slots)[0]
        return logits - logits.mean(1, keepdims=True) if self.moe.router == "softmax" else logits

    def gates(self, weights: Weights) -> Array:
        """Each expert's weight for each captured token, apart from the balancing bias and limits on groups."""
        logits = self.logits(weights)
        scores = scipy.special.softmax(logits, axis=1) if self.moe.router == "softmax" else scipy.special.expit(logits)
        return (scores * (scores >= np.sort(scores)[:, -self.moe.chosen, None])).T


class Units(NamedTuple):
    """The hidden units of an MLP, or of a stack of experts."""

    up: tuple[Slot, ...]
    gate: tuple[Slot, ...]
    down: tuple[Slot, ...]
    activation: Activation
    scales: Scales | None = None
    router: RouterColumns | None = None

    def symmetries(self, part: str, size: int, count: int = 1) -> Iterator[Symmetry]:
        order = Symmetry("units", part, Order(), self.up + self.gate + self.down, size, count, self.similarity)
        if isinstance(self.activation, Clamped):
            order = replace(order, left_alone="hidden units keep their scale, as they are clamped")
        yield order
        if self.scales:
            yield replace(order, kind="scales", group=self.scales, slots=self.up + self.down, similarity=None)

    def features(self, weights: Weights) -> list[Array]:
        """What goes into each unit, what comes out of it and any gate, each as [S, rows, units], freed of scale."""
        up, down = gather(weights, self.up), gather(weights, self.down)
        gate = [gather(weights, self.gate)] if self.gate else []
        if self.up[0].source in weights:
            up = np.asarray(activate(self.activation, up, gate[0] if gate else None))
            up = up * self.router.gates(weights)[..., None] if self.router else up
            up = (up - up.mean(1, keepdims=True)) / np.float32(up.shape[1] ** 0.5)
            return [up, down]
        return [*(self.scales.balanced(up, down) if self.scales else (up, down)), *gate]

    def compare(self, a: Sequence[Array], b: Sequence[Array], captured: bool) -> Array:
        up, down, *gate = (ours.mT @ theirs for ours, theirs in zip(a, b, strict=True))
        if captured:
            return up * down
        return np.abs(up + down) + gate[0] if gate else up + down

    def similarity(self, a: Weights, b: Weights) -> Array:
        return self.compare(self.features(a), self.features(b), self.up[0].source in a)


def expert_similarity(units: Units, cost: str, a: Weights, b: Weights) -> Array:
    """By the router's columns, by Gram matrices of the experts' weights, or by how well their units can be paired."""
    assert units.router
    if cost == "gate":
        return (units.router.logits(a).T @ units.router.logits(b))[None]
    ours, theirs = (list(zip(*units.features(weights), strict=True)) for weights in (a, b))

    def alike(one: Sequence[Array], other: Sequence[Array]) -> float:
        if cost == "expert":
            return sum(np.square(x.T @ y).sum() for x, y in zip(one, other, strict=True))
        pairs = units.compare(one, other, units.up[0].source in a)
        return pairs[np.arange(len(pairs)), assign(pairs)].sum()

    return np.array([[[alike(one, other) for other in theirs] for one in ours]])
