"""The residual's structure and units, and the scale of each row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sparsemme.arrays import Flags, Floats, Ints
from sparsemme.covariance.base import Structure
from sparsemme.covariance.composite import AcrossTraits
from sparsemme.covariance.patterns import Patterns
from sparsemme.covariance.residual import Units
from sparsemme.covariance.series import Series
from sparsemme.covariance.structures import Known, Unstructured
from sparsemme.errors import InputError
from sparsemme.linalg.dense import pseudo_inverse
from sparsemme.model import catalogue
from sparsemme.model.coding import INTERCEPT
from sparsemme.model.data import take
from sparsemme.model.formula import ResidualTerm
from sparsemme.model.functions import Evaluator
from sparsemme.model.layout import RESIDUAL, grouping
from sparsemme.model.rows import Stack
from sparsemme.model.specification import Specification
from sparsemme.relationships.labels import Categories, label

MOST_SHOWN = 50  # with more times than this, a one-variance structure reports only that


@dataclass(frozen=True)
class ResidualPlan:
    """R in the user's units is the structure's matrix times `unit` on both sides."""

    structure: Structure
    units: Units | None
    labels: list[str]
    shown: Ints  # the positions that are reported
    unit: Floats  # by shown position
    informed: Flags  # by pair of shown positions

    def describe(self, phi: Floats) -> Floats:
        i, j = self.shown[np.indices(self.informed.shape)]
        matrix = self.structure.entries(phi, i, j) * self.informed
        return np.asarray(matrix * self.unit * self.unit[:, None])

    def nearest(self, matrix: Floats) -> Floats:
        if len(self.shown) < self.structure.size:
            return self.structure.start(float((matrix.diagonal() / self.unit**2).mean()), 0.3)
        return self.structure.nearest(matrix / self.unit / self.unit[:, None])


class _Axis(NamedTuple):
    """One way in which the rows' positions differ."""

    codes: Ints
    labels: list[str]
    size: int


def plan_residual(
    specification: Specification, evaluator: Evaluator, stack: Stack, y: Floats, mean_weight: float
) -> tuple[ResidualPlan, Floats]:
    """The plan, and what each row is divided by: about its residual from least squares."""
    term = specification.residual_term
    if term is None:
        size = float(y @ y / len(y)) ** 0.5 or 1.0
        shown, informed = np.zeros(1, int), np.ones((1, 1), bool)
        plan = ResidualPlan(Unstructured(1), None, [INTERCEPT], shown, np.array([size]), informed)
        row_unit = np.full(len(y), size)
    else:
        traits = [formula.trait for formula in specification.formulas]
        plan, row_unit = _structured(term, traits, evaluator, stack, y)
    plan = replace(plan, unit=plan.unit * mean_weight**0.5)
    if RESIDUAL in specification.variances:
        diagonal = term is not None and term.choice.name == "diag"
        plan = _held(plan, specification.variances[RESIDUAL], diagonal)
    return plan, row_unit


def _held(plan: ResidualPlan, given: Any, diagonal: bool) -> ResidualPlan:
    """The plan with the user's matrix in place of its structure."""
    if len(plan.shown) < plan.structure.size:
        raise InputError(
            f"a residual with more than {MOST_SHOWN} times cannot be given as a matrix"
        )
    matrix = catalogue.given_matrix(
        given, plan.labels, "the residual variance", definite=True, mask=plan.informed
    )
    if diagonal and np.tril(matrix, -1).any():
        raise InputError("the residual is diagonal, but its given matrix has covariances")
    units = plan.units
    if isinstance(units, Series):  # the given matrix need not be Markov
        units = Patterns(units.unit, units.position, units.order)
    return replace(plan, structure=Known(matrix / plan.unit / plan.unit[:, None]), units=units)


