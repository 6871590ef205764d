"""Joins the stages that turn a formula and a table into a problem."""

from __future__ import annotations

from functools import partial
from itertools import accumulate
from operator import call

import numpy as np
import scipy.sparse

from sparsemme.arrays import Flags, Floats, Ints
from sparsemme.covariance.structures import Unstructured
from sparsemme.equations.columns import Columns, columns_of
from sparsemme.equations.system import Design
from sparsemme.errors import InputError, unknown
from sparsemme.estimation.problem import Problem
from sparsemme.linalg.dense import log_product
from sparsemme.linalg.machine import in_parallel
from sparsemme.model.data import Table
from sparsemme.model.fixed import FixedBasis, FixedDesign, fixed_design
from sparsemme.model.formula import Formula
from sparsemme.model.functions import Evaluator
from sparsemme.model.layout import RESIDUAL, Layout, Term
from sparsemme.model.levels import Levels, find_levels
from sparsemme.model.model import Model
from sparsemme.model.random import RandomPart, random_part
from sparsemme.model.residual import ResidualPlan, plan_residual
from sparsemme.model.rows import Stack, read_weights, stack_rows
from sparsemme.model.specification import Specification


def build(specification: Specification, table: Table, responses: Floats | None = None) -> Model:
    """`responses`, with a column a trait, take the place of those that the formulas name."""
    formulas = specification.formulas
    layout = Layout(formulas, {}, [{} for _ in formulas], {}, {})
    evaluator = Evaluator(table, layout.learnt)
    if responses is not None:
        for formula, values in zip(formulas, responses.T, strict=False):
            evaluator.assign(formula.response, values)
    named = (node.value for f in formulas for node in f.variables() if node.kind == "name")
    table.prepare(specification.id_columns(), named)
    weights = read_weights(specification.weights, evaluator)
    stack, dropped = stack_rows(specification, layout, evaluator, weights)
    if strays := specification.variances.keys() - {*layout.terms, RESIDUAL}:
        raise unknown("term in variances:", strays.pop(), [*layout.terms, RESIDUAL])
    levels = find_levels(specification, layout, evaluator, stack)
    related = {name: found.relationship for name, found in levels.items() if found.relationship}
    _add_groups(layout, stack, levels)

    response = stack.gather([evaluator.numbers(f.response, "the response") for f in formulas])
    weights = None if weights is None else stack.gather([weights] * len(formulas))
    mean_weight = 1.0 if weights is None else float(weights.mean())
    root_weight = None if weights is None else np.sqrt(weights / mean_weight)
    make_x = partial(_fixed_designs, specification, layout, evaluator, stack, response, root_weight)
    make_priors = [partial(getattr, own, "prior") for own in related.values()]  # which are lazy
    fixed = in_parallel(call, [make_x, *make_priors], stack.size)[0]
    y = np.concatenate([design.y for design in fixed])
    residual, row_unit = plan_residual(specification, evaluator, stack, y, mean_weight)
    row_scale = (1.0 if root_weight is None else root_weight) / row_unit
    units = [float(row_unit[stack.span(trait)].mean()) for trait in range(len(formulas))]
    fixed_parts = _fixed_parts(fixed, stack, row_unit, units)
    bases = [design.basis for design in fixed]
    del fixed

    def make_term(term: Term) -> RandomPart:
        own = levels[term.name]
        return random_part(term, specification, evaluator, stack, own, row_scale, residual)

    terms = in_parallel(make_term, layout.terms.values(), stack.size)
    if not terms and not fixed_parts:
        raise InputError("the model has no effects, fixed or random")
    design = Design([term.columns for term in terms] + fixed_parts, [term.prior for term in terms])
    problem = Problem(
        y / row_unit,
        design,
        [*(term.structure for term in terms), residual.structure],
        residual.units,
        specification.restricted,
        row_constant=-2.0 * log_product(row_scale),
        fixed_constant=-2.0 * sum(map(_log_determinant, bases, units)),
    )
    notes = table.notes + [note for own in related.values() for note in own.notes]
    return Model(
        specification=specification,
        layout=layout,
        problem=problem,
        table=table,
        stack=stack,
        response=response,
        weights=weights,
        row_scale=row_scale,
        fixed=bases,
        fixed_equations=_fixed_equations(bases, design.random_size),
        fixed_units=units,
        bases={term.name: term.basis for term in terms},
        related=related,
        residual=residual,
        informed=_informed(terms, residual),
        dropped=dropped,
        notes=list(dict.fromkeys(notes)),
    )


