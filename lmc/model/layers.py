"""Projections, norms and embeddings. Each computes in the type of its input."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from lmc.config import ModelConfig
from lmc.model.parameters import ONES, ZEROS, Axes, Init, parameter
from lmc.ops.cpu import project
from lmc.ops.dropout import RowKeys, dropout
from lmc.ops.embedding import look_up
from lmc.ops.norms import layer_norm, rms_norm
from lmc.ops.shapes import Hidden

Key = RowKeys | None  # each row's dropout key; None means no dropout
Dims = tuple[tuple[str | None, int], ...]  # (logical axis, size) pairs


def sizes(dims: Dims) -> tuple[int, ...]:
    return tuple(size for _, size in dims)


def axes(dims: Dims) -> Axes:
    return tuple(axis for axis, _ in dims)


def kernel(stack: Dims, inputs: Dims, outputs: Dims, init: Init) -> nnx.Param:
    """A matrix from `inputs` to `outputs`, one for each entry of `stack`."""
    dims = stack + inputs + outputs
    return parameter(sizes(dims), axes(dims), "kernel", init, tuple(range(len(stack), len(stack + inputs))))


def input_init(config: ModelConfig) -> Init:
    return ("normal", config.init_std)


def output_init(config: ModelConfig) -> Init:
    """Projections into the residual stream start smaller in deeper models, as in GPT-2."""
    return ZEROS if config.zero_init_outputs else ("normal", config.init_std / math.sqrt(2 * config.layers))


class Adaptable(nnx.Module):
    """The holder of a matrix, with empty slots for LoRA and DoRA. Each output is a sum over the axes `summed`."""

    def __init__(self, summed: tuple[int, ...], stack: Dims = ()) -> None:
        self.summed, self.stack = summed, stack
        self.lora_a: nnx.Param | None = nnx.data(None)
        self.lora_b: nnx.Param | None = nnx.data(None)
        self.lora_magnitude: nnx.Param | None = nnx.data(None)
        self.lora_scale = 1.0

    def unadapted(self) -> Array:
        raise NotImplementedError

    def matrix(self, shared_a: nnx.Param | None = None) -> Array:
        """The matrix with the adapters folded in. `shared_a` is a LoRA factor held in common with other projections."""
        weight = self._updated(shared_a)
        if self.lora_magnitude is None:
            return weight
        return weight * jnp.expand_dims(self._dora_gain(weight), self.summed)

    def lengths(self, weight: Array) -> Array:
        """The norm of each output's weights."""
        return jnp.sqrt(jnp.square(weight.astype(jnp.float32)).sum(self.summed))

    def _dora_gain(self, weight: Array) -> Array:
        """As in the DoRA paper and PEFT, no gradient passes through the norm. An unused output may have none."""
        assert self.lora_magnitude is not None
        lengths = checkpoint_name(self.lengths(jax.lax.stop_gradient(weight)), "dora")
        return self.lora_magnitude[...] / jnp.maximum(lengths, 1e-12)

    def _updated(self, shared_a: nnx.Param | None) -> Array:
        weight, stack = self.unadapted(), sizes(self.stack)
        if self.lora_b is None:
            return weight
        a, b = self._factors(shared_a)
        rank = a.shape[-1]
        return weight + (a.reshape(*stack, -1, rank) @ b.reshape(*stack, rank, -1)).reshape(weight.shape)

    def _factors(self, shared_a: nnx.Param | None) -> tuple[Array, Array]:
        a = shared_a if self.lora_a is None else self.lora_a
        assert a is not None and self.lora_b is not None
        return a[...], self.lora_b[...] * self.lora_scale


