"""Sizes and costs of a model, worked out from its shapes alone."""

import math

from lmc.config import ModelConfig
from lmc.model.decoder import Decoder
from lmc.model.parameters import Spec, specs


def count_parameters(model: Decoder) -> tuple[int, int]:
    """All parameters, and those that one token uses."""
    weights = [spec for spec in specs(model).values() if spec.role != "buffer"]
    return sum(math.prod(spec.shape) for spec in weights), sum(_active(spec, model.config) for spec in weights)


def flops_per_token(model: Decoder, length: int, trainable: set[str] | None = None) -> int:
    """FLOPs in the matrix products of a training step, per token, with attention's causal half and no recomputation.

    A weight costs 2 FLOPs forwards, 2 for its input's gradient, and 2 more for its own if it trains.
    """
    config = model.config
    head = "embed.table" if config.tie_embeddings else "head.table"
    flops = sum(
        (6 if trainable is None or name in trainable else 4) * _active(spec, config)
        for name, spec in specs(model).items()
        if spec.role in ("kernel", "router") or name == head
    )
    reach = min(config.window or length, length)
    keys = reach - reach * (reach - 1) / (2 * length)  # that a query sees, on average
    latent, mla = len(config.mla_layers), config.mla
    head_sizes = latent * (mla.nope_size + mla.rope_size + mla.value_size)
    head_sizes += (config.layers - latent) * 2 * config.ordinary_head_size
    return flops + round(6 * config.heads * head_sizes * keys)


def _active(spec: Spec, config: ModelConfig) -> int:
    size = math.prod(spec.shape)
    return size * config.moe.chosen // config.moe.experts if "experts" in spec.axes else size


def describe(config: ModelConfig) -> str:
    """The architecture in one sentence."""
    mla, moe, parts = config.mla, config.moe, []

    def add(layers: set[int], text: str) -> None:
        if layers:
            where = "" if len(layers) == config.layers else f" in layers {', '.join(map(str, sorted(layers)))}"
            parts.append(text + where)

    every, latent, routed = set(range(config.layers)), set(config.mla_layers), set(config.moe_layers)
    grouped = f" sharing {config.kv_heads} key/value heads" if config.kv_heads not in (None, config.heads) else ""
    mlp = f"{'gated ' * config.gated_mlp}{config.activation}"
    add(every - latent, f"ordinary attention ({config.heads} heads of {config.ordinary_head_size}{grouped})")
    add(
        latent,
        f"MLA ({config.heads} heads of {mla.nope_size}+{mla.rope_size}/{mla.value_size}, "
        f"ranks {mla.q_rank or 'none'} and {mla.kv_rank})",
    )
    add(every - routed, f"dense {mlp} MLP of {config.ffn_width}")
    add(
        routed,
        f"MoE (top {moe.chosen} of {moe.experts} by {moe.router}, {moe.shared_experts} shared, "
        f"{mlp} experts of {moe.expert_width or config.ffn_width})",
    )
    return (
        f"{config.layers} layers of width {config.width}; {'; '.join(parts)}; {config.positions} positions; "
        f"{config.norm} norm; vocabulary of {config.vocab_size or 0:,}"
    )