def _add_groups(layout: Layout, stack: Stack, levels: dict[str, Levels]) -> None:
    """Record each term's levels, and give fixed unknown-parent groups their columns of X."""
    for name, found in levels.items():
        layout.levels[name] = found.labels
        if found.relationship and (genes := found.relationship.fixed_groups()) is not None:
            layout.groups[name] = genes
    if not layout.groups:
        return
    for trait, coded in enumerate(stack.coded):
        nodes = {name: found.nodes[trait] for name, found in levels.items() if trait in found.nodes}
        columns = layout.group_columns(trait, coded, stack.count(trait), nodes)
        stack.coded[trait] = {**coded, **columns}


def _fixed_designs(
    specification: Specification,
    layout: Layout,
    evaluator: Evaluator,
    stack: Stack,
    response: Floats,
    root_weight: Floats | None,
) -> list[FixedDesign]:
    designs = []
    for trait, formula in enumerate(layout.formulas):
        span, rows = stack.span(trait), stack.rows[trait]
        y = response[span] - sum(evaluator.numbers(o, "the offset")[rows] for o in formula.offsets)
        own_weight = None if root_weight is None else root_weight[span]
        designs.append(fixed_design(layout.codings[trait], stack.coded[trait], y, own_weight))
        if RESIDUAL not in specification.variances:
            _check_variation(formula, designs[-1])
    return designs


def _check_variation(formula: Formula, fixed: FixedDesign) -> None:
    rows, columns = len(fixed.y), len(fixed.basis.dense) + len(fixed.basis.sparse)
    if rows <= columns or float(fixed.y @ fixed.y) / rows <= fixed.rounding:
        raise InputError(
            f"no residual variance is left: the {columns:,} fixed effects fit all {rows:,} values "
            f"of {formula.trait} exactly"
        )


def _fixed_parts(
    fixed: list[FixedDesign], stack: Stack, row_unit: Floats, units: list[float]
) -> list[Columns]:
    """A node for each trait's dense columns, and then one for every sparse column."""
    parts, blocks = [], []
    for trait, (design, unit) in enumerate(zip(fixed, units, strict=True)):
        span, count = stack.span(trait), stack.count(trait)
        dense, sparse, own = design.dense, design.sparse, row_unit[span]
        if own.min() < own.max():
            dense = dense * (unit / own)[:, None]
            sparse = None if sparse is None else sparse.multiply((unit / own)[:, None])
        if dense.shape[1]:
            start = np.arange(-span.start, stack.size + 1 - span.start)
            if len(fixed) > 1:
                start = start.clip(0, count)
            parts.append(Columns(start, np.zeros(count, np.int32), dense, 1))
        blocks.append(sparse)
    if any(block is not None for block in blocks):
        for trait, block in enumerate(blocks):
            if block is None:
                blocks[trait] = scipy.sparse.csr_array((stack.count(trait), 0))
        parts.append(columns_of(scipy.sparse.block_diag(blocks) if len(blocks) > 1 else blocks[0]))
    return parts


def _fixed_equations(bases: list[FixedBasis], first: int) -> list[Ints]:
    """By trait, the equations of its dense and then its sparse columns."""
    dense = [*accumulate((len(basis.dense) for basis in bases), initial=first)]
    sparse = [*accumulate((len(basis.sparse) for basis in bases), initial=dense[-1])]
    return [
        np.concatenate([np.arange(dense[t], dense[t + 1]), np.arange(sparse[t], sparse[t + 1])])
        for t in range(len(bases))
    ]


def _log_determinant(basis: FixedBasis, unit: float) -> float:
    """Of the map from a trait's x to its beta."""
    return float(basis.log_determinant + (len(basis.dense) + len(basis.sparse)) * np.log(unit))


def _informed(terms: list[RandomPart], residual: ResidualPlan) -> dict[str, Flags]:
    informed = {term.name: term.informed for term in terms if term.informed is not None}
    if isinstance(residual.structure, Unstructured):
        informed[RESIDUAL] = residual.informed
    return informed
