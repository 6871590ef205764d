"""Evaluates a formula's expressions on a table, from a fixed list of functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.errors import InputError, SparseMMEError, unknown
from sparsemme.model import transforms
from sparsemme.model.data import Matrix, Table, Value, missing
from sparsemme.model.syntax import Node
from sparsemme.relationships.labels import Categories, as_labels, categories, interaction, label

CONSTANTS = {"pi": np.pi, "TRUE": True, "FALSE": False, "T": True, "F": False}
CONSTANTS |= {"True": True, "False": False}

_ARITHMETIC: dict[str, Any] = {"*": np.multiply, "/": np.divide, "^": np.power, "%%": np.mod}
_ARITHMETIC["%/%"] = np.floor_divide
_TESTS: dict[str, Any] = {"<": np.less, ">": np.greater, "<=": np.less_equal, "==": np.equal}
_TESTS |= {">=": np.greater_equal, "!=": np.not_equal, "&": np.logical_and, "|": np.logical_or}
_SAME_NAMES = "sqrt exp expm1 log2 log10 log1p sin cos tan sinh cosh tanh abs sign floor"
_UNARY: dict[str, Any] = {name: getattr(np, name) for name in _SAME_NAMES.split()}
_UNARY |= {"asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "ceiling": np.ceil}


def _of_one(function: Any) -> Callable[[Any], Any]:
    """A ufunc would take a second argument as the place to write to."""
    return lambda x: function(x)


def _round(x: Any, digits: Any = 0) -> Any:
    return np.round(x, int(digits))


def _log(x: Any, base: Any = np.e) -> Any:
    return np.log(x) / np.log(base)


_NUMERIC: dict[str, Callable[..., Any]] = {
    **{name: _of_one(function) for name, function in _UNARY.items()},
    "log": _log,
    "round": _round,
    "pmin": lambda x, *others: reduce(np.minimum, others, x),
    "pmax": lambda x, *others: reduce(np.maximum, others, x),
    "as.numeric": lambda x: x,
}
_LEARNING: dict[str, Callable[..., Any]] = {
    name: getattr(transforms, name) for name in ("scale", "poly", "bs", "ns", "legendre")
}
_SUMMARIES: dict[str, Any] = {"mean": np.nanmean, "median": np.nanmedian, "min": np.nanmin}
_SUMMARIES |= {"max": np.nanmax, "sd": lambda x: np.nanstd(x, ddof=1)}
FACTOR_FUNCTIONS = ("factor", "as.factor", "ide", "relevel", "interaction")
_OTHERS = ("I", "c", "ifelse", *FACTOR_FUNCTIONS)
_LOGICAL = pd.Index(["FALSE", "TRUE"])


class Evaluator:
    """`learnt` keeps, by expression, what the training data taught each transformation."""

    def __init__(self, table: Table, learnt: dict[str, Any]) -> None:
        self.table, self.learnt = table, learnt
        self._values: dict[Node, Value] = {}

    def variable(self, node: Node) -> Value:
        """A value for each row: finite, or missing because an input is."""
        if node not in self._values:
            value = self.table.value(node.value) if node.kind == "name" else self.constant(node)
            if not isinstance(value, Categories | Matrix) and np.shape(value) != (self.table.size,):
                raise InputError(f"{node.text} is not a column of the data, nor made from one")
            if not isinstance(value, Categories):
                self._check_finite(node, value)
            self._values[node] = value
        return self._values[node]

    def assign(self, node: Node, values: Any) -> None:
        if np.isinf(values).any():
            row = np.isinf(values).argmax()
            raise InputError(f"{node.text} is infinite at {self.table.where(row)}")
        self._values[node] = values

    def factor(self, node: Node) -> Categories:
        if node.kind == "name":
            return self.table.factor(node.value)
        value = self.variable(node)
        if isinstance(value, Categories):
            return value
        return categories(self.table.numbers(value, node.text))

    def numbers(self, node: Node, what: str = "") -> Any:
        return self.table.numbers(self.variable(node), f"{what} {node.text}".strip())

    def _check_finite(self, node: Node, value: Any) -> None:
        numbers = value.values if isinstance(value, Matrix) else value[:, None]
        if np.isfinite(numbers).all():
            return
        bad = ~np.isfinite(numbers).all(axis=1)
        for name in node.names():
            if name in self.table.columns or name not in CONSTANTS:
                bad &= ~missing(self.table.value(name))
        if bad.any():
            row = int(bad.argmax())
            what = "infinite" if np.isinf(numbers[row]).any() else "not a number"
            raise InputError(f"{node.text} is {what} at {self.table.where(row)}")

    def constant(self, node: Node) -> Any:
        """The value of any expression, which need not have one for each row."""
        try:
            with np.errstate(all="ignore"):
                return self._evaluate(node)
        except SparseMMEError:
            raise
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            raise InputError(f"cannot evaluate {node.text[:200]}: {error}") from error

    def _number(self, node: Node) -> Any:
        value = self._evaluate(node)
        if isinstance(value, str):
            raise ValueError(f"{node.text} is text")
        return self.table.numbers(value, node.text)

    def _evaluate(self, node: Node) -> Any:
        kind, symbol, args = node.kind, node.value, node.args
        if kind in ("number", "text"):
            return float(symbol) if kind == "number" else symbol
        if kind == "name":
            if symbol in CONSTANTS and symbol not in self.table.columns:
                return CONSTANTS[symbol]
            return self.variable(node)
        if kind == "group":
            return self._evaluate(args[0])
        if kind == "call":
            return self._call(node)
        if symbol == "%in%" or (symbol in ("==", "!=") and "text" in (args[0].kind, args[1].kind)):
            column, wanted = args[::-1] if args[0].kind == "text" else args
            factor, wanted_labels = self.factor(column), np.atleast_1d(self._evaluate(wanted))
            found = factor.levels.isin(as_labels(wanted_labels)) != (symbol == "!=")
            return Categories(factor.recode(found), _LOGICAL)
        values = [self._number(arg) for arg in args]
        if symbol == "!":
            return self._logical(np.equal(values[0], 0), values)
        if kind in ("sum", "prefix"):
            return sum(v if s == "+" else -1.0 * v for s, v in zip(symbol, values, strict=True))
        if symbol in _ARITHMETIC:
            return _ARITHMETIC[symbol](*values, dtype=float)
        if symbol in _TESTS:
            return self._logical(_TESTS[symbol](*values), values)
        raise ValueError(f"{symbol!r} has no meaning inside a function")

    def _logical(self, result: Any, inputs: list[Any]) -> Any:
        if np.shape(result) != (self.table.size,):
            return bool(result)
        unknowable = reduce(np.logical_or, map(np.isnan, inputs))
        return Categories(np.where(unknowable, -1, result).astype(np.int32), _LOGICAL)

    def _call(self, node: Node) -> Any:
        name = node.value
        options = {key.lower().replace(".", "_"): arg for key, arg in node.named.items()}
        if name in _OTHERS:
            function = getattr(self, "_" + name.removeprefix("as.").lower())
            return _apply(function, node.positional, options)
        if name == "C":
            raise ValueError("factor() makes a factor, and relevel() sets its reference level")
        known = [*_NUMERIC, *_LEARNING, *_SUMMARIES, *_OTHERS]
        if name not in known:
            raise unknown("function", name, known)
        args = [self._number(arg) for arg in node.positional]
        keywords = {key: self._number(arg) for key, arg in options.items()}
        if name in _NUMERIC:
            return _apply(_NUMERIC[name], args, keywords)
        if not args or np.shape(args[0]) != (self.table.size,):
            raise ValueError("its first argument must be a column")
        learnt = self.learnt.setdefault(node.text, {})
        if name in _LEARNING:
            return _apply(_LEARNING[name], [args[0], learnt, *args[1:]], keywords)
        if len(args) > 1 or keywords.keys() - {"na_rm"} or (np.isnan(args[0]).all() and not learnt):
            raise ValueError("it takes one column, with some values")
        if not learnt:
            learnt["value"] = float(_SUMMARIES[name](args[0]))
        return learnt["value"]

    def _i(self, x: Node) -> Any:
        return self._evaluate(x)

    def _c(self, *items: Node) -> Any:
        values = [self._evaluate(item) for item in items]
        if not all(isinstance(value, str | float) for value in values):
            raise ValueError("c() takes numbers or text")
        return np.array([label(v) for v in values] if str in map(type, values) else values)

    def _ifelse(self, test: Node, yes: Node, no: Node) -> Any:
        choice = self._number(test)
        chosen = np.where(choice, self._number(yes), self._number(no))
        return np.where(np.isnan(choice), np.nan, chosen)

    def _factor(self, x: Node, levels: Node | None = None) -> Categories:
        factor = self.factor(x)
        if levels is None:
            return factor
        wanted = as_labels(np.atleast_1d(self._evaluate(levels))).unique()
        codes = factor.codes_in(wanted)
        if (strays := np.flatnonzero((codes < 0) & (factor.codes >= 0))).size:
            level = factor.levels[factor.codes[strays[0]]]
            where = self.table.where(strays[0])
            raise ValueError(f"{level!r}, at {where}, is not among its levels")
        return Categories(codes, wanted)

    _ide = _factor  # ASReml's name for a second, unrelated copy of a grouping

    def _relevel(self, x: Node, ref: Node) -> Categories:
        factor = self.factor(x).used()
        first = label(self._evaluate(ref))
        learnt = self.learnt.setdefault(f"relevel({x.text}, {ref.text})", {})
        if not learnt and first not in factor.levels:
            raise unknown(f"level of {x.text}:", first, factor.levels)
        learnt["reference"] = first
        levels = factor.levels.drop(first, errors="ignore").insert(0, first)
        return Categories(factor.codes_in(levels), levels)

    def _interaction(self, first: Node, *others: Node) -> Categories:
        return replace(interaction([self.factor(x) for x in (first, *others)]), declared=False)


def _apply(function: Callable[..., Any], args: list[Any], keywords: dict[str, Any]) -> Any:
    inspect.signature(function).bind(*args, **keywords)  # its TypeError names the argument
    return function(*args, **keywords)
