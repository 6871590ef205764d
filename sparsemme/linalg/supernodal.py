"""The numerical kernels on a supernodal factor: Cholesky, solves and the selected inverse.

A panel has w columns, h rows and r = h - w rows below its triangle. Narrow panels use plain
loops, and the others BLAS. Each kernel writes only the panels it is given.
"""

from __future__ import annotations

import math
from typing import Any

from sparsemme.arrays import Floats, Ints
from sparsemme.linalg.jit import at, fortran, helper, kernel
from sparsemme.linalg.symbolic import Links, Panels

gemm, trsm = fortran("blas", "dgemm"), fortran("blas", "dtrsm")
potrf, potri = fortran("lapack", "dpotrf"), fortran("lapack", "dpotri")
LEFT = LOWER = ord("L")
RIGHT, PLAIN, TRANSPOSED = ord("R"), ord("N"), ord("T")

TILE = 64  # columns updated together, so that they stay in the cache
SMALL = 600  # multiplications below which calling BLAS costs more than it saves


@helper
def _panel(panels: Panels, values: Floats, s: int) -> tuple[Any, int, int]:
    w = panels.first[s + 1] - panels.first[s]
    return at(values, panels.start[s]), w, w + panels.row_start[s + 1] - panels.row_start[s]


@helper
def _count_below(ascending: Any, size: int, bound: int) -> int:
    low = 0
    while size > 1:
        half = size >> 1
        low += half if ascending[low + half] < bound else 0
        size -= half
    return low + int(ascending[low] < bound)


@helper
def _pull(panels: Panels, links: Links, values: Floats, t: int, low: int, work: Any) -> None:
    """C[:, J] -= L[:, s] L[J, s]' for every earlier panel s, on one tile J of t's columns."""
    target, columns, height = _panel(panels, values, t)
    high = low + TILE if low + TILE < columns else columns
    for arrival in range(links.arriving[t], links.arriving[t + 1]):
        e = links.arrivals[arrival]
        source, w, h = _panel(panels, values, links.source[e])
        source, m = at(source, links.skip[e]), h - links.skip[e]
        rows = at(links.relative, links.offset[e])
        begin = _count_below(rows, m, low) if low else 0
        source, rows, m = at(source, begin), at(rows, begin), m - begin
        n = 0
        while n < m and rows[n] < high:
            n += 1
        if w > 2 and m * n * w > SMALL:
            gemm((PLAIN, TRANSPOSED, m, n, w, 1.0, source, h, source, h, 0.0, work, m))
            for j in range(n):
                column, update = at(target, rows[j] * height), at(work, j * m)
                for i in range(j, m):
                    column[rows[i]] -= update[i]
            continue
        for c in range(0, w - 1, 2):
            one, two = at(source, c * h), at(source, c * h + h)
            for j in range(n):
                column, x, y = at(target, rows[j] * height), one[j], two[j]
                for i in range(j, m):
                    column[rows[i]] -= x * one[i] + y * two[i]
        if w & 1:
            one = at(source, (w - 1) * h)
            for j in range(n):
                column, x = at(target, rows[j] * height), one[j]
                for i in range(j, m):
                    column[rows[i]] -= x * one[i]


@helper
def _eliminate(panel: Any, w: int, h: int, info: Any) -> int:
    """L11 L11' = C11 and L21 = C21 L11^-T. Returns the column of a bad pivot, or -1."""
    if w * w * h > 4 * SMALL:
        potrf((LOWER, w, panel, h, info))
        if info[0] == 0 and h > w:
            trsm((RIGHT, LOWER, TRANSPOSED, PLAIN, h - w, w, 1.0, panel, h, at(panel, w), h))
        return int(info[0]) - 1
    for j in range(w):
        column = at(panel, j * h)
        for c in range(j):
            earlier = at(panel, c * h)
            x = earlier[j]
            for i in range(j, h):
                column[i] -= x * earlier[i]
        if not column[j] > 0.0:
            return j
        scale = 1.0 / math.sqrt(column[j])
        for i in range(j, h):
            column[i] *= scale
    return -1


