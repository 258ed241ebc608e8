"""The symmetries of a model, read from its config, each before those inside it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial

from lmc.config import ModelConfig
from lmc.connectivity.options import FEW_EXPERTS
from lmc.connectivity.symmetries.groups import General, Group, Order, Orthogonal, Rotary, Scales, Signs
from lmc.connectivity.symmetries.similarity import Router, Units, expert_similarity, head_similarity
from lmc.connectivity.symmetries.symmetry import WHOLE, Slot, Symmetry
from lmc.model.decoder import Decoder
from lmc.model.parameters import Spec, specs

Specs = Mapping[str, Spec]
DECODER = ("embed.", "positions.", "layers.", "final_norm.", "head.")
HOMOGENEOUS = {"relu": 1, "relu2": 2}  # the degree of each activation through which a positive factor passes


@cache
def symmetries(model: Decoder, expert_cost: str | None = None, even_gains: bool = False) -> tuple[Symmetry, ...]:
    """Those of the residual stream and the latents hold only in the forms that `folding` makes.

    `even_gains` says that the norms of ordinary queries and keys have one gain for all values.
    """
    config, shapes = model.config, specs(model)
    expert_cost = expert_cost or ("units" if config.moe.experts <= FEW_EXPERTS else "gate")
    found = [*_residual(config, shapes)]
    for layer in range(config.layers):
        block = f"layers.{layer}"
        found += (
            _latent_attention(config, block) if layer in config.mla_layers else _attention(config, block, even_gains)
        )
        found += _feed_forward(config, shapes, block, expert_cost)
        for part in (f"{block}.attention_adapter", f"{block}.ffn_adapter"):
            if f"{part}.down.kernel" in shapes:
                down = _writer(f"{part}.down", 1, f"{part}.down.input")
                units = Units(down, (), (Slot(f"{part}.up.kernel", 0, -1),), "silu")
                found += _units(part, units, model.adapter.size)
    return (*found, *_lora(shapes))


def residual_norms(config: ModelConfig) -> list[str]:
    blocks = [f"layers.{layer}.{part}_norm" for layer in range(config.layers) for part in ("attention", "ffn")]
    return [*blocks, "final_norm"]


def _writer(
    linear: str, axis: int, source: str | None, stack: int | None = None, span: slice = WHOLE, power: int = 1
) -> tuple[Slot, ...]:
    """An output axis of a kernel, and of its bias, which lacks the kernel's first axis."""
    kernel = Slot(f"{linear}.kernel", axis, power, stack, span, source)
    return kernel, Slot(f"{linear}.bias", axis - 1, power, stack and stack - 1, span)


def _residual(config: ModelConfig, shapes: Specs) -> Iterator[Symmetry]:
    norms = residual_norms(config)
    slots = [
        Slot(name, spec.axes.index("embed"))
        for name, spec in shapes.items()
        if "embed" in spec.axes and name.startswith(DECODER)
    ]
    anchors = tuple(slot.name for slot in slots if not slot.name.startswith("layers."))
    slots += [slot for norm in norms for slot in (Slot(f"{norm}.bias", 0), Slot(f"{norm}.output", 1))]
    gains = [Slot(f"{norm}.scale", 0, 0) for norm in norms]
    stream = partial(Symmetry, part="residual", size=config.width, anchors=anchors)
    yield stream("residual-rotation", group=Orthogonal(keeps_ones=config.norm == "layer"), slots=tuple(slots))
    yield stream("residual-order", group=Order(), slots=(*slots, *gains))
    if config.norm == "rms":
        yield stream("residual-order", group=Signs(), slots=tuple(slots))


def _attention(config: ModelConfig, block: str, even_gains: bool) -> Iterator[Symmetry]:
    part, source, pairing = f"{block}.attention", f"{block}.attention_norm.output", config.rope.pairing
    size, groups = config.ordinary_head_size, config.kv_heads or config.heads
    rotated = (config.rope.dim or size) * (config.positions == "rope")
    turning: Group = Rotary(pairing, rigid=config.qk_norm)
    still: Group = Orthogonal() if config.qk_norm else General()
    if config.qk_norm and not even_gains:
        turning, still = Signs(pairing), Signs()

    maps = [_value_map(part, source, size, groups)]
    for group, span in ((turning, slice(0, rotated)), (still, slice(rotated, size))):
        if span.stop > span.start:
            slots = _writer(f"{part}.query", 2, source, 1, span) + _writer(f"{part}.key", 2, source, 1, span, -1)
            maps.append(Symmetry("head-maps", part, group, slots, span.stop - span.start, groups))
    yield _heads(part, maps, config.heads, groups)
    yield from maps


