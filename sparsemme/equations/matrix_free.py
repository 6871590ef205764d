"""W' R^-1 W x in one pass over the rows, with the right-hand sides side by side in memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sparsemme.arrays import Floats, Ints
from sparsemme.equations.columns import Columns
from sparsemme.equations.system import Design
from sparsemme.linalg.graph import group_by, inverse_permutation
from sparsemme.linalg.jit import add_scaled, at, kernel, prefetch, set_scaled
from sparsemme.linalg.machine import WORTH_A_THREAD, in_parallel, spans, thread_count
from sparsemme.linalg.team import Team

RUN = 256  # rows that are multiplied, weighted and scattered while they are in the cache
AHEAD = 48  # entries between asking for a place in memory and using it


class Rows(NamedTuple):
    """A rank's rows of W, compressed. Runs end at `cuts`, and never divide a unit."""

    start: Ints
    column: Ints
    values: Floats
    order: Ints  # the row of the problem that each one is
    place: Ints  # the reverse, counting from this rank's first
    cuts: Ints


def _arranged(design: Design, unit: Ints | None) -> tuple[Ints, Ints]:
    """An order of the rows that walks through the largest part, and where its runs start."""
    largest = max(design.parts, key=lambda part: part.nodes * part.width)
    node = largest.node.take(largest.start[:-1], mode="clip")
    cuts = np.arange(0, design.rows, RUN)
    if unit is None:
        return group_by(node, largest.nodes)[1], cuts
    start, order = group_by(unit, unit.max() + 1)
    shared = node[order.take(start[:-1], mode="clip")].repeat(np.diff(start))
    order = order[group_by(shared, largest.nodes)[1]]
    firsts = np.flatnonzero(np.diff(unit[order], prepend=-1))
    return order, np.unique(firsts[firsts.searchsorted(cuts, "right") - 1])


