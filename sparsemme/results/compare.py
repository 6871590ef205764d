"""Likelihood ratios between fits to the same rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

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
    _check_comparable(fits)
    if not _same_fixed_parts(fits):
        fits = tuple(fit.by_ml for fit in fits)
    order = sorted(range(len(fits)), key=lambda i: fits[i].estimates.parameters)
    ranked = [fits[i] for i in order]
    rows = [_description(ranked[0])]
    rows += [_description(fit) | _ratio_test(before, fit) for before, fit in pairwise(ranked)]
    columns = ["formula", "method", "npar", "loglik", "aic", "bic", "chisq", "df", "p", "p_chisq"]
    return pd.DataFrame(rows, pd.Index([i + 1 for i in order], name="fit"), columns)


def _check_comparable(fits: Sequence[Fit]) -> None:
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


def _same_fixed_parts(fits: Sequence[Fit]) -> bool:
    """Likelihoods compare as they are only for one method, one X and the same offsets."""
    fixed_parts = {
        (fit.estimates.method, *fit.fixed_names, *(f.offsets for f in fit.layout.formulas))
        for fit in fits
    }
    constants = [sum(basis.log_determinant for basis in f.posterior.model.fixed) for f in fits]
    return len(fixed_parts) == 1 and np.allclose(constants, constants[0], rtol=0, atol=1e-8)


def _description(fit: Fit) -> dict[str, Any]:
    return {
        "formula": "; ".join(fit.estimates.formula),
        "method": fit.estimates.method,
        "npar": fit.estimates.parameters,
        "loglik": fit.loglik,
        "aic": fit.aic,
        "bic": fit.bic,
    }


def _ratio_test(small: Fit, large: Fit) -> dict[str, Any]:
    df = large.estimates.parameters - small.estimates.parameters
    if df <= 0 or not nested(small.posterior.model, large.posterior.model):
        return {}
    statistic = max(2 * (large.loglik - small.loglik), 0.0)
    bounded = min(max(_variances(large) - _variances(small), 0), df)
    return {
        "chisq": statistic,
        "df": df,
        "p": _mixture(statistic, df, bounded),
        "p_chisq": _mixture(statistic, df, 0),
    }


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
    tails = (
        math.comb(bounded, lost) * special.chdtrc(df - lost, statistic)
        for lost in range(bounded + 1)
        if lost < df
    )
    return float(sum(tails) / 2**bounded)
