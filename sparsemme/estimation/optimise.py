"""Average-information trust-region steps, from one start and from its rivals."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from sparsemme.arrays import Floats
from sparsemme.errors import NotPositiveDefiniteError
from sparsemme.estimation.criterion import Criterion, Point
from sparsemme.estimation.rivals import far_start, rivals
from sparsemme.estimation.space import Space
from sparsemme.estimation.step import Quadratic, Step

SLOW = 6  # iterations
NEAR = 1.0  # a predicted gain below this is within a standard error of the maximum
CHEAP = 2e7  # the cost of a factorisation, in flops, below which rivals are tried
DEGENERATE = 1e8  # an entry of R^-1, in the engine's units
AGREED = 1e-4  # a gain that rounding can explain there
VANISHED = 1e-12  # a residual variance below this share of y's is beyond double precision


class Iterate(NamedTuple):
    phi: Floats
    value: float
    gain: float
    factorisations: int


class NoResidualError(ArithmeticError):
    """The likelihood grows without bound as the residual variance goes to zero."""

    def __init__(self, phi: Floats) -> None:
        super().__init__()
        self.phi = phi


@dataclass
class Search:
    """One search for the maximum, with its record."""

    criterion: Criterion
    tolerance: float
    max_iterations: int
    report: Callable[[int, Iterate], None] | None = None
    history: list[Iterate] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.space = Space(self.criterion.problem.structures)

    def record(self, point: Point, gain: float) -> None:
        factorisations = self.criterion.system.factorisations
        self.history.append(Iterate(point.phi, point.value, gain, factorisations))
        if self.report is not None:
            self.report(len(self.history) - 1, self.history[-1])
        vanished = self.space.open & self.space.variance & (point.phi < VANISHED)
        if (vanished & (point.gradient * point.phi > 0.3)).any():
            raise NoResidualError(point.phi)

    def attempt(self, phi: Floats, ceiling: float) -> Point | None:
        try:
            return self.criterion.evaluate(phi, ceiling)
        except (NotPositiveDefiniteError, np.linalg.LinAlgError):
            return None

    def climb(self, start: Floats) -> tuple[Point, bool]:
        """The maximum reached from a start, and whether it is certified.

        The one rule: the predicted gain is below the tolerance, and no free direction has
        negative curvature. A gain that rounding hides from the likelihood also counts as none.
        """
        point = self.criterion.evaluate(start)
        assert point is not None
        if self.space.size == 0:
            self.record(point, 0.0)
            return point, True
        radius, correction = math.inf, None
        for iteration in range(self.max_iterations + 1):
            model = self._model(point, correction)
            step = best = model.step()
            self.record(point, best.gain)
            trial, fall = None, 0.0
            if best.gain < self.tolerance and (trial := self._escape(point, model)) is None:
                return self._verdict(point, model)
            running_away = best.gain > NEAR and is_degenerate(point, 100.0)
            if iteration == self.max_iterations or running_away:
                break
            while trial is None:
                step = best if best.length <= radius else model.step(radius)
                trial = self.attempt(step.phi, point.value + point.noise)
                fall = -math.inf if trial is None else point.value - trial.value
                if fall < 0.1 * step.gain:
                    noisy = point.noise > 100 * self.tolerance or trial is None
                    if best.gain < point.noise and noisy:
                        return self._verdict(point, model)
                    if step.gain < 1e-3 * self.tolerance:
                        return point, False
                    if trial is None or step.gain > point.noise:
                        radius = 0.4 * step.length
                elif fall > 0.5 * step.gain:
                    radius *= 4
            if iteration > SLOW and correction is not None and fall > 1.5 * step.gain > point.noise:
                trial = self._further(model, step, trial)
            near = abs(best.gain) < NEAR
            correction = _secant(point, trial, correction, model.basis) if near else None
            point = trial
        return point, False

    def _model(self, point: Point, correction: Floats | None) -> Quadratic:
        return Quadratic(self.space, point, correction, self.criterion.design.rows)

    def _escape(self, point: Point, model: Quadratic) -> Point | None:
        """A better point along negative curvature, if there is one."""
        ceiling = point.value - self.tolerance - point.noise
        trials = (self.attempt(escape.phi, ceiling) for escape in model.escapes())
        return next(filter(None, trials), None)

    def _further(self, model: Quadratic, step: Step, best: Point) -> Point:
        """Go on along a step that gained more than predicted, as on a ridge or a flat tail."""
        for stretch in (3.0, 9.0, 27.0, 81.0):
            trial = self.attempt(model.along(stretch * step.move).phi, best.value - best.noise)
            if trial is None:
                break
            best = trial
        return best

    def _verdict(self, point: Point, model: Quadratic) -> tuple[Point, bool]:
        """Near a singular R the secants are mostly rounding, so the plain model must agree."""
        if is_degenerate(point) and self._model(point, None).step().gain > AGREED:
            return point, False
        return _at_limit(point, model), True

    def best(self, start: Floats) -> tuple[Point, bool]:
        """Climb from the start and, where factoring is cheap, from any promising rival start."""
        point, converged = self.climb(start)
        if self.criterion.system.cost > CHEAP:
            return point, converged
        if not converged and is_degenerate(point):
            other = self._challenge(far_start(self.criterion.problem), math.inf)
            point, converged = other or point, other is not None
        for rival in rivals(self.criterion, self.space, point) if converged else ():
            ceiling = point.value - 10 * self.tolerance - point.noise
            point = self._challenge(rival, ceiling) or point
        return point, converged

    def _challenge(self, start: Floats, ceiling: float) -> Point | None:
        """A certified maximum below the ceiling. Only then does its climb join the history."""
        kept, self.history = self.history, []
        with suppress(NotPositiveDefiniteError, NoResidualError, np.linalg.LinAlgError):
            point, certified = self.climb(start)
            if certified and point.value < ceiling:
                self.history = kept + self.history
                return point
        self.history = kept
        return None


def is_degenerate(point: Point, margin: float = 1.0) -> bool:
    """Whether R is nearly singular, as it becomes where the likelihood has no maximum."""
    residual = point.solution.residual
    return residual is not None and bool(residual.precision.max() > margin * DEGENERATE)


def _at_limit(point: Point, model: Quadratic) -> Point:
    """A residual variance that is as good as zero, taken to zero."""
    vanishing = model.space.variance & (np.abs(model.limit) < 1e-9 * point.phi)
    move = np.where(vanishing, 0.0, model.limit) - point.phi
    if not move.any():
        return point
    value = point.value + float(point.gradient @ move)
    return replace(point, estimate=point.phi + move, value=value)


def _secant(old: Point, new: Point, correction: Floats | None, basis: Floats) -> Floats:
    """Learn the Hessian's departure from the average information from the gradient's change.

    Powell's symmetric update, least in the metric of the information. On small data the two
    differ enough to make plain steps converge slowly.
    """
    move = new.phi - old.phi
    known = (old.information + new.information + old.curvature + new.curvature) / 2
    correction = np.zeros(known.shape) if correction is None else correction
    error = new.gradient - old.gradient - (known + correction) @ move
    local = lapack.dgesv(basis, move)[2]
    dual = lapack.dgesv(basis.T, 0.01 * local)[2] + known @ move
    along = float(dual @ move)
    if not along > 0:
        return correction
    change = np.outer(error - dual * (float(error @ move) / along / 2), dual / along)
    return np.asarray(correction + change + change.T)
