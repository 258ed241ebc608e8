"""Cross-entropy over a large vocabulary, a chunk of tokens at a time, so that the logits never exist all at once.

Letters: C tokens in a chunk, V vocabulary.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from lmc.ops.cpu import stored, transposed, worth_steering
from lmc.ops.embedding import assembled
from lmc.ops.logits import Bias, SoftCap, as_logits, padded_bias
from lmc.ops.precision import float32_einsum, full_precision
from lmc.ops.shapes import Hidden
from lmc.parallel.axes import constrain, free_axes, layout, on_cpu, per_device

# A chunk holds about this many logits, but enough tokens to repay reading the table, on a CPU and elsewhere.
CHUNK_LOGITS = 2**24
MIN_CHUNK, MIN_ACCELERATOR_CHUNK = 256, 2048
# On an accelerator the table is padded to a multiple of this, or it and the logits would be padded in every chunk.
ROW_MULTIPLE = 128

Embeddings = Float[Array, "V D"]
Targets = Int[Array, "B T"]
PerToken = Float[Array, "B T"]


def token_losses(hidden: Hidden, table: Embeddings, bias: Bias, targets: Targets) -> PerToken:
    """Each target's loss in nats. Its gradient computes each chunk's logits again, which `cross_entropy` avoids."""
    table = table.astype(hidden.dtype)
    score = jax.checkpoint(lambda chunk: _softmax(table, bias, *chunk)[0], prevent_cse=False)
    losses = lax.map(score, chunks(len(table), hidden, targets))
    return unchunk(losses, targets.shape)


@jax.custom_vjp
def cross_entropy(hidden: Hidden, table: Embeddings, bias: Bias, targets: Targets, weights: PerToken) -> Array:
    """The weighted sum of the targets' losses, in float32.

    Under differentiation each chunk's gradients are computed along with its loss, so no logits are kept or
    recomputed. Gradients that nothing reads, such as a frozen table's, are dead code to the compiler.
    """
    return jnp.sum(token_losses(hidden, table, bias, targets) * weights)


def sharded_cross_entropy(hidden: Hidden, table: Embeddings, bias: Bias, targets: Targets, weights: PerToken) -> Array:
    """`cross_entropy` on the active mesh, if there is one."""
    return _shared_out(lambda *args: cross_entropy(*args)[None, None], hidden, table, bias, targets, weights).sum()


def sharded_z_loss(
    z: float, hidden: Hidden, table: Embeddings, bias: Bias, targets: Targets, weights: PerToken
) -> Float[Array, " 2"]:
    """The cross-entropy plus `z` times the weighted sum of logsumexp(logits)^2; and that sum, with no gradient."""
    return _shared_out(lambda *args: _z_loss(z, *args)[None, None], hidden, table, bias, targets, weights).sum((0, 1))


def sharded_token_losses(hidden: Hidden, table: Embeddings, bias: Bias, targets: Targets) -> PerToken:
    """`token_losses` on the active mesh, if there is one."""
    return _shared_out(token_losses, hidden, table, bias, targets)


def padded_head(table: Embeddings, bias: Bias, dtype: Any) -> tuple[Embeddings, Bias]:
    """A stored head, gathered from its slices, and with as many rows as the mesh and the devices need."""
    table = assembled(table, dtype) if free_axes() else table
    if padding := -len(table) % (free_axes().get("tensor", 1) * (1 if on_cpu() else ROW_MULTIPLE)):
        bias = padded_bias(bias, len(table), padding)
        table = jnp.pad(table, ((0, padding), (0, 0)))
    return table, bias


def _shared_out(score: Callable[..., Array], hidden: Array, table: Array, bias: Bias, *others: Array) -> Array:
    """Chunks must be cut from a device's own tokens. `tensor` splits the vocabulary, and the compiler sums over it."""
    table, bias = padded_head(table, bias, hidden.dtype)

    def local(hidden: Array, table: Array, bias: Bias, *others: Array) -> Array:
        return score(constrain(hidden, None, None, None), constrain(table, "vocab", None), bias, *others)

    tokens = layout(hidden.shape[:2], "batch", "length")
    run = per_device(local, (tokens, P(), P(), *[tokens] * len(others)), tokens, automatic=("tensor",))
    with full_precision(hidden.dtype):
        return (run if free_axes() else score)(hidden, table, bias, *others)


