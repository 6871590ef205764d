"""A fit again, by ML or for a new response, on the analysis that it already has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from sparsemme.equations.direct import Direct
from sparsemme.equations.system import System
from sparsemme.errors import InputError, as_numbers
from sparsemme.estimation.solvers import system_for
from sparsemme.inference.posterior import Posterior
from sparsemme.linalg.machine import limits
from sparsemme.model.build import build
from sparsemme.model.model import Model
from sparsemme.results.fitting import Fitted, estimate


def _like(posterior: Posterior, model: Model) -> System:
    """A workspace for a model on the same rows, which shares the fit's analysis."""
    with posterior.workspace() as criterion:
        if isinstance(criterion.system, Direct):
            return criterion.system.sibling(model.problem.design)
    return system_for(model.problem, posterior.solver)


def by_ml(posterior: Posterior) -> Fitted:
    posterior.require_factor()
    old = posterior.model
    model = replace(
        old,
        specification=replace(old.specification, method="ml"),
        problem=replace(old.problem, restricted=False),
    )
    with limits(posterior.control.threads, posterior.control.memory_limit):
        return estimate(model, _like(posterior, model), posterior.control, posterior.point.phi)


def refit(posterior: Posterior, response: Any) -> Fitted:
    old = posterior.model
    response = old.table.aligned(response, "the response")
    values, shape = as_numbers(response, "the response"), (old.table.size, len(old.fixed))
    if values.shape not in (shape, shape[: shape[1]]):
        raise InputError(
            f"the response must have a value for each of the {shape[0]:,} rows given, a "
            "column a trait"
        )
    with limits(posterior.control.threads, posterior.control.memory_limit):
        model = build(old.specification, old.table, values.reshape(shape))
        cells = list(np.arange(values.size).reshape(shape).T)
        same = np.array_equal(model.stack.gather(cells), old.stack.gather(cells))
        system = _like(posterior, model) if same else system_for(model.problem, posterior.solver)
        return estimate(model, system, posterior.control)
