"""Splits a text table into columns, finding its header by the names that the model uses."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Ints
from sparsemme.errors import InputError
from sparsemme.io.cells import BLANK
from sparsemme.linalg.machine import thread_count
from sparsemme.relationships.labels import UNKNOWN

SAMPLE = 300  # lines within which the header must lie
LARGE = 1_000_000  # bytes, from which Arrow's reader repays loading it
_RULE = re.compile(r"[-=+|:\s]*")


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
        # R writes row names with no heading of their own.
        shift = int(
            (counts[counts > 1] == width + 1).all()
            and self.body.startswith(self.quote.encode())
            and not self.body.split(b"\n", 1)[0].endswith(self.separator.encode())
        )
        text = [j + shift for j, name in enumerate(self.names) if name in as_text]
        frame = self._by_arrow(most, text) if counts.min() == most >= width + shift else None
        if frame is None:
            frame = self._by_pandas(max(most, width + shift), text)
        if len(frame) != len(lines):
            raise InputError(
                f"{self.source} has a quotation mark inside a field that is not quoted"
            )
        filled = frame.notna().to_numpy()
        blank = ~filled.any(axis=1)
        # Editors trim trailing tabs; any other short row has lost a field, or its end.
        short = (counts < width + shift) & (self.separator != "\t")
        if (
            wrong := np.flatnonzero((short & ~blank) | filled[:, width + shift :].any(axis=1))
        ).size:
            raise self._ragged(lines, counts, wrong[0])
        frame = frame.iloc[:, shift : shift + width].set_axis(self.names, axis=1)
        return (
            (frame[~blank].reset_index(drop=True), lines[~blank]) if blank.any() else (frame, lines)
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

        names, quoted = list(map(str, range(width))), self.quote.encode() in self.body
        try:
            columns = csv.read_csv(
                pa.py_buffer(self.body),
                csv.ReadOptions(column_names=names, use_threads=thread_count() > 1),
                csv.ParseOptions(
                    delimiter=self.separator,
                    quote_char=self.quote,
                    newlines_in_values=quoted,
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
        return InputError(
            f"line {lines[row]} of {self.source} has {counts[row]} fields, where {len(self.names)} "
            "are expected (the separator is "
            f"{'blanks' if self.separator == ' ' else repr(self.separator)})"
        )

    def _shape(self) -> tuple[Ints, Ints]:
        """Each record's line and number of fields, which pandas does not report."""
        codes = np.frombuffer(self.body, np.uint8)
        newlines = np.flatnonzero(codes == 10)
        marks = codes <= 32 if self.separator == " " else codes == ord(self.separator)
        ends = np.arange(len(newlines))
        if self.quote.encode() in self.body:
            quoted = np.logical_xor.accumulate(codes == ord(self.quote))
            marks, ends = marks & ~quoted, np.flatnonzero(~quoted[newlines])
            if quoted[-1]:
                line = self.skipped + 1 + (ends[-1] + 1 if len(ends) else 0)
                raise InputError(
                    f"line {line} of {self.source} has a quotation mark that is never closed"
                )
        if self.separator == " ":
            marks = ~marks & np.append(True, marks[:-1])
        if len(ends) == 0:
            return ends, ends
        counts = np.diff(np.flatnonzero(marks).searchsorted(newlines[ends]), prepend=0)
        return np.append(0, ends[:-1] + 1) + self.skipped + 1, counts + (self.separator != " ")


def _numbers(column: Any) -> Any:
    """An Arrow column of text as floats, if all of it is plain numbers; as integers if they are."""
    for kinds in (["float64", "int64"], ["float64"]):
        with suppress(ValueError):  # the first rows spare a pass over a column of words
            return [own.cast(kind) for own in (column[:1000], column) for kind in kinds][-1]
    return column


