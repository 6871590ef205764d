"""Which rows of a table a model uses, and their weights."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Flags, Floats, Ints
from sparsemme.errors import InputError
from sparsemme.model.data import Table, missing
from sparsemme.model.formula import Formula
from sparsemme.model.functions import Evaluator
from sparsemme.model.specification import Specification
from sparsemme.model.syntax import Node, name_node


def read_weights(given: Any, evaluator: Evaluator) -> Floats | None:
    if given is None:
        return None
    table = evaluator.table
    if isinstance(given, str):
        name, weights = f"the weight {given}", evaluator.numbers(name_node(given), "the weight")
    else:
        given = table.aligned(given, "weights")
        if np.shape(given) != (table.size,):
            raise InputError(
                f"weights must name a column, or have a value for each of the {table.size:,} rows"
            )
        own = Table(pd.DataFrame({"weights": np.asarray(given)}, index=table.frame.index))
        name, weights = "the weight", Evaluator(own, {}).numbers(name_node("weights"))
    if (negative := np.flatnonzero(weights < 0)).size:
        raise InputError(f"{name} is negative at {table.where(negative[0])}")
    return np.asarray(weights)


def complete_rows(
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
    needed: list[Node] = [
        n for term in formula.random if term.members[0] not in optional for n in term.members[0]
    ]
    for node in (*needed, *specification.residual_nodes()):
        is_id = node in needed or node.value in specification.id_columns()
        gaps[f"{node.text} is missing"] = missing(
            evaluator.factor(node) if is_id else evaluator.variable(node)
        )
    if weights is not None:
        gaps |= {"the weight is missing": np.isnan(weights), "the weight is zero": weights == 0}
    out, causes = np.zeros(evaluator.table.size, bool), []
    for cause, gap in gaps.items():
        if gap.any() and (count := int((gap & ~out).sum())):
            dropped[cause] = dropped.get(cause, 0) + count
            causes.append(f"{cause} in {count:,}")
            out |= gap
    if out.all():
        raise InputError(
            f"no rows are left for {formula.trait}: {'; '.join(causes) or 'the table is empty'}"
        )
    return np.flatnonzero(~out) if causes else slice(None)
