"""A fit as JSON, and a table as CSV."""

from __future__ import annotations

import csv
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.results.fit import Fit

LONG = 20_000  # rows, from which Arrow's faster writer repays loading it


def as_json(fit: Fit) -> str:
    stated = ("formula", "residual", "method", "solver", "dropped")
    found = ("nobs", "loglik", "aic", "bic", "converged", "singular", "evaluations", "aliased")
    notes = [section for section in fit.summary().sections if section.title == "Notes"]
    facts = {
        **{key: getattr(fit.estimates, key) for key in stated},
        **{key: getattr(fit, key) for key in found},
        "fixed_effects": fit.fixed_effects().to_dict("index"),
        "variance_components": fit.variance_components().to_dict("index"),
        "covariances": {name: own.to_dict("index") for name, own in fit.covariances().items()},
        "levels": {name: len(levels) for name, levels in fit.layout.levels.items()},
        "notes": notes[0].lines if notes else [],
    }
    with_nulls = json.loads(json.dumps(facts), parse_constant=lambda _: None)  # JSON has no NaN
    return json.dumps(with_nulls, indent=2)


def flat(table: pd.Series | pd.DataFrame) -> pd.DataFrame:
    table = pd.DataFrame(table)
    names = [":".join(name) if isinstance(name, tuple) else name for name in table.columns]
    return table.set_axis(names, axis=1)


def _inert(text: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if text.str.slice(0, 1).str.isalnum().all():
        return text
    risky = np.asarray(text.str.match(r"\s*[-=+@]|[\t\r]"), bool)
    if not risky.any():
        return text
    return text.where(~risky | text.str.fullmatch(r"[-+]?[\d.]+"), "'" + text)


def as_csv(table: pd.DataFrame, path: Path | None = None) -> Any:
    """All text is quoted, so that no separator inside a label starts a cell."""
    table = table.set_axis(_inert(table.columns.astype(str)), axis=1)
    for j, kind in enumerate(table.dtypes):
        if kind.kind == "O":
            table.isetitem(j, _inert(table.iloc[:, j].astype(str)))
    if path is None or len(table) < LONG or find_spec("pyarrow") is None:
        return table.to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    import pyarrow as pa
    from pyarrow.csv import write_csv

    columns = [pa.array(column) for _, column in table.items()]
    spelt = pa.array(["False", "True"])
    columns = [spelt.take(c.cast("int8")) if c.type == pa.bool_() else c for c in columns]
    return write_csv(pa.table(columns, list(table.columns)), path)
