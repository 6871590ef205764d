"""From a structure's name and options to its class, and users' matrices checked."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Floats
from sparsemme.covariance import correlated, structures
from sparsemme.covariance.base import Structure
from sparsemme.covariance.composite import Scaled, Separate
from sparsemme.errors import InputError, listing, unknown
from sparsemme.model.functions import Evaluator
from sparsemme.model.syntax import Node, parse
from sparsemme.relationships.labels import Categories

MAX_WIDTH = 100  # positions of a term, or of a residual with a parameter for each
MAX_PARAMETERS = 2_500


@dataclass(frozen=True)
class Choice:
    """A structure as the user wrote it. `split` is the factor of `by=` or of `scale=`."""

    name: str
    common: bool = False
    rank: int = 1
    split: Node | None = None
    separate: bool = False

    @property
    def ordered(self) -> bool:
        return self.name in ("ar1", "car1", "toep")


#: By name: the class for some times (or just positions), given the choice and a typical gap.
STRUCTURES: dict[str, Callable[[Floats, Choice, float | None], Structure]] = {
    "us": lambda t, c, _: (
        correlated.AnyCorrelation(t, True) if c.common else structures.Unstructured(len(t))
    ),
    "diag": lambda t, c, _: structures.Diagonal(len(t), c.common),
    "cs": lambda t, c, _: (
        structures.Exchangeable(len(t)) if c.common else correlated.CompoundSymmetry(t, False)
    ),
    "ar1": lambda t, c, _: correlated.Autoregressive(t, c.common),
    "car1": lambda t, c, gap: correlated.Continuous(t, c.common, gap),
    "toep": lambda t, c, _: correlated.Toeplitz(t, c.common),
    "fa": lambda t, c, _: structures.FactorAnalytic(len(t), c.rank),
}
_WITH_H = ("csh", "ar1h", "toeph")
NAMES = (*STRUCTURES, *_WITH_H)


def read_choice(name: str, options: Mapping[str, Node], residual: bool) -> Choice:
    """A term's `cs` has separate variances, as in lme4; a residual's has one, as in SAS."""
    if name not in NAMES:
        raise unknown("covariance structure", name, NAMES)
    common = name in ("ar1", "car1", "toep") or (name == "cs" and residual)
    allowed = ["by", "scale", "rank" if name == "fa" else "hom"]
    if strays := options.keys() - set(allowed):
        raise unknown(f"option of {name}():", strays.pop(), allowed)
    if "hom" in options:
        if options["hom"].text.upper() not in ("TRUE", "FALSE", "T", "F"):
            raise InputError(f"hom must be TRUE or FALSE, not {options['hom'].text}")
        common = options["hom"].text.upper().startswith("T")
    rank = options["rank"].value if "rank" in options else "1"
    if not re.fullmatch("[1-9][0-9]?", rank):
        raise InputError(f"rank must be a whole number from 1 to 99, not {options['rank'].text}")
    if "by" in options and "scale" in options:
        raise InputError(f"{name}() takes by= or scale=, not both")
    split = options.get("by", options.get("scale"))
    split = None if split is None else parse(f"factor({split.text})")
    return Choice(name.removesuffix("h"), common, int(rank), split, "by" in options)


def make(choice: Choice, times: Floats, what: str, gap: float | None = None) -> Structure:
    size = len(times)
    if size == 1:
        return structures.Unstructured(1)
    if choice.name in ("ar1", "toep"):
        steps = times - times.min()
        if np.abs(steps - steps.round()).max() > 1e-9:
            raise InputError(
                f"{choice.name} needs times that are whole steps apart, "
                f"and {what} has others; use car1"
            )
        times = steps.round()
    if choice.name == "toep":
        times = times / np.gcd.reduce(times.astype(np.int64))
        size = int(times.max()) + 1
    if choice.name == "fa" and choice.rank >= size:
        raise InputError(f"the rank of {what} must be less than its {size} positions")
    few = choice.name == "diag" or (choice.common and choice.name in ("cs", "ar1", "car1"))
    if size > MAX_WIDTH and not few:
        raise InputError(
            f"{choice.name} for {what} has {size:,} positions or lags; the limit is {MAX_WIDTH}"
        )
    return STRUCTURES[choice.name](times, choice, gap)


def divide(choice: Choice, inner: Structure, classes: list[str], what: str) -> Structure:
    """The structure with its `by=` or `scale=` applied."""
    if choice.separate:
        count = inner.parameters * len(classes)
    else:
        count = inner.parameters + len(classes) - 1
    if count > MAX_PARAMETERS:
        raise InputError(f"{what} has {count:,} parameters; the limit is {MAX_PARAMETERS:,}")
    if len(classes) < 2:
        return inner
    return Separate(inner, classes) if choice.separate else Scaled(inner, len(classes))


def level_times(evaluator: Evaluator, node: Node, levels: pd.Index) -> Floats:
    """The times of some levels of a factor, in steps: its numbers if it was made from numbers, and
    else places in its order. Text must put that order beyond doubt."""
    made = node.is_call("factor", "as.factor") and len(node.args) == 1
    in_file = made and evaluator.table.lines is not None and evaluator.factor(node).declared
    if in_file or (made and not isinstance(evaluator.variable(node.args[0]), Categories)):
        numbers = np.asarray(pd.to_numeric(levels), float)
        whole = ((numbers - numbers.min()) * 1e6).round().astype(np.int64)
        return np.asarray(whole / max(np.gcd.reduce(whole), 1))
    factor = evaluator.factor(node)
    labels = list(factor.levels if factor.declared else factor.used().levels)
    if not _order_is_clear(labels, factor.declared):
        raise InputError(
            f"the order of {node.text} matters here, and as text it sorts {listing(labels, 12)}; "
            "make it numeric, or a categorical in the order of time, "
            "or write factor(x, levels = c(...))"
        )
    return np.asarray(pd.Index(labels).get_indexer(levels), float)


def _order_is_clear(labels: list[str], declared: bool) -> bool:
    if len(labels) < 3 or all(len(label) == 1 for label in labels):
        return True
    pieces = [re.split(r"(\d+(?:\.\d+)?)", label) for label in labels]  # words and numbers in turn
    if any(own[::2] != pieces[0][::2] for own in pieces):
        return declared
    numbers = [[float(piece) for piece in own[1::2]] for own in pieces]
    ascending = numbers == sorted(numbers)
    if declared:  # a categorical's order stands, unless it is the alphabet's against the numbers'
        return ascending or labels != sorted(labels)
    varying = sum(len(set(column)) > 1 for column in zip(*numbers, strict=True))
    return ascending and (varying == 1 or len(pieces[0][1]) == 4)  # a date with its year first


def given_matrix(
    value: Any, labels: list[str], what: str, definite: bool = False, mask: Any = None
) -> Floats:
    """A number, a vector of variances or a matrix, as a covariance matrix over the labels.

    Where `mask` says that some covariances are never used, the whole need not be definite.
    """
    if isinstance(value, pd.DataFrame) and len(labels) > 1:
        value = value.rename(index=str, columns=str)
        short = [label.removesuffix(":(Intercept)") for label in labels]
        if set(value.index) == set(value.columns) == set(labels):
            value = value.loc[labels, labels]
        elif set(value.index) == set(short):
            value = value.loc[short, short]
    try:
        matrix = np.array(value, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"{what} must be a number or a matrix, not {value!r}") from None
    size = len(labels)
    if matrix.ndim < 2 and matrix.size == size:
        matrix = np.diag(matrix.ravel())
    if matrix.shape != (size, size):
        raise InputError(f"{what} must be a {size} by {size} matrix, for {listing(labels)}")
    if not np.isfinite(matrix).all() or (matrix.diagonal() < 0).any():
        raise InputError(f"{what} must be finite, with no negative variance")
    sd = np.sqrt(matrix.diagonal()) + 1e-150
    correlation = matrix / sd / sd[:, None]
    if np.abs(correlation - correlation.T).max() > 1e-8:
        raise InputError(f"{what} is not symmetric")
    whole = mask is None or mask.all()
    least = np.linalg.eigvalsh(correlation)[0] if whole else correlation.diagonal().min()
    if least < (1e-12 if definite else -1e-8):
        raise InputError(f"{what} is not positive {'' if definite else 'semi'}definite")
    return np.asarray((matrix + matrix.T) / 2)
