"""Profile-likelihood limits, by the same optimiser on a constrained criterion."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.covariance.base import COMPLEX_STEP
from sparsemme.estimation.criterion import Criterion, Point
from sparsemme.estimation.optimise import NoResidualError, Search
from sparsemme.estimation.step import Quadratic
from sparsemme.inference.posterior import Posterior

SLACK = 0.03  # in standard errors: tight enough for a profile that is concave near zero
Function = Callable[[Floats], complex]  # of phi, which may be complex


def slope(function: Function, phi: Floats) -> Floats:
    steps = phi + 1j * COMPLEX_STEP * np.eye(len(phi))
    return np.array([function(step).imag / COMPLEX_STEP for step in steps])


class _Pulled(Criterion):
    """Adds ((function - target) / slack)^2. Wherever that ends, it is exactly on the profile."""

    def __init__(self, base: Criterion, function: Function, target: float, slack: float) -> None:
        super().__init__(base.problem, base.system)
        self.function, self.target, self.slack = function, target, slack

    def strain(self, phi: Floats) -> float:
        return (self.function(phi).real - self.target) / self.slack

    def evaluate(self, phi: Floats, ceiling: float = inf) -> Point | None:
        strain = self.strain(phi)
        point = super().evaluate(phi, ceiling - strain**2)
        if point is None:
            return None
        pull = slope(self.function, phi) / self.slack
        return replace(
            point,
            value=point.value + strain**2,
            gradient=point.gradient + 2 * strain * pull,
            curvature=point.curvature + 2 * np.outer(pull, pull),
        )


class _Held(Criterion):
    """Solves the equations subject to contrast' v = target."""

    stationary = False

    def __init__(self, base: Criterion, contrast: Floats, target: float) -> None:
        super().__init__(base.problem, base.system)
        self.contrast, self.target = contrast, target

    def effects(self, side: Floats, scale: float) -> Floats:
        v, along = self.system.solve(np.vstack([side, self.contrast]))
        held = v + along * (self.target - self.contrast @ v) / (self.contrast @ along)
        return np.asarray(held[None])


@dataclass
class Profile:
    """`at(z, start)` aims z standard errors from the estimate, and gives the value reached and
    the optimum there, with the criterion's value."""

    at: Callable[[float, Floats], tuple[float, Floats, float]]
    best: Point
    visited: dict[float, tuple[float, Floats, float]] = field(default_factory=dict)

    def zeta(self, z: float) -> float:
        """The signed root of the likelihood-ratio statistic."""
        if z not in self.visited:
            nearest = min([0.0, *self.visited], key=lambda seen: abs(seen - z))
            start = self.visited[nearest][1] if nearest else self.best.phi
            self.visited[z] = self.at(z, start)
        return float(np.sign(z) * max(self.visited[z][2] - self.best.value, 0.0) ** 0.5)

    def limit(self, cutoff: float) -> float:
        """Where zeta reaches the cutoff; or the end of the parameter's range, if it never does."""
        from scipy.optimize import brentq

        inside, outside = 0.0, cutoff
        while abs(self.zeta(outside)) < abs(cutoff):
            moved = abs(self.visited[outside][0] - self.visited[inside][0]) if inside else inf
            if moved <= 1e-7 * abs(self.visited[outside][0]) and abs(outside) > 7:
                return self.visited[outside][0]
            if abs(outside) > 1e6:
                return cutoff * inf
            inside, outside = outside, 2 * outside
        z = brentq(lambda z: self.zeta(z) - cutoff, inside, outside, xtol=2e-5)
        self.zeta(z)
        return self.visited[z][0]


def _climb(
    posterior: Posterior, make: Callable[[Criterion], Criterion], start: Floats
) -> tuple[Criterion, Point]:
    with posterior.borrowed() as base:
        criterion = make(base)
        return criterion, Search(criterion, posterior.control.tolerance, 100).climb(start)[0]


def of_parameters(posterior: Posterior, function: Function) -> Profile:
    """The profile of a function of the variance parameters."""
    point = posterior.point
    centre, pull = function(point.phi).real, slope(function, point.phi)
    error = (
        Quadratic(posterior.space, point, None, posterior.problem.design.rows).error(pull) or 1e-3
    )

    def at(z: float, start: Floats) -> tuple[float, Floats, float]:
        make = partial(_Pulled, function=function, target=centre + z * error, slack=SLACK * error)
        try:
            criterion, found = _climb(posterior, make, start)
        except NoResidualError:
            return 0.0, start, inf
        assert isinstance(criterion, _Pulled)
        return (
            function(found.estimate).real,
            found.phi,
            found.value - criterion.strain(found.estimate) ** 2,
        )

    return Profile(at, point)


def of_fixed(posterior: Posterior, contrast: Floats, estimate: float, error: float) -> Profile:
    """The profile, by ML, of a fixed effect given as a function of v."""
    centre = float(contrast @ posterior.point.solution.v)

    def at(z: float, start: Floats) -> tuple[float, Floats, float]:
        make = partial(_Held, contrast=contrast, target=centre + z * error)
        _, found = _climb(posterior, make, start)
        return estimate + z * error, found.phi, found.value

    return Profile(at, posterior.point)
