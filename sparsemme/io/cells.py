"""Decides what a file's column of text holds, and refuses to guess where it is ambiguous."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sparsemme.arrays import Flags, Ints
from sparsemme.errors import InputError
from sparsemme.relationships.labels import UNKNOWN, label

#: Missing in any column. Words such as "none" or "-" could be levels, so count only among numbers.
BLANK = ["", ".", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "\\N"]
_NO_NUMBER = [word for word in UNKNOWN if word.strip("0.")] + ["--", "\u2013", "\u2014"]
_DATE = r"(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4})((?:[ T]\d{1,2}:\d\d.*)?)"
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_MONTH_DATE = rf"(?i)(?=.*\d.*\d\d)[\d ,./-]*(?:{_MONTHS})[a-z]*[\d ,./:-]+"
_QUANTITY = r"[-+]?[$£€] ?[-\d.,]+|[-+]?\d[\d.,]* ?[%$£€]|[-+]?\d+[.,]\d+ ?[a-zA-Z/]{1,6}"


_THOUSANDS = {".": "[, '_]", ",": "[. '_]"}  # by decimal mark


def _number(decimal: str) -> str:
    point, thousands = re.escape(decimal), _THOUSANDS[decimal]
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+)"
    return rf"[-+]?(?:(?:{whole}(?:{point}\d*)?|{point}\d+)(?:[eEdD][-+]?\d+)?|[iI]nf(?:inity)?)"


@dataclass
class TextColumn:
    """A column's distinct values, each row's code into them, and how to name a row."""

    name: str
    codes: Ints
    values: pd.Index
    where: Callable[[int], str]

    def __post_init__(self) -> None:
        signed = self.values.str.replace("\u2212", "-")
        self.tidy = signed.str.replace("[\u00a0\u202f]", " ", regex=True)
        self.gaps = np.asarray(self.values.isin(_NO_NUMBER))
        self.fits = {mark: self._matches(_number(mark)) for mark in ".,"}
        self.weight = np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:]
        self.weight[self.gaps] = 0

    def _matches(self, pattern: str) -> Flags:
        return np.asarray(self.tidy.str.fullmatch(pattern), bool)

    def _mostly(self, flags: Flags) -> bool:
        return bool(2 * self.weight[flags].sum() > self.weight.sum())

    def _error(self, flags: Flags, problem: str) -> InputError:
        row = int(np.append(flags, False)[self.codes].argmax())
        value = self.values[self.codes[row]]
        return InputError(f"column {self.name!r} has {value!r} at {self.where(row)}, {problem}")

    @property
    def is_numeric(self) -> bool:
        return self._mostly(self.fits["."] | self.fits[","])

    def evidence(self, mark: str) -> int:
        """The rows that can only be read with this decimal mark."""
        if not self.is_numeric:
            return 0
        other = "," if mark == "." else "."
        return int(self.weight[self.fits[mark] & ~self.fits[other]].sum())

    def numbers(self, decimal: str | None, semicolons: bool) -> pd.Series:
        """`decimal` is None where nothing in the file says which mark it uses."""
        if decimal is None:
            marked = self._matches(".*[,.].*" if semicolons else ".*,.*")
            doubtful = marked & self.fits["."] & self.fits[","]
            if doubtful.any():
                raise self._error(
                    doubtful,
                    "which could have a decimal mark or a thousands separator; "
                    "give --decimal, or decimal=",
                )
            decimal = "."
        fits = self.fits[decimal]
        strays = ~fits & ~self.gaps
        if strays.any():
            raise self._error(
                strays,
                f"among numbers whose decimal mark is {decimal!r}; correct it, name it with "
                f"--missing, or write factor({self.name}) if the column is not numeric",
            )
        plain = self.tidy.where(fits, "nan").str.replace(_THOUSANDS[decimal], "", regex=True)
        plain = plain.str.replace(",", ".").str.replace("[dD]", "e", regex=True)
        return self._rows(np.array(plain.tolist(), float))

    def other(self, order: str | None) -> pd.Series | None:
        """Dates or truth values; None for a factor."""
        upper = self.values.str.upper()
        if upper.isin(["TRUE", "FALSE"]).all():
            return self._rows(pd.array(upper == "TRUE", "boolean"))
        quantities = self._matches(_QUANTITY)
        if self._mostly(quantities) and len(self.values) > 12:
            raise self._error(
                quantities, f"a number with a unit; remove the units, or write factor({self.name})"
            )
        return self._dates(order)

    def _dates(self, order: str | None) -> pd.Series | None:
        numeric = self._matches(_DATE)
        dated = numeric | self._matches(_MONTH_DATE)
        if not self._mostly(dated):
            return None
        parts = self.tidy.str.extract(f"^{_DATE}$")
        year_last = numeric & np.asarray(parts[0].str.len() < 3, bool)
        if order is None and year_last.any():
            order = self._date_order(parts, year_last)
        month, day = (parts[1], parts[0]) if order == "dmy" else (parts[0], parts[1])
        month_first = month + "/" + day + "/" + parts[2] + parts[3]
        text = self.tidy.where(~year_last, month_first).where(dated)
        dates = pd.to_datetime(text, format="mixed", errors="coerce", utc=True)
        swapped = year_last & np.asarray(month.astype(float) > 12)  # which pandas would accept
        strays = np.asarray(dates.isna() & ~self.gaps) | swapped
        if strays.any():
            raise self._error(strays, "which is not a date like the others")
        return self._rows(dates.array)

    def _date_order(self, parts: pd.DataFrame, year_last: Flags) -> str:
        """The day is the part that goes above 12."""
        first, second = (bool((parts.loc[year_last, j].astype(int) > 12).any()) for j in (0, 1))
        if first == second:
            raise self._error(
                year_last,
                "a date that could start with the day or the month; "
                "give --dates dmy or mdy, or dates=",
            )
        return "dmy" if first else "mdy"

    def _rows(self, by_value: object) -> pd.Series:
        return pd.Series(pd.api.extensions.take(by_value, self.codes, allow_fill=True))


def tidied(column: pd.Series, missing: Iterable[object]) -> pd.Series:
    """Without stray spaces, and with the user's missing codes, however their numbers are spelt."""
    codes = [label(code) for code in missing]
    numbers = pd.to_numeric(pd.Series(codes, dtype=object), errors="coerce").dropna().tolist()
    if column.dtype.kind in "iuf":
        return column.mask(column.isin(numbers)) if numbers else column
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return column
    if pd.api.types.infer_dtype(column) != "string":
        column = column.map(label, na_action="ignore").astype(object)
    column = column.str.strip() if column.notna().any() else column
    spelt = [
        f"{n:.{places}f}".replace(".", mark)
        for n in numbers
        for places in range(7)
        for mark in ".,"
        if n == round(n, places)
    ]
    return column.mask(column.isin([*BLANK, *codes, *spelt]))
