"""Any table that a user may pass, or its file, as a `Table`."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sparsemme.errors import InputError, unknown
from sparsemme.io import binary
from sparsemme.io.cells import TextColumn, tidied
from sparsemme.io.files import FilePath, read_text
from sparsemme.io.header import find_grid
from sparsemme.io.text import Grid
from sparsemme.model.data import Table

TOTALS = ("total", "totals", "grand total", "sum", "mean", "average")


@dataclass(frozen=True)
class File:
    """A table's file, with what cannot be told from the file itself.

    columns: the names of the columns, for a file with no header.
    missing: further codes for a missing value; or a dict of column to codes.
    decimal: "." or ",". dates: "dmy" or "mdy". sheet: a spreadsheet's sheet, by default the first.
    encoding: needed only for one other than UTF-8, UTF-16 and Western European.
    """

    path: FilePath
    _: KW_ONLY
    columns: Sequence[str] | None = None
    missing: Any = ()
    decimal: str | None = None
    dates: str | None = None
    sheet: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        for name, choices in (("decimal", [".", ","]), ("dates", ["dmy", "mdy"])):
            if getattr(self, name) not in (None, *choices):
                raise unknown(f"value of {name}:", getattr(self, name), choices)

    def missing_in(self, column: str) -> list[object]:
        if not isinstance(self.missing, Mapping):
            return several(self.missing)
        keys = [key for key in self.missing if key.lower() in ("*", column.lower())]
        return [code for key in keys for code in several(self.missing[key])]


class Needs(NamedTuple):
    """The columns that a model names, and those of them that are ids; None if all columns are."""

    columns: Collection[str] = ()
    ids: Collection[str] | None = ()

    def uses(self, name: str) -> bool:
        return self.ids is None or not self.columns or _among(name, self.columns)

    def is_id(self, name: str) -> bool:
        return self.ids is None or _among(name, self.ids)


def _among(name: str, names: Collection[str]) -> bool:
    return name.lower() in map(str.lower, names)


def several(values: Any) -> list[object]:
    """None, one value or many, as a list."""
    if np.iterable(values) and not isinstance(values, str):
        return list(values)
    return [] if values is None else [values]


def as_table(data: Any, needs: Needs | None = None) -> Table:
    if isinstance(data, Table):
        return data
    if isinstance(data, str | os.PathLike | File):
        return _from_file(data if isinstance(data, File) else File(data), needs or Needs())
    if isinstance(data, pd.DataFrame):
        return Table(data.copy(deep=False))
    if not isinstance(data, Mapping):
        return Table(_from_other_library(data))
    one_row = all(map(np.isscalar, data.values()))
    try:
        return Table(pd.DataFrame(dict(data), [0] if one_row else None))
    except ValueError as error:
        raise InputError(f"the columns do not make a table: {error}") from error


def _from_file(file: File, needs: Needs) -> Table:
    source, suffix = os.fspath(file.path), Path(file.path).suffix.lower()
    if suffix in binary.TYPED:
        table = Table(binary.read_typed(source, suffix), source)
        table.frame.index = table.index = pd.RangeIndex(1, table.size + 1)
        _tidy(table, file, needs)
        return table
    grid = _grid(file, suffix, needs)
    all_text = grid.may_have_decimal_commas or file.decimal == ","
    frame, lines = grid.read([name for name in grid.names if all_text or needs.is_id(name)])
    table = Table(frame, source, lines)
    _refuse_totals(table)
    table = _without_repeated_headers(table)
    _tidy(table, file, needs)
    _interpret(table, file, needs, semicolons=grid.separator == ";")
    return table


def _grid(file: File, suffix: str, needs: Needs) -> Grid:
    source = os.fspath(file.path)
    if suffix in binary.SPREADSHEETS:
        text = binary.read_sheet(source, suffix, file.sheet)
    else:
        text = read_text(source, file.encoding)
    return find_grid(text, source, needs.columns, file.columns, optional_header=needs.ids is None)


def _refuse_totals(table: Table) -> None:
    """A last row that starts with a word such as "Total", which no earlier row has there."""
    if not table.size:
        return
    last = table.frame.iloc[-1, :2].astype(str)
    totals = last.str.strip(": ").str.lower().isin(TOTALS)
    if not totals.any():
        return
    earlier = table.frame.iloc[:-1, :2].astype(str).isin(last.tolist())
    if not (earlier & totals).any(axis=None):
        where = table.where(table.size - 1)
        raise InputError(f"{where} is a row of totals, not a record; remove it")


def _without_repeated_headers(table: Table) -> Table:
    """Joining files leaves each one's header among the records."""
    frame = table.frame
    if not table.size or any(kind.kind != "O" for kind in frame.dtypes[:2]):
        return table
    again = (frame.iloc[:, :2] == frame.columns[:2]).all(axis=1).to_numpy()
    if not again.any():
        return table
    assert table.lines is not None
    return Table(frame[~again].reset_index(drop=True), table.source, table.lines[~again])


