"""Splits the records of a text table into columns, and refuses those of the wrong length."""

from __future__ import annotations

import io
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Ints
from sparsemme.errors import InputError
from sparsemme.io.cells import BLANK
from sparsemme.linalg.machine import thread_count

LARGE = 1_000_000  # bytes, from which Arrow's reader repays loading it


@dataclass
class Grid:
    """A text table, from its first line of data on."""

    source: str
    body: bytes
    skipped: int
    separator: str  # a space stands for any run of blanks
    quote: str
    names: list[str]

    @property
    def may_have_decimal_commas(self) -> bool:
        return self.separator == ";" or (self.separator != "," and b"," in self.body)

    def read(self, as_text: Collection[str]) -> tuple[pd.DataFrame, Ints]:
        """The columns, and each row's line. Plain numbers are parsed, except in `as_text`."""
        lines, counts = self._shape()
        width = len(self.names)
        most = int(counts.max(initial=0))
        if most == 0:
            raise InputError(f"{self.source} has no rows below its header")
        if most > 2 * width + 100:
            raise self._ragged(lines, counts, int(counts.argmax()))
        if self.separator == " ":
            lines, counts = lines[counts > 0], counts[counts > 0]
        shift = int(self._has_row_names(counts))
        end = shift + width
        text = [j + shift for j, name in enumerate(self.names) if name in as_text]
        frame = self._by_arrow(most, text) if counts.min() == most >= end else None
        if frame is None:
            frame = self._by_pandas(max(most, end), text)
        if len(frame) != len(lines):
            raise InputError(
                f"{self.source} has a quotation mark inside a field that is not quoted"
            )
        filled = frame.notna().to_numpy()
        blank = ~filled.any(axis=1)
        # Editors trim trailing tabs; any other short row has lost a field, or its end.
        short = (counts < end) & ~blank & (self.separator != "\t")
        wrong = short | filled[:, end:].any(axis=1)
        if wrong.any():
            raise self._ragged(lines, counts, int(wrong.argmax()))
        frame = frame.iloc[:, shift:end].set_axis(self.names, axis=1)
        if blank.any():
            return frame[~blank].reset_index(drop=True), lines[~blank]
        return frame, lines

    def _has_row_names(self, counts: Ints) -> bool:
        """R writes them in quotes, with no heading of their own."""
        return bool(
            (counts[counts > 1] == len(self.names) + 1).all()
            and self.body.startswith(self.quote.encode())
            and not self.body.split(b"\n", 1)[0].endswith(self.separator.encode())
        )

    def _by_pandas(self, width: int, text: list[int]) -> pd.DataFrame:
        try:
            return pd.read_csv(
                io.BytesIO(self.body),
                sep=r"\s+" if self.separator == " " else self.separator,
                quotechar=self.quote,
                header=None,
                names=range(width),
                index_col=False,
                dtype=dict.fromkeys(text, str),
                na_values=BLANK,
                keep_default_na=False,
                skip_blank_lines=self.separator == " ",
                skipinitialspace=self.separator != "\t",
                low_memory=False,
            )
        except (pd.errors.ParserError, OverflowError) as error:
            raise InputError(f"cannot read {self.source}: {error}") from None

    def _by_arrow(self, width: int, text: list[int]) -> pd.DataFrame | None:
        """Several times faster, where pandas keeps text in Arrow and the rows are regular."""
        spaced = self.separator == " " or f"{self.separator} ".encode() in self.body
        in_arrow = isinstance(pd.Series([""]).array, pd.arrays.ArrowStringArray)
        if spaced or len(self.body) < LARGE or not in_arrow:
            return None
        import pyarrow as pa
        from pyarrow import csv

        names = list(map(str, range(width)))
        try:
            columns = csv.read_csv(
                pa.py_buffer(self.body),
                csv.ReadOptions(column_names=names, use_threads=thread_count() > 1),
                csv.ParseOptions(
                    delimiter=self.separator,
                    quote_char=self.quote,
                    newlines_in_values=self.quote.encode() in self.body,
                    ignore_empty_lines=False,
                ),
                csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.large_string()),
                    null_values=BLANK,
                    strings_can_be_null=True,
                ),
            ).columns
        except pa.ArrowInvalid:
            return None
        return pd.DataFrame(
            {j: (own if j in text else _numbers(own)).to_pandas() for j, own in enumerate(columns)},
            copy=False,
        )

    def _ragged(self, lines: Ints, counts: Ints, row: int) -> InputError:
        separator = "blanks" if self.separator == " " else repr(self.separator)
        return InputError(
            f"line {lines[row]} of {self.source} has {counts[row]} fields, "
            f"where {len(self.names)} are expected (the separator is {separator})"
        )

    def _shape(self) -> tuple[Ints, Ints]:
        """Each record's line and number of fields, which pandas does not report."""
        codes = np.frombuffer(self.body, np.uint8)
        newlines = np.flatnonzero(codes == 10)
        marks = codes <= 32 if self.separator == " " else codes == ord(self.separator)
        ends = np.arange(len(newlines))
        if self.quote.encode() in self.body:
            quoted = np.logical_xor.accumulate(codes == ord(self.quote))
            marks &= ~quoted
            ends = np.flatnonzero(~quoted[newlines])
            if quoted[-1]:
                line = self.skipped + 1 + (ends[-1] + 1 if len(ends) else 0)
                raise InputError(
                    f"line {line} of {self.source} has a quotation mark that is never closed"
                )
        if self.separator == " ":
            marks = ~marks & np.append(True, marks[:-1])  # the starts of fields
        if len(ends) == 0:
            return ends, ends
        counts = np.diff(np.flatnonzero(marks).searchsorted(newlines[ends]), prepend=0)
        lines = np.append(0, ends[:-1] + 1) + self.skipped + 1
        return lines, counts if self.separator == " " else counts + 1


def _numbers(column: Any) -> Any:
    """An Arrow column of text as floats, if all of it is plain numbers; as integers if they are."""

    def cast(kind: str) -> Any:
        column[:1000].cast(kind)  # the first rows spare a pass over a column of words
        return column.cast(kind)

    with suppress(ValueError):
        floats = cast("float64")  # first, as Arrow's integers may be hexadecimal
        with suppress(ValueError):
            return cast("int64")
        return floats
    return column
