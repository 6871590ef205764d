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


def normal_limits(level: float) -> Floats:
    z = float(cutoff(level))
    return np.array([-z, z])


def confint(
    fit: Fit,
    method: str,
    level: float,
    names: Sequence[str] | None,
    n: int,
    executor: Executor | None,
    seed: int | None,
) -> pd.DataFrame:
    method = choose("method", method, ["wald", "profile", "bootstrap"])
    z = normal_limits(level)
    names = _chosen(fit, names)
    if method == "bootstrap":
        draws = fit.bootstrap(n, executor, seed)[names]
        limits = draws.quantile([(1 - level) / 2, (1 + level) / 2]).T
    elif method == "profile":
        limits = [_profile_limits(fit, name, z) for name in names]
    else:
        fixed = fit.fixed_effects()
        around = fixed["estimate"].to_numpy()[:, None] + np.outer(fixed["se"], z)
        table = dict(zip(fixed.index, around, strict=True))
        if fit.is_live:
            table |= _wald(fit, z)
        limits = [table[name] for name in names]
    index = pd.Index(names, name="parameter")
    return pd.DataFrame(np.asarray(limits).reshape(-1, 2), index, ["lower", "upper"])


def _chosen(fit: Fit, names: Sequence[str] | None) -> list[str]:
    known = list(fit.fixed_names)
    if fit.is_live:
        known += parameters.smooth(fit.posterior.model, fit.posterior.point.phi)
    if names is None:
        return known
    names = [names] if isinstance(names, str) else list(names)
    if strays := set(names) - set(known):
        name = strays.pop()
        if not fit.is_live:
            raise InputError(f"{name!r} is not a fixed effect, and a saved fit has no other limits")
        raise unknown("parameter", name, known)
    return names


def _wald(fit: Fit, z: Floats) -> dict[str, Floats]:
    """Deviations on the log scale and correlations on Fisher's; NaN on the boundary."""
    posterior, found = fit.posterior, {}
    moved = [
        parameters.smooth(posterior.model, posterior.point.phi + 1j * COMPLEX_STEP * s)
        for s in posterior.spread
    ]
    for name, value in parameters.smooth(posterior.model, posterior.point.estimate).items():
        error = float(np.linalg.norm([own[name].imag / COMPLEX_STEP for own in moved]))
        found[name] = np.full(2, np.nan)
        if parameters.squared(name):
            if value > 1e-12 * error:
                found[name] = value**0.5 * np.exp((z * error / value / 2).clip(-50, 50))
        elif name.startswith(("cor_", "rho")):
            if abs(value) < 1 - 1e-9 and error > 0:
                found[name] = np.tanh(np.arctanh(value) + z * error / (1 - value**2))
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


def _profile_limits(fit: Fit, name: str, z: Floats) -> list[float]:
    found = profile_of(fit, name)
    limits = [found.limit(side) for side in z]
    if parameters.squared(name) and name not in fit.fixed_names:
        return [max(limit, 0.0) ** 0.5 for limit in limits]
    return limits
