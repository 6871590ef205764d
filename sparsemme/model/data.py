"""A table's columns as numbers or factors, with the place of each row for messages."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sparsemme.arrays import Flags, Floats, Ints
from sparsemme.errors import InputError, unknown
from sparsemme.linalg.machine import in_parallel
from sparsemme.relationships.labels import Categories, categories, in_numerical_order

_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal", "empty")


class Matrix(NamedTuple):
    """A variable of several columns, such as a spline basis."""

    values: Floats
    suffixes: list[str]


#: Numbers are floats, with NaN where missing.
Value = Floats | Categories | Matrix


def missing(value: Value) -> Flags:
    if isinstance(value, Categories):
        return np.asarray(value.codes < 0)
    if isinstance(value, Matrix):
        return np.asarray(np.isnan(value.values).any(axis=1))
    return np.asarray(np.isnan(value))


def take(value: Value, rows: Ints | slice) -> Value:
    if isinstance(value, Matrix):
        return Matrix(value.values[rows], value.suffixes)
    return value.take(rows) if isinstance(value, Categories) else value[rows]


@dataclass
class Table:
    """A data frame, and for a file its name, each row's line and remarks on how it was read."""

    frame: pd.DataFrame
    source: str = ""
    lines: Ints | None = None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.size, self.index = len(self.frame), self.frame.index
        self.columns = {str(name): name for name in self.frame.columns.tolist()}
        self._factors: dict[str, Categories] = {}
        self._numbers: dict[str, Floats] = {}

    def where(self, row: int) -> str:
        if self.lines is not None:
            return f"line {self.lines[row]} of {self.source}"
        return f"row {self.frame.index[row]}" + (f" of {self.source}" if self.source else "")

    def resolve(self, name: str) -> str:
        """The column's own spelling: as given, or the one that differs only in letter case."""
        if name in self.columns:
            return name
        alike = [column for column in self.columns if column.lower() == name.lower()]
        if len(alike) > 1:
            raise InputError(f"column {name!r} could be any of {alike}, which differ only in case")
        if not alike:
            raise unknown("column", name, self.columns)
        return alike[0]

    def series(self, name: str) -> pd.Series:
        column = self.frame[self.columns[self.resolve(name)]]
        if isinstance(column, pd.DataFrame):
            raise InputError(f"there are {column.shape[1]} columns named {name!r}")
        return column

    def factor(self, name: str) -> Categories:
        if name not in self._factors:
            try:
                factor = categories(self.series(name))
                self._factors[name] = factor if self.lines is None else in_numerical_order(factor)
            except (InputError, TypeError) as error:
                if name not in str(error):
                    raise InputError(f"column {name!r}: {error}") from error
                raise
        return self._factors[name]

    def aligned(self, values: Any, what: str) -> Any:
        """A pandas object in the order of the rows: by label, unless one side only counts rows."""
        labelled = isinstance(values, pd.Series | pd.DataFrame)
        if not labelled or values.index.equals(self.index):
            return values
        if self.index.is_unique and values.index.is_unique and self.index.isin(values.index).all():
            return values.loc[self.index]
        if not any(own.equals(pd.RangeIndex(len(own))) for own in (self.index, values.index)):
            raise InputError(
                f"the index of {what} does not match the rows of the data; to match by position, "
                "pass an array"
            )
        return values

    def prepare(self, ids: Collection[str], others: Iterable[str]) -> None:
        """Hash several large text columns side by side."""
        names = dict.fromkeys([*ids, *(name for name in others if name in self.columns)])
        in_parallel(
            lambda name: (self.factor if name in ids else self.value)(name), names, self.size
        )

    def value(self, name: str) -> Floats | Categories:
        """Text, categorical and boolean columns are factors; dates are days since 1970."""
        if name not in self._numbers:
            column = self.series(name)
            kind = column.dtype.kind
            if kind == "O" and not isinstance(column.dtype, pd.StringDtype | pd.CategoricalDtype):
                found = pd.api.types.infer_dtype(column)
                if found in ("date", "datetime"):
                    column = pd.to_datetime(column, utc=True)
                kind = "f" if found in _NUMBERS else column.dtype.kind
            if kind == "M":
                column, kind = column - pd.Timestamp(0, tz=column.dt.tz), "m"
            if kind == "m":
                column, kind = column / pd.Timedelta(days=1), "f"
            if kind == "c":
                raise InputError(f"column {name!r} holds complex numbers")
            if kind not in "iuf":
                return self.factor(name)
            plain = isinstance(column.dtype, np.dtype) and column.dtype.kind != "O"
            values = column.to_numpy(float) if plain else column.to_numpy(float, na_value=np.nan)
            self._numbers[name] = values
        return self._numbers[name]

    def numbers(self, value: Value, what: str) -> Floats:
        """A value that must be one number a row. TRUE and FALSE count as 1 and 0."""
        if isinstance(value, Matrix):
            raise InputError(f"{what} must be a single column")
        if not isinstance(value, Categories):
            return value
        if value.levels.isin(["FALSE", "TRUE"]).all():
            return np.append(value.levels == "TRUE", np.nan)[value.codes]
        parsed = np.append(pd.to_numeric(value.levels, errors="coerce"), 0.0)
        words = np.flatnonzero(np.isnan(parsed[value.codes]))
        if len(words):
            word = value.levels[value.codes[words[0]]]
            raise InputError(f"{what} must be numeric, but {self.where(words[0])} has {word!r}")
        parsed[-1] = np.nan
        return parsed[value.codes]
