"""H^-1 = A^-1 + diag(0, tau G^-1 - omega A22^-1), for a pedigree with some genotyped animals."""

from __future__ import annotations

import zlib
from copy import copy
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Floats, Ints
from sparsemme.equations.prior import Prior
from sparsemme.errors import InputError, listing
from sparsemme.lazy import lazy
from sparsemme.linalg.blocks import dense_inverse
from sparsemme.linalg.factor import SparseCholesky
from sparsemme.linalg.machine import limits
from sparsemme.relationships.calls import blocks
from sparsemme.relationships.genomic import FORMED, Genomic, MarkerLink, check_share, inverse_of
from sparsemme.relationships.genotypes import ENOUGH_MARKERS, Genotypes
from sparsemme.relationships.labels import positions
from sparsemme.relationships.pedigree import Pedigree
from sparsemme.relationships.vanraden import Markers

MISMATCH = "the genotypes' ids must be mismatched with the pedigree's"


class Implicit(Prior):
    """H^-1 with A22^-1 = A^22 - A^21 (A^11)^-1 A^12, over the genotyped animals' ancestors."""

    implicit = True

    def __init__(
        self, pedigree: Pedigree, places: Ints, g: Prior, tau: float, omega: float
    ) -> None:
        super().__init__(len(pedigree), pedigree.inverse)
        self.places, self.g, self.tau, self.omega = places, g, tau, omega
        cut, genotyped = pedigree.ancestry(places)
        others = np.setdiff1d(np.arange(len(cut)), genotyped)
        self.own = cut.inverse[genotyped][:, genotyped]
        self.between = cut.inverse[genotyped][:, others]
        self._others = cut.inverse[others][:, others]

    @lazy
    def _cholesky(self) -> SparseCholesky:
        cholesky = SparseCholesky(self._others)
        cholesky.factorise()
        return cholesky

    def a22_inverse(self, x: Floats) -> Floats:
        result = self.own @ x
        if self.between.shape[1]:
            result -= self.between @ self._cholesky.factor.solve(x.T @ self.between).T
        return np.asarray(result)

    def change(self, x: Floats) -> Floats:
        """(tau G^-1 - omega A22^-1) x, for x with a row a genotyped animal."""
        return self.tau * self.g.times(x) - self.omega * self.a22_inverse(x)

    def add_rest(self, x: Floats, out: Floats) -> None:
        out[self.places] += self.change(x[self.places])

    def diagonal(self) -> Floats:
        """Near enough to precondition: A^11 is taken as its diagonal."""
        result = super().diagonal()
        a22 = self.own.diagonal() - self.between.power(2) @ (1 / self._others.diagonal())
        result[self.places] += self.tau * self.g.diagonal() - min(self.omega, 1.0) * a22
        return result


class SingleStep(Genomic):
    def __init__(
        self,
        pedigree: Pedigree,
        prior: Prior,
        notes: list[str],
        link: MarkerLink,
        agreement: pd.Series,
    ) -> None:
        super().__init__(pedigree.ids, prior, notes)
        self._pedigree, self.link, self.agreement = pedigree, link, agreement

    @property
    def pedigree(self) -> Pedigree:
        return self._pedigree

    @property
    def inbreeding(self) -> pd.Series:
        return self.pedigree.inbreeding

    def fixed_groups(self) -> pd.DataFrame | None:
        return self.pedigree.fixed_groups()

    def including(self, ids: pd.Index) -> SingleStep:
        pedigree, prior = self.pedigree.including(ids), copy(self.prior)
        prior.size, prior.sparse = len(pedigree), pedigree.inverse
        for cached in ("edges", "_factor"):
            vars(prior).pop(cached, None)
        notes = [*self.notes, pedigree.notes[-1]]
        return SingleStep(pedigree, prior, notes, self.link, self.agreement)

    def colour(self, noise: Floats) -> Floats:
        """A draw from A, moved by regression so that the genotyped animals have a draw from G."""
        if not isinstance(prior := self.prior, Implicit):
            return super().colour(noise)
        if (prior.tau, prior.omega) != (1, 1):
            raise InputError("variances cannot be estimated with APY unless tau and omega are 1")
        result = self.pedigree.colour(noise)
        random = np.random.default_rng(zlib.crc32(noise.tobytes()))
        more = random.choice([-1.0, 1.0], noise[prior.places].shape)
        change = np.zeros(noise.shape)
        change[prior.places] = prior.a22_inverse(prior.g.colour(more) - result[prior.places])
        return result + self.pedigree.times(change)


