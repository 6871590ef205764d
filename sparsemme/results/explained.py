"""How the variance of a record divides, averaged over the training rows: ICC and R-squared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from sparsemme.arrays import Floats
from sparsemme.errors import InputError, choose
from sparsemme.estimation.moments import icc_interval
from sparsemme.inference import profile
from sparsemme.inference.exposure import FIXED
from sparsemme.inference.posterior import Posterior
from sparsemme.model.layout import RESIDUAL
from sparsemme.results.intervals import normal_limits

if TYPE_CHECKING:
    from sparsemme.results.fit import Fit

AFFORDABLE = 1e8  # the cost of a factorisation up to which the ICC's interval is a profile


def _variance(fit: Fit, matrices: dict[str, Floats], names: Iterable[str]) -> Floats:
    """By trait, the variance that the named terms give the average row."""
    total = np.zeros(1)
    for name in names:
        total = total + (fit.uncertainty.exposures[name] * matrices[name]).sum(axis=(1, 2))
    return total


def _by_trait(fit: Fit, columns: dict[str, Any]) -> pd.Series | pd.DataFrame:
    table = pd.DataFrame(columns, pd.Index(fit.layout.traits, name="trait"))
    return table if len(table) > 1 else table.iloc[0].rename(None)


def r_squared(fit: Fit) -> pd.Series | pd.DataFrame:
    matrices, fixed = fit.estimates.covariances, fit.uncertainty.exposures[FIXED]
    total = fixed + _variance(fit, matrices, matrices)
    residual = _variance(fit, matrices, [RESIDUAL])
    return _by_trait(fit, {"marginal": fixed / total, "conditional": 1 - residual / total})


def icc(
    fit: Fit, terms: str | Sequence[str] | None, level: float, method: str | None
) -> pd.Series | pd.DataFrame:
    chosen = [terms] if isinstance(terms, str) else terms or fit.layout.terms
    names = [fit.layout.term(name).name for name in chosen]
    z = normal_limits(level)
    if not names:
        raise InputError("an ICC needs a random term")

    def ratio(matrices: dict[str, Floats]) -> Floats:
        return np.asarray(_variance(fit, matrices, names) / _variance(fit, matrices, matrices))

    value, error = fit.components.delta(ratio)
    affordable = (
        fit.is_live and fit.posterior.cost < AFFORDABLE and 0 < len(fit.posterior.point.phi) < 20
    )
    method = choose("method", method or ("profile" if affordable else "wald"), ["profile", "wald"])
    columns = {"estimate": value, "se": np.where(error > 0, error, np.nan)}
    if moments := fit.estimates.moments:
        limits = icc_interval(moments, level)[None]
        columns["untruncated"] = np.array([moments["ICC"]])
    elif method == "profile":
        traits = range(len(value))
        limits = np.array([[_limit(fit.posterior, ratio, t, side) for side in z] for t in traits])
    else:
        inside = np.where((value > 0) & (value < 1), value, np.nan)[:, None]
        limits = special.expit(special.logit(inside) + z * error[:, None] / (inside * (1 - inside)))
    return _by_trait(fit, columns | {"lower": limits[:, 0], "upper": limits[:, 1]})


def _limit(
    posterior: Posterior, ratio: Callable[[dict[str, Floats]], Floats], trait: int, z: float
) -> float:
    """A profile limit of one trait's ratio."""
    describe = posterior.model.describe
    found = profile.of_parameters(posterior, lambda phi: ratio(describe(phi))[trait])
    return float(np.clip(found.limit(z), 0, 1))
