"""Marginal means, averaged term by term so that the full grid of levels is never built."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy.sparse

from sparsemme.arrays import Floats, Ints, Sparse
from sparsemme.errors import InputError, choose, unknown
from sparsemme.inference import small_sample
from sparsemme.lazy import lazy
from sparsemme.linalg.machine import reserve
from sparsemme.model.coding import Axis, Coded
from sparsemme.model.data import Table
from sparsemme.model.functions import FACTOR_FUNCTIONS, Evaluator
from sparsemme.model.layout import Layout, nodes_of
from sparsemme.model.syntax import Node
from sparsemme.results import prediction
from sparsemme.results.contrasts import t_tests, with_limits
from sparsemme.results.intervals import cutoff

if TYPE_CHECKING:
    from sparsemme.results.fit import Fit

MOST_PAIRS = 50_000


@dataclass(repr=False)
class MarginalMeans:
    """`means`, and their pairwise `contrasts` within each level of `by`. It unpacks as the two."""

    fit: Fit
    trait: int
    rows: Sparse
    offset: Floats
    compared: pd.MultiIndex  # varies fastest
    within: pd.DataFrame
    df: str | None
    adjust: str
    level: float

    def _table(self, rows: Sparse, labels: pd.DataFrame) -> pd.DataFrame:
        cells = self.within.merge(labels, how="cross")
        index = (
            pd.MultiIndex.from_frame(cells) if cells.shape[1] > 1 else pd.Index(cells.iloc[:, 0])
        )
        widened = prediction.widen(rows, self.fit.layout, self.trait)
        table = t_tests(self.fit, widened, index, self.df)
        table.loc[~prediction.estimable(rows, self.fit.estimates.probes[self.trait])] = np.nan
        return table

    @lazy
    def means(self) -> pd.DataFrame:
        table = self._table(self.rows, self.compared.to_frame(index=False)).drop(columns=["t", "p"])
        return with_limits(table.assign(estimate=table["estimate"] + self.offset), self.level)

    @lazy
    def contrasts(self) -> pd.DataFrame:
        count, families = len(self.compared), len(self.within)
        pairs = count * (count - 1) // 2
        if not 0 < pairs * families <= MOST_PAIRS:
            raise InputError(
                f"there are {pairs * families:,} pairs of means; the limit is 1 to {MOST_PAIRS:,}"
            )
        i, j = np.triu_indices(count, 1)
        names = [" ".join(map(str, cell)) for cell in self.compared]
        labels = [f"{names[a]} - {names[b]}" for a, b in zip(i, j, strict=True)]
        firsts = np.arange(families)[:, None] * count
        differences = self.rows[(firsts + i).ravel()] - self.rows[(firsts + j).ravel()]
        table = self._table(differences, pd.DataFrame({"contrast": labels}))
        table = with_limits(table, self.level).assign(p_unadjusted=table["p"])
        if self.adjust != "none":
            for family in np.arange(len(table)).reshape(families, pairs):
                self._adjust(table, family)
        return table

    def _adjust(self, table: pd.DataFrame, family: Ints) -> None:
        """Adjust in place the p-values and limits of a family's rows that can be estimated."""
        rows = family[table["p"].iloc[family].notna().to_numpy()]
        if len(rows) < 2:
            return
        own = table.iloc[rows]
        p, width = (_tukey if self.adjust == "tukey" else _holm)(own, self.level)
        half = width * own["se"]
        columns = table.columns.get_indexer(["p", "lower", "upper"])
        table.iloc[rows, columns] = np.column_stack(
            [p, own["estimate"] - half, own["estimate"] + half]
        )

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return iter((self.means, self.contrasts))

    def __repr__(self) -> str:
        if not 1 < len(self.compared) <= 10:
            return str(self.means)
        return f"{self.means}\n\nContrasts (adjustment: {self.adjust})\n{self.contrasts}"


def _tukey(table: pd.DataFrame, level: float) -> tuple[Floats, Floats]:
    from scipy.interpolate import BarycentricInterpolator
    from scipy.stats import studentized_range

    means = (1 + (1 + 8 * len(table)) ** 0.5) / 2  # k, from k (k - 1) / 2 pairs
    df = table["df"].to_numpy().clip(max=1e9)
    p = studentized_range.sf(np.abs(table["t"]) * 2**0.5, means, df)
    # Its quantile is slow, and smooth in 1 / df: interpolate at Chebyshev's points.
    low, high = 1 / df.max(), 1 / df.min()
    middle, half = (high + low) / 2, (high - low) / 2
    if half < 1e-6 * middle:
        return p, np.full(len(df), studentized_range.ppf(level, means, 1 / middle) / 2**0.5)
    nodes = middle + half * np.cos(np.linspace(0, np.pi, 3 if half < 0.005 else 7))
    quantile = BarycentricInterpolator(nodes, studentized_range.ppf(level, means, 1 / nodes))
    return p, quantile(1 / df) / 2**0.5


