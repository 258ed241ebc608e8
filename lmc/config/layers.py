"""What can differ from one layer of a model to the next."""

from typing import Literal, NamedTuple

from lmc.config.rope import RopeConfig

NormPlacement = Literal["pre", "post", "both"]


class LayerSpec(NamedTuple):
    attention: str = "ordinary"  # an entry of that table of `lmc.plugins`
    ffn: str = "mlp"  # likewise
    window: int | None = None
    rope: RopeConfig | None = None
    norm_placement: NormPlacement = "pre"
    qk_norm: Literal["each head", "all heads"] | None = None
    parallel: bool = False  # whether both sublayers read the block's input
    causal: bool = True
    key_bias: bool = True  # whether keys have a bias when queries do
    layer_scale: bool = False  # a learned gain on each branch
