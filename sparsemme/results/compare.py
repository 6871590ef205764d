"""Likelihood ratios between fits to the same rows."""

from __future__ import annotations

import math

import numpy as np
import pandas as pd
from scipy import special

from sparsemme.arrays import Floats
from sparsemme.covariance.base import Structure
from sparsemme.errors import InputError
from sparsemme.inference.nesting import nested
from sparsemme.model.model import Model
from sparsemme.results.fit import Fit


def compare(*fits: Fit) -> pd.DataFrame:
    """A row for each fit, fewest parameters first, each tested against the one before.

    Fits whose fixed parts differ are refitted by ML. `p` allows for variances that are tested at
    zero, and `p_chisq` is the plain chi-square's. Fits that are not nested have no test.
    """
    if len(fits) < 2 or not all(isinstance(fit, Fit) for fit in fits):
        raise InputError("compare takes two or more fits")
    if any(fit.estimates.method == "anova" or math.isnan(fit.loglik) for fit in fits):
        raise InputError(
            "compare needs maximised likelihoods, which moment and iterative fits lack"
        )
    first = fits[0].posterior.model
    for number, fit in enumerate(fits[1:], 2):
        if not all(map(np.array_equal, _rows(fit.posterior.model), _rows(first))):
            raise InputError(
                f"fits 1 and {number} are not on the same rows, response and weights: they have "
                f"{fits[0].nobs:,} and {fit.nobs:,} observations"
            )
    fixed_parts = {
        (fit.estimates.method, *fit.fixed_names, *(f.offsets for f in fit.layout.formulas))
        for fit in fits
    }
    constants = [sum(basis.log_determinant for basis in f.posterior.model.fixed) for f in fits]
    alike = len(fixed_parts) == 1 and np.allclose(constants, constants[0], rtol=0, atol=1e-8)
    ranked = sorted(
        enumerate(fits if alike else [f.by_ml for f in fits], 1),
        key=lambda p: p[1].estimates.parameters,
    )
    rows = []
    for (_, before), (_, fit) in zip([ranked[0], *ranked], ranked, strict=False):
        found = fit.estimates
        row = {
            "formula": "; ".join(found.formula),
            "method": found.method,
            "npar": found.parameters,
        }
        row |= {"loglik": fit.loglik, "aic": fit.aic, "bic": fit.bic}
        df = found.parameters - before.estimates.parameters
        if df > 0 and nested(before.posterior.model, fit.posterior.model):
            statistic = max(2 * (fit.loglik - before.loglik), 0.0)
            bounded = min(max(_variances(fit) - _variances(before), 0), df)
            row |= {
                "chisq": statistic,
                "df": df,
                "p": _mixture(statistic, df, bounded),
                "p_chisq": _mixture(statistic, df, 0),
            }
        rows.append(row)
    columns = ["formula", "method", "npar", "loglik", "aic", "bic", "chisq", "df", "p", "p_chisq"]
    return pd.DataFrame(rows, pd.Index([number for number, _ in ranked], name="fit"), columns)


def _rows(model: Model) -> tuple[Floats, Floats]:
    return np.sort(model.response), np.sort([] if model.weights is None else model.weights)


def _variances(fit: Fit) -> int:
    """How many separate variances the random terms have, each of which is bounded by zero."""

    def count(structure: Structure) -> int:
        every = np.arange(structure.size)
        slopes = structure.jacobian(structure.start(1.0, 0.3), every, every)
        return int(np.linalg.matrix_rank(slopes if slopes.size else structure.matrix(slopes)))

    return sum(map(count, fit.posterior.problem.structures[:-1]))


def _mixture(statistic: float, df: int, bounded: int) -> float:
    """Each bounded variance takes away its degree of freedom half the time. That is exact for one
    (Stram and Lee), and for several if their estimates are independent."""
    if statistic < 1e-7:
        return 1.0
    tails = [
        special.chdtrc(df - lost, statistic) if lost < df else 0.0 for lost in range(bounded + 1)
    ]
    return float(
        sum(math.comb(bounded, lost) * tail for lost, tail in enumerate(tails)) / 2**bounded
    )
