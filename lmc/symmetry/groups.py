"""The groups that act on weights, and how an element is applied, and fitted to bring B close to A.

Weights arrive as rows [S, R, N]: S spaces that move separately (heads or experts), each of N dimensions and with R
vectors in it. Writers produce a space's values and have a positive `power`; readers consume them and undo the change.
`act` and `near_identity` take NumPy or traced JAX arrays.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
import scipy  # its submodules load at their first use

Array = Any
Sides = tuple[Array, Array]  # the rows of the writers, and of the readers
TINY = 1e-20
RIDGE = 1e-6  # keeps the maps that balance rank-deficient factors invertible, and their condition number bounded


class Group(ABC):
    @abstractmethod
    def act(self, rows: Array, element: Array, power: int) -> Array:
        """The rows, moved by the element."""

    @abstractmethod
    def fit(self, a: Sides, b: Sides) -> Array:
        """The element that brings B's writers and readers close to A's."""


class Continuous(Group):
    """A group whose elements can be learned by gradient descent."""

    bound: ClassVar[float | None] = None  # on each entry of a generator

    def generator_shape(self, size: int) -> tuple[int, ...]:
        """The shape of `near_identity`'s argument for one space."""
        return (size, size)

    @abstractmethod
    def near_identity(self, generator: Array) -> Array:
        """An element for any generator, smoothly, and the identity for zero."""


