"""Genotypes after quality control, with BLUPF90's default thresholds."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sparsemme.arrays import Floats, Ints
from sparsemme.errors import InputError, listing
from sparsemme.lazy import lazy
from sparsemme.relationships.calls import MISSING, Calls, blocks

ENOUGH_MARKERS = 100  # to tell anything about a pair of animals
SAMPLED = 4_000
ALIKE = 0.98  # the share of equal calls at which two samples are one animal's, or twins'


@dataclass(frozen=True, repr=False)
class Genotypes:
    """`rows` and `columns` are the animals and markers of `calls` that passed."""

    calls: Calls
    rows: Ints
    columns: Ints
    removed: pd.DataFrame  # a row for each animal or marker, with the reason

    @property
    def ids(self) -> pd.Index:
        return self.calls.ids[self.rows]

    @property
    def markers(self) -> pd.Index:
        return self.calls.markers[self.columns]

    @lazy
    def tallies(self) -> tuple[Ints, Ints, Ints]:
        """Missing calls by animal and by marker, and copies of the counted allele by marker."""
        by_animal, by_marker, copies = np.zeros(len(self.rows), int), [], []
        for span in blocks(len(self.rows), len(self.columns)):
            calls = self.calls.raw(self.rows, self.columns[span])
            missing = (calls == MISSING).view(np.uint8)
            by_animal += missing.sum(axis=1, dtype=np.int32)
            by_marker.append(missing.sum(axis=0, dtype=np.int32))
            copies.append(calls.sum(axis=0, dtype=np.int32) - MISSING * by_marker[-1])
        return by_animal, np.concatenate(by_marker), np.concatenate(copies)

    @property
    def frequencies(self) -> pd.Series:
        _, missing, copies = self.tallies
        return pd.Series(copies / np.maximum(2 * (len(self.rows) - missing), 1), self.markers)

    def without(self, kind: str, reasons: dict[str, Ints]) -> Genotypes:
        """Less the animals, or markers, that are flagged for some reason."""
        labels = self.ids if kind == "animal" else self.markers
        reason = np.select(list(reasons.values()), list(reasons), "")
        out = reason != ""
        if not out.any():
            return self
        more = pd.DataFrame({"kind": kind, "name": labels[out], "reason": reason[out]})
        removed = pd.concat([self.removed, more], ignore_index=True)
        if kind == "animal":
            return replace(self, rows=self.rows[~out], removed=removed)
        return replace(self, columns=self.columns[~out], removed=removed)

    def sample(self, rows: Ints) -> Ints:
        """Some of the animals' calls at markers spread over the genome."""
        return self.calls.raw(self.rows[rows], self.columns[:: 1 + len(self.columns) // SAMPLED])

    @lazy
    def duplicates(self) -> list[tuple[str, str]]:
        """Pairs with nearly the same calls. Those that agree on a band of markers are compared."""
        if len(self.columns) < ENOUGH_MARKERS / 2:
            return []
        calls, ids = self.sample(np.arange(len(self.rows))), self.ids
        found: set[tuple[int, int]] = set()
        random = np.random.default_rng(0)
        for _ in range(30):
            band = random.integers(calls.shape[1], size=40)
            keys = calls[:, band] @ random.integers(2**55, size=40)
            order = keys.argsort(kind="stable")
            same = np.flatnonzero(np.diff(keys[order]) == 0)
            one, two = calls[order[same]], calls[order[same + 1]]
            both = (one != MISSING) & (two != MISSING)
            same = same[((one == two) & both).sum(axis=1) >= ALIKE * both.sum(axis=1)]
            found.update(zip(order[same], order[same + 1], strict=True))
        return [(ids[i], ids[j]) for i, j in sorted(found)]

    def opposed(self, one: Ints, two: Ints) -> Floats:
        """The share of markers at which each pair has no allele in common."""
        shares = [np.zeros(0)]
        for span in blocks(SAMPLED, len(one)):
            a, b = self.sample(one[span]), self.sample(two[span])
            shares.append(((a ^ b == 2) & (a & 1 == 0)).mean(axis=1))
        return np.concatenate(shares)

    def report(self) -> list[str]:
        lines = [f"Genotypes of {len(self.rows):,} animals at {len(self.columns):,} markers."]
        for (kind, reason), own in self.removed.groupby(["kind", "reason"], sort=False):
            lines.append(f"Removed {len(own):,} {kind}s for {reason}: {listing(own['name'], 3)}.")
        if pairs := [" = ".join(pair) for pair in self.duplicates]:
            lines.append(f"Duplicates or twins, which are kept: {listing(pairs, 3)}.")
        return lines

    def __repr__(self) -> str:
        return "\n".join(self.report())


def quality_control(
    calls: Calls, min_frequency: float, call_rate: float, animal_call_rate: float
) -> Genotypes:
    thresholds = {
        "min_frequency": min_frequency,
        "call_rate": call_rate,
        "animal_call_rate": animal_call_rate,
    }
    for name, value in thresholds.items():
        if not 0 <= value <= 1:
            raise InputError(f"{name} must be between 0 and 1, not {value!r}")
    nothing = pd.DataFrame(columns=["kind", "name", "reason"], dtype=str)
    found = Genotypes(calls, np.arange(len(calls.ids)), np.arange(len(calls.markers)), nothing)
    called = 1 - found.tallies[0] / len(found.columns)
    too_few = called < animal_call_rate - 1e-12
    found = found.without("animal", {f"a call rate below {animal_call_rate:g}": too_few})
    if len(found.rows) == 0:
        raise InputError(
            f"no animal has a call rate of {animal_call_rate:g}; lower animal_call_rate"
        )
    called = 1 - found.tallies[1] / len(found.rows)
    p = found.frequencies.to_numpy()
    minor = np.minimum(p, 1 - p)
    reasons = {
        f"a call rate below {call_rate:g}": called < call_rate - 1e-12,
        f"a minor allele frequency below {min_frequency:g}": minor < min_frequency - 1e-12,
    }
    return found.without("marker", reasons)
