"""Small dense decompositions, without the checks that cost more than they do."""

from __future__ import annotations

import math

import numpy as np
from scipy.linalg import lapack

from sparsemme.arrays import Floats
from sparsemme.linalg.jit import at, kernel
from sparsemme.linalg.machine import WORTH_A_THREAD, in_parallel, spans, thread_count, wide

WELL_POSED = 1e-4  # the least eigenvalue of a Gram matrix of unit columns
_ONE = np.ones((1, 1))


def eigh(matrix: Floats) -> tuple[Floats, Floats]:
    """Ascending eigenvalues, and eigenvectors in columns."""
    if len(matrix) <= 1:
        return matrix.diagonal(), _ONE[: len(matrix), : len(matrix)]
    values, vectors, info = lapack.dsyevd(matrix)
    if info:
        raise np.linalg.LinAlgError("the eigenvalues did not converge")
    return values, vectors


def pseudo_inverse(matrix: Floats, tolerance: float = 1e-9) -> tuple[Floats, Floats]:
    """A generalised inverse of a semidefinite matrix, whatever its scaling, and its null space."""
    scale = 1 / np.sqrt(np.maximum(matrix.diagonal(), 1e-300))
    scale[matrix.diagonal() <= 1e-300] = 1.0
    values, vectors = eigh(matrix * scale * scale[:, None])
    vectors, kept = vectors * scale[:, None], values > tolerance
    return (vectors[:, kept] / values[kept]) @ vectors[:, kept].T, vectors[:, ~kept]


def triangle(matrix: Floats) -> Floats:
    """R of the QR decomposition of a tall matrix, but for the signs of its rows.

    It is the Cholesky factor of the Gram matrix where that loses few digits. Otherwise the
    decomposition is taken in pieces that fit the cache.
    """
    rows, size = matrix.shape
    step = max(8 * size, 32_768 // size)
    if rows > step:
        gram = inner(matrix, matrix)
        length = np.sqrt(gram.diagonal()) + 1e-100
        if np.isfinite(gram).all() and eigh(gram / length / length[:, None])[0][0] > WELL_POSED:
            return np.asarray(np.linalg.cholesky(gram).T)
    while rows > step:
        pieces = [matrix[low : low + step] for low in range(0, rows, step)]
        matrix = np.concatenate([triangle(piece) for piece in pieces])
        rows = len(matrix)
    result = np.zeros((size, size))
    result[:rows] = lapack.dgeqrf(matrix, lwork=64 * size)[0][:size]
    return result * (np.arange(size)[:, None] <= np.arange(size))


def inner(left: Floats, right: Floats) -> Floats:
    """left' right for two tall matrices, in pieces of rows that threads can share."""
    flops = left.size * right.shape[1]
    if flops < 20 * WORTH_A_THREAD or left.shape[1] * right.shape[1] > 1e6:
        return wide(lambda: left.T @ right, flops)
    pieces = [slice(*span) for span in spans(len(left), 8)]
    return np.asarray(sum(in_parallel(lambda rows: left[rows].T @ right[rows], pieces, flops)))


@kernel
def log_product(values: Floats) -> float:
    """The sum of the logarithms, by way of one product whose exponent is kept apart."""
    exponent, product = 0, 1.0
    for i in range(len(values)):
        product *= values[i]
        if not 1e-100 < product < 1e100:
            product, shift = math.frexp(product)
            exponent += shift
    return exponent * math.log(2.0) + math.log(product)


def inverses(stack: Floats) -> Floats:
    """The inverse of each matrix on the last two axes."""
    size = stack.shape[-1]
    if size == 1 or size > 8 or stack.size < WORTH_A_THREAD:
        return np.asarray(1 / stack if size == 1 else np.linalg.inv(stack))
    result = np.array(stack, order="C").reshape(-1, size, size)
    in_parallel(_invert, np.array_split(result, thread_count()), stack.size)
    return result.reshape(stack.shape)


@kernel
def _invert(stack: Floats) -> None:
    """Gauss and Jordan's elimination in place, with row pivoting."""
    k = stack.shape[1]
    swaps = np.empty(k, np.int64)
    for n in range(len(stack)):
        a = at(stack, n * k * k)
        for j in range(k):
            p = j
            for i in range(j + 1, k):
                p = i if abs(a[i * k + j]) > abs(a[p * k + j]) else p
            swaps[j], scale = p, 1.0 / a[p * k + j]
            a[p * k + j] = 1.0
            for c in range(k):
                a[p * k + c], a[j * k + c] = a[j * k + c], a[p * k + c] * scale
            for i in range(k):
                if i != j:
                    x, a[i * k + j] = a[i * k + j], 0.0
                    for c in range(k):
                        a[i * k + c] -= x * a[j * k + c]
        for j in range(k - 1, -1, -1):
            for i in range(k):
                a[i * k + j], a[i * k + swaps[j]] = a[i * k + swaps[j]], a[i * k + j]
