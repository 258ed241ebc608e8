"""Houlsby, IA3 and LoRA adapters, which fill the empty slots of a built model."""

import math
from collections.abc import Sequence

import jax
from flax import nnx

from lmc.config import AdapterConfig
from lmc.config.patterns import matches, select
from lmc.errors import UserError
from lmc.model.block import Block
from lmc.model.layers import Dims, Key, Linear, Norm, axes, kernel, sizes
from lmc.model.parameters import ONES, ZEROS, Init, dotted, parameter
from lmc.ops.dropout import dropout
from lmc.ops.shapes import Hidden

DEFAULT_TARGETS = {"lora": ("query", "key", "value", "out"), "ia3": ("key", "value", "down")}
# Targets that stand for several projections, which under LoRA then share one factor.
FUSED_TARGETS = {"qkv": ("query", "key", "value"), "kv": ("key", "value")}
SLOTS = ("lora_a", "lora_b", "ia3", "attention_adapter", "ffn_adapter", "added")


def is_adapter(name: str) -> bool:
    """Whether a parameter belongs to the adapter rather than the base."""
    return any(matches(slot, name) for slot in SLOTS)


class Houlsby(nnx.Module):
    """NeMo's bottleneck. Its two types differ only in how they start."""

    def __init__(self, width: int, config: AdapterConfig) -> None:
        rank, post = config.size, config.norm_position == "post"
        if config.type == "linear_adapter":
            down, up = _fan_in_uniform(width), _fan_in_uniform(rank) if post else ZEROS
        else:
            inits: dict[str, Init] = {
                "xavier": ("normal", math.sqrt(2 / (width + rank))),
                "normal": ("normal", 0.2),
                "zero": ZEROS,
            }
            down, up = inits[config.column_init], inits[config.row_init]
        self.post, self.dropout = post, config.dropout
        self.down = Linear((("embed", width),), ((None, rank),), down)
        self.up = Linear(((None, rank),), (("embed", width),), up)
        norm = Norm(width, "layer", 1e-5, bias=True)
        if post and config.type == "linear_adapter":
            norm.scale = parameter((width,), (None,), "gain", ZEROS)
        self.norm = nnx.data(None if config.norm_position == "none" else norm)

    def __call__(self, x: Hidden, key: Key = None) -> Hidden:
        if self.norm is not None and not self.post:
            x = self.norm(x)
        y = self.up(jax.nn.silu(self.down(x)))
        if self.norm is not None and self.post:
            y = self.norm(y)
        return dropout(y, self.dropout, key)


def attach(blocks: Sequence[Block], width: int, config: AdapterConfig) -> None:
    """Give the chosen blocks their adapters."""
    chosen = {f"layers.{index}": blocks[index] for index in config.layers or range(len(blocks))}
    if config.kind == "houlsby":
        for block in chosen.values():
            block.attention_adapter, block.ffn_adapter = Houlsby(width, config), Houlsby(width, config)
        return
    linears = {
        f"{prefix}.{dotted(path)}": module
        for prefix, block in chosen.items()
        for path, module in nnx.iter_modules(block)
        if isinstance(module, Linear)
    }
    fused = {
        f"{prefix}.attention.{target}": block.attention
        for prefix, block in chosen.items()
        for target, members in FUSED_TARGETS.items()
        if members == block.attention.fused
    }
    names = set()
    for pattern in config.targets or DEFAULT_TARGETS[str(config.kind)]:
        if pattern.rpartition(".")[2] not in FUSED_TARGETS:
            names |= select([pattern], linears, "adapter.targets")
            continue
        for name in select([pattern], fused | linears, "adapter.targets"):
            attention = fused[name]
            names |= {f"{name.rpartition('.')[0]}.{member}" for member in attention.fused}
            if config.kind == "lora":
                attention.lora_a = _lora_a(getattr(attention, attention.fused[0]), config)
    for name in names:
        if config.kind == "ia3":
            _add_ia3(linears[name], scales_input=name.endswith(".down"))
        else:
            prefix, _, member = name.rpartition(".attention.")
            owner = chosen[prefix].attention if prefix else None
            shares = owner is not None and owner.lora_a is not None and member in owner.fused
            _add_lora(linears[name], config, shares)


def _add_ia3(linear: Linear, scales_input: bool) -> None:
    dims = linear.stack + (linear.inputs if scales_input else linear.outputs)
    linear.ia3, linear.ia3_scales_input = parameter(sizes(dims), axes(dims), "gain", ONES), scales_input


def _add_lora(linear: Linear, config: AdapterConfig, shares_a: bool) -> None:
    if linear.stack and config.dropout:
        raise UserError(
            "adapter.dropout cannot apply to routed experts, whose LoRA updates are folded into their weights "
            "before tokens are routed: set it to 0, or leave the experts out of adapter.targets."
        )
    if not shares_a:
        linear.lora_a = _lora_a(linear, config)
    linear.lora_b = kernel(linear.stack, ((None, config.size),), linear.outputs, ZEROS)
    linear.lora_scale, linear.lora_dropout = config.lora_scale, config.dropout


def _lora_a(linear: Linear, config: AdapterConfig) -> nnx.Param:
    rank: Dims = ((None, config.size),)
    return kernel(linear.stack, linear.inputs, rank, _fan_in_uniform(math.prod(sizes(linear.inputs))))


def _fan_in_uniform(fan_in: int) -> Init:
    return ("uniform", fan_in**-0.5)
