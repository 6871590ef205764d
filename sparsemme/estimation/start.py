"""Moment estimates to start from, which typically save two or three factorisations."""

from __future__ import annotations

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.covariance.residual import Units
from sparsemme.covariance.structures import Unstructured
from sparsemme.estimation.criterion import Criterion
from sparsemme.linalg.dense import eigh

LEAST = 0.02  # the least share of the default start that a direction is given
WORTHWHILE = 100  # rows
WIDEST = 400  # entries in a block of M, past which the moments cost more than they save


def moment_start(criterion: Criterion) -> Floats | None:
    """None where a structure is not linear, levels are related, or the data are very few."""
    problem = criterion.problem
    phi, design, units = problem.start(), problem.design, problem.units
    if design.rows < WORTHWHILE or not all(s.linear and s.parameters for s in problem.structures):
        return None
    if units is None and design.priors and all(prior.identity for prior in design.priors):
        found = _regression(criterion, phi)
    elif units is not None and isinstance(residual := problem.structures[-1], Unstructured):
        found, last = phi.copy(), problem.slices[-1]
        found[last] = residual.nearest(_mean_products(problem.y, units, residual.size))
        found[last] *= phi[last.start]
    else:
        return None
    for structure, mine in zip(problem.structures, problem.slices, strict=True):
        floor = LEAST * phi[mine.start]
        if isinstance(structure, Unstructured):
            values, vectors = eigh(structure.matrix(found[mine]))
            phi[mine] = structure.nearest((vectors * np.maximum(values, floor)) @ vectors.T)
        elif len(structure.constraints) == structure.parameters:
            phi[mine] = np.maximum(found[mine], floor)
    return phi


def _mean_products(y: Floats, units: Units, size: int) -> Floats:
    """The mean of y_i y_j within units, by pair of positions."""
    rows = np.arange(len(y)).repeat(np.diff(units.start))
    cell = units.position[rows] * size + units.position[units.others]
    sums = np.bincount(cell, y[rows] * y[units.others], size * size)
    return np.asarray(sums / (np.bincount(cell, minlength=size * size) + 1)).reshape(size, size)


def _regression(criterion: Criterion, default: Floats) -> Floats:
    """Least squares of y y' on the derivatives of V (Haseman and Elston), which needs only M."""
    problem, design, slices = criterion.problem, criterion.design, criterion.problem.slices
    slopes = [
        s.derivatives(np.zeros(s.parameters)).reshape(s.parameters, -1)
        for s in problem.structures[:-1]
    ]
    normal, side = np.zeros((len(default), len(default))), np.zeros(len(default))
    totals, squares = criterion.side()
    normal[-1, -1], side[-1] = design.rows, squares
    for term, own in enumerate(slopes):
        sums, values, mine = design.block(totals[0], term), design.parts[term].values, slices[term]
        side[mine] = own @ (sums.T @ sums).ravel()
        normal[-1, mine] = normal[mine, -1] = own @ (values.T @ values).ravel()
    for pair in criterion.direct.formed_pairs():
        ka, count, kb = pair.blocks.shape
        if max(pair.a, pair.b) < len(slopes):
            if ka * kb > WIDEST:
                return default
            flat = pair.blocks.transpose(0, 2, 1).reshape(ka * kb, count)
            products = (flat @ flat.T).reshape(ka, kb, ka, kb).transpose(0, 2, 1, 3)
            block = slopes[pair.a] @ products.reshape(ka * ka, -1) @ slopes[pair.b].T
            normal[slices[pair.a], slices[pair.b]] = block
            normal[slices[pair.b], slices[pair.a]] = block.T
    ridge = 1e-6 * np.diag(normal.diagonal() + 1)
    return np.asarray(np.linalg.solve(normal + ridge, side + ridge @ default))
