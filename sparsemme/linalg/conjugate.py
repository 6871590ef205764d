"""Preconditioned conjugate gradients on several right-hand sides at once, one in each column."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal

from sparsemme.arrays import Floats
from sparsemme.linalg.jit import at, kernel
from sparsemme.linalg.machine import in_parallel, spans

Operator = Callable[[Floats, Floats], None]  # writes its result into the second argument
PIECES = 4  # fixed, so that sums do not depend on the number of threads
STRIP = 256  # entries in whole rows, over which the columns' multipliers are repeated


class Outcome(NamedTuple):
    rounds: int
    converged: bool


def solve(
    matrix: Operator, preconditioner: Operator, b: Floats, x: Floats, tolerance: Floats, most: int
) -> Outcome:
    """Improve x in place until no entry is further than its column's tolerance from the solution.

    The error is (P C)^-1 z for the preconditioned residual z. So it is estimated by z over the
    least eigenvalue of P C, which the coefficients give through Lanczos's tridiagonal matrix. The
    residual alone would understate it by that factor.
    """
    r, z, p, q = np.zeros((4, *b.shape))
    lanes, pieces = b.shape[1], spans(len(b), PIECES)
    if x.any():
        matrix(x, r)
    np.subtract(b, r, out=r)

    def dot(one: Floats, two: Floats) -> Floats:
        sums = np.zeros((len(pieces), STRIP // lanes, lanes))
        in_parallel(lambda i: _dot(one, two, sums[i], *pieces[i]), range(len(pieces)), b.size)
        return np.asarray(sums.sum(axis=(0, 1)))

    def combine(*jobs: tuple[Floats, Floats, Floats, Floats]) -> None:
        def run(span: tuple[int, int]) -> None:
            for y, own, given, other in jobs:
                _combine(y, given, np.tile([own, other], STRIP // lanes), *span)

        in_parallel(run, pieces, b.size)

    steps: list[Floats] = []
    ratios, before, least, ones = [], np.zeros(lanes), 1.0, np.ones(lanes)
    for done in range(most + 1):
        preconditioner(r, z)
        size, largest = dot(r, z), np.abs(z[::61]).max(axis=0)  # a sample rules most rounds out
        ratios.append(np.divide(size, before, out=np.zeros(lanes), where=before > 0))
        if (largest <= tolerance * least).all():
            least = min(least, _least_eigenvalue(np.array(steps), np.array(ratios)))
            if (np.abs(z) <= tolerance * least).all():
                return Outcome(done, True)
        if done == most:
            break
        combine((p, ratios[-1], z, ones))
        matrix(p, q)
        curvature, before = dot(p, q), size
        if (curvature < 0).any():
            raise np.linalg.LinAlgError("the equations are not positive definite")
        steps.append(np.divide(size, curvature, out=np.zeros(lanes), where=curvature > 0))
        combine((x, ones, p, steps[-1]), (r, ones, q, -steps[-1]))
    return Outcome(most, False)


def _least_eigenvalue(steps: Floats, ratios: Floats) -> float:
    """With few rounds the slow directions have not shown yet, so a small value is assumed."""
    least = 1e-3 if len(steps) < 10 else 1.0
    for step, ratio in zip(steps.T, ratios[1:-1].T, strict=True) if len(steps) > 1 else ():
        if step.all():
            diagonal = 1 / step + np.append(0.0, ratio / step[:-1])
            beside = np.sqrt(np.abs(ratio)) / step[:-1]
            least = min(least, eigvalsh_tridiagonal(diagonal, beside, "i", (0, 0))[0])
    return max(least, 1e-9)


@kernel
def _dot(a: Floats, b: Floats, sums: Floats, low: int, high: int) -> None:
    """Add up a b over the rows low..high, strip upon strip."""
    total, end = at(sums, 0), high * a.shape[1]
    for first in range(low * a.shape[1], end, sums.size):
        one, two = at(a, first), at(b, first)
        for i in range(min(sums.size, end - first)):
            total[i] += one[i] * two[i]


@kernel
def _combine(y: Floats, x: Floats, multipliers: Floats, low: int, high: int) -> None:
    """y = own y + other x over the rows low..high, given a strip of each multiplier."""
    strip, end = multipliers.shape[1], high * y.shape[1]
    own, other = at(multipliers, 0), at(multipliers, strip)
    for first in range(low * y.shape[1], end, strip):
        result, given = at(y, first), at(x, first)
        for i in range(min(strip, end - first)):
            result[i] = own[i] * result[i] + other[i] * given[i]
