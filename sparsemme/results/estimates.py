"""A fit's numbers in the user's units, as plain arrays with no tie to the training rows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

from sparsemme.arrays import Floats, Ints, Sparse
from sparsemme.estimation.optimise import Search
from sparsemme.inference.posterior import Posterior
from sparsemme.results import diagnosis


@dataclass
class Estimates:
    formula: list[str]
    residual: str | None
    method: str
    solver: str
    loglik: float
    nobs: int
    parameters: int  # fixed effects and free variance parameters
    converged: bool
    evaluations: int
    rounds: int  # of conjugate gradients
    history: list[list[float]]  # log-likelihood, predicted gain, factorisations so far
    boundary: list[str]  # the terms whose covariance is singular
    held: list[str]  # the terms whose covariance was given
    related: dict[str, float]  # by related term: the genetic variance as a multiple of its own
    dropped: dict[str, int]
    notes: list[str]
    labels: dict[str, list[str]]
    covariances: dict[str, Floats]
    named: dict[str, dict[str, float]]  # by term: a structure's other parameters
    effects: dict[str, Floats]  # by term, with axes (level, coefficient)
    beta: list[Floats]  # by trait, for every column of X
    kept: list[Ints]
    probes: list[Floats]
    moments: dict[str, float] = field(default_factory=dict)  # the one-way table, for method="anova"
    monte_carlo: dict[str, Floats] = field(default_factory=dict)  # each covariance's error


class Uncertainty(Protocol):
    """Error variances, computed when first wanted or read from a saved fit."""

    @property
    def fixed_errors(self) -> Floats: ...

    def effect_errors(self, name: str, with_fixed: bool = True) -> Floats: ...

    def fixed_covariance(self, rows: Sparse) -> Floats: ...

    def prediction_variances(self, fixed: Sparse, random: dict[str, Sparse]) -> Floats: ...

    @property
    def spreads(self) -> tuple[dict[str, Floats], dict[str, dict[str, float]]]: ...

    @property
    def exposures(self) -> dict[str, Floats]: ...

    @property
    def markers(self) -> dict[str, dict[str, Any]]: ...

    def relatives(self, name: str) -> tuple[Floats, Floats]: ...


def collect(posterior: Posterior, search: Search, converged: bool) -> Estimates:
    model, problem, point = posterior.model, posterior.problem, posterior.point
    specification, design, x = model.specification, problem.design, point.solution.x
    labels, formula = model.labels(), specification.formula
    free = sum(structure.parameters - structure.redundant for structure in problem.structures)
    return Estimates(
        formula=[formula] if isinstance(formula, str) else list(formula),
        residual=specification.residual,
        method=specification.method,
        solver=posterior.solver,
        loglik=-point.value / 2,
        nobs=design.rows,
        parameters=design.size - design.random_size + free,
        converged=converged,
        evaluations=search.criterion.system.factorisations,
        rounds=search.criterion.system.rounds,
        history=[[-i.value / 2, max(i.gain, 0.0) / 2, i.factorisations] for i in search.history],
        boundary=diagnosis.boundary(posterior),
        held=[name for name in labels if name in specification.variances],
        related={
            name: diagnosis.genetic_multiple(name, own) for name, own in model.related.items()
        },
        dropped=model.dropped,
        notes=diagnosis.notes(posterior),
        labels=labels,
        covariances=model.describe(point.estimate),
        named=model.named(point.estimate),
        effects={name: design.block(x, t) @ a.T for t, (name, a) in enumerate(model.bases.items())},
        beta=model.beta(x),
        kept=[basis.kept for basis in model.fixed],
        probes=[basis.probes for basis in model.fixed],
    )
