"""Projections, norms and embeddings. Each computes in the type of its input."""

import math

import jax.numpy as jnp
from flax import nnx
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


class Linear(nnx.Module):
    """A projection that keeps real head and expert axes, with empty slots for LoRA and IA3."""

    def __init__(self, inputs: Dims, outputs: Dims, init: Init, bias: bool = False, stack: Dims = ()) -> None:
        self.inputs, self.outputs, self.stack = inputs, outputs, stack
        self.kernel = kernel(stack, inputs, outputs, init)
        self.bias = nnx.data(parameter(sizes(outputs), axes(outputs), "bias", ZEROS) if bias else None)
        self.lora_a: nnx.Param | None = nnx.data(None)
        self.lora_b: nnx.Param | None = nnx.data(None)
        self.lora_scale, self.lora_dropout = 1.0, 0.0
        self.ia3: nnx.Param | None = nnx.data(None)
        self.ia3_scales_input = False

    def __call__(self, x: Array, key: Key = None, shared_a: nnx.Param | None = None) -> Array:
        y, offset = self.project(x, key, shared_a), self.offset()
        return y if offset is None else y + offset.astype(y.dtype)

    def project(self, x: Array, key: Key = None, shared_a: nnx.Param | None = None) -> Array:
        """The output without its bias. `shared_a` is a LoRA factor held in common with other projections."""
        if self.ia3 is not None and self.ia3_scales_input:
            x = x * self.ia3[...].astype(x.dtype)
        y = project(x, self.kernel[...].astype(x.dtype), len(self.inputs))
        if self.lora_b is not None:
            a, b = self._factors(shared_a)
            low = project(dropout(x, self.lora_dropout, key), a.astype(x.dtype), len(self.inputs))
            y = y + project(low, b.astype(x.dtype), 1)
        if self.ia3 is not None and not self.ia3_scales_input:
            y = y * self.ia3[...].astype(y.dtype)
        return y

    def offset(self) -> Array | None:
        """The bias, as the adapters leave it."""
        if self.bias is None:
            return None
        return self.bias[...] if self.ia3 is None or self.ia3_scales_input else self.bias[...] * self.ia3[...]

    def matrix(self, shared_a: nnx.Param | None = None) -> Array:
        """The kernel with the adapters folded in."""
        weight = self.kernel[...]
        stack, fan_in = sizes(self.stack), math.prod(sizes(self.inputs))
        if self.lora_b is not None:
            a, b = self._factors(shared_a)
            update = a.reshape(*stack, fan_in, -1) @ b.reshape(*stack, a.shape[-1], -1)
            weight = weight + update.reshape(weight.shape)
        if self.ia3 is not None:
            first = len(stack) + len(self.inputs)
            others = range(first, weight.ndim) if self.ia3_scales_input else range(len(stack), first)
            weight = weight * jnp.expand_dims(self.ia3[...], tuple(others))
        return weight

    def _factors(self, shared_a: nnx.Param | None) -> tuple[Array, Array]:
        a = shared_a if self.lora_a is None else self.lora_a
        assert a is not None and self.lora_b is not None
        return a[...], self.lora_b[...] * self.lora_scale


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


class Table(nnx.Module):
    """One vector for each token or position. An adapter keeps the rows of its new tokens apart, in `added`."""

    def __init__(self, rows: int, width: int, init: Init, axis: str | None = "vocab", bias: bool = False) -> None:
        self.table = parameter((rows, width), (axis, "embed"), "embedding", init)
        self.bias = nnx.data(parameter((rows,), (axis,), "bias", ZEROS) if bias else None)
        self.added: nnx.Param | None = nnx.data(None)

    def __call__(self, ids: Int[Array, "B T"], dtype: DTypeLike = jnp.float32) -> Hidden:
        return look_up(self.rows(), ids, self.table.spec.axes[0], dtype)

    def rows(self) -> Float[Array, "V D"]:
        return self.table[...] if self.added is None else jnp.concatenate([self.table[...], self.added[...]])

    def offsets(self) -> Float[Array, " V"] | None:
        if self.bias is None:
            return None
        return jnp.pad(self.bias[...], (0, 0 if self.added is None else self.added.shape[0]))
