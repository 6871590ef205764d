"""One trait's X at full rank and well scaled, and y less its least-squares fit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse
from scipy.linalg import lapack

from sparsemme.arrays import Flags, Floats, Ints, Sparse, index_type
from sparsemme.linalg.least_squares import LeastSquares, last_pivots
from sparsemme.linalg.machine import wide
from sparsemme.model.coding import Coded, Coding

DENSE_ENTRIES = 200_000  # a term this small is held dense, however many zeros it has
DENSE_COLUMNS = 24
NARROW = 3e8  # the most work spent on dropping the same aliased columns as R
PROBES = 2


@dataclass(frozen=True)
class FixedBasis:
    """beta[dense] = shift + transform x_dense and beta[sparse] = shift + scale x_sparse."""

    dense: Ints  # the kept columns of X that are held dense
    sparse: Ints
    transform: Floats
    scale: Floats
    shift: Floats  # the least-squares estimate, by column of X
    probes: Floats  # random rows of X's null space: what is estimable is orthogonal to them

    @property
    def kept(self) -> Ints:
        return np.sort(np.concatenate([self.dense, self.sparse]))

    @property
    def log_determinant(self) -> float:
        return float(np.log(np.abs(self.transform.diagonal())).sum() + np.log(self.scale).sum())

    def coefficients(self, x: Floats) -> Floats:
        """beta by column of X, zero where aliased, from the dense and then the sparse x."""
        beta = self.shift.copy()
        beta[self.dense] += self.transform @ x[: len(self.dense)]
        beta[self.sparse] += self.scale * x[len(self.dense) :]
        return beta

    def pull(self, rows: Sparse) -> Sparse:
        """Linear functions of beta as functions of x."""
        block = rows[:, self.dense].toarray() @ self.transform
        count, width = block.shape
        columns = np.tile(np.arange(width, dtype=np.int32), count)
        start = width * np.arange(count + 1, dtype=index_type(block.size))
        dense = scipy.sparse.csr_array((block.ravel(), columns, start), shape=block.shape)
        dense.eliminate_zeros()
        if len(self.sparse) == 0:
            return dense
        return scipy.sparse.hstack([dense, rows[:, self.sparse].multiply(self.scale)], format="csr")


@dataclass(frozen=True)
class FixedDesign:
    """X and y with the rows weighted. Each column of X has a mean square of one."""

    basis: FixedBasis
    dense: Floats
    sparse: Sparse | None
    y: Floats
    rounding: float  # a mean square of y that would be only rounding error


def fixed_design(
    coding: Coding, coded: Coded, y: Floats, root_weight: Floats | None
) -> FixedDesign:
    rows, has_intercept = len(y), () in coding.terms
    dense_terms, sparse_terms = _by_storage(coding, rows)
    dense_columns, sparse_columns = coding.columns(dense_terms), coding.columns(sparse_terms)
    dense = coding.dense(coded, rows, dense_terms, spare=1)
    dense[:, -1] = y

    # Centring first is exact for values far from zero, where any later cancellation is not.
    mean = np.zeros(dense.shape[1])
    if has_intercept:
        mean[1:] = dense[:, 1:].sum(axis=0) / rows
        dense[:, 1:] -= mean[1:]
    if root_weight is not None:
        dense *= root_weight[:, None]
    floor = 1e-13 * np.abs(mean) * rows**0.5

    sparse, length, empty = None, np.empty(0), sparse_columns[:0]
    if len(sparse_columns):
        sparse = coding.sparse(coded, rows, sparse_terms)
        if root_weight is not None:
            sparse.data *= root_weight.repeat(np.diff(sparse.indptr))
        length = np.sqrt(np.bincount(sparse.indices, sparse.data**2, sparse.shape[1]))
        sparse.data /= length[sparse.indices]
        empty, sparse_columns = sparse_columns[length == 0], sparse_columns[length > 0]
        sparse, length = _select(sparse, length > 0), length[length > 0]

    def to_beta(vectors: Floats) -> Floats:
        """Coefficients of the centred and scaled columns as coefficients of X."""
        width = len(dense_columns)
        beta = np.zeros((*vectors.shape[:-1], coding.size))
        beta[..., dense_columns] = vectors[..., :width]
        beta[..., sparse_columns] = vectors[..., width:] / length
        if has_intercept:
            beta[..., 0] -= vectors[..., :width] @ mean[:-1]
        return beta

    fit = LeastSquares(dense, sparse, floor)
    probes = np.zeros((0, coding.size))
    if len(empty) or not fit.kept.all():
        random = np.random.default_rng(0)
        size = np.concatenate([np.linalg.norm(fit.triangle[:, :-1], axis=0), np.ones(len(length))])
        size[size == 0] = 1.0
        null = fit.null_vectors(random.uniform(1, 2, (PROBES, (~fit.kept).sum())) / size[~fit.kept])
        null[np.abs(null * size) < 1e-9] = 0.0
        probes = to_beta(null)
        if has_intercept:  # what is left of the centring may be only rounding
            centring = np.abs(null[:, : fit.width] * mean[:-1]).sum(axis=1)
            probes[np.abs(probes[:, 0]) < 1e-9 * centring, 0] = 0
        probes[:, empty] = random.uniform(1, 2, (PROBES, len(empty)))
        kept = _as_r_chooses(fit, size, np.concatenate([dense_columns, sparse_columns]))
        with_y, sparse_kept = np.append(kept[: fit.width], True), kept[fit.width :]
        dense, mean, dense_columns = dense[:, with_y], mean[with_y], dense_columns[with_y[:-1]]
        sparse, length = _select(sparse, sparse_kept), length[sparse_kept]
        sparse_columns = sparse_columns[sparse_kept]
        fit = LeastSquares(dense, sparse, np.zeros(len(mean)))

    width = fit.width
    estimate = fit.coefficients(width)
    y = dense[:, -1] - dense[:, :-1] @ estimate[:width]
    if sparse is not None:
        y -= sparse @ estimate[width:]
        sparse.data *= rows**0.5
    shift = to_beta(estimate)
    white = np.zeros((0, 0))
    if width:
        white = lapack.dtrtri(fit.triangle[:width, :width])[0] * rows**0.5
    transform = white.copy()
    if has_intercept:
        shift[0] += mean[-1]
        transform[0] -= mean[:-1] @ white
    basis = FixedBasis(dense_columns, sparse_columns, transform, rows**0.5 / length, shift, probes)
    centred_squares = float(fit.triangle[:, -1] @ fit.triangle[:, -1])
    rounding = 1e-30 * mean[-1] ** 2 + 1e-27 * centred_squares / rows
    orthogonal = wide(lambda: dense[:, :-1] @ white, dense.size * width)
    return FixedDesign(basis, orthogonal, sparse, y, rounding)


def _by_storage(coding: Coding, rows: int) -> tuple[list[int], list[int]]:
    """The terms that are held dense, being mostly nonzero or small, and those held sparse."""
    dense, sparse = [], []
    for term, size in enumerate(coding.sizes):
        small = size <= DENSE_COLUMNS and size * rows <= DENSE_ENTRIES
        if small or size <= 3 * coding.per_row(term):
            dense.append(term)
        else:
            sparse.append(term)
    return dense, sparse


def _select(sparse: Sparse | None, columns: Flags) -> Sparse | None:
    if sparse is None or not columns.any():
        return None
    return sparse if columns.all() else sparse[:, np.flatnonzero(columns)]


def _as_r_chooses(fit: LeastSquares, size: Floats, column: Ints) -> Flags:
    """Drop each column that depends on earlier ones. In a very wide X, dependent sparse columns
    stay as the factorisation found them."""
    out = np.flatnonzero(~fit.kept)
    open_to_choice = (out < fit.width) | (len(out) ** 2 * len(size) <= NARROW)
    kept = fit.kept.copy()
    if open_to_choice.any():
        weights = np.zeros((open_to_choice.sum(), len(out)))
        weights[np.arange(len(weights)), np.flatnonzero(open_to_choice)] = 1.0
        order = column.argsort()
        kept[out[open_to_choice]] = True
        kept[order[last_pivots((fit.null_vectors(weights) * size)[:, order])]] = False
    return kept
