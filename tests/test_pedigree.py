import numpy as np
import oracle
import pandas as pd
import pytest
import scipy.sparse
from conftest import herd
from numpy.testing import assert_allclose
from test_engine import check_derivatives

import sparsemme as mme
from sparsemme.relationships.numbering import factorize


def table(*rows, columns=("animal", "sire", "dam")):
    return pd.DataFrame([row.split() for row in rows], columns=list(columns))


@pytest.mark.parametrize("second", ["dam", "mgs"])
@pytest.mark.parametrize("seed", range(3))
def test_against_the_tabular_method(seed, second):
    parents = herd(seed, 200, selfing=True)[0].rename(columns={"dam": second})
    a = oracle.tabular(parents)
    pedigree = mme.pedigree(parents.sample(frac=1, random_state=seed))
    a = a.loc[pedigree.ids, pedigree.ids].to_numpy()
    assert a.diagonal().max() > 1.05
    assert_allclose(pedigree.inbreeding, a.diagonal() - 1, atol=1e-12)
    assert_allclose(pedigree.inverse.toarray(), np.linalg.inv(a), atol=1e-9)
    assert pedigree.log_determinant == pytest.approx(np.linalg.slogdet(a)[1])
    assert_allclose(pedigree.times(np.arange(200.0)), a @ np.arange(200.0))
    assert_allclose(pedigree.matrix(pedigree.ids[-40:]), a[-40:, -40:], atol=1e-12)


def test_raw_ids_and_the_report():
    raw = table("e c d", "d a c", "c a b", "a NA .", "c a b", "f e e", "007 0 *", "7 007 000")
    pedigree = mme.pedigree(raw)
    assert set(pedigree.ids) == {*"abcdef", "7", "007"}
    assert pedigree.inbreeding[["d", "e", "f"]].tolist() == [0.25, 0.375, 0.6875]
    wanted = {
        "animals": 8,
        "founders": 3,
        "repeated rows, merged": 1,
        "selfed": 1,
        "depth in generations": 4,
    }
    wanted |= {"parents with no row, added as founders": 1, "which are": "'c', 'e'"}
    assert pedigree.report()[list(wanted)].to_dict() == wanted
    assert "maximum inbreeding" in repr(pedigree)


@pytest.mark.parametrize(
    "columns",
    [
        {"id": [1, 2, 3, 4], "dam": [0, 0, 2, 3], "sire": [0, 0, 1, 1]},
        {"Mother": [None, None, 2.0, 3.0], "Father": ["", "", "1", "1"], "Animal_ID": [1, 2, 3, 4]},
        {"a": ["1", "2", "3", "4"], "b": [None, None, "1.0", "1.0"], "c": [-9, -9, 2, 3]},
        {"id": [0, 2, 3, 4], "sire": [-1, -1, 0, 0], "dam": [-1, -1, 2, 3]},
    ],
)
def test_spellings_of_one_pedigree(columns):
    pedigree = mme.pedigree(pd.DataFrame(columns))
    assert pedigree.inbreeding.tolist() == [0, 0, 0, 0.25]
    assert pedigree.report()[["sires", "dams", "unknown-parent groups"]].tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["x 0 a", "a 0 b", "b 0 c", "c d a"], "loop.*: a -> b -> c -> a"),
        (["a a 0"], "a -> a"),
        (
            ["a b c", "d 0 0", "a b d"],
            "'a' has conflicting parents: row 0 gives 'b' and 'c', but row 2",
        ),
        (["a 0 0", "NA a 0"], "row 1 has parents"),
    ],
)
def test_refusals(rows, message):
    with pytest.raises(ValueError, match=message):
        mme.pedigree(table(*rows))


def test_a_very_deep_pedigree_listed_youngest_first():
    ids = np.arange(100_000, 0, -1)
    assert (
        mme.pedigree({"id": ids, "sire": ids - 1, "dam": 0}).report()["depth in generations"]
        == 99_999
    )


def test_breeding_values_match_the_dense_model():
    parents, records = herd()
    a, pedigree = oracle.tabular(parents), mme.pedigree(parents[::-1])
    fit = mme.fit(
        "y ~ herd + (1 | animal) + (1 | ide(animal))", records, related={"animal": pedigree}
    )
    check_derivatives(fit)
    va, vp, ve = fit.variance_components().estimate
    z, g = oracle.indicators(records.animal, list(a.index)), va * a.to_numpy()
    v = z @ g @ z.T + vp * z @ z.T + ve * np.eye(len(z))
    dense = oracle.gaussian(records.y, oracle.indicators(records.herd), v)
    pev = np.diag(g - g @ z.T @ dense.p @ z @ g)
    wanted = np.c_[g @ z.T @ dense.p @ records.y, pev, 1 - pev / np.diag(g), np.diag(a) - 1]
    assert_allclose(fit.breeding_values("animal").loc[a.index], wanted, atol=1e-8)
    assert fit.heritability().estimate == pytest.approx(va / (va + vp + ve))
    assert fit.repeatability().estimate == pytest.approx((va + vp) / (va + vp + ve))
    assert_allclose(fit.derive(lambda c: c["animal"] / sum(c.values())), fit.heritability())


