"""A structured R, block diagonal over units, seen through its sparse inverse."""

from __future__ import annotations

from abc import ABC, abstractmethod

from sparsemme.arrays import Floats, Ints
from sparsemme.covariance.base import Structure


class Residual(ABC):
    """R at one value of its parameters. `precision` lists R^-1 on the units' pattern."""

    precision: Floats
    log_determinant: float

    @abstractmethod
    def trace(self, weights: Floats, share: float) -> Floats:
        """The derivative of share log|R| + sum(weights * precision) by each parameter."""

    @abstractmethod
    def variates(self, e: Floats, directions: Floats) -> tuple[Floats, Floats]:
        """Rows f = dR R^-1 e, one for each direction of the parameters, and rows R^-1 f."""

    @abstractmethod
    def colour(self, noise: Floats) -> Floats:
        """Turn independent standard normals into a draw from N(0, R)."""


class Units(ABC):
    """Which rows are correlated. Row i of R^-1 has the columns others[start[i]:start[i + 1]]."""

    start: Ints
    others: Ints
    unit: Ints  # by row
    position: Ints  # by row
    pairs: tuple[Ints, Ints]  # the pairs of positions whose covariance is used

    @abstractmethod
    def at(self, structure: Structure, phi: Floats) -> Residual:
        """Raises numpy's LinAlgError if a unit's matrix is not positive definite."""

    @abstractmethod
    def times(self, structure: Structure, phi: Floats, z: Floats) -> Floats:
        """R z."""