def _structured(
    term: ResidualTerm, traits: list[str], evaluator: Evaluator, stack: Stack, y: Floats
) -> tuple[ResidualPlan, Floats]:
    """A row's position in its unit runs by class (of `by=` or `scale=`), then time, then trait."""
    choice, table = term.choice, evaluator.table
    record = np.concatenate([np.arange(table.size)[rows] for rows in stack.rows])
    trait = _Axis(np.arange(len(traits)).repeat(np.diff(stack.first)), traits, len(traits))
    subject = grouping(evaluator, term.subject).take(record) if term.subject else None
    unit = record if subject is None else subject.codes
    if choice.name == "diag":
        unit = record * trait.size + trait.codes if term.with_trait else record

    within, times = _times(term, evaluator, record, unit)
    order = _in_order(unit, within.codes.astype(np.int64) * trait.size + trait.codes)
    same_unit = np.diff(unit[order]) == 0
    if subject is not None and (tie := _first_tie(order, same_unit, within, trait)):
        one, two = tie
        time = within.codes[one]
        when = within.labels[time] if time < len(within.labels) else label(times[time])
        what = f"{term.time_name} {when}" if term.time else "a trait"
        raise InputError(
            f"{what} is repeated within {subject.levels[unit[one]]!r}, "
            f"at {table.where(record[one])} and {table.where(record[two])}"
        )

    gaps = np.diff(times[within.codes[order]])[same_unit]
    gap = float(np.median(gaps[gaps > 0])) if choice.name == "car1" and (gaps > 0).any() else None
    structure = _structure(term, within, trait, times, gap)
    classes = _Axis(np.zeros(len(y), np.int32), [""], 1)
    if choice.split is not None:
        factor = evaluator.factor(choice.split).take(record).used()
        classes = _Axis(factor.codes, list(factor.levels), len(factor.levels))
    structure = catalogue.divide(choice, structure, classes.labels, "the residual")
    if choice.separate:
        unit = unit.astype(np.int64) * classes.size + classes.codes
        order = order[np.argsort(unit[order], kind="stable")]

    position = (classes.codes * within.size + within.codes) * trait.size + trait.codes
    renumbered = np.empty(len(y), np.int32)
    renumbered[order] = np.append(0, (np.diff(unit[order]) != 0).cumsum())
    units = (Series if structure.markov else Patterns)(renumbered, position, order)
    if not structure.markov and structure.parameters <= 500:
        jacobian = structure.jacobian(structure.start(1.0, 0.3) + 0.01, *units.pairs)
        structure.redundant = pseudo_inverse(jacobian @ jacobian.T)[1].shape[1]

    shown, labels = _shown([classes, within, trait])
    if structure.linear and choice.name == "us":
        informed = _together(units, lambda p: p, shown)
    else:
        informed = _together(units, lambda p: p // (within.size * trait.size), shown)
        if isinstance(structure, AcrossTraits):
            informed &= _together(units, lambda p: p % trait.size, shown)
    scale = _scales(structure, term.with_trait, trait, position, y)
    return ResidualPlan(structure, units, labels, shown, scale[shown], informed), scale[position]


def _times(
    term: ResidualTerm, evaluator: Evaluator, record: Ints, unit: Ints
) -> tuple[_Axis, Floats]:
    """Each row's time, and the value of each distinct time."""
    choice = term.choice
    if not term.time:  # rows are alike, so number each unit's records
        records, first, back = np.unique(record, return_index=True, return_inverse=True)
        numbered = pd.Series(records).groupby(unit[first]).cumcount().to_numpy()[back]
        codes = np.zeros_like(numbered) if term.with_trait else numbered
        times = np.arange(1.0, codes.max() + 2)
    elif len(term.time) > 1 or isinstance(evaluator.variable(term.time[0]), Categories):
        if choice.name == "car1":
            raise InputError(f"car1 needs numeric times, and {term.time_name} is a factor")
        factor = grouping(evaluator, term.time).take(record).used()
        times = np.arange(len(factor.levels), dtype=float)
        if choice.ordered:
            times = catalogue.level_times(evaluator, term.time[0], factor.levels)
        return _Axis(factor.codes, list(factor.levels), len(times)), times
    else:
        value = take(evaluator.variable(term.time[0]), record)
        codes, times = pd.factorize(evaluator.table.numbers(value, term.time_name), sort=True)
    many = len(times) > MOST_SHOWN and choice.common and choice.name != "toep"
    labels = [label(time) for time in (times[:1] if many else times)]
    return _Axis(codes, labels, len(times)), times


def _in_order(unit: Ints, place: Ints) -> Ints:
    return np.argsort(unit.astype(np.int64) * (int(place.max()) + 1) + place)


def _first_tie(order: Ints, same_unit: Flags, within: _Axis, trait: _Axis) -> list[int]:
    """Two rows of one unit with the same time and trait, if there are any."""
    same = same_unit & (np.diff(within.codes[order]) == 0) & (np.diff(trait.codes[order]) == 0)
    first = np.flatnonzero(same)[:1]
    return [*order[first], *order[first + 1]]


def _structure(
    term: ResidualTerm, within: _Axis, trait: _Axis, times: Floats, gap: float | None
) -> Structure:
    """The structure over times and traits."""
    choice, what = term.choice, "the residual"
    if term.with_trait:
        return catalogue.make(choice, np.arange(within.size * trait.size, dtype=float), what, gap)
    structure = catalogue.make(choice, times, what, gap)
    if trait.size == 1:
        return structure
    if choice.name == "diag":  # a matrix of the traits for each time
        by_time = replace(choice, separate=True)
        return catalogue.divide(by_time, Unstructured(trait.size), within.labels, what)
    return AcrossTraits(structure, trait.size)


def _shown(axes: list[_Axis]) -> tuple[Ints, list[str]]:
    """The positions that have labels, and those labels."""
    grid = np.indices([len(axis.labels) for axis in axes]).reshape(len(axes), -1)
    shown = np.asarray(np.ravel_multi_index(tuple(grid), [axis.size for axis in axes]))
    named = [axis.labels for axis in axes if len(axis.labels) > 1]
    return shown, [":".join(parts) or INTERCEPT for parts in product(*named)]


def _together(units: Units, kind: Callable[[Ints], Ints], shown: Ints) -> Flags:
    """For each pair of shown positions, whether positions of their kinds ever share a unit."""
    among = kind(shown)
    seen = np.eye(int(among.max()) + 1, dtype=bool)
    first, second = (kind(positions) for positions in units.pairs)
    seen[first, second] = seen[second, first] = True
    return np.asarray(seen[np.ix_(among, among)])


def _scales(
    structure: Structure, with_trait: bool, trait: _Axis, position: Ints, y: Floats
) -> Floats:
    """By position, about the root mean square of y, pooled as far as the structure needs."""
    kind = np.arange(structure.size)
    if structure.invariance == "scale":  # one scale for each trait, or for all if it spans them
        kind = np.zeros_like(kind) if with_trait else kind % trait.size
    squares = np.bincount(trait.codes, y * y) / np.bincount(trait.codes)
    sums = np.bincount(kind[position], y * y, kind.max() + 1)
    counts = np.bincount(kind[position], minlength=len(sums))
    pooled = squares[np.arange(len(sums)) % trait.size]
    scale = np.sqrt((sums + 0.1 * pooled) / (counts + 0.1))[kind]
    scale[scale == 0] = 1.0
    return np.asarray(scale)
