"""What a model asks of a relationship."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sparsemme.arrays import Floats
from sparsemme.equations.prior import Prior
from sparsemme.errors import InputError, listing
from sparsemme.lazy import lazy
from sparsemme.linalg.machine import limits

if TYPE_CHECKING:
    from sparsemme.relationships.pedigree import Pedigree


class Relationship:
    """A covariance K among labelled levels, known through its inverse.

    A subclass overrides whatever it can do without factoring that inverse.
    """

    #: How many times a term's variance the additive genetic variance is.
    genetic_multiple = 1.0

    def __init__(self, ids: pd.Index, prior: Prior, notes: list[str]) -> None:
        self.ids, self._prior, self.notes = ids, prior, notes

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return "\n".join([f"A relationship among {len(self):,} ids", *self.notes])

    @property
    def prior(self) -> Prior:
        """K^-1 and log|K|, in the order of `ids`."""
        return self._prior

    @lazy
    def diagonal(self) -> Floats:
        """The diagonal of K."""
        with limits():
            factor = self.prior.factor()
            factor.invert()
        return np.asarray(factor.values[factor.diagonal])

    @property
    def inbreeding(self) -> pd.Series:
        return pd.Series(self.diagonal - 1, self.ids.rename("id"), name="inbreeding")

    def times(self, x: Floats) -> Floats:
        """K x, for x with a row a level."""
        return self.prior.solve(x)

    def colour(self, noise: Floats) -> Floats:
        """Turn columns of independent standard normals into draws from N(0, K)."""
        return self.prior.colour(noise)

    @property
    def pedigree(self) -> Pedigree | None:
        """The pedigree of the same levels, if there is one."""
        return None

    def fixed_groups(self) -> pd.DataFrame | None:
        """Each level's share of genes from each fixed unknown-parent group."""
        return None

    def including(self, ids: pd.Index) -> Relationship:
        """This relationship with further levels, which it did not have, at the end."""
        raise InputError(
            f"{len(ids):,} ids of the records are not in the relationship: {listing(ids)}"
        )
