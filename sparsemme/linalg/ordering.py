"""Fill-reducing orders, spending on the order in proportion to what factoring will cost."""

from __future__ import annotations

import numpy as np

from sparsemme.arrays import Flags, Ints
from sparsemme.linalg.graph import Graph, Tree, eliminate, graph_of, group_by
from sparsemme.linalg.jit import kernel
from sparsemme.linalg.minimum_degree import minimum_degree

PEEL_DEGREE = 20  # eliminating a node with more neighbours is left to nested dissection
FLOPS_AN_EDGE = 4000  # dissecting costs about this much of one factorisation's work an edge
BITS_AN_EDGE = 60  # a larger square of bits costs more than dissecting does


def best_tree(graph: Graph, stage: Ints, last: Flags) -> Tree:
    """The cheapest of up to three orders, all ending with the nodes marked `last`.

    The first takes the stages in turn, each by degree: ideal for nested and for fully crossed
    factors. Where few nodes follow the first stage, the second orders them by minimum degree.
    The third, for pedigrees and sparsely linked factors, peels and then dissects.
    """
    order = np.lexsort((np.diff(graph.start), stage, last))
    best, edges = eliminate(graph, order), len(graph.neighbours) / 2
    costly = 1e8 + FLOPS_AN_EDGE * edges
    if best.flops < costly / 10 or (best.flops > costly and _fills(graph, best, stage)):
        return best
    leading, free = int(((stage == stage.min()) & ~last).sum()), int((~last).sum())
    if 0 < (free - leading) ** 2 < BITS_AN_EDGE * edges:
        order[leading:free] = minimum_degree(graph, order[:leading], order[leading:free])
        best = min(best, eliminate(graph, order), key=_flops)
    if best.flops < costly:
        return best
    return min(best, eliminate(graph, _peel_and_dissect(graph, last)), key=_flops)


def _flops(tree: Tree) -> float:
    return tree.flops


def with_dense_block(graph: Graph, tree: Tree, last: Ints) -> tuple[Graph, Tree]:
    """Move the nodes with a positive `last` to the end, in its order, and link them all.

    Edges from the first of them to the others are enough, since eliminating it fills the rest.
    """
    order = tree.order[np.argsort(last[tree.order], kind="stable")]
    block = order[last[order] > 0]
    heads = np.arange(len(order), dtype=np.int32).repeat(np.diff(graph.start))
    lower = heads > graph.neighbours
    heads = np.append(heads[lower], block)
    tails = np.append(graph.neighbours[lower], block[:1].repeat(len(block)))
    graph = graph_of(graph.widths, heads, tails)
    return graph, eliminate(graph, order)


def _fills(graph: Graph, tree: Tree, stage: Ints) -> bool:
    """Whether eliminating the first stage already links most of the other nodes to each other."""
    first = stage == stage.min()
    rest = np.flatnonzero(~first)
    if len(rest) == 0 or tree.below.max() > graph.widths[rest].sum():
        return False
    start, neighbours, _ = graph
    reach = []
    for node in rest[:: max(1, len(rest) // 15)]:
        near = neighbours[start[node] : start[node + 1]]
        seen = np.zeros(len(first), bool)
        for other in near[first[near]][:100]:
            seen[neighbours[start[other] : start[other + 1]]] = True
        reach.append(seen[rest].mean())
    return bool(np.median(reach) > 0.4)


def _peel_and_dissect(graph: Graph, last: Flags) -> Ints:
    """Independent nodes of low degree, round after round; METIS for the core; dense rows last."""
    import pymetis

    degree = np.diff(graph.start)
    dense = last | (degree > max(100, len(degree) / 5))
    nodes = np.arange(len(degree))
    start, neighbours, keep = _without(graph.start, graph.neighbours, dense, np.zeros_like(dense))
    nodes, order = nodes[keep], []
    while len(nodes):
        by_degree = group_by(np.minimum(np.diff(start), PEEL_DEGREE + 1), PEEL_DEGREE + 2)
        peeled = _independent(start, neighbours, by_degree[1][: by_degree[0][-2]])
        if peeled.sum() * 100 < len(nodes):
            break
        order.append(nodes[peeled])
        start, neighbours, keep = _without(start, neighbours, peeled, peeled)
        nodes = nodes[keep]
    if len(nodes):
        kind = pymetis.zero_copy_dtype()
        core = pymetis.CSRAdjacency(start.astype(kind), neighbours.astype(kind))
        weights = graph.widths[nodes].astype(kind)
        order.append(nodes[np.asarray(pymetis.nested_dissection(core, vweights=weights)[0])])
    return np.concatenate([*order, np.flatnonzero(dense & ~last), np.flatnonzero(last)])


@kernel
def _independent(start: Ints, neighbours: Ints, candidates: Ints) -> Flags:
    """Take each candidate in turn unless a neighbour was taken."""
    taken = np.zeros(len(start) - 1, np.bool_)
    for j in candidates:
        free = True
        for e in range(start[j], start[j + 1]):
            free = free and not taken[neighbours[e]]
        taken[j] = free
    return taken


def _without(start: Ints, neighbours: Ints, gone: Flags, joins: Flags) -> tuple[Ints, Ints, Flags]:
    """The graph less the nodes `gone`; the neighbours of one that `joins` become a clique."""
    room = len(neighbours) + int((np.diff(start)[joins] ** 2).sum())
    number = (np.cumsum(~gone) - 1).astype(np.int32)
    new_start, new = np.zeros(int((~gone).sum()) + 1, np.int64), np.empty(room + 1, np.int32)
    _contract(start, neighbours, gone, joins, number, new_start, new)
    return new_start, new[: new_start[-1]], ~gone


@kernel
def _contract(
    start: Ints, old: Ints, gone: Flags, joins: Flags, number: Ints, new_start: Ints, new: Ints
) -> None:
    seen, used = np.zeros(len(gone), np.int32), 0
    for j in range(len(gone)):
        if gone[j]:
            continue
        seen[j] = j + 1
        for e in range(start[j], start[j + 1]):
            via = old[e]
            low, high = (start[via], start[via + 1]) if joins[via] else (e, e + 1)
            for f in range(low, high):
                i = old[f]
                new[used] = number[i]
                used += (seen[i] != j + 1) & (not gone[i])
                seen[i] = j + 1
        new_start[number[j] + 1] = used
