"""Kernels on a pedigree. parents[i] are animal i's two parents, or -1 where unknown.

A = T D T', where T = (I - P)^-1 and row i of P has the share that i takes from each parent.
"""

from __future__ import annotations

from itertools import pairwise
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from sparsemme.arrays import Floats, Ints, Sparse, index_type
from sparsemme.linalg.graph import group_by
from sparsemme.linalg.jit import add_scaled, at, helper, kernel, prefetch
from sparsemme.linalg.machine import in_parallel, spans, thread_count

LANES = 16  # sires whose columns of A are computed together, over their joint ancestry
EVERY_LANE = (0,) * LANES
AHEAD = 12  # steps between asking for a place in memory and using it


@kernel
def generations(parents: Ints, generation: Ints, order: Ints) -> int:
    """Fill each animal's longest line of ancestors, and an order with parents first.

    Returns 0; or the length of a path, left in `order`, whose last animal is also earlier on it.
    """
    path, done = np.zeros(len(parents) + 1, np.int32), 0
    for animal in range(len(parents)):
        generation[animal] = -1  # not reached; -2 while on the path
    for animal in range(len(parents)):
        path[0], depth = animal, int(generation[animal] == -1)
        while depth:
            i, longest = path[depth - 1], 0
            generation[i] = -2
            for side in range(2):
                parent = parents[i, side]
                if parent >= 0 and longest >= 0:
                    longest = max(longest, generation[parent] + 1)
                    if generation[parent] < 0:
                        path[depth], longest = parent, -1
            if longest >= 0:
                generation[i], order[done] = longest, i
                done, depth = done + 1, depth - 1
            elif generation[path[depth]] == -2:
                for step in range(depth + 1):
                    order[step] = path[step]
                return depth + 1
            else:
                depth += 1
    return 0


@kernel
def pass_down(parents: Ints, shares: tuple[float, float], x: Floats) -> None:
    """x = T x: each animal adds its parents' shares. Parents come first."""
    for i in range(len(parents)):
        for side in range(2):
            if parents[i, side] >= 0:
                for c in range(x.shape[1]):
                    x[i, c] += shares[side] * x[parents[i, side], c]


@kernel
def pass_up(parents: Ints, shares: tuple[float, float], x: Floats) -> None:
    """x = T' x."""
    for i in range(len(parents) - 1, -1, -1):
        for side in range(2):
            if parents[i, side] >= 0:
                for c in range(x.shape[1]):
                    x[parents[i, side], c] += shares[side] * x[i, c]


def inverse(parents: Ints, shares: tuple[float, float], variance: Floats) -> Sparse:
    """Henderson's rules: each animal adds v v' / d, with v 1 at itself and -share at a parent."""
    size = len(parents)
    start = np.zeros(size + 2, index_type(7 * size))
    _count_entries(parents, start[2:])
    start.cumsum(out=start)
    columns, values = np.empty(start[-1], np.int32), np.empty(start[-1])
    _henderson(parents, shares, variance, start[1:], columns, values)
    matrix = scipy.sparse.csr_array((values, columns, start[:-1]), (size, size))
    matrix.sum_duplicates()
    return matrix


@kernel
def _count_entries(parents: Ints, counts: Ints) -> None:
    for i in range(len(parents)):
        counts[i] += 1
        for side in range(2):
            prefetch(at(counts, parents[min(i + 2 * AHEAD, len(parents) - 1), side]))
            if parents[i, side] >= 0:
                counts[i] += 1
                counts[parents[i, side]] += 1 + (parents[i, 1 - side] >= 0)


@kernel
def _henderson(
    parents: Ints,
    shares: tuple[float, float],
    variance: Floats,
    used: Ints,
    columns: Ints,
    values: Floats,
) -> None:
    """Youngest first. A row's last entry so far carries its diagonal, and moves on as it grows."""
    for i in range(len(parents)):
        values[used[i]] = 0.0
    for i in range(len(parents) - 1, -1, -1):
        diagonal = values[used[i]] + 1.0 / variance[i]
        for side in range(2):
            prefetch(at(used, parents[max(i - 2 * AHEAD, 0), side]))
            soon = used[parents[max(i - AHEAD, 0), side]]
            prefetch(at(columns, soon))
            prefetch(at(values, soon))
            parent, mate = parents[i, side], parents[i, 1 - side]
            if parent >= 0:
                weight, e = shares[side] / variance[i], used[parent]
                theirs = values[e] + shares[side] * weight
                columns[used[i]], values[used[i]] = parent, -weight
                columns[e], values[e] = i, -weight
                if mate >= 0:
                    e += 1
                    columns[e], values[e] = mate, shares[1 - side] * weight
                values[e + 1], used[parent] = theirs, e + 1
                used[i] += 1
        columns[used[i]], values[used[i]] = i, diagonal
        used[i] += 1


class Workspace(NamedTuple):
    """One thread's ancestry, numbered from 1. Pages are touched only as far as it reaches."""

    local: Ints  # for an unknown parent, then by animal: its number, or 0
    found: Ints  # by number: the animal, its generation and its parents' numbers
    order: Ints  # the numbers, with parents first
    tally: Ints  # by generation
    x: Floats  # by number and lane


