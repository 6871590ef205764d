"""Cluster-robust covariances of the fixed effects."""

from __future__ import annotations

import numpy as np

from sparsemme.arrays import Floats, Ints, Sparse
from sparsemme.errors import InputError
from sparsemme.inference.posterior import Posterior
from sparsemme.linalg.machine import reserve
from sparsemme.model.layout import RESIDUAL
from sparsemme.model.model import Model


def influences(posterior: Posterior, rows: Sparse, column: str) -> Floats:
    """Each cluster's pull on each contrast, L Phi X_c' (P y)_c, times sqrt(G / (G - 1))."""
    design, solution = posterior.problem.design, posterior.point.solution
    cluster = _clusters(posterior.model, column)
    count = int(cluster.max()) + 1
    sides = posterior.sides(rows)
    reserve(8.0 * count * rows.shape[0], f"robust errors for {rows.shape[0]:,} effects")
    result = np.empty((rows.shape[0], count))
    with posterior.factored() as system:
        score = system.weighted(posterior.problem.y - design.times(solution.x[None]))[0]
        for row in range(len(result)):
            x = system.solve(sides[[row]].toarray())
            x[:, : design.random_size] = 0.0
            result[row] = np.bincount(cluster, design.times(x)[0] * score)
    return np.asarray(result * (count / (count - 1)) ** 0.5)


def _clusters(model: Model, column: str) -> Ints:
    """Each row's cluster. The model must hold different clusters to be independent."""
    codes = model.stack.gather([model.table.factor(column).codes] * len(model.fixed))
    levels, cluster = np.unique(codes, return_inverse=True)
    if levels[0] < 0 or len(levels) < 2:
        raise InputError(
            f"the cluster {column!r} must have no missing value and at least two levels"
        )
    parts = zip(model.bases, model.problem.design.parts, strict=False)
    groupings = {name: (part.node, cluster[part.row_of_slot()]) for name, part in parts}
    if model.problem.units is not None:
        groupings[RESIDUAL] = model.problem.units.unit, cluster
    for name, (level, within) in groupings.items():
        home = np.zeros(level.max() + 1, int)
        home[level] = within
        if name in model.related or (home[level] != within).any():
            raise InputError(f"the term {name!r} links rows in different clusters of {column!r}")
    return np.asarray(cluster)
