"""Fits by R's packages, BLUPF90 and ASReml, from a folder `shared` beside the checkout."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sparsemme as mme

SHARED = Path(__file__).resolve().parents[2] / "shared"
if not (SHARED / "reference" / "cases.json").exists():
    pytest.skip("the reference fits are not beside this checkout", allow_module_level=True)
CASES = json.loads((SHARED / "reference" / "cases.json").read_text())
CASES = {case["name"]: case for case in CASES if case["group"] != "glmm"}


def having(*keys):
    return [name for name, case in CASES.items() if any(case["expected"].get(key) for key in keys)]


def residual_of(given):
    if not given:
        return None
    if given["type"] == "diag":
        return f"diag({given['by']})"
    name = given["type"] + "h" * (given["het"] and given["type"] != "us")
    option = f", {'scale' if given['by_scope'] == 'variance' else 'by'}={given['by']}"
    return f"{name}({given['time'] or 1} | {given['subject']}{option if given['by'] else ''})"


def reference(name, **changes):
    case = CASES[name]
    data = pd.read_csv(
        SHARED / "reference" / case["data"], dtype=dict.fromkeys(case["factors"], str)
    )
    options = {"formula": case["formula"], "method": case["method"], "weights": case.get("weights")}
    options["residual"] = residual_of(case.get("residual"))
    return mme.fit(data=data, **options | changes), case["expected"]


@pytest.mark.parametrize("name", CASES)
def test_reference_fit(name):
    fit, wanted = reference(name)
    skip = CASES[name].get("unidentified") or []
    assert fit.converged
    assert -1e-6 < fit.loglik - wanted["loglik"] < 1e-5
    assert fit.nobs == wanted["nobs"]
    assert (fit.aic + 2 * fit.loglik) / 2 == pytest.approx(wanted["npar"])
    assert fit.aliased == list(np.atleast_1d(wanted.get("dropped") or []))
    assert "singular" in skip or fit.singular == wanted["singular"]
    assert bool(fit.estimates.notes) == bool(skip)

    table, se = fit.fixed_effects(), pd.Series(wanted["fixef_se"])
    assert list(table.index) == list(wanted["fixef"])
    assert ((table.estimate - pd.Series(wanted["fixef"])).abs() < 1e-3 * se).all()
    assert_allclose(table.se, se, rtol=1e-3)
    assert_allclose(
        fit.fitted().dropna()[:10], wanted["fitted_head"], rtol=1e-14, atol=1e-3 * wanted["sigma"]
    )
    found = fit.covariances()
    assert found["Residual"].iloc[0, 0] ** 0.5 == pytest.approx(wanted["sigma"], rel=1e-3)
    residual = wanted.get("residual") or {}
    if "cov" in residual:
        assert_allclose(found["Residual"], residual["cov"]["all"], rtol=1e-3)
    if "sd" in residual:
        sd = np.sqrt(np.diag(found["Residual"])).reshape(len(residual["sd"]), -1)[:, 0]
        assert_allclose(sd, [residual["sd"][level] for level in sorted(residual["sd"])], rtol=1e-3)
    if residual.get("rho"):
        assert fit.variance_components().estimate["Residual: rho"] == pytest.approx(
            residual["rho"], rel=1e-3
        )
    for key, term in {} if "varcorr" in skip else (wanted.get("varcorr") or {}).items():
        names = list(np.atleast_1d(term["names"]))
        (ours,) = (n for n in found if n.split(".")[0] == term["group"] and list(found[n]) == names)
        matrix = np.atleast_2d(term["cov"])
        scale = np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
        assert (np.abs(found[ours] - matrix) <= 1e-3 * scale + 1e-7 * wanted["sigma"] ** 2).all(
            axis=None
        )
        head = (wanted.get("ranef_head") or {}).get(key, {})
        for column, kind in (("condsd", "conditional"), ("pevsd", "prediction")):
            if head.get(column):
                effects = fit.random_effects(ours, se=kind).loc[head["levels"]]
                values = np.c_[head["values"], head[column]]
                limit = 1e-3 * np.tile(np.sqrt(matrix.diagonal()), 2) + 1e-6 * wanted["sigma"]
                assert (np.abs(effects - values) <= limit).all(axis=None)


def breeding(name):
    folder = SHARED / "breeding" / name
    if not folder.exists():
        pytest.skip(f"{name} is not there")
    case = json.loads((folder / "case.json").read_text())
    return folder, case["given"], case["expected"], case["tolerance"]


def iteratively(fit):
    """At the fit's variances, conjugate gradients come within 1e-4 deviations of each effect."""
    model = fit.posterior.model
    given = {key: getattr(model.specification, key) for key in ("weights", "related", "residual")}
    other = mme.fit(
        model.specification.formula,
        model.table,
        variances=fit.covariances(),
        solver="iterative",
        **given,
    )
    for name in fit.layout.terms:
        error = (
            other.breeding_values(name, reliability=False).ebv - fit.breeding_values(name).ebv
        ).abs()
        limit = 1e-4 * np.sqrt(np.diag(fit.covariances()[name])) + 1e-12
        assert (error.to_numpy().reshape(-1, len(limit)) <= limit).all()
    return other


