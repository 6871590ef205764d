"""Where each entry of a supernodal Cholesky factor is stored, and which entries update it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparsemme.arrays import Floats, Ints
from sparsemme.linalg.graph import Graph, Tree, group_by, inverse_permutation
from sparsemme.linalg.jit import at, helper, kernel, short_loops
from sparsemme.linalg.machine import reserve

SCATTER_COST = 12.0  # dense flops that take as long as one scattered update


class Panels(NamedTuple):
    """Supernode s is a column-major panel at start[s], for columns first[s]..first[s + 1].

    Its rows are its own columns and then rows[row_start[s]:row_start[s + 1]].
    """

    first: Ints
    start: Ints
    row_start: Ints
    rows: Ints


class Links(NamedTuple):
    """Link e carries the rows of panel source[e], from row skip[e] on, into panel target[e].

    relative[offset[e]:] are their row numbers in the target. The links that leave s are
    leaving[s]..leaving[s + 1], and those that reach it are arrivals[arriving[s]:arriving[s + 1]].
    """

    source: Ints
    target: Ints
    skip: Ints
    offset: Ints
    relative: Ints
    leaving: Ints
    arriving: Ints
    arrivals: Ints


@dataclass(frozen=True)
class Analysis:
    panels: Panels
    links: Links
    column: Ints  # by node: the factor's column for its first equation
    owner: Ints  # by column: its supernode
    equation: Ints  # by column: the equation in the caller's numbering
    diagonal: Ints  # by column: where its pivot is stored
    level: Ints  # by supernode: its height in the tree; equal heights are independent
    flops: float

    def locate(self, heads: Ints, tails: Ints, shape: tuple[int, int]) -> Ints:
        """index[i, e, j]: where equation i of node heads[e] meets equation j of tails[e]."""
        index = np.empty((shape[0], len(heads), shape[1]), np.int64)
        _locate(self.panels, self.owner, self.column[heads], self.column[tails], index)
        return index


def forecast(tree: Tree) -> float:
    """Bytes for the factor and its indices. The widest panel is stored as a full square."""
    return 10.0 * tree.entries + 4.0 * float(tree.below.max(initial=0)) ** 2


def analyse(graph: Graph, tree: Tree) -> Analysis:
    """Lay out the factor of a matrix with this graph, eliminated in this tree's order."""
    what = (
        f"the Cholesky factor of {int(tree.width.sum()):,} equations ({tree.entries:.3g} entries)"
    )
    reserve(forecast(tree), what)
    group, parent, width, below, level = _amalgamate(tree.parent, tree.width, tree.below)
    steps = group_by(group, len(width))[1]
    order, widths = tree.order[steps], tree.width[steps]
    first, row_start, start = _offsets(width), _offsets(below), _offsets(width * (width + below))
    column = _offsets(widths)[inverse_permutation(order)]
    owner = np.arange(len(width), dtype=np.int32).repeat(width)
    panels = Panels(first, start, row_start, np.empty(row_start[-1], np.int32))
    counts, entries = _fill_rows(graph, order, column, owner, parent, panels)
    reserve(8.0 * start[-1] + 4.0 * (entries + row_start[-1]), what)

    leaving = _offsets(counts)
    target, skip = np.empty((2, leaving[-1]), np.int32)
    offset, relative = np.empty(leaving[-1], np.int64), np.empty(entries, np.int32)
    _fill_links(panels, owner, target, skip, offset, relative)
    source = np.arange(len(width), dtype=np.int32).repeat(counts)
    links = Links(source, target, skip, offset, relative, leaving, *group_by(target, len(width)))

    columns = np.arange(first[-1])
    equation = columns + (_offsets(graph.widths)[:-1] - column)[order].repeat(widths)
    diagonal = start[owner] + (columns - first[owner]) * (width + below + 1)[owner]
    return Analysis(panels, links, column, owner, equation, diagonal, level, tree.flops)


def _offsets(sizes: Ints) -> Ints:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=offsets[1:])
    return offsets


@kernel
def _amalgamate(parent: Ints, widths: Ints, below: Ints) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    """Join a supernode to its parent when the zeros that adds cost less than scattering it.

    Returns each step's supernode, and each supernode's parent, width, rows below and height.
    """
    n = len(parent)
    width, group = np.zeros(n, np.int64), np.zeros(n, np.int32)
    count = later = 0
    for k in range(n):
        later += widths[k]
    for k in range(n):
        width[k] += widths[k]
        later -= widths[k]
        p = parent[k]
        if p >= 0:
            own, rows = float(width[k]), float(below[k])
            joined = float(width[p] + widths[p] + below[p])
            zeros = own * (joined - rows) * (joined + rows + own)
            if zeros <= SCATTER_COST * rows * rows or below[k] == later:  # a dense end is one panel
                width[p] += width[k]
                group[k] = -1
                continue
        group[k] = count
        count += 1
    above, height = np.zeros(count, np.int32), np.zeros(count, np.int32)
    columns, under = np.zeros(count, np.int64), np.zeros(count, np.int64)
    for k in range(n - 1, -1, -1):
        if group[k] < 0:
            group[k] = group[parent[k]]
        else:
            s = group[k]
            above[s] = group[parent[k]] if parent[k] >= 0 else count
            columns[s], under[s] = width[k], below[k]
    for s in range(count):
        if above[s] < count and height[above[s]] <= height[s]:
            height[above[s]] = height[s] + 1
    return group, above, columns, under, height


