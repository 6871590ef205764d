"""Henderson's equations for matrices that the user has built."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from sparsemme.arrays import Floats, Sparse
from sparsemme.errors import InputError, NotPositiveDefiniteError, as_numbers
from sparsemme.linalg.blocks import block_inverse
from sparsemme.linalg.factor import SparseCholesky
from sparsemme.linalg.least_squares import LeastSquares
from sparsemme.linalg.machine import limits


@dataclass(frozen=True)
class Solution:
    """The effects. `aliased` lists the columns of X that others explain; their effect is zero."""

    fixed: Floats
    random: Floats
    aliased: list[int]
    dropped: int


def solve(y: Any, X: Any, Z: Any, G: Any, R: Any) -> Solution:
    """Solve y = X b + Z u + e, with var(u) = G and var(e) = R, for the BLUE b and the BLUP u.

    Matrices are dense or sparse. G and R may also be a diagonal, or one variance. G may be
    singular. Rows with a NaN in y, X, Z or R's diagonal are left out.
    """
    y = as_numbers(y, "y").ravel()
    fixed, random = _design(X, "X", len(y)), _design(Z, "Z", len(y))
    g, r = _covariance(G, "G", random.shape[1]), _covariance(R, "R", len(y))
    gap = np.isnan(y) | np.isnan(r.diagonal())
    for matrix in (fixed, random):
        gap[np.arange(len(y)).repeat(np.diff(matrix.indptr))[np.isnan(matrix.data)]] = True
    if gap.any():
        seen = np.flatnonzero(~gap)
        y, fixed, random, r = y[seen], fixed[seen], random[seen], r[seen][:, seen]
    if len(y) == 0:
        raise InputError("no rows are left: y is empty or missing throughout")
    for name, values in (("y", y), ("X", fixed.data), ("Z", random.data), ("R", r.data)):
        if not np.isfinite(values).all():
            raise InputError(f"{name} has a value that is infinite or missing")
    with limits():
        root = _root(g)
        basis, aliased = _full_rank(fixed)
        precision = _inverse(r)
        design = scipy.sparse.hstack([random @ root, fixed @ basis], format="csr")
        prior = (np.arange(design.shape[1]) < g.shape[0]).astype(float)
        cholesky = SparseCholesky(design.T @ (precision @ design))
        cholesky.factorise(prior)
        x = np.zeros(len(prior))
        for _ in range(3):  # refinement, on real residuals
            side = design.T @ (precision @ (y - design @ x)) - prior * x
            x += cholesky.factor.solve(side[None])[0]
    return Solution(basis @ x[g.shape[0] :], root @ x[: g.shape[0]], aliased, int(gap.sum()))


def _design(matrix: Any, name: str, rows: int) -> Sparse:
    if not scipy.sparse.issparse(matrix):
        matrix = as_numbers(matrix, name)
        matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or matrix.shape[0] != rows:
        raise InputError(f"{name} has shape {matrix.shape}, but y has {rows:,} rows")
    return scipy.sparse.csr_array(matrix, dtype=float)


def _covariance(matrix: Any, name: str, size: int) -> Sparse:
    if not scipy.sparse.issparse(matrix):
        matrix = as_numbers(matrix, name)
        if matrix.shape in ((), (size,)):
            matrix = scipy.sparse.diags_array(np.broadcast_to(matrix, size).copy())
    if matrix.shape != (size, size):
        raise InputError(f"{name} has shape {matrix.shape}, but must be {size:,} by {size:,}")
    matrix = scipy.sparse.csr_array(matrix, dtype=float)
    if np.isinf(matrix.data).any() or (name == "G" and np.isnan(matrix.data).any()):
        raise InputError(f"{name} has a value that is infinite or missing")
    skew, largest = (np.fmax.reduce(abs(m.data), initial=0) for m in (matrix - matrix.T, matrix))
    if skew > 1e-8 * largest:
        raise InputError(f"{name} is not symmetric")
    return matrix


def _root(matrix: Sparse) -> Sparse:
    """L with L L' = G. A shift near rounding lets G be singular."""
    cholesky = SparseCholesky(matrix)
    try:
        cholesky.factorise(1e-12 * np.abs(matrix.diagonal()) + 1e-200)
    except NotPositiveDefiniteError as error:
        raise InputError(f"G is not positive semidefinite, at row {error.equation}") from None
    return cholesky.lower()


def _inverse(matrix: Sparse) -> Sparse:
    try:
        return block_inverse(matrix, "R")[0]
    except NotPositiveDefiniteError as error:
        raise InputError(
            f"R is not positive definite, in the block of row {error.equation}"
        ) from None


def _full_rank(fixed: Sparse) -> tuple[Sparse, list[int]]:
    """A basis B that makes X B well conditioned and of full rank, and the columns left out."""
    rows, size = fixed.shape
    length = np.sqrt(fixed.multiply(fixed).sum(axis=0))
    length[length == 0] = 1.0
    scale = scipy.sparse.diags_array(1 / length, shape=(size, size)).tocsc()
    if rows * size > 4 * fixed.nnz + 1e5:
        kept = LeastSquares(np.zeros((rows, 1)), fixed @ scale, np.zeros(1)).kept
        basis = scale[:, np.flatnonzero(kept)]
    else:
        fit = LeastSquares(
            np.column_stack([fixed.toarray(), np.zeros(rows)]), None, np.zeros(size + 1)
        )
        kept = fit.kept
        basis = np.zeros((size, kept.sum()))
        basis[kept] = np.linalg.inv(np.linalg.qr(fit.triangle[:, :-1][:, kept], mode="r"))
    return scipy.sparse.csr_array(basis), np.flatnonzero(~kept).tolist()