def mrode(name, formula, variances, **options):
    folder, given, wanted, tolerance = breeding(f"mrode_{name}")
    group = "sire" if name == "sire" else "id"
    options.setdefault("related", {group: mme.pedigree(folder / "pedigree.csv")})
    fit = mme.fit(
        formula,
        folder / "data.csv",
        variances={k: given[v] for k, v in variances.items()},
        **options,
    )
    assert fit.evaluations <= 1
    iteratively(fit)
    return fit, wanted, tolerance["abs"]


def same(found, wanted, limit):
    assert_allclose(found.loc[list(wanted)], list(wanted.values()), atol=limit, rtol=0)


ANIMAL = {"id": "animal", "Residual": "residual"}


def test_mrode_animal():
    fit, wanted, limit = mrode("animal", "wwg ~ 0 + sex + (1 | id)", ANIMAL)
    table, values = fit.fixed_effects().rename(lambda name: name[3:]), fit.breeding_values("id")
    same(table.estimate, wanted["sex"], limit)
    same(table.se, wanted["se_sex"], limit)
    same(values.ebv, wanted["animal"], limit)
    same(values.pev**0.5, wanted["sep_animal"], limit)


def test_mrode_sire():
    fit, wanted, limit = mrode(
        "sire", "wwg ~ sex + (1 | sire)", {"sire": "sire", "Residual": "residual"}
    )
    same(fit.breeding_values().ebv, wanted["sire"], limit)


def test_mrode_groups():
    fit, wanted, limit = mrode("groups", "wwg ~ 0 + sex + (1 | id)", ANIMAL)
    same(fit.breeding_values().ebv, wanted["animal"], limit)
    same(fit.fixed_effects().estimate.rename(lambda name: name[3:]), wanted["sex"], limit)
    assert fit.breeding_values().pev.isna().all()
    assert "base of group '-1'" in str(fit)


@pytest.mark.parametrize(
    ("name", "formula", "term", "key"),
    [
        (
            "repeatability",
            "fat ~ factor(parity) + factor(hys) + (1 | id) + (1 | ide(id))",
            "ide(id)",
            "pe",
        ),
        ("common_environment", "ww ~ sex + (1 | id) + (1 | litter)", "litter", "litter"),
    ],
)
def test_mrode_second_term(name, formula, term, key):
    fit, wanted, limit = mrode(name, formula, {**ANIMAL, term: key})
    same(fit.breeding_values().ebv, wanted["animal"], limit)
    same(fit.random_effects(term).iloc[:, 0], wanted[key], limit)


