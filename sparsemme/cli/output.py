"""A fit as JSON, and as a folder of files that never costs the user one of their own."""

from __future__ import annotations

import csv
import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.errors import InputError
from sparsemme.io.files import file_errors, replacing
from sparsemme.results.fit import Fit
from sparsemme.results.storage import FILE_NAME

MANIFEST = ".sparsemme.json"  # by name, the digests of the files that we wrote
CHECKPOINT = ".sparsemme-checkpoint.json"
LONG = 20_000  # rows, from which Arrow's faster writer repays loading it
ALWAYS = ("fixed_effects.csv", "variance_components.csv", "summary.txt", "report.html", FILE_NAME)


def as_json(fit: Fit) -> str:
    found = fit.estimates
    facts: dict[str, Any] = {
        key: getattr(found, key) for key in ("formula", "residual", "method", "solver", "dropped")
    }
    facts |= {
        key: getattr(fit, key)
        for key in (
            "nobs",
            "loglik",
            "aic",
            "bic",
            "converged",
            "singular",
            "evaluations",
            "aliased",
        )
    }
    facts["fixed_effects"] = fit.fixed_effects().to_dict("index")
    facts["variance_components"] = fit.variance_components().to_dict("index")
    facts["covariances"] = {
        name: table.to_dict("index") for name, table in fit.covariances().items()
    }
    facts["levels"] = {name: len(levels) for name, levels in fit.layout.levels.items()}
    facts["notes"] = [
        line for part in fit.summary().sections if part.title == "Notes" for line in part.lines
    ]
    return json.dumps(json.loads(json.dumps(facts), parse_constant=lambda _: None), indent=2)


def flat(table: pd.Series | pd.DataFrame) -> pd.DataFrame:
    table = pd.DataFrame(table)
    return table.set_axis(
        [":".join(c) if isinstance(c, tuple) else c for c in table.columns], axis=1
    )


def _inert(text: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if text.str.slice(0, 1).str.isalnum().all():
        return text
    risky = np.asarray(text.str.match(r"\s*[-=+@]|[\t\r]"), bool)
    return (
        text.where(~risky | text.str.fullmatch(r"[-+]?[\d.]+"), "'" + text) if risky.any() else text
    )


def as_csv(table: pd.DataFrame, path: Path | None = None) -> Any:
    """All text is quoted, so that no separator inside a label starts a cell."""
    table = table.set_axis(_inert(table.columns.astype(str)), axis=1)
    for j in (j for j, kind in enumerate(table.dtypes) if kind.kind == "O"):
        table.isetitem(j, _inert(table.iloc[:, j].astype(str)))
    if path is None or len(table) < LONG or find_spec("pyarrow") is None:
        return table.to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    import pyarrow as pa
    from pyarrow.csv import write_csv

    columns = [pa.array(column) for _, column in table.items()]
    spelt = pa.array(["False", "True"])
    columns = [spelt.take(c.cast("int8")) if c.type == pa.bool_() else c for c in columns]
    return write_csv(pa.table(columns, list(table.columns)), path)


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
            yield (
                f"random_effects_{stem}",
                fit.random_effects(name, se=reliability and fit.posterior.exact),
            )


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Folder:
    """Where results go. A file is ours only while it is just as we wrote it."""

    def __init__(self, path: Path) -> None:
        self.path, self.known = path, {}
        with file_errors("write to", path):
            path.mkdir(parents=True, exist_ok=True)
            if (path / MANIFEST).exists():
                try:
                    self.known = {
                        Path(n).name: list(d)
                        for n, d in json.loads((path / MANIFEST).read_text()).items()
                    }
                except (ValueError, AttributeError, TypeError):
                    raise InputError(
                        f"{path / MANIFEST} is damaged; choose another folder"
                    ) from None
            self._check([*ALWAYS, *self.known])

    def _is_ours(self, name: str) -> bool:
        path = self.path / name
        return (
            path.is_file() and not path.is_symlink() and _digest(path) in self.known.get(name, ())
        )

    def _check(self, names: list[str]) -> None:
        for name in dict.fromkeys(names):
            if ((path := self.path / name).exists() or path.is_symlink()) and not self._is_ours(
                name
            ):
                raise InputError(
                    f"{path} was not written by sparsemme, or has been changed since, so "
                    "it is left "
                    "alone; move it, or choose another folder"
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
            self._record(
                {name: self.known.get(name, []) + new.get(name, []) for name in self.known | new}
            )
            for name in new:
                (aside / name).replace(self.path / name)
            for name in filter(self._is_ours, self.known.keys() - new.keys()):
                (self.path / name).unlink()
            self._record(new)
