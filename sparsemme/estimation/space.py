"""The feasible parameters: a product of semidefinite cones and intervals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.covariance.base import Cone, Packing, Structure, count, packing
from sparsemme.estimation.criterion import Point
from sparsemme.linalg.dense import eigh

SINGULAR = 1e-8  # a variance ratio that counts as zero; lme4's tolerance, squared


class Block(NamedTuple):
    """A matrix of parameters that must stay positive semidefinite."""

    span: slice
    packing: Packing


class Face(NamedTuple):
    """The directions, in columns, in which the parameters are free to move both ways."""

    basis: Floats
    curvature: Floats  # what bending along the boundary adds to a Hessian by phi


class Space:
    """`open` marks the residual's parameters, which may near their boundary but not reach it."""

    def __init__(self, structures: Sequence[Structure]) -> None:
        self.size = sum(structure.parameters for structure in structures)
        self.lower, self.upper = np.full(self.size, -np.inf), np.full(self.size, np.inf)
        self.blocks: list[Block] = []
        self.variance, self.interval, self.open = np.zeros((3, self.size), bool)
        self.open[self.size - structures[-1].parameters :] = True
        first = 0
        for constraint in (c for structure in structures for c in structure.constraints):
            span = slice(first, first := first + count([constraint]))
            if not isinstance(constraint, Cone):
                self.lower[span], self.upper[span] = constraint
                self.interval[span] = True
            elif constraint.size == 1:
                self.lower[span], self.variance[span] = 0.0, True
            else:
                self.blocks.append(Block(span, packing(constraint.size)))

    def project(self, z: Floats, lower: Floats, upper: Floats) -> tuple[Floats, Floats | None]:
        """The nearest point in the cones and these bounds, and the projection's Jacobian.

        The Jacobian is None if z is feasible as it is.
        """
        x = np.minimum(np.maximum(z, lower), upper)
        inside = x == z
        jacobian = None if inside.all() else np.diag(inside.astype(float))
        for span, packed in self.blocks:
            values, vectors = eigh(packed.unpack(z[span]))
            if values[0] >= 0:
                continue
            jacobian = np.eye(self.size) if jacobian is None else jacobian
            kept, size = np.maximum(values, 0.0), np.abs(values) + 1e-300
            x[span] = packed.pack((vectors * kept) @ vectors.T)
            i, j, turn = packed.rows, packed.columns, packed.congruence(vectors)
            jacobian[span, span] = (turn * ((kept[i] + kept[j]) / (size[i] + size[j]))) @ turn.T
        return x, jacobian

    def face(self, point: Point) -> Face:
        """The face of the boundary that a maximum lies on, by ratios to the residual variance."""
        phi, gradient = point.estimate, point.gradient
        zero = np.where(self.open, 1e-5 * self.interval, SINGULAR * point.solution.scale)
        free = (phi - self.lower > zero) & (self.upper - phi > zero)
        basis, curvature = np.eye(self.size), np.zeros((self.size, self.size))
        for span, packed in self.blocks:
            values, vectors = eigh(packed.unpack(phi[span]))
            null = values <= zero[span.start] + 1e-13 * values[-1]
            if not null.any():
                continue
            i, j = packed.rows, packed.columns
            basis[span, span] = packed.congruence(vectors)
            free[span] = ~(null[i] & null[j])
            # Turning the range by B raises the null block by B' S^+ B, at the slope found there.
            inverse = (vectors[:, ~null] / values[~null]) @ vectors[:, ~null].T
            onto = vectors[:, null] @ vectors[:, null].T
            slope = onto @ packed.unpack(gradient[span]) @ onto
            units = np.array([packed.unpack(unit) for unit in np.eye(len(i))])
            turned = (slope @ units @ inverse).reshape(len(i), -1)
            curvature[span, span] = 2 * turned @ units.reshape(len(i), -1).T
        return Face(basis[:, free], curvature)
