"""Losses that are any function of each target's logits, from one head or several, a chunk of targets at a time.

The targets are gathered first, so a prompt or padding never meets a head. Letters: C tokens in a chunk, V vocabulary.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from lmc.ops.logits import Bias, as_logits, padded_bias
from lmc.ops.loss import Embeddings, PerToken, Targets, chunks, padded_head, unchunk
from lmc.ops.precision import float32_einsum, full_precision
from lmc.ops.shapes import Hidden
from lmc.parallel.axes import constrain, free_axes, layout, per_device

# From the targets [C] and each head's logits [C, V] to the scores [C], and any further values [C] for metrics.
Score = Callable[..., tuple[Array, Any]]
FLOAT16_BOOST = 2.0**10  # Without it small probabilities would vanish, as the step's loss scale comes later.


class Head(NamedTuple):
    """What makes a model's logits."""

    hidden: Hidden
    table: Embeddings
    bias: Bias


def target_logits(targets: Array, logits: Float[Array, "C V"]) -> Array:
    return jnp.where(jnp.arange(logits.shape[1]) == targets[:, None], logits, 0).sum(1)


def cross_entropies(targets: Array, logits: Float[Array, "C V"]) -> tuple[Array, None]:
    at_target = target_logits(targets, logits)
    return jax.nn.logsumexp(logits, 1) - at_target, None


def target_scores(score: Score, heads: Sequence[Head], targets: Targets, weights: PerToken) -> tuple[PerToken, Any]:
    """Each target's score times its weight, and its further values. All are 0 where the weight is.

    Only the first head gets gradients, and only from the scores. If its table trains, they compute the logits again.
    """
    return _on_mesh(partial(_each, score), heads, targets, weights)


def summed_scores(score: Score, heads: Sequence[Head], targets: Targets, weights: PerToken) -> tuple[Array, Any]:
    """The same with the scores summed. Its gradients come along with it, so no logits are computed twice."""
    totals, others = _on_mesh(partial(_summed, score), heads, targets, weights)
    return totals.sum(), others


def _on_mesh(run: Callable[..., Any], heads: Sequence[Head], targets: Array, weights: Array) -> Any:
    """Chunks are cut from a device's own tokens. `tensor` splits the vocabulary, and the compiler sums over it."""
    dtype, rows = heads[0].hidden.dtype, len(heads[0].table)
    heads = [heads[0], *(_with_rows(lax.stop_gradient(head), rows) for head in heads[1:])]
    tables = [padded_head(head.table, head.bias, dtype) for head in heads]

    def local(hiddens: list[Array], tables: Any, targets: Array, weights: Array) -> Any:
        hiddens = [constrain(hidden, None, None, None) for hidden in hiddens]
        tables = [(constrain(table, "vocab", None), bias) for table, bias in tables]
        return run(hiddens[0], tables[0], (hiddens[1:], tables[1:], targets, weights))

    tokens = layout(targets.shape, "batch", "length")
    shared_out = per_device(local, (tokens, P(), tokens, tokens), tokens, automatic=("tensor",))
    with full_precision(dtype):
        return (shared_out if free_axes() else local)([head.hidden for head in heads], tables, targets, weights)


def _with_rows(head: Head, rows: int) -> Head:
    """Models with one tokenizer may pad their tables differently. A row that this one lacks has no probability."""
    if (missing := rows - len(head.table)) <= 0:
        return Head(head.hidden, head.table[:rows], jax.tree.map(lambda bias: bias[:rows], head.bias))
    table = jnp.pad(head.table, ((0, missing), (0, 0)))
    return Head(head.hidden, table, padded_bias(head.bias, len(head.table), missing))


