"""Boundaries, saddle points, units and weights."""

import math
import warnings
from fractions import Fraction

import campaign
import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sparsemme as mme


@pytest.mark.parametrize("seed", range(3))
def test_a_slope_with_no_variance_is_singular_and_converged(seed):
    rng, g, x = np.random.default_rng(seed), np.arange(60) // 5, np.arange(60) % 5 - 2.0
    noise = rng.normal(size=(12, 5))
    noise -= 0.8 * np.outer(noise @ x[:5] / 10, x[:5])  # slopes vary less than by chance
    y = 2 * rng.normal(size=12)[g] + x + noise.ravel()
    with warnings.catch_warnings(action="error"):
        fit = mme.fit("y ~ x + (x | g)", {"y": y, "x": x, "g": g})
    assert fit.converged and fit.singular
    assert "Singular" in str(fit) and "NOT CONVERGED" not in str(fit)
    best = oracle.best_loglik(y, np.c_[np.ones(60), x], [(oracle.term(g, 1, x), 2)], starts=2)
    assert fit.loglik == pytest.approx(best, abs=1e-6)


def test_a_replicated_crossover_has_one_answer_from_any_start():
    """The singular starts are where the gradient in a Cholesky factor would vanish."""
    rng, (subject, period) = np.random.default_rng(0), np.indices((58, 4)).reshape(2, -1)
    test = (subject + period) % 2
    u = rng.multivariate_normal([0, 0], [[0.5, 0.55], [0.55, 0.7]], 58)
    y = u[subject, test] + rng.normal(0, 0.3 + 0.2 * test) + 0.1 * period
    data = pd.DataFrame({"subject": subject, "period": period, "drug": np.array(["r", "t"])[test]})
    starts = [np.zeros((2, 2)), np.diag([1.0, 0]), np.diag([0, 1.0]), [[1, -1], [-1, 1]]]
    fits = [
        mme.fit(
            "y ~ drug + period + (0 + drug | subject)",
            data.assign(y=y + rng.normal(0, 1e-12, len(y))),
            residual="diag(drug)",
            control=mme.Control(start=start),
        )
        for start in [None] * 6 + [{"subject": start} for start in starts]
    ]
    assert all(fit.converged for fit in fits)
    assert np.ptp([fit.loglik for fit in fits]) < 1e-7

    x, z = np.c_[np.ones(len(y)), test, period], oracle.term(subject, 1 - test, test)

    def dense(a, b, c, *residual):
        v = z @ oracle.expand(z, [[a, b], [b, c]]) @ z.T + np.diag(np.take(residual, test))
        return oracle.gaussian(y, x, v).loglik

    s, e = (table.to_numpy() for table in fits[0].covariances().values())
    found = np.r_[s[np.triu_indices(2)], e.diagonal()]
    assert fits[0].loglik == pytest.approx(dense(*found), abs=1e-7)
    assert max(dense(*found * (1 + d)) for d in 1e-3 * np.r_[np.eye(5), -np.eye(5)]) < dense(*found)


@pytest.mark.parametrize("variance", [1e-4, 1e-9, 1e-11, 1e-16, 1e-30, 0.0])
def test_a_vanishing_variance_tends_to_least_squares(variance):
    rng, g = np.random.default_rng(0), np.arange(20).repeat(np.arange(20) % 4 + 2)
    x, z = np.c_[np.ones(len(g)), rng.normal(size=20)[g]], oracle.term(g)
    y = x @ [50, 2] + rng.normal(size=len(g))
    held = {"g": variance, "Residual": 1}
    fit = mme.fit("y ~ x + (1 | g)", {"y": y, "x": x[:, 1], "g": g}, variances=held)
    dense = oracle.gaussian(y, x, variance * z @ z.T + np.eye(len(g)))
    assert fit.loglik == pytest.approx(dense.loglik, abs=1e-8)
    assert_allclose(
        fit.fixed_effects(), np.c_[dense.beta, dense.covariance.diagonal() ** 0.5], rtol=1e-9
    )


