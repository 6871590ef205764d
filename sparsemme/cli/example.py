"""A small simulated herd, and the model file that evaluates it."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd

import sparsemme as mme
from sparsemme.errors import InputError
from sparsemme.io.files import file_errors

MODEL = """\
# Milk yields of a simulated herd. The true variances are 0.30, 0.15 and 0.55.
# ide(animal) is the cow's permanent environment. Paths are relative to this file.
formula = "milk ~ factor(parity) + herd_year + (1 | animal) + (1 | ide(animal))"
data = "records.csv"
out = "results"

[related.animal]
pedigree = "pedigree.csv"

# To solve at known variances, without estimating them:
# [variances]
# animal = 0.30
# "ide(animal)" = 0.15
# Residual = 0.55
"""
YEARS, BORN, BULLS, HERDS = 6, 400, 20, 8


def _herd() -> tuple[pd.DataFrame, pd.DataFrame]:
    """The pedigree and the records. Each year's first animals are bulls, and sire the next's."""
    random = np.random.default_rng(1)
    size = YEARS * BORN
    year, place = np.divmod(np.arange(size), BORN)
    ids = np.array([f"A{i + 1:04}" for i in range(size)])
    parents = pd.DataFrame({"animal": ids})
    for role, low, high in (("sire", 0, BULLS), ("dam", BULLS, BORN)):
        drawn = (year - 1) * BORN + random.integers(low, high, size)
        parents[role] = np.where(year > 0, ids[drawn], "0")
    genetic = mme.pedigree(parents).colour(random.normal(0, 0.3**0.5, (size, 1)))[:, 0]
    own = genetic + random.normal(0, 0.15**0.5, size)

    recorded = random.random((size, 3)) < [1, 0.7, 0.5]  # by parity
    cow, parity = np.nonzero((place >= BULLS)[:, None] & recorded)
    herd, calved = cow % HERDS, year[cow] + parity
    milk = 8 + 0.6 * parity + random.normal(0, 1, (HERDS, YEARS + 2))[herd, calved] + own[cow]
    records = pd.DataFrame({"animal": ids[cow], "parity": parity + 1})
    records["herd_year"] = [f"H{h + 1}-{2020 + c}" for h, c in zip(herd, calved, strict=True)]
    records["milk"] = (milk + random.normal(0, 0.55**0.5, len(cow))).round(2)
    return parents, records


def write_example(folder: Path) -> None:
    parents, records = _herd()
    files = {
        "model.toml": MODEL,
        "pedigree.csv": parents.to_csv(index=False),
        "records.csv": records.to_csv(index=False),
    }
    with file_errors("write to", folder):
        for name in files:
            if (folder / name).exists():
                raise InputError(f"{folder / name} already exists, so it is left alone")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, newline="")
