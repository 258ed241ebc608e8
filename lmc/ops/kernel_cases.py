"""The calls that a model makes of each op, at a run's shapes and on random values, for kernels to be tried on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lmc.ops import attention
from lmc.ops.cudnn_attention import MAX_SEGMENTS
from lmc.ops.experts import run_experts
from lmc.ops.local_attention import Mask
from lmc.ops.shapes import Experts, ExpertWeights, Heads
from lmc.parallel.axes import constrain

# The deviation of the experts' biases: a trained router's unevenness for timing, and a collapsed one's for checking.
USUAL_BIAS, HARD_BIAS = 0.2, 2.0


@dataclass(frozen=True)
class Usage:
    """How a model is about to be called."""

    rows: int  # at once, over all devices
    length: int
    training: bool = True  # whether there are gradients and dropout
    slots: Mapping[str, int] = field(default_factory=dict)  # of each modality in a row
    # Gives the segments of some typical rows, the same on every host. It is called only if there is something to time.
    segments: Callable[[], np.ndarray] | None = None


class Case(NamedTuple):
    """`call(kernel, inputs, pattern)` is traced under the mesh. A pattern is the rows' segments, or their routing."""

    layers: int  # that make this call
    inputs: Callable[[], Any]  # traced too
    call: Callable[[str, Any, Any], jax.Array]
    usual: np.ndarray  # the pattern to time on
    hard: np.ndarray  # one that reaches the kernels' rare paths


def attention_case(shape: Heads, rows: int, length: int, layers: int, dtype: str, typical: np.ndarray | None) -> Case:
    """An encoder's rows are one segment each. A decoder's are those of `typical`, over and over."""

    def inputs() -> Any:
        arrays = _normal(dtype, *((rows, length, *size) for size in shape.per_token))
        return [constrain(x, "batch", "length", "heads", None) for x in arrays]

    def call(kernel: str, inputs: Any, segments: jax.Array) -> jax.Array:
        mask = Mask(segments, segments, None, shape.causal, shape.window, single=not shape.causal)
        q, k, v = inputs
        sinks = jnp.linspace(-2, 2, shape.heads) if shape.sinks else None
        y = attention.attend(q, k, v, mask, scale=shape.key_size**-0.5, sinks=sinks, kernel=kernel)
        return jnp.where(segments[..., None, None] > 0, y, 0)

    whole = np.ones((rows, length), np.int32)
    if not shape.causal:
        return Case(layers, inputs, call, whole, whole)
    places, third = np.arange(length), length // 3
    many = 1 + places * (MAX_SEGMENTS + 3) // length
    hard = np.array([places < length - third, 1 + (places >= third), many, places >= third], np.int32)
    usual = whole if typical is None else np.resize(typical, (rows, length))
    return Case(layers, inputs, call, usual, np.resize(hard, (rows, length)))


def experts_case(moe: Experts, usage: Usage, layers: int, dtype: str, kernel: str | None = None) -> Case:
    """What varies is the kernel, or the exchange if `kernel` is given."""
    tokens, inward = (usage.rows, usage.length), (moe.experts, moe.width, moe.hidden)

    def inputs() -> Any:
        outward = (inward[0], inward[2], inward[1])
        x, gates, up, gate, down = _normal(dtype, (*tokens, moe.width), (*tokens, moe.chosen), inward, inward, outward)
        up, gate = (constrain(w * inward[1] ** -0.5, "experts", None, "mlp") for w in (up, gate))
        down = constrain(down * inward[2] ** -0.5, "experts", "mlp", None)
        x, gates = (constrain(part, "batch", "sequence", None) for part in (x, gates.astype(jnp.float32)))
        return x, gates, ExpertWeights(up, gate if moe.gated else None, down)

    def call(name: str, inputs: Any, bias: jax.Array) -> jax.Array:
        x, gates, weights = inputs
        scores = constrain(jax.random.gumbel(jax.random.key(1), (*tokens, moe.experts)), "batch", "sequence", None)
        choices = jax.lax.top_k(scores + bias, moe.chosen)[1].at[:, -1].set(moe.experts)  # as padding has
        options = (kernel, name) if kernel and name != "reference" else (name, "gather")
        # A smooth activation: at ReLU's corner, rounding alone changes gradients.
        return run_experts(x, choices, gates, weights, "silu", *options)

    bias = np.random.default_rng(0).standard_normal(moe.experts, np.float32)
    return Case(layers, inputs, call, USUAL_BIAS * bias, HARD_BIAS * bias)


def _normal(dtype: str, *shapes: tuple[int, ...]) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [jax.random.normal(key, shape).astype(dtype) for key, shape in zip(keys, shapes, strict=True)]
