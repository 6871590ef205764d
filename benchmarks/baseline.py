"""The `dairy` repeatability model in plain SciPy, as a careful user would script it."""

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.sparse.linalg import cg

VARIANCES = {"animal": 0.30, "cow": 0.15, "Residual": 0.55}


def indicators(codes, size):
    return sp.csr_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)), (len(codes), size))


def equations(data, pedigree, inbreeding=None):
    """Henderson's matrix and right-hand side, with the animals first, in the pedigree's order."""
    ids, size = pd.Index(pedigree.animal), len(pedigree)
    inherited = np.append(np.ones(size) if inbreeding is None else 1 + inbreeding, 0)
    step, variance = sp.eye_array(size), np.ones(size)
    for column in ("sire", "dam"):
        parent = ids.get_indexer(pedigree[column])
        known = np.flatnonzero(parent >= 0)
        step = step - sp.csr_array((np.full(len(known), 0.5), (known, parent[known])), (size, size))
        variance -= inherited[parent] / 4
    factors = [pd.factorize(data[column]) for column in ("cow", "herd_year", "parity")]
    cow, herd_year, parity = (indicators(codes, len(levels)) for codes, levels in factors)
    animal = indicators(ids.get_indexer(data.animal), size)
    w = sp.hstack([animal, cow, herd_year, parity[:, 1:]], "csr")
    fixed = herd_year.shape[1] + parity.shape[1] - 1
    blocks = [
        step.T @ sp.diags_array(1 / variance) @ step / VARIANCES["animal"],
        sp.eye_array(cow.shape[1]) / VARIANCES["cow"],
        sp.csr_array((fixed, fixed)),
    ]
    matrix = w.T @ w + VARIANCES["Residual"] * sp.block_diag(blocks)
    return matrix.tocsr(), w.T @ data.y.to_numpy()


def breeding_values(data, pedigree, inbreeding, tolerance):
    matrix, side = equations(data, pedigree, inbreeding)
    solution, _ = cg(matrix, side, rtol=tolerance, M=sp.diags_array(1 / matrix.diagonal()))
    return pd.Series(solution[: len(pedigree)], pedigree.animal)