@pytest.mark.filterwarnings("ignore::sparsemme.errors.ConvergenceWarning")
@pytest.mark.parametrize("algorithm", ["ai", "em"])
def test_no_iterate_of_an_incomplete_block_trial_has_a_negative_variance(algorithm):
    lattice = np.arange(16).reshape(4, 4)
    variety, block = np.r_[lattice.ravel(), lattice.T.ravel()], np.arange(32) // 4
    x, z = oracle.indicators(variety), oracle.indicators(block)
    noise, both = np.random.default_rng(0).normal(size=32), np.c_[x, z]
    y = variety + noise - 0.9 * both @ np.linalg.lstsq(both, noise)[0]
    data = {"y": y, "variety": variety, "rep": block // 4, "block": block}

    def fit(steps):
        start = {"rep": 5, "block": 5, "Residual": 1}
        control = mme.Control(algorithm, start, tolerance=1e-12, max_iterations=steps)
        return mme.fit("y ~ factor(variety) + (1 | rep) + (1 | block)", data, control=control)

    for steps in range(6):
        assert min(table.iloc[0, 0] for table in fit(steps).covariances().values()) >= 0
    final, square = fit(None), np.linalg.lstsq(x, y)[1].item() / 16
    assert final.converged and final.singular
    assert_allclose(final.variance_components().estimate, [0, 0, square], rtol=1e-6)


@pytest.mark.parametrize(("origin", "unit"), [(0, 1e6), (1.7e9, 86_400)])
def test_a_random_slope_is_equivariant_to_its_units(origin, unit):
    rng, g = np.random.default_rng(0), np.arange(120) // 12
    x, u = rng.uniform(1, 3, 120), rng.normal(0, 2, (10, 2))
    data = pd.DataFrame({"y": u[g, 0] + u[g, 1] * x + rng.normal(size=120), "x": x, "g": g})
    plain, large = (mme.fit("y ~ x + (x | g)", data.assign(x=v)) for v in (x, origin + unit * x))
    change = np.array([[1, -origin / unit], [0, 1 / unit]])
    assert large.converged and not large.singular
    assert large.loglik == pytest.approx(plain.loglik - np.log(unit), abs=1e-7)
    for matrix in (lambda f: f.covariances()["g"], lambda f: f.fixed_covariance()):
        assert_allclose(matrix(large), change @ matrix(plain).to_numpy() @ change.T, rtol=1e-6)
    assert_allclose(large.random_effects(), plain.random_effects() @ change.T, rtol=1e-6)
    assert_allclose(large.fitted(), plain.fitted(), atol=1e-6)


@pytest.mark.parametrize("df", ["satterthwaite", "kenward-roger"])
def test_every_table_is_in_the_users_units(df, data):
    units, formula = np.array([1, 1e-3, 1, 1e5]), "y ~ x + z + w + (1 | g)"
    mixed = data.assign(x=data.x * 1e-3, w=data.w * 1e5)
    plain, fit = mme.fit(formula, data), mme.fit(formula, mixed)
    s, z = fit.variance_components().estimate, oracle.term(data.g)
    x = np.c_[np.ones(150), data[["x", "z", "w"]]]
    dense = oracle.gaussian(data.y, x, s["g"] * z @ z.T + s["Residual"] * np.eye(150))
    assert_allclose(fit.fixed_effects().estimate * units, dense.beta, rtol=1e-8)
    assert_allclose(fit.fixed_covariance() * np.outer(units, units), dense.covariance, rtol=1e-7)
    table = fit.fixed_effects(df)
    table[["estimate", "se"]] *= units[:, None]
    assert_allclose(table, plain.fixed_effects(df), rtol=1e-6)
    assert_allclose(fit.anova(df=df), plain.anova(df=df), rtol=1e-6)
    assert_allclose(
        fit.contrast({"x": 1e-3, "w": -1e5}, df), plain.contrast({"x": 1, "w": -1}, df), rtol=1e-6
    )
    limits = fit.confint().loc[table.index] * units[:, None]
    assert_allclose(limits, plain.confint().loc[table.index], rtol=1e-6)
    assert_allclose(fit.predict(mixed, se=True), plain.predict(data, se=True), rtol=1e-6)


def exact_one_way(y, w, groups, ratio):
    """The profiled REML log-likelihood and residual variance, with every sum a rational."""
    ones = cross = square = Fraction(0)
    log_determinant = -math.fsum(map(math.log, w))
    for group in set(groups):
        rows = [(Fraction(y[i]), Fraction(w[i])) for i in np.flatnonzero(groups == group)]
        s0, s1, s2 = (sum(weight * value**k for value, weight in rows) for k in range(3))
        shrink = 1 + Fraction(ratio) * s0
        ones, cross = ones + s0 / shrink, cross + s1 / shrink
        square += s2 - Fraction(ratio) * s1**2 / shrink
        log_determinant += math.log(shrink)
    df = len(y) - 1
    variance = float((square - cross**2 / ones) / df)
    deviance = log_determinant + math.log(ones) + df * (1 + math.log(2 * math.pi * variance))
    return -deviance / 2, variance


@pytest.mark.parametrize("mean", [0, 1e6])
@pytest.mark.parametrize("centring", ["plain", "weighted"])
def test_extreme_weights_agree_with_exact_arithmetic(centring, mean):
    rng, g = np.random.default_rng(0), np.arange(60) % 10
    w, y = rng.permutation(np.logspace(0, 7, 60)), rng.normal(size=60)
    by = w if centring == "weighted" else np.ones(60)
    y = mean + y - (np.bincount(g, by * y) / np.bincount(g, by))[g]
    fit = mme.fit("y ~ 1 + (1 | g)", {"y": y, "g": g, "w": w}, weights="w")
    s, e = (table.iloc[0, 0] for table in fit.covariances().values())
    loglik, variance = exact_one_way(y, w, g, s / e)
    assert fit.converged and (s == 0) == (centring == "weighted")
    assert fit.loglik == pytest.approx(loglik, abs=1e-7)
    assert e == pytest.approx(variance, rel=1e-6)
    assert max(exact_one_way(y, w, g, r)[0] for r in [0, *np.logspace(-10, 2, 13)]) < loglik + 1e-7
    squares = w @ fit.residuals() ** 2 + (s and e / s * (fit.random_effects() ** 2).sum().item())
    assert squares / 59 == pytest.approx(variance, rel=1e-6)


@pytest.mark.parametrize("method", ["reml", "ml"])
def test_a_multiple_of_the_weights_moves_only_the_residual_variance(method, data):
    data = data.head(40)
    fit, scaled = (
        mme.fit("y ~ x + (1 | g)", data.assign(w=data.w * c), weights="w", method=method)
        for c in (1, 100)
    )
    s, z, x = fit.variance_components().estimate, oracle.term(data.g), np.c_[np.ones(40), data.x]
    v = s["g"] * z @ z.T + np.diag(s["Residual"] / data.w)
    dense = oracle.gaussian(data.y, x, v, method == "reml")
    for own in (fit, scaled):
        assert own.loglik == pytest.approx(dense.loglik, abs=1e-8)
        assert_allclose(own.fixed_effects(), np.c_[dense.beta, dense.covariance.diagonal() ** 0.5])
    assert_allclose(scaled.variance_components().estimate, s * [1, 100])
    assert_allclose(scaled.random_effects(se=True), fit.random_effects(se=True))


def four_visits(seed, subjects):
    subject, visit = np.indices((subjects, 4)).reshape(2, -1)
    y = np.random.default_rng(seed).normal(size=len(visit))
    return pd.DataFrame({"y": y, "subject": subject, "visit": visit})


@pytest.mark.parametrize("method", ["reml", "ml"])
@pytest.mark.parametrize("seed", range(4))
def test_a_likelihood_with_no_maximum_is_no_success(seed, method):
    data = four_visits(seed, 12).query("visit < 3 or subject < 2")  # these two are fitted exactly
    with pytest.warns(mme.ConvergenceWarning, match="no maximum"):
        fit = mme.fit("y ~ 1", data, residual="us(visit | subject)", method=method)
    assert not fit.converged and "no maximum" in str(fit)


@pytest.mark.parametrize("gap", [1e-3, 1e-4, 3e-5])
def test_a_visit_that_nearly_repeats_another_has_a_maximum(gap):
    data = four_visits(0, 40)
    wide = data.y.to_numpy().reshape(-1, 4).copy()
    wide[:, 3] = wide[:, 0] + gap * wide[:, 3]
    fit = mme.fit("y ~ factor(visit)", data.assign(y=wide.ravel()), residual="us(visit | subject)")
    found, exact = (np.linalg.eigvalsh(s) for s in (fit.covariances()["Residual"], np.cov(wide.T)))
    assert_allclose(found, exact, rtol=1e-2)


HARD = {
    "a dying correlation": (2, 433),
    "a rival with negative correlation": (2, 607),
    "a rival inside": (2, 987),
    "a rival in another direction": (5, 1003),
    "a rival with small terms": (5, 1372),
    "a ridge on the boundary": (5, 1636),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_random_models_reach_the_dense_optimum(name):
    outcome = campaign.attempt(HARD[name])
    assert outcome["converged"] and outcome["short"] < 1e-6
