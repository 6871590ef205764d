"""Runs the optimiser on a model, and puts its failures in the user's terms."""

from __future__ import annotations

import bisect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.control import Control, Progress
from sparsemme.equations.direct import Direct
from sparsemme.equations.iterative import Iterative
from sparsemme.equations.system import System
from sparsemme.errors import ConvergenceWarning, InputError, NotPositiveDefiniteError
from sparsemme.estimation import em, moments, stochastic
from sparsemme.estimation.criterion import Criterion, Point
from sparsemme.estimation.optimise import Iterate, NoResidualError, Search, is_degenerate
from sparsemme.estimation.start import moment_start
from sparsemme.inference.posterior import Posterior
from sparsemme.io.checkpoint import Checkpoint
from sparsemme.model.coding import INTERCEPT
from sparsemme.model.layout import RESIDUAL, Layout
from sparsemme.model.model import Model
from sparsemme.progress import reporter
from sparsemme.results.estimates import Estimates, collect
from sparsemme.results.warm import warm_start

MAX_ITERATIONS = {"ai": 200, "em": 10_000}

UNBOUNDED = (
    "The likelihood has no maximum: it keeps rising as the residual covariance becomes singular. "
    "There are too few complete units for this structure, or some rows determine others."
)

Fitted = tuple[Layout, Estimates, Posterior]


def estimate(model: Model, system: System, control: Control, start: Floats | None = None) -> Fitted:
    criterion = _criterion(model, system, control)
    if start is None:
        guess = moment_start(criterion) if isinstance(system, Direct) else None
        start = model.start(control.start, guess)
    if model.specification.method == "anova":
        return _by_moments(model, criterion, control)
    if (most := control.max_iterations) is None:
        most = MAX_ITERATIONS[control.algorithm]
    checkpoint = None if control.checkpoint is None else Checkpoint(control.checkpoint, model)
    if checkpoint and (saved := checkpoint.read()) is not None and saved.shape == start.shape:
        start = saved
    with reporter(control.progress) as show, _failures_named(model):

        def report(iteration: int, iterate: Iterate) -> None:
            if checkpoint and len(start):
                checkpoint.write(iterate.phi)
            if show is not None:
                show(Progress(iteration, -iterate.value / 2, max(iterate.gain, 0) / 2))

        search = Search(criterion, control.tolerance, most, report)
        if isinstance(criterion, stochastic.MonteCarlo):
            point, converged, noise = stochastic.maximise(search, start)
        else:
            climb = em.maximise if control.algorithm == "em" else Search.best
            (point, converged), noise = climb(search, start), np.empty((0, len(start)))
            point = _without_uninformed(model, search, point)
    posterior = Posterior(model, criterion, point, control)
    estimates = collect(posterior, search, converged)
    if len(noise):
        changes = posterior.changes_along(noise)[0]
        estimates.monte_carlo = {name: np.linalg.norm(own, axis=0) for name, own in changes.items()}
    if checkpoint and converged:
        checkpoint.remove()
    if not converged:
        message = f"the fit stopped after {len(search.history) - 1} iterations without converging"
        if is_degenerate(point):
            estimates.notes.append(UNBOUNDED)
            message += f". {UNBOUNDED}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return model.layout, estimates, posterior


@contextmanager
def _failures_named(model: Model) -> Iterator[None]:
    try:
        yield
    except NoResidualError as error:
        sizes = [np.trace(matrix) for matrix in model.problem.matrices(error.phi)]
        culprit = f"the term {list(model.bases)[np.argmax(sizes)]!r}" if sizes else "the model"
        raise InputError(
            f"no residual variance is left: {culprit} fits the response exactly"
        ) from None
    except np.linalg.LinAlgError:
        raise InputError(
            "the residual covariance of some unit, or a relationship, is not positive definite"
        ) from None
    except NotPositiveDefiniteError as error:
        raise InputError(
            f"the equations are singular at {_equation_name(model, error.equation)}: it is "
            "nearly aliased with other effects, or the variances are too far apart"
        ) from None


def _criterion(model: Model, system: System, control: Control) -> Criterion:
    if not isinstance(system, Iterative):
        return Criterion(model.problem, system)
    if control.algorithm == "em" or model.specification.method == "anova":
        raise InputError("EM and moments need the equations' factor; use solver='direct'")
    colours = [
        model.related[name].colour if name in model.related else None for name in model.bases
    ]
    criterion = stochastic.MonteCarlo(model.problem, system, colours, control.seed)
    if control.warm_start is not None:
        criterion.guess = warm_start(model, control.warm_start)
    return criterion


def _by_moments(model: Model, criterion: Criterion, control: Control) -> Fitted:
    formula, specification = model.layout.formulas[0], model.specification
    terms = [term.coefficients for term in model.layout.terms.values()]
    extras = (
        formula.offsets,
        specification.related,
        specification.variances,
        specification.residual_term,
    )
    if formula.fixed != ((),) or terms != [[INTERCEPT]] or model.weights is not None or any(extras):
        raise InputError(
            "method='anova' is for the one-way model 'y ~ 1 + (1 | group)', with no weights, "
            "relationship or residual structure; use 'reml' for any other"
        )
    (name,) = model.bases
    table = moments.one_way(model.response, model.problem.design.parts[0].node)
    if table["MSW"] <= 1e-14 * table["MSB"]:
        raise InputError(
            f"no residual variance is left: the term {name!r} fits the response exactly"
        )
    search = Search(criterion, control.tolerance, 0)
    variances = {name: max(table["sigma2_b"], 0.0), RESIDUAL: table["MSW"]}
    point = criterion.evaluate(model.start(variances))
    assert point is not None
    search.record(point, 0.0)
    posterior = Posterior(model, criterion, point, control)
    posterior.spread = moments.changes(table) * model.start({name: 1.0, RESIDUAL: 1.0})
    return model.layout, replace(collect(posterior, search, True), moments=table), posterior


def _without_uninformed(model: Model, search: Search, point: Point) -> Point:
    """Covariances that the data do not reach were free to keep their matrix semidefinite. Set a
    term's to zero, for the sake of its BLUPs, if that is still a covariance matrix."""
    stray = model.uninformed & ~search.space.open & (np.abs(point.phi) > 1e-12)
    if not stray.any():
        return point
    phi = np.where(stray, 0.0, point.phi)
    if all(np.linalg.eigvalsh(matrix)[0] > -1e-12 for matrix in model.problem.matrices(phi)):
        return search.criterion.evaluate(phi) or point
    return point


def _equation_name(model: Model, equation: int) -> str:
    design = model.problem.design
    if 0 <= equation < design.random_size:
        term = bisect.bisect(design.offsets, equation) - 1
        name = list(model.bases)[term]
        node = (equation - design.offsets[term]) // design.parts[term].width
        return f"level {model.layout.levels[name][node]!r} of {name!r}"
    traits = zip(model.fixed, model.fixed_equations, model.layout.codings, strict=True)
    for basis, equations, coding in traits:
        columns = np.concatenate([basis.dense, basis.sparse])
        for name in coding.names(columns[equations == equation]):
            return f"the fixed effect {name!r}"
    return "one effect"
