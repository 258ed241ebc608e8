"""The one vision transformer, which can be CLIP, SigLIP, InternViT, RADIO or DINOv2."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from lmc.config import ComputeConfig
from lmc.config.layers import LayerSpec
from lmc.model.encoder import Encoder, block_config, projection
from lmc.model.layers import Key, input_init, residual_norm
from lmc.model.parameters import parameter
from lmc.ops.dropout import fold

CUBIC = -0.75  # PyTorch's bicubic kernel, with which the published towers resize their positions


class VisionTower(Encoder):
    """`config` is a filled `VisionConfig`, and `patches` the rows and columns of patches in a tile."""

    def __init__(self, config: Any, patches: tuple[int, int], compute: ComputeConfig) -> None:
        norms = {"norm": config.norm, "norm_eps": config.norm_eps}
        blocks = block_config(config, activation=config.activation, attention_bias=config.qkv_bias, **norms)
        spec = LayerSpec(qk_norm="all heads" if config.qk_norm else None, layer_scale=config.layer_scale)
        super().__init__(config, blocks, spec, compute, config.final_norm)
        self.tokens, self.stem = math.prod(patches) + config.class_tokens, (("patches", math.prod(patches)),)
        width, init, count = config.width, input_init(blocks), config.class_tokens
        self.config, self.grid, self.dtype = config, patches, jnp.dtype(compute.dtype or "float32")
        self.table_grid = (config.position_grid,) * 2 if config.position_grid else patches
        self.placed_tokens = 0 if config.kind == "radio" else count  # class tokens that have a position
        self.patches = projection(3 * config.patch**2, width, config.patch_bias)
        self.class_tokens = nnx.data(parameter((count, width), (None, "embed"), "embedding", init) if count else None)
        rows = self.placed_tokens + math.prod(self.table_grid)
        self.position_table = parameter((rows, width), (None, "embed"), "embedding", init)
        self.first_norm = nnx.data(residual_norm(blocks) if config.first_norm else None)

    def __call__(self, pixels: UInt8[Array, "N Y X 3"], key: Key = None) -> Float[Array, "N T D"]:
        """The class tokens, then the patches row by row."""
        config, (rows, columns), side = self.config, self.grid, self.config.patch
        x = pixels[:, : rows * side, : columns * side].astype(jnp.float32) / 255
        x = ((x - np.float32(config.mean)) / np.float32(config.std)).astype(self.dtype)
        x = x.reshape(-1, rows, side, columns, side, 3).transpose(0, 1, 3, 5, 2, 4)
        table = self.position_table[...].astype(jnp.float32)
        x = self.patches(x.reshape(len(x), rows * columns, -1))
        x += self._positions(table[self.placed_tokens :], fold(key, 1)).astype(x.dtype)
        if self.class_tokens is not None:
            first = self.class_tokens[...] + (table[: self.placed_tokens] if self.placed_tokens else 0)
            x = jnp.concatenate([jnp.broadcast_to(first.astype(x.dtype), (len(x), *first.shape)), x], axis=1)
        return self.transform(x if self.first_norm is None else self.first_norm(x), key)

    def _positions(self, table: Float[Array, "G D"], key: Key) -> Float[Array, "#N P D"]:
        """The position of each patch, read from a table that may be of another size."""
        method = self.config.position_resize
        if self.config.position_jitter and key is not None:
            points = _random_window(key, self.grid, self.table_grid)
        elif self.grid == self.table_grid:
            return table[None]
        else:
            # RADIO stretches its table over the square that holds the tile, and uses the top left of that.
            spans = self.grid if method == "bicubic" else (max(self.grid),) * 2
            points = [
                _even_points(span, size, method == "corners")[None, :count]
                for span, size, count in zip(spans, self.table_grid, self.grid, strict=True)
            ]
        down, across = (_weights(*pair, method == "bicubic") for pair in zip(points, self.table_grid, strict=True))
        square = table.reshape(*self.table_grid, -1)
        resized = jnp.einsum("nry,yxd,ncx->nrcd", down, square, across, precision="highest")
        return resized.reshape(len(resized), -1, table.shape[-1])


def _even_points(count: int, size: int, corners: bool) -> Array:
    """Where `count` cells lie among the `size` of a table: end to end, or with the first and last centres aligned."""
    return jnp.linspace(0, size - 1, count) if corners else (jnp.arange(count) + 0.5) * (size / count) - 0.5


def _random_window(key: Array, counts: tuple[int, int], sizes: tuple[int, int]) -> list[Array]:
    """RADIO's training: each tile takes its positions from a window of the table, of random size, shape and place."""
    scale, shape, *offsets = (jnp.asarray(fold(key, draw))[:, :1] / np.float32(2**32) for draw in range(4))
    scale, aspect = math.sqrt(0.1) + scale * (1 - math.sqrt(0.1)), (4 / 3) ** (2 * shape - 1)
    extents = jnp.minimum(scale / aspect, 1), jnp.minimum(scale * aspect, 1)
    return [
        (offset * (1 - extent) + jnp.linspace(0, 1, count) * extent) * (size - 1)
        for offset, extent, count, size in zip(offsets, extents, counts, sizes, strict=True)
    ]


def _weights(points: Float[Array, "N P"], size: int, cubic: bool) -> Float[Array, "N P G"]:
    """The share of each of a table's `size` entries in its value at each point. The table's ends repeat."""
    taps = jnp.floor(points)[..., None] + jnp.arange(-1, 3)
    away = jnp.abs(points[..., None] - taps)
    if cubic:
        near, far = ((CUBIC + 2) * away - CUBIC - 3) * away**2 + 1, CUBIC * (((away - 5) * away + 8) * away - 4)
        shares = jnp.where(away <= 1, near, far)
    else:
        shares = jnp.maximum(1 - away, 0)
    return (shares[..., None] * (jnp.clip(taps, 0, size - 1)[..., None] == jnp.arange(size))).sum(-2)