class Linear(Adaptable):
    """A projection that keeps real head and expert axes, with empty slots for LoRA and IA3."""

    def __init__(self, inputs: Dims, outputs: Dims, init: Init, bias: bool = False, stack: Dims = ()) -> None:
        super().__init__(tuple(range(len(stack), len(stack + inputs))), stack)
        self.inputs, self.outputs = inputs, outputs
        self.kernel = kernel(stack, inputs, outputs, init)
        self.bias = nnx.data(parameter(sizes(stack + outputs), axes(stack + outputs), "bias", ZEROS) if bias else None)
        self.lora_bias: nnx.Param | None = nnx.data(None)
        self.lora_dropout = 0.0
        self.ia3: nnx.Param | None = nnx.data(None)
        self.ia3_scales_input = False

    def __call__(self, x: Array, key: Key = None, shared_a: nnx.Param | None = None) -> Array:
        y, offset = self.project(x, key, shared_a), self.offset()
        return y if offset is None else y + offset.astype(y.dtype)

    def project(self, x: Array, key: Key = None, shared_a: nnx.Param | None = None) -> Array:
        """The output without its bias."""
        if self.ia3 is not None and self.ia3_scales_input:
            x = x * self.ia3[...].astype(x.dtype)
        y = project(x, self.kernel[...].astype(x.dtype), len(self.inputs))
        if self.lora_b is not None:
            a, b = self._factors(shared_a)
            low = project(dropout(x, self.lora_dropout, key), a.astype(x.dtype), len(self.inputs))
            y = y + project(low, b.astype(x.dtype), 1)
        if self.lora_magnitude is not None:  # a gain this near 1 would be rounded away in 16 bits
            y = y + y * (self._dora_gain(self._updated(shared_a)) - 1).astype(y.dtype)
        if self.ia3 is not None and not self.ia3_scales_input:
            y = y * self.ia3[...].astype(y.dtype)
        return y

    def offset(self) -> Array | None:
        """The bias, as the adapters leave it."""
        if self.lora_bias is not None:
            return self.lora_bias[...] * self.lora_scale + (0 if self.bias is None else self.bias[...])
        if self.bias is None:
            return None
        return self.bias[...] if self.ia3 is None or self.ia3_scales_input else self.bias[...] * self.ia3[...]

    def unadapted(self) -> Array:
        return self.kernel[...]

    def matrix(self, shared_a: nnx.Param | None = None) -> Array:
        weight = super().matrix(shared_a)
        if self.ia3 is None:
            return weight
        others = range(len(self.stack + self.inputs), weight.ndim) if self.ia3_scales_input else self.summed
        return weight * jnp.expand_dims(self.ia3[...], tuple(others))


class Norm(nnx.Module):
    """LayerNorm or RMSNorm over the last axis, computed in float32."""

    def __init__(self, size: int, kind: str, eps: float, bias: bool = False) -> None:
        self.kind, self.eps = kind, eps
        self.scale = parameter((size,), (None,), "gain", ONES)
        self.bias = nnx.data(parameter((size,), (None,), "bias", ZEROS) if bias and kind == "layer" else None)

    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        if self.kind == "rms":
            return rms_norm(x, self.scale[...], self.eps)
        return layer_norm(x, self.scale[...], None if self.bias is None else self.bias[...], self.eps)


class Identity(nnx.Module):
    def __call__(self, x: Array) -> Array:
        return x


def residual_norm(config: ModelConfig) -> Norm:
    return Norm(config.width, config.norm, config.norm_eps, config.bias)


class Table(Adaptable):
    """One vector for each token or position. An adapter keeps the rows of its new tokens apart, in `added`."""

    def __init__(self, rows: int, width: int, init: Init, axis: str | None = "vocab", bias: bool = False) -> None:
        super().__init__(summed=(0,))
        self.table = parameter((rows, width), (axis, "embed"), "embedding", init)
        self.bias = nnx.data(parameter((rows,), (axis,), "bias", ZEROS) if bias else None)
        self.added: nnx.Param | None = nnx.data(None)

    def __call__(self, ids: Int[Array, "B T"], dtype: DTypeLike = jnp.float32) -> Hidden:
        return look_up(self.matrix(), ids, self.table.spec.axes[0], dtype)

    def unadapted(self) -> Float[Array, "V D"]:
        return self.table[...] if self.added is None else jnp.concatenate([self.table[...], self.added[...]])

    def offsets(self) -> Float[Array, " V"] | None:
        if self.bias is None:
            return None
        return jnp.pad(self.bias[...], (0, 0 if self.added is None else self.added.shape[0]))
