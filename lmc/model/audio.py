"""Whisper's encoder."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from lmc.config import ComputeConfig
from lmc.config.layers import LayerSpec
from lmc.model.encoder import Encoder, block_config, projection
from lmc.model.layers import Key
from lmc.model.parameters import parameter
from lmc.ops.activations import ACTIVATIONS


class WhisperEncoder(Encoder):
    """`config` is a filled `WhisperConfig`. As in Whisper, the silence that pads a clip is attended to."""

    def __init__(self, config: Any, mels: int, compute: ComputeConfig, tokens: int | None = None) -> None:
        blocks = block_config(config, activation="gelu")
        super().__init__(config, blocks, LayerSpec(key_bias=False), compute, final_norm=True)
        self.tokens = tokens or config.positions
        self.stem = (("first_conv", 2 * self.tokens), ("second_conv", self.tokens))
        self.dtype = jnp.dtype(compute.dtype or "float32")
        self.first_conv = projection(3 * mels, blocks.width, bias=True)
        self.second_conv = projection(3 * blocks.width, blocks.width, bias=True)
        # Fixed, but stored: the published tables were rounded to float16, and the blocks learned from those.
        self.position_table = parameter((config.positions, blocks.width), (None, "embed"), "buffer", ("waves", 10000.0))

    def __call__(self, spectrogram: Float[Array, "N F M"], key: Key = None) -> Float[Array, "N T D"]:
        """One token for every two frames."""
        gelu = ACTIVATIONS["gelu"]
        x = gelu(self.first_conv(_neighbours(spectrogram.astype(self.dtype), stride=1)))
        x = gelu(self.second_conv(_neighbours(x, stride=2)))
        return self.transform(x + self.position_table[...][: x.shape[1]].astype(x.dtype), key)


def _neighbours(x: Float[Array, "N F C"], stride: int) -> Float[Array, "N T 3*C"]:
    """Each channel before, at and after every `stride`-th frame, which makes a convolution a linear layer."""
    padded = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
    stacked = jnp.stack([padded[:, start : start + x.shape[1] : stride] for start in range(3)], axis=-1)
    return stacked.reshape(*stacked.shape[:2], -1)