def test_mrode_maternal():
    formula = "bw ~ factor(herd) + factor(pen) + (1 | joint(id, dam)) + (1 | dam)"
    fit, wanted, limit = mrode(
        "maternal", formula, {"id": "G0", "dam": "maternal_pe", "Residual": "residual"}
    )
    values = fit.breeding_values().ebv.unstack()
    same(values["id"], wanted["direct"], limit)
    same(values["dam"], wanted["maternal"], limit)
    same(fit.random_effects("dam").iloc[:, 0], wanted["maternal_pe"], limit)


def test_mrode_random_regression():
    formula = (
        "fat ~ factor(htd) + legendre(dim, 4) + (legendre(dim, 2) | id) + (legendre(dim, 2) "
        "| ide(id))"
    )
    fit, wanted, limit = mrode(
        "random_regression", formula, {"id": "G", "ide(id)": "P", "Residual": "residual"}
    )
    same(fit.random_effects("id"), wanted["animal"], limit)
    same(fit.random_effects("ide(id)"), wanted["pe"], limit)
    lactation = fit.breeding_values(at={"dim": range(6, 311)}, total=True, reliability="unadjusted")
    same(lactation.reliability, wanted["reliability_305d"], 0.005)


def as_asreml(fit, wanted, tolerance, names=None):
    """ASReml's likelihood has no 2 pi, and its standard errors use the average information."""
    assert fit.converged
    iteratively(fit)
    constant = (fit.nobs - len(fit.fixed_effects())) * np.log(2 * np.pi) / 2
    assert fit.loglik + constant == pytest.approx(wanted["loglik"], abs=tolerance["loglik_abs"])
    table = fit.variance_components()
    for key, value in wanted["variance"].items():
        rows = table[table.term == {"residual": "Residual", **(names or {})}.get(key, key)]
        assert_allclose(rows.estimate, value, rtol=tolerance["variance_rel"])
        if "variance_se" in wanted:
            assert_allclose(rows.se, wanted["variance_se"][key], rtol=tolerance["se_rel"])
    if "h2" in wanted:
        assert_allclose(
            fit.heritability(), [wanted["h2"], wanted["h2_se"]], rtol=tolerance["se_rel"]
        )


@pytest.mark.parametrize(
    ("name", "key", "formula"),
    [
        ("univariate", "m1", "bwt ~ (1 | animal)"),
        ("univariate", "m2", "bwt ~ factor(sex) + (1 | animal)"),
        ("univariate", "m3", "bwt ~ factor(sex) + (1 | animal) + (1 | byear)"),
        ("univariate", "m4", "bwt ~ factor(sex) + (1 | animal) + (1 | byear) + (1 | mother)"),
        ("repeated", "no_pedigree", "laydate ~ factor(age) + (1 | ide(animal))"),
        ("repeated", "animal_pe", "laydate ~ factor(age) + (1 | animal) + (1 | ide(animal))"),
        (
            "repeated",
            "boundary",
            "laydate ~ factor(age) + (1 | animal) + (1 | ide(animal)) + (1 | year) + (1 | byear)",
        ),
        ("bivariate", "a", "cbind(bwt, tarsus) ~ (1 | animal)"),
        (
            "bivariate",
            "b",
            "cbind(bwt, tarsus) ~ factor(sex) + (1 | animal) + (1 | byear) + (1 | mother)",
        ),
    ],
)
def test_gryphon(name, key, formula):
    folder, _, wanted, tolerance = breeding(f"gryphon_{name}")
    related = {} if key == "no_pedigree" else {"animal": mme.pedigree(folder / "gryphonped.csv")}
    fit = mme.fit(
        formula,
        folder / ("gryphonRM.csv" if name == "repeated" else "gryphon.csv"),
        related=related,
    )
    as_asreml(fit, wanted[key], tolerance, {"pe": "ide(animal)"})
    assert fit.singular == (key == "boundary")
    if key == "a":
        correlation = [wanted[key]["genetic_correlation"], wanted[key]["genetic_correlation_se"]]
        assert_allclose(fit.correlations("animal").iloc[0], correlation, rtol=tolerance["se_rel"])


