"""The symmetries of a whole model: the residual stream's, those that its layers state, and its adapters'."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial

from lmc.config import ModelConfig
from lmc.connectivity.options import FEW_EXPERTS
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import Spec, specs
from lmc.symmetry.groups import Gains, General, Order, Orthogonal, Signs
from lmc.symmetry.slots import Place, Slot, Symmetry, writer
from lmc.symmetry.units import Units

Specs = Mapping[str, Spec]
DECODER = ("embed.", "positions.", "layers.", "final_norm.", "head.")
SUBLAYERS = ("attention", "ffn")
HEAD = Slot("head.table", 1)


@cache
def symmetries(
    model: Decoder, expert_cost: str | None = None, even_gains: frozenset[str] = frozenset()
) -> tuple[Symmetry, ...]:
    """Outer ones come first, such as the order of heads before the maps within each. Some need their `folds` made.

    Gains come last, since no rotation passes through a norm once they have moved.
    """
    config, shapes = model.config, specs(model)
    expert_cost = expert_cost or ("units" if config.moe.experts <= FEW_EXPERTS else "gate")
    found = [*_residual(config, shapes)]
    for layer, block in enumerate(model.layers):
        for sublayer in SUBLAYERS:
            part = f"layers.{layer}.{sublayer}"
            place = Place(config, part, f"{part}_norm.output", expert_cost, even_gains)
            stated = getattr(block, sublayer).symmetries(place)
            if stated is None:
                raise UserError(
                    f"The {sublayer} {getattr(block.spec, sublayer)} states no symmetries, so its models cannot be "
                    "aligned. Give its class a method `symmetries`, or merge them as they are with --align none."
                )
            own = list(stated)
            found += own
            for symmetry in own:
                found += [_gains(part, norm, readers, shapes, True) for norm, readers in symmetry.folds.items()]
            if own and f"{part}_norm.scale" in shapes:
                found.append(_gains(part, f"{part}_norm", _readers(part, shapes), shapes, sublayer == "ffn"))
        for part in (f"layers.{layer}.{sublayer}_adapter" for sublayer in SUBLAYERS):
            if f"{part}.down.kernel" in shapes:
                down, up = writer(f"{part}.down", 1, f"{part}.down.input"), Slot(f"{part}.up.kernel", 0, -1)
                found += Units(down, (), (up,), "silu").symmetries(part, model.adapter.size)
    if "head.table" in shapes:
        found.append(_gains("residual", "final_norm", (HEAD,), shapes, False))
    return tuple(sorted([*found, *_lora(shapes)], key=lambda symmetry: symmetry.kind == "gains"))


def _readers(part: str, shapes: Specs) -> tuple[Slot, ...]:
    """A sublayer's kernels read the stream unless the stream is their last axis."""
    kernels = {name: spec for name, spec in shapes.items() if name.startswith(f"{part}.") and name.endswith(".kernel")}
    return tuple(Slot(name, spec.axes.index("embed")) for name, spec in kernels.items() if "embed" in spec.axes[:-1])


def _gains(part: str, norm: str, readers: Sequence[Slot], shapes: Specs, restores: bool) -> Symmetry:
    """Hidden units and latents gain from a restored length. Attention's scores would only grow too sharp."""
    slots = (Slot(f"{norm}.scale", 0), Slot(f"{norm}.bias", 0), *(slot._replace(power=-1) for slot in readers))
    return Symmetry("gains", part, Gains(restores), slots, shapes[f"{norm}.scale"].shape[0])


def _residual(config: ModelConfig, shapes: Specs) -> Iterator[Symmetry]:
    parts = [f"layers.{layer}.{sublayer}" for layer in range(config.layers) for sublayer in SUBLAYERS]
    touching = [name for name, spec in shapes.items() if "embed" in spec.axes and name.startswith(DECODER)]
    slots = [Slot(name, shapes[name].axes.index("embed")) for name in touching]
    anchors = tuple(slot.name for slot in slots if not slot.name.startswith("layers."))
    folds = {f"{part}_norm": _readers(part, shapes) for part in parts} | {"final_norm": (HEAD,)}
    post_norms = [f"{part}_post_norm" for part in parts]
    slots += [slot for norm in folds for slot in (Slot(f"{norm}.bias", 0), Slot(f"{norm}.output", 1))]
    slots += [Slot(f"{norm}.bias", 0) for norm in post_norms]
    gains = [Slot(f"{norm}.scale", 0, 0) for norm in (*folds, *post_norms)]
    stream = partial(Symmetry, part="residual", size=config.width, anchors=anchors)
    if config.norm_placement == "pre":  # the gain of a norm after a sublayer has no kernel to be folded into
        group = Orthogonal(keeps_ones=config.norm == "layer")
        yield stream("residual-rotation", group=group, slots=tuple(slots), folds=folds)
    left = "" if config.norm_placement == "pre" else "the residual stream is not rotated, as norms follow the sublayers"
    yield stream("residual-order", group=Order(), slots=(*slots, *gains), left_alone=left)
    if config.norm == "rms":
        yield stream("residual-order", group=Signs(), slots=tuple(slots))


def _lora(shapes: Specs) -> Iterator[Symmetry]:
    for name, spec in shapes.items():
        part, _, leaf = name.rpartition(".")
        if leaf == "lora_a":
            # A factor that belongs to a whole sublayer serves each projection that has none of its own.
            sharing = [f"{part}.{member}" for member in ("query", "key", "value", "gate", "up")]
            owners = [part, *(owner for owner in sharing if f"{owner}.lora_a" not in shapes)]
            stack = 0 if spec.axes[0] == "experts" else None
            readers = [Slot(f"{owner}.lora_b", int(stack == 0), -1, stack) for owner in owners]
            slots = (Slot(name, len(spec.shape) - 1, 1, stack), *readers)
            yield Symmetry("lora", part, General(), slots, spec.shape[-1], spec.shape[0] if stack == 0 else 1)
