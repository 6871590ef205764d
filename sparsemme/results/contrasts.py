"""Tables of tests on the fixed effects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy.sparse

from sparsemme.arrays import Floats, Sparse
from sparsemme.errors import InputError, as_numbers, unknown
from sparsemme.inference import robust, small_sample
from sparsemme.results.intervals import cutoff

if TYPE_CHECKING:
    from sparsemme.results.fit import Fit


def t_tests(
    fit: Fit, rows: Sparse, index: pd.Index, df: str | None, cluster: str | None = None
) -> pd.DataFrame:
    if cluster is None:
        table = small_sample.t_table(fit.posterior, fit.beta, rows, small_sample.method_named(df))
        return table.set_axis(index)
    if df is not None:
        raise InputError(
            "give `df` or `cluster`, not both: robust tests have one df less than the clusters"
        )
    pulls = robust.influences(fit.posterior, rows, cluster)
    errors, clusters = np.linalg.norm(pulls, axis=1), pulls.shape[1]
    return small_sample.tested(rows @ fit.beta, errors, clusters - 1.0).set_axis(index)


def with_limits(table: pd.DataFrame, level: float) -> pd.DataFrame:
    half = cutoff(level, table["df"].to_numpy()) * table["se"]
    return table.assign(lower=table["estimate"] - half, upper=table["estimate"] + half)


def contrast(
    fit: Fit, weights: Any, df: str | None, joint: bool, level: float
) -> pd.DataFrame | pd.Series:
    matrix, index = _contrast_matrix(weights, pd.Index(fit.fixed_names))
    if not joint:
        rows = scipy.sparse.csr_array(matrix) @ fit.unit_rows
        return with_limits(t_tests(fit, rows, index, df), level)
    _, values, basis = np.linalg.svd(matrix, full_matrices=False)
    independent = values > 1e-12 * values[0]
    rows = scipy.sparse.csr_array(values[independent, None] * basis[independent]) @ fit.unit_rows
    method = small_sample.method_named(df)
    sensitivity = small_sample.sensitivity(fit.posterior, rows, method)
    return pd.Series(small_sample.f_test(rows @ fit.beta, sensitivity, method))


def _contrast_matrix(weights: Any, names: pd.Index) -> tuple[Floats, pd.Index]:
    """A row for each contrast and a column for each of the names, and the rows' labels."""
    if isinstance(weights, Mapping | pd.Series):
        weights = dict(weights)
        if weights and all(isinstance(value, Mapping) for value in weights.values()):
            weights = pd.DataFrame(list(weights.values()), list(weights))
        else:
            weights = pd.DataFrame([weights])
    if isinstance(weights, pd.DataFrame):
        strays = weights.columns.difference(names)
        if len(strays):
            raise unknown("fixed effect", strays[0], names)
        weights = weights.reindex(columns=names).fillna(0.0)
    matrix = np.atleast_2d(as_numbers(weights, "a contrast"))
    complete = matrix.shape[1:] == (len(names),) and np.isfinite(matrix).all()
    if not (complete and matrix.any(axis=1).all()):
        raise InputError(
            f"a contrast has a finite weight for each of the {len(names):,} fixed effects, "
            "not all zero"
        )
    index = weights.index if isinstance(weights, pd.DataFrame) else pd.RangeIndex(len(matrix))
    return matrix, index


def one_way_table(moments: dict[str, float]) -> pd.DataFrame:
    columns = {
        "df": [moments["df_between"], moments["df_within"]],
        "SS": [moments["SSB"], moments["SSW"]],
        "MS": [moments["MSB"], moments["MSW"]],
        "F": [moments["F"], np.nan],
        "p": [moments["p"], np.nan],
    }
    return pd.DataFrame(columns, ["between", "within"])
