"""Evaluations without a factor: speed, accuracy and memory.

python benchmarks/national.py [solve] [reliability] [reml] [ratings] [huge] [--scale 1]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import baseline
import contestant
import numpy as np
from jobs import three_traits
from workloads import dairy, ratings

import sparsemme as mme


def timed(task, repeats=1):
    times = []
    for _ in range(repeats):
        began, result = time.perf_counter(), task()
        times.append(time.perf_counter() - began)
    return min(times), result


def evaluate(workload, **options):
    related = None if workload.pedigree is None else {"animal": mme.pedigree(workload.pedigree)}
    return mme.fit(workload.formula, workload.data, related=related, **options)


def solve(rng, scale):
    """Against SciPy's cg, which is given the inbreeding and the loosest tolerance that will do."""
    workload = dairy(rng, 10 * scale)

    def ours():
        fit = evaluate(workload, variances=baseline.VARIANCES, solver="iterative")
        return fit.estimates.rounds, fit.breeding_values(reliability=False)

    seconds, (rounds, values) = timed(ours, 3)
    values = values.loc[workload.pedigree.animal]
    given = (workload.data, workload.pedigree, values.inbreeding.to_numpy())
    exact = baseline.breeding_values(*given, 1e-13)
    error = (values.ebv - exact).abs().max() / 0.3**0.5
    print(f"{len(values):,} animals: {seconds:.2f} s, {rounds} rounds, worst error {error:.1e} sd")
    for tolerance in (1e-7, 3e-8, 1e-8, 3e-9, 1e-9, 1e-10):
        theirs, found = timed(lambda t=tolerance: baseline.breeding_values(*given, t))
        if (error := (found - exact).abs().max() / 0.3**0.5) < 1e-4:
            print(
                f"SciPy at {tolerance}: {theirs:.2f} s, error {error:.1e}, ratio "
                f"{theirs / seconds:.1f}"
            )
            break


def reliability(rng, scale):
    workload = dairy(rng, scale)
    fits = [
        evaluate(workload, variances=baseline.VARIANCES, solver=s) for s in ("direct", "iterative")
    ]
    exact, rough = (fit.breeding_values().reliability for fit in fits)
    print(
        f"reliabilities: correlation {exact.corr(rough):.4f}, mean error "
        f"{(exact - rough).abs().mean():.4f}"
    )


def reml(rng, scale):
    for make in (ratings, dairy):
        workload = make(rng, scale)
        exact = evaluate(workload, solver="direct").variance_components()
        seconds, fit = timed(lambda w=workload: evaluate(w, solver="iterative"))
        table = fit.variance_components()
        gap = ((table.estimate - exact.estimate).abs() / exact.se).max()
        noise = (table.mc_se / exact.se).max()
        print(
            f"{make.__name__}: {seconds:.1f} s, off by {gap:.3f} se, Monte Carlo error "
            f"{noise:.3f} se"
        )


def large_ratings(rng, scale):
    workload = ratings(rng, 10 * scale)
    seconds = timed(lambda: evaluate(workload, solver="iterative"))[0]
    print(f"{len(workload.data):,} ratings: {seconds:.1f} s", flush=True)
    theirs = timed(lambda: contestant.gpboost(workload.formula, workload.data))[0]
    print(f"GPBoost: {theirs:.1f} s, ratio {theirs / seconds:.1f}")


def huge(rng, scale):
    """The whole command, from CSV files to a folder of results with reliabilities."""
    three = np.array([[1, 0.5, -0.3], [0.5, 1.25, 0.85], [-0.3, 0.85, 2.09]])
    for size, matrix in ((100, np.ones((1, 1))), (30, three)):
        with tempfile.TemporaryDirectory() as folder:
            workload = dairy(rng, size * scale)
            workload = three_traits(workload, 1) if len(matrix) > 1 else workload
            workload.data.to_csv(Path(folder) / "d.csv", index=False)
            workload.pedigree.to_csv(Path(folder) / "p.csv", index=False)
            command = [sys.executable, "-m", "sparsemme", "fit", workload.formula, "d.csv"]
            command += ["--pedigree", "animal=p.csv", "--out", "out"]
            for name, variance in baseline.VARIANCES.items():
                command.append(f"--variance={name}={(variance * matrix).tolist()}")
            animals, began = len(workload.pedigree), time.perf_counter()
            del workload
            process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
            solver = [line.strip() for line in process.stdout if "solver" in line]
            gigabytes = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e9
            seconds = time.perf_counter() - began
            print(
                f"{animals:,} animals, {len(matrix)} traits: {seconds:.0f} s, {gigabytes:.1f} GB",
                *solver,
                flush=True,
            )


if __name__ == "__main__":
    jobs = {
        "solve": solve,
        "reliability": reliability,
        "reml": reml,
        "ratings": large_ratings,
        "huge": huge,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    evaluate(dairy(np.random.default_rng(0), 0.01), solver="iterative")  # loads the kernels
    for name in options.jobs:
        jobs[name](np.random.default_rng(options.seed), options.scale)