def _tidy(table: Table, file: File, needs: Needs) -> None:
    """Strip spaces and apply the codes for missing values, in place."""
    if isinstance(file.missing, Mapping):
        for name in file.missing:
            if name != "*":
                table.resolve(name)  # refuses a column that is not there
    for j, name in enumerate(map(str, table.frame.columns)):
        if needs.uses(name):
            table.frame.isetitem(j, tidied(table.frame.iloc[:, j], file.missing_in(name)))


def _interpret(table: Table, file: File, needs: Needs, semicolons: bool) -> None:
    """Turn columns of text into the numbers, dates or truth values that they hold, in place."""
    texts = {}
    for j, name in enumerate(map(str, table.frame.columns)):
        if needs.uses(name) and not needs.is_id(name):
            cells = table.frame.iloc[:, j]
            if cells.dtype.kind == "O" and cells.notna().any():
                codes, distinct = pd.factorize(cells)
                texts[j] = TextColumn(name, codes, distinct, table.where)
    usual = _decimal_mark(texts.values(), table.size if _has_fractions(table.frame) else 0)
    for j, column in texts.items():
        if column.is_numeric:
            values = column.numbers(file.decimal or _decimal_mark([column]) or usual, semicolons)
        else:
            values = column.other(file.dates)
        if values is not None:
            table.frame.isetitem(j, values)


def _decimal_mark(columns: Collection[TextColumn], points: int = 0) -> str | None:
    """The mark that more rows call for, with `points` further rows on the side of the point."""
    points += sum(column.evidence(".") for column in columns)
    commas = sum(column.evidence(",") for column in columns)
    if not (points or commas):
        return None
    return "." if points > commas else ","


def _has_fractions(frame: pd.DataFrame) -> bool:
    """Whether a column has already been read with a decimal point."""
    floats = (j for j, kind in enumerate(frame.dtypes) if kind.kind == "f")
    return any((frame.iloc[:50, j] % 1 > 0).any() for j in floats)


def _from_other_library(data: Any) -> pd.DataFrame:
    """Polars, Arrow and the like, column by column, so that none of them needs another."""
    import narwhals.stable.v2 as nw

    try:
        frame = nw.from_native(data)
    except TypeError:
        raise InputError(
            "data must be a pandas, Polars or Arrow table or a file's path, "
            f"not {type(data).__name__}"
        ) from None
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    columns: dict[str, Any] = {}
    for column in frame.iter_columns():
        if column.dtype in (nw.Categorical, nw.Enum):
            labels = column.cast(nw.String).to_numpy()
            columns[column.name] = pd.Categorical(labels, column.cat.get_categories().to_list())
        elif (column.dtype.is_integer() or column.dtype == nw.Boolean) and column.null_count():
            columns[column.name] = pd.array(column.to_list())
        else:
            columns[column.name] = column.to_numpy()
    return pd.DataFrame(columns, copy=False)
