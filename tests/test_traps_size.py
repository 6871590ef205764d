"""Large inputs, judged by the memory and the work that they take, never by the clock."""

import sys
from collections import Counter

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from test_traps import at_most, crossed

import sparsemme as mme
from sparsemme.linalg.factor import Factor


@pytest.fixture
def work(monkeypatch):
    """Counts what is asked of any Cholesky factor; `__init__` is the symbolic analysis."""
    counts = Counter()

    def count(name, method):
        def counted(*arguments, **options):
            counts[name] += 1
            return method(*arguments, **options)

        monkeypatch.setattr(Factor, name, counted)

    for name in ("__init__", "factorise", "invert", "half_solve"):
        count(name, getattr(Factor, name))
    return counts


def slopes(rows, groups, seed=0):
    rng, g = np.random.default_rng(seed), np.arange(rows) % groups
    x, u = rng.normal(size=rows), rng.multivariate_normal([0, 0], [[2, 0.3], [0.3, 0.6]], groups)
    return pd.DataFrame({"y": u[g, 0] + (1 + u[g, 1]) * x + rng.normal(size=rows), "x": x, "g": g})


def test_aliasing_is_found_beside_a_fixed_factor_of_many_levels():
    data = crossed(100_000, herd=10_000, sire=50).assign(altitude=lambda d: np.sin(d.herd))
    with at_most(150):  # a dense X has 8 GB, and X'X 800 MB
        fit = mme.fit("y ~ factor(herd) + altitude + x + (1 | sire)", data)
        assert "altitude" in str(fit)
    assert fit.aliased == ["altitude"]


def lines_run(task):
    """How many lines of Python a task executes on this thread."""
    lines, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    sys.settrace(trace)
    try:
        task()
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize("kind", ["int", "category", "str"])
def test_no_python_runs_once_a_group(kind):
    rng = np.random.default_rng(0)
    g = np.arange(100_000).repeat(rng.integers(2, 5, 100_000))
    data = pd.DataFrame(rng.normal(size=(len(g), 4)), columns=list("yabc"))
    data = data.assign(y=data.y + rng.normal(size=100_000)[g], g=g).astype({"g": kind})

    def fit(rows):
        return mme.fit("y ~ a + b + c + (1 | g)", rows, control=mme.Control(threads=1))

    fit(data)  # imports and compiles
    assert 1000 < lines_run(lambda: fit(data).random_effects()) < 100_000


