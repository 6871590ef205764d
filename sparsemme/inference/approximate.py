"""Prediction error variances without a factor, after Tier and Meyer (2004).

Each level's own records give it a matrix of information. That then passes from offspring to
parents and back, never returning to where it came from, as if the pedigree had no loops.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from sparsemme.arrays import Floats, Ints
from sparsemme.equations.columns import Columns
from sparsemme.equations.matrix_free import node_blocks
from sparsemme.equations.system import Design
from sparsemme.linalg.dense import inverses
from sparsemme.linalg.graph import group_by
from sparsemme.linalg.machine import spans
from sparsemme.relationships.base import Relationship
from sparsemme.relationships.pedigree import Pedigree

SWEEPS = 2


def error_blocks(
    design: Design,
    precision: Columns | None,
    roots: list[Floats],
    term: int,
    related: Relationship | None,
) -> Floats:
    """Approximately, the diagonal blocks of C^-1 for one term."""
    own = _own_information(design, precision, roots, term)
    identity = np.eye(len(roots[term]))
    if related is not None and (pedigree := related.pedigree) is not None:
        return _through_pedigree(own, pedigree)
    return inverses(own + identity / (1.0 if related is None else related.diagonal[:, None, None]))


def _own_information(
    design: Design, precision: Columns | None, roots: list[Floats], term: int
) -> Floats:
    """Terms on the same levels, such as a permanent environment, are absorbed exactly. Any other
    effect takes from each row its leverage there: one over the size of a contemporary group."""
    own, twins = design.parts[term], [term]
    left = np.ones(design.rows)
    weight = np.ones(design.rows)
    if precision is not None:
        weight = precision.values[precision.node == precision.row_of_slot(), 0]
    for other, part in enumerate(design.parts):
        is_random = other < len(roots)
        if other == term:
            continue
        if is_random and _same_levels(own, part):
            twins.append(other)
            continue
        root = roots[other] if is_random else np.eye(part.width)
        blocks = root.T @ node_blocks(part, precision) @ root
        if is_random:
            blocks += np.eye(part.width)
        errors = root @ inverses(blocks) @ root.T
        rows = part.row_of_slot()
        for low, high in spans(len(rows), 1 + part.values.size * part.width // 2_000_000):
            values, mine = part.values[low:high], rows[low:high]
            leverage = np.einsum("si,sij,sj->s", values, errors[part.node[low:high]], values)
            np.multiply.at(left, mine, (1 - weight[mine] * leverage).clip(0))
    scale = np.sqrt(left)[own.row_of_slot(), None]
    values = np.hstack([design.parts[twin].values @ roots[twin] for twin in twins])
    values *= scale
    blocks = node_blocks(own._replace(values=values), precision)
    if len(twins) == 1:
        return blocks
    k = own.width
    of_twins = inverses(blocks[:, k:, k:] + np.eye(values.shape[1] - k))
    return np.asarray(blocks[:, :k, :k] - blocks[:, :k, k:] @ of_twins @ blocks[:, k:, :k])


def _same_levels(one: Columns, two: Columns) -> bool:
    if not np.array_equal(one.start, two.start):
        return False
    there, back = np.zeros(one.nodes, np.int32), np.zeros(two.nodes, np.int32)
    there[one.node], back[two.node] = two.node, one.node
    return np.array_equal(there[one.node], two.node) and np.array_equal(back[two.node], one.node)


def _batches(pedigree: Pedigree) -> list[Ints]:
    """Sets of levels of one generation, oldest first. Random groups come before the founders."""
    generation = pedigree.generation.copy()
    generation[pedigree.first_animal :] += 1
    start, members = group_by(generation, generation.max() + 1)
    return [
        members[first + low : first + high]
        for first, last in pairwise(start)
        for low, high in spans(last - first, 1 + (last - first) // 200_000)
    ]


def _through_pedigree(information: Floats, pedigree: Pedigree) -> Floats:
    size, k, _ = information.shape
    identity, shares, parents = np.eye(k), np.square(pedigree.shares), pedigree.links
    batches = _batches(pedigree)
    known = (parents >= 0)[:, :, None, None]
    # What each parent gives, without what this offspring told it; and what the offspring tells.
    given = known * pedigree.diagonal[parents][:, :, None, None] * identity
    told, from_ancestors = np.zeros(given.shape), np.empty(information.shape)
    sampling = pedigree.mendelian[:, None, None]
    inbred = 1 + pedigree.coefficients / (1 - pedigree.mendelian + 1e-12)  # the parents' covariance
    flat = information.reshape(-1)
    for _ in range(SWEEPS):
        for batch in reversed(batches):
            below = information[batch]
            for side in range(2):
                noise = sampling[batch] * identity + shares[1 - side] * given[batch, 1 - side]
                share = shares[side] * known[batch, side]
                message = share * inverses(identity + below @ noise) @ below
                parent = parents[batch, side, None].astype(np.int64) % size
                places = parent * k * k + np.arange(k * k)
                np.add.at(flat, places.ravel(), (message - told[batch, side]).ravel())
                told[batch, side] = message
        for batch in batches:
            mine = parents[batch]
            if known[batch].any():
                total = np.where(
                    known[batch], from_ancestors[mine] + information[mine] - told[batch], identity
                )
                given[batch] = known[batch] * inverses(total)
            passed = shares[0] * given[batch, 0] + shares[1] * given[batch, 1]
            from_ancestors[batch] = inverses(
                sampling[batch] * identity + inbred[batch, None, None] * passed
            )
    from_ancestors += information
    return inverses(from_ancestors)
