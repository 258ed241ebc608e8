"""Sizes and costs of a model, worked out from its shapes alone."""

import math
from collections.abc import Iterator, Mapping

from lmc.config import ModelConfig
from lmc.config.patterns import matches
from lmc.model.decoder import Decoder
from lmc.model.parameters import Spec, specs


def count_parameters(model: Decoder) -> tuple[int, int]:
    """All parameters, and those that one token uses."""
    weights = [spec for spec in specs(model).values() if spec.role != "buffer"]
    return sum(math.prod(spec.shape) for spec in weights), sum(_active(spec, model.config) for spec in weights)


def flops_per_token(
    model: Decoder, length: int, trainable: set[str] | None = None, slots: Mapping[str, int] | None = None
) -> int:
    """FLOPs in the matrix products of a training step, per token, with attention's causal half and no recomputation.

    A weight costs 2 FLOPs forwards, 2 for its input's gradient, and 2 more for its own if it trains. `slots` are a
    row's slots of each modality, whose cost is spread over its `length` tokens.
    """
    config = model.config
    head = "embed.table" if config.tie_embeddings else "head.table"
    flops = sum(
        (6 if trainable is None or name in trainable else 4) * _active(spec, config)
        for name, spec in specs(model).items()
        if (spec.role in ("kernel", "router") and matches("decoder", name)) or name == head
    )
    flops += sum(count * flops_per_slot(model, name, trainable) for name, count in (slots or {}).items()) // length
    reach = min(config.window or length, length)
    keys = reach - reach * (reach - 1) / (2 * length)  # that a query sees, on average
    latent, mla = len(config.mla_layers), config.mla
    head_sizes = latent * (mla.nope_size + mla.rope_size + mla.value_size)
    head_sizes += (config.layers - latent) * 2 * config.ordinary_head_size
    return flops + round(6 * config.heads * head_sizes * keys)


def flops_per_slot(model: Decoder, modality: str, trainable: set[str] | None = None) -> int:
    """FLOPs of a training step for one tile, frame or window. A frozen encoder has no backward pass."""
    part = "audio" if modality == "audio" else "image"
    sizes = {name: math.prod(spec.shape) for name, spec in specs(model).items() if spec.role == "kernel"}

    def cost(prefix: str, tokens: int, backward: bool) -> int:
        own = [name for name in sizes if name.startswith(prefix)]
        return tokens * sum(sizes[n] * (2 + 2 * backward + 2 * (trainable is None or n in trainable)) for n in own)

    flops, config = 0, model.config
    for number, encoder in enumerate(getattr(config, part).encoders):
        prefix = f"{part}.encoders.{number}."
        learns = trainable is None or any(name.startswith(prefix) for name in trainable)
        if part == "image":
            patches = math.prod(config.image.patches(encoder))
            tokens, stem = patches + encoder.class_tokens, cost(f"{prefix}patches.", patches, False)
        else:
            tokens = config.audio.window_tokens
            stem = cost(f"{prefix}first_conv.", 2 * tokens, False) + cost(f"{prefix}second_conv.", tokens, learns)
        flops += stem + sum(cost(f"{prefix}blocks.{layer}.", tokens, learns) for layer in range(encoder.depth))
        flops += (12 if learns else 4) * encoder.depth * encoder.width * tokens**2
    return flops + cost(f"{part}.projector.", config.slot_tokens[modality], True)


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
        f"{config.norm} norm; vocabulary of {config.vocab_size or 0:,}{''.join(_modalities(config))}"
    )


def _modalities(config: ModelConfig) -> Iterator[str]:
    image, audio = config.image, config.audio
    for modality, name, slot in (
        (image, "image", f"tile of {image.shape[0]} x {image.shape[1]}"),
        (audio, "audio", f"window of {audio.seconds:g} s"),
    ):
        if modality.on:
            encoders = " and ".join(f"{e.kind} ({e.layers} layers of width {e.width})" for e in modality.encoders)
            tokens = config.slot_tokens[name]
            yield f"; {name} by {encoders}, {modality.projector.kind} projector, {tokens} tokens a {slot}"
