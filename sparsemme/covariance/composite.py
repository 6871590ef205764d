"""Structures made from another, over pairs of a class and one of its positions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from sparsemme.arrays import Flags, Floats, Ints
from sparsemme.covariance.base import Interval, Structure

Arguments = tuple[Floats, Ints, Ints]


class Separate(Structure):
    """Independent classes, each with its own parameters. Positions run within classes."""

    def __init__(self, inner: Structure, classes: Sequence[str]) -> None:
        self.inner, self.classes, self.size = inner, list(classes), inner.size * len(classes)
        self.constraints = [*inner.constraints] * len(classes)
        self.linear, self.markov = inner.linear, inner.markov
        self.redundant = inner.redundant * len(classes)
        self.invariance = "scale" if inner.invariance == "scale" else "scales"

    def _by_class(self, phi: Floats, i: Ints, j: Ints) -> Iterator[tuple[Flags, Arguments]]:
        """Which pairs lie within each class, and the inner structure's arguments for them."""
        size = self.inner.size
        which = np.where(i // size == j // size, i // size, -1)
        for index, own in enumerate(phi.reshape(len(self.classes), -1)):
            mine = which == index
            yield mine, (own, i[mine] % size, j[mine] % size)

    def entries(self, phi: Floats, i: Ints, j: Ints) -> Floats:
        result = np.zeros(i.shape, phi.dtype)
        for mine, arguments in self._by_class(phi, i, j):
            result[mine] = self.inner.entries(*arguments)
        return result

    def jacobian(self, phi: Floats, i: Ints, j: Ints) -> Floats:
        result = np.zeros((len(self.classes), self.inner.parameters, *i.shape))
        for rows, (mine, arguments) in zip(result, self._by_class(phi, i, j), strict=True):
            rows[:, mine] = self.inner.jacobian(*arguments)
        return result.reshape(len(phi), *i.shape)

    def start(self, variance: float, correlation: float) -> Floats:
        return np.tile(self.inner.start(variance, correlation), len(self.classes))

    def named(self, phi: Floats) -> dict[str, float]:
        pairs = zip(self.classes, phi.reshape(len(self.classes), -1), strict=True)
        return {
            f"{key}[{name}]": value
            for name, own in pairs
            for key, value in self.inner.named(own).items()
        }


class Scaled(Structure):
    """The inner matrix times a deviation for each class, the first being 1. Positions run within
    classes."""

    def __init__(self, inner: Structure, classes: int) -> None:
        self.inner, self.classes, self.size = inner, classes, inner.size * classes
        self.constraints = [*inner.constraints, *[Interval(0.0, np.inf)] * (classes - 1)]
        self.markov, self.redundant = inner.markov, inner.redundant

    def entries(self, phi: Floats, i: Ints, j: Ints) -> Floats:
        size, own = self.inner.size, self.inner.parameters
        sd = np.append(1.0, phi[own:])
        inner = self.inner.entries(phi[:own], i % size, j % size)
        return np.asarray(inner * sd[i // size] * sd[j // size])

    def start(self, variance: float, correlation: float) -> Floats:
        return np.append(self.inner.start(variance, correlation), np.ones(self.classes - 1))

    def named(self, phi: Floats) -> dict[str, float]:
        return self.inner.named(phi[: self.inner.parameters])


class AcrossTraits(Structure):
    """The Kronecker product of the inner matrix and any matrix of traits, whose first variance
    is 1. Traits run within positions."""

    def __init__(self, inner: Structure, traits: int) -> None:
        self.inner, self.traits, self.size = inner, traits, inner.size * traits
        self._lower = np.tril_indices(traits)
        free = [Interval(0.0 if same else -np.inf, np.inf) for same in np.equal(*self._lower)]
        self.constraints, self.redundant = [*inner.constraints, *free[1:]], inner.redundant

    def entries(self, phi: Floats, i: Ints, j: Ints) -> Floats:
        traits, own = self.traits, self.inner.parameters
        root = np.zeros((traits, traits), phi.dtype)
        root[self._lower] = np.append(1.0, phi[own:])
        inner = self.inner.entries(phi[:own], i // traits, j // traits)
        return np.asarray(inner * (root @ root.T)[i % traits, j % traits])

    def start(self, variance: float, correlation: float) -> Floats:
        identity = np.eye(self.traits)[self._lower]
        return np.append(self.inner.start(variance, correlation), identity[1:])

    def named(self, phi: Floats) -> dict[str, float]:
        return self.inner.named(phi[: self.inner.parameters])
