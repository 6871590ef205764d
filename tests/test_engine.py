"""The criterion and its derivatives against their dense definitions."""

import campaign
import numpy as np
import oracle
import pandas as pd
import pytest
from conftest import simulate, visits
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

import sparsemme as mme
from sparsemme.inference import posterior
from sparsemme.linalg import factor, ordering
from sparsemme.model import fixed

FORMULAS = [
    "y ~ x + f + (x | g) + (1 | h)",
    "y ~ 0 + (1 | g/h)",
    "y ~ x * h + (f || g)",
    "y ~ g:x + (0 + f | h) + (1 | g)",
]


def check_derivatives(fit, seed=0):
    """Value, gradient and average information at a random feasible point."""
    problem = fit.posterior.problem
    phi = (problem.start() + fit.posterior.point.phi) / 2
    phi *= np.random.default_rng(seed).uniform(0.95, 1.0, len(phi))
    with fit.posterior.workspace() as criterion:
        point = criterion.evaluate(phi)
    covariance, x = oracle.engine_dense(problem)

    def value(at):
        return (
            problem.constant
            - 2 * oracle.gaussian(problem.y, x, covariance(at), problem.restricted).loglik
        )

    assert point.value == pytest.approx(value(phi), abs=1e-7)
    steps = 1e-5 * np.eye(len(phi))
    assert_allclose(
        point.gradient,
        [(value(phi + s) - value(phi - s)) / 2e-5 for s in steps],
        rtol=1e-5,
        atol=1e-5,
    )
    p = oracle.gaussian(problem.y, x, covariance(phi)).p
    changes = [covariance(phi + s) - covariance(phi - s) for s in steps]
    f = np.array(changes) / 2e-5 @ p @ problem.y
    assert_allclose(point.information, f @ p @ f.T, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dense_entries", [0, 200_000])
@pytest.mark.parametrize("method", ["reml", "ml"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_derivatives(formula, method, dense_entries, data, monkeypatch):
    monkeypatch.setattr(fixed, "DENSE_ENTRIES", dense_entries)
    check_derivatives(mme.fit(formula, data, method=method, weights="w"))


def test_gradient_is_exact_at_a_zero_variance(data):
    fit = mme.fit("y ~ x + (x | g) + (1 | h)", data)
    problem, phi = fit.posterior.problem, np.array([0.25, 0.25 * 2**0.5, 0.25, 0.0, 0.5])
    with fit.posterior.workspace() as criterion:
        gradient = criterion.evaluate(phi).gradient
    slopes = [
        oracle.engine_value(problem, phi + s) - oracle.engine_value(problem, phi - s)
        for s in 1e-7 * np.eye(5)
    ]
    assert_allclose(gradient, np.array(slopes) / 2e-7, rtol=1e-5)


@pytest.mark.parametrize("dense_entries", [0, 200_000])
@pytest.mark.parametrize("method", ["reml", "ml"])
def test_every_result_matches_dense_algebra(method, dense_entries, data, monkeypatch):
    monkeypatch.setattr(fixed, "DENSE_ENTRIES", dense_entries)
    fit = mme.fit("y ~ x + h + offset(z) + (x | g) + (1 | f)", data, method=method, weights="w")
    s = {name: table.to_numpy() for name, table in fit.covariances().items()}
    x = np.column_stack([np.ones(len(data)), data.x, oracle.indicators(data.h)[:, 1:]])
    z, other, y = oracle.term(data.g, 1, data.x), oracle.term(data.f), data.y - data.z
    g = oracle.expand(z, s["g"])
    v = z @ g @ z.T + s["f"] * other @ other.T + np.diag(s["Residual"][0, 0] / data.w)
    dense = oracle.gaussian(y, x, v, method == "reml")
    assert fit.loglik == pytest.approx(dense.loglik, abs=1e-8)
    assert_allclose(
        fit.fixed_effects(), np.c_[dense.beta, np.diag(dense.covariance) ** 0.5], rtol=1e-8
    )
    assert_allclose(fit.fixed_covariance(), dense.covariance, rtol=1e-7, atol=1e-12)
    for kind, middle in (("conditional", np.linalg.inv(v)), ("prediction", dense.p)):
        errors = np.diag(g - g @ z.T @ middle @ z @ g).reshape(-1, 2) ** 0.5
        wanted = np.c_[(g @ z.T @ dense.p @ y).reshape(-1, 2), errors]
        assert_allclose(fit.random_effects("g", se=kind), wanted, rtol=1e-7)
    assert_allclose(fit.residuals(), s["Residual"][0, 0] / data.w * (dense.p @ y), atol=1e-9)
    assert_allclose(fit.predict(data), fit.fitted(), rtol=1e-10)

    new = data.head(20).assign(g=data.g.head(20).to_numpy()[::-1], x=1.5)
    new_x, new_z = x[:20].copy(), oracle.term(new.g, 1, 1.5, levels=sorted(set(data.g)))
    new_x[:, 1] = 1.5
    c = new_z @ g @ z.T
    d = new_x - c @ np.linalg.solve(v, x)
    variance = new_z @ g @ new_z.T - c @ np.linalg.solve(v, c.T) + d @ dense.covariance @ d.T
    assert_allclose(fit.predict(new, random="g", se=True).se, np.diag(variance) ** 0.5, rtol=1e-7)


@pytest.mark.parametrize("seed", range(6))
def test_small_fits_reach_the_dense_maximum(seed):
    data = simulate(seed, rows=30, groups=6)
    fit = mme.fit("y ~ x + (z | g) + (1 | f)", data)
    terms = [(oracle.term(data.g, 1, data.z), 2), (oracle.term(data.f), 1)]
    assert fit.converged
    assert fit.loglik > oracle.best_loglik(data.y, np.c_[np.ones(30), data.x], terms) - 1e-6


@pytest.mark.parametrize("seed", range(3))
def test_invariance_to_units_row_order_and_labels(seed):
    data, formula = simulate(seed), "y ~ x + f + (x | g) + (1 | h)"
    fit = mme.fit(formula, data)
    changed = data.sample(frac=1, random_state=seed)
    changed = changed.assign(y=changed.y * 1e6 + 1e9, x=changed.x * 1e-4 + 7, g=changed.g.str[::-1])
    other = mme.fit(formula, changed)
    assert other.loglik == pytest.approx(fit.loglik - 146 * np.log(1e6) - np.log(1e-4), abs=1e-6)
    assert_allclose((other.fitted().sort_index() - 1e9) / 1e6, fit.fitted(), atol=1e-4)
    slopes = other.random_effects("g")["x"].rename(lambda label: label[::-1]).sort_index()
    assert_allclose(slopes / 1e10, fit.random_effects("g")["x"], atol=1e-4)


def test_a_residual_variance_of_zero_is_an_ordinary_result():
    data = visits()
    fit = mme.fit("y ~ (1 | rater) + ar1(0 + factor(time) | subject)", data)
    s = fit.covariances()
    assert fit.converged and fit.singular
    assert s["Residual"].iloc[0, 0] == 0
    same = mme.fit("y ~ (1 | rater)", data, residual="ar1(time | subject)")
    assert fit.loglik == pytest.approx(same.loglik, abs=1e-7)


def test_held_variances(data):
    formula = "y ~ x + (x | g) + (1 | h)"
    free = mme.fit(formula, data)
    for held in (["g"], ["h", "Residual"], ["g", "h", "Residual"]):
        fit = mme.fit(formula, data, variances={name: free.covariances()[name] for name in held})
        assert fit.loglik == pytest.approx(free.loglik, abs=1e-7)
    assert fit.evaluations == 1
    fit = mme.fit(formula, data, variances={"h": 0})
    assert fit.loglik == pytest.approx(mme.fit("y ~ x + (x | g)", data).loglik, abs=1e-7)
    started = mme.fit(formula, data, control=mme.Control(start=free.covariances()))
    assert len(started.history) == 1


@pytest.mark.parametrize("sparse", [False, True])
def test_solve_with_given_matrices(sparse, data):
    import scipy.sparse

    x, z = np.c_[np.ones(150), data.x, 2 * data.x], oracle.term(data.g, 1, data.x)
    g, r = oracle.expand(z, [[1, 2], [2, 4]]), np.kron(np.eye(50), 0.5 + np.eye(3))
    wrap = scipy.sparse.csr_array if sparse else np.asarray
    found = mme.solve(data.y, *map(wrap, (x, z, g, r)))
    dense = oracle.gaussian(data.y, x[:, :2], z @ g @ z.T + r)
    assert found.aliased == [2]
    assert_allclose(found.fixed, [*dense.beta, 0], atol=1e-8)
    assert_allclose(found.random, g @ z.T @ dense.p @ data.y, atol=1e-8)
    with pytest.raises(ValueError, match="G is not positive"):
        mme.solve(data.y, x, z, -g, r)
    with pytest.raises(ValueError, match="R has shape"):
        mme.solve(data.y, x, z, g, np.eye(3))


def test_solve_drops_missing_rows_and_keeps_a_wide_x_sparse():
    import scipy.sparse

    rng, rows = np.random.default_rng(0), np.arange(4000)
    x = scipy.sparse.csr_array((np.ones(4000), (rows, rows % 400)))
    z = scipy.sparse.csr_array((np.ones(4000), (rows, rng.integers(0, 30, 4000))))
    y = np.r_[np.nan, rng.normal(size=3999)]
    found = mme.solve(y, x, z, 2.0, 1.0)
    e = (y - x @ found.fixed - z @ found.random)[1:]
    assert_allclose(x[1:].T @ e, 0, atol=1e-9)
    assert_allclose(z[1:].T @ e, found.random / 2, atol=1e-9)


def test_prediction_errors_in_batches_match_the_dense_ones(monkeypatch):
    """Half of the new rows join levels that never met, so the selected inverse lacks them."""
    monkeypatch.setattr(posterior, "BATCH", 4000)
    rng = np.random.default_rng(0)
    g = rng.integers(0, 120, 600)
    data = pd.DataFrame({"g": g, "h": (g // 3 + rng.integers(0, 3, 600)) % 40})
    data = data.assign(x=rng.normal(size=600), y=rng.normal(size=600))
    new = pd.concat([data, data.assign(h=rng.permutation(data.h))], ignore_index=True)
    held = {"g": np.array([[1.0, 0.3], [0.3, 0.5]]), "h": 0.7, "Residual": 1.0}
    fit = mme.fit("y ~ x + (x | g) + (1 | h)", data, variances=held)
    w = np.c_[np.ones(1200), new.x, oracle.term(new.g, 1, new.x), oracle.term(new.h, 1)]
    of_g = np.kron(np.eye(data.g.nunique()), np.linalg.inv(held["g"]))
    c = w[:600].T @ w[:600] + block_diag(np.zeros((2, 2)), of_g, np.eye(40) / 0.7)
    wanted = np.einsum("ij,ji->i", w, np.linalg.solve(c, w.T))
    assert_allclose(fit.predict(new, se=True).se ** 2, wanted, rtol=1e-9)


@pytest.mark.parametrize(
    ("index", "best"),
    [(928, -309.3250313), (1070, -63.3163602), (1342, -56.0483377), (1680, -52.2573464)],
)
def test_a_few_dozen_rows_reach_the_better_of_two_maxima(index, best):
    """One climb ends at least 0.03 lower. `best` is from lme4 or from the dense optimiser."""
    _, data, options = campaign.case((8, index))
    assert mme.fit(data=data, **options).loglik > best - 1e-6


def test_partly_crossed_factors_give_one_fit_in_any_order(monkeypatch):
    """Minimum degree and strips of the dense end, against the plain order read whole."""
    rng, n = np.random.default_rng(0), 12_000
    a = rng.integers(0, 1500, n)
    b = np.where(rng.random(n) < 0.9, (a * 0.6 + rng.integers(0, 60, n)) % 900, a % 97).astype(int)
    y = rng.normal(size=1500)[a] + rng.normal(size=900)[b] + rng.normal(size=n)
    data = pd.DataFrame({"y": y, "x": rng.normal(size=n), "a": a, "b": b})

    def fitted():
        fit = mme.fit("y ~ x + (1 | a) + (1 | b)", data)
        return fit.posterior.cost, fit.loglik, fit.random_effects("a", se=True)

    monkeypatch.setattr(ordering, "FLOPS_AN_EDGE", 40_000)
    with monkeypatch.context() as patch:
        patch.setattr(ordering, "BITS_AN_EDGE", 1000)
        patch.setattr(factor, "CACHED", 10)
        patch.setattr(factor, "STRIP", 37)
        patch.setattr(factor, "WORTH_SHARING", 1e4)
        cost, loglik, effects = fitted()
    monkeypatch.setattr(ordering, "BITS_AN_EDGE", 0)
    plain = fitted()
    assert cost < plain[0] / 2
    assert loglik == pytest.approx(plain[1], abs=1e-8)
    assert_allclose(effects, plain[2], atol=1e-9)


def test_new_rows_that_misspell_a_grouping_get_the_nearest_column_and_the_way_out():
    fit = mme.fit("y ~ x + (1 | herd)", simulate().rename(columns={"g": "herd"}))
    with pytest.raises(mme.SparseMMEError, match=r"did you mean 'herds'.*random=False"):
        fit.predict({"x": [1.0], "herds": ["g1"]})
