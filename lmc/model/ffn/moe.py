"""The dropless mixture of experts: a router, routed experts and shared experts."""

from collections.abc import Iterator
from functools import partial

import jax
from flax import nnx
from jaxtyping import Array

from lmc.model.context import Context
from lmc.model.ffn.mlp import Mlp
from lmc.model.routing import Router
from lmc.model.sublayers import FeedForward, LayerArgs
from lmc.ops.experts import run_experts
from lmc.ops.shapes import Experts, ExpertWeights, Hidden
from lmc.plugins import register
from lmc.symmetry.groups import Order
from lmc.symmetry.slots import Place, Slot, Symmetry, writer
from lmc.symmetry.units import RouterColumns, Units, expert_similarity


@register("ffn", "moe")
class Moe(FeedForward):
    """The shared experts are a single wider MLP, which the router neither gates nor scales."""

    def __init__(self, args: LayerArgs) -> None:
        config, moe = args.config, args.config.moe
        width = moe.expert_width or config.ffn_width
        self.kernel_name, self.exchange = args.compute.experts, args.compute.exchange
        self.kernel_shape = Experts(moe.experts, moe.chosen, config.width, width, config.gated_mlp)
        self.router = Router(config)
        self.experts = Mlp(args, width, moe.biases, stack=(("experts", moe.experts),))
        self.shared = nnx.data(Mlp(args, width * moe.shared_experts, moe.biases) if moe.shared_experts else None)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        choices, gates, context.notes["routing"] = self.router(x, context.real)
        context.observe("ffn.choices", lambda: choices)
        context.observe("ffn.gates", lambda: gates)
        experts = self.experts
        gate = None if experts.gate is None else experts.gate.matrix(experts.lora_a).astype(x.dtype)
        up = experts.up.matrix(experts.lora_a).astype(x.dtype)
        biases = experts.up.offset(), None if experts.gate is None else experts.gate.offset()
        biases = jax.tree.map(lambda bias: bias.astype(x.dtype), biases)
        weights = ExpertWeights(up, gate, experts.down.matrix().astype(x.dtype), *biases)
        y = run_experts(x, choices, gates, weights, experts.activation, self.kernel_name, self.exchange).astype(x.dtype)
        if (bias := experts.output_bias()) is not None:
            shares = (jax.nn.one_hot(choices, len(bias)) * gates[..., None]).sum(2)
            y = y + (shares @ bias).astype(x.dtype)
        return y if self.shared is None else y + self.shared(x, context)

    def output_bias(self) -> Array | None:
        return None if self.shared is None else self.shared.output_bias()

    def describe(self) -> str:
        moe, experts = self.router.moe, f"{self.experts.kind} experts of {self.experts.width}"
        return f"MoE (top {moe.chosen} of {moe.experts} by {moe.router}, {moe.shared_experts} shared, {experts})"

    def symmetries(self, place: Place) -> Iterator[Symmetry]:
        moe, experts, part = self.router.moe, self.experts, f"{place.part}.experts"
        if self.shared is not None:
            yield from self.shared.symmetries(place._replace(part=f"{place.part}.shared"))

        router = RouterColumns(writer(f"{place.part}.router", 1, place.source), moe)
        up, gate = (writer(f"{part}.{name}", 2, place.source, 0) for name in ("up", "gate"))
        down = (Slot(f"{part}.down.kernel", 1, -1, 0),)
        units = Units(up, () if experts.gate is None else gate, down, experts.activation, experts.scales, router)
        slots = [Slot(slot.name, 0) for slot in units.up + units.gate + units.down]
        slots += [*router.slots, Slot(f"{place.part}.router.balance_bias", 0), Slot(f"{part}.down.bias", 0)]
        order = Order(moe.experts // moe.groups if moe.limits_groups else 1)
        similarity = partial(expert_similarity, units, place.expert_cost)
        yield Symmetry("experts", place.part, order, tuple(slots), moe.experts, similarity=similarity)
        yield from units.symmetries(part, experts.width, moe.experts)
