"""Running weights on fixed batches: their loss, whether they still compute the same, and their activations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from lmc.batch import Batch
from lmc.errors import RunError
from lmc.model.decoder import Decoder
from lmc.model.parameters import bind
from lmc.symmetry.slots import Symmetry, Weights, is_activation

TOLERANCE = 5e-3  # nats, for one token


@functools.partial(jax.jit, static_argnums=0)
def _token_losses(model: Decoder, weights: Weights, batch: Batch) -> jax.Array:
    # Accelerators round float32 products by default, by more than the differences that are measured here.
    with jax.default_matmul_precision("highest"):
        bound = bind(model, weights)
        return bound.token_losses(bound(batch)[0], batch.targets)


def mean_loss(model: Decoder, weights: Weights, batches: Sequence[Batch]) -> float:
    """Nats per target, with no dropout and no router losses."""
    weights = jax.device_put(weights)
    losses = [_token_losses(model, weights, batch) for batch in batches]
    pairs = zip(jax.device_get(losses), batches, strict=True)
    total = sum(np.sum(loss * batch.weights, dtype=np.float64) for loss, batch in pairs)
    return float(total / sum(batch.weights.sum(dtype=np.float64) for batch in batches))


def check_unchanged(before: tuple[Decoder, Weights], after: tuple[Decoder, Weights], batch: Batch) -> float:
    """The largest change in the log-probability of any next token in `batch`. Raises if it is more than rounding.

    Rounding can tip a router's choice between two experts, so a tenth of an MoE model's tokens are excused.
    """
    old, new = (np.asarray(_token_losses(*pair, batch))[batch.segments > 0] for pair in (before, after))
    routed = any(block.ffn.kernel_shape for block in before[0].layers)
    change = float(np.quantile(np.abs(new - old), 0.9 if routed else 1.0))
    if not change <= TOLERANCE:
        raise RunError(
            f"Alignment changed the model's outputs, by {change:.3g} nats where rounding explains {TOLERANCE}, so "
            "nothing was written. --without can leave out the symmetry at fault."
        )
    return change


def capture(model: Decoder, weights: Weights, symmetries: Sequence[Symmetry], batches: Sequence[Batch]) -> Weights:
    """The activations by which `symmetries` are matched, at every real token of `batches`."""
    names = {name for symmetry in symmetries for slot in symmetry.slots for name in (slot.name, slot.source)}
    wanted = tuple(sorted(name for name in names if name and is_activation(name)))
    weights = jax.device_put(weights)
    seen = [(jax.device_get(_activations(model, wanted, weights, batch)), batch.segments > 0) for batch in batches]
    return {name: np.concatenate([values[name][real] for values, real in seen]) for name in wanted}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _activations(model: Decoder, wanted: tuple[str, ...], weights: Weights, batch: Batch) -> Weights:
    """`bind` returns a copy, so its modules can be swapped for ones that record their input and output."""
    bound, seen = bind(model, weights), {}

    def tap(name: str, module: Callable[..., Any], x: jax.Array) -> jax.Array:
        seen[f"{name}.input"], seen[f"{name}.output"] = x, module(x)
        return seen[f"{name}.output"]

    for name in {name.rpartition(".")[0] for name in wanted}:
        *path, leaf = name.split(".")
        parent: Any = bound
        for step in path:
            parent = parent[int(step)] if step.isdecimal() else getattr(parent, step)
        setattr(parent, leaf, functools.partial(tap, name, getattr(parent, leaf)))
    bound(batch)
    return {name: seen[name] for name in wanted}
