"""Model-matrix columns from integer codes, by R's rules of contrast and naming."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from sparsemme.arrays import Floats, Ints, Sparse, index_type
from sparsemme.errors import InputError
from sparsemme.linalg.machine import in_parallel, reserve, spans
from sparsemme.model.formula import Interaction
from sparsemme.model.syntax import Node

MAX_COLUMNS = 20_000_000
PIECE = 200_000  # entries that are laid out while they are in the cache
INTERCEPT = "(Intercept)"

#: By variable: a factor's codes into its training levels, or numbers with a column or several.
Coded = Mapping[Node, Floats]


class Variable(NamedTuple):
    """A factor with these levels, or a numeric variable whose columns have these suffixes."""

    is_factor: bool
    labels: pd.Index | list[str]


class Axis(NamedTuple):
    """One variable of a term. A factor coded by contrasts skips its first level."""

    node: Node
    variable: Variable
    skip: int

    @property
    def size(self) -> int:
        return len(self.variable.labels) - self.skip


class Coding:
    """The columns of a list of terms. Within a term the first variable varies fastest."""

    def __init__(
        self,
        terms: Sequence[Interaction],
        variables: Mapping[str, Variable],
        contrasts: bool = True,
    ) -> None:
        self.terms = list(terms)
        self.axes: list[list[Axis]] = []
        constant = () in terms
        earlier: dict[Node, list[set[Node]]] = {}
        for term in terms:
            axes = []
            for node in term:
                variable, skip = variables[node.text], False
                if variable.is_factor:
                    # Contrasts, if an earlier term spans the rest of this one. With no intercept,
                    # the first factor stands in for it.
                    rest = set(term) - {node}
                    margins = earlier.get(next(iter(rest)), []) if rest else []
                    spanned = not rest or any(rest <= other for other in margins)
                    skip = contrasts and constant and spanned
                    constant = True
                axes.append(Axis(node, variable, int(skip)))
            self.axes.append(axes)
            for node in term:
                earlier.setdefault(node, []).append(set(term))
        self.sizes = [math.prod(axis.size for axis in axes) for axes in self.axes]
        self.first = [0, *accumulate(self.sizes)]
        self.size = self.first[-1]
        if self.size > MAX_COLUMNS:
            widest = self.term_names()[self.sizes.index(max(self.sizes))]
            raise InputError(
                f"{widest} expands to {max(self.sizes):,} columns, and the limit for a formula is "
                f"{MAX_COLUMNS:,}; interaction(a, b) has only the combinations that occur"
            )

    def term_names(self) -> list[str]:
        return [":".join(node.text for node in term) or INTERCEPT for term in self.terms]

    def names(self, columns: Ints) -> list[str]:
        """The names of some columns, given in ascending order."""
        names: list[str] = []
        cuts = columns.searchsorted(self.first)
        for term, axes in enumerate(self.axes):
            local = columns[cuts[term] : cuts[term + 1]] - self.first[term]
            if not axes or len(local) == 0:
                names += [INTERCEPT] * len(local)
                continue
            pieces = []
            for axis in axes:
                local, index = np.divmod(local, axis.size)
                labels = list(axis.variable.labels)
                pieces.append([axis.node.text + labels[i] for i in (index + axis.skip).tolist()])
            names += map(":".join, zip(*pieces, strict=True))
        return names

    def columns(self, terms: Iterable[int]) -> Ints:
        ranges = [np.arange(self.first[term], self.first[term + 1]) for term in terms]
        return np.concatenate([np.empty(0, int), *ranges])

    def per_row(self, term: int) -> int:
        """The most nonzeros that a row has in a term."""
        return math.prod(axis.size for axis in self.axes[term] if not axis.variable.is_factor)

    def _entries(
        self, term: int, coded: Coded
    ) -> tuple[Ints | None, list[tuple[int, Floats | float]]]:
        """Each row's cell (negative if it has none), and the shifts from it with their values."""
        cell, stride = None, 1
        entries: list[tuple[int, Floats | float]] = [(0, 1.0)]
        for axis in self.axes[term]:
            value = coded[axis.node]
            if axis.variable.is_factor:
                own = np.where(value < axis.skip, -MAX_COLUMNS, (value - axis.skip) * stride)
                cell = own if cell is None else cell + own
            else:
                columns = value.T if value.ndim == 2 else [value]
                entries = [
                    (shift + j * stride, column if np.isscalar(old) else column * old)
                    for j, column in enumerate(columns)
                    for shift, old in entries
                ]
            stride *= axis.size
        return cell, entries

    def dense(self, coded: Coded, rows: int, terms: Sequence[int], spare: int = 0) -> Floats:
        """The columns of some terms, column-major, and `spare` more of zeros."""
        width = sum(self.sizes[term] for term in terms) + spare
        reserve(32.0 * rows * width, f"{width:,} dense columns of {rows:,} rows")
        result, first = np.zeros((width, rows)), 0
        for term in terms:
            cell, entries = self._entries(term, coded)
            for shift, value in entries:
                if cell is None:
                    result[first + shift] = value
                elif self.sizes[term] == len(entries):
                    np.multiply(cell >= 0, value, out=result[first + shift])
                else:
                    inside = np.flatnonzero(cell >= 0)
                    there = value[inside] if isinstance(value, np.ndarray) else value
                    result[first + shift + cell[inside], inside] = there
            first += self.sizes[term]
        return result.T

    def times(self, coded: Coded, rows: int, beta: Floats) -> Floats:
        """X beta, without X."""
        result = np.zeros(rows)
        for term, size in enumerate(self.sizes):
            if size == 0:
                continue
            cell, entries = self._entries(term, coded)
            for shift, value in entries:
                own = beta[self.first[term] + shift : self.first[term + 1]]
                if cell is None:
                    result += value * own[0]
                else:
                    result += value * (own.take(cell, mode="clip") * (cell >= 0))
        return result

    def sparse(self, coded: Coded, rows: int, terms: Sequence[int] | None = None) -> Sparse:
        """The columns of some terms, or of all, as compressed rows."""
        terms = range(len(self.terms)) if terms is None else terms
        slots = sum(self.per_row(term) for term in terms)
        reserve(32.0 * rows * slots, f"{slots:,} effects in each of {rows:,} rows")

        def piece(span: tuple[int, int]) -> tuple[Ints, Ints, Floats]:
            own = {node: value[slice(*span)] for node, value in coded.items()}
            return self._compressed(own, (span[1] - span[0], slots), terms)

        cuts = spans(rows, 1 + rows // max(4096, PIECE // max(slots, 1))) or [(0, 0)]
        counts, column, values = map(
            np.concatenate, zip(*in_parallel(piece, cuts, rows * slots), strict=True)
        )
        start = np.zeros(rows + 1, index_type(len(values)))
        counts.cumsum(out=start[1:])
        width = sum(self.sizes[term] for term in terms)
        return scipy.sparse.csr_array((values, column, start), shape=(rows, width))

    def _compressed(
        self, coded: Coded, shape: tuple[int, int], terms: Sequence[int]
    ) -> tuple[Ints, Ints, Floats]:
        """Each row's count of nonzeros, their columns and their values."""
        column, values = np.empty(shape, np.int32), np.empty(shape)
        first = slot = 0
        for term in terms:
            cell, entries = self._entries(term, coded)
            for shift, value in entries:
                column[:, slot] = first + shift + (0 if cell is None else cell)
                values[:, slot] = value if cell is None else value * (cell >= 0)
                slot += 1
            first += self.sizes[term]
        kept = values != 0
        return kept.sum(axis=1), column[kept], values[kept]
