"""The contrasts of type II and type III tables, and their tests."""

from __future__ import annotations

import numpy as np
import pandas as pd
import scipy.sparse

from sparsemme.arrays import Floats, Ints, Sparse
from sparsemme.errors import InputError
from sparsemme.inference.posterior import Posterior
from sparsemme.inference.small_sample import Sensitivity, f_test, sensitivity
from sparsemme.linalg.least_squares import LeastSquares
from sparsemme.linalg.machine import reserve
from sparsemme.model.coding import Coding
from sparsemme.model.model import Model
from sparsemme.model.syntax import Node

MOST_COLUMNS = 500  # a wider term, such as a contemporary group, is listed but not tested


def anova(posterior: Posterior, beta: Floats, kind: int, method: str) -> pd.DataFrame:
    if kind not in (2, 3):
        raise InputError(f"type must be 2 or 3, not {kind!r}")
    model, first = posterior.model, 0
    hypotheses: dict[str, Sparse] = {}
    results: dict[str, dict[str, float]] = {}
    for trait, coding in enumerate(model.layout.codings):
        for term, name in enumerate(model.layout.prefixed(trait, coding.term_names())):
            if not coding.terms[term]:  # the intercept
                continue
            found = _Term(model, trait, term)
            results[name] = {"num_df": len(found.own)}
            if len(found.own) and len(found.own) + len(found.wider) <= MOST_COLUMNS:
                hypotheses[name] = found.hypothesis(kind, first, len(beta))
        first += coding.size
    if hypotheses:
        together = sensitivity(posterior, scipy.sparse.vstack(list(hypotheses.values())), method)
        low = 0
        for name, rows in hypotheses.items():
            span = slice(low, low + rows.shape[0])
            own = Sensitivity(*(matrix[..., span, span] for matrix in together))
            results[name] = f_test(rows @ beta, own, method)
            low = span.stop
    return pd.DataFrame(
        list(results.values()), pd.Index(results, name="term"), ["F", "num_df", "den_df", "p"]
    )


class _Term:
    """A term's kept columns, and those of the terms that contain it: the same covariates, and
    more factors. A hypothesis has weights on the first and then the second."""

    def __init__(self, model: Model, trait: int, term: int) -> None:
        self.coding, self.term = model.layout.codings[trait], term
        self.coded = model.stack.coded[trait]
        self.rows = model.stack.count(trait)
        self.kept = model.fixed[trait].kept
        self.variables = {
            axis.node.text: axis.variable for axes in self.coding.axes for axis in axes
        }
        mine = set(self.coding.terms[term])
        self.containing = [
            other
            for other, nodes in enumerate(self.coding.terms)
            if mine < set(nodes) and not any(map(self._is_covariate, set(nodes) - mine))
        ]
        self.own, self.wider = self._columns([term]), self._columns(self.containing)

    def _is_covariate(self, node: Node) -> bool:
        """As in lmerTest, a basis such as `poly` counts with the factors."""
        basis = node.is_call("scale", "poly", "bs", "ns", "legendre")
        return not (self.variables[node.text].is_factor or basis)

    def _columns(self, terms: list[int]) -> Ints:
        return np.intersect1d(self.coding.columns(terms), self.kept)

    def hypothesis(self, kind: int, first: int, size: int) -> Sparse:
        """As rows over the `size` columns of all traits, where this trait's start at `first`."""
        rows = scipy.sparse.csr_array(self.type_three() if kind == 3 else self.type_two())
        columns = np.concatenate([self.own, self.wider])[rows.indices] + first
        return scipy.sparse.csr_array((rows.data, columns, rows.indptr), (len(self.own), size))

    def type_two(self) -> Floats:
        """The term after all that do not contain it: its rows of the unit triangle of X'X."""
        size = len(self.own) + len(self.wider)
        if size == 1:
            return np.ones((1, 1))
        reserve(32.0 * self.rows * size, "a type II hypothesis")
        x = self.coding.sparse(self.coded, self.rows).tocsc()
        mine = np.concatenate([self.own, self.wider])
        others = None
        if len(mine) < len(self.kept):
            others = x[:, np.setdiff1d(self.kept, mine)]
            others = others.multiply(1 / np.sqrt(others.multiply(others).sum(axis=0))).tocsr()
        dense = np.column_stack([x[:, mine].toarray(), np.zeros(self.rows)])
        upper = LeastSquares(dense, others, np.zeros(size + 1)).left[: len(self.own), :size]
        return np.asarray(upper / upper.diagonal()[:, None])

    def type_three(self) -> Floats:
        """The term's effects, plus what makes them orthogonal to the containing terms' hypotheses
        where every level has a parameter. With no empty cell that is the unweighted average."""
        if len(self.wider) == 0:
            return np.eye(len(self.own))
        terms = [self.coding.terms[t] for t in (self.term, *self.containing)]
        numeric = set(filter(self._is_covariate, terms[0]))
        involved = set().union(*terms)
        family = [
            t
            for t, nodes in enumerate(self.coding.terms)
            if set(nodes) <= involved and set(filter(self._is_covariate, nodes)) == numeric
        ]
        columns = self._columns(family)
        kept = self.coding.columns(family).searchsorted(columns)
        x = self.coding.sparse(self.coded, self.rows, family)[:, kept]
        every_level = Coding(terms, self.variables, contrasts=False).sparse(self.coded, self.rows)
        reserve(24.0 * len(columns) * every_level.shape[1], "a type III hypothesis")
        expanded = np.linalg.solve((x.T @ x).toarray(), (x.T @ every_level).toarray())
        own = expanded[columns.searchsorted(self.own)]
        wider = expanded[columns.searchsorted(self.wider)]
        return np.hstack([np.eye(len(own)), -np.linalg.solve(wider @ wider.T, wider @ own.T).T])