def _sweep(score: Score, hidden: Array, head: Any, fixed: Any, pull: Array) -> tuple[Array, Any, Array, Any]:
    """The weighted scores, the further values, and the gradients of `(scores * pull).sum()` by `hidden` and `head`.

    Whichever of these nothing reads is dead code to the compiler.
    """
    other_hiddens, other_heads, targets, weights = fixed
    narrow = [(table.astype(hidden.dtype), bias) for table, bias in (head, *other_heads)]
    order = jnp.argsort(weights.ravel() == 0, stable=True)

    def gathered(x: Array, places: Array) -> Array:
        return x.reshape(len(places), *x.shape[2:])[places].reshape(x.shape)

    def scored(x: Array, own: Any, others: list[Array], wanted: Array, weight: Array) -> tuple[Array, Any]:
        logits = []
        for vectors, (table, bias) in zip([x, *others], [own, *narrow[1:]], strict=True):
            logits.append(as_logits(float32_einsum("cd,vd->cv", vectors, table), bias))
        scores, further = score(wanted, *logits)
        return scores * weight, jax.tree.map(lambda values: values * (weight != 0), further)

    def work(sums: Any, chunk: list[Array]) -> tuple[Any, Any]:
        weight, wanted, own_pull, x, *others = chunk
        function = partial(scored, others=others, wanted=wanted, weight=weight)
        scores, backward, further = jax.vjp(function, x, narrow[0], has_aux=True)
        d_x, d_head = backward(own_pull)
        return jax.tree.map(jnp.add, sums, d_head), (scores, further, d_x)

    def step(sums: Any, chunk: list[Array]) -> tuple[Any, Any]:
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(work, sums, chunk)[1])
        # A branch is cheap here: it is never differentiated, and the blank chunk is far smaller than its logits.
        with jax.named_scope("skip_chunks"):
            return lax.cond(chunk[0].any(), work, lambda sums, _: (sums, blank), sums, chunk)

    per_token = (gathered(x, order) for x in (weights, targets, pull, hidden, *other_hiddens))
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), head)
    d_head, results = lax.scan(step, zeros, chunks(len(head[0]), *per_token))
    back = jnp.argsort(order)
    scores, further, d_hidden = jax.tree.map(lambda x: gathered(unchunk(x, targets.shape + x.shape[2:]), back), results)
    return scores, further, d_hidden, d_head


def _like(gradients: Any, inputs: Any) -> Any:
    return jax.tree.map(lambda gradient, x: gradient.astype(x.dtype), gradients, inputs)


def _each_forward(score: Score, hidden: Array, head: Any, fixed: Any) -> tuple[Any, Any]:
    """A score depends on its own token's vector alone, so that gradient can be taken now and scaled later."""
    boost = FLOAT16_BOOST if hidden.dtype == jnp.float16 else 1.0
    scores, further, directions, _ = _sweep(score, hidden, head, fixed, jnp.full(hidden.shape[:2], boost))
    return (scores, further), (directions, boost, hidden, head, fixed)


def _each_backward(score: Score, saved: Any, grads: Any) -> Any:
    directions, boost, hidden, head, fixed = saved
    d_hidden = directions * (grads[0] / boost)[..., None]
    return *_like((d_hidden, _sweep(score, hidden, head, fixed, grads[0])[3]), (hidden, head)), None


def _summed_forward(score: Score, hidden: Array, head: Any, fixed: Any) -> tuple[Any, Any]:
    scores, further, *gradients = _sweep(score, hidden, head, fixed, jnp.ones(hidden.shape[:2]))
    return (scores.sum()[None, None], further), _like(tuple(gradients), (hidden, head))


def _summed_backward(score: Score, gradients: Any, grads: Any) -> Any:
    return *jax.tree.map(lambda x: (x * grads[0].sum()).astype(x.dtype), gradients), None


_each = jax.custom_vjp(lambda score, *args: _each_forward(score, *args)[0], nondiff_argnums=(0,))
_each.defvjp(_each_forward, _each_backward)
_summed = jax.custom_vjp(lambda score, *args: _summed_forward(score, *args)[0], nondiff_argnums=(0,))
_summed.defvjp(_summed_forward, _summed_backward)
