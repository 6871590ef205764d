"""Starts from which a small model may climb to a better maximum than the one in hand."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.estimation.criterion import Criterion, Point
from sparsemme.estimation.problem import Problem
from sparsemme.estimation.space import Space

RIVAL = 8.0  # a start this close to the best value may lead to a better maximum
TINY = 100  # rows, below which even an inner maximum often has rivals
SCANT = 12  # rows a parameter, at which even scalar terms have them
DRAWS = 12  # a better maximum typically draws a quarter of random starts


def rivals(criterion: Criterion, space: Space, point: Point) -> Iterator[Floats]:
    """The fewer the rows, the more starts."""
    problem, rows = criterion.problem, criterion.design.rows
    for phi in _vanished(problem, point.phi):
        if criterion.value(criterion.solve(phi), profiled=True) < point.value + RIVAL:
            yield phi
    several_modes = len(problem.structures) > 1 and (rows < 2000 or space.interval.any())
    on_boundary = several_modes and space.face(point).basis.shape[1] < space.size
    if space.size > 1 and (rows < TINY or on_boundary):
        yield far_start(problem)
    if space.size > 1 and rows < TINY and (space.blocks or rows <= SCANT * space.size):
        yield from _drawn(problem, space)


def far_start(problem: Problem) -> Floats:
    """Negative correlations, with nearly all the variance in the terms."""
    terms = len(problem.structures) - 1
    return problem.start([*[1.0 / terms] * terms, 0.02] if terms else None, -0.3)


def _vanished(problem: Problem, phi: Floats) -> Iterator[Floats]:
    """Each term at zero."""
    for structure, mine in zip(problem.structures[:-1], problem.slices, strict=False):
        if structure.parameters and structure.matrix(phi[mine]).any():
            other = phi.copy()
            other[mine] = structure.start(0.0, 0.3)
            yield other


def _drawn(problem: Problem, space: Space) -> Iterator[Floats]:
    """Random shares and correlations, with each term's deviations times normal draws."""
    random = np.random.default_rng(0)
    for _ in range(DRAWS):
        shares = 0.01 + random.dirichlet([0.5] * len(problem.structures))
        phi = problem.start(shares.tolist(), random.uniform(-0.8, 0.8))
        normal = np.where(space.open, 1.0, random.standard_normal(space.size))
        phi *= np.where(space.variance, normal**4, 1.0)
        phi *= np.where(space.interval & np.isinf(space.upper), normal, 1.0)
        phi = np.where(space.lower == 0, np.abs(phi), phi)
        for span, packed in space.blocks:
            if not space.open[span.start]:
                root = random.standard_normal(packed.place.shape) * random.random(len(packed.place))
                phi[span] = packed.pack(root @ packed.unpack(phi[span]) @ root.T)
        yield phi
