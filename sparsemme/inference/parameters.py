"""The variance parameters as standard deviations and correlations, under lme4's names."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np

from sparsemme.arrays import Flags, Floats
from sparsemme.covariance.base import Structure
from sparsemme.covariance.composite import Separate
from sparsemme.covariance.structures import Unstructured
from sparsemme.model.layout import RESIDUAL
from sparsemme.model.model import Model


def squared(name: str) -> bool:
    """Whether `smooth` gives this parameter's square, since a deviation has no slope at zero."""
    return name == "sigma" or name.startswith("sd_")


def smooth(model: Model, phi: Floats) -> dict[str, Any]:
    """Variances, correlations and the structures' own parameters. phi may be complex."""
    problem, labels, matrices = model.problem, model.labels(), model.describe(phi)
    found = {}
    for name, structure, mine in zip(matrices, problem.structures, problem.slices, strict=True):
        if structure.parameters == 0:
            continue
        own, matrix = labels[name], matrices[name]
        variances = matrix.diagonal()
        if name == RESIDUAL and len(own) == 1 and not _has_variable(model, "sigma"):
            found["sigma"] = variances[0]
        else:
            for label, variance in zip(own, variances, strict=True):
                found[f"sd_{label}|{name}"] = variance
        for i, j in _free_pairs(structure, len(own), model.informed.get(name)):
            product = variances[i] * variances[j] + 1e-200
            found[f"cor_{own[i]}.{own[j]}|{name}"] = matrix[i, j] / np.sqrt(product)
        found |= {f"{key}|{name}": value for key, value in structure.named(phi[mine]).items()}
    return found


def _has_variable(model: Model, name: str) -> bool:
    return any(node.text == name for node in model.layout.formulas[0].variables())


def _free_pairs(structure: Structure, size: int, informed: Flags | None) -> list[tuple[int, int]]:
    """The correlations that are parameters of their own, down each column of the lower triangle."""
    inner = structure.inner if isinstance(structure, Separate) else structure
    if not isinstance(inner, Unstructured):
        return []
    return [
        (i, j)
        for j, i in combinations(range(size), 2)
        if i // inner.size == j // inner.size and (informed is None or informed[i, j])
    ]


def reported(model: Model, phi: Floats) -> dict[str, float]:
    return {
        name: float(abs(v) ** 0.5 if squared(name) else v) for name, v in smooth(model, phi).items()
    }
