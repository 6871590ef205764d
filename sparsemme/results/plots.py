"""Diagnostic and summary plots. Large data are binned or thinned, so each takes about a second."""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from sparsemme.arrays import Floats
from sparsemme.errors import InputError, choose, optional, unknown
from sparsemme.inference import parameters
from sparsemme.io.tables import as_table
from sparsemme.results import intervals
from sparsemme.results.genetics import genetic_term

if TYPE_CHECKING:
    from sparsemme.results.fit import Fit

MOST_POINTS = 3_000
MOST_BINNED = 1_000_000
MOST_LABELS = 40
INK, GUIDE = "#1f5f8b", {"color": "0.55", "linewidth": 0.8, "zorder": 0}


def plot(fit: Fit, kind: str, ax: Any, options: dict[str, Any]) -> Any:
    draw = KINDS[choose("plot", kind.replace("-", "").replace(" ", "_"), KINDS)]
    known = list(signature(draw).parameters)[2:]
    for key in options:
        if key not in known and draw is not means:  # which hands the others on
            raise unknown(f"option of the {kind} plot:", key, known)
    with optional("matplotlib", "plot").rc_context({"text.parse_math": False}):  # labels stay text
        if ax is None:
            pyplot = optional("matplotlib.pyplot", "plot")
            _, ax = pyplot.subplots(figsize=(6.4, 4.4), layout="constrained")
        ax.spines[["top", "right"]].set_visible(False)
        draw(fit, ax, **options)
    return ax.figure


def _standardised(fit: Fit, trait: str | None) -> tuple[Floats, Floats]:
    """One trait's fitted values, and residuals over their own standard deviations."""
    model, problem, traits = fit.posterior.model, fit.posterior.problem, fit.layout.traits
    span = model.stack.span(0 if trait is None else traits.index(choose("trait", trait, traits)))
    position = np.zeros(fit.nobs, int) if problem.units is None else problem.units.position
    phi = fit.posterior.point.phi[problem.slices[-1]]
    variance = model.residual.structure.entries(phi, position, position)
    standardised = fit.errors * model.row_scale / np.sqrt(variance)
    return (model.response - fit.errors)[span], standardised[span]


def _spread_out(size: int, most: int) -> Floats:
    """At most `most` ranks, evenly spaced on the normal scale, so that the tails are kept."""
    edge = special.ndtri(0.5 / size)
    chosen = special.ndtr(np.linspace(edge, -edge, most)) * size
    return np.arange(size) if size <= most else np.unique(chosen.astype(int))


