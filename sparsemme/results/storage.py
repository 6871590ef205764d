"""The saved fit: a zip file of one JSON document and NumPy arrays. docs/files.md has the format."""

from __future__ import annotations

import json
import zipfile
import zlib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy.sparse

import sparsemme
from sparsemme.arrays import Floats, Ints, Sparse
from sparsemme.errors import InputError, SparseMMEError
from sparsemme.io.files import FilePath, check_archive, file_errors, replacing
from sparsemme.model.coding import Variable
from sparsemme.model.formula import read_formulas
from sparsemme.model.layout import Layout
from sparsemme.results.estimates import Estimates

if TYPE_CHECKING:
    from sparsemme.results.fit import Fit

FORMAT = 1
DOCUMENT, FILE_NAME = "sparsemme.json", "fit.mme"
MOST_FIXED, MOST_EFFECTS = 300, 600  # for which the whole error covariance is stored


@dataclass
class Stored:
    """The error variances that were saved with a fit."""

    fixed_errors: Floats
    summary_df: Floats | None
    spreads: tuple[dict[str, Floats], dict[str, dict[str, float]]]
    exposures: dict[str, Floats]
    prediction: dict[str, Floats]
    conditional: dict[str, Floats]
    related: dict[str, tuple[Floats, Floats]]
    covered: list[str]  # the terms whose effects follow the fixed ones in `covariance`
    kept: Ints
    covariance: Floats | None
    markers: dict[str, dict[str, Any]]

    def effect_errors(self, name: str, with_fixed: bool = True) -> Floats:
        return _present((self.prediction if with_fixed else self.conditional).get(name))

    def relatives(self, name: str) -> tuple[Floats, Floats]:
        return self.related[name]

    def fixed_covariance(self, rows: Sparse) -> Floats:
        own, size = rows[:, self.kept], len(self.kept)
        return np.asarray(own @ (own @ _present(self.covariance)[:size, :size]).T)

    def prediction_variances(self, fixed: Sparse, random: dict[str, Sparse]) -> Floats:
        covariance = _present(self.covariance if random.keys() <= set(self.covered) else None)
        blocks = []
        for name in self.covered:
            shape = (fixed.shape[0], self.prediction[name][..., 0].size)
            blocks.append(random[name] if name in random else scipy.sparse.csr_array(shape))
        rows = scipy.sparse.hstack([fixed[:, self.kept], *blocks], "csr")
        pieces = (rows[low : low + 10_000] for low in range(0, rows.shape[0] + 1, 10_000))
        return np.concatenate([own.multiply(own @ covariance).sum(axis=1) for own in pieces])


def _present(array: Floats | None) -> Floats:
    if array is None:
        raise InputError(
            "the saved fit lacks these error variances. It holds those of predictions up to "
            f"{MOST_EFFECTS} effects in all, of population means (random=False, or --population) "
            f"up to {MOST_FIXED} fixed ones, and of random effects unless it was saved with "
            "reliability=False; for more, fit again in Python"
        )
    return array


def _gather(fit: Fit, reliability: bool) -> Stored:
    if isinstance(fit.uncertainty, Stored):
        return fit.uncertainty
    posterior, related = fit.posterior, fit.estimates.related
    terms = list(fit.layout.terms) if reliability else []
    effects = len(fit.kept) + sum(fit.estimates.effects[name].size for name in terms)
    covered = terms if effects <= MOST_EFFECTS else []
    fixed_errors = posterior.fixed_errors
    prediction = {n: posterior.effect_errors(n) for n in terms if posterior.exact or n in related}
    conditional = {n: posterior.effect_errors(n, False) for n in terms if posterior.exact}
    covariance = None
    if posterior.exact and len(fit.kept) <= MOST_FIXED:
        covariance = _joint_covariance(fit, covered)
    return Stored(
        fixed_errors=fixed_errors,
        summary_df=fit.summary_df,
        spreads=posterior.spreads,
        exposures=posterior.exposures,
        prediction=prediction,
        conditional=conditional,
        related={name: posterior.relatives(name) for name in related},
        covered=covered,
        kept=fit.kept,
        covariance=covariance,
        markers=posterior.markers,
    )


def _joint_covariance(fit: Fit, terms: list[str]) -> Floats:
    """Of the errors of the fixed effects, followed by those of these terms' effects."""
    sizes = {name: fit.estimates.effects[name].size for name in terms}
    first = len(fit.kept)
    count = first + sum(sizes.values())
    fixed = scipy.sparse.eye_array(count, first, format="csr") @ fit.unit_rows
    random = {}
    for name, size in sizes.items():
        random[name] = scipy.sparse.eye_array(count, size, k=-first, format="csr")
        first += size
    return fit.posterior.covariance(fit.posterior.sides(fixed, random))


def _members(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def save(fit: Fit, path: FilePath, reliability: bool) -> None:
    if Path(path).exists() and not _is_ours(path):
        raise InputError(f"{path} exists and is not a saved fit, so it is left alone")
    layout = fit.layout
    document = {
        "format": FORMAT,
        "written by": sparsemme.__version__,
        "estimates": _members(fit.estimates),
        "errors": _members(_gather(fit, reliability)),
        "learnt": layout.learnt,
        "variables": layout.variables,
        "levels": layout.levels,
        "groups": {
            name: [genes.to_numpy(), genes.columns] for name, genes in layout.groups.items()
        },
    }
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:

        def store(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return value.tolist()
            name = f"{len(archive.namelist())}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                np.save(member, value, allow_pickle=False)
            return {"array": name}

        archive.writestr(DOCUMENT, json.dumps(document, default=store), zipfile.ZIP_DEFLATED, 1)


def _is_ours(path: FilePath) -> bool:
    if not zipfile.is_zipfile(path):
        return Path(path).is_file() and Path(path).stat().st_size == 0
    with zipfile.ZipFile(path) as archive:
        return DOCUMENT in archive.namelist()


def read(path: FilePath) -> tuple[Layout, Estimates, Stored]:
    path = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    with file_errors("read", path), open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                check_archive(path, archive)
                return _unpack(archive, path)
        except SparseMMEError:
            raise
        except (
            zipfile.BadZipFile,
            zlib.error,
            LookupError,
            ValueError,
            TypeError,
            AttributeError,
            RuntimeError,
            MemoryError,
        ) as error:
            raise InputError(
                f"{path} is not a saved fit, or is truncated or damaged ({error})"
            ) from None


def _unpack(archive: zipfile.ZipFile, path: Path) -> tuple[Layout, Estimates, Stored]:
    def restore(value: dict[str, Any]) -> Any:
        if value.get("format", 0) != FORMAT and "written by" in value:
            raise InputError(
                f"{path} has format {value['format']}, from sparsemme {value['written by']}, which "
                f"is newer than this version's format {FORMAT}: upgrade sparsemme"
            )
        if list(value) != ["array"] or not isinstance(value["array"], str):
            return value
        with archive.open(value["array"]) as member:
            array = np.load(member, allow_pickle=False)
            member.read()  # to its end, where the checksum is tested
            return array

    found = json.loads(archive.read(DOCUMENT), object_hook=restore)
    estimates = Estimates(**found["estimates"])
    layout = Layout(
        read_formulas(estimates.formula),
        found["learnt"],
        [{text: Variable(*own) for text, own in trait.items()} for trait in found["variables"]],
        {name: pd.Index(labels, dtype=str) for name, labels in found["levels"].items()},
        {
            name: pd.DataFrame(genes, columns=labels)
            for name, (genes, labels) in found["groups"].items()
        },
    )
    return layout, estimates, Stored(**found["errors"])
