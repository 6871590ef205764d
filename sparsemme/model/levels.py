"""The levels of each random term: those of the records, or those of its relationship."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sparsemme.arrays import Ints
from sparsemme.errors import InputError, listing, unknown
from sparsemme.linalg.machine import in_parallel
from sparsemme.model.functions import Evaluator
from sparsemme.model.layout import Layout, Term, grouping
from sparsemme.model.rows import Stack
from sparsemme.model.specification import Specification
from sparsemme.relationships.base import Relationship
from sparsemme.relationships.labels import Categories, means_unknown, positions


@dataclass(frozen=True)
class Levels:
    labels: pd.Index
    nodes: dict[int, list[Ints]]  # by trait and member: the level of each row, or -1 for none
    relationship: Relationship | None


def find_levels(
    specification: Specification, layout: Layout, evaluator: Evaluator, stack: Stack
) -> dict[str, Levels]:
    related, terms = specification.related, layout.terms
    if strays := related.keys() - {*terms, *(term.spec.group for term in terms.values())}:
        raise unknown("grouping in related:", strays.pop(), terms)
    chosen = {name: related.get(name, related.get(term.spec.group)) for name, term in terms.items()}
    # A column of animals may spell "unknown", which is then no level, in any term that uses it.
    animals = {
        member
        for name, term in terms.items()
        if chosen[name] is not None or len(term.spec.members) > 1
        for member in term.spec.members
    }

    def find(name: str) -> Levels:
        term, relationship = terms[name], chosen[name]
        factors = []
        for share in term.shares:
            for member in share.spec.members:
                factors.append(grouping(evaluator, member).take(stack.rows[share.trait]))
                if relationship is None and member in animals:
                    factors[-1] = _known(factors[-1])
        if relationship is not None:
            relationship, nodes = _related(term, factors, relationship)
            labels = relationship.ids
        else:
            labels, nodes = _common_levels(factors)
            if related and (suspects := labels[means_unknown(labels)]).size:
                evaluator.table.notes.append(
                    f"{name!r} has a level {suspects[0]!r}, which is fitted like any other. "
                    "If it means unknown, leave it empty or use the column in joint()."
                )
        by_trait = {
            share.trait: [nodes.pop(0) for _ in share.spec.members] for share in term.shares
        }
        return Levels(labels, by_trait, relationship)

    return dict(zip(terms, in_parallel(find, terms, stack.size), strict=True))


def _known(factor: Categories) -> Categories:
    codes = np.where(means_unknown(factor.levels), -1, np.arange(len(factor.levels)))
    return Categories(factor.recode(codes), factor.levels, factor.in_order, factor.declared)


def _common_levels(
    factors: Sequence[Categories], in_order: bool = True
) -> tuple[pd.Index, list[Ints]]:
    """The levels that occur in any of the factors, and each factor's codes among them."""
    if any(factor.levels is not factors[0].levels for factor in factors):
        levels = factors[0].levels.append([factor.levels for factor in factors[1:]]).unique()
        factors = [Categories(factor.codes_in(levels), levels, False, False) for factor in factors]
    first = factors[0]
    codes = first.codes if len(factors) == 1 else np.concatenate([own.codes for own in factors])
    joined = replace(first, codes=codes, in_order=first.in_order or not in_order).used()
    ends = np.cumsum([0, *(len(factor.codes) for factor in factors)])
    return joined.levels, [joined.codes[ends[i] : ends[i + 1]] for i in range(len(factors))]


def _related(
    term: Term, factors: list[Categories], relationship: Relationship
) -> tuple[Relationship, list[Ints]]:
    labels, nodes = _common_levels(factors, in_order=False)
    place = positions(labels, relationship.ids)
    if (place < 0).all():
        raise InputError(
            f"none of the {len(labels):,} ids of {term.spec.group!r} is in its relationship: the "
            f"records have {listing(labels[:3])}, and it has {listing(relationship.ids[:3])}"
        )
    lost = np.flatnonzero(place < 0)
    groups = relationship.pedigree.groups if relationship.pedigree else []
    lost = lost[~means_unknown(labels[lost]) & ~labels[lost].isin(groups)]
    if len(lost):
        place[lost] = len(relationship) + np.arange(len(lost))
        relationship = relationship.including(labels[lost])
    return relationship, [Categories(n, labels).recode(place) for n in nodes]
