"""Times one Python package on one job, in a process of its own, and prints JSON.

python contestant.py PACKAGE FOLDER FORMULA RESIDUAL
"""

import json
import re
import statistics
import sys
import time
import warnings
from pathlib import Path

import pandas as pd


def sparsemme(formula, data, residual, pedigree):
    import sparsemme as mme

    related = None if pedigree is None else {"animal": mme.pedigree(pedigree)}
    fit = mme.fit(formula, data, residual=residual, related=related)
    fit.fixed_effects()
    if related:
        fit.breeding_values("animal")
    return {"deviance": -2 * fit.loglik, "factorisations": fit.evaluations}


def mixedlm(formula, data, *_):
    import mixedlm

    fit = mixedlm.lmer(formula.replace("1 + a * b |", "1 + a + b + ab |"), data)
    return {"deviance": float(fit.deviance)}


def lme_python(formula, data, *_):
    import lme_python
    import polars

    fit = lme_python.lmer(formula, data=polars.from_pandas(data), reml=True)
    return {"deviance": float(fit.deviance)}


def gpboost(formula, data, *_):
    """Crossed intercepts by its iterative method, whose likelihood is stochastic and not REML."""
    import gpboost

    groups = data[re.findall(r"\| (\w+)", formula)]
    model = gpboost.GPModel(group_data=groups, matrix_inversion_method="iterative")
    model.fit(y=data["y"].to_numpy(), X=pd.DataFrame({"one": 1.0}, index=data.index))
    return {}


def cholmod(formula, data, _, pedigree):
    """Only one numerical factorisation of the animal model's equations, under AMD ordering."""
    from baseline import equations
    from sksparse.cholmod import CholeskyFactor

    matrix = equations(data, pedigree)[0].tocsc()
    symbolic = CholeskyFactor(matrix, order="amd")
    began = time.perf_counter()
    symbolic.factorize(matrix)
    return {"seconds": time.perf_counter() - began}


def peak_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def wants_another(times):
    """The first run warms up, and counts only if it is too slow to repeat."""
    return sum(times) < 15 and (len(times) < 4 or sum(times[1:]) < 2)


def typical(times):
    return statistics.median(times[1:] or times)


def main(package, folder, formula, residual):
    warnings.simplefilter("ignore")
    data = pd.read_csv(Path(folder) / "data.csv")
    path = Path(folder) / "pedigree.csv"
    pedigree = pd.read_csv(path, dtype=str) if path.exists() else None
    fit = globals()[package.replace("-", "_")]
    times, peak = [], None
    while wants_another(times):
        began = time.perf_counter()
        result = fit(formula, data, residual or None, pedigree)
        times.append(result.pop("seconds", time.perf_counter() - began))
        peak = peak or peak_megabytes()
    print(json.dumps({"seconds": typical(times), "megabytes": peak, **result}))


if __name__ == "__main__":
    main(*sys.argv[1:])