def chunks(vocabulary: int, *arrays: Array) -> list[Array]:
    """Cut [B, T, ...] arrays into equal chunks of tokens, padded with zeros."""
    tokens = arrays[0].shape[0] * arrays[0].shape[1]
    count = -(-tokens // max(CHUNK_LOGITS // vocabulary, MIN_CHUNK if on_cpu() else MIN_ACCELERATOR_CHUNK))
    flat = (x.reshape(tokens, *x.shape[2:]) for x in arrays)
    padded = (jnp.pad(x, [(0, -tokens % count)] + [(0, 0)] * (x.ndim - 1)) for x in flat)
    return [x.reshape(count, -1, *x.shape[1:]) for x in padded]


def unchunk(x: Array, shape: tuple[int, ...]) -> Array:
    return x.reshape(-1, *shape[2:])[: shape[0] * shape[1]].reshape(shape)


def _softmax(table: Array, bias: Bias, hidden: Array, targets: Array) -> tuple[Array, Array, Array, Array]:
    """A chunk's losses [C], its unnormalised probabilities [C, V], their sums [C] and its largest logits [C]."""
    logits = as_logits(float32_einsum("cd,vd->cv", hidden, table), bias)
    top = lax.stop_gradient(logits.max(1))
    odds = jnp.exp(logits - top[:, None])
    total = odds.sum(1)
    return top - jnp.take_along_axis(logits, targets[:, None], 1, mode="clip")[:, 0] + jnp.log(total), odds, total, top


def _forward(
    hidden: Array, table: Array, bias: Bias, targets: Array, weights: Array, z: float = 0.0
) -> tuple[Array, Any]:
    narrow = table.astype(hidden.dtype)
    # Small probabilities would vanish in float16, and the step's loss scale arrives only in the backward pass.
    boost = 2.0**14 if hidden.dtype == jnp.float16 else 1.0

    def step(sums: Any, chunk: list[Array]) -> tuple[Any, tuple[Array, Array, Array]]:
        x, wanted, weight = chunk
        losses, odds, total, top = _softmax(narrow, bias, x, wanted)
        log_total = top + jnp.log(total)
        if z:
            losses, odds = losses + z * log_total**2, odds * (1 + 2 * z * log_total)[:, None]
        if worth_steering(odds) and x.dtype == jnp.float32:
            # Normalise the small operands instead: a CPU cannot fuse a pass over the chunk into a product.
            errors, weight = odds.at[jnp.arange(len(x)), wanted].add(-total, unique_indices=True), weight / total
        elif not on_cpu() and not free_axes() and x.dtype != jnp.float16 and not z:
            # So too here, where the pass that sums the odds can then also write them out.
            at_target = (jnp.expm1(-losses) * total).astype(x.dtype)
            errors = odds.astype(x.dtype).at[jnp.arange(len(x)), wanted].set(at_target, unique_indices=True)
            weight = weight / total
        else:
            errors = odds * (boost / total)[:, None] - boost * (jnp.arange(len(table)) == wanted[:, None])
            errors = errors.astype(x.dtype)
        if isinstance(bias, SoftCap):
            errors = (errors * bias.slopes(float32_einsum("cd,vd->cv", x, narrow))).astype(x.dtype)
        weighted = transposed((x * weight[:, None]).astype(x.dtype))
        parts = float32_einsum("dc,cv->dv", weighted, errors), jax.tree.map(lambda _: weight @ errors, bias)
        sums = jax.tree.map(jnp.add, sums, parts)
        return sums, (losses, log_total**2, float32_einsum("cv,vd->cd", errors, narrow) * weight[:, None])

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape[::-1], jnp.float32), (table, bias))
    pieces = chunks(len(table), hidden, targets, weights)
    (d_table, d_bias), (losses, squares, d_hidden) = lax.scan(step, zeros, pieces)
    losses = unchunk(losses, targets.shape)
    gradients = unchunk(d_hidden, hidden.shape), stored(transposed(d_table)), d_bias, None, losses * boost
    value = jnp.sum(losses * weights)
    if z:
        value = jnp.stack([value, jnp.sum(unchunk(squares, targets.shape) * weights)])
    return value, (gradients, (hidden, table, bias, None, weights), boost)


def _backward(saved: Any, grad: Array) -> Any:
    gradients, inputs, boost = saved
    return jax.tree.map(lambda d, x: (d * (grad / boost)).astype(x.dtype), gradients, inputs)


cross_entropy.defvjp(_forward, _backward)
_z_loss = jax.custom_vjp(lambda z, *args: partial(_forward, z=z)(*args)[0], nondiff_argnums=(0,))
_z_loss.defvjp(lambda z, *args: partial(_forward, z=z)(*args), lambda _, saved, grad: _backward(saved, grad[0]))
