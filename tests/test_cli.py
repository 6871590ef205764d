import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from conftest import herd, simulate, visits
from numpy.testing import assert_allclose

import sparsemme as mme
from sparsemme.cli import report
from sparsemme.cli.main import commands


def run(*arguments):
    return CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_example_run_pedigree_and_predict(tmp_path):
    assert run("example", tmp_path).exit_code == 0
    assert run("example", tmp_path).exit_code == 2
    facts = json.loads(run("run", tmp_path / "model.toml", "--json").stdout)
    assert facts["variance_components"]["animal"]["estimate"] == pytest.approx(0.3, abs=0.1)
    values = pd.read_csv(tmp_path / "results" / "breeding_values_animal.csv", index_col="id")
    assert_allclose(values, mme.load(tmp_path / "results").breeding_values())
    assert "2,400" in run("pedigree", tmp_path / "pedigree.csv").stdout
    predicted = run("predict", tmp_path / "results", tmp_path / "records.csv").stdout
    assert len(predicted.splitlines()) == facts["nobs"] + 1
    (tmp_path / "model.toml").write_text('formula = "y ~ 1"\ndata = "d"\n[control]\nthread = 1\n')
    assert "did you mean 'threads'" in run("run", tmp_path / "model.toml").stderr


def test_results_are_inert_and_never_damaged(tmp_path, monkeypatch):
    data, out = simulate(), tmp_path / "out"
    data.assign(g="=cmd|" + data.g, f="<b>" + data.f).to_csv(tmp_path / "d.csv", index=False)
    command = ["fit", "y ~ f + (1 | g)", tmp_path / "d.csv", "--out", out]
    assert run(*command).exit_code == 0
    assert pd.read_csv(out / "random_effects_g.csv").g[0] == "'=cmd|g00"
    page = (out / "report.html").read_text()
    assert (
        "&lt;b&gt;" in page
        and "<b>" not in page
        and "data:image/png" in page
        and "http" not in page[:2000]
    )

    (out / "notes.txt").write_text("mine")
    before = contents(out)
    assert run("fit", "y ~ oops", *command[2:]).exit_code == 2
    with monkeypatch.context() as patch:
        patch.setattr(report, "report", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert run("fit", "y ~ (1 | h)", *command[2:]).exit_code == 130
    assert contents(out) == before
    assert run("fit", "y ~ (x | h)", *command[2:], "--max-iterations", 1).exit_code == 3
    assert before.items() <= contents(out).items()
    assert run("fit", "y ~ (1 | h)", *command[2:]).exit_code == 0
    assert {"notes.txt", "random_effects_h.csv"} <= contents(out).keys()
    assert "random_effects_g.csv" not in contents(out)
    (out / "summary.txt").write_text("edited")
    assert "left alone" in run(*command).stderr
    assert (out / "summary.txt").read_text() == "edited"


def test_help_loads_no_numerical_library():
    code = (
        "import sys, sparsemme.cli.main; print(sorted({'numpy', 'pandas', 'numba'} & "
        "set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def saved_models():
    parents, records = herd()
    related = {"animal": mme.pedigree(parents.replace({"sire": {"0": "-1"}, "dam": {"0": "-2"}}))}
    yield mme.fit("y ~ poly(x, 2) * f + (x | g) + (1 | h)", simulate()), simulate(1)
    yield mme.fit("cbind(y, y2) ~ herd + (1 | animal)", records, related=related), records
    yield mme.fit("y ~ time", visits(), residual="ar1(time | subject, scale = arm)"), visits(1)


def test_a_loaded_fit_gives_what_the_fit_gave(tmp_path):
    for fit, new in saved_models():
        fit.save(tmp_path / "fit.mme")
        mme.load(tmp_path / "fit.mme").save(tmp_path / "again.mme")
        loaded = mme.load(tmp_path / "again.mme")
        assert str(loaded) == str(fit)
        assert_allclose(*(f.predict(new, interval="prediction") for f in (loaded, fit)), rtol=1e-7)
        assert_allclose(loaded.fixed_covariance(), fit.fixed_covariance(), atol=1e-12)
        for name in fit.layout.terms:
            assert_allclose(*(f.random_effects(name, "conditional") for f in (loaded, fit)))
            pd.testing.assert_frame_equal(loaded.breeding_values(name), fit.breeding_values(name))
    with pytest.raises(ValueError, match="training rows"):
        loaded.residuals()


def test_format_1_still_opens():
    fit = mme.load(Path(__file__).parent / "format-1.mme")
    assert fit.loglik == pytest.approx(-313.3248191)
    new = {"x": [1.0], "herd": ["h1"], "animal": ["a50"]}
    assert_allclose(fit.predict(new, se=True).iloc[0], [1.054760342, 0.551084934])
    assert len(fit.breeding_values()) == 90
    assert "Satterthwaite" in str(fit)


def test_wrong_truncated_and_newer_files_are_refused(tmp_path):
    good = (Path(__file__).parent / "format-1.mme").read_bytes()
    for content in (b"y,x\n1,2\n", good[: len(good) // 2], good[:300] + b"\xff" * 8 + good[308:]):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(ValueError, match="not a saved fit, or is truncated or damaged"):
            mme.load(tmp_path / "bad")
    with zipfile.ZipFile(tmp_path / "new", "w") as archive:
        archive.writestr("sparsemme.json", '{"format": 2, "written by": "9.0"}')
    with pytest.raises(ValueError, match="newer"):
        mme.load(tmp_path / "new")
    (tmp_path / "mine").write_text("keep")
    with pytest.raises(ValueError, match="left alone"):
        mme.load(Path(__file__).parent / "format-1.mme").save(tmp_path / "mine")


def test_an_interrupted_fit_goes_on_from_its_checkpoint(data, tmp_path):
    def interrupt(progress):
        if progress.iteration == 2:
            raise KeyboardInterrupt

    path, whole = tmp_path / "checkpoint", mme.fit("y ~ x + (x | g)", data)
    with pytest.raises(KeyboardInterrupt):
        mme.fit("y ~ x + (x | g)", data, control=mme.Control(checkpoint=path, progress=interrupt))
    resumed = mme.fit("y ~ x + (x | g)", data, control=mme.Control(checkpoint=path))
    assert resumed.history.loglik[0] == pytest.approx(whole.history.loglik[2])
    assert not path.exists()


def test_a_bare_memory_error_is_explained(monkeypatch):
    def exhausted(_):
        raise MemoryError

    monkeypatch.setattr("sparsemme.cli.job.run", exhausted)
    done = run("fit", "y ~ 1", "d.csv")
    assert (done.exit_code, done.stderr) == (4, "Error: out of memory\n")
