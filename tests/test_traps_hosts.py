"""Threads, forks, signals, new processes and restricted installs."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from conftest import simulate
from numba.core import caching
from numpy.testing import assert_allclose
from test_traps import crossed

import sparsemme as mme
from sparsemme.linalg.factor import Factor

PACKAGE = Path(mme.__file__).parent
PATIENCE = 300  # seconds before a hang is called one; enough to compile every kernel
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and file modes")
forks = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def blas_threads():
    return {
        own["num_threads"] for own in threadpoolctl.threadpool_info() if own["user_api"] == "blas"
    }


def python(code, *arguments, **options):
    """What a new interpreter prints, as JSON."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def fit_calling(progress):
    return mme.fit("y ~ x + (1 | g)", simulate(), control=mme.Control(progress=progress))


def test_small_fits_use_one_blas_thread_and_give_the_setting_back():
    def fail(_):
        raise KeyboardInterrupt

    seen = set()
    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        fit = fit_calling(lambda _: seen.update(blas_threads()))
        assert seen == {1} and blas_threads() == {2}
        assert fit.bootstrap(200, pool).notna().all(axis=None)
        assert blas_threads() == {2}
        with pytest.raises(KeyboardInterrupt):
            fit_calling(fail)
        assert blas_threads() == {2}


def test_fits_in_worker_threads_use_one_blas_thread():
    seen = set()
    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(2) as pool:
        list(pool.map(fit_calling, [lambda _: seen.update(blas_threads())] * 4))
    assert seen == {1}


def test_the_blas_setting_comes_back_when_the_first_fit_to_start_is_not_the_last_to_end():
    started, ended, futures = threading.Event(), threading.Event(), []

    def outlast(_):
        started.set()
        assert ended.wait(PATIENCE)

    def start_another(_):
        if not futures:
            futures.append(pool.submit(fit_calling, outlast))
            assert started.wait(PATIENCE)

    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        fit_calling(start_another)
        ended.set()
        assert futures[0].result().converged
        assert blas_threads() == {2}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
@pytest.mark.parametrize("limit", ["mask", "setting"])
def test_one_allowed_core_means_one_thread_at_a_time(limit, monkeypatch):
    """A fit that is large enough to be shared starts no helper beside the calling thread."""
    submit, helpers, blas = ThreadPoolExecutor.submit, [], set()
    factorise = Factor.factorise

    def counted(pool, task, *arguments):
        def watched():
            blas.update(blas_threads())
            return task(*arguments)

        if sys._getframe(1).f_code.co_name != "wide":  # whose caller only waits
            helpers.append(task)
        return submit(pool, watched)

    def looking(factor):
        blas.update(blas_threads())
        return factorise(factor)

    monkeypatch.setattr(ThreadPoolExecutor, "submit", counted)
    monkeypatch.setattr(Factor, "factorise", looking)
    data, cores = crossed(120_000, a=3000, b=1200), os.sched_getaffinity(0)

    def fit(threads):
        held, control = {"a": 1, "b": 1, "Residual": 1}, mme.Control(threads=threads)
        return mme.fit("y ~ x + (1 | a) + (1 | b)", data, variances=held, control=control).loglik

    with threadpoolctl.threadpool_limits(2, "blas"):
        try:
            os.sched_setaffinity(0, {min(cores)} if limit == "mask" else cores)
            alone = fit(None if limit == "mask" else 1)
        finally:
            os.sched_setaffinity(0, cores)
        assert not helpers and blas == {1}
        assert fit(2) == pytest.approx(alone, abs=1e-7)
    assert helpers


def test_one_fit_answers_several_threads_at_once(data):
    questions = [
        lambda fit: fit.random_effects("g", se="conditional"),
        lambda fit: fit.random_effects("g", se="prediction"),
        lambda fit: fit.predict(data, se=True),
        lambda fit: fit.fixed_effects("kenward-roger"),
        lambda fit: fit.anova(),
        lambda fit: fit.bootstrap(2),
        lambda fit: fit.refit(data.z + data.y).fixed_effects(),
    ]
    formula, together = "y ~ x + f + (x | g) + (1 | h)", threading.Barrier(len(questions))
    wanted = [question(mme.fit(formula, data)) for question in questions]

    def ask(question, fit):
        together.wait(PATIENCE)
        return question(fit)

    with ThreadPoolExecutor(len(questions)) as pool:
        for _ in range(3):
            found = pool.map(ask, questions, [mme.fit(formula, data)] * len(questions))
            for pair in zip(found, wanted, strict=True):
                assert_allclose(*pair, rtol=1e-6)


def in_a_fork(task, patience=60):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=lambda: theirs.send(task()))
    child.start()
    theirs.close()
    try:
        assert ours.poll(patience), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


@posix
@forks
def test_a_forked_child_uses_and_refits_its_parents_fit(data):
    fit = mme.fit("y ~ x + (x | g) + (1 | h)", data)

    def task():
        return np.c_[fit.predict(data, se=True), fit.refit(data.y + data.z).fitted()]

    wanted = task()
    assert_allclose(in_a_fork(task), wanted)


@pytest.fixture
def pause(monkeypatch):
    """Starts a task on a thread, and holds it at its first factorisation until the test ends."""
    reached, resume, factorise = threading.Event(), threading.Event(), Factor.factorise

    def held(factor):
        if not reached.is_set():
            reached.set()
            resume.wait()
        return factorise(factor)

    with ThreadPoolExecutor(1) as pool:

        def start(task):
            monkeypatch.setattr(Factor, "factorise", held)
            pool.submit(task)
            assert reached.wait(PATIENCE)

        yield start
        resume.set()


