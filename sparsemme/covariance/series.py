"""Units that are Markov series, whose R^-1 is tridiagonal: linear time at any length."""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from sparsemme.arrays import Floats, Ints
from sparsemme.covariance.base import Structure
from sparsemme.covariance.residual import Residual, Units
from sparsemme.lazy import lazy
from sparsemme.linalg.graph import inverse_permutation


class Series(Units):
    """Arrays by step follow `order`, in which each unit's rows are together and in time order."""

    def __init__(self, unit: Ints, position: Ints, order: Ints) -> None:
        self.unit, self.position = unit, position
        self.order, self.step = order, inverse_permutation(order)
        self.follows = np.append(False, np.diff(unit[order]) == 0)
        # Row i of R^-1 has its own entry, then the one before it and the one after, if any.
        has_next = np.roll(self.follows, -1)
        present = np.c_[np.ones(len(order), bool), self.follows, has_next][self.step]
        self.start = np.concatenate([[0], (1 + present[:, 1] + present[:, 2]).cumsum()])
        neighbours = self.step[:, None] + np.array([0, -1, 1], np.int32)
        self.others = order[neighbours[present]].astype(np.int32)
        self.band = (self.step[:, None] + np.array([0, len(order), len(order) + 1]))[present]
        self.now = position[order]
        self.pairs = (self.now, np.where(self.follows, np.roll(self.now, 1), self.now))

    def at(self, structure: Structure, phi: Floats) -> Residual:
        return _Chain(self, structure, phi)

    def times(self, structure: Structure, phi: Floats, z: Floats) -> Floats:
        return _Chain(self, structure, phi).times(z[None, self.order]).take(self.step)


def _later(values: Floats) -> Floats:
    return np.roll(values, -1, axis=-1)


class _Chain(Residual):
    """e_i = a_i e_(i-1) + an innovation of variance d_i, so R^-1 = B' D^-1 B with B bidiagonal."""

    def __init__(self, units: Series, structure: Structure, phi: Floats) -> None:
        self.units, self.structure, self.phi = units, structure, phi
        self.positions = np.arange(structure.size)
        variance = structure.entries(phi, self.positions, self.positions)[units.now]
        covariance = structure.entries(phi, *units.pairs) * units.follows
        self.before = np.roll(variance, 1)
        self.a = covariance / self.before
        self.d = variance - self.a * covariance
        if not (self.d > 0).all():
            raise np.linalg.LinAlgError("an innovation has no variance")
        self.off = -self.a / self.d
        self.diagonal = 1 / self.d - _later(self.a * self.off)
        self.precision = np.concatenate([self.diagonal, self.off])[units.band]
        self.log_determinant = float(np.log(self.d).sum())

    @lazy
    def changes(self) -> tuple[Floats, Floats, Floats]:
        """The derivatives of log d, and of the diagonal and the off-diagonal of R^-1."""
        units, a = self.units, self.a
        variance = self.structure.jacobian(self.phi, self.positions, self.positions)[:, units.now]
        covariance = self.structure.jacobian(self.phi, *units.pairs) * units.follows
        moved = covariance - a * np.roll(variance, 1, axis=1)
        log_d = (variance - a * (covariance + moved)) / self.d
        moved /= self.before * self.d
        off = -moved - self.off * log_d
        return log_d, _later(a * (moved - off)) - log_d / self.d, off

    def trace(self, weights: Floats, share: float) -> Floats:
        log_d, diagonal, off = self.changes
        on_diagonal, on_off = np.bincount(self.units.band, weights, 2 * len(self.d)).reshape(2, -1)
        return np.asarray(share * log_d.sum(axis=1) + diagonal @ on_diagonal + off @ on_off)

    def times(self, z: Floats) -> Floats:
        """Rows R z, by step, from the factors of R^-1, which run backwards in time."""
        solved = lapack.dpttrs(1 / self.d[::-1], -self.a[:0:-1], z[:, ::-1].T)[0]
        return np.asarray(solved.T[:, ::-1])

    def variates(self, e: Floats, directions: Floats) -> tuple[Floats, Floats]:
        """R^-1 f = -d(R^-1) e."""
        _, diagonal, off = self.changes
        e, step = e[self.units.order], self.units.step
        weighted = -directions @ (diagonal * e + off * np.roll(e, 1) + _later(off * e))
        return self.times(weighted).take(step, axis=1), weighted.take(step, axis=1)

    def colour(self, noise: Floats) -> Floats:
        bands = np.array([np.ones(len(noise)), -_later(self.a)])
        by_step = lapack.dtbtrs(bands, noise * np.sqrt(self.d), uplo="L")[0]
        return np.asarray(by_step[self.units.step])
