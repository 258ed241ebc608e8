"""Paths on which each head's query/key and value/output products are interpolated, rather than their factors.

(1 - t) X Y + t X' Y' is the product of [X, X'] and [(1 - t) Y; t Y']. So a head of twice the size, with both models'
factors side by side, holds every point of the path exactly, and no head need be as wide as the stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from lmc.connectivity.alignment.catalogue import symmetries
from lmc.errors import UserError
from lmc.model.decoder import Decoder, shared_decoder
from lmc.model.parameters import specs
from lmc.symmetry.groups import Array, General
from lmc.symmetry.slots import Slot, Weights


@dataclass(frozen=True, eq=False)
class Products:
    model: Decoder  # with heads of twice the size
    slots: tuple[Slot, ...]  # of the factors
    gains: dict[str, float]  # on the parameters that would otherwise feel the heads' new size

    def widen(self, mean: Weights, ends: Sequence[Weights], shares: Sequence[Array]) -> Weights:
        """The `mean` of two models, with the same mean of their products. `shares` sum to 1, and may be traced."""
        point = dict(mean)
        for slot in self.slots:
            if slot.name in point:
                point[slot.name] = _side_by_side(slot, mean[slot.name], [end[slot.name] for end in ends], shares)
        for name, spec in specs(self.model).items():
            array = point[name]
            if array.shape != spec.shape:  # values that RoPE or a norm acts on stay factored, and leave room
                room = [(0, new - old) for new, old in zip(spec.shape, array.shape, strict=True)]
                point[name] = array.__array_namespace__().pad(array, room)
        return point | {name: point[name] * gain for name, gain in self.gains.items()}


def _side_by_side(slot: Slot, mean: Array, ends: Sequence[Array], shares: Sequence[Array]) -> Array:
    xp = mean.__array_namespace__()
    whole = xp.moveaxis(mean, slot.axis, 0)
    start, stop, _ = slot.span.indices(len(whole))
    factors = [xp.moveaxis(end, slot.axis, 0)[start:stop] for end in ends]
    if slot.power < 0:
        factors = [factor * share for factor, share in zip(factors, shares, strict=True)]
    return xp.moveaxis(xp.concat([whole[:start], *factors, whole[stop:]]), 0, slot.axis)


@cache
def products_of(model: Decoder) -> Products:
    """Only the products of two factors are multiplied out: those with any invertible map as a symmetry."""
    refusal = "--parameterization products does not apply"
    if model.adapter.kind:
        raise UserError(f"{refusal} to adapters. lmc export --merge folds LoRA and IA3 into the weights.")
    maps = [s for s in symmetries(model) if s.kind == "head-maps" and isinstance(s.group, General)]
    options: dict[str, object] = {}
    gains: dict[str, float] = {}
    for layer, block in enumerate(model.layers):
        doubled = block.attention.doubled(model.config)
        if doubled is None:
            raise UserError(f"{refusal}: the heads of layer {layer}'s {block.spec.attention} attention cannot widen.")
        options |= doubled.options
        for module, gain in doubled.gains.items():
            gains |= {name: gain for name in specs(model) if name.startswith(f"layers.{layer}.attention.{module}.")}
    wide = shared_decoder(model.config.replace(options), model.adapter)
    return Products(wide, tuple(slot for symmetry in maps for slot in symmetry.slots), gains)
