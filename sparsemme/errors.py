"""Every refusal that the package makes."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable, Sized
from typing import Any


class SparseMMEError(Exception):
    """The base of every error that sparsemme raises on purpose."""


class InputError(SparseMMEError, ValueError):
    """A formula, table, file or argument that cannot be used."""


class TooLargeError(SparseMMEError, MemoryError):
    """Work that would not fit in memory, refused before it is allocated."""


class MissingExtraError(SparseMMEError, ImportError):
    """A feature whose optional dependency is not installed."""


class NotPositiveDefiniteError(SparseMMEError, ArithmeticError):
    """A Cholesky factorisation met a pivot that is not positive."""

    def __init__(self, equation: int) -> None:
        super().__init__(equation)
        self.equation = equation

    def __str__(self) -> str:
        return f"the equations are not positive definite at equation {self.equation}"


class ConvergenceWarning(UserWarning):
    """The optimiser stopped without certifying a maximum."""


def listing(names: Iterable[object], most: int = 8) -> str:
    """The first few names, quoted, for a message."""
    texts: Any = names if isinstance(names, Sized) and hasattr(names, "take") else list(names)
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(repr(str(text)[:80]) for text in texts[:most]) + rest


def unknown(what: str, name: object, known: Iterable[object]) -> InputError:
    """The error for a name that is not among the known ones, suggesting the nearest."""
    choices = {str(choice).lower(): str(choice) for choice in known}
    given = str(name).lower()[:200]
    nearest = [key for key in choices if len(given) > 3 and key.startswith(given)]
    nearest = nearest if len(nearest) == 1 else difflib.get_close_matches(given, choices, n=1)
    if nearest:
        hint = f"did you mean {choices[nearest[0]]!r}?"
    else:
        hint = f"choose from {listing(choices.values(), 12)}" if choices else "there is none"
    return InputError(f"unknown {what} {listing([name])}; {hint}")


def choose(what: str, value: str, choices: Iterable[str]) -> str:
    """`value` in the spelling of the choice that it names, in any letter case."""
    options = list(choices)
    for option in options:
        if str(value).lower() == option.lower():
            return option
    raise unknown(what, value, options)


def optional(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra supplies it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module}, from the extra '{extra}': in a clone of sparsemme, run "
            f"pip install '.[{extra}]'"
        ) from error


def as_numbers(values: Any, what: str) -> Any:
    """An array of floats."""
    import numpy as np

    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be numeric: {error}") from None
