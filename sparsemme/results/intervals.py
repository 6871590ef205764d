"""Wald, profile and bootstrap intervals for the fixed effects and the variance parameters."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from sparsemme.arrays import Floats
from sparsemme.covariance.base import COMPLEX_STEP
from sparsemme.errors import InputError, choose, unknown
from sparsemme.inference import parameters, profile

if TYPE_CHECKING:
    from sparsemme.results.fit import Fit


def cutoff(level: float, df: Floats | float = np.inf) -> Floats:
    if not (isinstance(level, float) and 0 < level < 1):
        raise InputError(f"level must be between 0 and 1, not {level!r}")
    return np.asarray(special.stdtrit(df, (1 + level) / 2))


def confint(
    fit: Fit,
    method: str,
    level: float,
    names: Sequence[str] | None,
    n: int,
    executor: Executor | None,
    seed: int | None,
) -> pd.DataFrame:
    method, z = (
        choose("method", method, ["wald", "profile", "bootstrap"]),
        float(cutoff(level)) * np.array([-1, 1]),
    )
    fixed = fit.fixed_effects()
    known = [
        *fixed.index,
        *(parameters.smooth(fit.posterior.model, fit.posterior.point.phi) if fit.is_live else ()),
    ]
    names = known if names is None else [names] if isinstance(names, str) else list(names)
    for name in set(names) - set(known):
        if not fit.is_live:
            raise InputError(f"{name!r} is not a fixed effect, and a saved fit has no other limits")
        raise unknown("parameter", name, known)
    if method == "bootstrap":
        limits = (
            fit.bootstrap(n, executor, seed)[names].quantile([(1 - level) / 2, (1 + level) / 2]).T
        )
    elif method == "profile":
        limits = [
            [_limit(fit, name, found, c) for c in z]
            for name in names
            for found in [profile_of(fit, name)]
        ]
    else:
        table = dict(
            zip(
                fixed.index,
                fixed["estimate"].to_numpy()[:, None] + np.outer(fixed["se"], z),
                strict=True,
            )
        )
        table |= _wald(fit, z) if fit.is_live else {}
        limits = [table[name] for name in names]
    return pd.DataFrame(
        np.reshape(np.asarray(limits), (-1, 2)),
        pd.Index(names, name="parameter"),
        ["lower", "upper"],
    )


def _wald(fit: Fit, z: Floats) -> dict[str, Floats]:
    """Deviations on the log scale and correlations on Fisher's; NaN on the boundary."""
    posterior, found = fit.posterior, {}
    moved = [
        parameters.smooth(posterior.model, posterior.point.phi + 1j * COMPLEX_STEP * s)
        for s in posterior.spread
    ]
    for name, value in parameters.smooth(posterior.model, posterior.point.estimate).items():
        error = float(np.linalg.norm([own[name].imag / COMPLEX_STEP for own in moved]))
        if parameters.squared(name):
            found[name] = (
                value**0.5 * np.exp((z * error / value / 2).clip(-50, 50))
                if value > 1e-12 * error
                else z * np.nan
            )
        elif name.startswith(("cor_", "rho")):
            inside = abs(value) < 1 - 1e-9 and error > 0
            found[name] = (
                np.tanh(np.arctanh(value) + z * error / (1 - value**2)) if inside else z * np.nan
            )
        else:
            found[name] = value + z * error
    return found


def profile_of(fit: Fit, name: str) -> profile.Profile:
    """As in lme4, the profile is of the ML likelihood, also for a fit by REML."""
    ml = fit.by_ml
    posterior, fixed = ml.posterior, ml.fixed_effects()
    if name in fixed.index:
        contrast = posterior.sides(ml.unit_rows[[fixed.index.get_loc(name)]]).toarray()[0]
        return profile.of_fixed(posterior, contrast, *fixed.loc[name])
    return profile.of_parameters(
        posterior, lambda phi: parameters.smooth(posterior.model, phi)[name]
    )


def _limit(fit: Fit, name: str, found: profile.Profile, z: float) -> float:
    limit = found.limit(z)
    return (
        float(max(limit, 0.0) ** 0.5)
        if parameters.squared(name) and name not in fit.fixed_names
        else limit
    )
