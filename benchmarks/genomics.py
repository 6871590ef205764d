"""Genomic evaluation: accuracy, speed beside rrBLUP, and national scale.

python benchmarks/genomics.py [accuracy] [gblup] [national] [--scale 1]
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from baseline import VARIANCES
from contestant import peak_megabytes
from national import timed
from workloads import dairy

import sparsemme as mme

RRBLUP = """
given <- commandArgs(TRUE); y <- scan(given[2], quiet = TRUE)
m <- readBin(given[1], "integer", file.size(given[1]), size = 1)
m <- matrix(m - 1, length(y), byrow = TRUE)
seconds <- system.time(fit <- rrBLUP::mixed.solve(y, K = rrBLUP::A.mat(m)))[["elapsed"]]
cat(seconds, fit$u)
"""


def drop_genes(rng, pedigree, wanted, markers):
    """Calls of some animals, from chromosomes that cross over about every 640 markers."""
    cut, places = pedigree.ancestry(wanted)
    words = -(-markers // 64)
    genes = np.zeros((len(cut), 2, words), np.uint64)
    crossing = np.r_[0.5, [0.1] * (words - 1)]
    for generation in range(cut.generation.max() + 1):
        for rows in np.array_split(np.flatnonzero(cut.generation == generation), 20):
            for side, parent in enumerate(cut.parents[rows].T):
                second = np.logical_xor.accumulate(rng.random((len(rows), words)) < crossing, 1)
                own = np.where(second, genes[parent, 1], genes[parent, 0])
                unknown = parent < 0
                own[unknown] = rng.integers(2**64, size=(unknown.sum(), words), dtype=np.uint64)
                genes[rows, side] = own
    calls = sum(
        np.unpackbits(genes[places, side].view(np.uint8), axis=1)[:, :markers] for side in range(2)
    )
    return pd.DataFrame(calls, pedigree.ids[wanted], copy=False)


def accuracy(rng, scale):
    """The last year's animals have no records; they and a third of the others are genotyped."""
    workload = dairy(rng, 0.1 * scale)
    pedigree = mme.pedigree(workload.pedigree)
    calls = drop_genes(rng, pedigree, np.arange(len(pedigree)), 5000)
    merit = (calls.iloc[:, ::10] - 1.0) @ rng.normal(0, (0.6 / 500) ** 0.5, 500)
    young = pd.Index(workload.pedigree.animal[-len(pedigree) // 10 :])
    data = workload.data[~workload.data.animal.isin(young)]
    own = merit + rng.normal(0, 0.15**0.5, len(merit))
    data = data.assign(y=own[data.animal].to_numpy() + rng.normal(0, 0.55**0.5, len(data)))
    genotyped = calls[calls.index.isin(young) | (rng.random(len(calls)) < 1 / 3)]
    h = mme.single_step(pedigree, mme.genotypes(genotyped.drop(columns=calls.columns[::10])))
    for name, related in (("pedigree", pedigree), ("single step", h)):
        fit = mme.fit(workload.formula, data, related={"animal": related}, variances=VARIANCES)
        ebv = fit.breeding_values(reliability=False).ebv
        print(f"{name}: accuracy {ebv[young].corr(merit[young]):.3f}")


def gblup(rng, scale):
    size, markers = int(5000 * scale), 50_000
    pedigree = mme.pedigree(dairy(rng, size / 100_000).pedigree)
    calls = drop_genes(rng, pedigree, np.arange(len(pedigree)), markers)
    y = (calls.iloc[:, ::100] - 1.0) @ rng.normal(0, 0.05, 500) + rng.normal(size=len(calls))

    def ours(table):
        related = {"id": mme.genomic(mme.genotypes(table, min_frequency=0))}
        data = {"y": y[table.index], "id": table.index}
        return mme.fit("y ~ (1 | id)", data, related=related).breeding_values()

    ours(calls[:200])
    seconds, values = timed(lambda: ours(calls))
    peak = peak_megabytes() / 1024
    print(f"GBLUP of {len(calls):,} animals: {seconds:.1f} s, {peak:.1f} GB", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / "calls", Path(folder) / "y"]
        calls.to_numpy().tofile(files[0])
        np.savetxt(files[1], y)
        printed = subprocess.check_output(["Rscript", "-e", RRBLUP.replace("\n", ";")[1:], *files])
    theirs, *u = map(float, printed.split())
    difference = np.abs(values.ebv - u).max()
    print(
        f"rrBLUP: {theirs:.1f} s, ratio {theirs / seconds:.1f}, largest difference {difference:.1e}"
    )


def national(rng, scale):
    workload = dairy(rng, 10 * scale)
    pedigree = mme.pedigree(workload.pedigree)
    half = len(pedigree) // 2
    wanted = half + np.sort(rng.choice(half, int(50_000 * scale), replace=False))
    calls = drop_genes(rng, pedigree, wanted, 20_000)
    building, h = timed(lambda: mme.single_step(pedigree, mme.genotypes(calls)))
    solving, fit = timed(
        lambda: mme.fit(workload.formula, workload.data, related={"animal": h}, variances=VARIANCES)
    )
    print(
        h,
        f"H: {building:.0f} s; solving: {solving:.0f} s, {fit.estimates.rounds} rounds; "
        f"{peak_megabytes() / 1024:.1f} GB",
    )


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (accuracy, gblup, national)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for name in options.jobs:
        jobs[name](np.random.default_rng(options.seed), options.scale)
