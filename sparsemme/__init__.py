"""Linear mixed models with very large sparse random-effects designs."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparsemme.api import fit as fit
    from sparsemme.api import load as load
    from sparsemme.control import Control as Control
    from sparsemme.errors import ConvergenceWarning as ConvergenceWarning
    from sparsemme.errors import SparseMMEError as SparseMMEError
    from sparsemme.io.genotypes import genotypes as genotypes
    from sparsemme.io.matrices import relationship as relationship
    from sparsemme.io.pedigrees import pedigree as pedigree
    from sparsemme.io.tables import File as File
    from sparsemme.model.henderson import solve as solve
    from sparsemme.relationships.genomic import genomic as genomic
    from sparsemme.relationships.single_step import single_step as single_step
    from sparsemme.results.compare import compare as compare
    from sparsemme.results.fit import Fit as Fit

__version__ = "0.3.0"

# Imported on first use, so that the command line's help needs no numerical library.
_HOMES = {
    "Control": "control",
    "ConvergenceWarning": "errors",
    "Fit": "results.fit",
    "SparseMMEError": "errors",
    "compare": "results.compare",
    "fit": "api",
    "pedigree": "io.pedigrees",
    "relationship": "io.matrices",
    "File": "io.tables",
    "load": "api",
    "genotypes": "io.genotypes",
    "genomic": "relationships.genomic",
    "single_step": "relationships.single_step",
    "solve": "model.henderson",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sparsemme' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"sparsemme.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