def test_blup_variances_wait_to_be_asked_for_and_are_kept(work):
    y = crossed(600_000).y + np.random.default_rng(1).normal(size=300_000).repeat(2)
    fit = mme.fit("y ~ 1 + (1 | g)", {"y": y, "g": np.arange(600_000) // 2})
    assert work["factorise"] > 0
    work.clear()
    assert fit.random_effects().shape == (300_000, 1)
    assert not work
    first = {kind: fit.random_effects(se=kind) for kind in ("conditional", "prediction")}
    assert work["invert"] <= 2 and not work["half_solve"]
    work.clear()
    for kind, table in first.items():
        assert fit.random_effects(se=kind).equals(table)
    assert not work
    s, e = (table.iloc[0, 0] for table in fit.covariances().values())
    share = s / (s + e / 2)
    assert_allclose(first["conditional"].iloc[:, 1] ** 2, s * (1 - share), rtol=1e-9)
    assert_allclose(first["prediction"].iloc[:, 1] ** 2, s * (1 - share + share / 3e5), rtol=1e-9)


def test_prediction_errors_for_many_subjects_with_slopes():
    data = slopes(100_000, 20_000)
    fit, new = mme.fit("y ~ x + (x | g)", data), {"x": np.linspace(-3, 3, 100), "g": range(100)}
    with at_most(60):  # a dense inverse has 13 GB
        found = fit.predict(pd.DataFrame(new), se=True).se
    s, e = (table.to_numpy() for table in fit.covariances().values())
    x = np.c_[np.ones(100_000), data.x].reshape(5, 20_000, 2).swapaxes(0, 1)
    information = x.mT @ np.linalg.solve(x @ s @ x.mT + e * np.eye(5), x)
    left = np.eye(2) - s @ information[:100]
    errors = left @ s + left @ np.linalg.inv(information.sum(axis=0)) @ left.mT
    rows = np.c_[np.ones(100), new["x"]]
    assert_allclose(found**2, np.einsum("ia,iab,ib->i", rows, errors, rows), rtol=1e-7)


@pytest.mark.parametrize("df", ["satterthwaite", "kenward-roger"])
def test_a_large_split_plot_has_its_classical_f_tests(df):
    s, b, c, _ = np.indices((30, 2, 3, 280)).reshape(4, -1)
    rng = np.random.default_rng(0)
    y = rng.normal(size=30)[s] + rng.normal(size=len(s)) + 0.02 * b
    data = pd.DataFrame({"y": y, "s": s, "a": s % 2, "b": b, "c": c})
    with at_most(150):  # V has 20 GB
        table = mme.fit("y ~ factor(a) * factor(b) * factor(c) + (1 | s)", data).anova(df=df)
    within = len(y) - 30 - 10
    assert_allclose(table.den_df, [28, *[within] * 6], rtol=1e-4)
    mean = {by: data.groupby(list(by)).y.transform("mean") for by in ("s", "a", "b", "abc")}
    between_error = ((mean["s"] - mean["a"]) ** 2).sum() / 28
    within_error = ((y - mean["s"] - mean["abc"] + mean["a"]) ** 2).sum() / within
    squares = np.array([((mean[by] - y.mean()) ** 2).sum() for by in "ab"])
    assert_allclose(table.F.iloc[:2], squares / [between_error, within_error], rtol=1e-4)


def test_predicted_means_never_touch_the_factor(work):
    data = crossed(100_000, a=10_000, b=300)
    fit, new = mme.fit("y ~ x + (1 | a) + (1 | b)", data), data.assign(b=data.b.to_numpy()[::-1])
    work.clear()
    means = fit.predict(new)
    assert not work
    with at_most(150):
        table = fit.predict(new.head(2000), se=True)
    assert not work["__init__"] and work["factorise"] <= 1 and work["half_solve"] < 20
    assert_allclose(table.estimate, means.head(2000))


def test_prediction_errors_in_batches_share_one_factor(work):
    data = crossed(3000, a=300, b=300)
    held = {"a": 1.0, "b": 2.0, "Residual": 0.5}
    fit = mme.fit("y ~ (1 | a) + (1 | b)", data, variances=held)
    new = data.head(200).assign(b=data.b.tail(200).to_numpy())
    work.clear()
    found = pd.concat([fit.predict(new[i : i + 40], se=True).se for i in range(0, 200, 40)])
    levels = {name: sorted(set(data[name].astype(str))) for name in "ab"}
    w, rows = (
        np.column_stack([np.ones(len(d)), *(oracle.indicators(d[n], levels[n]) for n in "ab")])
        for d in (data, new)
    )
    prior = np.repeat([0, 1 / held["a"], 1 / held["b"]], [1, *map(len, levels.values())])
    errors = np.linalg.inv(w.T @ w / held["Residual"] + np.diag(prior))
    assert_allclose(found**2, np.diag(rows @ errors @ rows.T), rtol=1e-8)
    assert work["factorise"] <= 1 and work["invert"] <= 1


def test_two_million_rows_are_certified_by_the_same_rule():
    fit = mme.fit("y ~ x + (x | g)", slopes(2_000_000, 50_000))
    assert fit.converged and not fit.singular
    assert fit.history.gain.iloc[-1] < 1e-8
    assert_allclose(fit.covariances()["g"], [[2, 0.3], [0.3, 0.6]], atol=0.04)
