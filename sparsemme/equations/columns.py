"""Columns of W = [Z X] that share a node width, and their products and cross-products."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from sparsemme.arrays import Floats, Ints, Sparse
from sparsemme.linalg.dense import inner
from sparsemme.linalg.graph import group_by
from sparsemme.linalg.jit import at, helper, kernel, prefetch, short_loops
from sparsemme.linalg.machine import WORTH_A_THREAD, in_parallel, spans, thread_count

AHEAD = 16  # slots between asking for a row from memory and using it
LONG = 8  # a width at which vector instructions pay


class Columns(NamedTuple):
    """Row i holds the slots start[i]..start[i + 1]; a slot puts k values on one node."""

    start: Ints  # int64
    node: Ints  # int32
    values: Floats  # slots by k
    nodes: int

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    @property
    def rows(self) -> int:
        return len(self.start) - 1

    @property
    def dense(self) -> bool:
        """Whether `values` is simply the matrix, which BLAS can take."""
        return self.nodes == 1 and len(self.node) == self.rows and self.width > 1

    def row_of_slot(self) -> Ints:
        return np.arange(self.rows, dtype=np.int32).repeat(self.start[1:] - self.start[:-1])

    def transposed(self) -> Columns:
        """The same slots listed by node, each naming its row."""
        start, slots = group_by(self.node, self.nodes)
        values = self.values if self.nodes == 1 else self.values.take(slots, axis=0)
        one_each = len(slots) == self.rows and (self.start[1:] > self.start[:-1]).all()
        rows = slots if one_each else self.row_of_slot().take(slots)
        return Columns(start, rows, values, self.rows)

    def to_sparse(self) -> Sparse:
        blocks = (self.values[:, None, :], self.node, self.start)
        return scipy.sparse.bsr_array(blocks, shape=(self.rows, self.nodes * self.width)).tocsr()


def columns_of(matrix: Sparse) -> Columns:
    """A scipy matrix with a node for each column."""
    matrix = scipy.sparse.csr_array(matrix)
    start, node = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False)
    return Columns(start, node, matrix.data.astype(float, copy=False)[:, None], matrix.shape[1])


class Pattern(NamedTuple):
    """The pairs of nodes that share a row: node a meets tails[start[a]:start[a + 1]]."""

    start: Ints
    tails: Ints

    def heads(self) -> Ints:
        counts = self.start[1:] - self.start[:-1]
        return np.arange(len(counts), dtype=np.int32).repeat(counts)


def _shares(start: Ints) -> list[tuple[int, int]]:
    """Ranges of rows with about equally many slots, one for each thread that is worth having."""
    if start[-1] < WORTH_A_THREAD:
        return [(0, len(start) - 1)]
    cuts = start.searchsorted([low for low, _ in spans(int(start[-1]), thread_count())[1:]])
    return list(zip([0, *cuts.tolist()], [*cuts.tolist(), len(start) - 1], strict=True))


def add_product(columns: Columns, x: Floats, offset: int, out: Floats) -> None:
    """out[s] += W x[s, offset:] for each row s of x."""
    if columns.dense:
        out += x[:, offset : offset + columns.width] @ columns.values.T
        return
    shares = _shares(columns.start)
    in_parallel(lambda rows: _product(columns, x, offset, out, *rows), shares, len(columns.node))


def set_transposed_product(columns: Columns, z: Floats, out: Floats, offset: int) -> None:
    """out[s, offset:] = W' z[s] for each row s of z."""
    mine = out[:, offset : offset + columns.nodes * columns.width]
    mine[...] = inner(z.T, columns.values) if columns.dense else 0.0
    if not columns.dense:
        z = np.ascontiguousarray(z)
        in_parallel(
            lambda side: _scatter(columns, z[side], out[side], offset), range(len(z)), z.size
        )