def _latent_attention(config: ModelConfig, block: str) -> Iterator[Symmetry]:
    part, stream, mla = f"{block}.attention", f"{block}.attention_norm.output", config.mla
    for name, rank, readers in (("query", mla.q_rank, ("query",)), ("kv", mla.kv_rank, ("key", "value"))):
        if rank:
            down = _writer(f"{part}.{name}_down", 1, None, span=slice(0, rank))
            up = [Slot(f"{part}.{reader}.kernel", 0, -1) for reader in readers]
            slots = (*down, *up, Slot(f"{part}.{name}_norm.output", 1))
            yield Symmetry("latents", part, Orthogonal(), slots, rank, anchors=tuple(slot.name for slot in down))

    latent = f"{part}.kv_norm.output"
    query = partial(_writer, f"{part}.query", 2, f"{part}.query_norm.output" if mla.q_rank else stream, 1)
    plain = query(slice(0, mla.nope_size)) + _writer(f"{part}.key", 2, latent, 1, power=-1)
    shared_key = _writer(f"{part}.kv_down", 1, stream, span=slice(mla.kv_rank, None), power=-1)
    rotary = query(slice(mla.nope_size, None)) + shared_key
    maps = [
        _value_map(part, latent, mla.value_size, config.heads),
        Symmetry("head-maps", part, General(), plain, mla.nope_size, config.heads),
        Symmetry("head-maps", part, Rotary(config.rope.pairing), rotary, mla.rope_size),
    ]
    yield _heads(part, maps, config.heads, config.heads)
    yield from maps


def _value_map(part: str, source: str, size: int, groups: int) -> Symmetry:
    slots = (*_writer(f"{part}.value", 2, source, 1), Slot(f"{part}.out.kernel", 1, -1, 0))
    return Symmetry("head-maps", part, General(), slots, size, groups)


def _heads(part: str, maps: list[Symmetry], heads: int, groups: int) -> Symmetry:
    """Whatever the maps treat head by head moves with its head. `maps` starts with that of the values."""
    axes = {slot.name: slot.stack for inner in maps for slot in inner.slots if slot.stack is not None}
    slots = tuple(Slot(name, axis) for name, axis in axes.items())
    similarity = partial(head_similarity, maps[0], maps[1:], heads)
    return Symmetry("heads", part, Order(heads // groups), slots, heads, similarity=similarity)


def _feed_forward(config: ModelConfig, shapes: Specs, block: str, expert_cost: str) -> Iterator[Symmetry]:
    source, moe = f"{block}.ffn_norm.output", config.moe
    scales = None
    if config.gated_mlp or config.activation in HOMOGENEOUS:
        scales = Scales(signed=True) if config.gated_mlp else Scales(HOMOGENEOUS[config.activation])
    for part in (f"{block}.ffn", f"{block}.ffn.shared"):
        if f"{part}.up.kernel" in shapes:
            gate = _writer(f"{part}.gate", 1, source) if config.gated_mlp else ()
            down = (Slot(f"{part}.down.kernel", 0, -1),)
            units = Units(_writer(f"{part}.up", 1, source), gate, down, config.activation, scales)
            yield from _units(part, units, shapes[f"{part}.up.kernel"].shape[1])

    part = f"{block}.ffn.experts"
    if f"{part}.up.kernel" in shapes:
        router = Router(Slot(f"{block}.ffn.router.kernel", 1, source=source), moe)
        up, gate = ((Slot(f"{part}.{name}.kernel", 2, 1, 0, source=source),) for name in ("up", "gate"))
        down = (Slot(f"{part}.down.kernel", 1, -1, 0),)
        units = Units(up, gate if config.gated_mlp else (), down, config.activation, scales, router)
        slots = [Slot(slot.name, 0) for slot in units.up + units.gate + units.down]
        slots += [router.slot, Slot(f"{block}.ffn.router.balance_bias", 0)]
        limited = moe.top_groups and moe.top_groups < moe.groups
        order = Order(moe.experts // moe.groups if limited else 1)
        similarity = partial(expert_similarity, units, expert_cost)
        yield Symmetry("experts", f"{block}.ffn", order, tuple(slots), moe.experts, similarity=similarity)
        yield from _units(part, units, shapes[f"{part}.up.kernel"].shape[2], moe.experts)


def _units(part: str, units: Units, size: int, count: int = 1) -> Iterator[Symmetry]:
    order = Symmetry("units", part, Order(), units.up + units.gate + units.down, size, count, units.similarity)
    yield order
    if units.scales:
        yield replace(order, kind="scales", group=units.scales, slots=units.up + units.down, similarity=None)


def _lora(shapes: Specs) -> Iterator[Symmetry]:
    for name, spec in shapes.items():
        part, _, leaf = name.rpartition(".")
        if leaf == "lora_a":
            # A factor that belongs to the attention module serves each projection that has none of its own.
            sharing = [f"{part}.{member}" for member in ("query", "key", "value")]
            owners = [part, *(owner for owner in sharing if f"{owner}.lora_a" not in shapes)]
            stack = 0 if spec.axes[0] == "experts" else None
            readers = [Slot(f"{owner}.lora_b", int(stack == 0), -1, stack) for owner in owners]
            slots = (Slot(name, len(spec.shape) - 1, 1, stack), *readers)
            yield Symmetry("lora", part, General(), slots, spec.shape[-1], spec.shape[0] if stack == 0 else 1)
