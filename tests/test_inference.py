import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import matplotlib.figure
import numpy as np
import oracle
import pandas as pd
import pytest
import scipy.stats
from conftest import herd, simulate, visits
from numpy.testing import assert_allclose
from test_traps import at_most, crossed

import sparsemme as mme


def test_kenward_roger_and_satterthwaite_match_their_dense_definitions(data):
    fit = mme.fit("y ~ x + f + (x | g) + (1 | h)", data, weights="w")
    x, z, h = (
        np.c_[np.ones(150), data.x, oracle.indicators(data.f)[:, 1:]],
        oracle.term(data.g, 1, data.x),
        oracle.term(data.h),
    )
    units = ([[1, 0], [0, 0]], [[0, 1], [1, 0]], [[0, 0], [0, 1]])
    dv = np.array(
        [*(z @ oracle.expand(z, unit) @ z.T for unit in units), h @ h.T, np.diag(1 / data.w)]
    )
    v = np.tensordot(fit.variance_components().estimate, dv, 1)
    dense = oracle.gaussian(data.y, x, v)
    moved, f = dv @ np.linalg.solve(v, x) @ dense.covariance, dv @ dense.p @ data.y.to_numpy()
    slopes = np.einsum("na,ina->ia", np.linalg.solve(v, x) @ dense.covariance, moved)
    expected = np.einsum("iab,jba->ij", dense.p @ dv, dense.p @ dv) / 2
    for method, information in (
        ("satterthwaite", f @ dense.p @ f.T - expected),
        ("kenward-roger", expected),
    ):
        w, table = np.linalg.inv(information), fit.fixed_effects(method)
        assert_allclose(
            table.df, 2 * np.diag(dense.covariance) ** 2 / np.diag(slopes.T @ w @ slopes), rtol=1e-5
        )
    inflation = np.einsum("ij,ina,jna->a", w, moved, dense.p @ moved)
    assert_allclose(table.se**2, np.diag(dense.covariance) + 2 * inflation, rtol=1e-6)


