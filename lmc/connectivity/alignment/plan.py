"""Which symmetries apply to a set of models, and the form in which they do."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from lmc.batch import Batch
from lmc.config import ModelConfig
from lmc.connectivity.alignment.catalogue import DECODER, symmetries
from lmc.connectivity.alignment.products import Products, products_of
from lmc.connectivity.measurement import output_change
from lmc.connectivity.merge_methods import average
from lmc.connectivity.options import Alignment
from lmc.errors import UserError
from lmc.model.adapters import is_adapter
from lmc.model.decoder import Decoder, shared_decoder
from lmc.model.parameters import specs
from lmc.ops.positions import sinusoids
from lmc.symmetry.groups import Continuous
from lmc.symmetry.slots import Slot, Symmetry, Weights


@dataclass(frozen=True)
class AlignmentPlan:
    stored: Decoder
    model: Decoder  # the same, but with its head untied or its sinusoids as a table where a symmetry needs that
    symmetries: list[Symmetry]
    unaligned: list[str]  # parts that differ but cannot be aligned, each with the reason
    options: Alignment

    @property
    def norms(self) -> dict[str, tuple[Slot, ...]]:
        """Those to be folded, with their readers."""
        return {norm: readers for symmetry in self.symmetries for norm, readers in symmetry.folds.items()}

    @property
    def matched(self) -> list[Symmetry]:
        """Those that bring B close to A. Gains instead shape the path between them."""
        return [symmetry for symmetry in self.symmetries if symmetry.kind != "gains"]

    @property
    def kinds(self) -> list[str]:
        return list(dict.fromkeys(symmetry.kind for symmetry in self.symmetries))

    @property
    def parameterization(self) -> str:
        form = "folded" if "final_norm" in self.norms else "latents folded" if self.norms else "stored"
        return f"{form}, products" if self.products else form

    @property
    def products(self) -> Products | None:
        return products_of(self.model) if self.options.parameterization == "products" else None

    @property
    def path_model(self) -> Decoder:
        """What runs a point on the aligned path."""
        return self.products.model if self.products else self.model

    def mix(self, models: Sequence[Weights], shares: Sequence[float]) -> Weights:
        """That point, between aligned `models`."""
        mean = average(models, shares)
        if not self.products:
            return mean
        return self.products.widen(mean, models, [float(share / sum(shares)) for share in shares])

    @property
    def left_alone(self) -> list[str]:
        """Changes that would align a plainer model, but would alter what this one computes."""
        return list(dict.fromkeys(symmetry.left_alone for symmetry in self.symmetries if symmetry.left_alone))

    def report(self) -> dict[str, object]:
        used = {"parameterization": self.parameterization, "symmetries": self.kinds}
        return used | {"unaligned": self.unaligned, "left_alone": self.left_alone}

    def without_norm_scales(self) -> "AlignmentPlan":
        kept = [symmetry for symmetry in self.symmetries if symmetry.kind != "norm-scales"]
        reason = "norm-scales: some norm reads values so small that its epsilon matters"
        return replace(self, symmetries=kept, unaligned=[*self.unaligned, reason])

    def check_products(self, ends: Sequence[Weights], batch: Batch) -> None:
        """A plug-in's attention may inherit `doubled`, and yet compute something else in wider heads."""
        for end, shares in zip(ends, ([1, 0], [0, 1]), strict=True):
            change, rounding = output_change((self.model, end), (self.path_model, self.mix(ends, shares)), batch)
            if not change <= rounding:
                raise UserError(
                    f"--parameterization products does not apply: wider heads move the outputs by {change:.3g} nats. "
                    "The attention's method `doubled` does not fit what it computes."
                )

    def loosen(self, weights: Weights) -> Weights:
        """Stored weights, for `model`. The change is linear, so the losses along a path stay as they were."""
        weights, old, new = dict(weights), self.stored.config, self.model.config
        if old.tie_embeddings and not new.tie_embeddings:
            weights["head.table"] = weights["embed.table"]
        if old.positions != new.positions:
            weights["embed.table"] = weights["embed.table"] * np.float32(math.sqrt(old.width))
            weights["positions.table"] = np.asarray(sinusoids(jnp.arange(new.max_positions or 0)[None], old.width))[0]
        return weights

    def fold(self, weights: Weights) -> Weights:
        """Stored weights in the form on which the symmetries act."""
        return fold(self.loosen(weights), self.norms)


