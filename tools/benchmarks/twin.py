"""lmc's decoder in plain PyTorch, written for speed. Only a PyTorch side may import this.

transformers' models would be weaker rivals on a GPU: they keep GPT-2's odd vocabulary, project queries, keys and values
apart, and return to Python for much work at every token.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmc.config import ModelConfig

VOCABULARY_MULTIPLE = 64  # a GPU's fast products need aligned sizes, so 50,257 becomes 50,304


def _relu_squared(x: Tensor) -> Tensor:
    positive = functional.relu(x)
    return positive * positive  # autocast would take a power in float32


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": _relu_squared,
    "silu": functional.silu,
}


def _activate(config: ModelConfig, hidden: Tensor) -> Tensor:
    """A gated MLP's first product holds the gate, and then the values that it gates."""
    if not config.gated_mlp:
        return ACTIVATIONS[config.activation](hidden)
    gate, up = hidden.chunk(2, -1)
    return ACTIVATIONS[config.activation](gate) * up


def _norm(config: ModelConfig) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.width, config.norm_eps)
    return nn.LayerNorm(config.width, config.norm_eps, bias=config.bias)


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig, units: int, bias: bool) -> None:
        super().__init__()
        self.activate = partial(_activate, config)
        self.up = nn.Linear(config.width, units * (1 + config.gated_mlp), bias)
        self.down = nn.Linear(units, config.width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activate(self.up(x)))


class Moe(nn.Module):
    """Dropless, with a sigmoid router. Tokens are sorted by expert for grouped products, and the host never waits."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        moe, units = config.moe, config.moe.expert_width or config.ffn_width
        self.experts, self.chosen = moe.experts, moe.chosen
        self.activate = partial(_activate, config)
        self.router = nn.Linear(config.width, moe.experts, bias=False)
        self.up = nn.Parameter(torch.empty(moe.experts, units * (1 + config.gated_mlp), config.width))
        self.down = nn.Parameter(torch.empty(moe.experts, config.width, units))
        self.shared = Mlp(config, units * moe.shared_experts, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the balance loss before its weight."""
        with torch.autocast(x.device.type, enabled=False):
            scores = self.router(x).sigmoid()
        gates, choices = scores.topk(self.chosen)
        gates = gates / gates.sum(-1, keepdim=True)
        load = (choices[..., None] == torch.arange(self.experts, device=x.device)).sum((1, 2))
        shares = (scores / scores.sum(-1, keepdim=True)).mean(1)
        balance = (load * shares).sum(-1).mean() * self.experts / (self.chosen * x.shape[1])

        shared = self.shared(x)
        dtype = shared.dtype  # autocast passes over grouped products
        order = choices.flatten().argsort()
        ends = load.sum(0).cumsum(0).to(torch.int32)
        rows = x.flatten(0, 1).to(dtype).index_select(0, order // self.chosen)
        hidden = self.activate(functional.grouped_mm(rows, self.up.to(dtype).mT, offs=ends))
        rows = functional.grouped_mm(hidden, self.down.to(dtype).mT, offs=ends)
        routed = rows.index_select(0, order.argsort()).view(*choices.shape, -1)
        return shared + (routed * gates[..., None].to(dtype)).sum(2, dtype=dtype), balance


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        kv_heads, self.size = config.kv_heads or config.heads, config.ordinary_head_size
        self.heads = [config.heads, kv_heads, kv_heads]
        self.grouped = kv_heads < config.heads
        self.qkv = nn.Linear(config.width, sum(self.heads) * self.size, config.bias)
        self.out = nn.Linear(config.heads * self.size, config.width, config.bias)

    def forward(self, x: Tensor, positions: Tensor, turns: Tensor | None, cache: Sequence[Tensor] | None) -> Tensor:
        parts = self.qkv(x).unflatten(-1, (-1, self.size)).split(self.heads, 2)
        q, k, v = (part.transpose(1, 2) for part in parts)
        if turns is not None:
            q, k = _rotate(q, turns), _rotate(k, turns)
        if cache is None:
            y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.grouped)
        else:
            keys, values = cache
            keys.index_copy_(2, positions, k)
            values.index_copy_(2, positions, v)
            y = _attend_to_cache(q, keys, values, positions)
        return self.out(y.transpose(1, 2).flatten(2))