class RowProduct:
    def __init__(self, design: Design, unit: Ints | None, team: Team) -> None:
        order, cuts = _arranged(design, unit)
        low, high = team.share(len(cuts))
        cuts = np.append(cuts, design.rows)[low : high + 1]
        place = (order[:0] if unit is None else inverse_permutation(order)) - np.int32(cuts[0])
        order, cuts = order[cuts[0] : cuts[-1]], cuts - cuts[0]

        def fill(cursor: Ints, column: Ints, values: Floats) -> None:
            def run(span: tuple[int, int]) -> None:
                for part, offset in zip(design.parts, design.offsets, strict=False):
                    _append(part, offset, order, (cursor, column, values), *span)

            in_parallel(run, spans(len(order), 8), len(order))

        start = np.zeros(len(order) + 1, np.int64)
        fill(start[1:], np.empty(0, np.int32), np.empty(0))
        start.cumsum(out=start)
        column, values = np.empty(start[-1], np.int32), np.empty(start[-1])
        fill(start[:-1].copy(), column, values)
        self.rows = Rows(start, column, values, order, place, cuts)
        self._longest = int(np.diff(cuts).max(initial=0))
        self._spare: Floats = np.empty(0)

    def __call__(self, precision: Columns | None, x: Floats, out: Floats) -> None:
        """out = this rank's share of the product. Each further thread adds into a copy."""
        runs, lanes = len(self.rows.cuts) - 1, (0,) * x.shape[1]
        threads = min(thread_count(), 1 + len(self.rows.values) // max(WORTH_A_THREAD, 2 * len(x)))
        if self._spare.shape != (threads - 1, *x.shape):
            self._spare = np.empty((threads - 1, *x.shape))

        def run(thread: int) -> None:
            mine = self._spare[thread - 1] if thread else out
            mine.fill(0.0)
            low, high = runs * thread // threads, runs * (thread + 1) // threads
            work = np.empty((self._longest + 1, len(lanes)))
            _product(self.rows, precision or NO_COLUMNS, x, mine, lanes, work, low, high)

        in_parallel(run, range(threads), len(self.rows.values))

        def gather(span: tuple[int, int]) -> None:
            for spare in self._spare:
                out[span[0] : span[1]] += spare[span[0] : span[1]]

        in_parallel(gather, spans(len(out), threads), out.size)


NO_COLUMNS = Columns(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros((0, 1)), 0)  # for R = I


@kernel
def _append(
    part: Columns, offset: int, order: Ints, rows: tuple[Ints, Ints, Floats], low: int, high: int
) -> None:
    """Move each row's cursor past this part's entries, writing them if there is room to."""
    cursor, column, values = rows
    k = part.values.shape[1]
    for i in range(low, high):
        prefetch(at(part.start, order[min(i + AHEAD, high - 1)]))
        soon = part.start[order[min(i + AHEAD // 2, high - 1)]]
        prefetch(at(part.node, soon))
        prefetch(at(part.values, soon * k))
        for e in range(part.start[order[i]], part.start[order[i] + 1]):
            for c in range(k):
                if abs(part.values[e, c]) > 1e-15:
                    if len(column):
                        column[cursor[i]] = offset + part.node[e] * k + c
                        values[cursor[i]] = part.values[e, c]
                    cursor[i] += 1


@kernel
def _product(
    rows: Rows,
    precision: Columns,
    x: Floats,
    out: Floats,
    lanes: tuple[int, ...],
    work: Floats,
    low: int,
    high: int,
) -> None:
    start, column, values, n = at(rows.start, 0), at(rows.column, 0), at(rows.values, 0), len(lanes)
    given, result, weighted = at(x, 0), at(out, 0), at(work, (len(work) - 1) * n)
    for run in range(low, high):
        first, last = rows.cuts[run], rows.cuts[run + 1]
        if n == 1 and not precision.nodes:  # a row's sum can stay in a register
            for i in range(first, last):
                total, e, end = 0.0, start[i], start[i + 1]
                while e < end:
                    total += values[e] * given[column[e]]
                    e += 1
                while e > start[i]:
                    e -= 1
                    result[column[e]] += values[e] * total
            continue
        for c in range((last - first) * n):
            at(work, 0)[c] = 0.0
        for i in range(first, last):
            z, e, end = at(work, (i - first) * n), start[i], start[i + 1]
            while e < end:
                add_scaled(z, values[e], at(given, column[e] * n), lanes)
                e += 1
        for i in range(first, last):
            z, e, end = at(work, (i - first) * n), start[i], start[i + 1]
            if precision.nodes:
                z = weighted
                for lane in range(n):
                    z[lane] = 0.0
                for f in range(precision.start[rows.order[i]], precision.start[rows.order[i] + 1]):
                    other = at(work, (rows.place[precision.node[f]] - first) * n)
                    add_scaled(z, precision.values[f, 0], other, lanes)
            while e < end:
                add_scaled(at(result, column[e] * n), values[e], z, lanes)
                e += 1


@kernel
def add_rows(
    rows: tuple[Ints, Ints, Floats], x: Floats, out: Floats, lanes: tuple[int, ...]
) -> None:
    """out += A x for compressed rows of A. x has len(lanes) columns for each coefficient."""
    start, column, values, width = at(rows[0], 0), at(rows[1], 0), at(rows[2], 0), x.shape[1]
    last = len(rows[1]) - 1
    for i in range(len(rows[0]) - 1):
        for c in range(0, width, len(lanes)):
            result, given, total, e = at(out, i * width + c), at(x, c), 0.0, start[i]
            while e < start[i + 1]:
                prefetch(at(given, column[min(e + AHEAD, last)] * width))
                if len(lanes) == 1:  # one sum can stay in a register
                    total += values[e] * given[column[e] * width]
                else:
                    add_scaled(result, values[e], at(given, column[e] * width), lanes)
                e += 1
            result[0] += total


@kernel
def times_blocks(
    blocks: Floats,
    x: Floats,
    out: Floats,
    lanes: tuple[int, ...],
    work: Floats,
    low: int,
    high: int,
) -> None:
    """out[node] = blocks[node] x[node], or with the one block there is. out may be x."""
    k, n, step = blocks.shape[1], len(lanes), int(len(blocks) > 1)
    given, result, entries, sums = at(x, 0), at(out, 0), at(blocks, 0), at(work, 0)
    for node in range(low, high if k == 1 else low):
        set_scaled(at(result, node * n), entries[node * step], at(given, node * n), lanes)
    for node in range(low, high if k > 1 else low):
        for i in range(k):
            row, total = at(entries, (node * step * k + i) * k), at(sums, i * n)
            set_scaled(total, row[0], at(given, node * k * n), lanes)
            for j in range(1, k):
                add_scaled(total, row[j], at(given, (node * k + j) * n), lanes)
        for i in range(k):
            set_scaled(at(result, (node * k + i) * n), 1.0, at(sums, i * n), lanes)


def node_blocks(part: Columns, precision: Columns | None) -> Floats:
    """The diagonal block of W' R^-1 W for each node of a part."""
    blocks = np.zeros((part.nodes, part.width, part.width))
    _node_blocks(part, precision or NO_COLUMNS, blocks)
    return blocks


@kernel
def _node_blocks(part: Columns, precision: Columns, blocks: Floats) -> None:
    k = part.values.shape[1]
    for i in range(len(part.start) - 1):
        low, high = (precision.start[i], precision.start[i + 1]) if precision.nodes else (0, 1)
        for link in range(low, high):
            j = precision.node[link] if precision.nodes else i
            weight = precision.values[link, 0] if precision.nodes else 1.0
            for e in range(part.start[i], part.start[i + 1]):
                for f in range(part.start[j], part.start[j + 1]):
                    for a in range(k if part.node[e] == part.node[f] else 0):
                        left = weight * part.values[e, a]
                        for b in range(k):
                            blocks[part.node[e], a, b] += left * part.values[f, b]
