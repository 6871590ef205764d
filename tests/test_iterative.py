import gc
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import herd, visits
from numpy.testing import assert_allclose
from test_traps import crossed
from workloads import dairy

import sparsemme as mme
from sparsemme.equations.system import System

HELD = {"animal": 0.3, "cow": 0.15, "Residual": 0.55}


@pytest.fixture(scope="module")
def cows():
    workload = dairy(np.random.default_rng(3), 0.05)
    related = {"animal": mme.pedigree(workload.pedigree)}
    return lambda data=workload.data, **options: mme.fit(
        workload.formula, data, related=related, **options
    ), workload


def test_solutions_reliabilities_and_warm_starts(cows, tmp_path):
    fit, workload = cows
    exact, rough = (fit(variances=HELD, solver=solver) for solver in ("direct", "iterative"))
    one, two = exact.breeding_values(), rough.breeding_values()
    assert (one.ebv - two.ebv).abs().max() < 1e-4 * 0.3**0.5
    assert one.reliability.corr(two.reliability) > 0.98
    assert (one.reliability - two.reliability).abs().mean() < 0.02
    assert two.approximate.all() and "approximate" in str(rough)
    assert np.isnan(rough.loglik) and "Log-likelihood" not in str(rough)
    fit(workload.data[:-20], variances=HELD, solver="iterative").save(tmp_path / "earlier")
    warm = fit(
        variances=HELD, solver="iterative", control=mme.Control(warm_start=tmp_path / "earlier")
    )
    assert warm.estimates.rounds < rough.estimates.rounds
    assert (one.ebv - warm.breeding_values().ebv).abs().max() < 1e-4 * 0.3**0.5
    with pytest.raises(ValueError, match="needs the equations' factor"):
        rough.random_effects("cow", se="conditional")


@pytest.mark.parametrize(
    "formula",
    ["cbind(y, y2) ~ herd + (1 | joint(animal, dam))", "y ~ herd + (x | animal) + (1 | dam)"],
)
def test_every_kind_of_term(formula):
    parents, records = herd()
    related = {"animal": mme.pedigree(parents.replace({"dam": {"0": "-1"}}), random_groups=True)}
    exact = mme.fit(formula, records, related=related)
    rough = mme.fit(
        formula, records, related=related, variances=exact.covariances(), solver="iterative"
    )
    error = (exact.random_effects("animal") - rough.random_effects("animal")).abs().max()
    assert (error < 1e-4 * np.diag(exact.covariances()["animal"]) ** 0.5).all()
    assert rough.breeding_values().reliability.corr(exact.breeding_values().reliability) > 0.8


@pytest.mark.parametrize(
    ("formula", "data", "residual"),
    [
        ("y ~ x + (1 | a) + (1 | b)", crossed(6000, a=400, b=150), None),
        (
            "y ~ x + (x | a) + (1 | none)",
            crossed(3000, a=300).assign(none=np.arange(3000) % 40),
            None,
        ),
        (
            "y ~ time + (1 | rater)",
            visits(subjects=200).assign(rater=lambda d: d.index % 37),
            "ar1(time | subject)",
        ),
    ],
)
def test_monte_carlo_reml_is_within_its_stated_error(formula, data, residual):
    exact = mme.fit(formula, data, residual=residual)
    fits = [mme.fit(formula, data, residual=residual, solver="iterative") for _ in range(2)]
    pd.testing.assert_frame_equal(*(fit.variance_components() for fit in fits))
    table = (
        fits[0]
        .variance_components()
        .join(exact.variance_components().add_suffix("_exact"))
        .dropna()
    )
    assert ((table.estimate - table.estimate_exact).abs() < 0.3 * table.se_exact).all()
    assert (table.mc_se < 0.1 * table.se_exact).all()
    assert_allclose(fits[0].fixed_effects(), exact.fixed_effects(), rtol=0.05)
    assert "MC.Error" in str(fits[0])


def test_auto_iterates_only_when_the_factor_will_not_fit():
    data, held = crossed(30_000, a=3000, b=3000), {"a": 1, "b": 1, "Residual": 1}
    for limit, solver in ((None, "direct"), (3e7, "iterative")):
        fit = mme.fit(
            "y ~ (1 | a) + (1 | b)", data, variances=held, control=mme.Control(memory_limit=limit)
        )
        assert f"solver: {solver}" in str(fit)


MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent)


def on_ranks(count, *arguments):
    return subprocess.run(
        [MPIEXEC, "-n", str(count), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=150,
    )


@pytest.mark.skipif(MPIEXEC is None, reason="the extra 'mpi' is not installed")
def test_mpi_ranks_agree_with_one_process_and_fail_together(cows, tmp_path):
    fit, workload = cows
    workload.data.to_csv(tmp_path / "d.csv", index=False)
    workload.pedigree.to_csv(tmp_path / "p.csv", index=False)
    lines = [
        f'formula = "{workload.formula}"',
        'data = "d.csv"',
        'out = "out"',
        'related.animal.pedigree = "p.csv"',
    ]
    (tmp_path / "m.toml").write_text(
        "\n".join(lines + [f"variances.{k} = {v}" for k, v in HELD.items()])
    )
    command, serial = (
        [sys.executable, "-m", "sparsemme", "run", tmp_path / "m.toml"],
        fit(variances=HELD, solver="iterative"),
    )
    for count in (2, 4):
        assert json.loads(on_ranks(count, *command, "--json").stdout)["solver"] == "iterative"
        assert_allclose(
            mme.load(tmp_path / "out").breeding_values().ebv,
            serial.breeding_values().ebv,
            atol=5e-5,
        )
    (tmp_path / "bad.toml").write_text(
        (tmp_path / "m.toml").read_text().replace("d.csv", "gone.csv")
    )
    failed = on_ranks(1, *command, ":", "-n", 1, *command[:-1], tmp_path / "bad.toml")
    assert failed.returncode != 0 and "rank 1: cannot read" in failed.stderr


@pytest.mark.parametrize("solver", ["direct", "iterative"])
def test_a_workspace_is_freed_without_the_collector(cows, solver):
    gc.collect()
    gc.disable()
    try:
        count = sum(isinstance(own, System) for own in gc.get_objects())
        cows[0](variances=HELD, solver=solver).breeding_values()
        assert sum(isinstance(own, System) for own in gc.get_objects()) == count
    finally:
        gc.enable()
