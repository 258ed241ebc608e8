"""Choosing the attention and expert kernels of a run, and checking them on the device before trusting them."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from lmc.config import ComputeConfig, Config, ModelConfig
from lmc.ops import attention, experts
from lmc.ops.accelerator_kernels import LANES, attention_obstacle
from lmc.ops.activations import activate
from lmc.ops.expert_weights import ExpertWeights
from lmc.ops.local_attention import Mask

logger = logging.getLogger(__name__)

# By platform, the kernels to try in turn. The first serves `auto`, and the last serves everything.
PREFERENCES = {
    "attention": {"cpu": ("blockwise",), "gpu": ("cudnn", "blockwise"), "tpu": ("splash", "blockwise")},
    "experts": {"cpu": ("tiled",), "gpu": ("batched", "tiled"), "tpu": ("megablox", "batched", "tiled")},
}
NEEDS = {"splash": "tpu", "megablox": "tpu", "cudnn": "gpu"}
# Of the relative error in a result or a gradient. Accelerators round the operands of even a float32 product to about
# three digits, whereas a wrong mask, scale or expert is off by tens of percent.
TOLERANCE = 0.03


def choose_kernels(config: Config, mesh: Mesh, *, check: bool = True) -> ComputeConfig:
    """`config.compute` with the kernels that this run will use. The choice and each fallback are logged.

    Without `check`, as when planning for devices that are not here, nothing is run.
    """
    platform = mesh.devices.flat[0].platform
    chosen = {}
    for kind in ("attention", "experts") if config.model.moe_layers else ("attention",):
        wanted, preferred = getattr(config.compute, kind), PREFERENCES[kind].get(platform, PREFERENCES[kind]["cpu"])
        candidates = preferred if wanted == "auto" else (wanted, *(name for name in preferred if name != wanted))
        for kernel in candidates:
            chosen[kind] = kernel
            if kernel in (preferred[-1], "plain"):
                break
            obstacle = _obstacle(kernel, config, mesh, platform)
            if check and platform != "cpu" and not obstacle:
                obstacle = self_check(kernel, config.model, config.compute.dtype or "bfloat16")
            if not obstacle:
                break
            logger.warning("Not using the %s kernel, because %s", kernel, obstacle)
    logger.info("Kernels: %s", ", ".join(f"{kernel} {kind}" for kind, kernel in chosen.items()))
    return config.compute.replace(chosen)


def _obstacle(kernel: str, config: Config, mesh: Mesh, platform: str) -> str | None:
    if NEEDS.get(kernel, platform) != platform:
        return f"it needs a {NEEDS[kernel].upper()}"
    dtype, shards = config.compute.dtype or "bfloat16", mesh.shape["context"]
    if kernel == "megablox" and dtype == "float16":
        return "it cannot compute in float16"
    return attention_obstacle(
        kernel,
        dtype=dtype,
        length=config.data.row_length,
        pieces=1 if shards == 1 else 2 * shards,
        dropout=config.model.attention_dropout_rate,
    )


def self_check(kernel: str, model: ModelConfig, dtype: str) -> str | None:
    """Compare a kernel's result and gradients with the plain form's on a small input, and say what is wrong.

    Every host must call this, and all reach one verdict: hosts that compiled different programs would hang.
    """
    compare = _attention_error if kernel in attention.KERNELS else _experts_error
    try:
        with jax.set_mesh(Mesh(jax.local_devices()[:1], ("device",))):
            error = compare(kernel, model, dtype)
        problem = None if error <= TOLERANCE else f"it differs from the plain form by {error:.0%} on a test input"
    except Exception as failure:  # Drivers and compilers raise errors of every type.
        problem = f"it failed on a test input ({type(failure).__name__}: {str(failure).partition(chr(10))[0][:200]})"
    if jax.process_count() > 1 and multihost_utils.process_allgather(np.array(problem is not None)).any():
        return problem or "it failed its check on another host"
    return problem


def _attention_error(kernel: str, model: ModelConfig, dtype: str) -> float:
    """Two packed rows with each of the model's head shapes, since those decide what a kernel accepts."""
    shapes: list[tuple[int, ...]] = []
    if model.mla_layers:
        shapes.append((1, model.mla.nope_size + model.mla.rope_size, model.mla.value_size))
    if len(model.mla_layers) < model.layers:
        shapes.append((model.heads // (model.kv_heads or model.heads), *[model.ordinary_head_size] * 2))
    length = 2 * LANES
    segments = 1 + (jnp.arange(length) >= jnp.array([[100], [200]])).astype(jnp.int32)
    mask = Mask(segments, segments, window=model.window and min(model.window, LANES))
    errors = []
    for sharing, size, value_size in shapes:
        inputs = _normal(dtype, (2, length, 2 * sharing, size), (2, length, 2, size), (2, length, 2, value_size))
        ours, plain = (
            functools.partial(attention.KERNELS[name], mask=mask, scale=size**-0.5) for name in (kernel, "plain")
        )
        errors.append(_error(ours, plain, inputs))
    return float(np.max(errors))


def _experts_error(kernel: str, model: ModelConfig, dtype: str) -> float:
    """Four experts of the model's size, of which one is never chosen, and some choices that are held elsewhere."""
    width, units, tokens = model.width, model.moe.expert_width or model.ffn_width, 3 * LANES + 1
    choices = np.random.default_rng(0).choice([-1, 0, 1, 3, 4], (tokens, 2)).astype(np.int32)
    # A smooth activation: at ReLU's corner, rounding alone changes gradients.
    activation = "silu"

    def ours(x: Any, gates: Any, up: Any, gate: Any, down: Any) -> Any:
        return experts.KERNELS[kernel](x, jnp.asarray(choices), gates, ExpertWeights(up, gate, down), activation)

    def plain(x: Any, gates: Any, up: Any, gate: Any, down: Any) -> Any:
        shares = jnp.einsum("nke,nk->en", jax.nn.one_hot(choices, len(up)), gates)
        return jnp.einsum("en,end->nd", shares, activate(activation, x @ up, x @ gate) @ down)

    inputs = _normal(dtype, (tokens, width), (tokens, 2), (4, width, units), (4, width, units), (4, units, width))
    return _error(ours, plain, [*inputs[:2], *(matrices * matrices.shape[1] ** -0.5 for matrices in inputs[2:])])


def _normal(dtype: str, *shapes: tuple[int, ...]) -> list[jax.Array]:
    generator = np.random.default_rng(0)
    return [jnp.asarray(generator.standard_normal(shape, np.float32), dtype) for shape in shapes]


def _error(ours: Callable[..., Any], plain: Callable[..., Any], inputs: list[jax.Array]) -> float:
    """The largest relative error among the result and the gradients; NaN if any is. `plain` runs in float32."""

    def outcome(function: Callable[..., Any], *inputs: jax.Array) -> list[jax.Array]:
        y, pull_back = jax.vjp(function, *inputs)
        gradients = pull_back(jnp.cos(jnp.arange(y.size, dtype=jnp.float32)).reshape(y.shape).astype(y.dtype))
        return [part.astype(jnp.float32) for part in (y, *gradients)]

    @jax.jit
    def errors(*inputs: jax.Array) -> jax.Array:
        pairs = zip(outcome(ours, *inputs), outcome(plain, *(x.astype(jnp.float32) for x in inputs)), strict=True)
        return jnp.stack([jnp.linalg.norm(found - wanted) / jnp.linalg.norm(wanted) for found, wanted in pairs])

    return float(np.max(np.asarray(errors(*inputs))))
