"""The rescaled equations C = T' W' R^-1 W T + diag(K^-1 (x) I, 0), whatever solves them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.equations.columns import Columns, add_product, set_transposed_product
from sparsemme.equations.prior import Prior
from sparsemme.lazy import lazy
from sparsemme.linalg.machine import in_parallel


class Design:
    """W = [Z X] as parts: first the random terms, each with its K, then the fixed columns.

    Vectors over the equations, and over the rows, are the rows of 2-D arrays.
    """

    def __init__(self, parts: Sequence[Columns], priors: Sequence[Prior]) -> None:
        self.parts, self.priors = list(parts), list(priors)
        self.offsets = [0, *accumulate(part.nodes * part.width for part in parts)]
        self.size, self.random_size = self.offsets[-1], self.offsets[len(priors)]
        self.rows = parts[0].rows
        self._blocks = [
            (slice(*ends), (part.nodes, part.width))
            for part, ends in zip(parts, pairwise(self.offsets), strict=True)
        ]

    @lazy
    def by_node(self) -> list[Columns]:
        return in_parallel(Columns.transposed, self.parts, self.rows)

    def block(self, x: Floats, part: int) -> Floats:
        """A view of one part's equations, with axes (..., node, coefficient)."""
        span, shape = self._blocks[part]
        return x[..., span].reshape(x.shape[:-1] + shape)

    def rotate(self, x: Floats, matrices: Sequence[Floats]) -> Floats:
        """Multiply each term's coefficients, on the right, by that term's matrix."""
        result = x.copy()
        for term, matrix in enumerate(matrices):
            multiply = np.multiply if len(matrix) == 1 else np.matmul
            given, out = self.block(x, term), self.block(result, term)
            multiply(given, np.ascontiguousarray(matrix), out=out)
        return result

    def times(self, x: Floats) -> Floats:
        """W x."""
        result = np.zeros((len(x), self.rows))
        for part, offset in zip(self.parts, self.offsets, strict=False):
            add_product(part, x, offset, result)
        return result

    def transposed_times(self, z: Floats) -> Floats:
        """W' z."""
        result = np.empty((len(z), self.size))
        for part, offset in zip(self.parts, self.offsets, strict=False):
            set_transposed_product(part, z, result, offset)
        return result


class System(ABC):
    """A solver's workspace. `roots` are the terms' factors L, and `precision` is R^-1."""

    name: str
    cost: float  # of one update, in dense flops

    def __init__(self, design: Design, precision: Columns | None) -> None:
        self.design, self.precision = design, precision
        self.roots: list[Floats] = []
        self.factorisations = self.rounds = 0
        self._formed = False  # whether what depends on R^-1 is up to date
        self.holds = "nothing"  # or "factor" when ready to solve, or what has replaced it

    def weigh(self, precision: Columns | None) -> None:
        """Take new values of R^-1, on the same pattern."""
        self.precision, self._formed = precision, False

    def weighted(self, z: Floats) -> Floats:
        """R^-1 z."""
        if self.precision is None:
            return z
        result = np.zeros(z.shape)
        add_product(self.precision, np.ascontiguousarray(z), 0, result)
        return result

    @abstractmethod
    def update(self, roots: list[Floats]) -> None:
        """Get ready to solve with these factors."""

    @abstractmethod
    def solve(self, sides: Floats) -> Floats:
        """C^-1 b for each row b."""

    @abstractmethod
    def quadratic(self, sides: Floats) -> Floats:
        """The matrix of b_i' C^-1 b_j."""

    @abstractmethod
    def add_cross_product(self, term: int, x: Floats, out: Floats) -> None:
        """out += W' R^-1 Z x, for rows x over one term's equations."""
