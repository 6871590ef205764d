"""The numerator relationship matrix A of a checked pedigree."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Floats, Ints, Sparse
from sparsemme.equations.prior import Prior
from sparsemme.errors import InputError, listing
from sparsemme.lazy import lazy
from sparsemme.linalg.machine import reserve, spans
from sparsemme.relationships import descent
from sparsemme.relationships.base import Relationship
from sparsemme.relationships.labels import as_labels, positions


@dataclass(repr=False, eq=False)
class Pedigree(Relationship):
    """Animals with parents first. Random unknown-parent groups are further levels, at the start.

    `parents` has places in `ids`, and `from_group` places in `groups`; both have -1 for none.
    """

    ids: pd.Index
    parents: Ints
    generation: Ints
    coefficients: Floats  # of inbreeding
    shares: tuple[float, float]  # of the genes that come from each parent
    groups: pd.Index
    from_group: Ints | None
    random_groups: bool
    counts: dict[str, int]  # what checking the pedigree found
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.genetic_multiple = 1.0 if self.shares[1] == 0.5 else 4.0

    @property
    def first_animal(self) -> int:
        """The place in `ids` that follows the random groups."""
        return len(self.groups) if self.random_groups else 0

    @lazy
    def mendelian(self) -> Floats:
        """D: the variance of each animal's own sampling."""
        inherited = np.append(1 + self.coefficients, 0.0)
        variance = 1 - sum(
            s**2 * inherited[self.parents[:, side]] for side, s in enumerate(self.shares)
        )
        return np.asarray(np.maximum(variance, 1e-12))  # long selfing leaves none, to rounding

    @lazy
    def links(self) -> Ints:
        """The parents, with random groups among them."""
        if self.from_group is None or not self.random_groups:
            return self.parents
        return np.where(self.from_group >= 0, self.from_group, self.parents)

    @lazy
    def prior(self) -> Prior:
        """A^-1 = (I - P)' D^-1 (I - P), and log|A| = sum of log D."""
        size = len(self)
        inverse = descent.inverse(self.links, self.shares, self.mendelian)
        return Prior(size, inverse, log_determinant=float(np.log(self.mendelian).sum()))

    @property
    def pedigree(self) -> Pedigree:
        return self

    @property
    def inverse(self) -> Sparse:
        """A^-1, in the order of `ids`."""
        return self.prior.sparse

    @property
    def log_determinant(self) -> float:
        return self.prior.log_determinant()

    @property
    def inbreeding(self) -> pd.Series:
        return pd.Series(self.coefficients, self.ids.rename("id"), name="inbreeding", copy=True)

    @lazy
    def diagonal(self) -> Floats:
        result = 1 + self.coefficients
        if self.random_groups:
            result[: len(self.groups)] = 0.0
            for low, high in spans(len(self.groups), 1 + len(self.groups) // 8):
                result += (self.colour(np.eye(len(self), high - low, -low)) ** 2).sum(axis=1)
        return result

    def times(self, x: Any) -> Floats:
        """A x, for x in the order of `ids`, without forming A."""
        if len(x) != len(self):
            raise InputError(f"x has {len(x):,} rows, and the pedigree {len(self):,}")
        result = np.array(x, float, order="C").reshape(len(self), -1)
        descent.pass_up(self.links, self.shares, result)
        result *= self.mendelian[:, None]
        descent.pass_down(self.links, self.shares, result)
        return result.reshape(np.shape(x))

    def colour(self, noise: Floats) -> Floats:
        result = np.ascontiguousarray(noise * np.sqrt(self.mendelian)[:, None])
        descent.pass_down(self.links, self.shares, result)
        return result

    def ancestry(self, members: Ints) -> tuple[Pedigree, Ints]:
        """The pedigree cut to some animals and their ancestors, and their places in it."""
        if np.asarray(members).dtype.kind not in "iu":
            raise InputError("members are positions; ids.get_indexer gives them from ids")
        reached = np.zeros((len(self), 1))
        reached[members] = 1.0
        descent.pass_up(self.links, (1.0, 1.0), reached)
        reached[: self.first_animal] = 1.0
        kept = np.flatnonzero(reached)
        place = np.full(len(self) + 1, -1, np.int32)
        place[kept] = np.arange(len(kept))
        cut = replace(
            self,
            ids=self.ids[kept],
            parents=place[self.parents[kept]],
            generation=self.generation[kept],
            coefficients=self.coefficients[kept],
            from_group=None if self.from_group is None else self.from_group[kept],
        )
        return cut, place[members]

    def block(self, rows: Ints, columns: Ints) -> Floats:
        """Some rows and columns of A, a few columns at a time over the ancestors alone."""
        reserve(8.0 * len(rows) * len(columns), f"{len(rows):,} by {len(columns):,} relationships")
        cut, places = self.ancestry(np.concatenate([rows, columns]))
        result = np.empty((len(columns), len(rows)))
        for low, high in spans(len(columns), 1 + len(columns) // 32):
            units = np.zeros((len(cut), high - low))
            units[places[len(rows) + low : len(rows) + high], np.arange(high - low)] = 1.0
            result[low:high] = cut.times(units)[places[: len(rows)]].T
        return result.T

    def matrix(self, ids: Any = None) -> pd.DataFrame:
        """The relationships among some animals, or among all."""
        labels = self.ids if ids is None else as_labels(ids)
        places = positions(labels, self.ids)
        if (places < 0).any():
            raise InputError(f"not in the pedigree: {listing(labels[places < 0])}")
        return pd.DataFrame(self.block(places, places), labels, labels)

    def fixed_groups(self) -> pd.DataFrame | None:
        if self.from_group is None or self.random_groups:
            return None
        what = f"the shares of {len(self.groups):,} fixed groups in {len(self):,} animals"
        reserve(32.0 * len(self) * len(self.groups), what, "random_groups=True needs no such table")
        genes = np.zeros((len(self), len(self.groups)))
        for side, share in enumerate(self.shares):
            rows = np.flatnonzero(self.from_group[:, side] >= 0)
            genes[rows, self.from_group[rows, side]] += share
        descent.pass_down(self.parents, self.shares, genes)
        return pd.DataFrame(genes, columns=self.groups, copy=False)

    def including(self, ids: Any) -> Pedigree:
        ids = as_labels(ids)

        def padded(array: Ints, value: int) -> Ints:
            more = np.full((len(ids), *array.shape[1:]), value, array.dtype)
            return np.concatenate([array, more])

        some = listing(ids, 3)
        note = f"{len(ids):,} animals not in the pedigree were added as founders: {some}."
        return replace(
            self,
            ids=self.ids.append(ids),
            parents=padded(self.parents, -1),
            generation=padded(self.generation, 0),
            coefficients=padded(self.coefficients, 0),
            from_group=None if self.from_group is None else padded(self.from_group, -1),
            notes=[*self.notes, note],
        )

    def report(self) -> pd.Series:
        """Counts, depth, completeness and inbreeding."""
        real = slice(self.first_animal, None)
        parents, coefficient = self.parents[real], self.coefficients[real]
        known = (parents >= 0).sum(axis=1)
        sires, dams = (np.bincount(p[p >= 0], minlength=len(self)) > 0 for p in self.parents.T)
        equivalents = ((self.parents >= 0) @ np.array(self.shares))[:, None].copy()
        descent.pass_down(self.parents, self.shares, equivalents)
        second = "dams" if self.shares[1] == 0.5 else "maternal grandsires"
        facts: dict[str, Any] = {
            "animals": len(known),
            "founders": int((known == 0).sum()),
            "one parent known": int((known == 1).sum()),
            "both parents known": int((known == 2).sum()),
            "sires": int(sires.sum()),
            second: int(dams.sum()),
            **self.counts,
            "unknown-parent groups": len(self.groups),
            "depth in generations": int(self.generation.max()),
            "completeness (mean equivalent generations)": float(equivalents[real].mean()),
            "inbred animals": int((coefficient > 0).sum()),
            "mean inbreeding": float(coefficient.mean()),
            "maximum inbreeding": float(coefficient.max()),
        }
        if second == "dams":
            both = sires & dams
            facts["selfed"] = int(((known == 2) & (parents[:, 0] == parents[:, 1])).sum())
            facts["used as both sire and dam"] = int(both.sum())
            if both.any():
                facts["which are"] = listing(self.ids[both])
        return pd.Series(facts, dtype=object, name="pedigree")

    def __repr__(self) -> str:
        styles = {int: ",", float: ".4f", str: ""}
        lines = [
            f"  {key:<44}{value:>12{styles[type(value)]}}" for key, value in self.report().items()
        ]
        return "\n".join(["Pedigree", *lines, *self.notes])
