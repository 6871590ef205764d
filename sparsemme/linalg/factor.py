"""A sparse Cholesky factor that is analysed once and refactored in place."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse

from sparsemme.arrays import Flags, Floats, Ints, Sparse
from sparsemme.errors import NotPositiveDefiniteError
from sparsemme.linalg import supernodal
from sparsemme.linalg.dense import log_product
from sparsemme.linalg.graph import Graph, Tree, graph_of, group_by, inverse_permutation
from sparsemme.linalg.machine import in_parallel, spans, thread_count, wide
from sparsemme.linalg.ordering import best_tree
from sparsemme.linalg.symbolic import SCATTER_COST, analyse, read_quadratics

WORTH_SHARING = 1e7  # cost, in dense flops, of a level of the tree that threads should share
PANEL_OVERHEAD = 1500.0
CACHED = 1500  # columns of a dense end that stay in the cache
STRIP = 256  # columns


class Stage(NamedTuple):
    """Batches of panels that may run side by side; or one batch whose BLAS should be shared."""

    batches: list[Ints]
    cost: float
    dominated: bool


class Factor:
    """Storage that holds in turn a matrix C, its factor L, and the selected inverse of C.

    Right-hand sides are the rows of a 2-D array, in the caller's numbering of the equations.
    """

    name = "direct"

    def __init__(self, graph: Graph, tree: Tree) -> None:
        self.analysis = analyse(graph, tree)
        panels, links = self.analysis.panels, self.analysis.links
        self.values = np.zeros(panels.start[-1])
        self.column = inverse_permutation(self.analysis.equation)
        self.diagonal = self.analysis.diagonal[self.column]
        w, r = panels.first[1:] - panels.first[:-1], panels.row_start[1:] - panels.row_start[:-1]
        self._tallest = int((w + r).max(initial=0))
        self._multipliers = w * r
        self.cost = self.analysis.flops + PANEL_OVERHEAD * len(w)
        if self.cost < WORTH_SHARING:
            self._up = self._down = [Stage([np.arange(len(w), dtype=np.int32)], 0.0, False)]
            return
        own = w * w * (w / 3 + r) + PANEL_OVERHEAD
        rows = (w + r)[links.source] - links.skip
        updates = rows * np.minimum(rows, w[links.target]) * (w[links.source] + SCATTER_COST)
        self._up = self._stages(own + np.bincount(links.target, updates, len(w)))
        self._down = self._stages(2 * (own + r * r * (w + SCATTER_COST)))

    @staticmethod
    def order(graph: Graph, stage: Ints, last: Flags) -> Tree:
        return best_tree(graph, stage, last)

    def _stages(self, cost: Floats) -> list[Stage]:
        """The levels of the tree, with runs of cheap ones joined and costly ones cut up."""
        level = self.analysis.level
        start, members = group_by(level, level.max() + 1)
        totals, stages, done = np.bincount(level, cost), [], 0
        for index in np.flatnonzero(totals > WORTH_SHARING):
            stages.append(Stage([members[done : start[index]]], 0.0, False))
            mine, done = members[start[index] : start[index + 1]], start[index + 1]
            dominated = bool(cost[mine].max() > 0.6 * totals[index])
            piece = cost[mine].cumsum() // (totals[index] / max(8, 4 * thread_count()))
            batches = [mine] if dominated else np.split(mine, np.flatnonzero(np.diff(piece)) + 1)
            stages.append(Stage(batches, totals[index], dominated))
        stages.append(Stage([members[done:]], 0.0, False))
        return [stage for stage in stages if len(stage.batches[0])]

    def clear(self) -> None:
        size = len(self.values)
        pieces = spans(size, thread_count() if size > 1e6 else 1)
        in_parallel(lambda span: self.values[span[0] : span[1]].fill(0.0), pieces, size)

    def factorise(self) -> None:
        """Replace C by L."""
        for batches, cost, dominated in self._up:
            if dominated:
                step = 4 * thread_count()
                shares = [(first, step, False) for first in range(step)]
                in_parallel(partial(self._factor, batches[0]), shares, cost)
                wide(partial(self._factor, batches[0], (0, 0, True)), cost)
            else:
                in_parallel(partial(self._factor, share=(0, 1, True)), batches, cost)

    def _factor(self, todo: Ints, share: tuple[int, int, bool]) -> None:
        work, info = np.empty(self._tallest * supernodal.TILE), np.zeros(1, np.int32)
        panels, links = self.analysis.panels, self.analysis.links
        bad = supernodal.factor_panels(panels, links, self.values, todo, share, work, info)
        if bad >= 0:
            raise NotPositiveDefiniteError(int(self.analysis.equation[bad]))

    def log_determinant(self, equations: slice = slice(None)) -> float:
        """log|C|, or the share of some of its equations."""
        return 2.0 * log_product(self.values.take(self.diagonal[equations]))

    def invert(self) -> None:
        """Replace L by the entries of C^-1 on its pattern."""
        for batches, cost, dominated in reversed(self._down):
            if dominated:
                wide(partial(self._invert, False, batches[0]), cost)
            else:
                in_parallel(partial(self._invert, cost > 0), batches, cost)

    def _invert(self, independent: bool, todo: Ints) -> None:
        """Where the panels read a dense end too large for the cache, they share its strips."""
        panels, links = self.analysis.panels, self.analysis.links
        room, end, size = self._multipliers[todo], *panels.first[-2:]
        cuts, multipliers = np.array([0, size]), room.max()
        if independent and size - end > CACHED and room.sum() * STRIP > len(todo) * (size - end):
            cuts, multipliers = np.r_[0, end + STRIP : size : STRIP, size], room.sum()
        work = np.empty(multipliers), np.empty(self._tallest * supernodal.TILE)
        info = np.zeros(1, np.int32)
        supernodal.invert_panels(panels, links, self.values, todo[::-1].copy(), cuts, work, info)

    def half_solve(self, sides: Floats) -> Floats:
        """Rows L^-1 b, in the factor's order: their inner products are b' C^-1 b."""
        return self._sweep(sides.take(self.analysis.equation, axis=1), supernodal.forward)

    def solve(self, sides: Floats) -> Floats:
        """Rows C^-1 b."""
        return self.back_solve(self.half_solve(sides))

    def back_solve(self, halves: Floats) -> Floats:
        """Rows L^-T z, in the caller's order. It overwrites z."""
        return self._sweep(halves, supernodal.backward).take(self.column, axis=1)

    def _sweep(self, x: Floats, routine: Callable[..., None]) -> Floats:
        def run(span: tuple[int, int]) -> None:
            work = np.empty(self._tallest * (span[1] - span[0]))
            routine(self.analysis.panels, self.values, x[span[0] : span[1]], work)

        size = len(self.values) * len(x) / 8
        in_parallel(run, spans(len(x), thread_count() if size > 1e5 else 1), size)
        return x

    def quadratics(self, sides: Sparse) -> Floats:
        """b' C^-1 b for each sparse row b, from the selected inverse; NaN if it lacks an entry."""
        result, start = np.empty(sides.shape[0]), sides.indptr.astype(np.int64)
        rows = (start, self.column[sides.indices], sides.data.astype(float))
        read_quadratics(self.analysis.panels, self.analysis.owner, self.values, rows, result)
        return result

    def pattern(self) -> tuple[Ints, Ints, Ints]:
        """The stored lower triangle by columns: column starts, rows, and places in `values`."""
        first, _, row_start, rows = self.analysis.panels
        owner, columns = self.analysis.owner, np.arange(first[-1])
        inside = first[owner + 1] - columns
        counts = inside + np.diff(row_start)[owner]
        start = np.concatenate([[0], counts.cumsum()])
        depth = np.arange(start[-1]) - start[:-1].repeat(counts)
        row, under = columns.repeat(counts) + depth, depth >= inside.repeat(counts)
        row[under] = rows[((row_start[owner] - inside).repeat(counts) + depth)[under]]
        return start, row, self.analysis.diagonal.repeat(counts) + depth


