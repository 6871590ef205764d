"""Random small models, against a general optimiser on the dense likelihood and against lme4.

python benchmarks/campaign.py [--models 2000] [--seed 1]
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.linalg import cho_factor, solve_triangular
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

import sparsemme as mme
from sparsemme.covariance.base import Cone, packing
from sparsemme.results.fitting import UNBOUNDED

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import oracle

PLAIN = [
    "(1 | g)",
    "(x | g)",
    "(x || g)",
    "(1 | g) + (1 | h)",
    "(1 | g/f)",
    "(0 + f | g)",
    "(x + z | g)",
    "(x | g) + (z | h)",
]
STRUCTURED = [
    "cs(0 + f | g)",
    "diag(f | g)",
    "ar1(0 + factor(t) | g)",
    "fa(0 + f | g, rank = 1)",
    "cs(0 + f | g, hom = TRUE)",
]
RESIDUALS = [
    "ar1(t | g)",
    "car1(t | g)",
    "cs(t | g)",
    "diag(f)",
    "ar1h(t | g)",
    "toep(t | g)",
    "us(t | g)",
]
RELATED = {"pedigree": "y ~ x + (1 | g) + (1 | ide(g))", "traits": "cbind(y, y2) ~ x + (1 | g)"}
SHARES = {"plain": 0.6, "structured": 0.1, "residual": 0.15, "pedigree": 0.08, "traits": 0.07}
LME4 = """suppressMessages(library(lme4)); cases <- read.csv(commandArgs(TRUE)[1])
for (i in seq_len(nrow(cases))) { d <- read.csv(cases$file[i]); warned <- 0
  value <- tryCatch(withCallingHandlers(
    logLik(lmer(as.formula(cases$formula[i]), d, REML = cases$reml[i] == 1, weights = w)),
    warning = function(w) { warned <<- warned || grepl("converge", conditionMessage(w)) }),
    error = function(e) NaN)
  cat(sprintf("%.9f %d\\n", value, as.integer(warned))) }"""


def simulated(rng, groups, times):
    """Imbalance, true variances of zero, bad scaling, weights and missing values, at random."""
    g, t = np.indices((groups, times)).reshape(2, -1)
    n = len(g)
    x, z = rng.normal(size=n), rng.normal(size=n)
    f, h = rng.integers(0, 3, n), rng.integers(0, 5, n)
    terms = zip(rng.choice([0, 0.3, 1, 5], 4), (g, g, h, 3 * g + f), (1, x, 1, 0.5), strict=True)
    y = sum(sd * rng.normal(size=groups * 3)[level] * value for sd, level, value in terms)
    y += x + rng.normal(size=n)
    data = pd.DataFrame({"y": y, "y2": y * rng.normal() + rng.normal(size=n), "x": x, "z": z})
    data = data.assign(t=t, g=labels("g", g), h=labels("h", h), f=labels("f", f), w=1.0)
    if rng.random() < 0.3:
        data["y"] = (y + rng.choice([0, 1e3])) * 10.0 ** rng.integers(-4, 5)
        data["x"] = (x + rng.choice([0, 100])) * 10.0 ** rng.integers(-3, 4)
    if rng.random() < 0.2:
        data["w"] = rng.lognormal(0, 1, n)
    return data.assign(y=data.y.mask(rng.random(n) < rng.choice([0, 0.25])))


def labels(prefix, codes):
    return [f"{prefix}{code}" for code in codes]


def random_pedigree(rng, size):
    sire, dam = ([f"g{rng.integers(i)}" if i > 2 else "0" for i in range(size)] for _ in range(2))
    return mme.pedigree({"animal": labels("g", range(size)), "sire": sire, "dam": dam})


def case(seed):
    rng = np.random.default_rng(seed)
    groups, times = rng.integers(6, 15), rng.integers(4, 7)
    data = simulated(rng, groups, times)
    kind = str(rng.choice(list(SHARES), p=list(SHARES.values())))
    options = {"formula": "y ~ x + " + rng.choice(STRUCTURED if kind == "structured" else PLAIN)}
    if kind == "residual":
        options["formula"] = "y ~ x" + rng.choice(["", " + (1 | h)"])
        options["residual"] = str(rng.choice(RESIDUALS[: 6 + (groups > 2 * times + 2)]))
    elif kind in RELATED:
        options = {"formula": RELATED[kind], "related": {"g": random_pedigree(rng, groups)}}
    return kind, data, options | {"method": str(rng.choice(["reml", "ml"])), "weights": "w"}


def dense_best(problem, rng, starts=2):
    """L-BFGS on Cholesky factors, from random starts. V is rebuilt from its definition."""
    constraints = [c for structure in problem.structures for c in structure.constraints]
    sizes = [c.size * (c.size + 1) // 2 if isinstance(c, Cone) else 1 for c in constraints]
    bounds = [
        b
        for c, n in zip(constraints, sizes, strict=True)
        for b in [(-50, 50) if isinstance(c, Cone) else c] * n
    ]
    covariance, x = oracle.engine_dense(problem)

    def deviance(theta):
        phi = theta.copy()
        for c, low, n in zip(constraints, np.cumsum([0, *sizes]), sizes, strict=False):
            if isinstance(c, Cone):
                root = np.tril(theta[low + packing(c.size).place])
                phi[low : low + n] = packing(c.size).pack(root @ root.T)
        try:
            factor = cho_factor(covariance(phi), check_finite=False)
        except np.linalg.LinAlgError:
            return 1e6
        both = np.column_stack([x, problem.y])
        white = solve_triangular(factor[0], both, "T", check_finite=False)
        *pivots, squares = np.linalg.qr(white, "r").diagonal() ** 2
        of_v = 2 * np.log(factor[0].diagonal()).sum()
        return of_v + squares + problem.restricted * np.log(pivots).sum()

    def from_random_start():
        start = rng.uniform(0.1, 0.9, len(bounds)).clip(*np.transpose(bounds))
        return minimize(deviance, start, bounds=bounds, options={"maxfun": 1200}).fun

    least = min(from_random_start() for _ in range(starts))
    return -(least + problem.constant + problem.degrees * np.log(2 * np.pi)) / 2


def attempt(seed):
    warnings.simplefilter("ignore")
    kind, data, options = case(seed)
    model = f"{options['formula']} {options.get('residual', '')}"
    row = {"seed": seed[1], "kind": kind, "model": model}
    try:
        fit = mme.fit(data=data, **options)
    except mme.SparseMMEError as error:
        return row | {"refused": str(error)}
    with threadpool_limits(1):
        best = dense_best(fit.posterior.problem, np.random.default_rng(0))
    return row | {
        "loglik": fit.loglik,
        "converged": fit.converged,
        "singular": fit.singular,
        "unbounded": UNBOUNDED in fit.estimates.notes,
        "short": best - fit.loglik if fit.converged else 0.0,
    }


def by_lme4(seeds):
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        for seed in seeds:
            _, data, options = case(seed)
            data.to_csv(path := folder / f"{seed[1]}.csv", index=False)
            rows.append((path, options["formula"], int(options["method"] == "reml")))
        pd.DataFrame(rows, columns=["file", "formula", "reml"]).to_csv(folder / "cases.csv")
        (folder / "fit.R").write_text(LME4)
        command = ["Rscript", "fit.R", "cases.csv"]
        output = subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.DEVNULL)
    values = np.array(output.split(), float).reshape(-1, 2)
    return pd.DataFrame(values, [index for _, index in seeds], ["lme4", "warned"])


def shortfalls(gaps):
    return f"{(gaps > 1e-6).sum()} by over 1e-6, at worst {gaps.max():.2g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    seeds = [(options.seed, index) for index in range(options.models)]
    with ProcessPoolExecutor() as pool:
        table = pd.DataFrame(pool.map(attempt, seeds, chunksize=10))
        plain = [seeds[index] for index in table.seed[table.kind == "plain"]]
        table = table.join(pd.concat(pool.map(by_lme4, [plain[::2], plain[1::2]])))
    fitted, both = table.dropna(subset="loglik"), table.dropna(subset=["loglik", "lme4"])
    counts = fitted[["converged", "singular", "unbounded"]].sum().to_dict()
    print(f"{len(table)} models, {len(fitted)} fitted: {counts}")
    print("we below the dense optimiser:", shortfalls(fitted.short))
    quiet = (both.warned == 0).sum()
    print(f"lme4 fitted {len(both)} of {len(plain)}, {quiet} with no warning of convergence")
    print("lme4 below us:", shortfalls(both.loglik - both.lme4))
    print("we below lme4:", shortfalls(both.lme4 - both.loglik))
    odd = table.converged.ne(True) | (table.short > 1e-6) | (table.lme4 > table.loglik + 1e-6)
    print(table[odd].drop(columns=["kind", "warned"]).to_string(index=False, max_colwidth=60))


if __name__ == "__main__":
    main()
