"""Times whole commands in new processes, and the reading of large files."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import make
from national import evaluate, timed

from sparsemme.io.tables import Needs, as_table

SPARSEMME = [Path(sys.executable).with_name("sparsemme")]


def seconds(command, repeats=1, **variables):
    options = {"capture_output": True, "check": True, "env": os.environ | variables}
    return timed(lambda: subprocess.run(command, **options), repeats)[0]


with tempfile.TemporaryDirectory() as folder:
    small, large, path = make("sleepstudy"), make("cohort"), Path(folder) / "data.csv"
    small.data.to_csv(path, index=False)
    command = [*SPARSEMME, "fit", small.formula, path]
    script = f"library(lme4); lmer({small.formula}, read.csv('{path}'))"
    print(f"--help: {seconds([*SPARSEMME, '--help'], 5):.2f} s")
    print(f"the first fit, compiling: {seconds(command, NUMBA_CACHE_DIR=folder):.1f} s")
    ours = seconds(command, 5)
    print(f"sleepstudy: {ours:.2f} s; Rscript: {seconds(['Rscript', '-e', script], 5):.2f} s")
    text = large.data.to_csv(index=False)
    path.write_text(text)
    whole = seconds([*SPARSEMME, "fit", large.formula, path], 2)
    print(f"cohort: {whole:.2f} s; its warm fit: {timed(lambda: evaluate(large), 2)[0]:.2f} s")
    for copies in (1, 10):
        path.write_text(text + text.partition("\n")[2] * (copies - 1))
        needs = Needs(list(large.data), ["subject", "site"])
        print(f"reading {copies} million rows: {timed(lambda n=needs: as_table(path, n))[0]:.1f} s")
