"""Variance components, and functions of them, with delta-method standard errors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Floats
from sparsemme.results.estimates import Estimates

ESTIMATE_AND_SE = pd.Index(["estimate", "se"])
STEP = 1e-5  # in standard errors


@dataclass(frozen=True)
class Components:
    estimates: Estimates
    changes: dict[str, Floats]
    named_errors: dict[str, dict[str, float]]

    def table(self) -> pd.DataFrame:
        rows: dict[str, tuple[str, str, str, float, float]] = {}
        for name, matrix in self.estimates.covariances.items():
            labels, named = self.estimates.labels[name], self.estimates.named[name]
            errors = np.sqrt((self.changes[name] ** 2).sum(axis=0))
            listed = np.tril((matrix != 0) | (errors > 0))
            if named:  # its named parameters stand for the covariances
                listed[...] = False
            distinct = self.distinct(name)
            listed[distinct, distinct] = True
            for i, j in zip(*listed.nonzero(), strict=True):
                which = labels[i] if i == j else f"{labels[j]}, {labels[i]}"
                key = f"{name}: {which}" if len(labels) > 1 else name
                rows[key] = (name, labels[j], labels[i], matrix[i, j], errors[i, j] or np.nan)
            for key, value in named.items():
                error = self.named_errors[name][key] or np.nan
                rows[f"{name}: {key}"] = (name, key, "", value, error)
        columns = ["term", "first", "second", "estimate", "se"]
        table = pd.DataFrame(list(rows.values()), pd.Index(rows, name="component"), columns)
        if noise := self.estimates.monte_carlo:
            places = {
                name: {label: i for i, label in enumerate(own)}
                for name, own in self.estimates.labels.items()
            }
            table["mc_se"] = [
                noise[t][places[t][a], places[t][b]] if b else np.nan
                for t, a, b, *_ in rows.values()
            ]
        if moments := self.estimates.moments:
            table["untruncated"] = [moments["sigma2_b"], moments["MSW"]]
        return table

    def variances(self, name: str) -> Floats:
        """A term's variances in the first row, and below them their changes."""
        estimate = self.estimates.covariances[name].diagonal()
        return np.vstack([estimate, self.changes[name].diagonal(0, 1, 2)])

    def distinct(self, name: str) -> list[int]:
        """A term's positions, less those whose variance is tied to the one before."""
        values = self.variances(name)
        tied = np.isclose(values[:, 1:], values[:, :-1], rtol=1e-12, atol=0).all(axis=0)
        return np.flatnonzero(~np.append(False, tied & values[1:, 1:].any(axis=0))).tolist()

    def derive(
        self, function: Callable[[dict[str, pd.DataFrame]], Any]
    ) -> pd.Series | pd.DataFrame:
        labels = self.estimates.labels
        sample = function(labelled(self.estimates.covariances, labels))
        index = None
        if isinstance(sample, pd.Series):
            index = sample.index
        elif isinstance(sample, pd.DataFrame):
            index = pd.MultiIndex.from_product(sample.axes)
        return with_errors(*self.delta(lambda m: function(labelled(m, labels))), index)

    def correlations(self, name: str) -> pd.DataFrame:
        labels = self.estimates.labels[name]
        i, j = np.triu_indices(len(labels), 1)
        value, error = self.delta(lambda m: m[name][i, j] / np.sqrt(m[name][i, i] * m[name][j, j]))
        index = pd.MultiIndex.from_arrays(np.take(labels, [i, j]), names=["first", "second"])
        return pd.DataFrame({"estimate": value, "se": np.where(error > 0, error, np.nan)}, index)

    def delta(self, function: Callable[[dict[str, Floats]], Any]) -> tuple[Floats, Floats]:
        """A function of the covariance matrices, flattened, and its standard errors."""
        matrices = self.estimates.covariances

        def at(direction: int, step: float) -> Floats:
            moved = {name: m + step * self.changes[name][direction] for name, m in matrices.items()}
            return np.asarray(function(moved), float).ravel()

        with np.errstate(invalid="ignore", divide="ignore"):
            value = np.asarray(function(matrices), float).ravel()
            directions = range(len(next(iter(self.changes.values()))))
            slopes = [(at(d, STEP) - at(d, -STEP)) / (2 * STEP) for d in directions]
        return value, np.linalg.norm(slopes, axis=0) if slopes else np.full(len(value), np.nan)


def labelled(matrices: dict[str, Floats], labels: dict[str, list[str]]) -> dict[str, pd.DataFrame]:
    indexes = {name: pd.Index(own) for name, own in labels.items()}
    return {
        name: pd.DataFrame(m, indexes[name], indexes[name], copy=True)
        for name, m in matrices.items()
    }


def with_errors(value: Floats, error: Floats, index: Any = None) -> pd.Series | pd.DataFrame:
    """`estimate` and `se`: a Series for one number, and a table for several."""
    if len(value) == 1:
        return pd.Series({"estimate": value[0], "se": error[0]})
    return pd.DataFrame({"estimate": value, "se": error}, index=index)
