"""A relationship from the user's matrix, or from its file."""

from __future__ import annotations

import io
import os
import re
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from sparsemme.arrays import Sparse
from sparsemme.errors import InputError
from sparsemme.io.files import FilePath, read_text, unzipped_suffix
from sparsemme.relationships.base import Relationship
from sparsemme.relationships.matrix import from_matrix

IS_INVERSE = {".giv": True, ".grm": False}


def relationship(matrix: Any, ids: Any = None, *, inverse: bool | None = None) -> Relationship:
    """The user's own relationship matrix or, with `inverse`, its inverse.

    matrix: dense, sparse, a labelled table, or the path of an ASReml .giv or .grm file or of
        BLUPF90's triplets. One triangle is enough.
    ids: the id of each row in turn, or the path of a file with one on each line.
    """
    if isinstance(ids, str | os.PathLike):
        ids = [line.strip() for line in read_text(ids).splitlines() if line.strip()]
    if isinstance(matrix, str | os.PathLike):
        if inverse is None:
            inverse = IS_INVERSE.get(unzipped_suffix(matrix))
        if inverse is None or ids is None:
            raise InputError(
                f"say whether {matrix} is an inverse, and give the ids of its rows; for a table "
                "with its own labels, pass pandas.read_csv(path, index_col=0)"
            )
        ids = list(ids)
        matrix = _read(matrix, len(ids))
    return from_matrix(matrix, ids, bool(inverse))


def _read(path: FilePath, size: int) -> Sparse:
    """Lines of row, column and value, counted from 1; or the lower triangle, row by row."""
    text = read_text(path)
    first = re.search(r"(?m)^[ \t]*[-+.\d]", text)
    if first is None:
        raise InputError(f"no line of {path} is a row, a column and a value")
    skipped = text.count("\n", 0, first.start())
    body = text[first.start() :].translate(str.maketrans("dD,;", "ee  "))
    width = len(body[: body.index("\n")].split())
    if width == 1:
        return _triangle(path, body, size)
    try:
        table = pd.read_csv(
            io.StringIO(body),
            sep=r"\s+",
            names=range(3),
            index_col=None,
            skip_blank_lines=False,
            low_memory=False,
        )
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    numbers = table.dropna(how="all").apply(pd.to_numeric, errors="coerce")
    places = numbers[[0, 1]]
    inside = ((places >= 1) & (places <= size) & (places % 1 == 0)).all(axis=1)
    bad = numbers[2].isna() | ~inside | places.duplicated()
    if width != 3 or bad.any():
        line = skipped + 1 + (bad.idxmax() if width == 3 else 0)
        raise InputError(
            f"line {line} of {path} is not a new row and column from 1 to {size:,}, and a value"
        )
    rows, columns = places.to_numpy(int).T - 1
    return scipy.sparse.csr_array((numbers[2], (rows, columns)), (size, size))


def _triangle(path: FilePath, body: str, size: int) -> Sparse:
    try:
        values = np.array(body.split(), float)
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if len(values) != size * (size + 1) // 2:
        raise InputError(
            f"{path} has {len(values):,} numbers, which is not a triangle for {size:,} ids"
        )
    return scipy.sparse.csr_array((values, np.tril_indices(size)))
