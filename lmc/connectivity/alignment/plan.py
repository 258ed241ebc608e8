"""Which symmetries apply to a set of models, and the form in which they do."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lmc.connectivity.alignment.catalogue import DECODER, symmetries
from lmc.connectivity.alignment.folding import fold, loosen, loosened
from lmc.connectivity.options import Alignment
from lmc.errors import UserError
from lmc.model.adapters import is_adapter
from lmc.model.decoder import Decoder, shared_decoder
from lmc.model.parameters import specs
from lmc.symmetry.groups import Continuous
from lmc.symmetry.slots import Slot, Symmetry, Weights


@dataclass(frozen=True)
class AlignmentPlan:
    stored: Decoder
    model: Decoder  # holds the weights once they are loosened
    symmetries: list[Symmetry]
    unaligned: list[str]  # parts that differ but cannot be aligned, each with the reason

    @property
    def norms(self) -> dict[str, tuple[Slot, ...]]:
        """Those to be folded, with their readers."""
        return {norm: readers for symmetry in self.symmetries for norm, readers in symmetry.folds.items()}

    @property
    def kinds(self) -> list[str]:
        return list(dict.fromkeys(symmetry.kind for symmetry in self.symmetries))

    @property
    def parameterization(self) -> str:
        return "folded" if "final_norm" in self.norms else "latents folded" if self.norms else "stored"

    def loosen(self, weights: Weights) -> Weights:
        return loosen(weights, self.stored.config, self.model.config)

    def fold(self, weights: Weights) -> Weights:
        """Stored weights in the form on which the symmetries act."""
        return fold(self.loosen(weights), self.norms)


def make_plan(model: Decoder, runs: Sequence[Weights], options: Alignment, length: int = 0) -> AlignmentPlan:
    """Every allowed symmetry whose matrices all differ among `runs`: one that they share has fixed its basis.

    `length` is that of the longest row that will be scored.
    """
    config, first = model.config, runs[0]
    for layer in options.layers or ():
        if not 0 <= layer < config.layers:
            raise UserError(f"--layers names layer {layer}, but the layers are numbered 0 to {config.layers - 1}.")
    differing = {name for name in first if not all(np.array_equal(first[name], run[name]) for run in runs[1:])}
    gains = [name for name, spec in specs(model).items() if spec.role == "gain"]
    even_gains = frozenset(name for name in gains if all(np.ptp(run[name]) == 0 for run in runs))
    outside = sorted({name.partition(".")[0] for name in first if not name.startswith(DECODER)})
    unaligned = [f"{part}: not a part of the language model" for part in outside if _touches(differing, part)]

    def usable(symmetry: Symmetry) -> bool:
        matrices = {slot.name for slot in symmetry.slots if slot.name in first and not slot.name.endswith("bias")}
        matrices = {name for name in matrices if first[name].ndim > 1}
        if not options.allows(symmetry.kind, symmetry.layer) or not matrices <= differing:
            return False
        if obstacle := _obstacle(symmetry, matrices, first, outside):
            unaligned.append(f"{symmetry.part}: {obstacle}")
        return not obstacle

    chosen = list(filter(usable, symmetries(model, options.expert_cost, even_gains)))
    kinds = {symmetry.kind for symmetry in chosen}
    if idle := set(options.symmetries or ()) - kinds - set(options.without):
        raise UserError(f"--symmetries {min(idle)} would change nothing: no part that differs has that symmetry.")
    if options.expert_cost and "experts" not in kinds:
        raise UserError("--expert-cost would change nothing: no experts are being paired.")
    learns = any(symmetry.kind == "units" or isinstance(symmetry.group, Continuous) for symmetry in chosen)
    if options.method == "learned" and chosen and not learns:
        raise UserError(f"--align learned cannot refine {' or '.join(sorted(kinds))}. Give --align weights.")
    rotates, loose = "residual-rotation" in kinds, model
    if rotates or "residual-order" in kinds:
        loose = shared_decoder(loosened(config, rotates, length), model.adapter)
        stream = symmetries(loose, options.expert_cost, even_gains)
        wanted = "residual-rotation" if rotates else "residual-order"
        chosen = [s for s in stream if s.kind == wanted] + [s for s in chosen if s.layer is not None]

    return AlignmentPlan(model, loose, chosen, list(dict.fromkeys(unaligned)))


def _touches(names: set[str], part: str) -> bool:
    return any(name.startswith(f"{part}.") for name in names)


def _obstacle(symmetry: Symmetry, matrices: set[str], weights: Weights, outside: list[str]) -> str | None:
    """What would have to move with a symmetry's weights, but does not."""
    adapters = {name for name in weights if is_adapter(name)}
    if symmetry.layer is None and outside:
        return "media encoders write into it"
    if all(map(is_adapter, matrices)):
        return None
    if adapters if symmetry.layer is None else _touches(adapters, symmetry.part):
        return "it differs under an adapter; lmc export --merge folds LoRA and IA3 into the weights"
    return None
