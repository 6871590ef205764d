"""Times sorting, checking, inbreeding and A inverse on wide and on deep pedigrees."""

import time

import numpy as np
import pandas as pd
from workloads import dairy, labels

import sparsemme as mme
from sparsemme.relationships import descent


def closed(rng, generations, size, sires):
    """A closed population, in which every animal soon descends from every founder."""
    before = (np.arange(generations * size) // size - 1) * size
    table = pd.DataFrame({"animal": labels("a", np.arange(len(before)))})
    for role, low, high in (("sire", 0, sires), ("dam", sires, size)):
        parent = before + rng.integers(low, high, len(before))
        table[role] = np.where(before < 0, "0", labels("a", parent))
    return table


def report(name, table):
    began = time.perf_counter()
    pedigree = mme.pedigree(table)
    entries = pedigree.inverse.nnz
    middle = time.perf_counter()
    descent.inbreeding(pedigree.parents, pedigree.shares, pedigree.generation)
    cells = f"{middle - began:.2f} | {time.perf_counter() - middle:.2f}"
    print(f"| {name} | {len(table):,} | {entries:,} | {cells} |", flush=True)


if __name__ == "__main__":
    rng = np.random.default_rng(1)
    mme.pedigree(closed(rng, 3, 10, 2))
    print("| Pedigree | Animals | Entries of A inverse | All, s | Inbreeding alone, s |")
    for generations in (30, 60):
        report(f"closed, {generations} generations", closed(rng, generations, 5000, 100))
    for scale in (10, 30, 100):
        report(f"dairy at scale {scale}", dairy(rng, scale).pedigree)