class SparseCholesky:
    """The factor of one symmetric scipy matrix, optionally with a shifted diagonal."""

    def __init__(self, matrix: Sparse, kind: type[Factor] = Factor) -> None:
        lower = scipy.sparse.tril(scipy.sparse.csr_array(matrix), format="coo")
        size = matrix.shape[0]
        graph = graph_of(np.ones(size, np.int32), lower.row, lower.col)
        self.factor = kind(graph, kind.order(graph, np.zeros(size, int), np.zeros(size, bool)))
        self._index = self.factor.analysis.locate(lower.row, lower.col, (1, 1)).ravel()
        self._entries = lower.data

    def factorise(self, shift: float | Floats = 0.0) -> Floats:
        """Factor the matrix plus diag(shift), and return the squared pivots."""
        values = self.factor.values
        self.factor.clear()
        values[self._index] = self._entries
        values[self.factor.diagonal] += shift
        self.factor.factorise()
        return values[self.factor.diagonal] ** 2

    def lower(self) -> Sparse:
        """L, with its rows in the matrix's own order."""
        start, rows, places = self.factor.pattern()
        entries = (self.factor.values[places], self.factor.analysis.equation[rows], start)
        return scipy.sparse.csc_array(entries, shape=(len(start) - 1,) * 2)
