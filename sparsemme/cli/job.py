"""Carries out the settings of a model file, or of the `fit` command, through the public API."""

from __future__ import annotations

import sys
import time
import traceback
from dataclasses import fields
from pathlib import Path
from typing import Any

import sparsemme as mme
from sparsemme.cli.folder import CHECKPOINT, Folder
from sparsemme.errors import InputError
from sparsemme.linalg import team
from sparsemme.linalg.machine import limits, thread_count
from sparsemme.model.formula import read_formulas
from sparsemme.relationships.base import Relationship
from sparsemme.results.fit import Fit
from sparsemme.results.storage import FILE_NAME

FILE_KEYS = [field.name for field in fields(mme.File)]


def run(settings: dict[str, Any]) -> Fit | None:
    """Under mpiexec every rank takes part, and only the first has a result."""
    ranks = team.launched()
    token = team.current.set(ranks)
    try:
        return _run(dict(settings), ranks)
    except BaseException as error:
        if ranks.size > 1:
            told = error if isinstance(error, mme.SparseMMEError) else traceback.format_exc()
            print(f"Error on rank {ranks.rank}: {told}", file=sys.stderr, flush=True)
            time.sleep(0.2)  # for the launcher to pass the message on
            ranks.abort(2 if isinstance(error, InputError) else 4)
        raise
    finally:
        team.current.reset(token)


def _run(settings: dict[str, Any], ranks: team.Team) -> Fit | None:
    read_formulas(settings["formula"])  # so that a slip in it is found before any file is read
    reliability = settings.pop("reliability", True)
    out = settings.pop("out", None)
    leads = ranks.rank == 0
    folder = Folder(Path(out)) if out is not None and leads else None
    control = _control(settings.pop("control", {}), out, ranks)
    with limits(control.threads, control.memory_limit):
        related = {n: _relationship(n, dict(own)) for n, own in settings.pop("related", {}).items()}
        data = mme.File(**_expanded(settings.pop("data")))
        fit = mme.fit(data=data, related=related, control=control, **settings)
        if folder is not None and fit.converged:
            folder.write(fit, reliability)
    return fit if leads else None


def _control(given: dict[str, Any], out: str | None, ranks: team.Team) -> mme.Control:
    options = dict(given)
    options.setdefault("threads", max(1, thread_count() // ranks.on_this_machine))
    if out is not None:
        options.setdefault("checkpoint", Path(out) / CHECKPOINT)
        if given.get("warm_start") == out and not (Path(out) / FILE_NAME).exists():
            options["warm_start"] = None  # the first run has nothing to start from
    if ranks.rank > 0:
        options["progress"] = False
    return mme.Control(**options)


def _expanded(given: str | dict[str, Any]) -> dict[str, Any]:
    """A file is given by its path alone, or by a table of its path and options."""
    return dict(given) if isinstance(given, dict) else {"path": given}


def _relationship(name: str, given: dict[str, Any]) -> Relationship:
    def only(*keys: str) -> dict[str, Any]:
        for key in given:
            if key not in keys:
                raise InputError(
                    f"{key!r} does not apply to this kind of relationship for {name!r}"
                )
        return given

    if "matrix" in given:
        return mme.relationship(**only("matrix", "ids", "inverse"))
    pedigree = genotypes = None
    if "pedigree" in given:
        options = _expanded(given.pop("pedigree"))
        file = mme.File(**{key: options.pop(key) for key in FILE_KEYS if key in options})
        pedigree = mme.pedigree(file, **options)
    if "genotypes" in given:
        options = _expanded(given.pop("genotypes"))
        genotypes = mme.genotypes(options.pop("path"), **options)
    if genotypes is not None and pedigree is not None:
        keys = ("blend", "tune", "tau", "omega", "frequencies", "core", "conflicts", "seed")
        return mme.single_step(pedigree, genotypes, **only(*keys))
    if genotypes is not None:
        return mme.genomic(genotypes, **only("blend", "ridge", "frequencies", "core", "seed"))
    if pedigree is None:
        raise InputError(f"related.{name} needs a pedigree, genotypes or a matrix")
    only()
    return pedigree