def find_grid(
    text: str,
    source: str,
    wanted: Collection[str],
    columns: Sequence[str] | None,
    optional_header: bool,
) -> Grid:
    sample = text[:2_000_000].split("\n")[:-1][:SAMPLE] or [text[:2_000_000]]
    used = [
        n
        for n, line in enumerate(sample)
        if not _RULE.fullmatch(line) and line.strip(",;\t \"'") and not line.startswith("sep=")
    ]
    if not used:
        raise InputError(f"{source} has no table in its first {SAMPLE} lines")
    separator, quote = _dialect([sample[n] for n in used[-30:]])

    def fields(number: int) -> list[str]:
        line = sample[number].replace("\t", " ").strip() if separator == " " else sample[number]
        try:
            return [
                f.strip()
                for f in next(
                    csv.reader(
                        [line],
                        delimiter=separator,
                        quotechar=quote,
                        skipinitialspace=separator != "\t",
                    )
                )
            ]
        except csv.Error as error:
            raise InputError(f"line {number + 1} of {source}: {error}") from None

    rows, lowered = {n: fields(n) for n in used}, {name.lower() for name in wanted}
    plain = [n for n in used if not sample[n].startswith("#")] or used
    width = int(np.median([len(rows[n]) for n in plain[-30:]]))
    hits = {
        n: len(lowered & {f.lower().lstrip("# ") for f in rows[n]})
        * (abs(len(rows[n]) - width) < 2 or separator != " ")
        for n in used
    }
    header = max(used, key=lambda n: hits[n])
    if hits[header] == 0:  # the first line that is as wide as the table, and is not a padded title
        header = next(
            (
                n
                for n in plain
                if width - 1 <= len(rows[n]) <= width
                and sum(map(bool, rows[n])) > (width > 3 or not optional_header)
                and (len(rows[n]) == width or quote in sample[n])
            ),
            plain[0],
        )
    names = rows[header][sample[header].startswith("# ") and separator == " " :]
    names[0] = names[0].lstrip("# ")
    first = header + 1
    if columns is not None:
        first, names = (
            header + ([n.lower() for n in names] == [c.lower() for c in columns]),
            list(columns),
        )
    elif optional_header and hits[header] == 0 and names[0] and _are_ids(names, text):
        first, names = header, [f"column {j + 1}" for j in range(len(names))]
    elif hits[header] == 0 and sum(bool(re.fullmatch(r"[-+\d.,eE]+", name)) for name in names) > 1:
        raise InputError(
            f"{source} has no header: line {header + 1} holds numbers; name its columns with "
            "--columns, or columns="
        )
    while (
        first < len(sample)
        and (first not in rows or sample[first].startswith("# "))
        and first <= used[-1]
    ):
        first += 1
    body = text[sum(len(line) + 1 for line in sample[:first]) :].encode()
    return Grid(source, body, first, separator, quote, names)


def _dialect(lines: list[str]) -> tuple[str, str]:
    """The separator and the quotation mark, among those that most of the lines have."""
    bare = [re.sub(r'"[^"]*"', "x", line.strip(" ")) for line in lines]
    common = [mark for mark in ",;\t|'" if sum(mark in line for line in bare) > 0.6 * len(bare)]
    if (
        sum(bool(re.search(r"[^\s,;|] +[^\s,;|]", line)) for line in bare) == len(bare)
        or not common
    ):
        common.append(" ")
    if len(common) == 1 and common != ["'"]:
        return common[0], '"'
    from clevercsv import Detector

    sample = "\n".join(re.sub(" +", " ", line.strip(" ")) for line in lines)[:50_000]
    dialect = Detector().detect(
        sample, delimiters=[mark for mark in common if mark != "'"] or [" "]
    )
    return (
        dialect and dialect.delimiter
    ) or " ", "'" if dialect and dialect.quotechar == "'" else '"'


def _are_ids(fields: list[str], text: str) -> bool:
    """Whether a pedigree's first line is an animal's: an unknown parent, or an id seen again."""
    again = (
        len(re.findall(rf"(?<![\w.-]){re.escape(f)}(?![\w.-])", text[:20_000_000])) > 1
        for f in filter(None, fields[:3])
    )
    return any(f in UNKNOWN or f.lstrip("-").isdigit() for f in fields[1:3]) or any(again)