@kernel
def _fill_rows(
    graph: Graph, order: Ints, column: Ints, owner: Ints, parent: Ints, panels: Panels
) -> tuple[Ints, int]:
    """Append each node to the panels between its neighbours and itself, so rows come sorted.

    Returns each panel's number of links, and the total length of their relative indices.
    """
    start, neighbours, widths = graph
    row_start, rows = panels.row_start, panels.rows
    used, seen = np.zeros(len(parent), np.int64), np.zeros(len(parent), np.int64)
    links, entries = np.zeros(len(parent), np.int64), 0
    for node in order:
        row, own = column[node], owner[column[node]]
        for e in range(start[node], start[node + 1]):
            s = owner[column[neighbours[e]]]
            while s < own and seen[s] != row + 1:
                if seen[s] == 0 or owner[seen[s] - 1] != own:
                    links[s] += 1
                    entries += row_start[s + 1] - row_start[s] - used[s]
                seen[s] = row + 1
                for i in range(widths[node]):
                    rows[row_start[s] + used[s] + i] = row + i
                used[s] += widths[node]
                s = parent[s]
    return links, entries


@kernel
def _fill_links(
    panels: Panels, owner: Ints, target: Ints, skip: Ints, offset: Ints, relative: Ints
) -> None:
    first, _, row_start, rows = panels
    link = used = 0
    for s in range(len(first) - 1):
        t = -1
        for begin in range(row_start[s], row_start[s + 1]):
            if owner[rows[begin]] == t:
                continue
            t = owner[rows[begin]]
            target[link], offset[link] = t, used
            skip[link] = first[s + 1] - first[s] + begin - row_start[s]
            link += 1
            found = row_start[t]
            for e in range(begin, row_start[s + 1]):
                if rows[e] < first[t + 1]:
                    relative[used] = rows[e] - first[t]
                else:
                    while found + 16 < row_start[t + 1] and rows[found + 16] <= rows[e]:
                        found += 16
                    while rows[found] < rows[e]:
                        found += 1
                    relative[used] = first[t + 1] - first[t] + found - row_start[t]
                used += 1


@helper
def _search(ascending: Any, size: int, value: int) -> int:
    """The last place whose entry is at most the value, or else zero."""
    low = 0
    while size > 1:
        half = size >> 1
        low += half if ascending[low + half] <= value else 0
        size -= half
    return low


@helper
def _column(panels: Panels, owner: Ints, column: int) -> tuple[int, int, int, Any, int]:
    """Where a column is stored; its panel's first column and width; and the rows under those."""
    first, start, row_start, rows = panels
    s = owner[column]
    width, under = first[s + 1] - first[s], row_start[s + 1] - row_start[s]
    top = start[s] + (column - first[s]) * (width + under)
    return top, first[s], width, at(rows, row_start[s]), under


@kernel
def _locate(panels: Panels, owner: Ints, heads: Ints, tails: Ints, index: Floats) -> None:
    short_loops()
    ka, blocks, kb = index.shape
    for e in range(blocks):
        a, b = heads[e], tails[e]
        top, first, width, rows, under = _column(panels, owner, min(a, b))
        local = max(a, b) - first
        corner = top + (local if local < width else width + _search(rows, under, max(a, b)))
        for i in range(ka):
            for j in range(kb):
                down, across = (i, j) if a + i >= b + j else (j, i)
                index[i, e, j] = corner + across * (width + under) + down


@helper
def _sort(keys: Any, entries: Any, size: int) -> None:
    """By insertion, since the keys come nearly in order."""
    for i in range(1, size):
        key, entry, j = keys[i], entries[i], i + 0
        while j and keys[j - 1] > key:
            keys[j], entries[j] = keys[j - 1], entries[j - 1]
            j -= 1
        keys[j], entries[j] = key, entry


@kernel
def read_quadratics(
    panels: Panels, owner: Ints, values: Floats, sides: tuple[Ints, Ints, Floats], result: Floats
) -> None:
    """b' S b for compressed rows b and the stored symmetric S; NaN where S lacks an entry.

    It sorts each row. The consecutive columns that end one, the dense ones, are read as a run.
    """
    for i in range(len(result)):
        column, entry = at(sides[1], sides[0][i]), at(sides[2], sides[0][i])
        n = run = sides[0][i + 1] - sides[0][i]
        _sort(column, entry, n)
        while run and column[n - 1] - column[run - 1] == n - run:
            run -= 1
        result[i] = 0.0
        for f in range(n):
            top, first, width, rows, under = _column(panels, owner, column[f] + 0)
            stored, place = at(values, top), 0
            total, e = 0.5 * entry[f] * stored[column[f] - first], f + 1
            while e < n:
                if column[e] < first + width:
                    local, room = column[e] - first, first + width - column[e]
                else:
                    if place >= under or rows[place] != column[e]:  # it is usually the next one
                        place = _search(rows, under, column[e] + 0)
                    if under == 0 or rows[place] != column[e]:
                        total = np.nan
                        break
                    whole = place + n - e <= under and rows[place + n - e - 1] == column[n - 1]
                    local, room, place = width + place, n - e if whole else 1, place + 1
                count = min(room, n - e) if e >= run else 1
                given, held = at(entry, e), at(stored, local)
                for j in range(count):
                    total += given[j] * held[j]
                e += count
            result[i] += 2.0 * entry[f] * total
