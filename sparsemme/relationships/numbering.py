"""Numbers distinct texts in the order in which they first appear.

Arrow's hash table waits for memory once a row when there are millions of ids. This one asks for a
block of slots ahead of using them. A slot holds a text's fingerprint of 96 bits, and its code.
Among 1e8 ids, the chance that two share a fingerprint is 1e-13.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Ints
from sparsemme.linalg.jit import at, helper, kernel, prefetch, word_at

CHUNK = 1 << 16  # rows between checks of the table's room
BLOCK = 64  # rows whose slots are on their way from memory together
FULL = 0.7
WORTHWHILE = 20_000  # rows; fewer do not repay loading the kernels
U = np.uint64


def factorize(values: Any, expected: int = 0) -> tuple[Ints, Any]:
    """As pandas's, for an array. `expected` is a guess at how many values are distinct."""
    if not (isinstance(values, pd.arrays.ArrowStringArray) and len(values) > WORTHWHILE):
        codes, distinct = pd.factorize(values)
        return codes.astype(np.int32), distinct
    codes, firsts = np.empty(len(values), np.int32), np.empty(len(values), np.int32)
    slots, row, count = np.zeros((0, 2), U), 0, 0
    for ends, data, present in _chunks(values.__arrow_array__()):
        if (needed := count + len(present)) > FULL * len(slots):
            size = 1 << int(max(2 * needed, expected / FULL)).bit_length()
            old, slots = slots, np.zeros((size, 2), U)
            _move(old, slots)
        count += _number(ends, data, present, slots, count, row, codes, firsts[count:])
        row += len(present)
    leading = count == 0 or firsts[count - 1] == count - 1
    return codes, values[:count] if leading else values.take(firsts[:count])


def _chunks(texts: Any) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Arrow's own buffers: row i is data[ends[i]:ends[i + 1]], and counts only if it is present."""
    for piece in texts.cast("large_string").chunks:
        _, offsets, content = piece.buffers()
        data = np.frombuffer(memoryview(content or b"").toreadonly(), np.uint8)
        for low in range(0, len(piece), CHUNK):
            own = piece.slice(low, CHUNK)
            ends = np.frombuffer(offsets, np.int64, len(own) + 1, 8 * own.offset).copy()
            present = np.asarray(own.is_valid()) if own.null_count else np.ones(len(own), bool)
            yield ends, data, present


@helper
def _mix(x: Any) -> Any:
    """The finaliser of SplitMix64, which is one to one."""
    x = (x ^ (x >> U(30))) * U(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> U(27))) * U(0x94D049BB133111EB)
    return x ^ (x >> U(31))


@helper
def _slot(key: Any, size: int) -> int:
    """By the key's leading bits, so that moving to a larger table writes it in order."""
    return int(np.int64(((key >> U(32)) * U(size)) >> U(32)))


@kernel
def _number(
    ends: Ints,
    data: Ints,
    present: Ints,
    slots: Ints,
    count: int,
    row: int,
    codes: Ints,
    firsts: Ints,
) -> int:
    """Fill codes[row:], and return how many of them are new."""
    size, table, text, added = len(slots), at(slots, 0), at(data, 0), 0
    prints = np.zeros(2 * BLOCK, U)
    for low in range(0, len(present), BLOCK):
        rows = min(BLOCK, len(present) - low)
        for i in range(rows):
            begin, end = ends[low + i], ends[low + i + 1]
            key, check = U(end - begin) * U(0x9E3779B97F4A7C15), U(end - begin)
            while begin < end:
                used, word = min(8, end - begin), U(0)
                if begin + 8 <= len(data):
                    word = word_at(at(text, begin)) & (~U(0) >> U(64 - 8 * used))
                else:
                    for byte in range(used):
                        word |= U(text[begin + byte]) << U(8 * byte)
                key = _mix(key ^ word)
                check = (check + key) * U(0xD6E8FEB86659FD93)
                begin += 8
            prints[2 * i], prints[2 * i + 1] = key, check >> U(32)
            prefetch(at(table, 2 * _slot(key, size)))
        for i in range(rows):
            key, check, code = prints[2 * i], prints[2 * i + 1], -1
            place = _slot(key, size)
            while present[low + i] and code < 0:
                slot = at(table, 2 * place)
                if slot[1] == 0:
                    firsts[added] = row + low + i
                    added += 1
                    slot[0], slot[1] = key, check << U(32) | U(count + added)
                if slot[0] == key and slot[1] >> U(32) == check:
                    code = int(np.int64(slot[1] & U(0xFFFFFFFF))) - 1
                place = (place + 1) & (size - 1)
            codes[row + low + i] = code
    return added


@kernel
def _move(old: Ints, new: Ints) -> None:
    for i in range(len(old)):
        if old[i, 1]:
            place = _slot(old[i, 0], len(new))
            while new[place, 1]:
                place = (place + 1) & (len(new) - 1)
            new[place, 0], new[place, 1] = old[i, 0], old[i, 1]