@kernel
def factor_panels(
    panels: Panels,
    links: Links,
    values: Floats,
    todo: Ints,
    share: tuple[int, int, bool],
    work: Floats,
    info: Ints,
) -> int:
    """Left-looking Cholesky of the panels `todo`. Returns the column of a bad pivot, or -1.

    share = (first, step, finish): update tiles first, first + step, ..., then eliminate or not.
    """
    for t in todo:
        panel, w, h = _panel(panels, values, t)
        if share[1] and links.arriving[t] < links.arriving[t + 1]:
            for low in range(share[0] * TILE, w, share[1] * TILE):
                _pull(panels, links, values, t, low, at(work, 0))
        if share[2]:
            bad = _eliminate(panel, w, h, at(info, 0))
            if bad >= 0:
                return int(panels.first[t] + bad)
    return -1


@helper
def _times_inverse(
    panels: Panels, links: Links, values: Floats, s: int, y: Any, block: Any, cuts: Any
) -> None:
    """S21 -= S22 Y, for the columns cuts[0]..cuts[1] of S22's lower triangle in the ancestors."""
    panel, w, h = _panel(panels, values, s)
    r = h - w
    for e in range(links.leaving[s], links.leaving[s + 1]):
        target, columns, height = _panel(panels, values, links.target[e])
        skip, first = links.skip[e], panels.first[links.target[e]]
        rows, m = at(links.relative, links.offset[e]), h - skip
        n = links.skip[e + 1] - skip if e + 1 < links.leaving[s + 1] else m
        begin = _count_below(rows, n, cuts[0] - first) if cuts[0] > first else 0
        end = _count_below(rows, n, cuts[1] - first) if cuts[1] < first + columns else n
        if w <= 2 or r * r * w <= 4 * SMALL:
            for c in range(w):
                out, mine = at(panel, c * h + skip), at(y, c * r + skip - w)
                for j in range(begin, end, 2):
                    paired = j + 1 < end  # or else the column stands in for a second, at no weight
                    k = j + paired
                    one, two = at(target, rows[j] * height), at(target, rows[k] * height)
                    x, z, both = mine[j], mine[k] * paired, one[rows[k]]
                    left, right = one[rows[j]] * x + both * z, both * x + two[rows[k]] * z
                    for i in range(k + 1, m):
                        a, b, weight = one[rows[i]], two[rows[i]], mine[i]
                        out[i] -= a * x + b * z
                        left += a * weight
                        right += b * weight
                    out[j] -= left
                    out[k] -= right * paired
            continue
        for low in range(begin, end, TILE):
            count, tall = TILE if low + TILE < end else end - low, m - low
            for j in range(count):  # half the diagonal, since the tile is applied on both sides
                column, copy = at(target, rows[low + j] * height), at(block, j * tall)
                for i in range(j):
                    copy[i] = 0.0
                for i in range(j, tall):
                    copy[i] = column[rows[low + i]]
                copy[j] *= 0.5
            out, mine = at(panel, skip + low), at(y, skip + low - w)
            gemm((PLAIN, PLAIN, tall, w, count, -1.0, block, tall, mine, r, 1.0, out, h))
            gemm((TRANSPOSED, PLAIN, count, w, tall, -1.0, block, tall, mine, r, 1.0, out, h))


@helper
def _is_small(w: int, h: int) -> bool:
    return w * w * h <= 4 * SMALL or w == 1


@helper
def _take_multipliers(panel: Any, w: int, h: int, y: Any) -> None:
    """Y = L21 L11^-1, leaving zeros in place of L21."""
    r = h - w
    for j in range(w):
        for i in range(r):
            y[j * r + i] = panel[j * h + w + i]
            panel[j * h + w + i] = 0.0
    if _is_small(w, h):
        for j in range(w - 1, -1, -1):
            mine, scale = at(y, j * r), 1.0 / panel[j * h + j]
            for c in range(j + 1, w):
                later, x = at(y, c * r), panel[j * h + c]
                for i in range(r):
                    mine[i] -= x * later[i]
            for i in range(r):
                mine[i] *= scale
    elif r:
        trsm((RIGHT, LOWER, PLAIN, PLAIN, r, w, 1.0, panel, h, y, r))


