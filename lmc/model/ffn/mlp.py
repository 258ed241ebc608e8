"""The plain or gated MLP."""

from collections.abc import Iterator

from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from lmc.model.context import Context
from lmc.model.layers import Dims, Linear, input_init, output_init
from lmc.model.sublayers import FeedForward, LayerArgs
from lmc.ops.activations import Activation, Clamped, activate_leanly
from lmc.ops.shapes import Hidden
from lmc.parallel.axes import constrain
from lmc.plugins import register
from lmc.symmetry.groups import Scales
from lmc.symmetry.slots import Place, Slot, Symmetry, writer
from lmc.symmetry.units import Units

HOMOGENEOUS = {"relu": 1, "relu2": 2}  # the degree of each activation through which a positive factor passes


@register("ffn", "mlp")
class Mlp(FeedForward):
    """With `stack`, it holds the weights of that many experts."""

    def __init__(self, args: LayerArgs, width: int | None = None, bias: bool | None = None, stack: Dims = ()) -> None:
        config = args.config
        self.width, bias, limit = width or config.ffn_width, config.bias if bias is None else bias, config.glu_limit
        self.activation: Activation = Clamped(config.activation, limit) if limit else config.activation
        stream: Dims = (("embed", config.width),)
        hidden: Dims = (("mlp", self.width),)
        self.up = Linear(stream, hidden, input_init(config), bias, stack)
        self.gate = nnx.data(Linear(stream, hidden, input_init(config), bias, stack) if config.gated_mlp else None)
        self.down = Linear(hidden, stream, output_init(config), bias, stack)
        self.fused = ("gate", "up") if config.gated_mlp else ()
        self.lora_a: nnx.Param | None = nnx.data(None)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        up = checkpoint_name(self.up(x, context.dropout_key(0), self.lora_a), "mlp")
        gate_key = context.dropout_key(1 if self.lora_a is None else 0)
        gate = None if self.gate is None else checkpoint_name(self.gate(x, gate_key, self.lora_a), "mlp")
        hidden = activate_leanly(self.activation, up, gate)
        context.observe("ffn.units", lambda: hidden)
        return self.down.project(constrain(hidden, "batch", "length", "mlp"), context.dropout_key(2))

    def output_bias(self) -> Array | None:
        return self.down.offset()

    @property
    def kind(self) -> str:
        if isinstance(self.activation, Clamped):
            return f"clamped gated {self.activation.name}"
        return self.activation if self.gate is None else f"gated {self.activation}"

    def describe(self) -> str:
        return f"dense {self.kind} MLP of {self.width}"

    @property
    def scales(self) -> Scales | None:
        """The factors that a hidden unit can trade with its reader."""
        if isinstance(self.activation, Clamped):
            return None
        if self.gate is not None:
            return Scales(signed=True)
        return Scales(HOMOGENEOUS[self.activation]) if self.activation in HOMOGENEOUS else None

    def symmetries(self, place: Place) -> Iterator[Symmetry]:
        up = writer(f"{place.part}.up", 1, place.source)
        gate = () if self.gate is None else writer(f"{place.part}.gate", 1, place.source)
        down = (Slot(f"{place.part}.down.kernel", 0, -1),)
        return Units(up, gate, down, self.activation, self.scales).symmetries(place.part, self.width)