def inbreeding(parents: Ints, shares: tuple[float, float], generation: Ints) -> Floats:
    """Colleau's indirect method, on each sire's and his mates' ancestors only (Sargolzaei).

    A sire's column of A needs only the inbreeding of earlier generations, so the sires of one
    generation are independent. Whichever sex has fewer parents plays the sire.
    """
    size = len(parents)
    used = np.zeros((2, size + 1), bool)
    used[0, parents[:, 0]] = used[1, parents[:, 1]] = True
    side = int(used[1].sum() < used[0].sum())
    both = np.flatnonzero((parents[:, 0] >= 0) & (parents[:, 1] >= 0)).astype(np.int32)
    sires = np.flatnonzero(used[side, :-1]).astype(np.int32)
    first, order = group_by(generation[sires], generation.max(initial=0) + 1)
    rank = np.empty(size, np.int32)
    rank[sires[order]] = np.arange(len(sires))
    start, members = group_by(rank.take(parents[:, side].take(both)), len(sires))
    young = both.take(members)
    families = sires[order], start, young, parents.take(young, axis=0)[:, 1 - side].copy()
    coefficient = np.zeros(size)
    workspaces = SimpleQueue[Workspace]()
    for _ in range(thread_count()):
        shapes = (size + 1, (size + 2, 4), size + 1, len(first))
        integers = [np.zeros(shape, np.int32) for shape in shapes]
        workspaces.put(Workspace._make([*integers, np.zeros((size + 1, LANES))]))

    def run(span: tuple[int, int]) -> None:
        own = workspaces.get()
        _inbreed(parents, shares, generation, families, coefficient, own, *span)
        workspaces.put(own)

    for level, (low, high) in enumerate(pairwise(first)):
        pieces = spans(high - low, min(1 + (high - low) // LANES, 8 * thread_count()))
        work = (high - low) * level * 200 + 10 * (start[high] - start[low])
        in_parallel(run, [(low + a, low + b) for a, b in pieces], work)
    return coefficient


@helper
def _number(animal: int, local: Any, found: Any, count: int) -> int:
    """Give an animal the next number, unless it has one or is unknown. Returns the last number.

    It has no branch, since none could be predicted.
    """
    new = (local[animal] == 0) & (animal >= 0)
    found[4 * count + 4] = animal
    local[animal] += new * (count + 1)
    return int(count + new)


@helper
def _add_ancestry(
    seeds: Ints, parents: Ints, generation: Ints, work: Workspace, before: int
) -> int:
    """Number some animals and their ancestors, and add them to the order by generation.

    The search is breadth first, so that memory is asked for long before it is needed.
    """
    local, found, tally = at(work.local, 1), at(work.found, 0), at(work.tally, 0)
    above, level_of, count, last = at(parents, 0), at(generation, 0), before, 0
    for e in range(len(seeds)):
        prefetch(at(local, seeds[min(e + AHEAD, len(seeds) - 1)]))
        count = _number(seeds[e], local, found, count)
    k = before
    while k < count:
        k += 1
        row, soon = at(found, 4 * k), found[4 * min(k + AHEAD, count)]
        later = found[4 * min(k + 2 * AHEAD, count)]
        prefetch(at(above, 2 * later))
        prefetch(at(level_of, later))
        for side in range(2):
            prefetch(at(local, above[2 * soon + side]))
            parent = above[2 * row[0] + side]
            count = _number(parent, local, found, count)
            row[2 + side] = local[parent]
        row[1], last = level_of[row[0]], max(last, level_of[row[0]])
        tally[row[1]] += 1
    place = before + 1
    for level in range(last + 1):
        tally[level], place = place, place + tally[level]
    for k in range(before + 1, count + 1):
        at(work.order, 0)[tally[found[4 * k + 1]]] = k
        tally[found[4 * k + 1]] += 1
    for level in range(last + 1):
        tally[level] = 0
    return count


@kernel
def _inbreed(
    parents: Ints,
    shares: tuple[float, float],
    generation: Ints,
    families: tuple[Ints, Ints, Ints, Ints],
    coefficient: Floats,
    work: Workspace,
    begin: int,
    end: int,
) -> None:
    """x = T D T' e for the sires begin..end. T' e is zero outside the sires' own ancestry."""
    sires, start, young, mates = families
    local, found, order, x = at(work.local, 1), work.found, work.order, work.x
    for low in range(begin, end, LANES):
        high = min(low + LANES, end)
        of_sires = _add_ancestry(sires[low:high], parents, generation, work, 0)
        theirs = mates[start[low] : start[high]]
        count = _add_ancestry(theirs, parents, generation, work, of_sires)
        flat = at(x, 0)
        for c in range((of_sires + 1) * LANES):
            flat[c] = 0.0
        for lane in range(high - low):
            x[local[sires[low + lane]], lane] = 1.0
        for step in range(of_sires, 0, -1):
            k, variance = order[step], 1.0
            own = at(x, k * LANES)
            for side in range(2):
                parent = found[k, 2 + side]
                if parent:
                    variance -= shares[side] ** 2 * (1.0 + coefficient[found[parent, 0]])
                    add_scaled(at(x, parent * LANES), shares[side], own, EVERY_LANE)
            for lane in range(LANES):
                own[lane] *= variance
        for step in range(1, count + 1):
            k = order[step]
            own = at(x, k * LANES)
            if k > of_sires:
                for lane in range(LANES):
                    own[lane] = 0.0
            add_scaled(own, shares[0], at(x, found[k, 2] * LANES), EVERY_LANE)
            add_scaled(own, shares[1], at(x, found[k, 3] * LANES), EVERY_LANE)
        for lane in range(high - low):
            for e in range(start[low + lane], start[low + lane + 1]):
                coefficient[young[e]] = 2.0 * shares[0] * shares[1] * x[local[mates[e]], lane]
        for k in range(1, count + 1):
            local[found[k, 0]] = 0
