"""Running weights on fixed batches: their scores, whether they still compute the same, and their activations."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from lmc.batch import Batch
from lmc.errors import RunError
from lmc.model.decoder import Decoder
from lmc.model.parameters import bind
from lmc.ops.loss import chunks, unchunk
from lmc.symmetry.slots import Symmetry, Weights, is_activation

T = TypeVar("T")
Runnable = tuple[Decoder, Weights]
TOLERANCE = 5e-3  # nats, for one token
MARGIN = 4  # an alignment rounds each weight several times


class Scores(NamedTuple):
    loss: float  # nats per target
    accuracy: float  # the share of targets that are likelier than every other token


def on_device(arrays: T) -> T:
    """Waits for the copies. A CPU would leave a program with unready inputs to a thread whose heap keeps no pages."""
    return jax.block_until_ready(jax.device_put(arrays))


@functools.partial(jax.jit, static_argnums=0)
def _token_scores(model: Decoder, weights: Weights, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Each target's loss, and whether it is the likeliest token. The logits exist a chunk of tokens at a time."""
    bound = bind(model, weights)

    def score(chunk: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        hidden, targets = chunk
        logits = bound.logits(hidden)
        is_target = jnp.arange(logits.shape[1]) == targets[:, None]
        own, rival = jnp.where(is_target, logits, 0).sum(1), jnp.where(is_target, -jnp.inf, logits).max(1)
        return jax.nn.logsumexp(logits, 1) - own, own > rival

    # Accelerators round float32 products by default, by more than the differences that are measured here.
    with jax.default_matmul_precision("highest"):
        losses, hits = jax.lax.map(score, chunks(len(bound.head_weights()[0]), bound(batch)[0], batch.targets))
    return unchunk(losses, batch.targets.shape), unchunk(hits, batch.targets.shape)


def mean_scores(model: Decoder, weights: Weights, batches: Sequence[Batch]) -> Scores:
    """With no dropout and no router losses."""
    weights = on_device(weights)
    scored = jax.device_get([_token_scores(model, weights, on_device(batch)) for batch in batches])
    totals = np.zeros(2)
    for scores, batch in zip(scored, batches, strict=True):
        totals += [np.sum(values * batch.weights, dtype=np.float64) for values in scores]
    loss, accuracy = totals / sum(batch.weights.sum(dtype=np.float64) for batch in batches)
    return Scores(float(loss), float(accuracy))


def first_tokens(batches: Iterator[Batch], tokens: int) -> list[Batch]:
    """The next batches, until they hold this many tokens."""
    sample: list[Batch] = []
    while sum((batch.segments > 0).sum() for batch in sample) < tokens:
        sample.append(next(batches))
    return sample


def mean_loss(model: Decoder, weights: Weights, batches: Sequence[Batch]) -> float:
    return mean_scores(model, weights, batches).loss


def output_change(before: Runnable, after: Runnable, batch: Batch) -> tuple[float, float]:
    """How far the outputs on `batch` move, in nats, and how much of that rounding can explain.

    A model with huge logits or scores, such as Pythia-70m, rounds by more than TOLERANCE. What it does when only the
    last bit of its weights changes says by how much.
    """
    change, rounding = _largest_change(before, after, batch), TOLERANCE
    if change > rounding:
        nudged = {name: np.nextafter(array, np.float32(0)) for name, array in before[1].items()}
        rounding = max(rounding, MARGIN * _largest_change(before, (before[0], nudged), batch))
    return change, rounding


def _largest_change(before: Runnable, after: Runnable, batch: Batch) -> float:
    """In the log-probability of any next token.

    Rounding can tip a router's choice between two experts, so a tenth of an MoE model's tokens are excused.
    """
    losses = (_token_scores(model, *on_device((weights, batch)))[0] for model, weights in (before, after))
    old, new = (np.asarray(values)[batch.segments > 0] for values in losses)
    routed = any(block.ffn.kernel_shape for block in before[0].layers)
    return float(np.quantile(np.abs(new - old), 0.9 if routed else 1.0))


def check_unchanged(before: Runnable, after: Runnable, batch: Batch) -> float:
    """How far an alignment has moved the outputs. Raises if that is more than rounding."""
    change, rounding = output_change(before, after, batch)
    if not change <= rounding:
        raise RunError(
            f"Alignment changed the model's outputs, by {change:.3g} nats where rounding explains {rounding:.3g}, so "
            "nothing was written. --without can leave out the symmetry at fault."
        )
    return change


def capture(model: Decoder, weights: Weights, symmetries: Sequence[Symmetry], batches: Sequence[Batch]) -> Weights:
    """The activations by which `symmetries` are matched, at every real token of `batches`."""
    names = {name for symmetry in symmetries for slot in symmetry.slots for name in (slot.name, slot.source)}
    wanted = tuple(sorted(name for name in names if name and is_activation(name)))
    weights = on_device(weights)
    seen = [(jax.device_get(_activations(model, wanted, weights, batch)), batch.segments > 0) for batch in batches]
    return {name: np.concatenate([values[name][real] for values, real in seen]) for name in seen[0][0]}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _activations(model: Decoder, wanted: tuple[str, ...], weights: Weights, batch: Batch) -> Weights:
    seen = bind(model, weights).activations(batch)
    return {name: seen[name] for name in wanted if name in seen}
