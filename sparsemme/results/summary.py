"""What a fit's summary says, section by section."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Ints
from sparsemme.errors import listing
from sparsemme.inference import small_sample
from sparsemme.model.functions import CONSTANTS
from sparsemme.model.layout import RESIDUAL, Layout
from sparsemme.results import contrasts
from sparsemme.results.sections import Section, Summary, by_rows, numbers

if TYPE_CHECKING:
    from sparsemme.results.fit import Fit

MOST_LEVELS = 30  # a fixed term with more columns is described, not listed
MOST_COMPARED = 3_000_000
MOST_CORRELATIONS = 12


def summarise(fit: Fit) -> Summary:
    factors = _factors(fit.layout)
    sections = [
        _heading(fit),
        _columns(fit.layout, factors),
        _moments(fit),
        _random(fit),
        _fixed(fit),
        Section("Notes", lines=_notes(fit) + _slips(factors)),
    ]
    return Summary([section for section in sections if section.cells or section.lines])


def _heading(fit: Fit) -> Section:
    found = fit.estimates
    given = len(found.held) == len(found.labels)
    lines = [f"Formula: {formula}" for formula in found.formula]
    if found.residual:
        lines.append(f"Residual: {found.residual}")
    lines.append(f"Observations: {found.nobs:,}")
    if found.dropped:
        causes = "; ".join(f"{count:,} where {cause}" for cause, count in found.dropped.items())
        lines[-1] += f" (dropped: {causes})"
    if np.isfinite(found.loglik):
        lines.append(
            f"Log-likelihood: {found.loglik:.4f}   AIC: {fit.aic:.2f}   BIC: {fit.bic:.2f}"
        )
    count = len(found.history) - 1
    steps = f"{count} iteration{'s' * (count != 1)}"
    if not found.converged:
        verdict = f"NOT CONVERGED after {steps}"
    elif given or found.moments:
        verdict = "Solved"
    else:
        verdict = f"Converged after {steps}"
    rounds = f" ({found.rounds:,} rounds)" if found.solver == "iterative" else ""
    lines.append(f"{verdict}; solver: {found.solver}{rounds}")
    method = f"Monte Carlo {found.method.upper()}" if found.monte_carlo else found.method.upper()
    how = "at given variances" if given else f"fit by {method}"
    return Section(f"Linear mixed model {how}", lines=lines)


def _random(fit: Fit) -> Section:
    found, lines = fit.estimates, []
    rows: list[dict[str, Any]] = []
    for name, matrix in found.covariances.items():
        size, named = len(matrix), found.named[name]
        distinct = fit.components.distinct(name)
        correlated = bool(np.tril(matrix, -1).any())
        shown = correlated and size <= MOST_CORRELATIONS and not named
        rows += _variance_rows(fit, name, distinct, shown)
        if len(distinct) > MOST_LEVELS or (correlated and not shown):
            lines.append(f"{name} is {size} by {size}: see covariances()")
        if named:
            values = [f"{key} = {value:.4g}" for key, value in named.items()]
            lines.append(f"{name}: {', '.join(values[:MOST_CORRELATIONS])}")
    columns = {title: [row[title] for row in rows] for title in rows[0]}
    correlations = columns.pop("Corr")
    cells = [
        [title, *(own if isinstance(own[0], str) else numbers(own))]
        for title, own in columns.items()
    ]
    if width := max(map(len, correlations)):
        cells.append([text.ljust(width) for text in (" Corr", *correlations)])
    return Section("Random effects", by_rows(cells), 2, lines)


def _variance_rows(
    fit: Fit, name: str, distinct: list[int], correlations: bool
) -> Iterator[dict[str, Any]]:
    """A term's rows in the table of random effects, by the columns' titles."""
    found = fit.estimates
    matrix, labels = found.covariances[name], found.labels[name]
    sd = np.sqrt(np.abs(matrix.diagonal()))
    errors = np.linalg.norm(fit.components.changes[name].diagonal(0, 1, 2), axis=0)
    for i in distinct[:MOST_LEVELS]:
        label = labels[i] if len(distinct) == len(labels) else f"{labels[i]}, ..."
        row = {
            "Group": name if i == 0 else "",
            "Name": "" if name == RESIDUAL and len(labels) == 1 else label,
            "Levels": f"{len(found.effects[name]):,}" if i == 0 and name != RESIDUAL else "",
            "Variance": matrix[i, i],
            "Std.Error": errors[i] or np.nan,
        }
        if found.monte_carlo:
            row["MC.Error"] = found.monte_carlo[name][i, i]
        pairs = zip(matrix[i, :i], sd[i] * sd[:i], strict=True)
        texts = [f"{covariance / scale:5.2f}" if scale else "    ." for covariance, scale in pairs]
        yield row | {"Std.Dev.": sd[i], "Corr": " ".join(texts) if correlations else ""}


def listed_effects(fit: Fit) -> tuple[Ints, list[str]]:
    """The fixed effects that the summary lists, and a line for each term too wide to list."""
    shown, lines = [], []
    for trait, coding in enumerate(fit.layout.codings):
        counts = np.diff(fit.estimates.kept[trait].searchsorted(coding.first))
        shown.append((counts <= MOST_LEVELS).repeat(counts))
        names = fit.layout.prefixed(trait, coding.term_names())
        for name, count in zip(names, counts, strict=True):
            if count > MOST_LEVELS:
                lines.append(f"{name}: {count:,} effects, listed in fixed_effects")
    return np.flatnonzero(np.concatenate(shown)), lines


def _fixed(fit: Fit) -> Section:
    rows, lines = listed_effects(fit)
    table = fit.fixed_effects().iloc[rows]
    if fit.summary_df is None:
        table = table.assign(t=table["estimate"] / table["se"])
        estimated = len(fit.estimates.held) < len(fit.estimates.labels)
        if len(rows) and np.isfinite(fit.loglik) and estimated:
            lines.append('For p-values: fixed_effects(df="satterthwaite").')
    else:
        table = small_sample.tested(table["estimate"], table["se"], fit.summary_df)
        lines.append("Degrees of freedom are Satterthwaite's.")
    return Section("Fixed effects", _coefficient_cells(table), 1, lines)


def _factors(layout: Layout) -> dict[str, pd.Index]:
    """The levels of each grouping and of each factor."""
    factors = {term.spec.group: layout.levels[name] for name, term in layout.terms.items()}
    for known in layout.variables:
        factors |= {text: pd.Index(own.labels) for text, own in known.items() if own.is_factor}
    return factors


def _columns(layout: Layout, factors: dict[str, pd.Index]) -> Section:
    """How each variable was read."""
    kinds: dict[str, str] = {}
    for formula in layout.formulas:
        for node in (formula.response, *formula.variables()):
            if node.text not in factors:
                kinds |= {name: "number" for name in node.names() if name not in CONSTANTS}
    kinds |= {name: f"factor of {len(levels):,} levels" for name, levels in factors.items()}
    # An entry's own spaces are hidden, so that lines break only between entries.
    text = "; ".join(f"{name}: {kind}".replace(" ", "\0") for name, kind in kinds.items())
    lines = textwrap.wrap(text, 96, break_long_words=False, break_on_hyphens=False)
    return Section("Columns", lines=[line.replace("\0", " ") for line in lines])


def _slips(factors: dict[str, pd.Index]) -> list[str]:
    """Notes on levels that look like slips of typing."""
    notes = []
    for name, levels in factors.items():
        if len(levels) >= MOST_COMPARED:
            continue
        plain = levels.str.lower().str.replace(" ", "").str.rstrip(".")
        if len(plain.unique()) < len(plain):
            alike = listing(levels[plain == plain[plain.duplicated()][0]])
            notes.append(
                f"Levels of {name} differ only by case or spaces, and are kept apart: {alike}."
            )
    return notes


def _moments(fit: Fit) -> Section:
    if not (moments := fit.estimates.moments):
        return Section("")
    table = contrasts.one_way_table(moments)
    columns = [["", *table.index], ["df", *table["df"].astype(str)]]
    columns += [[name, *numbers(table[name])] for name in table.columns[1:]]
    lines = []
    if (between := moments["sigma2_b"]) < 0:
        lines.append(f"The moment estimate between groups is {between:.6g}, truncated to 0.")
    return Section("Analysis of variance", by_rows(columns), 1, lines)


def _coefficient_cells(table: pd.DataFrame) -> list[list[str]]:
    columns = {
        "": list(table.index),
        "Estimate": numbers(table["estimate"]),
        "Std.Error": numbers(table["se"]),
    }
    for key, style in (("df", ".1f"), ("t", ".2f"), ("p", ".2g")):
        if key in table:
            columns[key] = ["" if np.isnan(value) else format(value, style) for value in table[key]]
    if "p" in table:
        for i in np.flatnonzero(table["p"] < 1e-16):
            columns["p"][i] = "<1e-16"
    return by_rows([title, *column] for title, column in columns.items() if any(column))


def _notes(fit: Fit) -> list[str]:
    found, notes = fit.estimates, []
    if found.boundary:
        notes.append(
            f"Singular: {listing(found.boundary)} on the boundary, at a zero variance or a "
            "correlation of 1. This is a maximum, not a failure."
        )
    if found.held and len(found.held) < len(found.labels):
        notes.append(f"Held at the given variances: {listing(found.held)}.")
    if found.solver == "iterative":
        notes.append(
            "No factor was formed: there is no likelihood, and reliabilities and the errors of "
            "random effects are approximate."
        )
    if aliased := fit.aliased:
        notes.append(f"Aliased fixed effects, left out: {listing(aliased)}.")
    return notes + found.notes
