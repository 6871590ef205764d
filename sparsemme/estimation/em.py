"""Expectation-maximisation, from the same gradient: S becomes S - S D S / q."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.covariance.base import Cone
from sparsemme.errors import InputError
from sparsemme.estimation.criterion import Point
from sparsemme.estimation.optimise import Search
from sparsemme.estimation.problem import Problem
from sparsemme.estimation.step import Quadratic

PATIENCE = 50  # EM only creeps towards a boundary: after this many rounds, Newton steps finish


def maximise(search: Search, start: Floats) -> tuple[Point, bool]:
    """Rounds that never lower the likelihood, stopped by the same rule as any other fit."""
    criterion, space, phi = search.criterion, search.space, start
    draws = _draws(criterion.problem)
    for iteration in range(search.max_iterations + 1):
        point = criterion.evaluate(phi)
        assert point is not None
        if space.size == 0:
            break
        step = Quadratic(space, point, None, criterion.design.rows).step()
        if iteration >= PATIENCE:
            vanishing = space.open & (step.phi < 0.03 * phi)
            aim = replace(point, estimate=np.where(vanishing, 0.0, step.phi))
            if space.face(aim).basis.shape[1] < space.size:
                break
        if step.gain < search.tolerance:
            break
        search.record(point, step.gain)
        if iteration == search.max_iterations:
            return point, False
        change = phi * phi * point.gradient
        for span, packed in space.blocks:
            matrix = packed.unpack(phi[span])
            change[span] = packed.pack(matrix @ packed.unpack(point.gradient[span]) @ matrix)
        phi = phi - change / draws
    return search.climb(phi)


def _draws(problem: Problem) -> Floats:
    """For each parameter, how many independent draws the complete data have of it."""
    counts: list[float] = []
    for place, structure in enumerate(problem.structures):
        if not structure.linear:
            raise InputError(
                "EM needs unstructured, diagonal or compound-symmetric covariances; use "
                "algorithm='ai'"
            )
        every = np.arange(structure.size)
        variances = iter(structure.jacobian(np.zeros(structure.parameters), every, every))
        for cone in structure.constraints:
            assert isinstance(cone, Cone)
            own = np.array([next(variances) for _ in range(cone.size * (cone.size + 1) // 2)])
            if place < len(problem.structures) - 1:
                units = problem.design.parts[place].nodes
            elif problem.units is None:
                units = problem.design.rows
            else:
                concerned = np.asarray(own.any(axis=0))[problem.units.position]
                units = len(np.unique(problem.units.unit[concerned]))
            counts += [max(units, 1) * float(own.sum()) / cone.size] * len(own)
    return np.array(counts)