@pytest.mark.parametrize("key", ["additive", "additive_dominance", "bivariate_additive_dominance"])
def test_warcolak(key):
    folder, _, wanted, tolerance = breeding("warcolak")
    data = pd.read_csv(folder / "warcolak.csv").assign(dominance=lambda d: d.ID)
    related = {"ID": mme.pedigree(data)}
    if "dominance" in key:
        a = np.pad(related["ID"].matrix(data.ID).to_numpy(), (0, 1))
        s, d = (pd.Index(data.ID).get_indexer(data[parent]) for parent in ("Sire", "Dam"))
        dominance = (a[np.ix_(s, s)] * a[np.ix_(d, d)] + a[np.ix_(s, d)] * a[np.ix_(d, s)]) / 4
        np.fill_diagonal(dominance, 1)
        related["dominance"] = mme.relationship(dominance, data.ID)
    formula = f"cbind({', '.join(wanted[key]['traits'])}) ~ sex" + "".join(
        f" + (1 | {n})" for n in related
    )
    as_asreml(mme.fit(formula, data, related=related), wanted[key], tolerance, {"animal": "ID"})


def blupf90(folder, records, pedigree):
    data = pd.read_csv(folder / records, sep=r"\s+", header=None).rename(
        columns=lambda j: f"c{j + 1}"
    )
    data = data.replace({f"c{j}": {0: np.nan} for j in range(9, 13)})
    parents = pd.read_csv(folder / pedigree, sep=r"\s+", header=None)
    return data, {"c1": mme.pedigree(parents, inbreeding=False)}


BLUPF90 = "factor(c6) + factor(c7) + factor(c8) + (1 | c1)"


def test_blupf90_aireml():
    folder, _, wanted, tolerance = breeding("blupf90_aireml")
    data, related = blupf90(folder, "simdata.txt", "simped.txt")
    fit = mme.fit(f"c9 ~ {BLUPF90}", data, related=related, weights="c4")
    iteratively(fit)
    table = fit.variance_components()
    assert_allclose(
        table.estimate, list(wanted["variance"].values()), atol=tolerance["variance_abs"]
    )
    assert_allclose(table.se, list(wanted["variance_se"].values()), rtol=tolerance["se_rel"])


def milk(**options):
    folder = breeding("milk_repeatability")[0]
    formula = "I(milk / 1000) ~ factor(lact) + log(dim) + (1 | id) + (1 | ide(id)) + (1 | herd)"
    return mme.fit(
        formula,
        folder / "milk.csv",
        related={"id": mme.pedigree(folder / "pedCows.csv")},
        **options,
    )


def test_milk_repeatability():
    folder, _, wanted, tolerance = breeding("milk_repeatability")
    fit = milk()
    exact, rough = (f.breeding_values().reliability for f in (fit, iteratively(fit)))
    assert exact.corr(rough) > 0.98 and (exact - rough).abs().mean() < 0.02
    assert -2 * fit.loglik == pytest.approx(
        wanted["minus2logL_with_2pi_constant"], abs=tolerance["minus2logL_abs"]
    )
    assert_allclose(
        fit.variance_components().estimate,
        list(wanted["variance"].values()),
        rtol=tolerance["variance_rel"],
    )
    solutions = pd.read_csv(folder / "reference_solutions.csv", dtype={"id": str}).set_index("id")
    assert_allclose(
        fit.breeding_values().loc[solutions.index, solutions.columns],
        solutions,
        atol=tolerance["ebv_abs"],
    )


def test_mrode_multitrait_missing():
    fit, wanted, limit = mrode(
        "multitrait_missing", "cbind(wwg, pwg) ~ 0 + sex + (1 | id)", {"id": "G0", "Residual": "R0"}
    )
    for trait in ("wwg", "pwg"):
        same(
            fit.breeding_values().ebv.unstack()[f"{trait}:(Intercept)"],
            wanted["animal"][trait],
            limit,
        )
        same(
            fit.fixed_effects().estimate,
            {f"{trait}:sex{k}": v for k, v in wanted["sex"][trait].items()},
            limit,
        )


