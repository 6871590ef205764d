"""How much of each covariance matrix an average training row is exposed to."""

from __future__ import annotations

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.model.layout import RESIDUAL
from sparsemme.model.model import Model

FIXED = ""  # the key of the fixed effects' variance, which no term can have


def exposures(model: Model, x: Floats) -> dict[str, Floats]:
    """By term, matrices E (one a trait) such that sum(E * S) is the mean variance it adds."""
    design, units = model.problem.design, model.problem.units
    traits, stack, plan = range(len(model.fixed)), model.stack, model.residual
    found = {}
    for part, (name, basis) in zip(design.parts, model.bases.items(), strict=False):
        rows, back, squares = part.row_of_slot(), np.linalg.inv(basis), []
        for trait in traits:
            mine = slice(*part.start[stack.first[trait : trait + 2]])
            raw = part.values[mine] / model.row_scale[rows[mine], None]
            squares.append(back.T @ (raw.T @ raw) @ back / stack.count(trait))
        found[name] = np.array(squares)
    shown = (
        np.zeros(design.rows, int)
        if units is None
        else plan.shown.searchsorted(units.position, "right") - 1
    )
    share = np.ones(design.rows) if model.weights is None else 1 / model.weights
    counts = [
        np.bincount(shown[stack.span(t)], share[stack.span(t)], len(plan.shown)) / stack.count(t)
        for t in traits
    ]
    found[RESIDUAL] = np.array([np.diag(own) for own in counts])
    codings = zip(model.layout.codings, stack.coded, model.beta(x), strict=True)
    fixed = [
        np.var(c.times(coded, stack.count(t), beta), ddof=1)
        for t, (c, coded, beta) in enumerate(codings)
    ]
    return found | {FIXED: np.array(fixed)}
