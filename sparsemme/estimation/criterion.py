"""-2 log likelihood, restricted or not, with its exact gradient and average information.

With P = V^-1 - V^-1 X (X'V^-1 X)^-1 X'V^-1, the derivative by a parameter is
trace - data = tr(P dV) - y'P dV P y, and the average information is y'P dV_i P dV_j P y.
A lone residual variance s2 is taken out of the equations, which then see S / s2 and R = I.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.covariance.residual import Residual
from sparsemme.equations.direct import Direct
from sparsemme.equations.system import System
from sparsemme.estimation.problem import Problem
from sparsemme.lazy import lazy
from sparsemme.linalg.dense import eigh, inner

EPSILON = float(np.finfo(float).eps)
#: The least variance ratio. Each tiny column of L scales whole rows of the equations, so what is
#: later divided by it keeps its relative accuracy, while its effect is far below rounding.
FLOOR = 1e-30


@dataclass(frozen=True)
class Solution:
    """The equations solved at phi, for x = T v."""

    phi: Floats
    scale: float  # s2, or 1 where R is structured
    roots: list[Floats]  # L, with orthogonal columns
    residual: Residual | None
    v: Floats
    x: Floats
    penalised: float  # e'R^-1 e + v'K^-1 v
    unexplained: float  # e'R^-1 e
    e: Floats | None


@dataclass(frozen=True)
class Point:
    """A solution with the criterion's value and derivatives there."""

    solution: Solution
    estimate: Floats  # phi; or, where that only stands in for a singular R, its limit
    value: float
    noise: float  # the rounding error that `value` may have
    trace: Floats
    data: Floats
    gradient: Floats
    information: Floats
    curvature: Floats  # the part of the Hessian that comes from S being nonlinear in phi

    @property
    def phi(self) -> Floats:
        return self.solution.phi


def _root(matrix: Floats, floor: float) -> Floats:
    values, vectors = eigh(matrix)
    return np.asarray(vectors * np.sqrt(np.maximum(values, floor)))


def inverse_root(root: Floats) -> Floats:
    return np.asarray((root / (root * root).sum(axis=0)).T)