@kernel
def _product(columns: Columns, x: Floats, offset: int, out: Floats, low: int, high: int) -> None:
    start, node, values = at(columns.start, 0), at(columns.node, 0), at(columns.values, 0)
    k = columns.values.shape[1]
    for side in range(len(x)):
        mine, result = at(x, side * x.shape[1] + offset), at(out, side * out.shape[1])
        for c in range(k):
            for i in range(low, high):
                total, e = 0.0, start[i]
                while e < start[i + 1]:
                    total += values[e * k + c] * mine[node[e] * k + c]
                    e += 1
                result[i] += total


@kernel
def _scatter(columns: Columns, z: Floats, out: Floats, offset: int) -> None:
    start, node, values = at(columns.start, 0), at(columns.node, 0), at(columns.values, 0)
    k, result = columns.values.shape[1], at(out, offset)
    for c in range(k):
        for i in range(len(z)):
            e = start[i]
            while e < start[i + 1]:
                result[node[e] * k + c] += values[e * k + c] * z[i]
                e += 1


def pattern_of(left: Columns, right: Columns) -> Pattern:
    """The pattern of A'B, given A listed by node and B by row."""
    if right.nodes == 1:
        return Pattern(np.arange(left.rows + 1), np.zeros(left.rows, np.int32))
    start, seen = np.zeros(left.rows + 1, np.int64), np.zeros(right.nodes, np.int32)
    tails, done = np.empty(len(left.node) + right.nodes + 1, np.int32), 0
    while (done := _pattern(left, right, seen, start, tails, done)) < left.rows:
        tails = np.concatenate([tails, np.empty_like(tails)])
    if start[-1] == left.rows * right.nodes:  # a full pattern is in order, as a dense matrix is
        return Pattern(start, np.tile(np.arange(right.nodes, dtype=np.int32), left.rows))
    return Pattern(start, tails[: start[-1]].copy())


@helper
def _ask_ahead(row: Any, e: int, last: int, begin: Any, node: Any) -> int:
    """Start fetching the rows that later slots name. Returns the first slot of the nearer one."""
    prefetch(at(begin, row[min(e + 2 * AHEAD, last)]))
    soon = begin[row[min(e + AHEAD, last)]]
    prefetch(at(node, soon))
    return int(soon)


@helper
def _add_multiple(target: Any, x: float, source: Any, size: int) -> None:
    for j in range(size):
        target[j] += x * source[j]


@kernel
def _pattern(left: Columns, right: Columns, seen: Ints, start: Ints, tails: Ints, done: int) -> int:
    """Go on from node `done` while `tails` has room, and return the node reached."""
    row, begin, node = at(left.node, 0), at(right.start, 0), at(right.node, 0)
    mark, out, used = at(seen, 0), at(tails, 0), start[done]
    short_loops()
    for a in range(done, len(start) - 1):
        if used + right.nodes >= len(tails):
            return a
        for e in range(left.start[a], left.start[a + 1]):
            _ask_ahead(row, e, len(left.node) - 1, begin, node)
            for f in range(begin[row[e]], begin[row[e] + 1]):
                out[used] = node[f]
                used += mark[node[f]] != a + 1
                mark[node[f]] = a + 1
        start[a + 1] = used
    return len(start) - 1


def cross(left: Columns, right: Columns, pattern: Pattern) -> Floats:
    """blocks[i, e, j] of A'B on its pattern, given A listed by node and B by row."""
    if right.dense and left.rows == 1 and len(left.node) == right.rows:
        return inner(left.values, right.values)[:, None, :]
    blocks = np.zeros((left.width, len(pattern.tails), right.width))

    def run(span: tuple[int, int]) -> None:
        _cross(left, right, pattern, np.empty(right.nodes, np.int64), blocks, *span)

    in_parallel(run, _shares(left.start), len(left.node))
    return blocks


