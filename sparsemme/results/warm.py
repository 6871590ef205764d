"""An earlier evaluation's effects as the start of a new one, matched by label."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Floats
from sparsemme.errors import InputError
from sparsemme.model.model import Model
from sparsemme.relationships import descent
from sparsemme.relationships.labels import positions
from sparsemme.results import storage


def warm_start(model: Model, earlier: Any) -> Floats:
    """x, with a new animal at its parents' mean and anything else new at zero."""
    if isinstance(earlier, str | os.PathLike):
        layout, estimates, _ = storage.read(earlier)
    elif hasattr(earlier, "estimates"):
        layout, estimates = earlier.layout, earlier.estimates
    else:
        raise InputError("warm_start must be a fit, or the path of a saved one")
    design = model.problem.design
    x = np.zeros(design.size)
    for term, (name, whitening) in enumerate(model.bases.items()):
        if estimates.labels.get(name) == model.layout.terms[name].coefficients:
            place = positions(model.layout.levels[name], layout.levels[name])
            effects = estimates.effects[name][place]
            effects[place < 0] = 0
            if name in model.related and (pedigree := model.related[name].pedigree):
                parents_of_new = np.where((place < 0)[:, None], pedigree.parents, -1)
                descent.pass_down(parents_of_new, pedigree.shares, effects)
            design.block(x, term)[...] = effects @ np.linalg.inv(whitening).T
    old = pd.Index(layout.fixed_names(estimates.kept))
    pairs = zip(estimates.beta, estimates.kept, strict=True)
    values = np.concatenate([beta[kept] for beta, kept in pairs])
    for trait, basis in enumerate(model.fixed):
        names = model.layout.prefixed(trait, model.layout.codings[trait].names(basis.kept))
        place = positions(pd.Index(names), old)
        shared = basis.kept[place >= 0]
        change = np.zeros(len(basis.shift))
        change[shared] = values[place[place >= 0]] - basis.shift[shared]
        dense = np.linalg.solve(basis.transform, change[basis.dense])
        sparse = change[basis.sparse] / basis.scale
        x[model.fixed_equations[trait]] = np.concatenate([dense, sparse]) / model.fixed_units[trait]
    return x
