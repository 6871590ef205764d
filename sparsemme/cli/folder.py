"""The folder of results, which never costs the user a file of their own."""

from __future__ import annotations

import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from sparsemme.cli.output import as_csv
from sparsemme.errors import InputError
from sparsemme.io.files import file_errors, replacing
from sparsemme.results.fit import Fit
from sparsemme.results.storage import FILE_NAME

MANIFEST = ".sparsemme.json"  # by name, the digests of the files that we wrote
CHECKPOINT = ".sparsemme-checkpoint.json"
ALWAYS = ("fixed_effects.csv", "variance_components.csv", "summary.txt", "report.html", FILE_NAME)


def _tables(fit: Fit, reliability: bool) -> Iterator[tuple[str, pd.DataFrame]]:
    yield "fixed_effects", fit.fixed_effects()
    yield "variance_components", fit.variance_components()
    taken: set[str] = set()
    for name in fit.layout.terms:
        stem = re.sub(r"[^\w.-]+", "_", name)[:80].strip("_")
        while stem.lower() in taken:
            stem += "_"
        taken.add(stem.lower())
        if name in fit.uncertainty.markers:
            yield f"marker_effects_{stem}", fit.marker_effects(name)
        if name in fit.estimates.related:
            yield f"breeding_values_{stem}", fit.breeding_values(name, reliability=reliability)
        else:
            se = reliability and fit.posterior.exact
            yield f"random_effects_{stem}", fit.random_effects(name, se=se)


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_manifest(path: Path) -> dict[str, list[str]]:
    if not path.exists():
        return {}
    try:
        listed = json.loads(path.read_text())
        return {Path(name).name: list(digests) for name, digests in listed.items()}
    except (ValueError, AttributeError, TypeError):
        raise InputError(f"{path} is damaged; choose another folder") from None


class Folder:
    """Where results go. A file is ours only while it is just as we wrote it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with file_errors("write to", path):
            path.mkdir(parents=True, exist_ok=True)
            self.known = _read_manifest(path / MANIFEST)
            self._check([*ALWAYS, *self.known])

    def _is_ours(self, name: str) -> bool:
        path = self.path / name
        regular = path.is_file() and not path.is_symlink()
        return regular and _digest(path) in self.known.get(name, ())

    def _check(self, names: list[str]) -> None:
        for name in dict.fromkeys(names):
            path = self.path / name
            if (path.exists() or path.is_symlink()) and not self._is_ours(name):
                raise InputError(
                    f"{path} was not written by sparsemme, or has been changed since, "
                    "so it is left alone; move it, or choose another folder"
                )

    def _record(self, known: dict[str, list[str]]) -> None:
        with replacing(self.path / MANIFEST) as scratch:
            scratch.write_text(json.dumps(known, indent=1))

    def write(self, fit: Fit, reliability: bool) -> None:
        """Everything is written aside first, and then takes the old files' places by renaming."""
        from sparsemme.cli.report import report

        with (
            file_errors("write to", self.path),
            tempfile.TemporaryDirectory(".part", ".", self.path) as scratch,
        ):
            aside = Path(scratch)
            for name, table in _tables(fit, reliability):
                as_csv(table.reset_index(allow_duplicates=True), aside / f"{name}.csv")
            (aside / "summary.txt").write_text(f"{fit}\n", "utf-8")
            (aside / "report.html").write_text(report(fit, reliability), "utf-8")
            fit.save(aside / FILE_NAME, reliability=reliability)
            new = {path.name: [_digest(path)] for path in aside.iterdir()}
            self._check(list(new))
            # Until the renaming is done, both the old and the new versions count as ours.
            both = {name: self.known.get(name, []) + new.get(name, []) for name in self.known | new}
            self._record(both)
            for name in new:
                (aside / name).replace(self.path / name)
            for name in filter(self._is_ours, self.known.keys() - new.keys()):
                (self.path / name).unlink()
            self._record(new)
