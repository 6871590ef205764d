"""Which rows of a table a model uses, and their weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Flags, Floats, Ints
from sparsemme.errors import InputError
from sparsemme.model.coding import Coded
from sparsemme.model.data import Table, missing
from sparsemme.model.formula import Formula
from sparsemme.model.functions import Evaluator
from sparsemme.model.layout import Layout
from sparsemme.model.specification import Specification
from sparsemme.model.syntax import name_node


@dataclass(frozen=True)
class Stack:
    """The rows of the problem: each trait's observed rows of the table in turn."""

    rows: list[Ints | slice]
    first: list[int]
    coded: list[Coded]

    @property
    def size(self) -> int:
        return self.first[-1]

    def span(self, trait: int) -> slice:
        return slice(self.first[trait], self.first[trait + 1])

    def count(self, trait: int) -> int:
        return self.first[trait + 1] - self.first[trait]

    def gather(self, by_trait: Sequence[Floats]) -> Floats:
        """Each trait's column of the table, as a value for each row of the problem."""
        pairs = zip(by_trait, self.rows, strict=True)
        return np.concatenate([values[rows] for values, rows in pairs])


def stack_rows(
    specification: Specification, layout: Layout, evaluator: Evaluator, weights: Floats | None
) -> tuple[Stack, dict[str, int]]:
    """The complete rows, which teach the layout its levels; and the count of others, by cause."""
    dropped: dict[str, int] = {}
    rows = [_complete_rows(f, specification, evaluator, weights, dropped) for f in layout.formulas]
    counts = [evaluator.table.size if isinstance(mine, slice) else len(mine) for mine in rows]
    coded = [layout.learn(trait, evaluator, mine) for trait, mine in enumerate(rows)]
    return Stack(rows, [0, *accumulate(counts)], coded), dropped


def read_weights(given: Any, evaluator: Evaluator) -> Floats | None:
    if given is None:
        return None
    table = evaluator.table
    if isinstance(given, str):
        name = f"the weight {given}"
        weights = evaluator.numbers(name_node(given), "the weight")
    else:
        given = table.aligned(given, "weights")
        if np.shape(given) != (table.size,):
            raise InputError(
                f"weights must name a column, or have a value for each of the {table.size:,} rows"
            )
        own = Table(pd.DataFrame({"weights": np.asarray(given)}, index=table.frame.index))
        name = "the weight"
        weights = Evaluator(own, {}).numbers(name_node("weights"))
    if (negative := np.flatnonzero(weights < 0)).size:
        raise InputError(f"{name} is negative at {table.where(negative[0])}")
    return np.asarray(weights)


def _complete_rows(
    formula: Formula,
    specification: Specification,
    evaluator: Evaluator,
    weights: Floats | None,
    dropped: dict[str, int],
) -> Ints | slice:
    """The rows that have everything a trait needs. Each other row is counted under one cause."""
    gaps: dict[str, Flags] = {}
    for node in (formula.response, *formula.variables(), *formula.offsets):
        gaps[f"{node.text} is missing"] = missing(evaluator.variable(node))
    # An unknown dam only leaves her effects out of the record.
    optional = {member for term in formula.random for member in term.members[1:]}
    firsts = [term.members[0] for term in formula.random]
    needed = [node for member in firsts if member not in optional for node in member]
    for node in (*needed, *specification.residual_nodes()):
        is_id = node in needed or node.value in specification.id_columns()
        value = evaluator.factor(node) if is_id else evaluator.variable(node)
        gaps[f"{node.text} is missing"] = missing(value)
    if weights is not None:
        gaps |= {"the weight is missing": np.isnan(weights), "the weight is zero": weights == 0}
    out = np.zeros(evaluator.table.size, bool)
    causes = []
    for cause, gap in gaps.items():
        if gap.any() and (count := int((gap & ~out).sum())):
            dropped[cause] = dropped.get(cause, 0) + count
            causes.append(f"{cause} in {count:,}")
            out |= gap
    if out.all():
        why = "; ".join(causes) or "the table is empty"
        raise InputError(f"no rows are left for {formula.trait}: {why}")
    return np.flatnonzero(~out) if causes else slice(None)
