"""Houlsby, IA3, LoRA and DoRA adapters, which fill the empty slots of a built model."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from lmc.config import AdapterConfig
from lmc.config.patterns import matches, select
from lmc.errors import UserError
from lmc.model.block import Block
from lmc.model.layers import Adaptable, Dims, Key, Linear, Norm, Table, axes, kernel, sizes
from lmc.model.parameters import ONES, ZEROS, Init, Params, bind, dotted, parameter
from lmc.model.routing import Router
from lmc.ops.dropout import dropout
from lmc.ops.shapes import Hidden

ATTENTION = ("query", "key", "value", "out")
DEFAULT_TARGETS = {"lora": ATTENTION, "dora": ATTENTION, "ia3": ("key", "value", "down")}
# Targets that stand for several projections, which under LoRA then share one factor.
FUSED_TARGETS = {"qkv": ("query", "key", "value"), "kv": ("key", "value"), "gate_up": ("gate", "up")}
# Matrices that are no projections. Only a pattern that ends in such a name adapts one.
NAMED_TARGETS = ("embed", "positions", "head", "router")
SLOTS = ("lora_a", "lora_b", "lora_bias", "lora_magnitude", "ia3", "attention_adapter", "ffn_adapter", "added")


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

    def read(self, x: Hidden) -> Hidden:
        return x if self.norm is None or self.post else self.norm(x)

    def __call__(self, x: Hidden, key: Key = None) -> Hidden:
        y = self.up(jax.nn.silu(self.down(self.read(x))))
        if self.norm is not None and self.post:
            y = self.norm(y)
        return dropout(y, self.dropout, key)


def attach(blocks: Sequence[Block], width: int, config: AdapterConfig, tables: Mapping[str, Table | None] = {}) -> None:
    """Give the chosen blocks and tables their adapters."""
    chosen = {f"layers.{index}": blocks[index] for index in config.layers or range(len(blocks))}
    if config.kind == "houlsby":
        for block in chosen.values():
            block.attention_adapter, block.ffn_adapter = Houlsby(width, config), Houlsby(width, config)
        return
    modules: dict[str, Any] = dict(tables)
    for prefix, block in chosen.items():
        modules |= {f"{prefix}.{dotted(path)}": module for path, module in nnx.iter_modules(block)}
    names, sharing = _targets(modules, config)
    for name in names:
        module, owner = modules[name], name.rpartition(".")[0]
        if config.kind == "ia3":
            _add_ia3(module, scales_input=name.endswith(".down"))
        elif isinstance(module, Table):
            _add_table_lora(module, config, is_head=name == "head")
        else:
            _add_lora(module, config, modules[owner] if name in sharing else module)
        if config.lora_bias:
            if not isinstance(module, Linear) or module.stack:
                raise UserError(f"adapter.lora_bias cannot apply to {name}: only dense projections take a bias.")
            module.lora_bias = parameter(sizes(module.outputs), axes(module.outputs), "bias", ZEROS)


def _targets(modules: Mapping[str, Any], config: AdapterConfig) -> tuple[set[str], set[str]]:
    """The modules to adapt, and those of them that are fused with others."""
    linears = [name for name, module in modules.items() if isinstance(module, Linear)]
    matrices = [name for name, module in modules.items() if isinstance(module, Adaptable)]
    fused = {
        f"{name}.{target}": [f"{name}.{member}" for member in members]
        for name, module in modules.items()
        for target, members in FUSED_TARGETS.items()
        if members == getattr(module, "fused", None)
    }
    names, sharing = set(), set[str]()
    for pattern in config.targets or DEFAULT_TARGETS[str(config.kind)]:
        last = pattern.rpartition(".")[2]
        among = matrices if last in NAMED_TARGETS and config.low_rank else linears
        for name in select([pattern], [*among, *fused] if last in FUSED_TARGETS else among, "adapter.targets"):
            names.update(fused.get(name, [name]))
            sharing.update(fused.get(name, []))
    return names, sharing


def _add_ia3(linear: Linear, scales_input: bool) -> None:
    dims = linear.stack + (linear.inputs if scales_input else linear.outputs)
    linear.ia3, linear.ia3_scales_input = parameter(sizes(dims), axes(dims), "gain", ONES), scales_input


def _add_lora(module: Linear | Router, config: AdapterConfig, holder_of_a: Any) -> None:
    spec, rank = module.kernel.spec, ((None, config.size),)
    dims = tuple(zip(spec.axes, spec.shape, strict=True))
    stack, inputs, outputs = module.stack, tuple(dims[axis] for axis in module.summed), dims[module.summed[-1] + 1 :]
    holder_of_a.lora_a = kernel(stack, inputs, rank, _fan_in_uniform(math.prod(sizes(inputs))))
    module.lora_b, module.lora_scale = kernel(stack, rank, outputs, ZEROS), config.lora_scale
    if isinstance(module, Linear):
        module.lora_dropout = config.dropout
    if config.kind == "dora":
        module.lora_magnitude = parameter(sizes(stack + outputs), axes(stack + outputs), "gain", ONES)


def _add_table_lora(table: Table, config: AdapterConfig, is_head: bool) -> None:
    """The factor with a row for each token starts at zero, so that a token changes only as it is trained."""
    (count, width), axis = table.table.spec.shape, table.table.spec.axes[0]
    count += 0 if table.added is None else table.added.spec.shape[0]
    table.lora_a = parameter((count, config.size), (axis, None), "embedding", ZEROS)
    table.lora_b = kernel((), ((None, config.size),), (("embed", width),), _fan_in_uniform(width))
    table.lora_scale, table.summed = config.lora_scale, (1,) if is_head else (0,)
    if config.kind == "dora":
        outputs: Dims = ((axis, count),) if is_head else (("embed", width),)
        table.lora_magnitude = parameter(sizes(outputs), axes(outputs), "gain", ONES)


def check_dropout(config: AdapterConfig, names: Collection[str], tied: bool) -> None:
    """Refuse to train with dropout where LoRA's update is folded into a matrix, and so never meets an input."""
    folded = ("experts.*.lora_b", "router.lora_b", "embed.lora_b" if tied else "head.lora_b")
    for name in sorted(names) if config.dropout else ():
        if any(matches(pattern, name) for pattern in folded):
            raise UserError(
                f"adapter.dropout cannot apply to {name.removesuffix('.lora_b')}: the LoRA updates of routed experts, "
                "routers and the head are folded into their weights. Give --adapter.dropout 0, or other targets."
            )


def first_magnitudes(model: nnx.Module, params: Params, names: Collection[str]) -> Params:
    """DoRA's magnitudes start at the base's norms, so that a fresh adapter changes nothing."""

    def measure(params: Params) -> Params:
        modules: Any = {f"{dotted(path)}.lora_magnitude": x for path, x in nnx.iter_modules(bind(model, params))}
        return {name: modules[name].lengths(modules[name].unadapted()) for name in names}

    return jax.jit(measure, out_shardings={name: params[name].sharding for name in names})(params)


def _fan_in_uniform(fan_in: int) -> Init:
    return ("uniform", fan_in**-0.5)