def make_plan(model: Decoder, runs: Sequence[Weights], options: Alignment, length: int = 0) -> AlignmentPlan:
    """Every allowed symmetry whose matrices all differ among `runs`. A matrix that they share fixes the basis.

    `length` is that of the longest row that will be scored.
    """
    config, first = model.config, runs[0]
    for layer in options.layers or ():
        if not 0 <= layer < config.layers:
            raise UserError(f"--layers names layer {layer}, but the layers are numbered 0 to {config.layers - 1}.")
    differing: set[str] = set()
    even_gains = frozenset(name for name, spec in specs(model).items() if spec.role == "gain")
    for run in itertools.chain([first], (runs[index] for index in range(1, len(runs)))):  # each may be read afresh
        differing |= {name for name in first if not np.array_equal(first[name], run[name])}
        even_gains = frozenset(name for name in even_gains if np.ptp(run[name]) == 0)
    outside = sorted({name.partition(".")[0] for name in first if not name.startswith(DECODER)})
    unaligned = [f"{part}: not a part of the language model" for part in outside if _touches(differing, part)]

    def usable(symmetry: Symmetry) -> bool:
        held = {slot.name for slot in symmetry.slots if slot.name in first}
        matrices = {name for name in held if first[name].ndim > 1 and not name.endswith(("bias", ".scale"))}
        if not options.allows(symmetry.kind, symmetry.layer) or not (matrices or held) <= differing:
            return False
        if symmetry.kind == "gains" and model.adapter.kind and not held <= differing:
            return False  # a merged adapter would have to carry its base's norm
        if obstacle := _obstacle(symmetry, matrices or held, first, outside):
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
        loose = shared_decoder(_loosened(config, rotates, length), model.adapter)
        stream = symmetries(loose, options.expert_cost, even_gains)
        wanted = "residual-rotation" if rotates else "residual-order"
        head = [s for s in stream if s.kind == "gains" and s.layer is None and options.allows("gains", None)]
        chosen = [s for s in stream if s.kind == wanted] + [s for s in chosen if s.layer is not None] + head

    if options.parameterization == "products":
        products_of(loose)  # refuses before any fitting
    return AlignmentPlan(model, loose, chosen, list(dict.fromkeys(unaligned)), options)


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


def _loosened(config: ModelConfig, untie: bool, length: int) -> ModelConfig:
    """The architecture in which the residual stream can move: a table for sinusoids, and with `untie` its own head."""
    changes: dict[str, object] = {"tie_embeddings": False} if untie else {}
    if config.positions == "sinusoidal":
        changes |= {"positions": "learned", "max_positions": max(config.max_positions or 0, length)}
        changes["tie_embeddings"] = False  # the embeddings take in their factor of sqrt(width), which the head lacks
    return config.replace(changes)


def fold(weights: Weights, norms: Mapping[str, Sequence[Slot]]) -> Weights:
    """Move the gains of `norms` into the kernels that they feed. Unlike `loosen`, this changes the path between models.

    A LayerNorm's bias goes into the readers' biases if all have one, and otherwise stays, divided by the gain.
    """
    weights = dict(weights)
    for norm, slots in norms.items():
        gain, shift = weights[f"{norm}.scale"], weights.get(f"{norm}.bias")
        readers = {slot.name: slot.axis for slot in slots}
        biases = [name.rpartition(".")[0] + ".bias" for name in readers]
        if shift is not None and norm != "final_norm" and all(name in weights for name in biases):
            for (kernel, axis), bias in zip(readers.items(), biases, strict=True):
                weights[bias] = weights[bias] + np.tensordot(shift, weights[kernel], (0, axis))
            weights[f"{norm}.bias"] = np.zeros_like(shift)
        elif shift is not None:
            if not gain.all():
                raise UserError(f"{norm} has a gain of 0 and cannot be folded. Give --without residual-rotation.")
            weights[f"{norm}.bias"] = shift / gain
        for name, axis in readers.items():
            weights[name] = weights[name] * gain.reshape(-1, *[1] * (weights[name].ndim - axis - 1))
        weights[f"{norm}.scale"] = np.ones_like(gain)
    return weights