def residuals(fit: Fit, ax: Any, trait: str | None = None) -> None:
    fitted, scaled = (own[:: 1 + len(own) // MOST_BINNED] for own in _standardised(fit, trait))
    if len(fitted) > MOST_POINTS:
        bins = ax.hexbin(fitted, scaled, gridsize=50, bins="log", mincnt=1, cmap="viridis_r")
        ax.figure.colorbar(bins, label="rows")
    else:
        ax.scatter(fitted, scaled, s=12, color=INK, alpha=0.6, linewidths=0)
    ax.axhline(0, **GUIDE)
    ax.set(xlabel="fitted value", ylabel="standardised residual", title="Residuals")


def qq(fit: Fit, ax: Any, term: str | None = None, trait: str | None = None) -> None:
    values = _standardised(fit, trait)[1] if term is None else fit.random_effects(term).iloc[:, 0]
    values = np.sort(values)
    ranks = _spread_out(len(values), MOST_POINTS // 3)
    quantiles = special.ndtri((ranks + 0.5) / len(values))
    ax.scatter(quantiles, values[ranks], s=12, color=INK, linewidths=0)
    ax.axline((0, values.mean()), slope=values.std(), **GUIDE)
    ax.set(xlabel="normal quantile", ylabel=term or "standardised residual", title="Normal Q-Q")


def caterpillar(fit: Fit, ax: Any, term: str | None = None, coefficient: str | None = None) -> None:
    found = fit.layout.term(term or next(iter(fit.layout.terms), None))
    column = choose("coefficient", coefficient or found.coefficients[0], found.coefficients)
    table = fit.random_effects(found.name, se=True).sort_values(column)
    ranks = np.unique(np.linspace(0, len(table) - 1, 200).astype(int))
    shown, few = table.iloc[ranks], len(table) <= MOST_LABELS
    ax.errorbar(
        shown[column],
        ranks + 1,
        xerr=1.96 * shown[f"{column}_se"],
        fmt="o",
        markersize=4 if few else 1.5,
        color=INK,
        elinewidth=1 if few else 0.3,
    )
    if few:
        ax.set_yticks(ranks + 1, list(shown.index), fontsize=8, parse_math=False)
    ax.axvline(0, **GUIDE)
    ax.set(
        xlabel=f"{column}, with 95% limits",
        ylabel=found.name if few else "rank",
        title=f"Effects of {found.name}",
    )


def profile(fit: Fit, ax: Any, parameter: str | None = None) -> None:
    known = [*parameters.smooth(fit.posterior.model, fit.posterior.point.phi), *fit.fixed_names]
    name = choose("parameter", parameter or known[0], known)
    found = intervals.profile_of(fit, name)
    for side in (-2.6, 2.6):
        found.limit(side)
    for z in np.linspace(min(found.visited), max(found.visited), 30):
        found.zeta(float(z))
    points = [(own[0], abs(found.zeta(z))) for z, own in sorted(found.visited.items())]
    value, zeta = np.array(points).T
    value = np.sqrt(value.clip(0)) if parameters.squared(name) else value
    ax.plot(value[zeta < 2.7], zeta[zeta < 2.7] ** 2, color=INK)
    ax.axhline(1.96**2, linestyle="--", **GUIDE)
    ax.set(
        xlabel=name,
        ylabel="rise in deviance (dashed: 95%)",
        title="Profile likelihood",
        ylim=(0, None),
    )


def convergence(fit: Fit, ax: Any) -> None:
    ax.plot(np.log10(fit.history["gain"].clip(lower=1e-14)), "o-", color=INK, markersize=4)
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.set(
        xlabel="iteration", ylabel="log10 of the log-likelihood still to gain", title="Convergence"
    )


def means(fit: Fit, ax: Any, factor: str = "", by: str | None = None, **options: Any) -> None:
    if not factor:
        raise InputError("the means plot needs a factor, as in plot('means', factor='arm')")
    table = fit.marginal_means(factor, by, **options).means
    groups = [(None, table)] if by is None else list(table.groupby(level=by, sort=False))
    for number, (label, own) in enumerate(groups):
        places = np.arange(len(own)) + 0.3 * (number - (len(groups) - 1) / 2) / len(groups)
        ax.errorbar(
            places, own["estimate"], own["upper"] - own["estimate"], fmt="o", capsize=3, label=label
        )
    step = 1 + len(own) // 12
    ax.set_xticks(
        range(0, len(own), step), list(own.index.get_level_values(-1)[::step]), parse_math=False
    )
    if by is not None:
        ax.legend(title=by, frameon=False)
    ax.set(
        xlabel=factor,
        ylabel=options.get("trait", fit.layout.traits[0]),
        title="Marginal means",
        xlim=(-0.5, len(own) - 0.5),
    )


def trend(
    fit: Fit, ax: Any, term: str | None = None, by: Any = None, coefficient: str | None = None
) -> None:
    """Mean breeding value by generation; or by a column of the records, or a Series by id."""
    found = fit.layout.terms[genetic_term(fit, term)]
    values = fit.breeding_values(found.name, reliability=False)["ebv"]
    column = choose("coefficient", coefficient or found.coefficients[0], found.coefficients)
    values = values.xs(column, level=1) if values.index.nlevels > 1 else values
    if by is None:
        by = _generations(fit, found.name, values.index)
    if isinstance(by, str):
        table, label, key = fit.posterior.model.table, by, by
    else:
        table = as_table(pd.DataFrame({found.spec.group: by.index, "by": by.array}))
        label, key = by.name, "by"
    animal = table.factor(found.spec.group).codes_in(values.index)
    known = animal >= 0
    when = pd.Series(table.series(key).array[known]).groupby(animal[known]).min()
    ax.plot(values.iloc[when.index].groupby(when.to_numpy()).mean(), "o-", color=INK, markersize=4)
    ax.axhline(0, **GUIDE)
    if when.dtype.kind in "iuf":
        ax.xaxis.get_major_locator().set_params(integer=True)
    ax.set(xlabel=label, ylabel="mean breeding value", title="Genetic trend")


def _generations(fit: Fit, name: str, ids: pd.Index) -> pd.Series:
    relationship = fit.posterior.model.related.get(name)
    if relationship is None or relationship.pedigree is None:
        raise InputError(f"{name!r} has no pedigree, so give `by`, such as a column of birth years")
    return pd.Series(relationship.pedigree.generation, ids, name="generation")


KINDS: dict[str, Callable[..., None]] = {
    f.__name__: f for f in (residuals, qq, caterpillar, profile, convergence, means, trend)
}
