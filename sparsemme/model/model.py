"""A built model: a problem, with the labels and units that it stands for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparsemme.arrays import Flags, Floats, Ints
from sparsemme.covariance.base import packing
from sparsemme.errors import unknown
from sparsemme.estimation.problem import Problem
from sparsemme.lazy import lazy
from sparsemme.model.catalogue import given_matrix
from sparsemme.model.data import Table
from sparsemme.model.fixed import FixedBasis
from sparsemme.model.layout import RESIDUAL, Layout
from sparsemme.model.random import to_basis
from sparsemme.model.residual import ResidualPlan
from sparsemme.model.rows import Stack
from sparsemme.model.specification import Specification
from sparsemme.relationships.base import Relationship


@dataclass
class Model:
    """A problem, and the way back from its basis to the user's rows, labels and units."""

    specification: Specification
    layout: Layout
    problem: Problem
    table: Table
    stack: Stack
    response: Floats  # by row of the problem, as given
    weights: Floats | None
    row_scale: Floats  # what each row was multiplied by
    fixed: list[FixedBasis]
    fixed_equations: list[Ints]  # by trait: where its dense and then its sparse columns are
    fixed_units: list[float]
    bases: dict[str, Floats]  # by term: u = A u~
    related: dict[str, Relationship]
    residual: ResidualPlan
    informed: dict[str, Flags]  # for unstructured matrices: the covariances that the data reach
    dropped: dict[str, int]  # rows left out, by cause
    notes: list[str] = field(default_factory=list)

    def describe(self, phi: Floats) -> dict[str, Floats]:
        """Each term's covariance matrix, and the residual's, in the user's units."""
        pairs = zip(self.bases.items(), self.problem.matrices(phi), strict=True)
        matrices = {
            name: basis @ matrix @ basis.T * self.informed.get(name, 1)
            for (name, basis), matrix in pairs
        }
        return matrices | {RESIDUAL: self.residual.describe(phi[self.problem.slices[-1]])}

    @lazy
    def uninformed(self) -> Flags:
        """The parameters that do not enter the likelihood."""
        flags = np.zeros(self.problem.slices[-1].stop, bool)
        for name, mine in zip(self.labels(), self.problem.slices, strict=True):
            if name in self.informed:
                flags[mine] = packing(len(self.informed[name])).pack(self.informed[name]) == 0
        return flags

    def named(self, phi: Floats) -> dict[str, dict[str, Any]]:
        """Each structure's own parameters, such as a correlation."""
        triples = zip(self.labels(), self.problem.structures, self.problem.slices, strict=True)
        return {name: structure.named(phi[mine]) for name, structure, mine in triples}

    def beta(self, x: Floats) -> list[Floats]:
        """Each trait's fixed effects, for every column of its X."""
        triples = zip(self.fixed, self.fixed_equations, self.fixed_units, strict=True)
        return [basis.coefficients(x[equations] * unit) for basis, equations, unit in triples]

    def labels(self) -> dict[str, list[str]]:
        terms = {name: term.coefficients for name, term in self.layout.terms.items()}
        return terms | {RESIDUAL: self.residual.labels}

    def start(self, given: Mapping[str, Any] | None, default: Floats | None = None) -> Floats:
        """The default start, with the user's matrices in their places."""
        phi = self.problem.start() if default is None else default
        labels = self.labels()
        for name, value in (given or {}).items():
            if name not in labels:
                raise unknown("term in start:", name, labels)
            place = list(labels).index(name)
            what = f"the start for {name!r}"
            matrix = given_matrix(value, labels[name], what, definite=name == RESIDUAL)
            if name == RESIDUAL:
                own = self.residual.nearest(matrix)
            else:
                own = self.problem.structures[place].nearest(to_basis(matrix, self.bases[name]))
            phi[self.problem.slices[place]] = own
        return phi
