import numpy as np
import oracle
import pandas as pd
import pytest
from conftest import herd
from numpy.testing import assert_allclose
from test_cli import run
from test_engine import check_derivatives

import sparsemme as mme
from sparsemme.relationships import calls, genomic, single_step

PARENTS, RECORDS = herd()


def dropped(markers=300):
    rng, genes = np.random.default_rng(0), {}
    for animal, *parents in PARENTS.itertuples(index=False):
        genes[animal] = [
            rng.random(markers) < 0.4
            if p == "0"
            else np.choose(rng.integers(0, 2, markers), genes[p])
            for p in parents
        ]
    return pd.DataFrame(
        {a: np.sum(g, axis=0) for a, g in genes.items()}, [f"m{j}" for j in range(markers)]
    ).T


TABLE = dropped()


def vanraden(table, p=None):
    p = table.mean() / 2 if p is None else pd.Series(p, table.columns)
    z = (table - 2 * p).fillna(0).to_numpy()
    return z @ z.T / (2 * (p * (1 - p)).sum())


def apy(g, core):
    rest = ~core
    p = g[np.ix_(rest, core)] @ np.linalg.inv(g[np.ix_(core, core)])
    result = g.copy()
    result[np.ix_(rest, rest)] = p @ g[np.ix_(core, rest)]
    np.fill_diagonal(result, g.diagonal())
    return result


def matrix_of(related):
    return np.linalg.inv(related.prior.times(np.eye(len(related))))


@pytest.mark.parametrize("missing", [0, 0.03])
@pytest.mark.parametrize("p", [None, 0.5])
def test_g_in_blocks_is_vanradens(missing, p, monkeypatch):
    monkeypatch.setattr(calls, "BLOCK", 5000)
    table = TABLE.mask(np.random.default_rng(0).random(TABLE.shape) < missing)
    genotypes, g = (
        mme.genotypes(table, min_frequency=0),
        0.9 * vanraden(table, p) + 0.1 * np.eye(90),
    )
    assert_allclose(matrix_of(mme.genomic(genotypes, frequencies=p, blend=0.1)), g, atol=1e-10)
    related = mme.genomic(genotypes, frequencies=p, blend=0.1, core=table.index[::3])
    assert_allclose(matrix_of(related), apy(g, np.arange(90) % 3 == 0), atol=1e-10)


def test_quality_control_reports_what_it_removes():
    table = TABLE.astype(float).assign(rare=[1] + [0] * 89, patchy=[np.nan] * 20 + [1] * 70)
    table.loc["a5", table.columns[:100]], table.loc["twin"] = np.nan, table.loc["a50"]
    genotypes = mme.genotypes(table)
    assert {"a5", "rare", "patchy"} <= set(genotypes.removed.name)
    assert genotypes.duplicates == [("a50", "twin")]
    assert "Removed 1 animals for a call rate below 0.9: 'a5'" in repr(genotypes)
    with pytest.raises(ValueError, match="animal a0 has -1 at marker"):
        mme.genotypes(TABLE - 1)


def test_every_format_gives_the_same_values_with_alleles_matched_by_name(tmp_path):
    from bed_reader import to_bed

    table = TABLE.astype(float).mask(np.random.default_rng(0).random(TABLE.shape) < 0.01)
    names = {
        "iid": table.index,
        "sid": table.columns,
        "allele_1": ["A"] * 300,
        "allele_2": ["C"] * 300,
    }
    to_bed(tmp_path / "g.bed", table.to_numpy(copy=True), properties=names)
    (tmp_path / "g.bim").write_text((tmp_path / "g.bim").read_text().replace("\t", " ", 7))
    table.rename_axis("id").to_csv(tmp_path / "g.csv")
    heads = pd.DataFrame(
        {"FID": 1, "IID": table.index, "PAT": 0, "MAT": 0, "SEX": 0, "PHENOTYPE": -9}, table.index
    )
    heads.join((2 - table).add_suffix("_C")).to_csv(
        tmp_path / "g.raw", sep=" ", na_rep="NA", index=False
    )
    sites = [
        f"1\t{j + 1}\t{m}\tA\tC\t.\t.\t.\tGT\t"
        + "\t".join(table[m].map({0: "1/1", 1: "0|1", 2: "0/0"}).fillna("./."))
        for j, m in enumerate(table)
    ]
    head = [
        "##fileformat=VCFv4.2",
        "##contig=<ID=1>",
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="">',
    ]
    head.append("#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\t" + "\t".join(table.index))
    (tmp_path / "g.vcf").write_text("\n".join([*head, *sites[::-1], ""]))
    (tmp_path / "g.snp").write_text(
        "".join(
            f"{i:5} {''.join(map(str, row))}\n" for i, row in table.fillna(5).astype(int).iterrows()
        )
    )

    fit = mme.fit(
        "y ~ herd + (1 | animal)",
        RECORDS,
        related={"animal": mme.genomic(mme.genotypes(tmp_path / "g.bed"))},
    )
    assert "G is singular" in str(fit)
    fit.save(tmp_path / "fit")
    for suffix in ("bed", "csv", "raw", "vcf"):
        assert_allclose(
            mme.load(tmp_path / "fit").genomic_values(tmp_path / f"g.{suffix}").ebv,
            fit.breeding_values().ebv,
            atol=1e-4,
        )
    assert_allclose(*(mme.genotypes(tmp_path / name).frequencies for name in ("g.snp", "g.bed")))
    to_bed(
        tmp_path / "other.bed",
        table.to_numpy(copy=True),
        properties=names | {"allele_2": ["G"] * 300},
    )
    with pytest.raises(ValueError, match="has the alleles A/G, and had A/C"):
        fit.genomic_values(tmp_path / "other.bed")