@kernel
def _cross(
    left: Columns,
    right: Columns,
    pattern: Pattern,
    block_of: Ints,
    blocks: Floats,
    low: int,
    high: int,
) -> None:
    ka, count, kb = blocks.shape
    row, begin, node = at(left.node, 0), at(right.start, 0), at(right.node, 0)
    where = at(block_of, 0)
    short_loops()
    for a in range(low, high):
        for block in range(pattern.start[a], pattern.start[a + 1]):
            where[pattern.tails[block]] = block
        for e in range(left.start[a], left.start[a + 1]):
            soon = _ask_ahead(row, e, len(left.node) - 1, begin, node)
            prefetch(at(right.values, soon * kb))
            mine = at(left.values, e * ka)
            for f in range(begin[row[e]], begin[row[e] + 1]):
                other, out = at(right.values, f * kb), at(blocks, where[node[f]] * kb)
                for i in range(ka):
                    x, line = mine[i], at(out, i * count * kb)
                    if kb < LONG:
                        for j in range(kb):
                            line[j] += x * other[j]
                    elif x != 0.0:
                        _add_multiple(line, x, other, kb)


def times_dense(start: Ints, column: Ints, entries: Floats, matrix: Floats) -> Floats:
    """A matrix in compressed rows times a dense one."""
    size = len(matrix)
    left = Columns(start, column, entries[:, None], size)
    right = Columns(np.arange(size + 1), np.zeros(size, np.int32), np.ascontiguousarray(matrix), 1)
    return np.asarray(cross(left, right, pattern_of(left, right))[0])


def cross_adjoint(
    left: Columns, right: Columns, pattern: Pattern, blocks: Floats, out: Floats, to_left: bool
) -> None:
    """Add to `out` the derivative of sum(blocks * cross(left, right)) by one side's values."""
    if right.dense and left.rows == 1 and len(left.node) == right.rows and not to_left:
        out += left.values @ blocks[:, 0, :]
    else:
        _cross_adjoint(left, right, pattern, np.empty(right.nodes, np.int64), blocks, out, to_left)


@kernel
def _cross_adjoint(
    left: Columns,
    right: Columns,
    pattern: Pattern,
    where: Ints,
    blocks: Floats,
    out: Floats,
    to_left: bool,
) -> None:
    ka, count, kb = blocks.shape
    row, begin, node = at(left.node, 0), at(right.start, 0), at(right.node, 0)
    for a in range(len(left.start) - 1):
        for block in range(pattern.start[a], pattern.start[a + 1]):
            where[pattern.tails[block]] = block
        for e in range(left.start[a], left.start[a + 1]):
            mine = at(left.values, e * ka)
            for f in range(begin[row[e]], begin[row[e] + 1]):
                for i in range(ka):
                    line = at(blocks, (i * count + where[node[f]]) * kb)
                    if to_left:
                        total, other = 0.0, at(right.values, f * kb)
                        for j in range(kb):
                            total += line[j] * other[j]
                        at(out, e * ka)[i] += total
                    elif mine[i] != 0.0:
                        x, result = mine[i], at(out, f * kb)
                        for j in range(kb):
                            result[j] += x * line[j]


@kernel
def add_block_product(
    blocks: Floats, heads: Ints, tails: Ints, x: Floats, out: Floats, offset: int, flip: bool
) -> None:
    """out[s, offset:] += M x[s], or M' x[s] if `flip`, for the matrix M with these blocks."""
    ka, count, kb = blocks.shape
    head, tail = at(heads, 0), at(tails, 0)
    for side in range(len(x)):
        given, result = at(x, side * x.shape[1]), at(out, side * out.shape[1] + offset)
        for i in range(ka):
            for j in range(kb):
                entry = at(blocks, i * count * kb + j)
                if flip:
                    for e in range(count):
                        result[tail[e] * kb + j] += entry[e * kb] * given[head[e] * ka + i]
                else:
                    for e in range(count):
                        result[head[e] * ka + i] += entry[e * kb] * given[tail[e] * kb + j]
