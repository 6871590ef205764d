"""Draws from the fitted model, and refits of them on the same analysis."""

from __future__ import annotations

from concurrent.futures import Executor
from copy import copy
from dataclasses import replace

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.errors import InputError, NotPositiveDefiniteError
from sparsemme.estimation.criterion import Criterion
from sparsemme.estimation.optimise import NoResidualError, Search
from sparsemme.estimation.start import moment_start
from sparsemme.inference.parameters import reported
from sparsemme.inference.posterior import Posterior
from sparsemme.linalg.machine import limits, spans

TOLERANCE = 1e-5  # a refit within 0.003 standard errors is far inside the bootstrap's own error
TASKS = 32


def draw(posterior: Posterior, seed: int, index: int) -> Floats:
    """A new y, in the engine's basis. Draw `index` of a seed is the same wherever it is made."""
    model, design, solution = posterior.model, posterior.problem.design, posterior.point.solution
    random = np.random.default_rng([seed, index])
    v = solution.v.copy()
    for term, name in enumerate(model.bases):
        noise = random.standard_normal(design.block(v, term).shape) * solution.scale**0.5
        if name in model.related:
            noise = model.related[name].colour(noise)
        design.block(v, term)[...] = noise
    noise = random.standard_normal(design.rows) * solution.scale**0.5
    e = noise if solution.residual is None else solution.residual.colour(noise)
    x = design.rotate(v[None], [root.T for root in solution.roots])
    return np.asarray(design.times(x)[0] + e)


def replicates(posterior: Posterior, seed: int, low: int, high: int, alone: bool = False) -> Floats:
    """The fixed effects and variance parameters of draws low..high; NaN where a refit fails."""
    model, start = posterior.model, posterior.point.phi
    kept = [basis.kept for basis in model.fixed]
    result = np.full((high - low, sum(map(len, kept)) + len(reported(model, start))), np.nan)
    with posterior.borrowed() as base, limits(1 if alone else None):
        for index in range(low, high):
            problem = replace(base.problem, y=draw(posterior, seed, index))
            search = Search(Criterion(problem, base.system), TOLERANCE, 100)
            own = None if problem.units else moment_start(search.criterion)
            try:
                point, converged = search.climb(start if own is None else own)
            except (NoResidualError, NotPositiveDefiniteError):
                continue
            if converged:
                pairs = zip(model.beta(point.solution.x), kept, strict=True)
                beta = [effects[columns] for effects, columns in pairs]
                parameters = list(reported(model, point.estimate).values())
                result[index - low] = np.concatenate([*beta, parameters])
    return result


def bootstrap(posterior: Posterior, count: int, seed: int, executor: Executor | None) -> Floats:
    if executor is None:
        return replicates(posterior, seed, 0, count)
    if not hasattr(executor, "submit"):
        raise InputError(f"executor must be a concurrent.futures.Executor, not {executor!r}")
    # Each task gets a copy with no workspace, and builds its own.
    tasks = [
        executor.submit(replicates, copy(posterior), seed, *span, True)
        for span in spans(count, TASKS)
    ]
    try:
        return np.vstack([task.result() for task in tasks])
    finally:
        for task in tasks:
            task.cancel()