@posix
@forks
def test_a_fork_while_another_thread_is_fitting(data, pause):
    def task():
        return mme.fit("y ~ x + (x | g)", data).loglik

    wanted = task()
    pause(task)
    assert in_a_fork(task) == pytest.approx(wanted, abs=1e-9)


@posix
@forks
def test_a_fork_while_another_thread_is_using_the_same_fit(data, pause):
    fit = mme.fit("y ~ x + (x | g)", data)
    wanted = fit.predict(data, se=True)
    pause(lambda: fit.bootstrap(1))
    assert_allclose(in_a_fork(lambda: fit.predict(data, se=True), patience=10), wanted)


@posix
@forks
def test_a_fork_while_another_thread_is_summarising_another_fit(data, pause):
    def task():
        return str(mme.fit("y ~ x + (x | g)", data))

    wanted, other = task(), mme.fit("y ~ z + (1 | h)", data)
    pause(other.summary)
    assert in_a_fork(task, patience=10) == wanted


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


BARE_FIT = """
import json, sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))
import pandas, sparsemme
fit = sparsemme.fit("y ~ x + (x | g)", pandas.read_csv(sys.argv[1]))
print(json.dumps([sparsemme.__file__, fit.loglik, str(fit)]))
"""
EXTRAS = [
    "rpy2",
    "sksparse",
    "mpi4py",
    "matplotlib",
    "polars",
    "pyreadstat",
    "bed_reader",
    "cyvcf2",
]


@posix
def test_a_fit_from_a_read_only_install_without_extras(data, tmp_path):
    """A file in the place of each __pycache__ stops even root, whom modes do not."""
    wanted = mme.fit("y ~ x + (x | g)", data)
    summary, site, home = str(wanted), tmp_path / "site", tmp_path / "home"
    data.to_csv(tmp_path / "d.csv", index=False)
    shutil.copytree(PACKAGE, site / "sparsemme", ignore=shutil.ignore_patterns("__pycache__"))
    assert {path.suffix for path in site.rglob("*.*")} <= {".py", ".typed"}
    locator = getattr(caching, "UserWideCacheLocator", None) or caching._UserWideCacheLocator
    for source in site.rglob("__init__.py"):
        (source.parent / "__pycache__").touch()
        # The user's cache gets this checkout's kernels, which would take long to compile again.
        cache = home / "numba" / locator.get_suitable_cache_subpath(str(source))
        cache.mkdir(parents=True)
        for kernel in (PACKAGE.parent / source.parent.relative_to(site)).glob("__pycache__/*.nb?"):
            shutil.copy(kernel, cache)
    before = listing(site)
    environment = os.environ | {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(home)}
    try:
        for path in before:
            path.chmod(0o555)
        origin, loglik, text = python(
            BARE_FIT, tmp_path / "d.csv", *EXTRAS, env=environment, cwd=site
        )
    finally:
        for path in before:
            path.chmod(0o755)
    assert Path(origin).resolve().is_relative_to(site.resolve())
    assert loglik == pytest.approx(wanted.loglik, abs=1e-8)
    assert text == summary
    assert listing(site) == before


def test_a_large_fit_saves_small_and_predicts_in_a_new_process(tmp_path):
    data, path = crossed(100_000, g=200), tmp_path / "fit.mme"
    fit = mme.fit("y ~ x + (1 | g)", data)
    fit.save(path)
    with zipfile.ZipFile(path) as archive:
        assert sum(member.file_size for member in archive.infolist()) < data.y.nbytes / 2
    new = {"x": [0.5, -1.0], "g": [7, 1000]}
    code = (
        "import json, sys, sparsemme; fit = sparsemme.load(sys.argv[1]); "
        "print(fit.predict(json.loads(sys.argv[2]), se=True).to_numpy().tolist())"
    )
    assert_allclose(python(code, path, json.dumps(new)), fit.predict(new, se=True))


def interrupt(formula, data, out, when):
    """Runs `fit`, and sends it SIGINT once `when` matches a name in its results folder."""
    data.to_csv(table := out.with_name("d.csv"), index=False)
    command = [sys.executable, "-m", "sparsemme", "fit", formula, table, "--out", out]
    # A background job ignores SIGINT, and a child would inherit that.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    finally:
        signal.signal(signal.SIGINT, handler)
    with child:
        try:
            while not any(out.glob(when)):
                with pytest.raises(subprocess.TimeoutExpired):
                    child.wait(0.005)
            child.send_signal(signal.SIGINT)
            printed, said = child.communicate(timeout=PATIENCE)
        finally:
            child.kill()
    said = [line for line in said.splitlines() if "compiling" not in line]
    assert (child.returncode, printed, said) == (130, "", ["Interrupted."])


@posix
def test_sigint_stops_the_iterations_and_leaves_only_a_checkpoint(tmp_path):
    out, checkpoint = tmp_path / "out", ".sparsemme-checkpoint.json"
    interrupt("y ~ x + (x | a) + (x | b)", crossed(20_000, a=700, b=700), out, checkpoint)
    assert [path.name for path in out.iterdir()] == [checkpoint]  # convergence would remove it
    with pytest.raises(ValueError, match="cannot read"):
        mme.load(out)


@posix
def test_sigint_while_results_are_written_leaves_none_of_them(tmp_path):
    out = tmp_path / "out"
    interrupt("y ~ x + (1 | g)", simulate(), out, "*/fixed_effects.csv")
    assert list(out.glob("*")) == []
