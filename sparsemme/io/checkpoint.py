"""A long fit's latest iterate on disk, so that an interrupted run can go on from it."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.errors import InputError
from sparsemme.io.files import FilePath, file_errors, replacing
from sparsemme.linalg import team
from sparsemme.model.model import Model

MARK = "sparsemme checkpoint"


class Checkpoint:
    """An iterate of another model, or of other data, is ignored and replaced."""

    def __init__(self, path: FilePath, model: Model) -> None:
        self.path = Path(path)
        given, labels = model.specification, model.labels()
        stated = (given.formula, given.residual, given.method, sorted(given.variances), labels)
        self.key = hashlib.sha256(repr(stated).encode() + model.response.tobytes()).hexdigest()

    def read(self) -> Floats | None:
        if not self.path.exists():
            return None
        with file_errors("read", self.path):
            content = self.path.read_bytes()
        try:
            found = json.loads(content)
            return np.array(found["phi"], float) if found[MARK] == self.key else None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.path} is not a checkpoint, so it is left alone") from None

    def write(self, phi: Floats) -> None:
        if team.current.get().rank == 0:
            with replacing(self.path) as scratch:
                scratch.write_text(json.dumps({MARK: self.key, "phi": phi.tolist()}))

    def remove(self) -> None:
        if team.current.get().rank == 0:
            self.path.unlink(missing_ok=True)
