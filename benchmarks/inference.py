"""Times Kenward-Roger tests and the bootstrap beside a fit, mmrm and bootMer, as a Markdown table.

    python benchmarks/inference.py [JOB ...] [--scale 1] [--draws 1000]

Each side runs in a process of its own. R needs Rscript on the path, with mmrm and lme4.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from contestant import peak_megabytes, typical, wants_another
from jobs import make

import sparsemme as mme

HERE = Path(__file__).parent


def timed(work, prepare=lambda: None):
    """The median time of `work(prepare())`, less the preparing, and the first run's peak memory."""
    times, peak = [], None
    while wants_another(times):
        prepared = prepare()
        began = time.perf_counter()
        errors = work(prepared)
        times.append(time.perf_counter() - began)
        peak = peak or peak_megabytes()
        del prepared
    return {"seconds": typical(times), "megabytes": peak, "errors": list(errors)}


def ours(task, folder, formula, residual, draws):
    data = pd.read_csv(Path(folder) / "data.csv")

    def fit():
        return mme.fit(formula, data, residual=residual or None)

    if task == "fit":
        return timed(lambda _: fit().fixed_effects()["se"])
    if task == "table":  # on a new fit each time, since a fit keeps its observed information
        return timed(lambda fitted: fitted.anova(3, "kenward-roger")["F"], fit)
    if task == "coefficients":
        return timed(lambda _: fit().fixed_effects("kenward-roger")["se"])
    if task == "bootstrap":
        return timed(lambda fitted: fitted.bootstrap(int(draws), seed=1).std(), fit)
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        fit().bootstrap(64, pool)
        return timed(lambda fitted: fitted.bootstrap(int(draws), pool, seed=1).std(), fit)


def cohort(measure, _):
    table, fit = measure("table"), measure("fit")
    yield "Kenward-Roger type III table, s", table["seconds"], "our fit", fit["seconds"]
    yield "peak of fit and table, MB", table["megabytes"], "our fit", fit["megabytes"]


def trial(measure, _):
    own, peer = measure("coefficients"), measure("coefficients", in_r=True)
    if not np.allclose(own["errors"], peer["errors"], rtol=5e-3, atol=0):
        sys.exit(f"the standard errors differ from mmrm's: {own['errors']}, {peer['errors']}")
    yield "fit and Kenward-Roger coefficients, s", own["seconds"], "mmrm", peer["seconds"]


def sleepstudy(measure, draws):
    peer = measure("bootstrap", in_r=True)["seconds"]
    for task, how in (("bootstrap", "serial"), ("pool", "on two warm processes")):
        yield f"{draws:,} refits, {how}, s", measure(task)["seconds"], "bootMer", peer


JOBS = {job.__name__: job for job in (cohort, trial, sleepstudy)}


def run(name, options):
    workload = make(name, options.scale, options.seed)
    with tempfile.TemporaryDirectory() as folder:
        workload.data.to_csv(Path(folder) / "data.csv", index=False)
        given = [folder, workload.formula, workload.residual or "", str(options.draws)]

        def measure(task, in_r=False):
            script = (
                ["Rscript", HERE / "inference.R"] if in_r else [sys.executable, __file__, "--side"]
            )
            done = subprocess.run([*script, task, *given], stdout=subprocess.PIPE, check=True)
            return json.loads(done.stdout.splitlines()[-1])

        for work, own, peer, theirs in JOBS[name](measure, options.draws):
            shown = [f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in (own, theirs)]
            ratio = (
                f"{own / theirs:.2f} fits" if name == "cohort" else f"{theirs / own:.1f}x faster"
            )
            cells = [name, f"{len(workload.data):,}", work, shown[0], peer, shown[1], ratio]
            print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--scale", type=float, default=1.0, help="of cohort and trial")
    parser.add_argument("--draws", type=int, default=1000, help="bootstrap refits")
    parser.add_argument("--seed", type=int, default=1, help="of the data")
    parser.add_argument("--side", nargs=5, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(json.dumps(ours(*options.side)))
        return
    if strays := set(options.jobs) - set(JOBS):
        parser.error(f"unknown job {strays.pop()!r}")
    print("| Job | Rows | Work | Ours | Beside | Its | Ratio |\n|---|--:|---|--:|---|--:|--:|")
    for name in options.jobs or JOBS:
        run(name, options)


if __name__ == "__main__":
    main()
