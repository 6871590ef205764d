"""Every public call on designs of unusual shape, at a usual size and at ten times that.

python benchmarks/shapes.py [SHAPE ...] [--rows 100000] [--seed 1]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from workloads import labels, skewed

import sparsemme as mme


def simulate(rng, n, groups, slopes=0, covariates=1):
    """Shuffled rows with text ids. The first grouping also has random slopes."""
    x = rng.normal(size=(n, max(slopes, covariates)))
    data = pd.DataFrame(x).add_prefix("x")
    y = x.sum(axis=1) / 10 + rng.normal(size=n)
    terms = []
    for name, codes in groups.items():
        effects = rng.normal(0, 0.5, (codes.max() + 1, 1 + slopes))[codes]
        y += effects[:, 0] + (effects[:, 1:] * x[:, :slopes]).sum(axis=1)
        data[name] = labels(name, codes)
        terms.append(f"({' + '.join(['1', *data.columns[:slopes]])} | {name})")
        slopes = 0
    data = data.assign(y=y, f=labels("f", rng.integers(0, 4, n))).sample(frac=1, random_state=0)
    return " + ".join(["y ~ f", *data.columns[:covariates], *terms]), data


def tiny_groups(rng, n):
    return simulate(rng, n, {"g": rng.integers(0, n // 2, n)})


def huge_groups(rng, n):
    return simulate(rng, n, {"g": rng.integers(0, 8, n)}, slopes=1)


def categorical_ids(rng, n):
    formula, data = simulate(rng, n, {"g": rng.integers(0, n // 10, n)}, slopes=1)
    return formula, data.astype({"g": "category", "f": "category"})


def three_crossed(rng, n):
    sizes = {"a": n // 30, "b": int(2 * n**0.5), "c": 100}
    return simulate(rng, n, {name: skewed(rng, size, 1.0, n) for name, size in sizes.items()})


def sparse_links(rng, n):
    """Workers who now and then move to a nearby firm."""
    worker, firms = rng.integers(0, n // 6, n), n // 60
    move = (rng.random(n) < 0.1) * rng.integers(-20, 21, n)
    return simulate(rng, n, {"worker": worker, "firm": (worker // 10 + move) % firms})


def nested(rng, n):
    pupil = rng.integers(0, n // 4, n)
    return simulate(rng, n, {"pupil": pupil, "room": pupil // 25, "school": pupil // 400})


def many_covariates(rng, n):
    return simulate(rng, n, {"g": rng.integers(0, n // 20, n)}, covariates=100)


def wide_slopes(rng, n):
    return simulate(rng, n, {"g": rng.integers(0, n // 100, n)}, slopes=9, covariates=9)


SHAPES = {
    make.__name__: make
    for make in (
        *(tiny_groups, huge_groups, categorical_ids, three_crossed),
        *(sparse_links, nested, many_covariates, wide_slopes),
    )
}


def seconds_by_call(formula, data, folder):
    began = time.perf_counter()
    fit = mme.fit(formula, data)
    times = {"fit": time.perf_counter() - began}
    term, path = next(iter(fit.covariances())), Path(folder) / "fit.mme"
    calls = {
        "summary": lambda: str(fit),
        "BLUP se": lambda: fit.random_effects(term, se=True),
        "predict se": lambda: fit.predict(data, se=True),
        "anova": fit.anova,
        "KR": lambda: fit.anova(df="kenward-roger"),
        "means": lambda: fit.marginal_means("f"),
        "simulate": fit.simulate,
        "save": lambda: fit.save(path),
        "load": lambda: mme.load(path),
    }
    for name, call in calls.items():
        began = time.perf_counter()
        call()
        times[name] = time.perf_counter() - began
    return {"factorisations": fit.evaluations} | times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    rng, table = np.random.default_rng(options.seed), {}
    with tempfile.TemporaryDirectory() as folder:
        seconds_by_call(*nested(rng, 30_000), folder)  # loads the kernels
        for name in options.shapes:
            for rows in options.rows:
                table[name, rows] = seconds_by_call(*SHAPES[name](rng, rows), folder)
    print(pd.DataFrame(table).T.round(2).to_string())


if __name__ == "__main__":
    main()