def single_step(
    pedigree: Pedigree,
    genotypes: Genotypes,
    *,
    blend: float = 0.05,
    tune: bool = True,
    tau: float = 1.0,
    omega: float = 1.0,
    frequencies: Any = None,
    core: Any = None,
    conflicts: float = 0.01,
    seed: int = 0,
) -> SingleStep:
    """The single-step relationship H.

    G becomes (1 - blend) G + blend A22; `tune` then gives it A22's mean diagonal and off-diagonal.
    conflicts: an animal loses its genotypes if it contradicts a parent's at this share of markers.
    frequencies, core: as for `genomic`.
    """
    check_share("blend", blend)
    if not isinstance(pedigree, Pedigree) or not isinstance(genotypes, Genotypes):
        raise InputError("single_step takes a sparsemme.pedigree and sparsemme.genotypes")
    if not (tau > 0 and 0 <= omega <= 1):
        raise InputError(f"tau must be positive and omega from 0 to 1, not {tau!r} and {omega!r}")
    with limits():
        pedigree = _with_genotyped(pedigree, genotypes)
        markers = Markers(_without_conflicts(pedigree, genotypes, conflicts), frequencies)
        places = positions(markers.genotypes.ids, pedigree.ids)
        core, rest = markers.split(core, seed)
        within = markers.relationships(core)
        a_within = pedigree.block(places[core], places[core])
        agreement = _agreement(within, a_within, len(markers.frequency))
        offset, scale = _tuning(markers, pedigree, places, blend) if tune else (0.0, 1.0)
        weight = scale * (1 - blend)
        diagonal = offset + weight * markers.summary[0] + scale * blend * pedigree.diagonal[places]
        between = markers.relationships(rest, core) if len(rest) else within[:0]
        for block in (within, between):
            block *= weight
            block += offset
        for span in blocks(len(core), len(core)):
            within[span] += scale * blend * a_within[span]
        if len(rest):
            for span in blocks(len(rest) // 4, len(core)):
                between[:, span] += scale * blend * pedigree.block(places[rest], places[core[span]])

        correlation, slope = agreement
        notes = [
            *pedigree.notes,
            *markers.genotypes.report(),
            f"Off the diagonal, G and A22 have correlation {correlation:.2f} "
            f"and slope {slope:.2f}.",
            f"G is {offset:.3f} + {scale:.3f} ({1 - blend:g} G + {blend:g} A22).",
        ]
        inner, g = inverse_of(markers, core, rest, within, between, diagonal, notes)
        del within
        if len(rest):
            prior = _with_apy(pedigree, places, g, tau, omega)
        else:
            prior = _in_full(pedigree, places, g, a_within, tau, omega)
    agreement = pd.concat([agreement, pd.Series({"offset": offset, "scale": scale})])
    link = MarkerLink(markers, core, places[core], inner, weight, offset)
    return SingleStep(pedigree, prior, notes, link, agreement)


def _with_apy(pedigree: Pedigree, places: Ints, g: Prior, tau: float, omega: float) -> Prior:
    implicit = Implicit(pedigree, places, g, tau, omega)
    if len(places) > FORMED:
        return implicit
    return Prior(len(pedigree), pedigree.inverse, implicit.change(np.eye(len(places))), places)


def _in_full(
    pedigree: Pedigree, places: Ints, g: Prior, a22: Floats, tau: float, omega: float
) -> Prior:
    """H^-1 with its genotyped block written out, in the storage of A22."""
    change, log_a22 = dense_inverse(np.ascontiguousarray(a22.T), overwrite=True)
    change *= -omega / tau
    change += g.dense
    change *= tau
    log_h = pedigree.log_determinant + g.log_determinant() - log_a22 if tau == omega == 1 else None
    return Prior(len(pedigree), pedigree.inverse, change, places, log_h)


def _with_genotyped(pedigree: Pedigree, genotypes: Genotypes) -> Pedigree:
    lost = positions(genotypes.ids, pedigree.ids) < 0
    if lost.all():
        some = listing(genotypes.ids[:3])
        raise InputError(f"no genotyped animal, such as {some}, is in the pedigree")
    return pedigree.including(genotypes.ids[lost]) if lost.any() else pedigree


def _without_conflicts(pedigree: Pedigree, genotypes: Genotypes, limit: float) -> Genotypes:
    if len(genotypes.columns) < ENOUGH_MARKERS:
        return genotypes
    places = positions(genotypes.ids, pedigree.ids)
    row = np.full(len(pedigree) + 1, -1)
    row[places] = np.arange(len(places))
    parents = row[pedigree.parents[places]][:, np.array(pedigree.shares) == 0.5]
    young, side = np.nonzero(parents >= 0)
    wrong = genotypes.opposed(young, parents[young, side]) > limit
    if len(wrong) >= 10 and wrong.mean() > 0.5:
        raise InputError(
            f"{wrong.sum():,} of {len(wrong):,} pairs of parent and offspring conflict: {MISMATCH}"
        )
    flagged = np.isin(np.arange(len(places)), young[wrong])
    return genotypes.without("animal", {"a conflict with a parent": flagged})


def _agreement(g: Floats, a: Floats, markers: int) -> pd.Series:
    """Where the ids match, G's regression on A22 is near 1 however weak their correlation."""
    step = 1 + len(g) // 2000
    pairs = np.triu_indices(len(g[::step]), 1)
    x, y = a[::step, ::step][pairs], g[::step, ::step][pairs]
    if len(x) < 3 or np.ptp(x) == 0 or np.ptp(y) == 0:
        return pd.Series({"correlation": np.nan, "slope": np.nan})
    correlation = np.corrcoef(x, y)[0, 1]
    slope = correlation * y.std() / x.std()
    error = y.std() / x.std() / len(x) ** 0.5
    if markers >= ENOUGH_MARKERS and len(g) >= 30 and slope < 0.25 and slope + 4 * error < 0.5:
        raise InputError(
            f"G and A22 have a correlation of {correlation:.2f}, and a slope of {slope:.2f} where "
            f"1 is expected: {MISMATCH}"
        )
    return pd.Series({"correlation": correlation, "slope": slope})


def _tuning(
    markers: Markers, pedigree: Pedigree, places: Ints, blend: float
) -> tuple[float, float]:
    """a and b that give a + b G A22's means, which need only each matrix's trace and sum."""
    size = len(places)
    genotyped = np.bincount(places, minlength=len(pedigree)).astype(float)
    a_sum = genotyped @ pedigree.times(genotyped)
    g_diagonal, g_sum = markers.summary
    a = np.array([pedigree.diagonal[places].mean(), a_sum / size**2])
    g = (1 - blend) * np.array([g_diagonal.mean(), g_sum / size**2]) + blend * a
    if not g[0] > g[1]:
        raise InputError("G cannot be tuned on so few distinct genotypes; give tune=False")
    scale = float((a[0] - a[1]) / (g[0] - g[1]))
    return float(a[0] - scale * g[0]), scale