@helper
def _invert_triangle(panel: Any, w: int, h: int, y: Any, copy: Any, info: Any) -> None:
    """S11 from S21 and L11. In a small panel, by Takahashi's recurrence down each column."""
    r = h - w
    if not _is_small(w, h):
        potri((LOWER, w, panel, h, info))
        if r:
            gemm((TRANSPOSED, PLAIN, w, w, r, -1.0, y, r, at(panel, w), h, 1.0, panel, h))
        return
    for j in range(w - 1, -1, -1):
        column = at(panel, j * h)
        scale = 1.0 / column[j]
        for i in range(j + 1, w):
            copy[i] = column[i] * scale
        diagonal = scale * scale
        for i in range(j + 1, w):
            total = 0.0
            for c in range(j + 1, w):
                total -= copy[c] * (panel[c * h + i] if i >= c else panel[i * h + c])
            column[i] = total
            diagonal -= total * copy[i]
        column[j] = diagonal
    for j in range(w):
        mine = at(y, j * r)
        for i in range(j, w):
            total, other = 0.0, at(panel, i * h + w)
            for c in range(r):
                total += mine[c] * other[c]
            panel[j * h + i] -= total


@kernel
def invert_panels(
    panels: Panels,
    links: Links,
    values: Floats,
    todo: Ints,
    cuts: Ints,
    work: tuple[Floats, Floats],
    info: Ints,
) -> None:
    """Overwrite L with the entries of S = (L L')^-1 on its pattern, ancestors first.

    With Y = L21 L11^-1: S21 = -S22 Y and S11 = (L11 L11')^-1 - Y' S21. Given inner `cuts`, the
    panels are independent, and all read one strip of S22 before any reads the next.
    """
    together, strips, block = len(todo) if len(cuts) > 2 else 1, len(cuts) - 1, at(work[1], 0)
    for low in range(0, len(todo), together):
        for strip in range(strips):
            y = at(work[0], 0)
            for place in range(low, low + together):
                panel, w, h = _panel(panels, values, todo[place])
                if strip == 0:
                    _take_multipliers(panel, w, h, y)
                _times_inverse(panels, links, values, todo[place], y, block, at(cuts, strip))
                if strip == strips - 1:
                    _invert_triangle(panel, w, h, y, block, at(info, 0))
                y = at(y, w * (h - w))


@kernel
def forward(panels: Panels, values: Floats, x: Floats, work: Floats) -> None:
    """Overwrite each row b of x with L^-1 b."""
    sides, n = x.shape
    for s in range(len(panels.first) - 1):
        panel, w, h = _panel(panels, values, s)
        rows, r, first = at(panels.rows, panels.row_start[s]), h - w, panels.first[s]
        dense = sides > 1 and w > 3 and w * h * sides > 4 * SMALL
        if dense:
            own = at(x, first)
            trsm((LEFT, LOWER, PLAIN, PLAIN, w, sides, 1.0, panel, h, own, n))
            gemm((PLAIN, PLAIN, r, sides, w, -1.0, at(panel, w), h, own, n, 0.0, at(work, 0), h))
        for side in range(sides):
            b, own, update = at(x, side * n), at(x, side * n + first), at(work, side * h)
            if dense:
                for i in range(r):
                    b[rows[i]] += update[i]
                continue
            for j in range(w):
                column = at(panel, j * h)
                value = own[j] / column[j]
                own[j] = value
                for i in range(j + 1, w):
                    own[i] -= value * column[i]
                for i in range(r):
                    b[rows[i]] -= value * column[w + i]


@kernel
def backward(panels: Panels, values: Floats, x: Floats, work: Floats) -> None:
    """Overwrite each row b of x with L^-T b."""
    sides, n = x.shape
    for s in range(len(panels.first) - 2, -1, -1):
        panel, w, h = _panel(panels, values, s)
        rows, r, first = at(panels.rows, panels.row_start[s]), h - w, panels.first[s]
        dense = sides > 1 and w > 3 and w * h * sides > 4 * SMALL
        for side in range(sides):
            b, own, known = at(x, side * n), at(x, side * n + first), at(work, side * h)
            if dense:
                for i in range(r):
                    known[i] = b[rows[i]]
                continue
            for j in range(w - 1, -1, -1):
                column, total = at(panel, j * h), 0.0
                for i in range(j + 1, w):
                    total += column[i] * own[i]
                for i in range(r):
                    total += column[w + i] * b[rows[i]]
                own[j] = (own[j] - total) / column[j]
        if dense:
            own, known = at(x, first), at(work, 0)
            gemm((TRANSPOSED, PLAIN, w, sides, r, -1.0, at(panel, w), h, known, h, 1.0, own, n))
            trsm((LEFT, LOWER, TRANSPOSED, PLAIN, w, sides, 1.0, panel, h, own, n))
