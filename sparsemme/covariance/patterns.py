"""Units whose blocks of R are inverted once for each pattern of observed positions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sparsemme.arrays import Floats, Ints
from sparsemme.covariance.base import Structure
from sparsemme.covariance.residual import Residual, Units
from sparsemme.equations.columns import times_dense
from sparsemme.lazy import lazy
from sparsemme.linalg.graph import group_by
from sparsemme.linalg.machine import reserve


class Batch(NamedTuple):
    """The units of one size. `cells` is where their patterns' matrices lie, flattened."""

    rows: Ints  # by unit and place
    pattern: Ints  # by unit
    counts: Ints  # by pattern
    cells: slice

    def stack(self, flat: Floats) -> Floats:
        return flat[self.cells].reshape(len(self.counts), self.rows.shape[1], -1)


class Patterns(Units):
    def __init__(self, unit: Ints, position: Ints, order: Ints) -> None:
        self.unit, self.position = unit, position
        sizes, positions = np.bincount(unit), int(position.max()) + 1
        remedy = "a random intercept, ar1 or car1 needs no such blocks"
        what = f"residual blocks of up to {sizes.max():,} rows"
        reserve(60.0 * float(sizes @ sizes), what, remedy)
        self.start = np.concatenate([[0], sizes[unit].cumsum()])
        self.others, self.cell = np.empty((2, self.start[-1]), np.int32)
        # A random sum tells patterns apart, but for a chance of one in 2^64 a pair.
        keys = np.random.default_rng(0).integers(2**64, size=positions, dtype=np.uint64)
        first_row = sizes.cumsum() - sizes
        bounds, by_size = group_by(sizes, sizes.max() + 1)
        self.batches, pairs, used = [], [], 0
        for size in np.flatnonzero(np.diff(bounds)[1:]) + 1:
            members = by_size[bounds[size] : bounds[size + 1]]
            rows = order[first_row[members, None] + np.arange(size)]
            sums = keys[position[rows]].sum(axis=1)
            _, example, pattern, counts = np.unique(sums, True, True, True)
            seen = position[rows[example]].astype(np.int64)
            square = np.arange(size * size).reshape(size, size)
            places = self.start[rows][:, :, None] + np.arange(size)
            self.others[places] = rows[:, None, :]
            self.cell[places] = used + pattern[:, None, None] * size * size + square
            pairs.append((seen[:, :, None] * positions + seen[:, None, :]).ravel())
            self.batches.append(Batch(rows, pattern, counts, slice(used, used + len(pairs[-1]))))
            used += len(pairs[-1])
        distinct, self.pair = np.unique(np.concatenate(pairs), return_inverse=True)
        self.pairs = np.divmod(distinct, positions)

    @lazy
    def pair_of_entry(self) -> Ints:
        return np.asarray(self.pair.astype(np.int32)[self.cell])

    def at(self, structure: Structure, phi: Floats) -> Residual:
        return _Blocks(self, structure, phi)

    def times(self, structure: Structure, phi: Floats, z: Floats) -> Floats:
        entries = structure.entries(phi, *self.pairs)[self.pair_of_entry]
        return np.add.reduceat(entries * z[self.others], self.start[:-1])


class _Blocks(Residual):
    def __init__(self, units: Patterns, structure: Structure, phi: Floats) -> None:
        self.units, self.structure, self.phi = units, structure, phi
        cells = structure.entries(phi, *units.pairs)[units.pair]
        self.roots = [np.linalg.cholesky(batch.stack(cells)) for batch in units.batches]
        self.inverses = [np.linalg.inv(batch.stack(cells)) for batch in units.batches]
        self.precision = np.concatenate([inverse.ravel() for inverse in self.inverses])[units.cell]
        self.log_determinant = 2.0 * sum(
            float(batch.counts @ np.log(root.diagonal(0, 1, 2)).sum(axis=1))
            for batch, root in zip(units.batches, self.roots, strict=True)
        )

    @lazy
    def jacobian(self) -> Floats:
        return self.structure.jacobian(self.phi, *self.units.pairs)

    def trace(self, weights: Floats, share: float) -> Floats:
        units = self.units
        summed = np.bincount(units.cell, weights, len(units.pair))
        slopes = np.empty(len(units.pair))
        for batch, inverse in zip(units.batches, self.inverses, strict=True):
            of_determinant = share * batch.counts[:, None, None] * inverse
            batch.stack(slopes)[...] = of_determinant - inverse @ batch.stack(summed) @ inverse
        return np.asarray(self.jacobian @ np.bincount(units.pair, slopes))

    def variates(self, e: Floats, directions: Floats) -> tuple[Floats, Floats]:
        units, rows = self.units, len(e)
        what = f"{len(directions):,} residual parameters on {rows:,} rows"
        reserve(24.0 * rows * len(directions), what)
        weighted = np.add.reduceat(self.precision * e[units.others], units.start[:-1])
        by_pair = self.jacobian.T @ directions.T
        f = times_dense(units.start, units.pair_of_entry, weighted[units.others], by_pair)
        return f.T, times_dense(units.start, units.others, self.precision, f).T

    def colour(self, noise: Floats) -> Floats:
        result = np.empty(len(noise))
        for batch, root in zip(self.units.batches, self.roots, strict=True):
            result[batch.rows] = np.einsum("uij,uj->ui", root[batch.pattern], noise[batch.rows])
        return result
