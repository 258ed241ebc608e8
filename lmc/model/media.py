"""From the slots of a batch to embeddings: a modality's encoders, then its projector."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from lmc.batch import Media
from lmc.config import ComputeConfig, ModelConfig
from lmc.config.media import ProjectorConfig
from lmc.model.audio import WhisperEncoder
from lmc.model.encoder import projection
from lmc.model.layers import Key, Linear, Norm
from lmc.model.vision import VisionTower
from lmc.ops.activations import ACTIVATIONS
from lmc.ops.dropout import fold
from lmc.ops.shapes import Hidden
from lmc.parallel.axes import constrain, per_row

# From slots to what the encoders make of each, one encoder's tokens after another's.
Encode = Callable[[Array, Key], Float[Array, "N P C"]]


class Projector(nnx.Module):
    def __init__(self, config: ProjectorConfig, inputs: int, width: int, remat: bool) -> None:
        self.activation, self.remat = config.activation, remat
        self.norm = nnx.data(None if config.norm == "none" else Norm(inputs, config.norm, 1e-5, bias=True))
        self.hidden: Linear | None = nnx.data(None)
        if config.kind == "affine":
            self.output = projection(inputs, width, config.bias)
        else:
            units = config.width or width
            self.hidden = Linear(((None, inputs),), (("mlp", units),), ("normal", inputs**-0.5), config.bias)
            self.output = Linear((("mlp", units),), (("embed", width),), ("normal", units**-0.5), config.bias)

    def __call__(self, x: Float[Array, "N P C"]) -> Float[Array, "N P D"]:
        return (jax.checkpoint(Projector._apply) if self.remat else Projector._apply)(self, x)

    def _apply(self, x: Float[Array, "N P C"]) -> Float[Array, "N P D"]:
        if self.norm is not None:
            x = self.norm(x)
        if self.hidden is not None:
            x = constrain(ACTIVATIONS[self.activation](self.hidden(x)), "batch", "length", "mlp")
        return self.output(x)


def fill(x: Hidden, media: Media, encode: Encode, projector: Projector, key: Key) -> Array:
    """Put projected features in the place of the embeddings that `media.index` marks."""
    rows, count = media.slots.shape[:2]
    keys = None if key is None else jnp.asarray(fold(key[:, None], jnp.arange(count))).reshape(-1, 2)
    features = encode(media.slots.reshape(rows * count, *media.slots.shape[2:]), keys)
    projected = constrain(projector(constrain(features, "batch", "length", None)), "batch", "length", None)
    found = per_row(_pick, projected.reshape(rows, -1, x.shape[-1]), jnp.maximum(media.index, 0))
    return jnp.where(media.index[..., None] >= 0, found.astype(x.dtype), x)


def _pick(features: Float[Array, "B F D"], index: Int[Array, "B T"]) -> Hidden:
    """An index past the row's features gives NaN, rather than some other feature."""
    return jnp.take_along_axis(features, index[..., None], axis=1, mode="fill")


class ImageEncoder(nnx.Module):
    """Tiles of pictures and frames of videos."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig) -> None:
        image, towers = config.image, compute.replace({"remat": compute.remat_image})
        self.shuffle, self.pool = image.pixel_shuffle, config.video.pool
        self.encoders = nnx.List([VisionTower(tower, image.patches(tower), towers) for tower in image.encoders])
        inputs = image.encoders[0].width * self.shuffle**2
        self.projector = Projector(image.projector, inputs, config.width, compute.remat_projectors)

    def frames(self, slots: Array, key: Key) -> Float[Array, "N P C"]:
        return self.tiles(slots, key, self.pool)

    def tiles(self, slots: Array, key: Key, pooled: bool = False) -> Float[Array, "N P C"]:
        parts = []
        for number, tower in enumerate(self.encoders):
            x = tower(slots, fold(key, number))
            if pooled or tower.config.drop_class_tokens:
                x = x[:, tower.config.class_tokens :]
            if pooled or self.shuffle > 1:
                grid = x.reshape(len(x), *tower.grid, -1)
                grid = squares(grid, self.shuffle)
                grid = grid.reshape(*grid.shape[:3], -1)
                x = (squares(grid, 2).mean(3) if pooled else grid).reshape(len(x), -1, grid.shape[-1])
            parts.append(x)
        return jnp.concatenate(parts, axis=1)


class AudioEncoder(nnx.Module):
    def __init__(self, config: ModelConfig, compute: ComputeConfig) -> None:
        audio, encoders = config.audio, compute.replace({"remat": compute.remat_audio})
        self.encoders = nnx.List(
            [WhisperEncoder(encoder, audio.mels, encoders, audio.window_tokens) for encoder in audio.encoders]
        )
        self.projector = Projector(audio.projector, audio.encoders[0].width, config.width, compute.remat_projectors)

    def windows(self, slots: Array, key: Key) -> Float[Array, "N P C"]:
        return jnp.concatenate([encoder(slots, fold(key, n)) for n, encoder in enumerate(self.encoders)], axis=1)


def squares(grid: Float[Array, "N R C D"], side: int) -> Float[Array, "N r c S D"]:
    """The cells of each square of a grid, row by row. Rows and columns that fill no square are left out."""
    count, rows, columns = len(grid), grid.shape[1] // side, grid.shape[2] // side
    cut = grid[:, : rows * side, : columns * side].reshape(count, rows, side, columns, side, -1)
    return cut.swapaxes(2, 3).reshape(count, rows, columns, side * side, -1)
