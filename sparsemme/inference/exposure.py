"""How much of each covariance matrix an average training row is exposed to."""

from __future__ import annotations

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.model.layout import RESIDUAL
from sparsemme.model.model import Model

FIXED = ""  # the key of the fixed effects' variance, which no term can have


def exposures(model: Model, x: Floats) -> dict[str, Floats]:
    """By term, matrices E (one a trait) such that sum(E * S) is the mean variance it adds."""
    found = {name: _of_term(model, term, name) for term, name in enumerate(model.bases)}
    return found | {RESIDUAL: _of_residual(model), FIXED: _of_fixed(model, x)}


def _of_term(model: Model, term: int, name: str) -> Floats:
    part, stack = model.problem.design.parts[term], model.stack
    rows = part.row_of_slot()
    back = np.linalg.inv(model.bases[name])
    squares = []
    for trait in range(len(model.fixed)):
        mine = slice(*part.start[stack.first[trait : trait + 2]])
        raw = part.values[mine] / model.row_scale[rows[mine], None]
        squares.append(back.T @ (raw.T @ raw) @ back / stack.count(trait))
    return np.array(squares)


def _of_residual(model: Model) -> Floats:
    stack, units, shown = model.stack, model.problem.units, model.residual.shown
    if units is None:
        place = np.zeros(stack.size, int)
    else:
        place = shown.searchsorted(units.position, "right") - 1
    share = np.ones(stack.size) if model.weights is None else 1 / model.weights
    matrices = []
    for trait in range(len(model.fixed)):
        span = stack.span(trait)
        totals = np.bincount(place[span], share[span], len(shown))
        matrices.append(np.diag(totals / stack.count(trait)))
    return np.array(matrices)


def _of_fixed(model: Model, x: Floats) -> Floats:
    """The variance of each trait's X beta."""
    stack, codings = model.stack, model.layout.codings
    variances = [
        np.var(codings[trait].times(stack.coded[trait], stack.count(trait), beta), ddof=1)
        for trait, beta in enumerate(model.beta(x))
    ]
    return np.array(variances)
