"""A random term's covariance structure, and its columns of Z in a well-scaled basis."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import lapack

from sparsemme.arrays import Flags, Floats, Ints
from sparsemme.covariance.base import Structure
from sparsemme.covariance.structures import Known, Unstructured
from sparsemme.equations.columns import Columns
from sparsemme.equations.prior import Prior
from sparsemme.errors import InputError
from sparsemme.linalg.dense import triangle
from sparsemme.linalg.machine import reserve
from sparsemme.model import catalogue
from sparsemme.model.functions import Evaluator
from sparsemme.model.layout import Term
from sparsemme.model.levels import Levels
from sparsemme.model.residual import ResidualPlan
from sparsemme.model.rows import Stack
from sparsemme.model.specification import Specification


class RandomPart(NamedTuple):
    name: str
    columns: Columns
    basis: Floats
    prior: Prior
    structure: Structure
    informed: Flags | None  # the covariances that the data reach, unless they reach all


def random_part(
    term: Term,
    specification: Specification,
    evaluator: Evaluator,
    stack: Stack,
    levels: Levels,
    row_scale: Floats,
    residual: ResidualPlan,
) -> RandomPart:
    structure = _structure(term, evaluator)
    held = term.name in specification.variances
    invariance = "any" if held else structure.invariance
    columns, basis = _columns(term, stack, levels, row_scale, invariance)
    informed = None
    if held:
        what = f"the variance of {term.name!r}"
        matrix = catalogue.given_matrix(specification.variances[term.name], term.coefficients, what)
        structure = Known(to_basis(matrix, basis))
    elif levels.relationship is None:
        _check_grouping(term, columns, residual)
        if isinstance(structure, Unstructured) and not (seen := _together(columns)).all():
            informed = seen
            structure.redundant = int((~seen).sum()) // 2
    prior = levels.relationship.prior if levels.relationship else Prior(columns.nodes)
    return RandomPart(term.name, columns, basis, prior, structure, informed)


def to_basis(matrix: Floats, basis: Floats) -> Floats:
    inverse = np.linalg.inv(basis)
    return np.asarray(inverse @ matrix @ inverse.T)


def _structure(term: Term, evaluator: Evaluator) -> Structure:
    choice, share = term.spec.choice, term.shares[0]
    what = f"the term {term.name!r}"
    alone = len(term.shares) == len(term.spec.members) == 1
    if not alone and (share.classes or choice.ordered):
        raise InputError(f"{what} spans traits or members, so it takes no times, by= or scale=")
    times = np.arange(len(term.coefficients) // max(len(share.classes), 1), dtype=float)
    axes = share.coding.axes
    if choice.ordered and len(axes) == len(axes[0]) == 1 and axes[0][0].variable.is_factor:
        node, levels = axes[0][0].node, pd.Index(axes[0][0].variable.labels)
        if choice.name == "car1":
            times = np.asarray(pd.to_numeric(levels, errors="coerce"), float)
        else:
            times = catalogue.level_times(evaluator, node, levels)
    elif choice.name == "car1":
        times[:] = np.nan
    if not np.isfinite(times).all():
        raise InputError(f"{what} needs numeric times, as in car1(0 + factor(time) | group)")
    return catalogue.divide(choice, catalogue.make(choice, times, what), share.classes, what)


def _check_grouping(term: Term, columns: Columns, residual: ResidualPlan) -> None:
    what = f"the grouping {term.spec.group!r}"
    if columns.nodes < 2:
        raise InputError(f"{what} has only one level, so it has no variance")
    level_a_row = columns.nodes == len(columns.node) == columns.rows
    lone_variance = residual.units is None and residual.structure.parameters > 0
    has_intercept = () in term.spec.effects and term.spec.only in (None, ())
    if level_a_row and lone_variance and has_intercept:
        raise InputError(
            f"{what} has a level for every row, so it cannot be told from the residual; "
            "for an animal model, give related= or --pedigree"
        )


def _together(columns: Columns) -> Flags:
    """Which pairs of a term's coefficients both act on some level."""
    if (np.abs(columns.values[:100]) > 1e-9).all(axis=1).any():
        return np.ones((columns.width, columns.width), bool)
    acts = np.array(
        [np.bincount(columns.node, np.abs(c) > 1e-9, columns.nodes) > 0 for c in columns.values.T],
        float,
    )
    return np.asarray(acts @ acts.T + np.eye(columns.width) > 0)


def _columns(
    term: Term, stack: Stack, levels: Levels, row_scale: Floats, invariance: str
) -> tuple[Columns, Floats]:
    """Z A and the basis A."""
    width = len(term.coefficients)
    members = max(len(share.spec.members) for share in term.shares)
    reserve(24.0 * stack.size * members * width, f"the columns of the term {term.name!r}")
    node: Ints = np.full((stack.size, members), -1, np.int32)
    values = np.zeros((width, stack.size, members))
    for share in term.shares:
        rows = stack.span(share.trait)
        covariates = share.covariates(stack.coded[share.trait], stack.count(share.trait)).T
        for member in range(len(share.spec.members)):
            node[rows, member] = levels.nodes[share.trait][member]
            np.multiply(covariates, row_scale[rows], out=values[share.span(member), rows, member])
    present, flat = node >= 0, values.reshape(width, -1)
    if present.all():
        start, node = np.arange(0, node.size + 1, members), node.ravel()
    else:
        start = np.concatenate([[0], present.sum(axis=1).cumsum()])
        node, flat = node[present], flat[:, present.ravel()]
    basis = _whitening(flat.T, invariance) * stack.size**0.5
    scaled = (flat[0] * basis[0, 0])[:, None] if width == 1 else flat.T @ basis
    return Columns(start, node, scaled, len(levels.labels)), basis


def _whitening(values: Floats, invariance: str) -> Floats:
    """An upper triangle that makes the columns as near orthonormal as the structure allows."""
    length = np.sqrt(np.einsum("ij,ij->j", values, values))
    length[length == 0] = length.max() or 1.0
    if invariance == "scale":
        length[:] = np.sqrt(length @ length / len(length))
    if invariance != "any" or len(length) == 1:
        return np.diag(1 / length)
    upper = triangle(values)
    if (np.abs(upper.diagonal()) < 1e-10 * length).any():  # collinear, so only rescale
        return np.diag(1 / length)
    return np.asarray(lapack.dtrtri(upper)[0])
