"""The model that is fitted, the rows that it uses, and the labels on its results."""

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sparsemme as mme


def dense_intercepts(fit, data, x, weights=1.0):
    s, z = fit.variance_components().estimate, oracle.term(data.g)
    return oracle.gaussian(data.y, x, s["g"] * z @ z.T + np.eye(len(z)) * s["Residual"] / weights)


def with_gaps(data):
    """Thirty rows under a shuffled index, four of them incomplete."""
    data = data.head(30).set_axis(np.random.default_rng(0).permutation(30) + 5)
    for row, column in zip([3, 11, 17, 29], ["y", "x", "g", "w"], strict=True):
        data.loc[data.index[row], column] = None
    return data


@pytest.mark.parametrize("form", ["column", "array", "series", "arrays"])
def test_gaps_drop_the_same_rows_however_the_inputs_are_given(form, data):
    data = with_gaps(data)
    table = {name: data[name].to_numpy() for name in data} if form == "arrays" else data
    weights = {"column": "w", "series": data.w}.get(form, data.w.to_numpy())
    fit, whole = mme.fit("y ~ x + (1 | g)", table, weights=weights), data.dropna()
    dense = dense_intercepts(fit, whole, np.c_[np.ones(26), whole.x], whole.w.to_numpy())
    assert fit.nobs == 26
    assert fit.loglik == pytest.approx(dense.loglik, abs=1e-8)
    assert fit.residuals().isna().tolist() == data.isna().any(axis=1).tolist()
    assert str(fit).count("1 where") == 4


def test_solve_drops_a_row_with_a_gap_in_any_input(data):
    data = with_gaps(data)
    x, z = np.c_[np.ones(30), data.x], oracle.indicators(data.g.fillna("g00"))
    z[data.g.isna()] = np.nan
    found, seen = mme.solve(data.y, x, z, 2.0, 1 / data.w), data.notna().all(axis=1).to_numpy()
    y, x, z = data.y[seen], x[seen], z[seen]
    dense = oracle.gaussian(y, x, 2 * z @ z.T + np.diag(1 / data.w[seen]))
    assert_allclose(found.fixed, dense.beta, rtol=1e-9)
    assert_allclose(found.random, 2 * z.T @ dense.p @ y, atol=1e-9)
    assert found.dropped == 4


def test_gaps_in_training_never_reach_new_rows(data):
    fit, new = mme.fit("y ~ x + (1 | g)", with_gaps(data)), data.head(10).drop(columns="y")
    beta, u = fit.fixed_effects().estimate, fit.random_effects().iloc[:, 0]
    wanted = beta.iloc[0] + beta["x"] * new.x + new.g.map(u).fillna(0)
    pd.testing.assert_series_equal(fit.predict(new), wanted, check_names=False)


def test_one_new_row_keeps_the_training_coding(data):
    fit = mme.fit("y ~ f + (0 + f | g)", data)
    beta, u = fit.fixed_effects().estimate, fit.random_effects()
    wanted = beta["(Intercept)"] + beta["fc"] + u.loc["g07", "fc"]
    for levels in (["c"], ["c", "a", "b"], ["b", "c"]):
        new = {"f": pd.Categorical(["c"], levels), "g": pd.Categorical(["g07"], ["g07", "g01"])}
        assert fit.predict(pd.DataFrame(new)).item() == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("right", "aliased"),
    [("x + twice + z + w", ["twice"]), ("x + twice + shifted + z + w", ["twice", "shifted"])],
)
def test_aliased_columns_in_the_middle_of_the_design(right, aliased, data):
    """Moving them to the end is a permutation that is not its own inverse."""
    data = data.assign(twice=2 * data.x, shifted=data.x + 1)
    fit = mme.fit(f"y ~ {right} + (1 | g)", data)
    dense = dense_intercepts(fit, data, np.c_[np.ones(150), data[["x", "z", "w"]]])
    assert fit.aliased == aliased
    new, row = {"x": [3], "twice": [6], "shifted": [4], "z": [-2], "w": [7]}, np.r_[1, 3, -2, 7]
    wanted = [row @ dense.beta, (row @ dense.covariance @ row) ** 0.5]
    assert_allclose(fit.predict(new, random=False, se=True).iloc[0], wanted)
    for name in aliased:
        assert fit.predict(new | {name: [5]}, random=False, se=True).isna().all(axis=None)


@pytest.mark.parametrize("intercept", [0, 1])
def test_the_double_bar_gives_a_four_level_factor_four_variances(intercept):
    rng, (g, f, _) = np.random.default_rng(0), np.indices((40, 4, 2)).reshape(3, -1)
    y = rng.normal(size=(40, 4))[g, f] + rng.normal(size=40)[g] + rng.normal(size=320)
    data = {"y": y, "g": g, "f": np.array(list("abcd"))[f]}
    fit = mme.fit(f"y ~ f + ({intercept} + f || g)", data)
    *variances, residual = fit.variance_components().estimate
    assert len(variances) == 4
    assert fit.aic == pytest.approx(2 * (4 + 4 + 1) - 2 * fit.loglik)
    x = np.c_[np.ones(320) if intercept else f == 0, oracle.indicators(f)[:, 1:]]
    v = (x * variances) @ x.T * (g == g[:, None]) + residual * np.eye(320)
    assert fit.loglik == pytest.approx(oracle.gaussian(y, x, v).loglik, abs=1e-7)


