"""VanRaden's G = Z Z' / (2 sum p (1 - p)), its inverse, and its APY approximation."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import blas

from sparsemme.arrays import Floats, Ints
from sparsemme.control import Control
from sparsemme.equations.prior import Prior
from sparsemme.errors import InputError, listing
from sparsemme.lazy import lazy
from sparsemme.linalg.blocks import mirror_upper
from sparsemme.linalg.machine import reserve, wide
from sparsemme.relationships.calls import MISSING, blocks
from sparsemme.relationships.genotypes import Genotypes
from sparsemme.relationships.labels import as_labels, positions

APY_FROM = 20_000  # genotyped animals
CORE = 10_000


class Markers:
    """The centred genotypes Z."""

    def __init__(self, genotypes: Genotypes, frequencies: Any) -> None:
        if not isinstance(genotypes, Genotypes):
            raise InputError("genotypes must come from sparsemme.genotypes")
        if len(genotypes.columns) == 0:
            raise InputError("no marker is left: " + " ".join(genotypes.report()))
        self.genotypes = genotypes
        self.frequency = _frequencies(genotypes, frequencies)
        self.divisor = 2 * float(self.frequency @ (1 - self.frequency))
        if self.divisor == 0:
            raise InputError("no marker varies")

    def _blocks(self, rows: Ints | slice = slice(None)) -> Any:
        own = self.genotypes
        return own.calls.centred(own.rows[rows], own.columns, self.frequency)

    def transposed_times(self, x: Floats, rows: Ints) -> Floats:
        """Z' x over some animals."""
        return np.vstack([z.T @ x for _, z in self._blocks(rows)])

    @lazy
    def summary(self) -> tuple[Floats, float]:
        """The diagonal of G, and the sum of all its entries."""
        diagonal, total = np.zeros(len(self.genotypes.rows)), 0.0
        for _, z in self._blocks():
            diagonal += np.einsum("ij,ij->i", z, z)
            total += float((z.sum(axis=0) ** 2).sum())
        return diagonal / self.divisor, total / self.divisor

    def relationships(self, rows: Ints, columns: Ints | None = None) -> Floats:
        """A block of G. With no missing call it is summed exactly in single precision, twice as
        fast, from Y = Z + 1 f', whose entries are whole numbers."""
        own, centre = self.genotypes, np.round(2 * self.frequency)
        shift = 2 * self.frequency - centre
        sets = [rows] if columns is None else [rows, columns]
        shape = len(rows), len(sets[-1])
        what = f"{shape[0]:,} by {shape[1]:,} genomic relationships"
        reserve(12.0 * shape[0] * shape[1], what, "give a smaller core")
        kind = np.float64 if own.tallies[1].any() else np.float32
        table = (np.arange(4) - centre[:, None]).astype(kind)
        table[:, MISSING] = shift
        total = np.zeros(shape[::-1], kind, order="F")
        pulls = [np.zeros(len(s)) for s in sets]
        syrk, gemm = blas.get_blas_funcs(["syrk", "gemm"], dtype=kind)
        for span in blocks(max(shape), len(own.columns)):
            y = [own.calls.unpacked(own.rows[s], own.columns[span], table[span]) for s in sets]
            if columns is None:
                add = partial(syrk, 1.0, y[0].T, 1.0, total, trans=1, lower=1, overwrite_c=1)
            else:
                add = partial(gemm, 1.0, y[1].T, y[0].T, 1.0, total, trans_a=1, overwrite_c=1)
            total = wide(add, 1.0 * total.size * y[0].shape[1])
            for pull, block in zip(pulls, y, strict=True):
                pull += np.einsum("ij,j->i", block, shift[span])
        result = total.T.astype(float, copy=False)
        result = mirror_upper(result) if columns is None else result
        result -= pulls[0][:, None] - shift @ shift
        result -= pulls[-1]
        result /= self.divisor
        return np.asarray(result)

    def split(self, core: Any, seed: int) -> tuple[Ints, Ints]:
        """The core animals and the others. A random core does not depend on the rows' order."""
        ids = self.genotypes.ids
        if core is True or (core is None and len(ids) > APY_FROM):
            core = min(CORE, len(ids) // 2, max(len(self.frequency) // 4, 1))
        if core is None or core is False:
            return np.arange(len(ids)), np.arange(0)
        if isinstance(core, int | np.integer):
            random = np.random.default_rng(Control(seed=seed).seed)
            chosen = random.permutation(ids.argsort())[: max(core, 0)]
        else:
            labels = as_labels(np.atleast_1d(core if np.isscalar(core) else list(core)))
            chosen = positions(labels, ids)
            if (chosen < 0).any():
                raise InputError(f"core animals have no genotypes: {listing(labels[chosen < 0])}")
        if len(chosen) == 0:
            raise InputError("the core needs at least one animal")
        return np.unique(chosen), np.setdiff1d(np.arange(len(ids)), chosen)


def _frequencies(genotypes: Genotypes, given: Any) -> Floats:
    if given is None:
        return np.asarray(genotypes.frequencies)
    if isinstance(given, Mapping | pd.Series):
        given = pd.Series(given).rename(index=str).reindex(genotypes.markers)
    values = np.asarray(given, float)
    values = values[genotypes.columns] if values.shape == genotypes.calls.markers.shape else values
    if values.shape not in ((), genotypes.columns.shape):
        raise InputError(
            f"there are {values.size:,} frequencies for {len(genotypes.calls.markers):,} markers"
        )
    values = np.broadcast_to(values, genotypes.columns.shape)
    if (bad := ~((values >= 0) & (values <= 1))).any():
        raise InputError(f"no frequency from 0 to 1 is given for {listing(genotypes.markers[bad])}")
    return values


class Apy(Prior):
    """Each other animal is its regression P on the core, plus an independent part of variance m:
    G^-1 = diag(Gcc^-1, 0) + [-P I]' diag(1 / m) [-P I]."""

    implicit = True

    def __init__(
        self, inner: Prior, core: Ints, rest: Ints, between: Floats, diagonal: Floats
    ) -> None:
        """`between` is G[rest, core], and is overwritten."""
        super().__init__(len(core) + len(rest), dense=inner.dense, clique=core)
        self.inner, self.rest = inner, rest
        self.regression = between
        self.own = diagonal[rest]  # m
        for span in blocks(len(core), len(rest)):
            flops = 2.0 * between[span].size * len(core)
            found = wide(partial(np.matmul, between[span], inner.dense), flops)
            self.own[span] -= np.einsum("ij,ij->i", found, between[span])
            between[span] = found
        self.own = np.maximum(self.own, 1e-6 * diagonal.mean())

    def add_rest(self, x: Floats, out: Floats) -> None:
        super().add_rest(x, out)
        flops = 40.0 * self.regression.size
        apart = x[self.rest] - wide(lambda: self.regression @ x[self.clique], flops)
        apart /= self.own[:, None]
        out[self.rest] += apart
        out[self.clique] -= wide(lambda: apart.T @ self.regression, flops).T

    def diagonal(self) -> Floats:
        result = super().diagonal()
        result[self.rest] = 1 / self.own
        result[self.clique] += np.einsum(
            "ij,ij,i->j", self.regression, self.regression, 1 / self.own
        )
        return result

    def colour(self, noise: Floats) -> Floats:
        result = np.empty(noise.shape)
        result[self.clique] = self.inner.colour(noise[self.clique])
        result[self.rest] = self.regression @ result[self.clique]
        result[self.rest] += np.sqrt(self.own)[:, None] * noise[self.rest]
        return result
