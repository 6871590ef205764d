"""The relationship from genotypes alone, and what every genomic relationship knows of markers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsemme.arrays import Floats, Ints
from sparsemme.equations.prior import Prior
from sparsemme.errors import InputError
from sparsemme.linalg.machine import limits
from sparsemme.relationships.base import Relationship
from sparsemme.relationships.genotypes import Genotypes
from sparsemme.relationships.matrix import invert
from sparsemme.relationships.vanraden import Apy, Markers

FORMED = 3_000  # genotyped animals up to which an APY inverse is written out, to be factored


@dataclass(frozen=True)
class MarkerLink:
    """The core animals' covariance is offset + weight G + a part that markers do not explain."""

    markers: Markers
    core: Ints  # among the genotyped animals
    levels: Ints  # their places in the relationship
    inverse: Prior
    weight: float
    offset: float

    def effects(self, u: Floats) -> dict[str, Any]:
        """The markers' BLUPs from the animals', with what applying them to new animals needs."""
        own = self.markers.genotypes
        a = self.inverse.times(u[self.levels])
        sums = self.markers.transposed_times(a, self.core)
        return {
            "markers": list(own.markers),
            "counted": [own.calls.counted[j] for j in own.columns],
            "other": [own.calls.other[j] for j in own.columns],
            "frequency": np.array(self.markers.frequency),
            "effects": sums * self.weight / self.markers.divisor,
            "mean": self.offset * a.sum(axis=0),
        }


class Genomic(Relationship):
    link: MarkerLink


def check_share(name: str, value: float) -> None:
    if not (isinstance(value, int | float) and 0 <= value < 1):
        raise InputError(f"{name} must be at least 0 and less than 1, not {value!r}")


def inverse_of(
    markers: Markers,
    core: Ints,
    rest: Ints,
    within: Floats,
    between: Floats,
    diagonal: Floats,
    notes: list[str],
) -> tuple[Prior, Prior]:
    """The inverse for the core, and that for all the genotyped animals."""
    inner = invert(within, markers.genotypes.ids[core], "G")
    notes += inner.notes
    diagonal[core] = inner.diagonal
    if len(rest) == 0:
        return inner.prior, inner.prior
    notes.append(f"G is inverted by APY, with a core of {len(core):,} animals.")
    return inner.prior, Apy(inner.prior, core, rest, between, diagonal)


def genomic(
    genotypes: Genotypes,
    *,
    frequencies: Any = None,
    blend: float = 0.0,
    ridge: float = 0.0,
    core: Any = None,
    seed: int = 0,
) -> Genomic:
    """VanRaden's G, as (1 - blend) G + (blend + ridge) I. A singular one is made invertible.

    frequencies: of the counted alleles: one number, or one for each marker; by default observed.
    core: for APY, a number of animals, their ids or True; by default only above 20,000 animals.
    """
    check_share("blend", blend)
    check_share("ridge", ridge)
    with limits():
        markers = Markers(genotypes, frequencies)
        core, rest = markers.split(core, seed)
        notes = genotypes.report()
        within = markers.relationships(core)
        between = markers.relationships(rest, core) if len(rest) else within[:0]
        diagonal = (1 - blend) * (markers.summary[0] if len(rest) else within.diagonal())
        diagonal = diagonal + blend + ridge
        within *= 1 - blend
        between *= 1 - blend
        np.fill_diagonal(within, diagonal[core])
        inner, prior = inverse_of(markers, core, rest, within, between, diagonal, notes)
        if prior.implicit and prior.size <= FORMED:
            prior = Prior(prior.size, dense=prior.times(np.eye(prior.size)))
    result = Genomic(genotypes.ids, prior, notes)
    result.diagonal = diagonal
    result.link = MarkerLink(markers, core, core, inner, weight=1 - blend, offset=0.0)
    return result
