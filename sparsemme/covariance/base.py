"""What a covariance structure supplies: its entries, a start and its constraints."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from sparsemme.arrays import Floats, Ints
from sparsemme.lazy import lazy

COMPLEX_STEP = 1e-30


class Cone(NamedTuple):
    """Parameters that form a positive semidefinite matrix, packed; one variance if size is 1."""

    size: int


class Interval(NamedTuple):
    """One parameter, of order one, between two bounds."""

    lower: float
    upper: float


class Packing(NamedTuple):
    """A symmetric matrix as a vector with the same inner product: off-diagonals times sqrt 2."""

    rows: Ints
    columns: Ints
    weight: Floats
    place: Ints  # by (i, j)

    def pack(self, matrix: Floats) -> Floats:
        return np.asarray(matrix[self.rows, self.columns] * self.weight)

    def unpack(self, vector: Floats) -> Floats:
        return np.asarray((vector / self.weight)[self.place])

    def congruence(self, a: Floats) -> Floats:
        """The matrix that takes pack(X) to pack(A X A')."""
        top, bottom, half = a[self.rows], a[self.columns], self.weight * 0.5**0.5
        both = top.take(self.rows, 1) * bottom.take(self.columns, 1)
        both += top.take(self.columns, 1) * bottom.take(self.rows, 1)
        return np.asarray(both * half * half[:, None])


@cache
def packing(size: int) -> Packing:
    rows, columns = np.tril_indices(size)
    place = np.empty((size, size), int)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return Packing(rows, columns, np.where(rows == columns, 1.0, 2.0**0.5), place)


def count(constraints: Sequence[Cone | Interval]) -> int:
    return sum(c.size * (c.size + 1) // 2 if isinstance(c, Cone) else 1 for c in constraints)


class Structure(ABC):
    """A family of covariance matrices over `size` positions, with parameters phi."""

    size: int
    constraints: Sequence[Cone | Interval]
    #: The changes of basis that keep a matrix in the family: any, a scale a position, one scale.
    invariance: Literal["any", "scales", "scale"] = "scale"
    #: Whether the entries are linear in phi.
    linear = False
    #: Whether, in the order of the positions, each depends on the past only through the last.
    markov = False
    #: Directions of phi that leave the matrix as it is.
    redundant = 0

    @abstractmethod
    def entries(self, phi: Floats, i: Ints, j: Ints) -> Floats:
        """The covariances between positions i and j. phi may be complex: use analytic steps."""

    @abstractmethod
    def start(self, variance: float, correlation: float) -> Floats:
        """Parameters with this variance everywhere and, if it applies, about this correlation."""

    def named(self, phi: Floats) -> dict[str, float]:
        """Parameters worth reporting beside the matrix."""
        return {}

    @lazy
    def parameters(self) -> int:
        return count(self.constraints)

    def jacobian(self, phi: Floats, i: Ints, j: Ints) -> Floats:
        """d entries / d phi, a row a parameter. A complex step is exact to rounding."""
        steps = phi + 1j * COMPLEX_STEP * np.eye(len(phi))
        rows = [self.entries(step, i, j).imag / COMPLEX_STEP for step in steps]
        return np.array(rows).reshape(len(phi), *np.shape(i))

    @lazy
    def _grid(self) -> tuple[Ints, Ints]:
        i, j = np.indices((self.size, self.size))
        return i, j

    def matrix(self, phi: Floats) -> Floats:
        return self.entries(phi, *self._grid)

    def derivatives(self, phi: Floats) -> Floats:
        """dS / d phi, with axes (parameter, i, j)."""
        return self._constant_derivatives if self.linear else self.jacobian(phi, *self._grid)

    @lazy
    def _constant_derivatives(self) -> Floats:
        return self.jacobian(np.zeros(self.parameters), *self._grid)

    def curvature(self, phi: Floats, slope: Floats) -> Floats:
        """tr(D d2S / d phi_i d phi_j), where D is the derivative of the criterion by S."""
        steps = 1e-5 * np.eye(len(phi))
        change = [self.derivatives(phi + step) - self.derivatives(phi - step) for step in steps]
        result = np.einsum("abij,ij->ab", np.array(change), slope) / 2e-5
        return np.asarray((result + result.T) / 2)

    def nearest(self, matrix: Floats) -> Floats:
        """The parameters whose matrix is closest to a given one."""
        from scipy.optimize import least_squares

        bounds: list[tuple[float, float]] = []
        for own in self.constraints:
            free = (0.0 if own == Cone(1) else -np.inf, np.inf)
            bounds += [free] * count([own]) if isinstance(own, Cone) else [own]
        start = self.start(max(float(matrix.diagonal().mean()), 1e-6), 0.3)

        def gaps(phi: Floats) -> Floats:
            return (self.matrix(phi) - matrix).ravel()

        return np.asarray(least_squares(gaps, start, bounds=np.transpose(bounds)).x)
