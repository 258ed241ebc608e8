"""Fitting a merged model's routers, so that on its own hidden states they score the experts as its parents' did."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import expit, softmax

from lmc.batch import Batch
from lmc.connectivity.alignment.align import Training
from lmc.connectivity.measurement import first_tokens, mean_loss, on_device
from lmc.connectivity.routing import routed_layers
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import bind
from lmc.symmetry.groups import Array
from lmc.symmetry.slots import Weights

TOKENS = 16_384
STEPS = 20
DAMPING = 0.01  # of the inputs' mean variance: a direction that the sample hardly shows stays as it was merged


class Routed(NamedTuple):
    """What one router did, with a row for each token."""

    inputs: Array
    logits: Array
    chosen: Array  # 1 for each expert that the token went to, and otherwise 0


def routers_of(model: Decoder) -> dict[str, int]:
    """The name of each router's kernel, with its layer. A model that has none to fit is refused."""
    found: dict[int, Any] = {layer: model.layers[layer].ffn for layer in routed_layers(model)}
    if not found:
        raise UserError("--fit-routers would change nothing: these models have no routed experts.")
    if any(ffn.router.lora_magnitude is not None for ffn in found.values()):
        raise UserError("--fit-routers cannot fit a router under DoRA. Fold the adapters with lmc export --merge.")
    return {f"layers.{layer}.ffn.router.kernel": layer for layer in found}


def fit_routers(
    merged: tuple[Decoder, Weights],
    parents: tuple[Decoder, Sequence[Weights]],
    shares: Mapping[str, Sequence[float]],
    training: Training,
    seed: int,
    scored: Sequence[Batch],
) -> tuple[Weights, dict[str, Any]]:
    """The fitted weights, and what changed on `scored`. A parent counts by its share of each router's kernel."""
    model, weights = merged
    routers, sigmoid = routers_of(model), model.config.moe.router == "sigmoid"
    with training(seed) as batches:
        sample = first_tokens(batches, TOKENS)

    targets: dict[str, Array] = dict.fromkeys(routers, 0.0)
    votes: dict[str, Array] = dict.fromkeys(routers, 0.0)
    for index, parent in enumerate(parents[1]):
        on_sample, on_scored = (_routing(parents[0], parent, routers, batches) for batches in (sample, scored))
        for name in routers:
            share = shares[name][index] / sum(shares[name])
            targets[name] += share * _scores(on_sample[name].logits, sigmoid)
            votes[name] += share * on_scored[name].chosen

    def measure(when: str) -> dict[str, float]:
        seen = _routing(model, weights, routers, scored)
        agreement = np.mean([(votes[name] * seen[name].chosen).sum() / seen[name].chosen.sum() for name in routers])
        return {f"loss_{when}": mean_loss(model, weights, scored), f"agreement_{when}": float(agreement)}

    before = measure("before")
    for name in routers:  # in order, since each changes what the later ones see
        seen = _routing(model, weights, routers, sample, inputs_of=name)[name]
        weights = weights | {name: weights[name] + correction(seen.inputs, seen.logits, targets[name], sigmoid)}
    return weights, {"layers": list(routers.values()), "tokens": len(seen.logits)} | before | measure("after")


def correction(inputs: Array, logits: Array, targets: Array, sigmoid: bool) -> Array:
    """What to add to a router's kernel, to lower the cross-entropy of its scores against `targets`.

    The curvature of that loss is at most half of the inputs' Gram matrix, so steps by twice its inverse always descend.
    """
    gram = inputs.T.astype(np.float64) @ inputs
    gram += DAMPING * gram.diagonal().mean() * np.eye(len(gram))
    step = (2 * np.linalg.pinv(gram, hermitian=True)).astype(np.float32)
    change = np.zeros((len(gram), logits.shape[1]), np.float32)
    for _ in range(STEPS):
        change += step @ (inputs.T @ (targets - _scores(logits + inputs @ change, sigmoid)))
    return change


def _scores(logits: Array, sigmoid: bool) -> Array:
    return expit(logits) if sigmoid else softmax(logits, -1)


def _routing(
    model: Decoder, weights: Weights, routers: Mapping[str, int], batches: Sequence[Batch], inputs_of: str = ""
) -> dict[str, Routed]:
    """At every real token of `batches`. Inputs are large, so only one router's are kept."""
    weights = on_device(weights)
    parts: dict[str, list[list[Array]]] = {name: [] for name in routers}
    for batch in batches:
        seen = _observe(model, tuple(routers.values()), weights, batch)
        for name, layer in routers.items():
            routed = seen[layer]
            if name != inputs_of:
                routed = routed._replace(inputs=routed.inputs[..., :0])
            parts[name].append([np.asarray(array)[batch.segments > 0] for array in routed])
    return {name: Routed(*map(np.concatenate, zip(*rows, strict=True))) for name, rows in parts.items()}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _observe(model: Decoder, layers: tuple[int, ...], weights: Weights, batch: Batch) -> dict[int, Routed]:
    bound: Any = bind(model, weights)
    seen, routed = bound.activations(batch), {}
    for layer in layers:
        if f"layers.{layer}.ffn.choices" not in seen:
            raise UserError(f"--fit-routers needs the ffn of layer {layer} to give ffn.choices to context.observe.")
        router, x = bound.layers[layer].ffn.router, seen[f"layers.{layer}.ffn_norm.output"]
        chosen = jax.nn.one_hot(seen[f"layers.{layer}.ffn.choices"], router.moe.experts).sum(-2)
        routed[layer] = Routed(x, router.logits(x), chosen)
    return routed
