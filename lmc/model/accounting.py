"""Sizes and costs of a model, worked out from its shapes alone."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from lmc.config import ModelConfig
from lmc.config.patterns import matches
from lmc.model.decoder import Decoder
from lmc.model.parameters import Spec, specs


def count_parameters(model: Decoder) -> tuple[int, int]:
    """All parameters, and those that one token uses."""
    weights = {name: spec for name, spec in specs(model).items() if spec.role != "buffer"}
    total = sum(math.prod(spec.shape) for spec in weights.values())
    return total, sum(_active(model, name, spec) for name, spec in weights.items())


def flops_per_token(
    model: Decoder, length: int, trainable: set[str] | None = None, slots: Mapping[str, int] | None = None
) -> int:
    """FLOPs in the matrix products of a training step, per token, with attention's causal half and no recomputation.

    A weight costs 2 FLOPs forwards, 2 for its input's gradient, and 2 more for its own if it trains. `slots` are a
    row's slots of each modality, whose cost is spread over its `length` tokens.
    """
    config = model.config
    head = "embed.table" if config.tie_embeddings else "head.table"
    heads = 1 + config.mtp_depth
    flops = sum(
        (6 if trainable is None or name in trainable else 4)
        * _active(model, name, spec)
        * (heads if name == head else 1)
        for name, spec in specs(model).items()
        if (spec.role in ("kernel", "router") and matches("decoder", name)) or name == head
    )
    flops += sum(count * flops_per_slot(model, name, trainable) for name, count in (slots or {}).items()) // length
    blocks = model.named_blocks().values()
    return flops + round(sum(block.attention.flops(length) + block.ffn.flops(length) for block in blocks))


def forward_flops(model: Decoder, length: int) -> int:
    """The same for a decoder that only runs forwards."""
    mixing = sum(block.attention.flops(length) + block.ffn.flops(length) for block in model.layers)
    return round((flops_per_token(model, length, set()) - mixing) / 2 + mixing / 3)


def flops_per_slot(model: Decoder, modality: str, trainable: set[str] | None = None) -> int:
    """FLOPs of a training step for one tile, frame or window. A frozen encoder has no backward pass."""
    part = "audio" if modality == "audio" else "image"
    sizes = {name: math.prod(spec.shape) for name, spec in specs(model).items() if spec.role == "kernel"}

    def cost(prefix: str, tokens: int, backward: bool) -> int:
        own = [name for name in sizes if name.startswith(prefix)]
        return tokens * sum(sizes[n] * (2 + 2 * backward + 2 * (trainable is None or n in trainable)) for n in own)

    flops = 0
    for prefix, encoder in model.encoders(modality).items():
        learns = trainable is None or any(name.startswith(prefix) for name in trainable)
        for number, (name, rows) in enumerate(encoder.stem):  # nothing needs the gradient of the first one's input
            flops += cost(f"{prefix}{name}.", rows, learns and number > 0)
        for layer, block in enumerate(encoder.running_blocks):
            mixing = round(encoder.tokens * block.attention.flops(encoder.tokens))
            flops += cost(f"{prefix}blocks.{layer}.", encoder.tokens, learns) + (mixing if learns else mixing // 3)
    return flops + cost(f"{part}.projector.", model.config.slot_tokens[modality], True)


def uses(model: Decoder, name: str, spec: Spec) -> tuple[int, int]:
    """How many of the matrices in a parameter one token passes through, and how many it holds."""
    if "experts" not in spec.axes:
        return 1, 1
    shape = list(model.named_blocks().values())[int(name.split(".")[1])].ffn.kernel_shape
    return (shape.chosen, shape.experts) if shape else (1, 1)


def _active(model: Decoder, name: str, spec: Spec) -> int:
    used, held = uses(model, name, spec)
    return math.prod(spec.shape) * used // held


def describe(model: Decoder) -> str:
    """The architecture in one sentence."""
    config, parts = model.config, []
    for sublayer in ("attention", "ffn"):
        kinds = defaultdict(list)
        for layer, block in enumerate(model.layers):
            kinds[getattr(block, sublayer).describe() or f"{getattr(block.spec, sublayer)} {sublayer}"].append(layer)
        for text, layers in kinds.items():
            parts.append(text if len(kinds) == 1 else f"{text} in layers {', '.join(map(str, layers))}")
    positions = "no" if config.positions == "none" else config.positions
    return (
        f"{config.layers} layers of width {config.width}; {'; '.join(parts)}; {positions} positions; "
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
