"""The quadratic model of the criterion at a point, minimised over the feasible parameters.

The model is in the covariances themselves, where it is nearly exact, and its minimum over the
cones lands on a zero variance or a correlation of 1 in one step. So its predicted gain is zero
only where the conditions for a maximum on the boundary hold.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from sparsemme.arrays import Floats
from sparsemme.estimation.criterion import Point
from sparsemme.estimation.space import Space
from sparsemme.linalg.dense import eigh

UNINFORMED = 1e-7  # a trace below this, in the engine's units, is rounding error
RIDGE = 1e-9
KEPT = 0.02  # the least share of a residual variance that one step leaves
SPENT = 1e-6  # the degrees of freedom, a row, at which a residual variance is as good as zero
FAINT = 5e-4  # a residual's standard deviation that is as good as zero, if it has little effect
REACH = 1.5  # the furthest that one step moves a parameter in an interval


class Step(NamedTuple):
    phi: Floats
    gain: float  # the fall in -2 log likelihood that the model predicts
    move: Floats  # in the model's coordinates

    @property
    def length(self) -> float:
        return math.sqrt(self.move @ self.move)


class Quadratic:
    """Works in z = B^-1 phi, where the information is near the identity and cones stay cones."""

    def __init__(self, space: Space, point: Point, correction: Floats | None, rows: int) -> None:
        self.space, self.phi = space, point.phi
        basis, ratio = self._coordinates(point)
        hessian = point.information
        if correction is None:
            # Far from the maximum, the average information is about `ratio` times the expected
            # one, whose step is exact for balanced data.
            hessian = (basis / np.sqrt(ratio)).T @ hessian @ (basis / np.sqrt(ratio))
        else:
            hessian = basis.T @ (hessian + correction) @ basis
        if point.curvature.any():
            hessian = hessian + basis.T @ point.curvature @ basis
        size = np.abs(hessian.diagonal())
        for span, _ in space.blocks:
            size[span] = size[span].mean()
        scale = 1 / np.sqrt(np.maximum(size, UNINFORMED))
        self.basis = basis * scale
        self.hessian = hessian * scale * scale[:, None]
        self.gradient = point.gradient @ self.basis
        values, self._vectors = eigh(self.hessian)
        self._values = np.abs(values) + RIDGE

        # Measure from the corner of the region that this step may reach.
        here = lapack.dgesv(basis, self.phi)[2]
        corner, spent = self._corner_of(here, min(SPENT * rows, 0.1))
        self.limit = self.phi - basis @ spent
        self._here, self._corner = (here - corner) / scale, basis @ corner
        self._lower, self._upper = space.lower, space.upper
        if space.interval.any():
            share, unit = np.where(space.open, 0.8, 1.0), self.basis.diagonal()
            reach = REACH * np.maximum(1.0, np.abs(self.phi) * np.isinf(space.upper))
            down = np.minimum(share * (self.phi - space.lower), reach)
            up = np.minimum(share * (space.upper - self.phi), reach)
            deviation = space.open & space.interval & (space.lower == 0)
            gone = deviation & (self.phi < FAINT) & (np.abs(point.gradient * self.phi) < 0.01)
            gone &= point.gradient > 0
            down[gone] = self.limit[gone] = 0.0
            unit = np.where(space.interval, unit, 1.0)
            self._lower = np.where(space.interval, (self.phi - down) / unit, space.lower)
            self._upper = np.where(space.interval, (self.phi + up) / unit, space.upper)

    def _corner_of(self, degrees: Floats, least: float) -> tuple[Floats, Floats]:
        """How low the residual's variances may go, and the part of them that is already spent.

        The equations need R^-1, and lose digits as it grows. So a residual variance stops where it
        carries `least` degrees of freedom, and the criterion is extrapolated from there to zero.
        """

        def split(x: Floats) -> tuple[Floats, Floats]:
            return np.minimum(x, np.maximum(KEPT * x, least)), x * (x < 2 * least)

        corner, spent = split(degrees * (self.space.open & self.space.variance))
        for span, packed in self.space.blocks:
            if self.space.open[span.start]:
                values, vectors = eigh(packed.unpack(degrees[span]))
                corner[span], spent[span] = (
                    packed.pack((vectors * x) @ vectors.T) for x in split(values)
                )
        return corner, spent

    def _coordinates(self, point: Point) -> tuple[Floats, Floats]:
        """A basis in which each cone's trace matrix is I and its data matrix is diagonal."""
        trace = np.where(self.space.variance, np.abs(point.trace) + UNINFORMED, 1.0)
        ratio = np.where(self.space.variance, (np.abs(point.data) + UNINFORMED) / trace, 1.0)
        basis = np.diag(1 / trace)
        for span, packed in self.space.blocks:
            values, vectors = eigh(packed.unpack(point.trace[span]))
            floor = UNINFORMED + 1e-13 * values[-1]
            values = np.abs(values) + floor
            white = vectors / np.sqrt(values)
            data = white.T @ packed.unpack(point.data[span]) @ white + np.diag(floor / values)
            ratios, turn = eigh(data)
            basis[span, span] = packed.congruence(white @ turn)
            ratio[span] = np.abs(ratios[packed.rows] + ratios[packed.columns]) / 2 + 1e-12
        return basis, ratio

    def error(self, slope: Floats) -> float:
        """Roughly, the standard error of a function of phi with this slope."""
        along = slope @ self.basis @ self._vectors
        return float(np.sqrt(2 * along @ (along / (self._values + 1e-3))))

    def step(self, radius: float = np.inf) -> Step:
        """The model's feasible minimum, damped until it lies within the trust radius."""
        damping = 0.0
        while damping < 1e30:
            x = self._minimum(self._values + damping)
            if x is not None and (step := self._to(x)).length <= radius:
                return step
            damping = max(3 * damping, 0.3 * float(self._values.min()), 1e-7)
        return Step(self.phi, 0.0, np.zeros(len(self.phi)))

    def _to(self, x: Floats) -> Step:
        move = x - self._here
        gain = -float(self.gradient @ move + self._values @ (move @ self._vectors) ** 2 / 2)
        phi = np.maximum(self.basis @ x + self._corner, self.space.lower)
        return Step(np.minimum(phi, self.space.upper), gain, move)

    def along(self, move: Floats) -> Step:
        """The feasible step nearest to a move."""
        return self._to(self.space.project(self._here + move, self._lower, self._upper)[0])

    def _minimum(self, values: Floats) -> Floats | None:
        """Semismooth Newton on g + H (x - here) + z - x = 0, where x is the projection of z."""
        vectors, here, gradient = self._vectors, self._here, self.gradient
        free = here - vectors @ (gradient @ vectors / values)
        if self.space.project(free, self._lower, self._upper)[1] is None:
            return np.asarray(free)
        hessian, identity = (vectors * values) @ vectors.T, np.eye(len(here))
        weight = max(1.0, float(values.min()))

        def equation(z: Floats) -> tuple[Floats, Floats, Floats, float]:
            x, jacobian = self.space.project(z, self._lower, self._upper)
            error = (gradient + hessian @ (x - here)) / weight + z - x
            return x, identity if jacobian is None else jacobian, error, float(error @ error)

        z = here - gradient / weight
        x, jacobian, error, size = equation(z)
        for _ in range(40):
            if size < 1e-26 * float(z @ z) + 1e-10 * float((x - here) @ (x - here)) * values.min():
                return x
            move = lapack.dgesv(hessian @ jacobian / weight + identity - jacobian, error)[2]
            for _ in range(12):
                trial = equation(z - move)
                if trial[3] < 4 * size:
                    break
                move = move / 4
            z, (x, jacobian, error, size) = z - move, trial
        return None

    def escapes(self) -> list[Step]:
        """Steps both ways along negative curvature among the parameters that are not held."""
        pressed = np.abs(self.gradient) > 1e-3
        for span, _ in self.space.blocks:
            pressed[span] = True
        if not self.space.interval.any() or pressed.all():
            return []
        values, vectors = eigh(self.hessian[np.ix_(~pressed, ~pressed)])
        if values[0] > -1e-4:
            return []
        direction = np.zeros(len(pressed))
        direction[~pressed] = vectors[:, 0]
        return [self.along(length * direction) for length in (1.0, -1.0, 0.1, -0.1)]
