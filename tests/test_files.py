"""Each ordinary way of saving a table gives the clean file's numbers, or a message."""

import csv
import gzip
import random
import re

import numpy as np
import pandas as pd
import pytest
from conftest import herd, simulate
from numpy.testing import assert_allclose
from test_traps import at_most

import sparsemme as mme
from sparsemme.cli.model_file import read_model
from sparsemme.cli.output import as_csv
from sparsemme.io.tables import Needs, as_table

DATA = simulate(rows=60, groups=8).round(2).assign(f=lambda d: d.f + "é")
CLEAN, FORMULA = DATA.to_csv(index=False), "y ~ x + f + (1 | g)"
LINES = CLEAN.splitlines()

SAVED = {
    "semicolons and decimal commas": DATA.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": DATA.to_csv(index=False, decimal=","),
    "tabs": DATA.to_csv(index=False, sep="\t"),
    "tabs and decimal commas": DATA.to_csv(index=False, sep="\t", decimal=","),
    "bars": DATA.to_csv(index=False, sep="|"),
    "aligned": DATA.to_string(index=False),
    "row names from R": DATA.rename(index=str).to_csv(sep=" ", quoting=2, index_label=False),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": "Weights of y, by g,,,,,,\n\nExported 2024\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,\n", 5),
    "stray spaces": CLEAN.replace(",", " , "),
    "upper case": LINES[0].upper() + CLEAN[len(LINES[0]) :],
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "joined files": "\n".join([*LINES[:20], LINES[0], *LINES[20:]]),
    "missing values": CLEAN
    + "".join(f"{w},1,1,aé,1,g01,h1\n" for w in ("NA", ".", "*", "n/a", "", "-")),
}


def written(tmp_path, content, name="data.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def assert_clean(source):
    pd.testing.assert_frame_equal(*(mme.fit(FORMULA, d).fixed_effects() for d in (source, DATA)))


@pytest.mark.parametrize("kind", SAVED)
def test_ways_of_saving(kind, tmp_path):
    assert_clean(written(tmp_path, SAVED[kind]))


def test_options_and_binary_formats(tmp_path):
    import pyreadstat

    path = written(tmp_path, "\n".join([*LINES[1:], "-999.0,1,1,aé,1,g01,h1"]).replace(",", "  "))
    assert_clean(mme.File(path, columns=list(DATA), missing=-999))
    assert_clean(mme.File(path, columns=list(DATA), missing={"y": [-999]}))
    with pytest.raises(ValueError, match="has no header"):
        mme.fit(FORMULA, path)
    DATA.to_excel(tmp_path / "d.xlsx", index=False, startrow=2)
    DATA.to_parquet(tmp_path / "d.parquet")
    for suffix, write in {"sav": "sav", "dta": "dta", "xpt": "xport"}.items():
        getattr(pyreadstat, f"write_{write}")(DATA, str(tmp_path / f"d.{suffix}"))
    for suffix in ("xlsx", "parquet", "sav", "dta", "xpt"):
        assert_clean(tmp_path / f"d.{suffix}")
        with pytest.raises(ValueError, match="cannot read"):
            mme.fit(FORMULA, written(tmp_path, "no table", f"bad.{suffix}"))


@pytest.mark.parametrize(
    "style", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%b-%Y", "%B %d, %Y"]
)
def test_dates_are_days(style, tmp_path):
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(60) * 7 % 90, "D")
    path = written(tmp_path, DATA.assign(x=dates.strftime(style)).to_csv(index=False))
    assert_allclose(*(mme.fit(FORMULA, d).fixed_effects() for d in (path, DATA.assign(x=dates))))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + CLEAN + "1,oops,1,a,1,g01,h1\n", "'x' has 'oops' at line 64"),
        (CLEAN + "1,1,1,a,1,g01,h1,9\n", "line 62 .* has 8 fields"),
        (DATA.to_string(index=False) + "\n1 1 a 1 g01 h1\n", "line 62 .* has 6 fields"),
        (CLEAN + '1,1,1,"a,1,g01,h1\n', "line 62 .* never closed"),
        (DATA[["g", "y", "x", "f"]].to_csv(index=False) + "Total,9,9,\n", "line 62 .* totals"),
        (
            DATA.assign(y=range(60), x="1,234")[["y", "x", "f", "g"]].to_csv(index=False, sep=";"),
            "decimal mark or a thousands",
        ),
        (DATA.assign(x="01/02/2024").to_csv(index=False), "the day or the month"),
        (DATA.assign(x=DATA.x.astype(str) + " kg").to_csv(index=False), "a number with a unit"),
        (LINES[0], "no rows"),
        ("", "is empty"),
        (b"\x00\x01\x02\xff" * 50, "not a text file"),
        (gzip.compress(CLEAN.encode())[:-30], "cannot read"),
    ],
    ids=lambda value: value if len(value) < 40 and isinstance(value, str) else "",
)
def test_nothing_is_silently_misread(content, message, tmp_path):
    with pytest.raises(mme.SparseMMEError, match=message):
        mme.fit(FORMULA, written(tmp_path, content))