@pytest.mark.parametrize(
    "form", ["table", "dense", "sparse", "inverse", "dense inverse", "triangle"]
)
def test_a_users_matrix_is_aligned_by_id(form):
    parents, records = herd()
    pedigree, a = mme.pedigree(parents), oracle.tabular(parents).sample(frac=1, random_state=0)
    square = a[a.index].to_numpy()
    related = {
        "table": lambda: mme.relationship(a),
        "dense": lambda: mme.relationship(square, a.index),
        "sparse": lambda: mme.relationship(scipy.sparse.csr_array(square), a.index),
        "inverse": lambda: mme.relationship(pedigree.inverse, pedigree.ids, inverse=True),
        "dense inverse": lambda: mme.relationship(np.linalg.inv(square), a.index, inverse=True),
        "triangle": lambda: mme.relationship(
            scipy.sparse.tril(pedigree.inverse), pedigree.ids, inverse=True
        ),
    }[form]()
    fits = [
        mme.fit("y ~ herd + (x | animal)", records, related={"animal": k})
        for k in (related, pedigree)
    ]
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-7)
    assert_allclose(*(fit.breeding_values().sort_index() for fit in fits), atol=1e-5)


def test_bad_relationships_and_unmatched_ids():
    parents, records = herd()
    with pytest.raises(ValueError, match=r"not symmetric, at ids 'a', 'b'|'b', 'a'"):
        mme.relationship([[1, 0.2], [0.5, 1]], ["a", "b"])
    with pytest.raises(ValueError, match="not positive semidefinite, at id 'b'"):
        mme.relationship([[1, 2], [2, 1]], ["a", "b"])
    assert "singular" in repr(mme.relationship(np.ones((2, 2)), ["a", "b"]))
    related = {"animal": mme.pedigree(parents)}
    with pytest.raises(ValueError, match=r"none of the .* ids of 'animal'"):
        mme.fit("y ~ (1 | animal)", records.assign(animal="x" + records.animal), related=related)
    records.loc[0, "animal"] = "stray"
    fit = mme.fit("y ~ (1 | animal)", records, related=related)
    assert "1 animals not in the pedigree were added as founders: 'stray'" in str(fit)
    assert len(fit.breeding_values()) == len(parents) + 1
    with pytest.raises(ValueError, match="not in the relationship: 'stray'"):
        mme.fit(
            "y ~ (1 | animal)",
            records,
            related={"animal": mme.relationship(oracle.tabular(parents))},
        )


def test_maternal_effects_with_unknown_dams():
    parents, records = herd()
    a, s = oracle.tabular(parents), np.array([[1, -0.3], [-0.3, 0.5]])
    assert (records.dam == "0").any()
    formula, held = (
        "y ~ (1 | joint(animal, dam)) + (1 | dam)",
        {"animal": s, "dam": 0.2, "Residual": 1},
    )
    fit = mme.fit(formula, records, related={"animal": mme.pedigree(parents)}, variances=held)
    direct, dam = (oracle.indicators(records[c], list(a.index)) for c in ("animal", "dam"))
    z = np.hstack([direct, dam])
    v = z @ np.kron(s, a) @ z.T + 0.2 * dam @ dam.T + np.eye(len(z))
    assert fit.loglik == pytest.approx(oracle.gaussian(records.y, np.ones((len(z), 1)), v).loglik)
    assert fit.heritability().estimate == pytest.approx(1 / (1 + 0.5 - 0.3 + 0.2 + 1))
    check_derivatives(mme.fit(formula, records, related={"animal": mme.pedigree(parents)}))


