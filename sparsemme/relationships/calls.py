"""Genotype calls, packed four to a byte and only ever unpacked a block of markers at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Floats, Ints
from sparsemme.linalg.jit import at, kernel
from sparsemme.linalg.machine import in_parallel, spans

MISSING = 3
BLOCK = 25_000_000  # calls


def pack(calls: Ints) -> Ints:
    """Rows of 0, 1, 2 and MISSING, with four rows to each row of bytes."""
    calls = np.pad(calls.astype(np.uint8, copy=False), ((0, -len(calls) % 4), (0, 0)))
    return np.ascontiguousarray(
        calls[0::4] | calls[1::4] << 2 | calls[2::4] << 4 | calls[3::4] << 6
    )


@dataclass(frozen=True)
class Calls:
    """Copies of each marker's counted allele. An allele that is not known is ""."""

    packed: Ints
    ids: pd.Index
    markers: pd.Index
    counted: list[str]
    other: list[str]

    def unpacked(self, rows: Ints, columns: Ints, table: Floats) -> Floats:
        """table[j, call] for each of some animals and markers."""
        result = np.empty((len(rows), len(columns)), table.dtype)
        given = (rows.astype(np.int64), columns.astype(np.int64), np.ascontiguousarray(table))
        in_parallel(
            lambda span: _unpack(self.packed, *given, result, *span),
            spans(len(rows), 8),
            result.size,
        )
        return result

    def raw(self, rows: Ints, columns: Ints) -> Ints:
        unchanged = np.tile(np.arange(4, dtype=np.uint8), (len(columns), 1))
        return self.unpacked(rows, columns, unchanged)

    def centred(
        self, rows: Ints, columns: Ints, frequency: Floats
    ) -> Iterator[tuple[slice, Floats]]:
        """Blocks of Z: calls less twice the frequency, and zero where missing."""
        table = (np.arange(4) - 2 * frequency[:, None]) * (np.arange(4) != MISSING)
        for span in blocks(len(rows), len(columns)):
            yield span, self.unpacked(rows, columns[span], table[span])


def blocks(rows: int, columns: int) -> list[slice]:
    return [slice(*span) for span in spans(columns, 1 + rows * columns // BLOCK)]


@kernel
def _unpack(
    packed: Ints, rows: Ints, columns: Ints, table: Any, out: Any, low: int, high: int
) -> None:
    column, values = at(columns, 0), at(table, 0)
    for i in range(low, high):
        line, shift, result = (
            at(packed, (rows[i] >> 2) * packed.shape[1]),
            2 * (rows[i] & 3),
            at(out, i * len(columns)),
        )
        for j in range(len(columns)):
            result[j] = values[4 * j + (line[column[j]] >> shift & 3)]
