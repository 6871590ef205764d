"""Names for the array types that cross module boundaries."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[Any]
Flags: TypeAlias = NDArray[Any]
Labels: TypeAlias = NDArray[Any]
Sparse: TypeAlias = Any  # a scipy.sparse array


def index_type(entries: int) -> type[np.int32 | np.int64]:
    """For a sparse matrix's row starts. SciPy would widen its columns to match 64-bit ones."""
    return np.int32 if entries < 2**31 else np.int64
