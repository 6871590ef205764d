"""Exact minimum degree for a graph that fills heavily, with each node's links as a row of bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparsemme.arrays import Ints
from sparsemme.linalg.graph import Graph
from sparsemme.linalg.jit import at, bit_count, helper, kernel

DENSE = 0.9  # once every node meets this share of the others, their order no longer matters


def minimum_degree(graph: Graph, gone: Ints, nodes: Ints) -> Ints:
    """An order for `nodes`, after each of `gone` has linked its neighbours among them."""
    place = np.full(len(graph.widths), -1, np.int64)
    place[nodes] = np.arange(len(nodes))
    bits = np.zeros((len(nodes) + 1, len(nodes) // 64 + 1), np.int64)
    _link(graph, np.concatenate([gone, nodes], dtype=np.int64), place, bits)
    return np.asarray(nodes[_steps(bits).argsort(kind="stable")])


@helper
def _join(row: Any, other: Any, words: int) -> None:
    for i in range(words):
        row[i] |= other[i]


@kernel
def _link(graph: Graph, nodes: Ints, place: Ints, bits: Ints) -> None:
    """A node with a place marks itself and its neighbours. Any other makes its neighbours a
    clique, by way of the spare last row."""
    start, neighbours, _ = graph
    words = bits.shape[1]
    for node in nodes:
        own = place[node]
        near = at(bits, words * (own if own >= 0 else len(bits) - 1))
        for e in range(start[node], start[node + 1] + 1):
            j = place[neighbours[e]] if e < start[node + 1] else own
            if j >= 0:
                near[j >> 6] |= 1 << (j & 63)
        if own < 0:
            for other in neighbours[start[node] : start[node + 1]]:
                if place[other] >= 0:
                    _join(at(bits, place[other] * words), near, words)
            for i in range(words):
                near[i] = 0


@kernel
def _steps(bits: Ints) -> Ints:
    """The step at which each node goes. Those of the dense end follow by their last degree."""
    n, words = len(bits) - 1, bits.shape[1]
    degree, step = np.zeros(n, np.int64), np.zeros(n, np.int64)
    for j in range(n):
        for i in range(words):
            degree[j] += bit_count(bits[j, i])
    for k in range(n):
        pivot = 0
        for j in range(n):
            pivot = j if degree[j] < degree[pivot] else pivot
        if degree[pivot] > DENSE * (n - k):
            break
        clique, own = at(bits, pivot * words), 1 << (pivot & 63)
        clique[pivot >> 6] ^= own
        step[pivot], degree[pivot] = k, 2 * n
        for j in range(n):
            if clique[j >> 6] >> (j & 63) & 1:
                row, count = at(bits, j * words), 0
                row[pivot >> 6] ^= own
                for i in range(words):
                    row[i] |= clique[i]
                    count += bit_count(row[i])
                degree[j] = count
    for j in range(n):
        step[j] += n + degree[j] if degree[j] <= n else 0
    return step
