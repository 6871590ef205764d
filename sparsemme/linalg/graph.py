"""The graph of a sparse symmetric matrix, and the elimination tree of an order of its nodes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparsemme.arrays import Ints
from sparsemme.lazy import lazy
from sparsemme.linalg.jit import kernel


class Graph(NamedTuple):
    """Node j stands for widths[j] equations and has neighbours[start[j]:start[j + 1]]."""

    start: Ints  # int64
    neighbours: Ints  # int32, in any order, perhaps repeated
    widths: Ints  # int32


@dataclass(frozen=True)
class Tree:
    """An elimination tree. Step k eliminates node order[k]; the other arrays are by step."""

    order: Ints
    parent: Ints  # -1 at a root
    width: Ints
    below: Ints  # rows of the factor under the node's own equations

    @lazy
    def flops(self) -> float:
        return float(self.width @ (self.below + self.width / 2) ** 2)

    @lazy
    def entries(self) -> float:
        return float(self.width @ (self.below + self.width / 2))


def graph_of(widths: Ints, heads: Ints, tails: Ints) -> Graph:
    """The graph with an edge for each pair (heads[e], tails[e]) of different nodes."""
    both = np.concatenate([heads, tails], dtype=np.int32)
    start, neighbours = _adjacency(len(widths), both)
    return Graph(start, neighbours, widths.astype(np.int32))


@kernel
def _adjacency(nodes: int, ends: Ints) -> tuple[Ints, Ints]:
    edges = len(ends) // 2
    start = np.zeros(nodes + 2, np.int64)
    for e in range(edges):
        if ends[e] != ends[edges + e]:
            start[ends[e] + 2] += 1
            start[ends[edges + e] + 2] += 1
    for j in range(nodes):
        start[j + 2] += start[j + 1]
    neighbours = np.zeros(start[nodes + 1], np.int32)
    for e in range(edges):
        a, b = ends[e], ends[edges + e]
        if a != b:
            neighbours[start[a + 1]] = b
            neighbours[start[b + 1]] = a
            start[a + 1] += 1
            start[b + 1] += 1
    return start[:-1], neighbours


def group_by(keys: Ints, groups: int) -> tuple[Ints, Ints]:
    """A stable counting sort: members[start[g]:start[g + 1]] are the places where keys is g."""
    return _group_by(np.ascontiguousarray(keys, np.int32), int(groups))


@kernel
def _group_by(keys: Ints, groups: int) -> tuple[Ints, Ints]:
    start = np.zeros(groups + 2, np.int64)
    for e in range(len(keys)):
        start[keys[e] + 2] += 1
    for g in range(groups):
        start[g + 2] += start[g + 1]
    members = np.zeros(len(keys), np.int32)
    for e in range(len(keys)):
        members[start[keys[e] + 1]] = e
        start[keys[e] + 1] += 1
    return start[:-1], members


def inverse_permutation(order: Ints) -> Ints:
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order), dtype=np.int32)
    return rank


def eliminate(graph: Graph, order: Ints) -> Tree:
    """The tree and column counts of an order, in time near-linear in the edges, with no fill."""
    order = order.astype(np.int32)
    parent, step = _postordered_tree(graph, order, inverse_permutation(order))
    order = order[inverse_permutation(step)]
    width = graph.widths[order]
    below = _column_counts(graph, order, inverse_permutation(order), parent) - width
    return Tree(order, parent, width, below)


@kernel
def _postordered_tree(graph: Graph, order: Ints, rank: Ints) -> tuple[Ints, Ints]:
    """Liu's elimination tree, renumbered so that each subtree is a run of steps."""
    start, neighbours, n = graph.start, graph.neighbours, len(order)
    parent, ancestor = np.zeros(n, np.int32), np.zeros(n, np.int32)
    for k in range(n):
        parent[k] = ancestor[k] = n
        for e in range(start[order[k]], start[order[k] + 1]):
            j = rank[neighbours[e]]
            while j < k:
                above = ancestor[j]
                ancestor[j] = k
                if above == n:
                    parent[j] = k
                j = above
    size, step = np.zeros(n + 1, np.int32), np.zeros(n, np.int32)
    for k in range(n):
        size[k] += 1
        size[parent[k]] += size[k]
    renumbered = ancestor
    for k in range(n - 1, -1, -1):  # size[k] becomes the end of the steps left for k's children
        step[k] = size[parent[k]] - 1
        size[parent[k]] -= size[k]
        size[k] = step[k]
        renumbered[step[k]] = step[parent[k]] if parent[k] < n else -1
    return renumbered, step


@kernel
def _column_counts(graph: Graph, order: Ints, rank: Ints, parent: Ints) -> Ints:
    """Rows of each column, after Gilbert, Ng and Peyton.

    Row i fills the subtree spanned by its neighbours. Add its width at each of them, take it
    away where consecutive ones meet and above i, and sum over descendants.
    """
    start, neighbours, widths = graph
    n = len(order)
    count, previous, link = np.zeros(n, np.int64), np.zeros(n, np.int32), np.zeros(n, np.int32)
    for k in range(n):
        previous[k], link[k] = -1, k
    for k in range(n):
        node = order[k]
        for e in range(start[node], start[node + 1] + 1):
            other = neighbours[e] if e < start[node + 1] else node
            i = rank[other]
            if i >= k:
                count[k] += widths[other]
                meet = previous[i]
                if meet >= 0:
                    while link[meet] != meet:
                        link[meet] = link[link[meet]]
                        meet = link[meet]
                    count[meet] -= widths[other]
                previous[i] = k
        if parent[k] >= 0:
            count[parent[k]] += count[k] - widths[node]
            link[k] = parent[k]
    return count
