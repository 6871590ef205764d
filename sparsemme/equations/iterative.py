"""The equations solved by conjugate gradients, without forming them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsemme.arrays import Floats, Ints, Sparse
from sparsemme.equations.columns import Columns
from sparsemme.equations.direct import Direct, Sketch
from sparsemme.equations.matrix_free import RowProduct, add_rows, node_blocks, times_blocks
from sparsemme.equations.system import Design, System
from sparsemme.linalg import conjugate, team
from sparsemme.linalg.dense import inverses
from sparsemme.linalg.factor import Factor
from sparsemme.linalg.machine import in_parallel, spans, thread_count

LANES = 8  # right-hand sides that share a pass
MOST_ROUNDS = 20_000


class Iterative(System):
    """The preconditioner inverts a block for each random node, and the fixed block as a whole.

    Its own vectors have an equation a row and a right-hand side a column.
    """

    name = "iterative"

    def __init__(self, design: Design, precision: Columns | None, unit: Ints | None) -> None:
        super().__init__(design, precision)
        self.team, self.cost = team.current.get(), np.inf
        self.converged = True
        self._rows, self._blocks = RowProduct(design, unit, self.team), list[Floats]()
        fixed = design.parts[len(design.priors) :]
        self._fixed = Direct(Sketch(Design(fixed, []), precision, Factor)) if fixed else None
        self._strips = [
            (term, low, strip)
            for term, prior in enumerate(design.priors)
            if prior.sparse is not None
            for low, strip in _strips(prior.sparse, *self.team.share(prior.size))
        ]

    def update(self, roots: list[Floats]) -> None:
        design, self.roots = self.design, roots
        if not self._formed:
            blocks_of = partial(node_blocks, precision=self.precision)
            self._blocks = in_parallel(blocks_of, design.parts[: len(roots)], design.rows)
            if self._fixed is not None:
                self._fixed.weigh(self.precision)
                self._fixed.update([])
                self._fixed.release()
            self._formed = True
        self._inverses = [
            inverses(
                (blocks * root**2 if len(root) == 1 else root.T @ blocks @ root)
                + prior.diagonal()[:, None, None] * np.eye(len(root))
            )
            for blocks, root, prior in zip(self._blocks, roots, design.priors, strict=True)
        ]
        self.holds = "factor"

    def _by_node(self, x: Floats, term: int) -> Floats:
        """A view of one term's equations, with axes (node, coefficient, side)."""
        low, high = self.design.offsets[term : term + 2]
        return x[low:high].reshape(self.design.parts[term].nodes, -1, x.shape[1])

    def _by_level(self, x: Floats, term: int) -> Floats:
        """The same view with a row a level, as K^-1 takes it."""
        return self._by_node(x, term).reshape(self.design.parts[term].nodes, -1)

    def _blockwise(self, matrices: list[Floats], x: Floats, out: Floats) -> None:
        """Each random node's coefficients times its matrix, or times its term's."""
        lanes = (0,) * x.shape[1]

        def run(job: tuple[int, tuple[int, int]]) -> None:
            term, span = job
            blocks = np.ascontiguousarray(matrices[term]).reshape(-1, *matrices[term].shape[-2:])
            work = np.empty((blocks.shape[1], len(lanes)))
            given, result = self._by_node(x, term), self._by_node(out, term)
            times_blocks(blocks, given, result, lanes, work, *span)

        jobs = [
            (term, span)
            for term in range(len(matrices))
            for span in spans(self.design.parts[term].nodes, thread_count())
        ]
        in_parallel(run, jobs, x.size)

    def _times(self, v: Floats, out: Floats, x: Floats) -> None:
        """out = C v. Each rank adds its rows of W and of the sparse K^-1."""
        fixed = slice(self.design.random_size, None)
        self._blockwise(self.roots, v, x)
        x[fixed] = v[fixed]
        self._rows(self.precision, x, out)
        self._blockwise([root.T for root in self.roots], out, out)

        def add_strip(job: tuple[int, int, tuple[Ints, Ints, Floats]]) -> None:
            term, low, strip = job
            given, result = self._by_level(v, term), self._by_level(out, term)
            add_rows(strip, given, result[low:], (0,) * v.shape[1])

        in_parallel(add_strip, self._strips, v.size)
        if self.team.rank == 0:
            for term, prior in enumerate(self.design.priors):
                prior.add_rest(self._by_level(v, term), self._by_level(out, term))
        self.team.add_up(out)

    def _precondition(self, r: Floats, out: Floats) -> None:
        self._blockwise(self._inverses, r, out)
        if self._fixed is not None:
            out[self.design.random_size :] = self._fixed.solve(r[self.design.random_size :].T).T

    def iterate(
        self, sides: Floats, tolerance: float | Floats, start: Floats | None = None
    ) -> Floats:
        """C^-1 b for each row b, with no entry further off than the tolerance."""
        result = np.zeros(sides.shape) if start is None else start.copy()
        tolerances = np.broadcast_to(tolerance, len(sides))
        for mine, b, x in self._lanes(sides, result):
            limit = np.append(tolerances[mine], np.ones(LANES))[: b.shape[1]]
            matrix = partial(self._times, x=np.empty(b.shape))
            outcome = conjugate.solve(matrix, self._precondition, b, x, limit, MOST_ROUNDS)
            self.rounds += outcome.rounds
            self.converged &= outcome.converged
            result[mine] = x.T[: mine.stop - mine.start]
        return result

    def _lanes(self, *arrays: Floats) -> Iterator[tuple[Any, ...]]:
        """The arrays' rows as columns, one or LANES at a time, padded with zeros."""
        count = len(arrays[0])
        step = LANES if count > 2 and self.design.size < 5e6 else 1
        for low in range(0, count, step):
            mine = slice(low, min(low + step, count))
            padding = ((0, 0), (0, low + step - mine.stop))
            yield mine, *(np.ascontiguousarray(np.pad(own[mine].T, padding)) for own in arrays)

    def _relative(self, sides: Floats, share: float) -> Floats:
        """A tolerance for each side, as a share of its first approximation."""
        first = np.empty(sides.shape[::-1])
        self._precondition(np.ascontiguousarray(sides.T), first)
        return np.asarray(share * np.abs(first).max(axis=0))

    def solve(self, sides: Floats) -> Floats:
        return self.iterate(sides, self._relative(sides, 1e-6))

    def quadratic(self, sides: Floats) -> Floats:
        """Its error is the square of the solutions', so rough ones will do."""
        found = sides @ self.iterate(sides, self._relative(sides, 5e-2)).T
        return np.asarray((found + found.T) / 2)

    def cross_product(self, x: Floats) -> Floats:
        """W' R^-1 W x for each row x."""
        result = np.empty(x.shape)
        for mine, given in self._lanes(x):
            self._rows(self.precision, given, out := np.empty(given.shape))
            self.team.add_up(out)
            result[mine] = out.T[: mine.stop - mine.start]
        return result

    def add_cross_product(self, term: int, x: Floats, out: Floats) -> None:
        low, high = self.design.offsets[term : term + 2]
        out += self.cross_product(np.pad(x, ((0, 0), (low, self.design.size - high))))


def _strips(matrix: Sparse, low: int, high: int) -> list[tuple[int, tuple[Ints, Ints, Floats]]]:
    """Some rows of a compressed matrix, cut up for the threads without copying."""
    start, columns = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False)
    pieces = spans(high - low, 4 * thread_count())
    return [(low + a, (start[low + a : low + b + 1], columns, matrix.data)) for a, b in pieces]