def test_blupf90_heterogeneous_residual():
    folder, _, wanted, tolerance = breeding("blupf90_heterogeneous_residual")
    data, related = blupf90(folder, "simdata2a.txt", "simped2.txt")
    fit = mme.fit(f"c9 ~ {BLUPF90}", data, related=related, weights="c4", residual="diag(c14)")
    iteratively(fit)
    table, wanted = fit.variance_components(), wanted["by_class"]
    assert table.estimate["c1"] == pytest.approx(wanted["animal"], abs=tolerance["variance_abs"])
    assert table.se["c1"] == pytest.approx(wanted["animal_se"], rel=tolerance["se_rel"])
    assert_allclose(np.log(table.estimate[1:]), wanted["b"], atol=tolerance["b_abs"], rtol=0)


def four_trait(**options):
    data, related = blupf90(breeding("blupf90_four_trait")[0], "simdata_rep.txt", "simped.txt")
    return mme.fit(
        f"cbind(c9, c10, c11, c12) ~ {BLUPF90} + (1 | ide(c1))", data, related=related, **options
    )


def test_blupf90_four_trait():
    _, _, wanted, tolerance = breeding("blupf90_four_trait")
    fit, wanted = four_trait(), wanted["repeatability"]
    assert fit.converged and fit.evaluations <= 15
    iteratively(fit)
    for table, key in zip(fit.covariances().values(), ("G0", "P0", "R0"), strict=True):
        assert_allclose(table, wanted[key], atol=tolerance["covariance_abs"], rtol=0)
    same(fit.random_effects("c1"), wanted["ebv_traits_1_to_4"], tolerance["ebv_abs"])


def same_rows(found, wanted, columns):
    """Estimates to a thousandth of a standard error; the rest to a thousandth, or p to 1e-4."""
    wanted = pd.DataFrame(wanted).rename(columns={"emmean": "estimate"})
    for column in columns:
        limit = {"p": 1e-4, "t": 1e-3, "F": 1e-4}.get(column, 0)
        limit = 1e-3 * wanted.se.max() if column in ("estimate", "lower", "upper") else limit
        assert_allclose(found[column], wanted[column], rtol=1e-3, atol=limit, err_msg=column)


@pytest.mark.parametrize("name", having("satterthwaite"))
def test_small_sample_inference(name):
    fit, wanted = reference(name)
    for key in ("satterthwaite", "kenward_roger", "kenward_roger_linear"):
        block, df = wanted.get(key) or {}, key.removesuffix("_linear")
        if "coef" in block:
            same_rows(fit.fixed_effects(df), block["coef"], ["estimate", "se", "df", "t", "p"])
        for kind in (k for k in (2, 3) if block.get(f"anova{k}")):
            table = fit.anova(kind, df)
            assert list(table.index) == [row["term"] for row in block[f"anova{kind}"]]
            same_rows(table, block[f"anova{kind}"], table.columns)
        if joint := block.get("joint"):
            found = fit.contrast({c: {c: 1} for c in joint["coefs"]}, df, joint=True)
            same_rows(found.to_frame().T, [joint], found.index)
        for own in block.get("emmeans") or []:
            means, pairs = fit.marginal_means(*own["spec"][2:].split(" | "), df=df)
            same_rows(means, own["means"], means.columns)
            same_rows(pairs, own["pairs"], pairs.columns)


@pytest.mark.parametrize("name", having("lrt"))
def test_likelihood_ratios_intervals_and_predictions(name):
    fit, wanted = reference(name)
    for test in wanted["lrt"]:
        row = mme.compare(fit, reference(name, formula=test["reduced"])[0]).iloc[1]
        assert row.method == test["method"].lower()
        assert_allclose(
            [row.chisq, row.df, row.p_chisq], [test["chisq"], test["df"], test["p"]], rtol=1e-5
        )
    for method in ("wald", "profile"):
        if rows := wanted.get(f"confint_{method}"):
            limits = pd.DataFrame(rows).set_index("term")
            error = (fit.confint(method).loc[limits.index] - limits).abs().max(axis=1)
            assert (error < 1e-3 * (limits.upper - limits.lower)).all()
    if given := wanted.get("predict"):
        new, limit = pd.DataFrame(given["newdata"]), 1e-3 * wanted["sigma"]
        assert_allclose(fit.predict(new), given["conditional"], atol=limit)
        assert_allclose(
            fit.predict(new, False, True).T,
            [given["population"], given["population_se"]],
            atol=limit,
        )


