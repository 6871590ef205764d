"""A fit's summary as sections, which print as text or as HTML."""

from __future__ import annotations

import html
import textwrap
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sparsemme.arrays import Ints
from sparsemme.errors import listing
from sparsemme.inference import small_sample
from sparsemme.model.functions import CONSTANTS
from sparsemme.model.layout import RESIDUAL
from sparsemme.results import tests

if TYPE_CHECKING:
    from sparsemme.results.fit import Fit

MOST_LEVELS = 30  # a fixed term with more columns is described, not listed
MOST_COMPARED = 3_000_000
MOST_CORRELATIONS = 12


@dataclass(frozen=True)
class Section:
    """Lines of prose under a table of text cells, whose first `labels` columns are names."""

    title: str
    cells: list[list[str]] = field(default_factory=list)
    labels: int = 1
    lines: list[str] = field(default_factory=list)

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.cells, strict=True)]
        rows = [
            "  ".join(
                cell.ljust(width) if j < self.labels else cell.rjust(width)
                for j, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in self.cells
        ]
        return "\n".join([self.title, *(f"  {line}" for line in (*rows, *self.lines))])

    def html(self) -> str:
        rows = []
        for i, row in enumerate(self.cells):
            tag = "td" if i else "th"
            sides = ["left" if j < self.labels else "right" for j in range(len(row))]
            pairs = zip(row, sides, strict=True)
            rows.append(
                "".join(f'<{tag} style="text-align:{s}">{html.escape(c)}</{tag}>' for c, s in pairs)
            )
        table = "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>" if rows else ""
        lines = "".join(f"<div>{html.escape(line)}</div>" for line in self.lines)
        return f"<h4>{html.escape(self.title)}</h4>{table}{lines}"


@dataclass(frozen=True, repr=False)
class Summary:
    sections: list[Section]

    def __repr__(self) -> str:
        return "\n\n".join(section.text() for section in self.sections)

    def __contains__(self, text: str) -> bool:
        return text in repr(self)

    def _repr_html_(self) -> str:
        return "\n".join(section.html() for section in self.sections)


def numbers(values: object, digits: int = 4) -> list[str]:
    """A column with its decimal points in line and at least `digits` in its smallest entry."""
    column = np.asarray(values, float)
    sizes = np.abs(column[np.isfinite(column) & (column != 0)])
    low, high = (sizes.min(), sizes.max()) if len(sizes) else (1.0, 1.0)
    decimals = max(0, digits - 1 - int(np.floor(np.log10(low))))
    style = f".{decimals}f" if decimals + max(np.log10(high), 0) < 11 else f".{digits + 2}g"
    return ["" if np.isnan(value) else format(value, style) for value in column]


def summarise(fit: Fit) -> Summary:
    kinds, slips = _columns(fit)
    read = textwrap.wrap(
        "; ".join(f"{name}: {kind}".replace(" ", "\0") for name, kind in kinds.items()),
        96,
        break_long_words=False,
        break_on_hyphens=False,
    )
    sections = [_heading(fit), Section("Columns", lines=[line.replace("\0", " ") for line in read])]
    sections += [
        _moments(fit),
        _random(fit),
        _fixed(fit),
        Section("Notes", lines=_notes(fit) + slips),
    ]
    return Summary([section for section in sections if section.cells or section.lines])


def _heading(fit: Fit) -> Section:
    found = fit.estimates
    given = len(found.held) == len(found.labels)
    lines = [f"Formula: {formula}" for formula in found.formula]
    lines += [f"Residual: {found.residual}"] if found.residual else []
    lines.append(f"Observations: {found.nobs:,}")
    if found.dropped:
        causes = "; ".join(f"{count:,} where {cause}" for cause, count in found.dropped.items())
        lines[-1] += f" (dropped: {causes})"
    if np.isfinite(found.loglik):
        lines.append(
            f"Log-likelihood: {found.loglik:.4f}   AIC: {fit.aic:.2f}   BIC: {fit.bic:.2f}"
        )
    steps = len(found.history) - 1
    verdict = f"{'Converged' if found.converged else 'NOT CONVERGED'} after {steps} iterations"
    lines.append(
        f"{'Solved' if (given or found.moments) and found.converged else verdict}; solver: "
        f"{found.solver}" + f" ({found.rounds:,} rounds)" * (found.solver == "iterative")
    )
    how = (
        "at given variances"
        if given
        else f"fit by {'Monte Carlo ' * bool(found.monte_carlo)}{found.method.upper()}"
    )
    return Section(f"Linear mixed model {how}", lines=lines)


def _random(fit: Fit) -> Section:
    found, rows, lines = fit.estimates, [], []
    for name, matrix in found.covariances.items():
        labels, changes = found.labels[name], fit.components.changes[name]
        sd, errors = (
            np.sqrt(np.abs(matrix.diagonal())),
            np.linalg.norm(changes.diagonal(0, 1, 2), axis=0),
        )
        correlated = (
            len(labels) <= MOST_CORRELATIONS and np.tril(matrix, -1).any() and not found.named[name]
        )
        distinct = fit.components.distinct(name)
        levels = f"{len(found.effects[name]):,}" if name != RESIDUAL else ""
        for i in distinct[:MOST_LEVELS]:
            label = labels[i] if len(distinct) == len(labels) else f"{labels[i]}, ..."
            scale = sd[i] * sd[:i]
            pairs = zip(matrix[i], scale, strict=False) if correlated else ()
            correlations = " ".join(f"{c / s:5.2f}" if s else "    ." for c, s in pairs)
            label = "" if name == RESIDUAL and len(labels) == 1 else label
            head = [name, label, levels] if i == 0 else ["", label, ""]
            noise = [found.monte_carlo[name][i, i]] if found.monte_carlo else []
            rows.append((head, matrix[i, i], errors[i] or np.nan, *noise, sd[i], correlations))
        if len(distinct) > MOST_LEVELS or (not correlated and np.tril(matrix, -1).any()):
            lines.append(f"{name} is {len(labels)} by {len(labels)}: see covariances()")
        if named := found.named[name]:
            values = [
                f"{key} = {value:.4g}" for key, value in list(named.items())[:MOST_CORRELATIONS]
            ]
            lines.append(f"{name}: {', '.join(values)}")
    heads, *columns, correlations = zip(*rows, strict=True)
    width = max(map(len, correlations))
    cells = [
        [
            "Group",
            "Name",
            "Levels",
            "Variance",
            "Std.Error",
            *["MC.Error"] * bool(found.monte_carlo),
            "Std.Dev.",
            " Corr".ljust(width) if width else "",
        ]
    ]
    for head, *values, rest in zip(heads, *map(numbers, columns), correlations, strict=True):
        cells.append([*head, *values, rest.ljust(width)])
    return Section("Random effects", cells if width else [row[:-1] for row in cells], 2, lines)


def listed_effects(fit: Fit) -> tuple[Ints, list[str]]:
    """The fixed effects that the summary lists, and a line for each term too wide to list."""
    shown, lines = [], []
    for trait, (coding, kept) in enumerate(
        zip(fit.layout.codings, fit.estimates.kept, strict=True)
    ):
        counts = np.diff(kept.searchsorted(coding.first))
        shown.append((counts <= MOST_LEVELS).repeat(counts))
        names = zip(fit.layout.prefixed(trait, coding.term_names()), counts, strict=True)
        lines += [
            f"{name}: {n:,} effects, listed in fixed_effects"
            for name, n in names
            if n > MOST_LEVELS
        ]
    return np.flatnonzero(np.concatenate(shown)), lines


def _fixed(fit: Fit) -> Section:
    rows, lines = listed_effects(fit)
    table = fit.fixed_effects().iloc[rows]
    if fit.summary_df is None:
        table = table.assign(t=table["estimate"] / table["se"])
        if (
            len(rows)
            and np.isfinite(fit.loglik)
            and len(fit.estimates.held) < len(fit.estimates.labels)
        ):
            lines.append('For p-values: fixed_effects(df="satterthwaite").')
    else:
        table = small_sample.tested(table["estimate"], table["se"], fit.summary_df)
        lines.append("Degrees of freedom are Satterthwaite's.")
    return Section("Fixed effects", _coefficient_cells(table), 1, lines)


def _columns(fit: Fit) -> tuple[dict[str, str], list[str]]:
    """How each variable was read, and which of its levels look like slips of typing."""
    layout, kinds, slips = fit.layout, dict[str, str](), []
    factors = {term.spec.group: layout.levels[name] for name, term in layout.terms.items()}
    for formula, known in zip(layout.formulas, layout.variables, strict=True):
        factors |= {text: pd.Index(own.labels) for text, own in known.items() if own.is_factor}
        for node in (formula.response, *formula.variables()):
            names = [] if node.text in factors else node.names()
            kinds |= {name: "number" for name in names if name not in CONSTANTS}
    for name, levels in factors.items():
        kinds[name] = f"factor of {len(levels):,} levels"
        plain = (
            levels.str.lower().str.replace(" ", "").str.rstrip(".")
            if len(levels) < MOST_COMPARED
            else levels[:0]
        )
        if len(plain.unique()) < len(plain):
            alike = levels[plain == plain[plain.duplicated()][0]]
            slips.append(
                f"Levels of {name} differ only by case or spaces, and are kept apart: "
                f"{listing(alike)}."
            )
    return kinds, slips


def _moments(fit: Fit) -> Section:
    if not (moments := fit.estimates.moments):
        return Section("")
    table = tests.one_way_table(moments)
    cells = zip(
        table.index,
        table["df"].astype(str),
        *(numbers(table[c]) for c in table.columns[1:]),
        strict=True,
    )
    lines = [f"The moment estimate between groups is {moments['sigma2_b']:.6g}, truncated to 0."]
    return Section(
        "Analysis of variance",
        [["", *table], *map(list, cells)],
        1,
        lines * (moments["sigma2_b"] < 0),
    )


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
        columns["p"] = [
            "<1e-16" if p < 1e-16 else text
            for p, text in zip(table["p"], columns["p"], strict=True)
        ]
    columns = {key: column for key, column in columns.items() if any(column)}
    return [list(columns), *map(list, zip(*columns.values(), strict=True))] if len(table) else []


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
