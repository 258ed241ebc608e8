"""Learned refinement: from a match, descend to the symmetries that give the path the lowest training loss."""

import functools
import logging
import math
import operator
import time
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
from lmc.connectivity.measurement import mean_loss, on_device
from lmc.model.decoder import Decoder
from lmc.model.parameters import bind
from lmc.ops.loss import cross_entropy
from lmc.symmetry.groups import Array, Continuous, Gains
from lmc.symmetry.slots import Symmetry, Weights

log = logging.getLogger(__name__)

Smooth = tuple[tuple[Symmetry, Continuous], ...]  # the symmetries that take gradient steps, with their groups
RATE = 0.15  # Adam's initial learning rate, for generators
BOUNDED_RATE = 0.05  # for those of gains and norms' scales
TARGET_RATE = 0.05  # and for the targets of units, as a share of each array's deviation
TARGET_DRIFT = 9  # at most that rate times the steps: targets that wander further lose the match
WARMUP = 10
REMATCH_EVERY = 20
CHECK_EVERY = 40  # steps between scores of the path on the reserved batches
DIVERGED = 1.0  # nats above the lowest path so far
LOG_SECONDS = 30
PATH = np.array([0.12, 0.26, 0.38, 0.5, 0.62, 0.74, 0.88])
ADAM = optax.scale_by_adam(0.9, 0.99)


def refine(
    plan: AlignmentPlan,
    a: Weights,
    b: Weights,
    batches: Iterator[Batch],
    reserved: Sequence[Batch],
    share: float | None = None,
) -> Weights:
    """B, moved by the plan's symmetries to lower the path's peak, or its one point at `share` of the way from A.

    A continuous symmetry is a function of a generator, which takes gradient steps. The order of units has no gradient,
    so it learns straight through: the gradient of B's weights moves a free target, to which B is matched again.
    Lowering one stretch of a path often just moves the peak, so steps go to where the path is highest on `reserved`.
    The result is the best that was seen there.
    """
    smooth = tuple((s, s.group) for s in plan.symmetries if isinstance(s.group, Continuous))
    orders = [symmetry for symmetry in plan.symmetries if symmetry.kind == "units"]
    generators = [_first_generator(symmetry, group, a, b) for symmetry, group in smooth]
    targets = {slot.name: a[slot.name] for symmetry in orders for slot in symmetry.slots if slot.name in a}
    rates = (
        [RATE if group.bound is None else BOUNDED_RATE for _, group in smooth],
        {
            name: min(TARGET_RATE, TARGET_DRIFT / plan.options.steps) * float(array.std())
            for name, array in targets.items()
        },
    )
    free: Any = (generators, targets)
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(ADAM.init, free))
    ends, rng, steps = on_device((a, b)), np.random.default_rng(plan.options.seed), plan.options.steps
    path, start, caution = _Path(plan, a, b, reserved, share), (free, state, b, ends), 1.0
    for step in range(steps + 1):
        if step % CHECK_EVERY == 0 or step == steps:
            peak = path.check(step, _moved(smooth, [np.asarray(generator, np.float64) for generator in free[0]], b))
            if peak > path.lowest + DIVERGED and step < steps:  # as for models with huge scores
                log.info("Step %d: the refinement diverged, and starts again at a tenth of the rate.", step)
                (free, state, b, ends), caution = start, caution / 10
        if step == steps:
            break
        decay = caution * min(1, (step + 1) / WARMUP) * (1 + math.cos(math.pi * step / steps)) / 2
        decayed = jax.tree.map(functools.partial(operator.mul, np.float32(decay)), rates)
        static = plan.path_model, plan.products, smooth
        free, state = _step(*static, free, state, decayed, ends, path.draw(rng), on_device(next(batches)))
        if orders and ((step + 1) % REMATCH_EVERY == 0 or step + 1 == steps):
            wanted = jax.device_get(free[1])
            for symmetry in orders:
                b = symmetry.apply(b, fit(symmetry, wanted, b))
            ends = ends[0], on_device(b)
    return path.best


class _Path:
    """How far the path lies above its chord on the reserved batches, and so which points to train on."""

    def __init__(self, plan: AlignmentPlan, a: Weights, b: Weights, reserved: Sequence[Batch], share: float | None):
        self.plan, self.a, self.reserved = plan, a, reserved
        self.points = PATH if share is None else np.array([share])
        self.chord = np.interp(self.points, [0, 1], [self.loss(b, 0), self.loss(b, 1)])
        self.odds = np.zeros(len(self.points))
        self.best, self.lowest, self.logged = b, np.inf, time.monotonic()

    def loss(self, b: Weights, t: float) -> float:
        return mean_loss(self.plan.path_model, self.plan.mix([self.a, b], [1 - t, t]), self.reserved)

    def check(self, step: int, b: Weights) -> float:
        """The peak of the path to this B."""
        excess = [self.loss(b, t) for t in self.points] - self.chord
        if not np.isfinite(excess).all():
            excess = np.full(len(excess), np.finfo(np.float32).max)
        if excess.max() < self.lowest:
            self.best, self.lowest = b, excess.max()
        height = np.maximum(excess, 1e-6)
        self.odds = self.odds / 2 + (height / height.max()) ** 4
        if time.monotonic() - self.logged > LOG_SECONDS:
            log.info("Step %d: the path is at most %.4f nats above its chord.", step, excess.max())
            self.logged = time.monotonic()
        return float(excess.max())

    def draw(self, rng: np.random.Generator) -> np.float32:
        t = rng.choice(self.points, p=self.odds / self.odds.sum())
        return np.float32(t + rng.uniform(-0.06, 0.06) if len(self.points) > 1 else t)


def _first_generator(symmetry: Symmetry, group: Continuous, a: Weights, b: Weights) -> Array:
    """Matching has set all but the gains, which would keep the stream and the latents from turning."""
    if isinstance(group, Gains) and group.restores:
        return np.log(fit(symmetry, a, b)).astype(np.float32)
    return np.zeros((symmetry.count, *group.generator_shape(symmetry.size)), np.float32)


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
    generators, targets = jax.tree.map(lambda x, direction, rate: x - rate * direction, free, directions, rates)
    for index, (_, group) in enumerate(smooth):
        if group.bound is not None:
            generators[index] = jnp.clip(generators[index], -group.bound, group.bound)
    return (generators, targets), state
