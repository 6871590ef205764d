"""The equations solved by a Cholesky factor that is updated in place."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass

import numpy as np

from sparsemme.arrays import Floats, Ints
from sparsemme.equations import columns as products
from sparsemme.equations.columns import Columns, Pattern
from sparsemme.equations.system import Design, System
from sparsemme.lazy import lazy
from sparsemme.linalg.factor import Factor
from sparsemme.linalg.graph import Graph, Tree, graph_of
from sparsemme.linalg.machine import in_parallel, spans
from sparsemme.linalg.ordering import with_dense_block

PINNED = 1e60  # a diagonal that holds an effect at zero, and so takes it out of the inverse
PIECE = 60_000  # entries

Piece = tuple[int, int, Floats, Ints]  # some of a pair: its parts, blocks and index


@dataclass
class Pair:
    """The blocks of M = W' R^-1 W between parts a and b, with axes (i, block, j)."""

    a: int
    b: int
    pattern: Pattern
    heads: Ints
    blocks: Floats
    index: Ints  # where each entry of `blocks` is stored in the factor

    def pieces(self) -> list[Piece]:
        """Runs of blocks that stay in the cache, and that threads can share evenly."""
        cuts = spans(len(self.heads), 1 + self.index.size // PIECE)
        return [(self.a, self.b, self.blocks[:, i:j], self.index[:, i:j]) for i, j in cuts]


class Sketch:
    """The pattern of the equations and its best order: all that a forecast needs."""

    def __init__(self, design: Design, precision: Columns | None, kind: type[Factor]) -> None:
        self.design, self.precision, self.kind = design, precision, kind
        parts, by_node = design.parts, design.by_node
        self.spreads, right = list[Pattern](), parts  # the pattern of R^-1 W, part by part
        if precision is not None:
            self.spreads = [products.pattern_of(precision, part) for part in parts]
            right = [
                Columns(*spread, part.values, part.nodes)
                for spread, part in zip(self.spreads, parts, strict=True)
            ]
        rank = sorted(range(len(parts)), key=lambda part: -parts[part].nodes)
        couples = [(a, b) for place, a in enumerate(rank) for b in rank[place:]]

        def pair(couple: tuple[int, int]) -> Pair:
            pattern = products.pattern_of(by_node[couple[0]], right[couple[1]])
            return Pair(*couple, pattern, pattern.heads(), np.empty(0), np.empty(0))

        self.pairs = in_parallel(pair, couples, design.rows)
        counts = [part.nodes for part in parts]
        self.first = np.cumsum([0, *counts], dtype=np.int32)
        self.stage = np.argsort(rank).repeat(counts)
        # Dense relationships go last but for the dense fixed columns.
        terms = len(design.priors)
        last = [2 * (part >= terms and count == 1) for part, count in enumerate(counts)]
        self.last = np.array(last, np.int8).repeat(counts)
        for prior, first in zip(design.priors, self.first, strict=False):
            self.last[first + prior.clique] = 1

    @lazy
    def graph(self) -> Graph:
        first, parts = self.first, self.design.parts
        heads = [pair.heads + first[pair.a] for pair in self.pairs]
        tails = [pair.pattern.tails + first[pair.b] for pair in self.pairs]
        for term, prior in enumerate(self.design.priors):
            heads.append(prior.edges[0] + first[term])
            tails.append(prior.edges[1] + first[term])
        widths = np.array([part.width for part in parts]).repeat(first[1:] - first[:-1])
        return graph_of(widths, np.concatenate(heads), np.concatenate(tails))

    @lazy
    def ordered(self) -> tuple[Graph, Tree]:
        tree = self.kind.order(self.graph, self.stage, self.last > 0)
        if 1 in self.last:
            return with_dense_block(self.graph, tree, self.last)
        return self.graph, tree


class Direct(System):
    """Forms M once for each R; an update then never touches the rows."""

    def __init__(self, sketch: Sketch) -> None:
        design = sketch.design
        super().__init__(design, sketch.precision)
        self.factor = sketch.kind(*sketch.ordered)
        self.name, self.cost = self.factor.name, self.factor.cost
        self.pairs, self._spreads, self._first = sketch.pairs, sketch.spreads, sketch.first

        def locate(pair: Pair) -> None:
            pair.index = self._locate(pair.a, pair.heads, pair.b, pair.pattern.tails)

        in_parallel(locate, self.pairs, design.rows)
        self._pieces: list[Piece] = []
        self._size = sum(pair.index.size for pair in self.pairs)
        self._add_priors = [
            prior.placed(self.factor, int(first), part.width)
            for prior, first, part in zip(design.priors, sketch.first, design.parts, strict=False)
        ]
        self._fixed_pivots = self.factor.diagonal[design.random_size :]
        self._right = design.parts

    def sibling(self, design: Design) -> Direct:
        """A second workspace on the same analysis, for a design with the same pattern."""
        other = copy(self)
        System.__init__(other, design, self.precision)
        other.factor, other.pairs = copy(self.factor), [copy(pair) for pair in self.pairs]
        other.factor.values = np.zeros(len(self.factor.values))
        other._right = design.parts
        return other

    def _locate(self, a: int, heads: Ints, b: int, tails: Ints) -> Ints:
        shape = self.design.parts[a].width, self.design.parts[b].width
        return self.factor.analysis.locate(heads + self._first[a], tails + self._first[b], shape)

    def formed_pairs(self) -> list[Pair]:
        """M_ab = W_a' (R^-1 W_b), where R^-1 W_b is again a set of columns."""
        if self._formed:
            return self.pairs
        design, precision = self.design, self.precision
        if precision is not None:
            self._right = [
                Columns(*spread, products.cross(precision, part, spread)[0], part.nodes)
                for spread, part in zip(self._spreads, design.parts, strict=True)
            ]
        self._pieces = []  # lets the old blocks go
        for pair in self.pairs:
            pair.blocks = products.cross(design.by_node[pair.a], self._right[pair.b], pair.pattern)
        self._pieces = [piece for pair in self.pairs for piece in pair.pieces()]
        self._formed = True
        if precision is None:  # M is final, and the copies by node are as large as the data
            vars(design).pop("by_node", None)
        return self.pairs

    def release(self) -> None:
        """Let go of what was as long as the rows, when only solves are to come."""
        self._right = self.design.parts

    def update(self, roots: list[Floats], pin_fixed: bool = False) -> None:
        self.roots, self.holds, values = roots, "nothing", self.factor.values
        transposed = [root.T for root in roots]

        def place(piece: Piece) -> None:
            a, b, blocks, index = piece
            values[index] = _on_right(_on_left(transposed, a, blocks), roots, b)

        self.factor.clear()
        self.formed_pairs()
        in_parallel(place, self._pieces, self._size)
        for add_prior in self._add_priors:
            add_prior(values)
        if pin_fixed:
            values[self._fixed_pivots] = PINNED
        self.factorisations += 1
        self.factor.factorise()
        self.holds = "random factor" if pin_fixed else "factor"

    def solve(self, sides: Floats) -> Floats:
        return self.factor.solve(sides)

    def quadratic(self, sides: Floats) -> Floats:
        half = self.factor.half_solve(sides)
        return np.asarray(half @ half.T)

    def add_cross_product(self, term: int, x: Floats, out: Floats) -> None:
        x = np.ascontiguousarray(x)

        def add(pair: Pair) -> None:
            flip = pair.b != term
            other = pair.b if flip else pair.a
            ka, count, _ = pair.blocks.shape
            qa = self.design.parts[pair.a].nodes
            if count != qa * self.design.parts[pair.b].nodes:
                offset, tails = self.design.offsets[other], pair.pattern.tails
                products.add_block_product(pair.blocks, pair.heads, tails, x, out, offset, flip)
                return
            full = pair.blocks.reshape(ka * qa, -1)  # every node meets every other
            mine = self.design.block(out, other)
            if flip:
                by_coefficient = x.reshape(-1, qa, ka).transpose(0, 2, 1).reshape(-1, ka * qa)
                mine += (by_coefficient @ full).reshape(mine.shape)
            else:
                mine += (x @ full.T).reshape(-1, ka, qa).transpose(0, 2, 1)

        in_parallel(add, [pair for pair in self.pairs if term in (pair.a, pair.b)], self._size)

    @lazy
    def _fixed_last(self) -> bool:
        size = self.design.random_size
        return bool((self.factor.column[size:] >= size).all())

    def log_determinant(self, restricted: bool) -> float:
        """log|C|, or that of its random block alone. Call it after the solves."""
        if not restricted and not self._fixed_last:
            self.update(self.roots, pin_fixed=True)
        return self.factor.log_determinant(slice(None if restricted else self.design.random_size))

    def invert(self, restricted: bool = True) -> None:
        """Replace the factor by the selected inverse of C, or of its random block."""
        self.holds = "nothing"
        if not restricted:
            self.factor.values[self._fixed_pivots] = PINNED**0.5
        self.factor.invert()
        self.holds = "inverse" if restricted else "random inverse"

    def inverse_blocks(self, part: int) -> Floats:
        """The inverse's diagonal block of each node of a part, with axes (node, i, j)."""
        nodes = np.arange(self.design.parts[part].nodes)
        return self.factor.values[self._locate(part, nodes, part, nodes).transpose(1, 0, 2)]

    def traces(self, restricted: bool, with_rows: bool) -> tuple[list[Floats], Floats | None]:
        """The derivatives of the log-determinant, which use up the factor.

        Half the derivative by a term's L is the sum over its levels of the diagonal blocks of
        M T C^-1. `with_rows` adds the derivative by each entry of R^-1.
        """
        self.invert(restricted)
        roots, terms = self.roots, len(self.roots)
        transposed = [root.T for root in roots]

        def share(piece: Piece) -> list[tuple[int, Floats]]:
            a, b, blocks, index = piece
            inverse, found = self.factor.values.take(index), []
            ka, _, kb = inverse.shape
            if a < terms:
                mine = _on_right(blocks, roots, b).reshape(ka, -1)
                found.append((a, mine @ inverse.reshape(ka, -1).T))
            if b < terms and b != a:
                mine = _on_left(transposed, a, blocks).reshape(-1, kb)
                found.append((b, mine.T @ inverse.reshape(-1, kb)))
            return found

        totals = [np.zeros(root.shape) for root in roots]
        for found in in_parallel(share, self._pieces, self._size):
            for term, matrix in found:
                totals[term] += matrix
        return totals, self._row_traces() if with_rows else None

    def _row_traces(self) -> Floats:
        """w_i' T C^-1 T' w_j on the pattern of R^-1, up to antisymmetry: M run backwards."""
        design, precision, roots = self.design, self.precision, self.roots
        assert precision is not None
        transposed = [root.T for root in roots]

        def through(b: int) -> Floats:
            right = self._right[b]
            pulled, result = np.zeros(right.values.shape), np.zeros(precision.values.shape)
            for pair in self.pairs:
                if pair.b == b:
                    inverse = self.factor.values.take(pair.index)
                    blocks = _on_right(_on_left(roots, pair.a, inverse), transposed, b)
                    blocks = blocks * (1.0 if pair.a == b else 2.0)
                    left = design.by_node[pair.a]
                    products.cross_adjoint(left, right, pair.pattern, blocks, pulled, False)
            spread = self._spreads[b]
            products.cross_adjoint(precision, design.parts[b], spread, pulled[None], result, True)
            return result[:, 0]

        return np.asarray(sum(in_parallel(through, range(len(design.parts)), len(precision.node))))


def _on_left(matrices: list[Floats], part: int, blocks: Floats) -> Floats:
    """Each block times its part's matrix on the left; fixed parts have none."""
    if part >= len(matrices):
        return blocks
    multiply = np.multiply if len(blocks) == 1 else np.matmul
    product: Floats = multiply(matrices[part], blocks.reshape(len(blocks), -1))
    return product.reshape(blocks.shape)


def _on_right(blocks: Floats, matrices: list[Floats], part: int) -> Floats:
    if part >= len(matrices):
        return blocks
    multiply = np.multiply if blocks.shape[2] == 1 else np.matmul
    product: Floats = multiply(blocks, matrices[part])
    return product