def series(times, subjects=20):
    rng, times = np.random.default_rng(0), np.array(times)
    y = rng.multivariate_normal(0 * times, 0.8 ** np.abs(times - times[:, None]), subjects).ravel()
    s, t = np.arange(subjects).repeat(len(times)), np.tile(times, subjects)
    return pd.DataFrame({"y": y + rng.normal(0, 0.5, len(y)), "s": s, "t": t, "block": s // 4})


def autoregressive(data, rho):
    s, t = data.s.to_numpy(), data.t.to_numpy()
    return rho ** np.abs(t - t[:, None]) * (s == s[:, None])


def test_a_gap_in_time_counts_for_its_length_in_the_residual():
    data = series([1, 2, 3, 4, 9])
    fit = mme.fit("y ~ 1", data, residual="ar1(t | s)")
    rho = fit.variance_components().estimate["Residual: rho"]
    v = fit.covariances()["Residual"].iloc[0, 0] * autoregressive(data, rho)
    assert rho > 0.3
    assert fit.loglik == pytest.approx(oracle.gaussian(data.y, np.ones((100, 1)), v).loglik)


@pytest.mark.parametrize("order", [1, -1])
def test_an_autoregressive_term_keeps_its_lags_and_its_name_in_any_place(order):
    data = series([1, 2, 3, 4, 9]).assign(y=lambda d: d.y + d.block)
    fit = mme.fit("y ~ " + " + ".join(["(1 | block)", "ar1(0 + factor(t) | s)"][::order]), data)
    s = {name: table.iloc[0, 0] for name, table in fit.covariances().items()}
    rho, z = fit.variance_components().estimate["s: rho"], oracle.term(data.block)
    v = s["block"] * z @ z.T + s["s"] * autoregressive(data, rho) + s["Residual"] * np.eye(100)
    assert rho > 0.3 and s["block"] > 0.5
    assert fit.loglik == pytest.approx(oracle.gaussian(data.y, np.ones((100, 1)), v).loglik)


@pytest.mark.parametrize(
    ("formula", "residual", "added"),
    [("y ~ t", "ar1(t | s)", 1), ("y ~ t + ar1(0 + factor(t) | s)", None, 2)],
)
def test_autoregression_over_eight_times_adds_only_its_free_parameters(formula, residual, added):
    data = series(range(1, 9))
    fit = mme.fit(f"{formula} + (1 | block)", data, residual=residual)
    assert fit.aic == pytest.approx((4 + added) * 2 - 2 * fit.loglik)
    assert fit.bic == pytest.approx((4 + added) * np.log(160) - 2 * fit.loglik)
    assert mme.compare(fit, mme.fit("y ~ t + (1 | block)", data)).df.iloc[1] == added


def test_reliability_allows_for_small_herds_and_conditional_errors_do_not():
    parents = pd.DataFrame(
        {"animal": list("abcdefghij"), "sire": list("000aacceeg"), "dam": list("000bbdbffh")}
    )
    records = pd.DataFrame({"animal": list("abcdefgh"), "herd": list("pqrpqrpq")})
    records["y"] = np.random.default_rng(0).normal(size=8)
    fit = mme.fit(
        "y ~ herd + (1 | animal)",
        records,
        related={"animal": mme.pedigree(parents[::-1])},
        variances={"animal": 2, "Residual": 3},
    )
    ids, g = list(parents.animal), 2 * oracle.tabular(parents).to_numpy()
    z = oracle.indicators(records.animal, ids)
    v = z @ g @ z.T + 3 * np.eye(8)
    p = oracle.gaussian(records.y, oracle.indicators(records.herd), v).p
    pev, conditional = (np.diag(g - g @ z.T @ m @ z @ g) for m in (p, np.linalg.inv(v)))
    assert (pev > 1.1 * conditional).all()
    for kind, wanted in (("prediction", pev), ("conditional", conditional)):
        assert_allclose(fit.random_effects(se=kind).loc[ids].iloc[:, 1] ** 2, wanted)
    assert_allclose(
        fit.breeding_values().loc[ids, ["ebv", "pev", "reliability"]],
        np.c_[g @ z.T @ p @ records.y, pev, 1 - pev / g.diagonal()],
    )


def test_a_series_is_matched_by_label_or_refused(data):
    data = data.set_axis([f"r{i}" for i in data.index])
    fit = mme.fit("y ~ x + (1 | g)", data, weights="w")
    for same in (data[::-1], data.reset_index()):
        assert mme.fit("y ~ x + (1 | g)", data, weights=same.w).loglik == fit.loglik
        assert fit.refit(same.y).loglik == pytest.approx(fit.loglik, abs=1e-8)
    other = data.rename(index=str.upper)
    with pytest.raises(ValueError, match="index of weights does not match"):
        mme.fit("y ~ x + (1 | g)", data, weights=other.w)
    with pytest.raises(ValueError, match="index of the response does not match"):
        fit.refit(other.y)
