"""Satterthwaite's and Kenward and Roger's degrees of freedom, from the equations' factor.

For contrasts L, let H = V^-1 X Phi L'. Their covariance L Phi L' has the derivative H' dV H, and
Kenward and Roger add to it twice the sum of (dV H)' P (dV H). Both sums run over directions whose
outer products make up the covariance of the variance parameters.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from scipy import special

from sparsemme.arrays import Floats, Sparse
from sparsemme.covariance.residual import Residual
from sparsemme.equations.system import System
from sparsemme.errors import InputError, choose
from sparsemme.inference.posterior import BATCH, Posterior, root_rows
from sparsemme.linalg.dense import inner, pseudo_inverse
from sparsemme.linalg.machine import reserve, spans

METHODS = ("satterthwaite", "kenward-roger", "asymptotic")
TOGETHER = 32  # contrasts that share one pass


class Sensitivity(NamedTuple):
    covariance: Floats
    changes: Floats  # its response to each direction
    adjusted: Floats


def method_named(df: str | None) -> str:
    return choose("df", "asymptotic" if df is None else str(df).replace("_", "-"), METHODS)


def _directions(posterior: Posterior, method: str) -> Floats:
    point, problem = posterior.point, posterior.problem
    if method == "asymptotic" or len(point.phi) == 0:
        return np.empty((0, len(point.phi)))
    if method == "kenward-roger" and not problem.restricted:
        raise InputError("Kenward-Roger needs a fit by REML")
    observed = posterior.observed_information
    if method == "kenward-roger" and problem.units is None:  # as pbkrtest; else as SAS and mmrm
        used = ~posterior.model.uninformed
        expected = (2 * point.information - observed + point.curvature) * used * used[:, None]
        return root_rows(2 * pseudo_inverse(expected, 1e-6)[0])
    return root_rows(posterior.parameter_covariance(observed + posterior.face.curvature, 1e-6))


def sensitivity(posterior: Posterior, rows: Sparse, method: str) -> Sensitivity:
    """For contrasts given as rows over all columns of X."""
    design, solution = posterior.problem.design, posterior.point.solution
    directions, count = _directions(posterior, method), rows.shape[0]
    last = posterior.problem.slices[-1]
    what = f"degrees of freedom for {count:,} contrasts"
    reserve(8.0 * count * (6 * design.rows + 4 * design.size), what)
    changes, inflation = np.zeros((len(directions), count, count)), np.zeros((count, count))
    with posterior.factored() as system, posterior.workspace() as criterion:
        sides = posterior.sides(rows).toarray()
        v = system.solve(sides)
        covariance = solution.scale * sides @ v.T
        if len(directions) == 0:
            return Sensitivity(covariance, changes, covariance)
        e = design.times(design.rotate(v, [root.T for root in solution.roots]))
        h = system.weighted(e)
        sums = design.transposed_times(h)
        own = _residual_variates(system, solution.residual, e, h, sums, directions[:, last])
        scores = [criterion.scores(-one, solution.roots) for one in v]
        for index, (direction, residual) in enumerate(zip(directions, own, strict=True)):
            g = _term_variates(posterior, direction, scores)  # dV H = W g + f
            changes[index] = g @ sums.T + residual.with_h
            if method == "kenward-roger":
                pushed, gram = residual.products()
                mixed = g @ pushed.T
                for term in range(len(design.priors)):
                    system.add_cross_product(term, design.block(g, term).reshape(count, -1), pushed)
                gram += g @ pushed.T + mixed.T
                inflation += gram - system.quadratic(design.rotate(pushed, solution.roots))
    return Sensitivity(covariance, changes, covariance + 2 * inflation / solution.scale)


class _ResidualVariates(NamedTuple):
    """f = dR H for one direction, through f'H and, when asked, W'R^-1 f and f'R^-1 f."""

    with_h: Floats
    products: Callable[[], tuple[Floats, Floats]]