def test_ids_stay_text_and_the_summary_says_how_columns_were_read(tmp_path):
    ids = ["7", "007", "12345678901234567", "12345678901234568"]
    data = DATA.assign(g=ids * 15, f=["a", "A", "b"] * 20, k=[9, 10] * 30)
    fit = mme.fit(FORMULA + " + factor(k)", written(tmp_path, data.to_csv(index=False)))
    assert list(fit.random_effects().index) == ids
    assert "factor(k)10" in fit.fixed_effects().index
    assert "x: number" in str(fit) and "f: factor of 3 levels" in str(fit)
    assert "differ only by case or spaces, and are kept apart: 'A', 'a'" in str(fit)
    assert_allclose(fit.predict(tmp_path / "data.csv"), fit.fitted())


@pytest.mark.parametrize(
    "header", ["", "id sire dam\n", "Herd book\n\nTier Vater Mutter\n", "# id sire dam\n"]
)
@pytest.mark.parametrize("separator", [" ", ",", ";", "\t"])
def test_pedigree_files(header, separator, tmp_path):
    parents = herd()[0][::-1]
    header = re.sub(r"(?<=[rd]) (?=sire|Vater|Mutter)| (?=dam)", separator, header)
    path = written(tmp_path, header + parents.to_csv(index=False, header=False, sep=separator))
    pd.testing.assert_series_equal(mme.pedigree(path).inbreeding, mme.pedigree(parents).inbreeding)


def test_matrix_files(tmp_path):
    k, ids = (
        np.array([[2, 0.5, 0], [0.5, 1, 0.25], [0, 0.25, 1]]),
        written(tmp_path, "a\nb\nc\n", "ids"),
    )
    triplets = [f"{i + 1} {j + 1} {k[i, j]}" for i in range(3) for j in range(i + 1) if k[i, j]]
    files = {"k.giv": "!LDET 1\n" + "\n".join(triplets), "k.grm": "2\n.5 1\n0 2.5d-1 1\n"}
    inverse, plain = (
        mme.relationship(written(tmp_path, text, name), ids) for name, text in files.items()
    )
    assert_allclose(inverse.prior.times(np.eye(3)), k)
    assert_allclose(plain.prior.times(k), np.eye(3), atol=1e-12)
    with pytest.raises(ValueError, match="is an inverse"):
        mme.relationship(written(tmp_path, "1 1 1\n", "gi"), ids)
    with pytest.raises(ValueError, match="line 2 of"):
        mme.relationship(written(tmp_path, "1 1 1\n1 4 1\n", "gi"), ids, inverse=True)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ " + "x + " * 30_000 + "x", "limit is 100,000"),
        ("y ~ " + "(" * 5000 + "x" + ")" * 5000, "nesting deeper"),
        ("y ~ " + "*".join(f"I(x^{i})" for i in range(40)), "more than 5,000 terms"),
        ("y ~ factor(x):factor(y):factor(z):factor(w):g:h", "limit for a formula"),
        ("y ~ poly(x, 1e9)", "from 1 to 200"),
        ("y ~ (0 + factor(x):factor(z) | g)", "limit is 100"),
    ],
    ids=range(6),
)
def test_limits_are_refused_before_allocation(formula, message):
    with at_most(60), pytest.raises(mme.SparseMMEError, match=message):
        mme.fit(formula, DATA)


def test_a_decompression_bomb_is_refused(tmp_path):
    path = written(tmp_path, gzip.compress(b"0" * 10**7) * 500)
    with at_most(150), pytest.raises(ValueError, match="expands to over 100 MB"):
        mme.fit(FORMULA, path)


