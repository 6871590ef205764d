"""Ids and levels as text, so that 7, 7.0 and "7" are one label and "007" is another."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Flags, Ints
from sparsemme.errors import InputError
from sparsemme.relationships.numbering import factorize

UNKNOWN = ["", " ", "*", ".", "-", "?", "0.0", "<NA>", "#N/A", "NaN"]
UNKNOWN += ["0" * n for n in range(1, 21)]
UNKNOWN += [
    case(word)
    for word in ("na", "n/a", "nan", "null", "none", "unknown", "unk", "missing")
    for case in (str.lower, str.upper, str.title)
]


def label(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "TRUE" if value else "FALSE"
    if isinstance(value, float | np.floating):
        return str(int(value)) if float(value).is_integer() else f"{value:.15g}"
    if isinstance(value, pd.Timestamp) and value == value.normalize():
        return str(value.date())
    return str(value)


def as_labels(values: Any) -> pd.Index:
    values = [values] if np.isscalar(values) else values
    index = values if isinstance(values, pd.Index) else pd.Index(values, tupleize_cols=False)
    if index.inferred_type == "string":
        return index.rename(None) if index.name is not None else index
    if index.dtype.kind in "iu":
        return index.astype(str).rename(None)
    if isinstance(index.dtype, np.dtype) and index.dtype.kind == "f" and len(index):
        if np.abs(index.to_numpy()).max() > 2.0 ** (np.finfo(index.dtype).nmant + 1):
            raise InputError(
                f"ids as large as {index.max():.0f} have lost digits as floating-point numbers; "
                "read the column as text"
            )
        if (index.to_numpy() % 1 == 0).all():
            return as_labels(index.astype(np.int64))
        if index.dtype.itemsize < 8:  # by way of text, so that 0.1 is not 0.100000001490116
            index = pd.Index(index.to_numpy().astype(str).astype(float))
    return pd.Index([label(value) for value in index], dtype=str)


def whole(labels: pd.Index) -> pd.Index:
    """Ids that were all saved as floats, such as "12.0", as the whole numbers they are."""
    given = labels.dropna()
    if given[:3].str.endswith(".0").any():
        floats = np.asarray(given.str.fullmatch(r"-?\d{1,15}\.0"), bool)
        if (floats | means_unknown(given)).all():
            return labels.str.removesuffix(".0")
    return labels


def means_unknown(labels: pd.Index) -> Flags:
    return np.asarray(labels.isin(UNKNOWN), bool)


def positions(labels: pd.Index, among: pd.Index) -> Ints:
    """Where each label is among distinct labels, or -1."""
    codes = factorize(among.append(labels).values, len(among))[0][len(among) :]
    if len(codes) and codes.min() >= len(among) and (digits := whole(labels)) is not labels:
        return positions(digits, among)
    return np.where(codes < len(among), codes, -1).astype(np.int32)


@dataclass(frozen=True)
class Categories:
    """A factor: codes into distinct text levels, and -1 where it is missing.

    `in_order` is False while text levels are still in the order of their first appearance.
    `declared` says that the order is the user's, or that of numbers, and not of the alphabet.
    `full` says that every level is known to occur.
    """

    codes: Ints
    levels: pd.Index
    in_order: bool = True
    declared: bool = True
    full: bool = False

    def take(self, rows: Ints | slice) -> Categories:
        if isinstance(rows, slice):
            return self
        return replace(self, codes=self.codes[rows], full=False)

    def recode(self, new_codes: Ints) -> Ints:
        """Each row's entry of a table by level, and -1 where the row is missing."""
        return np.asarray(np.concatenate([new_codes, [-1]], dtype=np.int32).take(self.codes))

    def used(self) -> Categories:
        """Only the levels that occur, in their proper order."""
        seen = np.full(len(self.levels) + 1, self.full)
        if not self.full:
            seen[self.codes] = True
        kept = seen[:-1].nonzero()[0]
        if self.in_order and len(kept) == len(self.levels):
            return self
        levels = self.levels if len(kept) == len(self.levels) else self.levels.take(kept)
        if not self.in_order:
            order = levels.argsort()
            kept, levels = kept[order], levels.take(order)
        new_codes = np.full(len(self.levels), -1, np.int32)
        new_codes[kept] = np.arange(len(kept))
        return Categories(self.recode(new_codes), levels, True, self.declared, True)

    def codes_in(self, levels: pd.Index) -> Ints:
        """Each row's position among other levels, or -1."""
        return self.codes if levels is self.levels else self.recode(positions(self.levels, levels))


def categories(column: Any) -> Categories:
    """Any column as a factor. Numbers are in numerical order, and a categorical keeps its own."""
    values = column.values if isinstance(column, pd.Series | pd.Index) else column
    listed = isinstance(values, pd.Categorical)
    if listed:
        codes, distinct, declared = values.codes, values.categories, True
    else:
        declared = values.dtype.kind in "biufMm"
        codes, found = pd.factorize(values, sort=True) if declared else factorize(values)
        distinct = pd.Index(found, tupleize_cols=False)
    levels = as_labels(distinct)
    if distinct.inferred_type not in ("string", "integer"):  # 7 and "7" may both have been there
        merged, levels = levels.factorize()
        codes = np.append(merged, -1)[codes]
    return Categories(codes.astype(np.int32, copy=False), levels, declared, declared, not listed)


def in_numerical_order(factor: Categories) -> Categories:
    """A file's ids, kept as text, in the order that they would have had as numbers."""
    numeral = r"-?\d+(?:\.\d*)?"
    if factor.declared or not factor.levels[:20].str.fullmatch(numeral).all():  # a quick look
        return factor
    if not factor.levels.str.fullmatch(numeral).all():
        return factor
    order = np.argsort(factor.levels.astype(float).to_numpy(), kind="stable")
    labels = factor.levels.take(order).str.replace(r"(\.\d*[1-9])0+$|\.0*$", r"\1", regex=True)
    merged, levels = labels.factorize()
    if len(levels) < len(labels):  # 1.5 and 1.50 are both there, and stay apart
        return Categories(factor.recode(order.argsort()), factor.levels.take(order))
    return Categories(factor.recode(merged[order.argsort()]), levels)


def interaction(factors: list[Categories]) -> Categories:
    """The combinations that occur, labelled `a:b`, with the first factor varying slowest."""
    result = factors[0]
    for factor in factors[1:]:
        left, right = result.used(), factor.used()
        keys = left.codes.astype(np.int64) * len(right.levels) + right.codes
        missing = (left.codes < 0) | (right.codes < 0)
        codes = np.full(len(keys), -1, np.int32)
        codes[~missing], cells = pd.factorize(keys[~missing], sort=True)
        first, second = np.divmod(cells, max(len(right.levels), 1))
        outer = _quoted(left.levels) if result is factors[0] else left.levels
        result = Categories(codes, outer.take(first) + ":" + _quoted(right.levels).take(second))
    return result


def _quoted(levels: pd.Index) -> pd.Index:
    """Levels with a colon of their own go in quotes, so that no two combinations read alike."""
    colon = np.asarray(levels.str.contains(":", regex=False), bool)
    return levels.where(~colon, '"' + levels + '"') if colon.any() else levels
