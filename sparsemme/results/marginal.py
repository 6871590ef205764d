"""Marginal means, averaged term by term so that the full grid of levels is never built."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy.sparse

from sparsemme.arrays import Floats, Sparse
from sparsemme.errors import InputError, choose, unknown
from sparsemme.inference import small_sample
from sparsemme.lazy import lazy
from sparsemme.linalg.machine import reserve
from sparsemme.model.coding import Axis
from sparsemme.model.data import Table
from sparsemme.model.functions import FACTOR_FUNCTIONS, Evaluator
from sparsemme.model.layout import nodes_of
from sparsemme.results import prediction, tests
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
    compared: pd.Index  # varies fastest
    within: pd.DataFrame
    df: str | None
    adjust: str
    level: float

    def _table(self, rows: Sparse, labels: pd.DataFrame) -> pd.DataFrame:
        cells = self.within.merge(labels, how="cross")
        index = (
            pd.MultiIndex.from_frame(cells) if cells.shape[1] > 1 else pd.Index(cells.iloc[:, 0])
        )
        table = tests.t_tests(
            self.fit, prediction.widen(rows, self.fit.layout, self.trait), index, self.df
        )
        table.loc[~prediction.estimable(rows, self.fit.estimates.probes[self.trait])] = np.nan
        return table

    @lazy
    def means(self) -> pd.DataFrame:
        table = self._table(self.rows, self.compared.to_frame(index=False)).drop(columns=["t", "p"])
        return tests.with_limits(table.assign(estimate=table["estimate"] + self.offset), self.level)

    @lazy
    def contrasts(self) -> pd.DataFrame:
        count, families = len(self.compared), len(self.within)
        if not 0 < (pairs := count * (count - 1) // 2) * families <= MOST_PAIRS:
            raise InputError(
                f"there are {pairs * families:,} pairs of means; the limit is 1 to {MOST_PAIRS:,}"
            )
        i, j = np.triu_indices(count, 1)
        names = [
            " ".join(map(str, cell)) for cell in self.compared.to_frame().itertuples(index=False)
        ]
        labels = pd.DataFrame(
            {"contrast": [f"{names[a]} - {names[b]}" for a, b in zip(i, j, strict=True)]}
        )
        i, j = ((np.arange(families)[:, None] * count + side).ravel() for side in (i, j))
        table = self._table(self.rows[i] - self.rows[j], labels)
        table = tests.with_limits(table, self.level).assign(p_unadjusted=table["p"])
        for family in range(families) if self.adjust != "none" else ():
            rows = family * pairs + np.flatnonzero(
                table["p"].iloc[family * pairs :][:pairs].notna()
            )
            if len(rows) > 1:
                own = table.iloc[rows]
                p, width = (
                    _tukey(own, self.level) if self.adjust == "tukey" else _holm(own, self.level)
                )
                limits = [own["estimate"] + sign * width * own["se"] for sign in (-1, 1)]
                table.iloc[rows, table.columns.get_indexer(["p", "lower", "upper"])] = (
                    np.column_stack([p, *limits])
                )
        return table

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return iter((self.means, self.contrasts))

    def __repr__(self) -> str:
        shown = 1 < len(self.compared) <= 10
        return f"{self.means}" + (
            f"\n\nContrasts (adjustment: {self.adjust})\n{self.contrasts}" if shown else ""
        )


def _tukey(table: pd.DataFrame, level: float) -> tuple[Floats, Floats]:
    from scipy.interpolate import BarycentricInterpolator
    from scipy.stats import studentized_range

    means, df = (1 + (1 + 8 * len(table)) ** 0.5) / 2, table["df"].to_numpy().clip(max=1e9)
    p = studentized_range.sf(np.abs(table["t"]) * 2**0.5, means, df)
    # Its quantile is slow, and smooth in 1 / df: interpolate at Chebyshev's points.
    middle, half = (1 / df.min() + 1 / df.max()) / 2, (1 / df.min() - 1 / df.max()) / 2
    if half < 1e-6 * middle:
        return p, np.full(len(df), studentized_range.ppf(level, means, 1 / middle) / 2**0.5)
    nodes = middle + half * np.cos(np.linspace(0, np.pi, 3 if half < 0.005 else 7))
    return p, BarycentricInterpolator(nodes, studentized_range.ppf(level, means, 1 / nodes))(
        1 / df
    ) / 2**0.5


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
    layout, stack = fit.layout, fit.posterior.model.stack
    if small_sample.method_named(df) != "asymptotic":
        fit.posterior.require_factor()
    if trait is None and len(layout.traits) > 1:
        raise InputError(f"say which trait: the model has {layout.traits}")
    place = 0 if trait is None else layout.traits.index(choose("trait", trait, layout.traits))
    formula, coding, means = (
        layout.formulas[place],
        layout.codings[place],
        layout.learnt[f"means {place}"],
    )
    # A comparison of covariates, such as I(x > 0), follows them; any other factor is averaged.
    factors = {
        node: layout.variables[place][node.text].labels
        for node in nodes_of(formula.fixed)
        if layout.variables[place][node.text].is_factor
        and (node.is_call(*FACTOR_FUNCTIONS) or not means.keys() >= set(node.names()) - {"pi"})
    }
    named = {name: node for node in factors for name in (*node.names()[:1], node.text)}
    for name in at.keys() - (means.keys() - named.keys()):
        raise unknown("covariate in at:", name, means.keys() - named.keys())
    values = {name: list(factors[node]) for name, node in named.items()} | {
        k: np.ravel(v) for k, v in at.items()
    }
    for name in (name for name in at if len(values[name]) == 0):
        raise InputError(f"at has no value for {name!r}")
    compared, within = ([n] if isinstance(n, str) else list(n or ()) for n in (factor, by))
    for name in {*compared, *within} - values.keys():
        raise unknown("fixed factor (or covariate with values in at)", name, values)
    axes = list(dict.fromkeys([*within, *compared, *at]))
    if len(set(within + compared)) < len(within + compared) or not compared:
        raise InputError("name at least one factor, and each only once")
    reserve(
        16.0 * np.prod([float(len(values[a])) for a in axes]) * max(coding.sizes),
        "these marginal means",
    )
    grid = pd.MultiIndex.from_product([values[name] for name in axes], names=axes).to_frame(
        index=False
    )

    evaluator = Evaluator(
        Table(grid.assign(**{k: v for k, v in means.items() if k not in grid})), layout.learnt
    )
    coded = dict(
        layout.code(place, evaluator, [n for n in nodes_of(formula.fixed) if n not in factors])
    )
    coded |= {
        named[name]: pd.Index(values[name]).get_indexer(grid[name])
        for name in axes
        if name in named
    }

    def weights(axis: Axis) -> Floats:
        if not axis.variable.is_factor:
            own = coded.get(axis.node)  # fixed groups are at their mean
            own = stack.coded[place][axis.node].mean(axis=0)[None] if own is None else own
            return np.asarray(own.reshape(len(own), -1))
        if axis.node not in coded:
            return np.full((1, axis.size), 1 / len(axis.variable.labels))
        return np.asarray(
            coded[axis.node][:, None] == np.arange(axis.skip, axis.skip + axis.size), float
        )

    cells, blocks = int(np.prod([len(values[name]) for name in within + compared])), []
    for term in coding.axes:
        block = np.ones((len(grid), 1))
        for axis in term:
            block = (weights(axis)[:, :, None] * block[:, None, :]).reshape(len(grid), -1)
        blocks.append(
            scipy.sparse.csr_array(block.reshape(cells, len(grid) // cells, -1).mean(axis=1))
        )
    offset = sum((evaluator.numbers(node) for node in formula.offsets), np.zeros(len(grid)))
    return MarginalMeans(
        fit,
        place,
        scipy.sparse.hstack(blocks, "csr"),
        offset.reshape(cells, -1).mean(axis=1),
        pd.MultiIndex.from_frame(grid[compared].drop_duplicates()),
        grid[within].drop_duplicates() if within else pd.DataFrame(index=[0]),
        df,
        choose("adjust", adjust, ["tukey", "holm", "none"]),
        level,
    )
