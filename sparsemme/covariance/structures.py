"""The covariance structures."""

from __future__ import annotations

import numpy as np

from sparsemme.arrays import Floats, Ints
from sparsemme.covariance.base import Cone, Interval, Structure, packing


class Known(Structure):
    """A matrix that is held fixed."""

    constraints = ()
    invariance = "any"
    linear = True

    def __init__(self, matrix: Floats) -> None:
        self.size, self._matrix = len(matrix), matrix

    def entries(self, phi: Floats, i: Ints, j: Ints) -> Floats:
        return np.asarray(self._matrix[i, j])

    def start(self, variance: float, correlation: float) -> Floats:
        return np.empty(0)

    def nearest(self, matrix: Floats) -> Floats:
        return np.empty(0)


class Unstructured(Structure):
    """Any positive semidefinite matrix."""

    invariance = "any"
    linear = True

    def __init__(self, size: int) -> None:
        self.size, self.constraints, self._packing = size, [Cone(size)], packing(size)

    def entries(self, phi: Floats, i: Ints, j: Ints) -> Floats:
        return np.asarray((phi / self._packing.weight)[self._packing.place[i, j]])

    def matrix(self, phi: Floats) -> Floats:
        return self._packing.unpack(phi)

    def jacobian(self, phi: Floats, i: Ints, j: Ints) -> Floats:
        return np.diag(1 / self._packing.weight)[:, self._packing.place[i, j]]

    def start(self, variance: float, correlation: float) -> Floats:
        return np.asarray(variance * (self._packing.weight == 1))

    def nearest(self, matrix: Floats) -> Floats:
        return self._packing.pack(matrix)


class Diagonal(Structure):
    """No correlation, with a variance a position or a common one."""

    linear = True

    def __init__(self, size: int, common: bool = False) -> None:
        self.size, self.constraints = size, [Cone(1)] * (1 if common else size)
        self.invariance = "scale" if common else "scales"

    def entries(self, phi: Floats, i: Ints, j: Ints) -> Floats:
        return np.asarray(phi[i % len(phi)] * (i == j))

    def start(self, variance: float, correlation: float) -> Floats:
        return np.full(self.parameters, variance)


class Exchangeable(Structure):
    """One variance and one covariance, through the two eigenvalues, in which it is linear."""

    constraints = (Cone(1), Cone(1))
    linear = True

    def __init__(self, size: int) -> None:
        self.size = size

    def entries(self, phi: Floats, i: Ints, j: Ints) -> Floats:
        return np.asarray((phi[0] - phi[1]) / self.size + phi[1] * (i == j))

    def start(self, variance: float, correlation: float) -> Floats:
        rho = max(correlation, 0)
        return np.array([variance * (1 + (self.size - 1) * rho), variance * (1 - rho)])

    def named(self, phi: Floats) -> dict[str, float]:
        return {"rho": (phi[0] - phi[1]) / (phi[0] + (self.size - 1) * phi[1] + 1e-300)}


class FactorAnalytic(Structure):
    """Loadings times their transpose, plus a specific variance for each position."""

    invariance = "scales"

    def __init__(self, size: int, rank: int) -> None:
        self.size, self.rank = size, rank
        self.constraints = [Cone(1)] * size + [Interval(-np.inf, np.inf)] * (size * rank)
        distinct = min(size * (rank + 1) - rank * (rank - 1) // 2, size * (size + 1) // 2)
        self.redundant = self.parameters - distinct  # the loadings may be rotated

    def entries(self, phi: Floats, i: Ints, j: Ints) -> Floats:
        loadings = phi[self.size :].reshape(self.size, self.rank)
        return np.asarray((loadings @ loadings.T + np.diag(phi[: self.size]))[i, j])

    def jacobian(self, phi: Floats, i: Ints, j: Ints) -> Floats:
        loadings, unit = phi[self.size :].reshape(self.size, self.rank).T, np.eye(self.size)
        common = unit[:, None, i] * loadings[:, j] + unit[:, None, j] * loadings[:, i]
        return np.concatenate([unit[:, i] * unit[:, j], common.reshape(-1, *i.shape)])

    def start(self, variance: float, correlation: float) -> Floats:
        frequencies = np.arange(self.rank) + (correlation < 0)
        waves = np.cos(np.pi * np.outer(np.arange(self.size) + 0.5, frequencies) / self.size)
        loadings = waves * (variance / 2) ** 0.5 / np.arange(1, self.rank + 1)
        return np.concatenate([np.full(self.size, variance / 2), loadings.ravel()])

    def named(self, phi: Floats) -> dict[str, float]:
        """Loadings on the scale of correlations, rotated to a lower triangle."""
        matrix, found = self.matrix(phi), dict[str, float]()
        sd, common = np.sqrt(matrix.diagonal() + 1e-300), matrix - np.diag(phi[: self.size])
        for factor in range(self.rank):
            live = common[factor, factor].real > 1e-12 * matrix[factor, factor].real
            column = common[factor] / np.sqrt(common[factor, factor]) if live else 0 * sd
            common = common - np.outer(column, column)
            for i in range(factor, self.size):
                found[f"loading{i + 1},{factor + 1}"] = column[i] / sd[i]
        return found
