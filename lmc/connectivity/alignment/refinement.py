"""Learned refinement: from a match, descend to the symmetries that give the path the lowest training loss."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lmc.batch import Batch
from lmc.connectivity.alignment.matching import fit
from lmc.connectivity.alignment.plan import AlignmentPlan
from lmc.connectivity.alignment.products import Products
from lmc.model.decoder import Decoder
from lmc.model.parameters import bind
from lmc.ops.loss import cross_entropy
from lmc.symmetry.groups import Array, Continuous
from lmc.symmetry.slots import Symmetry, Weights

Smooth = tuple[tuple[Symmetry, Continuous], ...]  # the symmetries that take gradient steps, with their groups
RATE = 0.1  # Adam's initial learning rate, for generators
TARGET_RATE = 0.05  # and for the targets of units, as a share of each array's deviation
REMATCH_EVERY = 20
SPREAD = 0.1  # t is drawn this far on either side, so that the peak cannot just move along the path
ADAM = optax.scale_by_adam(0.9, 0.99)


def refine(plan: AlignmentPlan, a: Weights, b: Weights, batches: Iterator[Batch], share: float) -> Weights:
    """B, moved by the plan's symmetries to lower the loss on `batches` near `share` of the way from A to B.

    A continuous symmetry is a function of a generator, which takes gradient steps. The order of units has no gradient,
    so it learns straight through: the gradient of B's weights moves a free target, to which B is matched again.
    """
    smooth = tuple((s, s.group) for s in plan.symmetries if isinstance(s.group, Continuous))
    orders = [symmetry for symmetry in plan.symmetries if symmetry.kind == "units"]
    generators = [np.zeros((s.count, *group.generator_shape(s.size)), np.float32) for s, group in smooth]
    targets = {slot.name: a[slot.name] for symmetry in orders for slot in symmetry.slots if slot.name in a}
    rates = [RATE] * len(smooth), {name: TARGET_RATE * float(array.std()) for name, array in targets.items()}
    free: Any = (generators, targets)
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(ADAM.init, free))
    ends, rng = jax.device_put((a, b)), np.random.default_rng(plan.options.seed)
    for step, batch in zip(range(plan.options.steps), batches, strict=False):
        t = np.clip(share + rng.uniform(-SPREAD, SPREAD), 0.05, 0.95)
        decay = (1 + math.cos(math.pi * step / plan.options.steps)) / 2
        decayed = jax.tree.map(functools.partial(operator.mul, np.float32(decay)), rates)
        free, state = _step(plan.path_model, plan.products, smooth, free, state, decayed, ends, np.float32(t), batch)
        if orders and ((step + 1) % REMATCH_EVERY == 0 or step + 1 == plan.options.steps):
            wanted = jax.device_get(free[1])
            for symmetry in orders:
                b = symmetry.apply(b, fit(symmetry, wanted, b))
            ends = ends[0], jax.device_put(b)
    return _moved(smooth, [np.asarray(generator, np.float64) for generator in free[0]], b)


def _moved(smooth: Smooth, generators: Sequence[Array], weights: Weights) -> Weights:
    for (symmetry, group), generator in zip(smooth, generators, strict=True):
        weights = symmetry.apply(weights, group.near_identity(generator))
    return weights


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _step(
    model: Decoder,
    products: Products | None,
    smooth: Smooth,
    free: Any,
    state: Any,
    rates: Any,
    ends: Sequence[Weights],
    t: Array,
    batch: Batch,
) -> tuple[Any, Any]:
    a, b = ends

    def loss(generators: list[Array], units: Weights) -> Array:
        moved = _moved(smooth, generators, b | units)
        point = {name: (1 - t) * a[name] + t * moved[name] for name in a}
        bound = bind(model, products.widen(point, (a, moved), (1 - t, t)) if products else point)
        weights = batch.weights / jnp.maximum(batch.weights.sum(), 1)
        return cross_entropy(bound(batch)[0], *bound.head_weights(), batch.targets, weights)

    directions, state = ADAM.update(jax.grad(loss, (0, 1))(free[0], {name: b[name] for name in free[1]}), state)
    return jax.tree.map(lambda x, direction, rate: x - rate * direction, free, directions, rates), state
