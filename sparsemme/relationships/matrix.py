"""A relationship from the user's own matrix, or from its inverse."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from sparsemme.arrays import Floats
from sparsemme.equations.prior import Prior
from sparsemme.errors import InputError, NotPositiveDefiniteError, listing
from sparsemme.linalg.blocks import block_inverse, dense_inverse
from sparsemme.linalg.machine import limits, reserve, spans
from sparsemme.relationships.base import Relationship
from sparsemme.relationships.labels import as_labels, positions

RIDGE = 1e-6  # the share of its mean diagonal that is added to a singular matrix
DENSE_SHARE = 0.2  # a matrix fuller than this is held dense


def from_matrix(matrix: Any, ids: Any, inverse: bool) -> Relationship:
    if isinstance(matrix, pd.DataFrame):
        matrix, ids = _from_table(matrix, ids)
    if ids is None:
        raise InputError("a relationship needs `ids`, one for each row of the matrix")
    labels = distinct_labels(ids)
    matrix = _checked(matrix, labels)
    try:
        with limits():
            if not inverse:
                return invert(matrix, labels, "The relationship matrix")
            sparse = scipy.sparse.issparse(matrix)
            prior = Prior(len(labels), matrix) if sparse else Prior(len(labels), dense=matrix)
            if not sparse or matrix.nnz < 1e6:
                prior.log_determinant()  # which proves it positive definite
            return Relationship(labels, prior, [])
    except NotPositiveDefiniteError as error:
        what, needed = ("inverse", "definite") if inverse else ("matrix", "semidefinite")
        raise InputError(
            f"the relationship's {what} is not positive {needed}, at id {labels[error.equation]!r}"
        ) from None


def invert(matrix: Any, labels: pd.Index, name: str) -> Relationship:
    """The relationship with this K, made invertible if it is singular."""
    size, diagonal = len(labels), matrix.diagonal().copy()

    def prior(ridge: float) -> Prior:
        if scipy.sparse.issparse(matrix):
            shift = ridge * scipy.sparse.eye_array(size)
            found, log = block_inverse(matrix + shift, "the relationship")
            if found.nnz <= DENSE_SHARE * size * size:
                return Prior(size, found, log_determinant=log)
            return Prior(size, dense=found.toarray(), log_determinant=log)
        reserve(8.0 * size * size, f"the inverse of a relationship among {size:,} ids")
        copy = matrix.copy()
        np.fill_diagonal(copy, diagonal + ridge)
        found, log = dense_inverse(copy, overwrite=True)
        return Prior(size, dense=found, log_determinant=log)

    try:
        result = Relationship(labels, prior(0.0), [])
    except NotPositiveDefiniteError:
        ridge = RIDGE * float(diagonal.mean())
        note = f"{name} is singular, so {ridge:.2g} was added to its diagonal."
        result = Relationship(labels, prior(ridge), [note])
        diagonal = diagonal + ridge
    result.diagonal = diagonal
    return result


def distinct_labels(ids: Any) -> pd.Index:
    index = pd.Index(ids if hasattr(ids, "dtype") else list(ids))
    if index.hasnans:
        raise InputError(f"id number {int(index.isna().argmax()) + 1} is missing")
    labels = as_labels(index)
    if not labels.is_unique:
        raise InputError(f"ids are repeated: {listing(labels[labels.duplicated()].unique())}")
    return labels


def _from_table(table: pd.DataFrame, ids: Any) -> tuple[Any, Any]:
    """A labelled table is aligned by its labels; one with default labels by position."""
    if isinstance(table.columns, pd.RangeIndex) and ids is not None:
        return table.to_numpy(), ids
    columns = distinct_labels(table.columns)
    rows = columns if isinstance(table.index, pd.RangeIndex) else distinct_labels(table.index)
    wanted = rows if ids is None else distinct_labels(ids)
    if table.shape != (len(wanted),) * 2:
        raise InputError(f"the relationship has shape {table.shape}, for {len(wanted):,} ids")
    down, across = positions(wanted, rows), positions(wanted, columns)
    if (lost := (down < 0) | (across < 0)).any():
        raise InputError(f"the relationship lacks a row or a column for {listing(wanted[lost])}")
    return table.to_numpy()[np.ix_(down, across)], wanted


def _checked(matrix: Any, labels: pd.Index) -> Any:
    """A full symmetric matrix of floats, sparse if it mostly is. One triangle alone is mirrored."""
    size, sparse = len(labels), scipy.sparse.issparse(matrix)
    try:
        if sparse:
            matrix = scipy.sparse.csr_array(matrix, dtype=float, copy=True)
        else:
            matrix = np.array(matrix, float, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"the relationship must be a matrix of numbers: {error}") from error
    if matrix.shape != (size, size) or size == 0:
        raise InputError(f"the relationship has shape {matrix.shape}, for {size:,} ids")
    if not sparse and np.count_nonzero(matrix) < DENSE_SHARE * size * size:
        matrix, sparse = scipy.sparse.csr_array(matrix), True
    if not np.isfinite(matrix.data if sparse else matrix).all():
        raise InputError("the relationship has a value that is infinite or missing")
    if (bad := np.flatnonzero(matrix.diagonal() <= 0)).size:
        raise InputError(f"the relationship's diagonal is not positive at id {labels[bad[0]]!r}")
    worst, row, column = _asymmetry(matrix)
    if worst > 1e-6 * matrix.diagonal().max():
        pieces = scipy.sparse.coo_array(matrix)
        if len(set(np.sign(pieces.row - pieces.col)[pieces.data != 0]) - {0}) > 1:
            pair = listing(labels[[row, column]])
            raise InputError(f"the relationship is not symmetric, at ids {pair}")
        matrix = matrix + matrix.T - scipy.sparse.diags_array(matrix.diagonal())
    elif worst:
        matrix = (matrix + matrix.T) / 2
    if sparse and matrix.nnz > DENSE_SHARE * size * size:
        return matrix.toarray()
    return scipy.sparse.csr_array(matrix) if sparse else np.ascontiguousarray(matrix)


def _asymmetry(matrix: Floats) -> tuple[float, int, int]:
    """The largest difference between the two triangles, and its place."""
    found, size = [], matrix.shape[0]
    for low, high in spans(size, 1 if scipy.sparse.issparse(matrix) else 1 + size // 256):
        gap = abs(matrix[low:high] - matrix[:, low:high].T)
        i, j = divmod(int(gap.argmax()), size)
        found.append((float(gap[i, j]), low + i, j))
    return max(found)