def mutations(seeds, pieces, count):
    rng = random.Random(0)
    for _ in range(count):
        tokens = re.findall(r"\w+|\s+|.", rng.choice(seeds))
        for _ in range(rng.choice([1, 1, 2])):
            place = rng.randrange(len(tokens))
            tokens[place : place + rng.randint(0, 1)] = [
                rng.choice([*pieces, "", rng.choice(tokens)])
            ]
        yield "".join(tokens)


@pytest.mark.filterwarnings("ignore::sparsemme.ConvergenceWarning")
def test_fuzzed_formulas_raise_only_our_errors():
    seeds = [
        "log(w) ~ poly(x, 2) * f + offset(z) + (x || g)",
        "y ~ ns(x, df = 2) + I(x > 2 & f == 'a') + cs(0 + f | g, hom = TRUE)",
        "cbind(y, z) ~ scale(x) + relevel(factor(h), 'h1') + (1 | joint(g, h))",
        "y ~ (x + z)^2 - 1 + bs(z, knots = c(2, 3)) + ifelse(x > 1, mean(z), 0) + (1 | g/h)",
    ]
    pieces = [
        *"()~|+-*/:^,=!`'0129 xfg",
        "1e999",
        "-1",
        "c(",
        "||",
        "%in%",
        "TRUE",
        "pi",
        "()",
        "é",
    ]
    outcomes = []
    for formula in mutations(seeds, pieces, 1500):
        try:
            outcomes.append(mme.fit(formula, DATA, control=mme.Control(max_iterations=2)).nobs > 0)
        except mme.SparseMMEError:
            outcomes.append(False)
    assert 50 < sum(outcomes) < 1000


def test_fuzzed_model_files_raise_only_our_errors(tmp_path):
    seed = (
        'formula = ["y ~ (1 | g)"]\n[data]\npath = "d.csv"\nmissing = {y = [0]}\n'
        "[variances]\ng = [[1]]\n"
        '[related.g]\npedigree = {path = "p", inbreeding = false}\n[control]\nthreads = 1\n'
    )
    refused = 0
    for text in mutations(
        [seed], [*"[]{}=\"'.,\n#01", "true", "nan", "1979-05-27", "[" * 2000, "path"], 1500
    ):
        try:
            assert "formula" in read_model(written(tmp_path, text, "m.toml"))
        except mme.SparseMMEError:
            refused += 1
    assert refused > 500


def test_a_named_encoding_is_used_as_it_is(data, tmp_path):
    data = data.assign(g="Žďár " + data.g)
    for encoding in ("utf-8-sig", "cp1250"):
        data.to_csv(path := tmp_path / "d.csv", index=False, encoding=encoding)
        fit = mme.fit("y ~ x + (1 | g)", mme.File(path, encoding=encoding))
        assert set(fit.random_effects().index) == set(data.g)
    with pytest.raises(ValueError, match="unknown encoding: klingon"):
        mme.fit("y ~ x + (1 | g)", mme.File(path, encoding="klingon"))


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_large_files_are_read_and_written_as_small_ones(quoting, tmp_path, monkeypatch):
    table = pd.DataFrame(
        {
            "id": ["007", "7", "=1+1", 'a,"b"\nc', "é"],
            "whole": [1, 2, 3, 4, 2**53 + 1],
            "gaps": ["1.5", "NA", ".", "", "-2e3"],
            "words": ["0x10", "0x11", None, "0x12", "0x13"],
            "flag": [True, False, True, True, False],
        }
    )
    table.to_csv(tmp_path / "d.csv", index=False, quoting=quoting)
    found = []
    for limit in (10**9, 0):
        monkeypatch.setattr("sparsemme.io.text.LARGE", limit)
        monkeypatch.setattr("sparsemme.cli.output.LONG", limit)
        read = as_table(tmp_path / "d.csv", Needs(list(table), ["id"]))
        as_csv(read.frame, tmp_path / "out.csv")
        found.append(pd.read_csv(tmp_path / "out.csv").assign(line=read.lines))
    pd.testing.assert_frame_equal(*found, check_exact=True)
    assert found[1].id.tolist()[:3] == ["007", "7", "'=1+1"]
