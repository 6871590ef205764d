"""What the equations know of a relationship matrix K: its inverse and its log-determinant."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse

from sparsemme.arrays import Floats, Ints, Sparse
from sparsemme.errors import InputError
from sparsemme.lazy import lazy
from sparsemme.linalg.factor import Factor
from sparsemme.linalg.graph import graph_of
from sparsemme.linalg.jit import at, kernel
from sparsemme.linalg.machine import in_parallel, spans, thread_count, wide
from sparsemme.linalg.ordering import with_dense_block


class Prior:
    """K^-1 as a full symmetric sparse matrix, plus a dense one on the levels `clique`.

    With neither it is the identity.
    """

    implicit = False  # whether K^-1 can only be multiplied by

    def __init__(
        self,
        size: int,
        sparse: Sparse | None = None,
        dense: Floats | None = None,
        clique: Ints | None = None,
        log_determinant: float | None = None,
    ) -> None:
        self.size, self.sparse, self.dense = size, sparse, dense
        self.identity = sparse is None and dense is None
        self.clique = np.arange(0 if dense is None else size) if clique is None else clique
        self._log_determinant = 0.0 if self.identity else log_determinant

    def times(self, x: Floats) -> Floats:
        """K^-1 x, for x with a row a level."""
        if self.identity:
            return x
        result = np.zeros(x.shape) if self.sparse is None else self.sparse @ x
        self.add_rest(x, result)
        return np.asarray(result)

    def add_rest(self, x: Floats, out: Floats) -> None:
        """Add the product with all of K^-1 that is not in `sparse`."""
        if self.identity:
            out += x
        elif (dense := self.dense) is not None:
            out[self.clique] += wide(lambda: dense @ x[self.clique], 40.0 * dense.size)

    def diagonal(self) -> Floats:
        result = np.full(self.size, float(self.identity))
        if self.sparse is not None:
            result += self.sparse.diagonal()
        if self.dense is not None:
            result[self.clique] += self.dense.diagonal()
        return np.asarray(result)

    @lazy
    def edges(self) -> tuple[Ints, Ints, Floats]:
        """The lower triangle of the sparse part."""
        if self.sparse is None:
            return np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0)
        lower = scipy.sparse.tril(self.sparse, format="coo")
        return lower.row, lower.col, lower.data

    def placed(self, factor: Factor, first: int, width: int) -> Callable[[Floats], None]:
        """A function that adds K^-1 (x) I to a factor's storage, at the nodes from `first` on."""
        analysis = factor.analysis
        entries: Floats | float = 1.0
        if self.identity:
            starts = analysis.column[first : first + self.size, None]
            index = analysis.diagonal[starts + np.arange(width)]
        else:
            heads, tails, entries = self.edges[0], self.edges[1], self.edges[2][:, None]
            blocks = analysis.locate(heads + first, tails + first, (width, width))
            index = blocks.diagonal(0, 0, 2).copy()
        columns = analysis.column[first + self.clique]

        def add(values: Floats) -> None:
            values[index] += entries
            if (dense := self.dense) is not None:
                fill = partial(_add_dense, dense, columns, width, analysis.diagonal, values)
                in_parallel(fill, spans(len(dense), 4 * thread_count()), dense.size)

        return add

    def factor(self) -> Factor:
        """The Cholesky factor of K^-1 alone."""
        if self.implicit:
            raise InputError("this needs a factor of the relationship, which APY does not have")
        graph = graph_of(np.ones(self.size, np.int32), *self.edges[:2])
        last = np.zeros(self.size, np.int8)
        last[self.clique] = 1
        tree = Factor.order(graph, np.zeros(self.size, int), last > 0)
        factor = Factor(*with_dense_block(graph, tree, last)) if last.any() else Factor(graph, tree)
        self.placed(factor, 0, 1)(factor.values)
        factor.factorise()
        return factor

    @lazy
    def _factor(self) -> Factor:
        return self.factor()

    def solve(self, x: Floats) -> Floats:
        """K x, for x with a row a level."""
        return self._factor.solve(x.T).T

    def colour(self, noise: Floats) -> Floats:
        """Columns with the covariance K, from columns with the identity."""
        return self._factor.back_solve(noise.T.copy()).T

    def log_determinant(self) -> float:
        """log|K|."""
        if self._log_determinant is None:
            self._log_determinant = -self.factor().log_determinant()
        return self._log_determinant


@kernel
def _add_dense(
    dense: Floats, columns: Ints, width: int, diagonal: Ints, values: Floats, span: tuple[int, int]
) -> None:
    """In a dense trailing block, row i of column j is stored i - j after the diagonal."""
    for j in range(span[0], span[1]):
        given = at(dense, j * len(columns))
        for c in range(width):
            column = at(values, diagonal[columns[j] + c] - columns[j])
            for i in range(len(columns)):
                if columns[i] >= columns[j]:
                    column[columns[i]] += given[i]