class Criterion:
    """Evaluates one problem on one solver's workspace."""

    floor = FLOOR
    stationary = True  # whether `effects` solves the equations exactly

    def __init__(self, problem: Problem, system: System) -> None:
        self.problem, self.system, self.design = problem, system, problem.design
        self.phi = np.empty(0)  # where the system was last prepared
        self._residual: Residual | None = None
        self._side: tuple[Floats, float] | None = None

    @property
    def direct(self) -> Direct:
        assert isinstance(self.system, Direct)
        return self.system

    @lazy
    def _constant(self) -> float:
        pairs = zip(self.design.priors, self.design.parts, strict=False)
        relationships = sum(part.width * prior.log_determinant() for prior, part in pairs)
        return self.problem.constant + self.problem.degrees * math.log(2 * math.pi) + relationships

    @lazy
    def _prior_stiffness(self) -> float:
        return sum(float(p.diagonal().mean()) for p in self.design.priors if p.dense is not None)

    def prepare(self, phi: Floats) -> tuple[float, Residual | None]:
        """Get the system ready to solve at phi."""
        problem, scale, residual = self.problem, 1.0, None
        self.phi, self.system.holds = phi, "nothing"
        own = phi[problem.slices[-1]]
        if problem.units is None:
            scale = float(problem.structures[-1].matrix(own)[0, 0])
        else:
            if self._residual is None or len(own):
                self._residual, self._side = problem.units.at(problem.structures[-1], own), None
                self.system.weigh(problem.precision(self._residual))
            residual = self._residual
        floor = self.floor if len(phi) else FLOOR
        self.system.update([_root(matrix / scale, floor) for matrix in problem.matrices(phi)])
        return scale, residual

    def effects(self, side: Floats, scale: float) -> Floats:
        return self.system.solve(side)

    def side(self) -> tuple[Floats, float]:
        """W'R^-1 y, in a row, and y'R^-1 y."""
        if self._side is None:
            weighted = self.system.weighted(self.problem.y[None])
            self._side = self.design.transposed_times(weighted), float(weighted[0] @ self.problem.y)
        return self._side

    def solve(self, phi: Floats) -> Solution:
        design, system, y = self.design, self.system, self.problem.y
        scale, residual = self.prepare(phi)
        side, total = self.side()
        roots = system.roots
        v = self.effects(design.rotate(side, roots), scale)
        x = design.rotate(v, [root.T for root in roots])
        penalty = 0.0
        for term, prior in enumerate(design.priors):
            mine = design.block(v[0], term)
            penalty += float(np.vdot(mine, prior.times(mine)))
        unexplained, e = total - float(side[0] @ x[0]) - penalty, None
        cancels = unexplained < total * max(1e-4, design.rows * 1e-8)
        if cancels or residual is not None or not self.stationary:
            e = y - design.times(x)[0]
            unexplained = float(system.weighted(e[None])[0] @ e)
        penalised = unexplained + penalty
        return Solution(phi, scale, roots, residual, v[0], x[0], penalised, unexplained, e)

    def value(self, solution: Solution, profiled: bool = False) -> float:
        """The criterion at the latest solution; `profiled`, with all variances rescaled at best."""
        degrees = self.problem.degrees
        scale = solution.penalised / degrees if profiled else solution.scale
        value = self.direct.log_determinant(self.problem.restricted) + self._constant
        if solution.residual is not None:
            value += solution.residual.log_determinant
        return value + degrees * math.log(scale) + solution.penalised / scale

    def evaluate(self, phi: Floats, ceiling: float = math.inf) -> Point | None:
        """The point at phi, unless its value is above the ceiling, which spares the inverse."""
        problem, solution = self.problem, self.solve(phi)
        if len(phi) == 0:
            vectors, matrices = np.empty((3, 0)), np.empty((2, 0, 0))
            return Point(solution, phi, self.value(solution), 0.0, *vectors, *matrices)
        scores = self.scores(solution.v, solution.roots)
        information = self._average_information(solution, scores)
        value = self.value(solution)
        if value > ceiling:
            return None
        (trace, of_trace), (data, of_data) = self._trace(solution), self._data(solution, scores)
        slopes = [one - two for one, two in zip(of_trace, of_data, strict=True)]
        curvature = np.zeros(information.shape)
        for structure, mine, slope in zip(problem.structures, problem.slices, slopes, strict=False):
            if not structure.linear:
                curvature[mine, mine] = structure.curvature(phi[mine], slope)
        stiffness = max([1.0, *(float(np.vdot(root, root)) for root in solution.roots)])
        stiffness += self._prior_stiffness
        if solution.residual is not None:
            stiffness *= max(1.0, float(solution.residual.precision.max()))
        noise = 8 * EPSILON * (abs(value) + self.design.rows * stiffness)
        return Point(solution, phi, value, noise, trace, data, trace - data, information, curvature)

    def gradient(self, phi: Floats) -> Floats:
        solution = self.solve(phi)
        self.direct.log_determinant(self.problem.restricted)
        data = self._data(solution, self.scores(solution.v, solution.roots))[0]
        return np.asarray(self._trace(solution)[0] - data)

    def scores(self, v: Floats, roots: list[Floats]) -> list[tuple[Floats, Floats]]:
        """K a and a for each term, where a = Z'R^-1 e. K a = v L^-1 needs no K."""
        kas = [self.design.block(v, term) @ inverse_root(root) for term, root in enumerate(roots)]
        return [(ka, prior.times(ka)) for ka, prior in zip(kas, self.design.priors, strict=True)]

    def _by_parameter(self, phi: Floats, matrices: list[Floats]) -> Floats:
        """tr(M dS) for each term's parameters, leaving the residual's to be filled."""
        problem, result = self.problem, np.empty(len(phi))
        for term, matrix in enumerate(matrices):
            changes = problem.derivatives(phi, term).reshape(-1, matrix.size)
            result[problem.slices[term]] = changes @ matrix.ravel()
        return result

    def _trace(self, solution: Solution) -> tuple[Floats, list[Floats]]:
        """The first part of the gradient; and of D, the derivative by each term's S."""
        problem, own, residual = self.problem, self.problem.slices[-1], solution.residual
        with_rows = residual is not None and own.stop > own.start
        halves, row_traces = self.direct.traces(problem.restricted, with_rows)
        pairs = list(zip(halves, solution.roots, strict=True))
        matrices = [half @ inverse_root(root) / solution.scale for half, root in pairs]
        trace = self._by_parameter(solution.phi, matrices)
        if residual is None:  # tr(P V) is the degrees of freedom
            trace[own] = (problem.degrees - sum(np.vdot(*pair) for pair in pairs)) / solution.scale
        elif row_traces is not None:
            trace[own] = residual.trace(row_traces, 1.0)
        return trace, matrices

    def _data(
        self, solution: Solution, scores: list[tuple[Floats, Floats]]
    ) -> tuple[Floats, list[Floats]]:
        """The second part of each."""
        units, own, e = self.problem.units, self.problem.slices[-1], solution.e
        matrices = [ka.T @ a / solution.scale**2 for ka, a in scores]
        data = self._by_parameter(solution.phi, matrices)
        if solution.residual is None:
            data[own] = solution.unexplained / solution.scale**2
        elif units is not None and e is not None and own.stop > own.start:
            products = e.repeat(np.diff(units.start)) * e[units.others]
            data[own] = -solution.residual.trace(products, 0.0)
        return data, matrices

    def _average_information(
        self, solution: Solution, scores: list[tuple[Floats, Floats]]
    ) -> Floats:
        """f_i' P f_j for the variates f_i = dV_i P y. A term's variate is Z g, g = (K a) dS."""
        problem, design, system, phi = self.problem, self.design, self.system, solution.phi
        pushed = np.zeros((len(phi), design.size))  # W' R^-1 f
        gram = np.zeros((len(phi), len(phi)))  # f' R^-1 f
        own, directions = problem.slices[-1], []
        for term, (ka, a) in enumerate(scores):
            directions.append((ka @ problem.derivatives(phi, term)).reshape(-1, ka.size))
            system.add_cross_product(term, directions[-1], pushed[problem.slices[term]])
            if solution.residual is None:  # the residual's variate is e, and Z'e = a
                design.block(pushed[own], term)[...] = a
        if solution.residual is None:
            gram[own, own] = solution.unexplained
        elif own.stop > own.start and solution.e is not None:
            f, weighted = solution.residual.variates(solution.e, np.eye(own.stop - own.start))
            pushed[own], gram[own, own] = design.transposed_times(weighted), inner(f.T, weighted.T)
        for term, g in enumerate(directions):
            mine = problem.slices[term]
            gram[mine] = g @ pushed[:, design.offsets[term] : design.offsets[term + 1]].T
            gram[own, mine] = gram[mine, own].T
        information = (gram + gram.T) / 2 - system.quadratic(design.rotate(pushed, solution.roots))
        return np.asarray(information / solution.scale**3)
