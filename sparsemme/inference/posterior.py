"""The equations at the estimates, from which every error variance comes on demand."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.sparse

from sparsemme.arrays import Floats, Ints, Sparse
from sparsemme.covariance.base import COMPLEX_STEP
from sparsemme.estimation.hessian import hessian
from sparsemme.estimation.space import Face, Space
from sparsemme.inference import approximate
from sparsemme.inference.exposure import exposures
from sparsemme.inference.workspace import KeptSolver
from sparsemme.lazy import lazy
from sparsemme.linalg.dense import eigh, pseudo_inverse
from sparsemme.linalg.machine import in_parallel, limits, reserve, spans
from sparsemme.relationships.genomic import Genomic

FEW_SOLVES = 8
SOLVE_COST = 0.5  # of a solve, by entry of the factor, against inverting and factoring again
BATCH = 4_000_000  # entries of the right-hand sides that are solved for together


class Posterior(KeptSolver):
    """The errors of the effects, and of the variance parameters."""

    @lazy
    def _errors(self) -> dict[tuple[str, bool], Floats]:
        return {}

    def effect_errors(self, name: str, with_fixed: bool = True) -> Floats:
        """Each level's prediction error covariance; or conditional on the fixed effects."""
        if (name, with_fixed) not in self._errors:
            term, solution = list(self.model.bases).index(name), self.point.solution
            if self.exact or not with_fixed:
                with self.inverted(with_fixed) as system:
                    blocks = system.inverse_blocks(term)
            else:
                blocks = approximate.error_blocks(
                    self.problem.design,
                    self.problem.precision(solution.residual),
                    solution.roots,
                    term,
                    self.model.related.get(name),
                )
            root = self.model.bases[name] @ solution.roots[term] * solution.scale**0.5
            scaled = blocks * root**2 if len(root) == 1 else root @ blocks @ root.T
            self._errors[name, with_fixed] = scaled
        return self._errors[name, with_fixed]

    def relatives(self, name: str) -> tuple[Floats, Floats]:
        """The diagonal of a term's K, and its levels' inbreeding."""
        related = self.model.related[name]
        if not self.exact:  # as the approximation has it
            related = related.pedigree or related
        return related.diagonal, related.inbreeding.to_numpy()

    @lazy
    def fixed_errors(self) -> Floats:
        """The standard error of each kept fixed effect."""
        model, design = self.model, self.problem.design
        if not self.exact:
            return self._solved_fixed_errors()
        with self.inverted() as system:
            fixed_parts = range(len(design.priors), len(design.parts))
            blocks = [system.inverse_blocks(part) for part in fixed_parts]
        dense, errors = iter(blocks), []
        for basis, equations, unit in zip(
            model.fixed, model.fixed_equations, model.fixed_units, strict=True
        ):
            variance = np.zeros(len(basis.shift))
            if len(basis.dense):
                half = basis.transform @ next(dense)[0]
                variance[basis.dense] = (half * basis.transform).sum(axis=1)
            if len(basis.sparse):
                nodes = equations[len(basis.dense) :] - design.offsets[-2]
                variance[basis.sparse] = blocks[-1][nodes, 0, 0] * basis.scale**2
            errors.append(unit * np.sqrt(variance[basis.kept] * self.point.solution.scale))
        return np.concatenate(errors)

    def _solved_fixed_errors(self) -> Floats:
        """A solve for each, while that costs little beside the fit; else NaN."""
        kept = np.concatenate([np.isin(np.arange(len(b.shift)), b.kept) for b in self.model.fixed])
        if not 0 < kept.sum() <= FEW_SOLVES or self.problem.design.size > 500_000 or self._shared:
            return np.full(kept.sum(), np.nan)
        rows = scipy.sparse.eye_array(len(kept), format="csr")[kept]
        return np.sqrt(self.fixed_covariance(rows).diagonal())

    def sides(self, fixed: Sparse, random: dict[str, Sparse] | None = None) -> Sparse:
        """Linear functions of all columns of X, and of terms' effects, as functions of v."""
        model, design = self.model, self.problem.design
        fixed = scipy.sparse.csr_array(fixed)
        blocks = []
        for term, (name, basis) in enumerate(model.bases.items()):
            part, mine = design.parts[term], (random or {}).get(name)
            if mine is None:
                blocks.append(scipy.sparse.csr_array((fixed.shape[0], part.nodes * part.width)))
            else:
                root = basis @ self.point.solution.roots[term]
                blocks.append(_times_each_level(mine, root))
        pulled, first = [], 0
        for own, unit in zip(model.fixed, model.fixed_units, strict=True):
            last = first + len(own.shift)
            pulled.append(own.pull(fixed[:, first:last]) * unit)
            first = last
        if len(pulled) > 1:  # all traits' dense columns come before any sparse one
            order = np.concatenate(model.fixed_equations).argsort()
            pulled = [scipy.sparse.hstack(pulled, "csr")[:, order]]
        return scipy.sparse.hstack([*blocks, *pulled], "csr")

    def fixed_covariance(self, rows: Sparse) -> Floats:
        """The covariance of some linear functions of the fixed effects."""
        return self.covariance(self.sides(rows))

    def covariance(self, sides: Sparse) -> Floats:
        count, size = sides.shape
        reserve(16.0 * count * count, f"the covariance of {count:,} estimates")
        result = np.empty((count, count))
        with self.factored() as system:
            for low, high in spans(count, 1 + count * size // BATCH):
                result[:, low:high] = sides @ system.solve(sides[low:high].toarray()).T
        return np.asarray((result + result.T) * (self.point.solution.scale / 2))

    def prediction_variances(self, fixed: Sparse, random: dict[str, Sparse]) -> Floats:
        """The error variance of each of any number of linear functions of the effects."""
        count = fixed.shape[0]

        def sides(rows: slice | Ints) -> Sparse:
            return self.sides(fixed[rows], {name: own[rows] for name, own in random.items()})

        if not self.exact and count <= 1000:
            return np.asarray(self.covariance(self.sides(fixed, random)).diagonal().copy())
        self.require_factor()
        result = np.full(count, np.nan)
        with self.workspace() as criterion:
            factor = criterion.direct.factor

            def read(span: tuple[int, int]) -> None:
                result[slice(*span)] = factor.quadratics(sides(slice(*span)))

            solving = SOLVE_COST * count * len(factor.values)
            if solving > factor.cost or not self._at_estimates(criterion, "factor"):
                entries = fixed.nnz + sum(own.nnz for own in random.values())
                with self.inverted():
                    in_parallel(read, spans(count, 1 + 8 * entries // BATCH), entries)
            rest = np.flatnonzero(np.isnan(result))  # whose entries the selected inverse lacks
            unread = sides(rest)
            for low, high in spans(len(rest), 1 + len(rest) * unread.shape[1] // BATCH):
                with self.factored():
                    half = factor.half_solve(unread[low:high].toarray())
                result[rest[low:high]] = np.einsum("ij,ij->i", half, half)
        return np.asarray(np.maximum(result, 0.0) * self.point.solution.scale)

    @lazy
    def space(self) -> Space:
        return Space(self.problem.structures)

    @lazy
    def face(self) -> Face:
        return self.space.face(self.point)

    def parameter_covariance(self, hessian: Floats, tolerance: float = 1e-9) -> Floats:
        """The covariance of phi from a Hessian of the criterion, with the boundary held."""
        basis, used = self.face.basis, ~self.model.uninformed
        hessian = hessian * used * used[:, None]
        on_face = pseudo_inverse(basis.T @ hessian @ basis, tolerance)[0]
        return np.asarray(2 * basis @ on_face @ basis.T)

    @lazy
    def observed_information(self) -> Floats:
        self.require_factor()
        with self.workspace() as criterion:
            return hessian(criterion, self.space, self.point)

    @lazy
    def spread(self) -> Floats:
        """Rows whose outer products sum to the covariance of phi, by the average information."""
        return root_rows(self.parameter_covariance(self.point.information))

    @lazy
    def spreads(self) -> tuple[dict[str, Floats], dict[str, dict[str, float]]]:
        """Independent one-standard-error changes of the covariances, on a new first axis; and the
        standard errors of the structures' own parameters."""
        return self.changes_along(self.spread)

    def changes_along(self, rows: Floats) -> tuple[dict[str, Floats], dict[str, dict[str, float]]]:
        model = self.model
        steps = self.point.phi + 1j * COMPLEX_STEP * rows
        matrices = [model.describe(step) for step in steps]
        named = [model.named(step) for step in steps]
        changes = {}
        for name, own in model.labels().items():
            slopes = [matrix[name].imag / COMPLEX_STEP for matrix in matrices]
            changes[name] = np.reshape(slopes, (-1, len(own), len(own)))
        errors = {
            name: {
                key: math.hypot(*(n[name][key].imag / COMPLEX_STEP for n in named)) for key in own
            }
            for name, own in model.named(self.point.phi).items()
        }
        return changes, errors

    @lazy
    def markers(self) -> dict[str, dict[str, Any]]:
        """The marker effects of each genomic term."""
        model, x = self.model, self.point.solution.x
        with limits(self.control.threads):
            return {
                name: related.link.effects(self.problem.design.block(x, term) @ basis.T)
                for term, (name, basis) in enumerate(model.bases.items())
                if isinstance(related := model.related.get(name), Genomic)
            }

    @lazy
    def exposures(self) -> dict[str, Floats]:
        return exposures(self.model, self.point.solution.x)


def _times_each_level(rows: Sparse, matrix: Floats) -> Sparse:
    """rows (I (x) matrix)."""
    blocks = rows.tobsr((1, len(matrix)), copy=True)
    blocks.data = (blocks.data[:, 0] @ matrix)[:, None]
    return blocks.tocsr()


def root_rows(covariance: Floats) -> Floats:
    """Rows whose outer products sum to a covariance matrix."""
    scale = np.sqrt(np.abs(covariance.diagonal())) + 1e-150
    values, vectors = eigh(covariance / scale / scale[:, None])
    kept = values > 1e-13
    return np.asarray((vectors[:, kept] * np.sqrt(values[kept])).T * scale)