@pytest.mark.parametrize("random", [False, True])
def test_unknown_parent_groups(random):
    parents, records = herd()
    a, grouped = oracle.tabular(parents), parents.copy()
    for column in ("sire", "dam"):
        grouped[column] = parents[column].where(
            parents[column] != "0",
            np.random.default_rng(len(column)).choice(["-1", "-2", "-3"], len(a)),
        )
    q = {group: np.eye(3)[i] for i, group in enumerate(["-1", "-2", "-3"])}
    for animal, sire, dam in grouped.itertuples(index=False):
        q[animal] = (q[sire] + q[dam]) / 2
    q, z = np.array([q[i] for i in a.index]), oracle.indicators(records.animal, list(a.index))
    related = {"animal": mme.pedigree(grouped, random_groups=random)}
    fit = mme.fit("y ~ (1 | animal)", records, related=related)
    va, ve = fit.variance_components().estimate
    g, x = (
        va * (a.to_numpy() + random * q @ q.T),
        np.c_[np.ones(len(z)), z @ q[:, 1:]][:, : 1 if random else 3],
    )
    dense = oracle.gaussian(records.y, x, z @ g @ z.T + ve * np.eye(len(z)))
    values = fit.breeding_values().loc[a.index]
    assert fit.loglik == pytest.approx(dense.loglik)
    assert_allclose(
        values.ebv,
        g @ z.T @ dense.p @ records.y + (0 if random else q[:, 1:] @ dense.beta[1:]),
        atol=1e-9,
    )
    wanted = np.diag(g @ z.T @ dense.p @ z @ g) / np.diag(g) if random else np.nan
    assert_allclose(values.reliability, wanted, atol=1e-9)
    assert_allclose(fit.predict(records), fit.fitted())


def test_random_regression_along_its_trajectory():
    parents, records = herd()
    s, related = np.array([[2, 0.3], [0.3, 0.5]]), {"animal": mme.pedigree(parents)}
    fit = mme.fit(
        "y ~ x + (legendre(x, 1, 0, 4) | animal)", records, related=related, variances={"animal": s}
    )
    at, basis = {"x": [0, 3]}, np.array([[0.5**0.5, -(1.5**0.5)], [0.5**0.5, 1.5**0.5 / 2]])
    variance = np.diag(basis @ s @ basis.T)
    assert_allclose(fit.variance(at=at).estimate, variance)
    assert_allclose(
        fit.heritability(at=at).estimate,
        variance / (variance + fit.covariances()["Residual"].iloc[0, 0]),
    )
    assert_allclose(
        fit.breeding_values(at=at).ebv, (fit.random_effects().to_numpy() @ basis.T).ravel()
    )
    with pytest.raises(ValueError, match="give its values"):
        fit.heritability()


@pytest.mark.parametrize("expected", [0, 10, 100_000])
def test_numbering_many_ids_agrees_with_pandas(expected):
    rng = np.random.default_rng(0)
    stems = np.array(["", "a", "é", "HOL840003", "HOLUSAM0000123456789", "牛" * 9], object)
    ids = stems[rng.integers(6, size=60_000)] + rng.integers(9000, size=60_000).astype(str)
    ids[::97], ids[1::89] = None, ""
    pieces = [pd.Series(own, dtype="string[pyarrow]")[3:] for own in np.split(ids, [5, 25_000])]
    values = pd.concat(pieces).array
    (codes, distinct), wanted = factorize(values, expected), pd.factorize(values)
    assert codes.tolist() == wanted[0].tolist()
    assert list(distinct) == list(wanted[1])


@pytest.mark.parametrize(
    ("columns", "rows"),
    [
        ("animal dam herd y", ["a 0 h1 1", "b a h2 2"]),
        ("calf born bull cow", ["a 2018 0 0", "b 2018 0 0", "c 2020 a b"]),
    ],
)
def test_an_unrelated_column_is_not_taken_for_the_sire(columns, rows):
    with pytest.raises(mme.SparseMMEError, match=r"'(herd|born)' holds none of its animals"):
        mme.pedigree(table(*rows, columns=columns.split()))


@pytest.mark.parametrize("rows", [["c a b 2020"], ["a 0 0 2018", "b 0 0 2018", "c a b 2020"]])
def test_unusual_names_are_the_first_three(rows):
    pedigree = mme.pedigree(table(*rows, columns=["kid", "pa", "ma", "born"]))
    assert pedigree.matrix(["a", "b", "c"]).c.tolist() == [0.5, 0.5, 1.0]


def test_unrelated_sires_carry_a_quarter_of_the_genetic_variance():
    rng, sire = np.random.default_rng(0), np.arange(400) % 20
    data = {"sire": sire, "y": rng.normal(0, 0.4, 20)[sire] + rng.normal(size=400)}
    plain = mme.fit("y ~ (1 | sire)", data)
    identity = mme.relationship(np.eye(20), range(20))
    related = mme.fit("y ~ (1 | sire)", data, related={"sire": identity})
    assert_allclose(plain.heritability(), related.heritability(), rtol=1e-4)
    assert plain.heritability().estimate == pytest.approx(4 * plain.icc().estimate)
    assert plain.heritability(multiple=1).estimate == pytest.approx(plain.icc().estimate)
