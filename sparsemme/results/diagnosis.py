"""What a user should be told of an optimum: the boundary, and what the data cannot determine."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from sparsemme.arrays import Flags
from sparsemme.errors import InputError, listing
from sparsemme.estimation.space import SINGULAR
from sparsemme.inference.posterior import Posterior
from sparsemme.linalg.dense import eigh, pseudo_inverse
from sparsemme.model.layout import RESIDUAL
from sparsemme.model.model import Model
from sparsemme.relationships.base import Relationship
from sparsemme.relationships.genomic import Genomic


def genetic_multiple(name: str, relationship: Relationship | None = None) -> float:
    """The genetic variance as a multiple of a term's own."""
    return 4.0 if name.lower() == "sire" else (relationship or Relationship).genetic_multiple


def boundary(posterior: Posterior) -> list[str]:
    """The terms whose covariance is singular."""
    problem, point = posterior.problem, posterior.point
    reach = (posterior.face.basis**2).sum(axis=1)
    names = posterior.model.labels()
    found = []
    for name, structure, mine in zip(names, problem.structures, problem.slices, strict=True):
        singular = bool((reach[mine] < 1 - 1e-9).any())
        if name != RESIDUAL and not structure.linear and not singular:
            eigenvalues, _ = eigh(structure.matrix(point.phi[mine]))
            singular = eigenvalues[0] < SINGULAR * point.solution.scale
        if singular:
            found.append(name)
    return found


def notes(posterior: Posterior) -> list[str]:
    model = posterior.model
    return [
        *model.notes,
        *_relationships(posterior),
        *_group_bases(model),
        *_uninformed(model),
        *_identification(posterior),
    ]


def _relationships(posterior: Posterior) -> Iterator[str]:
    for name, relationship in posterior.model.related.items():
        if genetic_multiple(name, relationship) > 1:
            yield f"{name!r} is taken as a sire effect: heritability is four times its share."
        if not posterior.exact and isinstance(relationship, Genomic):
            yield f"The approximate reliabilities of {name!r} take no information from genotypes."


def _group_bases(model: Model) -> Iterator[str]:
    """Say what breeding values with fixed groups are relative to."""
    for name, genes in model.layout.groups.items():
        kept = [np.isin(np.arange(len(basis.shift)), basis.kept) for basis in model.fixed]
        zero = genes.columns[~model.layout.group_effects(name, kept).all(axis=1)]
        base = f"group {listing(zero)}" if len(zero) else "unknown parents in no group"
        yield (
            f"Breeding values of {name!r} include its fixed groups, on the base of {base} at zero."
        )


def _uninformed(model: Model) -> Iterator[str]:
    masks = dict(model.informed)
    if model.residual.structure.linear:
        masks[RESIDUAL] = model.residual.informed
    residual = model.specification.residual_term
    for name, informed in masks.items():
        if informed.all() or name in model.specification.variances:
            continue
        labels = model.labels()[name]
        pairs = [(labels[i], labels[j]) for i, j in np.argwhere(np.triu(~informed))]
        if name == RESIDUAL and residual and residual.choice.split:  # classes never covary
            pairs = [(a, b) for a, b in pairs if a.split(":")[0] == b.split(":")[0]]
        if pairs:
            names = listing(f"{a} with {b}" for a, b in pairs)
            yield f"The data cannot inform the {name} covariance of {names}: held at zero."


def _identification(posterior: Posterior) -> Iterator[str]:
    """Say which covariances the likelihood cannot separate."""
    if not posterior.exact:
        return
    problem, model = posterior.problem, posterior.model
    design, names = problem.design, list(model.labels())
    flat = _flat_parameters(posterior)
    terms = [name for name, mine in zip(names, problem.slices, strict=True) if flat[mine].any()]
    if RESIDUAL in terms and problem.units is None:
        for name, part in zip(names[:-1], design.parts, strict=False):
            effects = part.nodes * part.width
            if name in terms and name not in model.related and effects >= design.rows:
                raise InputError(
                    f"the term {name!r} has {effects:,} effects for {design.rows:,} rows, "
                    "and cannot be told from the residual"
                )
    if terms:
        listed = listing(terms)
        yield f"The data do not identify every variance of {listed}: other values fit as well."


def _flat_parameters(posterior: Posterior) -> Flags:
    """Those that the likelihood ignores, or that lie in the null space of the information."""
    problem, point, space = posterior.problem, posterior.point, posterior.space
    trace, data = np.abs(point.trace), np.abs(point.data)
    diagonal = np.abs(point.information.diagonal())
    informed = trace + data + diagonal > 1e-8
    usable = informed & ~space.interval & ~posterior.model.uninformed
    usable &= data > 1e-3 * trace * space.variance
    terms = zip(problem.structures[:-1], problem.design.parts, problem.slices, strict=False)
    for structure, part, mine in terms:
        # With few levels the average information is singular though the expected one is not.
        if len(structure.constraints) < structure.parameters and part.nodes < 2 * part.width:
            usable[mine] = False
    null = pseudo_inverse(point.information[usable][:, usable], 1e-11)[1]
    flat: Flags = ~informed & space.variance
    if null.size:
        flat[usable] = (np.abs(null.T) * np.sqrt(diagonal[usable]) > 1e-4).any(axis=0)
    return flat
