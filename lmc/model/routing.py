"""Routing tokens to experts, and keeping their load even."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from lmc.config import ModelConfig
from lmc.model.layers import Adaptable, input_init
from lmc.model.parameters import ZEROS, Params, parameter


class RouterStats(NamedTuple):
    """One layer's routing, row by row and without padding, so that it adds up over devices and microbatches."""

    load: Float[Array, "B E"]  # times each expert was chosen
    balance: Float[Array, " B"]  # the balance loss before its weight: 1 for even routing
    entropy: Float[Array, " B"]  # of the scores, summed over tokens
    z: Float[Array, " B"] | None = None  # the z-loss before its weight, if it has one


class Router(Adaptable):
    """Chooses and weighs each token's experts, in float32: bfloat16 would tie close scores."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(summed=(0,))
        self.moe = moe = config.moe
        self.kernel = parameter((config.width, moe.experts), ("embed", None), "router", input_init(config))
        self.bias = nnx.data(parameter((moe.experts,), (None,), "bias", ZEROS) if moe.biases else None)
        biased = moe.bias_rate > 0 or moe.router == "sigmoid"
        self.balance_bias = nnx.data(parameter((moe.experts,), (None,), "buffer", ZEROS) if biased else None)

    def __call__(
        self, x: Float[Array, "B T D"], real: Bool[Array, "B T"]
    ) -> tuple[Int[Array, "B T k"], Float[Array, "B T k"], RouterStats]:
        moe, logits = self.moe, self.logits(x)
        scores = jax.nn.softmax(logits) if moe.router == "softmax" else jax.nn.sigmoid(logits)
        # Padding goes to an expert that does not exist, and so costs nothing.
        choices = jnp.where(real[..., None], self._choose(jax.lax.stop_gradient(scores)), moe.experts)
        chosen = jax.nn.one_hot(choices, moe.experts)
        gates = (chosen * scores[:, :, None]).sum(-1)
        if moe.normalizes:
            gates = gates / jnp.where(real[..., None], gates.sum(-1, keepdims=True) + 1e-20, 1.0)

        shares = scores / (scores.sum(-1, keepdims=True) + 1e-20) * real[..., None]
        load, tokens = chosen.sum((1, 2)), jnp.maximum(real.sum(1), 1).astype(jnp.float32)
        balance = (load * shares.sum(1)).sum(-1) * moe.experts / (moe.chosen * tokens**2)
        entropy = jax.scipy.special.entr(jax.lax.stop_gradient(shares)).sum((1, 2))
        z = (jnp.square(jax.nn.logsumexp(logits, -1)) * real).sum(1) / tokens if moe.z_loss else None
        return choices, gates * moe.scaling_factor, RouterStats(load, balance, entropy, z)

    def logits(self, x: Float[Array, "B T D"]) -> Float[Array, "B T E"]:
        logits = jnp.matmul(x.astype(jnp.float32), self.matrix(), precision=jax.lax.Precision.HIGHEST)
        return logits if self.bias is None else logits + self.bias[...]

    def unadapted(self) -> Float[Array, "D E"]:
        return self.kernel[...]

    def _choose(self, scores: Float[Array, "B T E"]) -> Int[Array, "B T k"]:
        moe = self.moe
        if self.balance_bias is not None:
            scores = scores + self.balance_bias[...]
        if moe.limits_groups:
            grouped = scores.reshape(*scores.shape[:-1], moe.groups, -1)
            # DeepSeek-V2 (softmax) ranks a group by its best score, and V3 (sigmoid) by its best two.
            counted = min(2, grouped.shape[-1]) if moe.router == "sigmoid" else 1
            merits = jax.lax.top_k(grouped, counted)[0].sum(-1)
            best = jax.lax.top_k(merits, moe.top_groups or moe.groups)[1]
            allowed = (best[..., None] == jnp.arange(moe.groups)).any(-2)
            scores = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(scores.shape)
        return jax.lax.top_k(scores, moe.chosen)[1]


def routing_metrics(routing: Mapping[int, RouterStats], tokens: Array) -> dict[str, tuple[Array, Array]]:
    metrics = {}
    for layer, stats in routing.items():
        metrics[f"expert_load/{layer}"] = (stats.load.sum(0), stats.load.sum())
        metrics[f"router_entropy/{layer}"] = (stats.entropy.sum(), tokens)
    return metrics


def moving_biases(names: Iterable[str], trainable: Collection[str]) -> set[str]:
    """The balancing biases among `names` that training moves. A frozen router keeps its own."""
    biases = (name for name in names if name.endswith(".balance_bias"))
    return {name for name in biases if name.replace("balance_bias", "kernel") in trainable}


def rebalanced(biases: Params, metrics: Mapping[str, tuple[Array, Array]], rate: float) -> Params:
    """Those biases after one step, given its `routing_metrics` over all devices."""
    loads = {name: metrics[f"expert_load/{name.split('.')[1]}"][0] for name in biases}
    return {name: biases[name] + rate * jnp.sign(load.mean() - load) for name, load in loads.items()}