@dataclass(frozen=True)
class Order(Group):
    """Permutations that keep each block of neighbours together. Rows with one entry a block follow their blocks."""

    block: int = 1

    def act(self, rows: Array, element: Array, power: int) -> Array:
        block = element.shape[-1] // rows.shape[-1]
        return np.stack([part[:, order[::block] // block] for part, order in zip(rows, element, strict=True)])

    def fit(self, a: Sides, b: Sides) -> Array:
        return self.best(_overlap(b, a))

    def best(self, similarity: Array) -> Array:
        """For each of A's entries, B's partner. `similarity` is [S, A's entries, B's entries]."""
        return np.stack([self._best(matrix) for matrix in similarity])

    def _best(self, similarity: Array) -> Array:
        if self.block == 1:
            return assign(similarity)
        blocks, inside = len(similarity) // self.block, np.arange(self.block)
        pairs = similarity.reshape(blocks, self.block, blocks, self.block).swapaxes(1, 2)
        inner = np.array([[assign(pair) for pair in row] for row in pairs])
        outer = assign(np.take_along_axis(pairs, inner[..., None], -1)[..., inside, 0].sum(-1))
        return (outer[:, None] * self.block + inner[np.arange(blocks), outer]).ravel()


def assign(similarity: Array) -> Array:
    """The best column for each row. Centring changes no assignment's rank, but shortens the solver's searches."""
    cost = similarity.mean(0, dtype=np.float64) - similarity
    return scipy.optimize.linear_sum_assignment(cost)[1]


@dataclass(frozen=True)
class Signs(Group):
    """A sign for each dimension, or for each rotary pair. Rows of power 0, such as gains, keep theirs."""

    pairing: str | None = None

    def act(self, rows: Array, element: Array, power: int) -> Array:
        return rows * element[:, None].astype(rows.dtype) if power else rows

    def fit(self, a: Sides, b: Sides) -> Array:
        votes = (a[0] * b[0]).sum(1) + (a[1] * b[1]).sum(1)
        if self.pairing:
            both = sum(_halves(votes, self.pairing))
            votes = _join(both, both, self.pairing)
        return np.where(votes < 0, -1.0, 1.0)


@dataclass(frozen=True)
class Scales(Continuous):
    """A factor for each unit whose output is homogeneous, of this `degree`, in its writers."""

    degree: int = 1
    signed: bool = False

    def act(self, rows: Array, element: Array, power: int) -> Array:
        return rows * (element[:, None] ** (1 if power > 0 else -self.degree)).astype(rows.dtype)

    def balancing(self, writers: Array, readers: Array) -> Array:
        """The element that gives each unit's two sides the same length."""
        return (_lengths(readers) / _lengths(writers)) ** (1 / (1 + self.degree))

    def balanced(self, writers: Array, readers: Array) -> Sides:
        element = self.balancing(writers, readers)
        return self.act(writers, element, 1), self.act(readers, element, -1)

    def fit(self, a: Sides, b: Sides) -> Array:
        signs = Signs().fit(self.balanced(*a), self.balanced(*b)) if self.signed else 1
        return signs * self.balancing(*b) / self.balancing(*a)

    def generator_shape(self, size: int) -> tuple[int, ...]:
        return (size,)

    def near_identity(self, generator: Array) -> Array:
        return generator.__array_namespace__().exp(generator)


@dataclass(frozen=True)
class Gains(Continuous):
    """A positive factor on each gain of a norm, or on each rotary pair of gains, which its readers undo.

    Halfway along a path, a factor g leaves the readers at (1 + g) / 4 of A's and (1 + 1 / g) / 4 of B's. That is more
    than their mean, and so can give back the length that two unlike matrices lose when they are averaged.
    """

    restores: bool = False  # whether `fit` does that
    pairing: str | None = None
    bound = 2.0  # larger factors would press the whole change from A to B into a stretch that a grid can miss

    def act(self, rows: Array, element: Array, power: int) -> Array:
        return rows * (element[:, None] ** power).astype(rows.dtype)

    def fit(self, a: Sides, b: Sides) -> Array:
        """g and 1 / g in turn, so that neither model is favoured."""
        ours, theirs = a[1].astype(np.float64), b[1].astype(np.float64)
        cosine = np.vdot(ours, theirs) / (np.linalg.norm(ours) * np.linalg.norm(theirs) + TINY)
        # With u = g + 1 / g, the halfway readers have their ends' length where (u + 2) (u + 2 cosine) = 16.
        u = np.sqrt((1 - cosine) ** 2 + 16) - 1 - cosine if self.restores else 2
        return np.exp(np.arccosh(max(u / 2, 1)) * (-1) ** np.arange(ours.shape[-1]))[None]

    def generator_shape(self, size: int) -> tuple[int, ...]:
        return (size // 2 if self.pairing else size,)

    def near_identity(self, generator: Array) -> Array:
        factors = generator.__array_namespace__().exp(generator)
        return _join(factors, factors, self.pairing) if self.pairing else factors


@dataclass(frozen=True)
class Length(Continuous):
    """One positive factor on all that a norm reads. The norm's epsilon sees it a little, so it stays near 1."""

    bound = 0.5

    def act(self, rows: Array, element: Array, power: int) -> Array:
        return rows * element[:, None].astype(rows.dtype)

    def fit(self, a: Sides, b: Sides) -> Array:
        ours, theirs = (np.linalg.norm(_lengths(writers), axis=1, keepdims=True) for writers, _ in (a, b))
        return ours / theirs

    def generator_shape(self, size: int) -> tuple[int, ...]:
        return (1,)

    def near_identity(self, generator: Array) -> Array:
        return generator.__array_namespace__().exp(generator)


@dataclass(frozen=True)
class Rotary(Continuous):
    """What commutes with RoPE: one complex factor for each pair of values, of length 1 if `rigid`."""

    pairing: str
    rigid: bool = False

    def act(self, rows: Array, element: Array, power: int) -> Array:
        real, imaginary = element[:, :1], element[:, 1:]
        length = 1 if power > 0 else real**2 + imaginary**2
        real, imaginary = (real / length).astype(rows.dtype), (imaginary / length).astype(rows.dtype)
        x, y = _halves(rows, self.pairing)
        return _join(x * real - y * imaginary, y * real + x * imaginary, self.pairing)

    def as_complex(self, rows: Array) -> Array:
        x, y = _halves(rows, self.pairing)
        return x + 1j * y

    def fit(self, a: Sides, b: Sides) -> Array:
        a, b = ((self.as_complex(writers), self.as_complex(readers)) for writers, readers in (a, b))
        ours, theirs = (1.0, 1.0) if self.rigid else (Scales().balancing(*a), Scales().balancing(*b))
        overlap = (b[0].conj() * a[0]).sum(1) * (ours * theirs) + (b[1].conj() * a[1]).sum(1) / (ours * theirs)
        factor = np.exp(1j * np.angle(overlap)) * theirs / ours
        return np.stack([factor.real, factor.imag], 1)

    def generator_shape(self, size: int) -> tuple[int, ...]:
        return (2, size // 2)

    def near_identity(self, generator: Array) -> Array:
        xp = generator.__array_namespace__()
        length, angle = 1 if self.rigid else xp.exp(generator[:, 0]), generator[:, 1]
        return xp.stack([length * xp.cos(angle), length * xp.sin(angle)], axis=1)


@dataclass(frozen=True)
class Orthogonal(Continuous):
    """Rotations and reflections. Under LayerNorm they must keep the all-ones direction, which it removes."""

    keeps_ones: bool = False

    def act(self, rows: Array, element: Array, power: int) -> Array:
        return rows @ element.astype(rows.dtype)

    def nearest(self, overlap: Array) -> Array:
        """Procrustes: the element that best fits B's rows to A's, given the sum of their outer products."""
        size = overlap.shape[-1]
        # Directions about which the rows say nothing stay where they are.
        overlap = overlap + np.eye(size) * (1e-6 * np.abs(overlap).max() + TINY)
        if self.keeps_ones:  # make that direction the first singular vector on both sides
            overlap = overlap - overlap.mean(-1, keepdims=True)
            overlap = overlap - overlap.mean(-2, keepdims=True) + np.abs(overlap).max() * 4
        left, _, right = np.linalg.svd(overlap)
        return left @ right

    def fit(self, a: Sides, b: Sides) -> Array:
        return self.nearest(_overlap(a, b))

    def near_identity(self, generator: Array) -> Array:
        """The Cayley transform, whose gradient, unlike that of an SVD, is sound at the identity."""
        xp, size = generator.__array_namespace__(), generator.shape[-1]
        skew = (generator - generator.mT) / (2 * size**0.5)
        if self.keeps_ones:
            skew = skew - skew.mean(-1, keepdims=True) - skew.mean(-2, keepdims=True)
        return 2 * _inverse(xp.eye(size) - skew) - xp.eye(size)


@dataclass(frozen=True)
class General(Continuous):
    """Any invertible map between two factors of which only the product matters."""

    def act(self, rows: Array, element: Array, power: int) -> Array:
        matrix = element if power > 0 else _inverse(element).mT
        return rows @ matrix.astype(rows.dtype)

    def balancing(self, writers: Array, readers: Array) -> Array:
        """The element that gives both factors one Gram matrix. That leaves only an orthogonal map undecided."""
        root = _power(_gram(writers), 0.5)
        inverse = np.linalg.inv(root)
        return inverse @ _power(root @ _gram(readers) @ root, 0.25)

    def fit(self, a: Sides, b: Sides) -> Array:
        ours, theirs = self.balancing(*a), self.balancing(*b)
        writers = theirs.mT @ (b[0].mT @ a[0]) @ ours
        readers = np.linalg.inv(theirs) @ (b[1].mT @ a[1]) @ np.linalg.inv(ours).mT
        return theirs @ Orthogonal().nearest(writers + readers) @ np.linalg.inv(ours)

    def near_identity(self, generator: Array) -> Array:
        """(1 + G/4)^4 is close enough to exp(G) to stay invertible, and is cheaper."""
        size = generator.shape[-1]
        step = generator.__array_namespace__().eye(size) + generator / (4 * size**0.5)
        return (step @ step) @ (step @ step)


def _inverse(matrices: Array) -> Array:
    """Traced ones go one by one. On a CPU a batched solve waits on XLA's own threads, and several at once deadlock."""
    return np.linalg.inv(matrices) if isinstance(matrices, np.ndarray) else jax.lax.map(jax.numpy.linalg.inv, matrices)


def _overlap(a: Sides, b: Sides) -> Array:
    """[S, B's dimensions, A's dimensions], over writers and readers."""
    return b[0].mT @ a[0] + b[1].mT @ a[1]


def _lengths(rows: Array) -> Array:
    return np.linalg.norm(rows, axis=1).astype(np.float64) + 1e-12


def _gram(rows: Array) -> Array:
    rows = rows.astype(np.float64)
    gram = rows.mT @ rows
    return gram + np.eye(gram.shape[-1]) * (RIDGE * gram.max((1, 2), keepdims=True) + TINY)


def _power(matrices: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrices)
    values = np.maximum(values, values[:, -1:] * RIDGE**2)
    return vectors * values[:, None] ** exponent @ vectors.mT


def _halves(x: Array, pairing: str) -> tuple[Array, Array]:
    """The first and the second members of the rotary pairs."""
    half = x.shape[-1] // 2
    return (x[..., ::2], x[..., 1::2]) if pairing == "adjacent" else (x[..., :half], x[..., half:])


def _join(first: Array, second: Array, pairing: str) -> Array:
    both = first.__array_namespace__().stack([first, second], axis=-1 if pairing == "adjacent" else -2)
    return both.reshape(*first.shape[:-1], -1)