def _holm(table: pd.DataFrame, level: float) -> tuple[Floats, Floats]:
    """Holm's p-values; his method has no limits, so those are Bonferroni's."""
    p, count = table["p"].to_numpy(), len(table)
    order, adjusted = p.argsort(), np.empty(count)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(count, 0, -1)).clip(max=1)
    return adjusted, cutoff(1 - (1 - level) / count, table["df"].to_numpy())


def marginal_means(
    fit: Fit,
    factor: str | Sequence[str],
    by: str | Sequence[str] | None,
    at: Mapping[str, Any],
    trait: str | None,
    df: str | None,
    adjust: str,
    level: float,
) -> MarginalMeans:
    layout, training = fit.layout, fit.posterior.model.stack.coded
    if small_sample.method_named(df) != "asymptotic":
        fit.posterior.require_factor()
    if trait is None and len(layout.traits) > 1:
        raise InputError(f"say which trait: the model has {layout.traits}")
    place = 0 if trait is None else layout.traits.index(choose("trait", trait, layout.traits))
    formula, coding = layout.formulas[place], layout.codings[place]
    means = layout.learnt[f"means {place}"]
    factors = _averaged_factors(layout, place, means)
    named = {name: node for node in factors for name in (*node.names()[:1], node.text)}
    values = {name: list(factors[node]) for name, node in named.items()}
    values |= _covariate_values(at, means.keys() - named.keys())
    compared, within = _names(factor, values), _names(by, values)
    if len(set(within + compared)) < len(within + compared) or not compared:
        raise InputError("name at least one factor, and each only once")

    # The grid has only the named variables. Those in `at` alone come last, and are averaged.
    axes = {name: values[name] for name in (*within, *compared, *at)}
    size = math.prod(float(len(own)) for own in axes.values())
    reserve(16.0 * size * max(coding.sizes), "these marginal means")
    grid = pd.MultiIndex.from_product(list(axes.values()), names=list(axes)).to_frame(index=False)
    cells = math.prod(len(values[name]) for name in within + compared)

    at_means = {name: mean for name, mean in means.items() if name not in grid}
    evaluator = Evaluator(Table(grid.assign(**at_means)), layout.learnt)
    covariates = [node for node in nodes_of(formula.fixed) if node not in factors]
    coded = dict(layout.code(place, evaluator, covariates))
    for name in axes:
        if name in named:
            coded[named[name]] = pd.Index(values[name]).get_indexer(grid[name])

    blocks = []
    for term in coding.axes:
        block = np.ones((len(grid), 1))
        for axis in term:
            weights = _weights(axis, coded, training[place])
            block = (weights[:, :, None] * block[:, None, :]).reshape(len(grid), -1)
        by_cell = block.reshape(cells, len(grid) // cells, -1)
        blocks.append(scipy.sparse.csr_array(by_cell.mean(axis=1)))
    offset = sum((evaluator.numbers(node) for node in formula.offsets), np.zeros(len(grid)))
    return MarginalMeans(
        fit=fit,
        trait=place,
        rows=scipy.sparse.hstack(blocks, "csr"),
        offset=offset.reshape(cells, -1).mean(axis=1),
        compared=pd.MultiIndex.from_frame(grid[compared].drop_duplicates()),
        within=grid[within].drop_duplicates() if within else pd.DataFrame(index=[0]),
        df=df,
        adjust=choose("adjust", adjust, ["tukey", "holm", "none"]),
        level=level,
    )


def _averaged_factors(layout: Layout, trait: int, covariates: Iterable[str]) -> dict[Node, Any]:
    """Their levels. A comparison of covariates, such as I(x > 0), follows those instead."""
    numeric, found = {*covariates, "pi"}, {}
    for node in nodes_of(layout.formulas[trait].fixed):
        variable = layout.variables[trait][node.text]
        follows = not node.is_call(*FACTOR_FUNCTIONS) and numeric.issuperset(node.names())
        if variable.is_factor and not follows:
            found[node] = variable.labels
    return found


def _covariate_values(at: Mapping[str, Any], covariates: set[str]) -> dict[str, Any]:
    values = {}
    for name, given in at.items():
        if name not in covariates:
            raise unknown("covariate in at:", name, covariates)
        values[name] = np.ravel(given)
        if len(values[name]) == 0:
            raise InputError(f"at has no value for {name!r}")
    return values


def _names(given: str | Sequence[str] | None, known: Mapping[str, Any]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given or ())
    for name in names:
        if name not in known:
            raise unknown("fixed factor (or covariate with values in at)", name, known)
    return names


def _weights(axis: Axis, coded: Coded, training: Coded) -> Floats:
    """One variable's columns at each row of the grid; or a single row, where it is averaged."""
    own = coded.get(axis.node)
    if not axis.variable.is_factor:
        if own is None:  # fixed groups are at their mean
            own = training[axis.node].mean(axis=0)[None]
        return np.asarray(own.reshape(len(own), -1))
    if own is None:
        return np.full((1, axis.size), 1 / len(axis.variable.labels))
    return np.asarray(own[:, None] == np.arange(axis.skip, axis.skip + axis.size), float)
