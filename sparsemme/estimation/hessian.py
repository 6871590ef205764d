"""The observed information, from differences of the exact gradient."""

from __future__ import annotations

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.estimation.criterion import Criterion, Point
from sparsemme.estimation.space import Space
from sparsemme.estimation.step import Quadratic

NEARLY_QUADRATIC = 5_000  # rows beyond which one difference a parameter is as good as two


def hessian(criterion: Criterion, space: Space, point: Point) -> Floats:
    """The criterion's Hessian by phi. Every step is inward, so the boundary is no obstacle."""
    rows = criterion.design.rows
    inward = np.diag(np.where(space.upper - point.phi < point.phi - space.lower, -1.0, 1.0))
    for span, packed in space.blocks:  # the matrices v v', for v = e_i + e_j
        vectors = np.eye(len(packed.place))[packed.rows] + np.eye(len(packed.place))[packed.columns]
        inward[span, span] = np.array([packed.pack(np.outer(v, v)) / (v @ v) for v in vectors]).T
    steps = Quadratic(space, point, None, rows).basis @ inward  # each about a standard error long
    steps /= np.maximum(1.0, np.abs(steps[space.interval]).max(axis=0, initial=0.0))

    def change(step: Floats) -> Floats:
        return np.asarray(criterion.gradient(point.phi + step) - point.gradient)

    if rows > NEARLY_QUADRATIC:
        slopes = [change(5e-5 * step) / 5e-5 for step in steps.T]
    else:
        slopes = [(4 * change(1e-4 * step) - change(2e-4 * step)) / 2e-4 for step in steps.T]
    result = np.linalg.solve(steps.T, np.array(slopes).reshape(steps.shape))
    return np.asarray((result + result.T) / 2)
