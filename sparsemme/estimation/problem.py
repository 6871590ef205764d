"""A mixed model as arrays, in the well-scaled basis that the engine works in."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.covariance.base import Structure
from sparsemme.covariance.residual import Residual, Units
from sparsemme.equations.columns import Columns
from sparsemme.equations.system import Design
from sparsemme.lazy import lazy


@dataclass(frozen=True)
class Problem:
    """y = W x + e. phi lists the parameters of each term's structure, then the residual's.

    Without `units` the residual's structure is one variance, and R is that times the identity.
    """

    y: Floats
    design: Design
    structures: list[Structure]
    units: Units | None
    restricted: bool
    row_constant: float  # what rescaling the rows, and the columns of X, adds to the criterion
    fixed_constant: float

    @property
    def constant(self) -> float:
        return self.row_constant + self.fixed_constant * self.restricted

    @lazy
    def slices(self) -> list[slice]:
        ends = [0, *accumulate(structure.parameters for structure in self.structures)]
        return [slice(low, high) for low, high in pairwise(ends)]

    @property
    def degrees(self) -> int:
        """The dimension of the data that the likelihood sees."""
        fixed = self.design.size - self.design.random_size
        return self.design.rows - fixed * self.restricted

    def precision(self, residual: Residual | None = None) -> Columns | None:
        """R^-1 as columns; without a residual, only its pattern."""
        if self.units is None:
            return None
        values = np.empty((0, 1)) if residual is None else residual.precision[:, None]
        return Columns(self.units.start, self.units.others, values, self.design.rows)

    def matrices(self, phi: Floats) -> list[Floats]:
        """Each term's S."""
        pairs = zip(self.structures[:-1], self.slices, strict=False)
        return [structure.matrix(phi[mine]) for structure, mine in pairs]

    def derivatives(self, phi: Floats, term: int) -> Floats:
        """A term's dS by its own parameters, with axes (parameter, i, j)."""
        return self.structures[term].derivatives(phi[self.slices[term]])

    def start(self, shares: list[float] | None = None, correlation: float = 0.3) -> Floats:
        """Parameters at which the terms and the residual take these shares of y's unit variance."""
        terms = len(self.structures) - 1
        shares = shares or [*[0.5 / max(terms, 1)] * terms, 0.5 if terms else 1.0]
        variances = [share / s.size for share, s in zip(shares[:-1], self.structures, strict=False)]
        pairs = zip(self.structures, [*variances, shares[-1]], strict=True)
        return np.concatenate([s.start(variance, correlation) for s, variance in pairs])