@pytest.mark.parametrize("name", having("anova_moments"))
def test_moments(name):
    fit, wanted = reference(name, method="anova")
    assert_allclose(
        fit.moments[list(wanted["anova_moments"])],
        list(wanted["anova_moments"].values()),
        rtol=1e-7,
    )


def test_blupf90_gblup():
    folder, given, wanted, tolerance = breeding("blupf90_gblup")
    genotypes = mme.genotypes(folder / "snp6.txt", min_frequency=0)
    assert {frozenset(pair) for pair in genotypes.duplicates} == {
        frozenset(["ID013", "ID015"]),
        frozenset(["ID004", "ID012"]),
    }
    data, held = (
        mme.File(folder / "rawdata6.txt", columns=["id", "one", "y", "w"]),
        {"id": given["animal"], "Residual": given["residual"]},
    )
    for k in (
        mme.genomic(genotypes, blend=0.05),
        mme.relationship(folder / "ginverse6.txt", genotypes.ids, inverse=True),
    ):
        fit = mme.fit("y ~ (1 | id)", data, related={"id": k}, weights="w", variances=held)
        same(fit.breeding_values().ebv, wanted["animal"], tolerance["abs"])
        iteratively(fit)


def test_mrode_single_step():
    folder = breeding("mrode_single_step")[0]
    h = mme.single_step(
        mme.pedigree(folder / "pedigree.csv"),
        mme.genotypes(folder / "genotypes.csv", min_frequency=0),
    )
    fit, wanted, limit = mrode("single_step", "dyd ~ (1 | id)", ANIMAL, related={"id": h})
    same(fit.breeding_values().ebv, wanted["animal"], limit)
    assert_allclose(h.agreement[["offset", "scale"]], list(wanted["tuning"].values()), atol=limit)


def test_mrode_snpblup_and_apy():
    genotypes = mme.genotypes(breeding("mrode_snpblup_apy")[0] / "genotypes.csv", min_frequency=0)
    fit, wanted, limit = mrode(
        "snpblup_apy", "dyd ~ (1 | id)", ANIMAL, related={"id": mme.genomic(genotypes)}
    )
    assert_allclose(fit.marker_effects().effect, wanted["snp_blup"]["snp"], atol=limit)
    fit = mrode(
        "snpblup_apy",
        "dyd ~ (1 | id)",
        ANIMAL,
        related={"id": mme.genomic(genotypes, core=[15, 20, 22, 26])},
    )[0]
    same(fit.breeding_values().ebv, wanted["apy_gblup"]["animal"], limit)


def test_wheat_gblup():
    folder, _, wanted, tolerance = breeding("wheat_gblup")
    related = {
        "id": mme.genomic(mme.genotypes(folder / "genotypes.txt", min_frequency=0), ridge=1e-4)
    }
    for trait in ("env1", "env2", "env4", "env5"):
        as_asreml(
            mme.fit(f"{trait} ~ (1 | id)", folder / "data.csv", related=related),
            wanted[trait],
            tolerance,
            {"genomic": "id"},
        )
    fit = mme.fit(
        "cbind(env1, env2, env4, env5) ~ (1 | id)",
        folder / "data.csv",
        related=related,
        residual="diag(trait)",
    )
    as_asreml(fit, {"variance": {}, **wanted["four_environments"]}, tolerance)
    assert fit.singular
    assert_allclose(
        fit.covariances()["id"], wanted["four_environments"]["G0"], atol=tolerance["G0_abs"]
    )