def test_two_genomic_terms():
    halves = {
        name: mme.genomic(mme.genotypes(TABLE.iloc[:, j::2]), ridge=0.01)
        for j, name in enumerate(["animal", "copy"])
    }
    check_derivatives(
        mme.fit(
            "y ~ herd + (1 | animal) + (1 | copy)",
            RECORDS.assign(copy=RECORDS.animal),
            related=halves,
        )
    )


@pytest.mark.parametrize(("tau", "omega", "core"), [(1, 1, None), (1.2, 0.8, None), (1, 1, 20)])
def test_single_step_matches_dense_h(tau, omega, core, monkeypatch):
    a, table, pedigree = oracle.tabular(PARENTS).to_numpy(), TABLE[40:], mme.pedigree(PARENTS)
    g, off = 0.95 * vanraden(table) + 0.05 * a[40:, 40:], ~np.eye(50, dtype=bool)
    means = [[1, np.diag(g).mean()], [1, g[off].mean()]]
    offset, scale = np.linalg.solve(means, [np.diag(a)[40:].mean(), a[40:, 40:][off].mean()])
    options = {"tau": tau, "omega": omega, "core": core}
    h = mme.single_step(pedigree, mme.genotypes(table, min_frequency=0), **options)
    g, inverse = apy(offset + scale * g, np.isin(np.arange(50), h.link.core)), np.linalg.inv(a)
    inverse[40:, 40:] += tau * np.linalg.inv(g) - omega * np.linalg.inv(a[40:, 40:])
    assert_allclose(matrix_of(h), np.linalg.inv(inverse), atol=1e-9)
    assert_allclose(h.diagonal, np.diag(np.linalg.inv(inverse)))
    records = pd.concat([RECORDS, RECORDS[:1].assign(animal="stray")])
    fit = mme.fit("cbind(y, y2) ~ herd + (1 | animal)", records, related={"animal": h})
    check_derivatives(fit)

    for module in (genomic, single_step):
        monkeypatch.setattr(module, "FORMED", 0)
    h = mme.single_step(pedigree, mme.genotypes(table, min_frequency=0), **options)
    rough = mme.fit(
        "cbind(y, y2) ~ herd + (1 | animal)",
        records,
        related={"animal": h},
        variances=fit.covariances(),
        solver="iterative",
    )
    assert_allclose(rough.random_effects(), fit.random_effects(), atol=1e-4)
    assert "no information from genotypes" in str(rough)
    draws = h.colour(np.random.default_rng(0).normal(size=(90, 20_000)))
    assert_allclose(np.cov(draws), np.linalg.inv(inverse), atol=0.07)


def test_mismatched_ids_are_refused_and_single_conflicts_removed():
    pedigree, shuffled = (
        mme.pedigree(PARENTS),
        TABLE.set_axis(np.random.default_rng(0).permutation(TABLE.index)),
    )
    for conflicts, message in (
        (0.01, "pairs of parent and offspring conflict"),
        (1, "G and A22 have a correlation"),
    ):
        with pytest.raises(ValueError, match=message):
            mme.single_step(pedigree, mme.genotypes(shuffled), conflicts=conflicts)
    table = TABLE.copy()
    table.loc["a89"] = 2 - table.loc["a89"]
    assert "for a conflict with a parent: 'a89'" in repr(
        mme.single_step(pedigree, mme.genotypes(table))
    )


def test_single_step_with_groups_from_the_command_line(tmp_path):
    PARENTS.replace({"sire": {"0": "-1"}, "dam": {"0": "-2"}}).to_csv(
        tmp_path / "p.csv", index=False
    )
    RECORDS.to_csv(tmp_path / "d.csv", index=False)
    TABLE[40:].to_csv(tmp_path / "g.csv")
    options = [
        f"--pedigree=animal={tmp_path}/p.csv",
        f"--genotypes=animal={tmp_path}/g.csv",
        "--out",
        tmp_path / "out",
    ]
    assert "G and A22" in run("fit", "y ~ herd + (1 | animal)", tmp_path / "d.csv", *options).stdout
    assert len(pd.read_csv(tmp_path / "out" / "marker_effects_animal.csv")) > 250