def _attend_to_cache(q: Tensor, keys: Tensor, values: Tensor, positions: Tensor) -> Tensor:
    """Heads that share keys go in as more queries, since not every fused kernel takes both groups and a mask."""
    rows, kv_heads, length, size = keys.shape
    group = q.shape[1] // kv_heads
    seen = torch.arange(length, device=q.device) <= positions.repeat(group)[:, None]
    y = functional.scaled_dot_product_attention(q.reshape(rows, kv_heads, -1, size), keys, values, seen)
    return y.reshape(q.shape)


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    cos, sin = turns.to(x.dtype).unbind()
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention_norm = _norm(config)
        self.attention = Attention(config)
        self.ffn_norm = _norm(config)
        self.ffn = Moe(config) if config.moe.experts else Mlp(config, config.ffn_width, config.bias)

    def forward(
        self, x: Tensor, positions: Tensor, turns: Tensor | None, cache: Sequence[Tensor] | None
    ) -> tuple[Tensor, Tensor | float]:
        x = x + self.attention(self.attention_norm(x), positions, turns, cache)
        y = self.ffn(self.ffn_norm(x))
        y, balance = y if isinstance(self.ffn, Moe) else (y, 0.0)
        return x + y, balance


class Twin(nn.Module):
    """For rows of up to `length` tokens. It follows the options that the large workloads set, and no others."""

    def __init__(self, config: ModelConfig, length: int) -> None:
        super().__init__()
        assert config.vocab_size
        rows = config.vocab_size + -config.vocab_size % VOCABULARY_MULTIPLE
        self.length, self.balance_weight = length, config.moe.balance_loss
        self.embed = nn.Embedding(rows, config.width)
        self.positions = nn.Embedding(length, config.width) if config.positions == "learned" else None
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.final_norm = _norm(config)
        self.head = nn.Linear(config.width, rows, bias=False)
        if config.tie_embeddings:
            self.head.weight = self.embed.weight
        padding = torch.where(torch.arange(rows) < config.vocab_size, 0.0, -torch.inf)
        self.register_buffer("padding", padding if rows > config.vocab_size else None, persistent=False)
        self.register_buffer("turns", _turns(config, length) if config.positions == "rope" else None, persistent=False)
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=config.init_std)

    def forward(
        self, tokens: Tensor, positions: Tensor, cache: Sequence[Sequence[Tensor]] | None = None
    ) -> tuple[Tensor, Tensor | float]:
        """The hidden states, and the sum of the layers' balance losses. All rows have the same `positions`."""
        x = self.embed(tokens)
        if self.positions is not None:
            x = x + self.positions(positions)
        turns = None if self.turns is None else self.turns[:, positions]
        total = 0.0
        for number, layer in enumerate(self.layers):
            x, balance = layer(x, positions, turns, None if cache is None else cache[number])
            total = total + balance
        return self.final_norm(x), total

    def logits(self, hidden: Tensor) -> Tensor:
        """The rows that pad the vocabulary get no probability. As a bias, their mask fuses into the product."""
        return functional.linear(hidden, self.head.weight, self.padding)

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        hidden, balance = self(tokens, torch.arange(tokens.shape[1], device=tokens.device))
        errors = functional.cross_entropy(self.logits(hidden).flatten(0, 1), targets.flatten())
        return errors + self.balance_weight * balance

    def next_token(self, tokens: Tensor, positions: Tensor, cache: Sequence[Sequence[Tensor]]) -> Tensor:
        hidden, _ = self(tokens, positions, cache)
        return self.logits(hidden[:, -1]).argmax(-1, keepdim=True)

    def empty_cache(self) -> list[list[Tensor]]:
        """Each layer's keys and values for one row of the full length, so that shapes and addresses never change."""
        attention = self.layers[0].attention
        shape = (1, attention.heads[1], self.length, attention.size)
        return [[self.embed.weight.new_zeros(shape) for _ in range(2)] for _ in self.layers]


def _turns(config: ModelConfig, length: int) -> Tensor:
    """The cosines and the sines of each position's angles."""
    size = config.ordinary_head_size
    angles = torch.arange(length)[:, None] * config.rope.base ** (-torch.arange(0, size, 2) / size)
    return torch.stack([angles.cos(), angles.sin()])
