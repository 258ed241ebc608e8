"""Kimi K2's QK-clip: after a step, a head whose largest score passed the limit has its weights shrunk to meet it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lmc.errors import UserError
from lmc.model.context import PEAK_SCORES, Notes
from lmc.model.decoder import Decoder
from lmc.model.parameters import Params
from lmc.objectives import Metrics

PEAKS = "peak scores"  # the one metric that is a maximum, [blocks, heads], rather than a sum


def check(model: Decoder, trainable: Collection[str]) -> None:
    for prefix, block in model.named_blocks().items():
        factors = jax.eval_shape(block.attention.score_factors, jax.ShapeDtypeStruct((model.config.heads,), "float32"))
        if not factors:
            raise UserError(
                f"optim.qk_clip cannot shrink the scores of {prefix}: it needs ordinary or latent attention, "
                "without model.qk_norm or model.qkv_limit."
            )
        for name in (f"{prefix}.attention.{part}.kernel" for part in factors):
            if name not in trainable:
                raise UserError(f"optim.qk_clip would rescale {name}, which is frozen.")


def peak_metrics(notes: Sequence[Notes]) -> Metrics:
    peaks: list[Any] = [noted[PEAK_SCORES] for noted in notes if PEAK_SCORES in noted]
    return {PEAKS: (jnp.stack(peaks).max(1), jnp.ones(()))} if peaks else {}


def pooled(add: Callable[..., Any], maximum: Callable[..., Any], *parts: Metrics) -> Metrics:
    """The metrics of several microbatches or replicas as one."""
    return {name: jax.tree.map(maximum if name == PEAKS else add, *(x[name] for x in parts)) for name in parts[0]}


def clipped(model: Decoder, params: Params, metrics: Metrics, limit: float) -> tuple[Params, Metrics]:
    """The weights after the clip, and the step's metrics with a summary in place of the peaks."""
    params, metrics = dict(params), dict(metrics)
    peaks, one = metrics.pop(PEAKS)
    for (prefix, block), peak in zip(model.named_blocks().items(), peaks, strict=True):
        shrink = jnp.where(peak > limit, limit / peak, 1.0)
        for part, factor in block.attention.score_factors(shrink).items():
            for name in params.keys() & {f"{prefix}.attention.{part}.{leaf}" for leaf in ("kernel", "bias")}:
                params[name] *= factor
    summary = {"attention_score_max": peaks.max(), "heads_clipped": (peaks > limit).sum(dtype=jnp.float32)}
    return params, metrics | {name: (value, one) for name, value in summary.items()}