def _residual_variates(
    system: System, residual: Residual | None, e: Floats, h: Floats, sums: Floats, moves: Floats
) -> Iterator[_ResidualVariates]:
    """Given H, e = R H and W'H. A lone variance has f along H, and never returns to the rows."""
    if residual is None:
        squares = inner(h.T, h.T)
        for size in moves.sum(axis=1):
            yield _ResidualVariates(size * squares, partial(_scaled, size, sums, squares))
        return
    for low, high in spans(len(moves), 1 + len(moves) * e.size // BATCH):
        for f in np.stack([residual.variates(one, moves[low:high])[0] for one in e], axis=1):
            yield _ResidualVariates(f @ h.T, partial(_through_rows, system, f))


def _scaled(size: float, sums: Floats, squares: Floats) -> tuple[Floats, Floats]:
    return size * sums, size * size * squares


def _through_rows(system: System, f: Floats) -> tuple[Floats, Floats]:
    weighted = system.weighted(f)
    return system.design.transposed_times(weighted), f @ weighted.T


def _term_variates(posterior: Posterior, direction: Floats, scores: list[Any]) -> Floats:
    """g = (K a) dS by contrast, from each contrast's scores by term."""
    problem, design = posterior.problem, posterior.problem.design
    g = np.zeros((len(scores), design.size))
    for term, mine in enumerate(problem.slices[:-1]):
        move = np.tensordot(direction[mine], problem.derivatives(posterior.point.phi, term), 1)
        for row, own in zip(design.block(g, term), scores, strict=True):
            row[...] = own[term][0] @ move
    return g


def t_table(posterior: Posterior, beta: Floats, rows: Sparse, method: str) -> pd.DataFrame:
    """estimate, se, df, t and p for each contrast."""
    rows, pieces = scipy.sparse.csr_array(rows), []
    used = np.unique(rows.indices)
    if len(used) < min(rows.shape[0], 8 * TOGETHER):  # many contrasts of a few coefficients
        units = scipy.sparse.eye_array(len(beta), format="csr")[used]
        pieces.append((sensitivity(posterior, units, method), rows[:, used].toarray()))
    else:
        for low, high in spans(rows.shape[0], 1 + rows.shape[0] // TOGETHER):
            pieces.append((sensitivity(posterior, rows[low:high], method), np.eye(high - low)))
    diagonals = [
        [((weights @ matrix) * weights).sum(axis=-1) for matrix in found]
        for found, weights in pieces
    ]
    variance, changes, adjusted = (
        np.concatenate(parts, axis=-1) for parts in zip(*diagonals, strict=True)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        df = 2 * variance**2 / (changes**2).sum(axis=0)
        return tested(rows @ beta, np.sqrt(adjusted), df)


def tested(estimate: Floats, se: Floats, df: Floats | float) -> pd.DataFrame:
    t = estimate / se
    return pd.DataFrame(
        {"estimate": estimate, "se": se, "df": df, "t": t, "p": 2 * special.stdtr(df, -np.abs(t))}
    )


def f_test(estimate: Floats, found: Sensitivity, method: str) -> dict[str, float]:
    """The joint test that independent contrasts are all zero."""
    q, sd = len(estimate), np.sqrt(found.covariance.diagonal())
    standard = estimate / sd
    statistic = float(standard @ np.linalg.solve(found.adjusted / sd / sd[:, None], standard)) / q
    if not found.changes.any():
        p = special.chdtrc(q, q * statistic)
        return {"F": statistic, "num_df": q, "den_df": np.inf, "p": p}
    values, vectors = np.linalg.eigh(found.covariance)
    white = vectors / np.sqrt(values)
    changes = white.T @ found.changes @ white
    if method == "satterthwaite" or q == 1:
        df = _fai_cornelius(changes, q)
    else:
        df, scale = _kenward_roger(changes, q)
        statistic *= scale
    return {"F": statistic, "num_df": q, "den_df": df, "p": special.fdtrc(q, df, statistic)}


def _fai_cornelius(changes: Floats, q: int) -> float:
    """The denominator df that matches the mean of q independent t squared."""
    inverse_df = (changes.diagonal(0, 1, 2) ** 2).sum(axis=0) / 2
    if np.ptp(inverse_df) < 1e-6 * inverse_df.max():
        return float(1 / inverse_df.mean())
    if inverse_df.max() >= 0.5:  # a t with at most 2 df has no such mean
        return 2.0
    return float(2 / (1 - q / (1 / (1 - 2 * inverse_df)).sum()))


def _kenward_roger(changes: Floats, q: int) -> tuple[float, float]:
    """The denominator df, and the factor that scales F."""
    a1 = float((changes.trace(axis1=1, axis2=2) ** 2).sum())
    a2 = float((changes**2).sum())
    if abs(a1 - q * a2) < 1e-6 * a1:  # one error stratum: the test is exact, even at 2 df
        return 2 * q / a2, 1.0
    b = (a1 + 6 * a2) / (2 * q)
    g = ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
    c1, c2, c3 = np.array([g, q - g, q + 2 - g]) / (3 * q + 2 * (1 - g))
    rho = (1 - a2 / q) ** 2 * (1 + c1 * b) / (q * (1 - c2 * b) ** 2 * (1 - c3 * b))
    df = 4 + (q + 2) / (q * rho - 1)
    return df, df * (1 - a2 / q) / (df - 2)


def is_cheap(posterior: Posterior, contrasts: int) -> bool:
    """Whether Satterthwaite's df for so many contrasts take at most a few tenths of a second."""
    rows, parameters = posterior.problem.design.rows, len(posterior.point.phi)
    evaluation = 1e7 + 5 * posterior.cost
    if posterior.problem.units is not None:
        evaluation += 3000.0 * rows
    cost = parameters * (evaluation + 200.0 * rows * contrasts)
    return posterior.exact and contrasts > 0 and 0 < cost < 5e9