@pytest.mark.parametrize(
    ("random", "residual"), [("", "us(visit | subject)"), ("+ (1 | subject)", None)]
)
def test_kenward_roger_is_the_paired_t_test(random, residual):
    y = np.random.default_rng(0).multivariate_normal([0, 1], [[2, 1.5], [1.5, 3]], 12)
    data = {"y": y.ravel(), "visit": ["a", "b"] * 12, "subject": np.arange(24) // 2}
    row = (
        mme.fit(f"y ~ visit {random}", data, residual=residual)
        .fixed_effects("kenward-roger")
        .iloc[1]
    )
    test = scipy.stats.ttest_rel(y[:, 1], y[:, 0])
    assert_allclose([row.t, row.df, row.p], [test.statistic, 11, test.pvalue], rtol=1e-4)


def test_type_three_tests_unweighted_means_and_allows_empty_cells(data):
    fit = mme.fit("y ~ f * h + (1 | g)", data)
    reordered = mme.fit(
        "y ~ f * h + (1 | g)", data.assign(h=pd.Categorical(data.h, sorted(set(data.h))[::-1]))
    )
    assert_allclose(fit.anova(df="kenward-roger"), reordered.anova(df="kenward-roger"), rtol=1e-5)
    two = data[data.f != "c"]
    fit = mme.fit("y ~ f * h + (1 | g)", two)
    assert fit.anova().F["f"] == pytest.approx(fit.marginal_means("f").contrasts.t.item() ** 2)
    gap = data[(data.f != "b") | (data.h != "h2")]
    fits = [mme.fit(f"y ~ {right} + (1 | g)", gap) for right in ("f * h", "relevel(f, 'c') * h")]
    assert_allclose(fits[0].anova().F, fits[1].anova().F, rtol=1e-6)
    means, pairs = fits[0].marginal_means("f", adjust="holm")
    assert means.estimate.isna().tolist() == [False, True, False]
    assert pairs.p.notna().tolist() == [False, True, False]


def test_marginal_means_average_the_predictions(data):
    fit = mme.fit("y ~ f * h + log(z) * f + offset(x) + (1 | g)", data)
    grid = pd.MultiIndex.from_product(
        [list("abc"), sorted(set(data.h)), [2, 4]], names=["f", "h", "z"]
    ).to_frame(index=False)
    predicted = fit.predict(grid.assign(x=data.x.mean()), random=False)
    found = fit.marginal_means("f", by="z", at={"z": [2, 4]}, adjust="holm")
    assert_allclose(found.means.estimate, predicted.groupby([grid.z, grid.f]).mean())
    first = found.contrasts.loc[2].sort_values("p_unadjusted")
    assert_allclose(first.p, np.maximum.accumulate(first.p_unadjusted * [3, 2, 1]).clip(upper=1))
    assert fit.contrast({"fb": 1}).p.item() == pytest.approx(
        fit.fixed_effects("satterthwaite").p["fb"]
    )


def test_no_row_limit_and_no_full_grid():
    data = crossed(50_000, s=30, **dict.fromkeys("abcdefg", 20)).astype(
        dict.fromkeys("abcdefg", str)
    )
    with at_most(400):
        fit = mme.fit("y ~ a + b + c + d + e + f + g + (1 | s)", data)
        means = fit.marginal_means("a", df="kenward-roger").means
    assert_allclose(means.df, 29, rtol=0.05)


def test_compare(data):
    small, slopes, wider = (
        mme.fit(f"y ~ {r}", data) for r in ("x + (1 | g)", "x + (x | g)", "poly(x, 2) + (x | g)")
    )
    row = mme.compare(slopes, small).loc[1]
    assert (row.method, row.df) == ("reml", 2)
    assert row.p == pytest.approx((scipy.stats.chi2.sf(row.chisq, 1) + row.p_chisq) / 2)
    table = mme.compare(slopes, wider)
    assert table.loglik[2] == pytest.approx(
        mme.fit("y ~ poly(x, 2) + (x | g)", data, method="ml").loglik
    )
    assert table.p[2] == table.p_chisq[2]
    assert mme.compare(small, mme.fit("y ~ z + f + (1 | g)", data[::-1])).p.isna().all()
    assert mme.compare(slopes, mme.fit("y ~ x + (0 + z | g)", data)).p.isna().all()
    held = mme.compare(small, mme.fit("y ~ x + (1 | g)", data, variances={"g": 3})).loc[1]
    assert held.p == held.p_chisq
    with pytest.raises(ValueError, match="not on the same rows"):
        mme.compare(small, mme.fit("y ~ x + (x | g)", data[1:]))


def nesting_cases():
    us, cs, ar1 = (f"{name}(time | subject)" for name in ("us", "cs", "ar1"))
    yield from [
        (True, ("(1 | subject)", None), ("(1 | arm/subject)", None)),
        (True, ("(time | subject)", None), ("1", us)),
        (True, ("1", None), ("1", "car1(time | subject)")),
        (True, ("1", ar1), ("1", "car1(time | subject, scale=arm)")),
        (True, ("1", ar1), ("1", "toeph(time | subject)")),
        (True, ("1", "diag(arm)"), ("1", "cs(time | subject, by=arm)")),
        (True, ("1", ar1), ("(1 | rater)", "ar1h(time | subject)")),
        (True, ("(1 | rater)", None), ("(1 | rater) + ar1(0 + factor(time) | subject)", None)),
        (True, ("offset(w) + (1 | subject)", None), ("w + (1 | subject)", None)),
        (False, ("offset(w) + (1 | subject)", None), ("arm + (1 | subject)", None)),
        (False, ("1", "diag(arm)"), ("1", "diag(time)")),
        (False, ("1", "diag(arm)"), ("1", "toep(time | subject)")),
        (False, ("1", "cs(1 | rater)"), ("1", us)),
        (False, ("1", "ar1(time | subject, by=arm)"), ("1", us)),
        (False, ("1", cs), ("1", "ar1h(time | subject)")),
        (False, ("(1 | subject)", None), ("(0 + time | subject) + (1 | rater)", None)),
    ]


@pytest.mark.parametrize(("nested", "small", "large"), list(nesting_cases()))
def test_only_nested_fits_are_tested(nested, small, large):
    data = visits().round({"y": 0})  # ties, which a shuffle must not confuse
    tables = data, data.sample(frac=1, random_state=0).reset_index(drop=True)
    weights = None if "time" in small[0] else "w"  # they would scale a residual, but not a term
    fits = [
        mme.fit(f"y ~ time + {terms}", table, residual=residual, weights=weights)
        for (terms, residual), table in zip((small, large), tables, strict=True)
    ]
    table = mme.compare(*fits)
    assert table.npar[2] > table.npar[1]
    assert table.p.notna()[2] == nested


def test_nesting_follows_the_relationships():
    table, records = herd()
    pedigree = mme.pedigree(table)
    dense = mme.relationship(pedigree.matrix())
    records = records[records.dam != "0"]

    def fit(terms, **related):
        return mme.fit(f"y ~ herd + {terms}", records, related=related)

    joint = fit("(1 | joint(animal, dam))", animal=pedigree)
    assert mme.compare(fit("(1 | animal)", animal=dense), joint).df[2] == 2
    assert mme.compare(fit("(1 | animal) + (1 | dam)", animal=dense, dam=dense), joint).df[2] == 1
    assert mme.compare(fit("(1 | animal) + (1 | dam)", animal=pedigree), joint).p.isna().all()


def test_profile_limits_lie_on_the_cutoff(data):
    fit, formula = (
        mme.fit("y ~ x + (1 | g) + (1 | f)", data, method="ml"),
        "y ~ x + (1 | g) + (1 | f)",
    )
    limits = fit.confint("profile")
    for limit in limits.loc["sd_(Intercept)|g"]:
        held = mme.fit(formula, data, method="ml", variances={"g": limit**2})
        assert 2 * (fit.loglik - held.loglik) == pytest.approx(3.8415, abs=1e-3)
    for limit in limits.loc["x"]:
        held = mme.fit(formula.replace("x", f"offset({limit} * x)"), data, method="ml")
        assert 2 * (fit.loglik - held.loglik) == pytest.approx(3.8415, abs=1e-3)
    empty = mme.fit("y ~ x + (1 | g) + (1 | k)", data.assign(k=np.arange(150) % 5))
    lower, upper = empty.confint("profile", parameters="sd_(Intercept)|k").iloc[0]
    assert lower == 0 < upper < 2
    flat = {"g": np.repeat(list("abcd"), 3), "y": [1, 2, 3, 1, 3, 2, 3, 1, 2.2, 2, 1, 3]}
    fit = mme.fit("y ~ (1 | g)", flat, method="ml")
    held = mme.fit(
        "y ~ (1 | g)", flat, method="ml", variances={"g": fit.confint("profile").upper.iloc[1] ** 2}
    )
    assert 2 * (fit.loglik - held.loglik) == pytest.approx(3.8415, abs=1e-3)


@pytest.mark.parametrize("residual", ["ar1(time | subject)", "us(time | subject)"])
def test_simulation_has_the_models_covariance(residual):
    fit = mme.fit("y ~ time + (1 | rater)", visits(subjects=25), residual=residual, weights="w")
    posterior, draws = fit.posterior, fit.simulate(1500, seed=1).to_numpy()
    v = oracle.engine_covariance(posterior.problem, posterior.point.phi)[0]
    mean = fit.predict(visits(subjects=25), random=False).to_numpy()
    white = np.linalg.solve(
        np.linalg.cholesky(v), (draws - mean[:, None]) * posterior.model.row_scale[:, None]
    )
    assert np.abs(white @ white.T / 1500 - np.eye(len(v))).max() < 0.15


def test_refit_and_bootstrap_agree_on_any_executor(data):
    from distributed import Client

    fit = mme.fit("y ~ x + (x | g)", data)
    serial, draws = fit.bootstrap(4, seed=3), fit.simulate(4, seed=3)
    again = fit.refit(draws[2] * 1e6)
    assert again.loglik == pytest.approx(
        mme.fit("y ~ x + (x | g)", data.assign(y=draws[2] * 1e6)).loglik
    )
    assert_allclose(
        serial.loc[2, ["(Intercept)", "x"]], again.fixed_effects().estimate / 1e6, rtol=1e-4
    )
    with (
        ThreadPoolExecutor(2) as threads,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes,
        Client(
            n_workers=1, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
        ) as client,
    ):
        for executor in (threads, processes, client.get_executor()):
            pd.testing.assert_frame_equal(fit.bootstrap(4, executor, seed=3), serial)
    assert_allclose(fit.fixed_effects(), mme.fit("y ~ x + (x | g)", data).fixed_effects())
    assert fit.confint("bootstrap", n=20).eval("lower < upper").all()


def test_cluster_robust_errors(data):
    fit = mme.fit("y ~ x + (1 | g)", data)
    s, z, x = fit.variance_components().estimate, oracle.term(data.g), np.c_[np.ones(150), data.x]
    dense = oracle.gaussian(data.y, x, s["g"] * z @ z.T + s["Residual"] * np.eye(150))
    pulls = dense.covariance @ (x.T * (dense.p @ data.y)) @ z
    assert_allclose(fit.fixed_covariance(cluster="g"), pulls @ pulls.T * 14 / 13)
    assert fit.fixed_effects(cluster="g").df.tolist() == [13, 13]
    with pytest.raises(ValueError, match="'g' links rows in different clusters"):
        fit.fixed_effects(cluster="h")


def test_prediction_intervals():
    data = visits()
    fit = mme.fit("y ~ time + (1 | subject)", data, residual="diag(arm)")
    s, table = (
        fit.variance_components().estimate,
        fit.predict(data, random=False, interval="prediction"),
    )
    wanted = table.se**2 + s["subject"] + s["Residual: " + data.arm].to_numpy()
    assert_allclose(((table.upper - table.lower) / 2 / 1.959964) ** 2, wanted, rtol=1e-6)


@pytest.mark.parametrize("method", ["reml", "ml"])
@pytest.mark.parametrize(
    ("formula", "residual"),
    [
        ("y ~ time + (1 | subject) + (1 | rater)", None),
        ("y ~ time + (time | subject)", "diag(arm)"),
        ("y ~ time", "us(time | subject)"),
        ("y ~ time + (1 | subject) + (1 | noise)", None),
    ],
)
def test_em_never_lowers_the_likelihood(formula, residual, method):
    data = visits().assign(noise=lambda d: d.index % 7)
    ai, em = (
        mme.fit(formula, data, residual=residual, method=method, control=mme.Control(algorithm=a))
        for a in ("ai", "em")
    )
    assert em.history.loglik.diff().min() > -1e-10
    assert len(em.history) > len(ai.history)
    assert em.loglik == pytest.approx(ai.loglik, abs=1e-6)


NIST = Path(scipy.stats.__file__).parent / "tests" / "data" / "nist_anova"


@pytest.mark.parametrize("path", sorted(NIST.glob("*.dat")), ids=lambda path: path.stem)
def test_nist_certified_values(path):
    rows = [line.split() for line in path.read_text().splitlines()]
    between, within = (next(r for r in rows if r[:1] == [word]) for word in ("Between", "Within"))
    data = pd.DataFrame(np.loadtxt(path, skiprows=60), columns=["g", "y"])
    table = mme.fit("y ~ 1 + (1 | g)", data, method="anova").moments
    digits = 1e-14 + 2 * np.spacing(data.y.max()) / table.MSW**0.5  # what reading the data leaves
    assert_allclose(
        table[["SSB", "MSB", "F", "SSW", "MSW"]],
        np.array(between[3:] + within[3:], float),
        rtol=digits,
    )


def test_moments_icc_and_r_squared(data):
    rng = np.random.default_rng(2)
    flat = pd.DataFrame({"y": rng.normal(size=60), "g": np.arange(60) % 6})
    flat["y"] -= 0.9 * flat.groupby("g").y.transform("mean")
    fit = mme.fit("y ~ (1 | g)", flat, method="anova")
    assert fit.variance_components().untruncated["g"] < 0 == fit.variance_components().estimate["g"]
    assert "truncated to 0" in str(fit)
    flat["y"] += rng.normal(size=6)[flat.g]
    moments, reml = (mme.fit("y ~ (1 | g)", flat, method=method) for method in ("anova", "reml"))
    assert_allclose(
        *(f.variance_components()[["estimate", "se"]] for f in (moments, reml)), rtol=1e-3
    )
    limits, z = moments.icc()[["lower", "upper"]], oracle.term(flat.g)
    pivots = moments.moments.F * (1 - limits) / (1 + 9 * limits)
    assert_allclose(scipy.stats.f.cdf(pivots, 5, 54), [0.975, 0.025])
    for limit in reml.icc()[["lower", "upper"]]:
        v, ones = limit * z @ z.T + (1 - limit) * np.eye(60), np.ones((60, 1))
        v *= flat.y @ oracle.gaussian(flat.y, ones, v).p @ flat.y / 59
        assert 2 * (reml.loglik - oracle.gaussian(flat.y, ones, v).loglik) == pytest.approx(
            3.8415, abs=1e-3
        )
    with pytest.raises(ValueError, match="one-way model"):
        mme.fit("y ~ x + (1 | g)", data, method="anova")
    fit, x = mme.fit("y ~ x + (x | g)", data), np.c_[np.ones(150), data.x]
    s = fit.covariances()
    parts = np.array(
        [
            fit.predict(data, random=False).var(),
            np.trace(x @ s["g"].to_numpy() @ x.T) / 150,
            s["Residual"].iloc[0, 0],
        ]
    )
    assert_allclose(fit.r_squared(), parts.cumsum()[:2] / parts.sum())
    assert fit.icc(method="wald").estimate == pytest.approx(parts[1] / parts[1:].sum())


@pytest.mark.parametrize(
    "kind", ["residuals", "qq", "caterpillar", "profile", "convergence", "means", "trend"]
)
def test_plots_draw(kind, tmp_path):
    parents, records = herd()
    fit = mme.fit(
        "y ~ herd + (1 | animal)",
        records.assign(herd="$_^" + records.herd + "$"),
        related={"animal": mme.pedigree(parents)},
    )
    ax = matplotlib.figure.Figure().subplots()
    fit.plot(kind, ax, **({"factor": "herd"} if kind == "means" else {})).savefig(
        tmp_path / "plot.png"
    )
    assert ax.has_data() and ax.get_xlabel() and ax.get_ylabel()


def test_the_summary_has_p_values_when_they_are_cheap():
    assert "Satterthwaite's" in str(mme.fit("y ~ x + (1 | g)", simulate()))
