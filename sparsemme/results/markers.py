"""Marker effects as a table, and applied to newly genotyped animals."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from sparsemme.errors import InputError, listing
from sparsemme.io.genotypes import read_calls
from sparsemme.relationships.labels import positions

if TYPE_CHECKING:
    from sparsemme.results.fit import Fit

LEAST_SHARED = 0.9  # of the fit's markers, which new genotypes must have


def _effects(fit: Fit, name: str) -> tuple[dict[str, Any], list[str]]:
    if name not in fit.uncertainty.markers:
        raise InputError(f"the term {name!r} has no genotypes")
    coefficients = fit.layout.terms[name].coefficients
    return fit.uncertainty.markers[name], coefficients if len(coefficients) > 1 else []


def marker_effects(fit: Fit, name: str) -> pd.DataFrame:
    found, columns = _effects(fit, name)
    index = pd.Index(found["markers"], name="marker")
    table = pd.DataFrame(found["effects"], index, columns or ["effect"], copy=True)
    return table.assign(
        allele=found["counted"], other_allele=found["other"], frequency=found["frequency"]
    )


def genomic_values(fit: Fit, name: str, genotypes: Any) -> pd.DataFrame:
    found, columns = _effects(fit, name)
    calls = read_calls(genotypes)
    markers = pd.Index(found["markers"])
    place = positions(markers, calls.markers)
    if (place >= 0).mean() < LEAST_SHARED:
        raise InputError(
            f"the genotypes lack {(place < 0).sum():,} of the fit's {len(markers):,} markers: "
            f"{listing(markers[place < 0])}"
        )
    shared = np.flatnonzero(place >= 0)
    old = np.array([found["counted"], found["other"]])[:, shared]
    new = np.array([calls.counted, calls.other])[:, place[shared]]

    flipped = ~_compatible(old, new)
    clash = flipped & ~_compatible(old, new[::-1])
    if clash.any():
        j = int(clash.argmax())
        raise InputError(
            f"marker {markers[shared[j]]!r} has the alleles {'/'.join(new[:, j])}, "
            f"and had {'/'.join(old[:, j])} in the fit"
        )
    frequency = found["frequency"][shared]
    frequency = np.where(flipped, 1 - frequency, frequency)
    effects = found["effects"][shared] * np.where(flipped, -1, 1)[:, None]
    centred = calls.centred(np.arange(len(calls.ids)), place[shared], frequency)
    values = found["mean"] + sum(z @ effects[span] for span, z in centred)
    return pd.DataFrame(values, calls.ids.rename("id"), columns or ["ebv"])


def _compatible(old: Any, new: Any) -> Any:
    """By marker, whether the new counted and other alleles can be the old; "" is unknown."""
    agree = (old == new) | (old == "") | (new == "")
    crossed = (old == new[::-1]) & (old != "")
    return agree.all(axis=0) & ~crossed.any(axis=0)
