"""Finds a text table's separator, its header and its first record, from the top of the file."""

from __future__ import annotations

import csv
import re
from collections.abc import Collection, Sequence

import numpy as np

from sparsemme.errors import InputError
from sparsemme.io.text import Grid
from sparsemme.relationships.labels import UNKNOWN

SAMPLE = 300  # lines within which the header must lie
TYPICAL = 30  # the sample's last lines, which are taken to be records
UNNAMED = "column {}"
_RULE = re.compile(r"[-=+|:\s]*")


def find_grid(
    text: str,
    source: str,
    wanted: Collection[str],
    columns: Sequence[str] | None,
    optional_header: bool,
) -> Grid:
    """The header is the line with most of the `wanted` names. `columns` take its place."""
    top = _Top(text, source)
    named = top.line_naming(wanted)
    header = top.first_full_line(optional_header) if named is None else named
    names, first = top.names(header), header + 1
    if columns is not None:
        if [name.lower() for name in names] != [name.lower() for name in columns]:
            first = header
        names = list(columns)
    elif named is None:
        if optional_header and names[0] and _are_ids(names, text):
            names, first = [UNNAMED.format(j + 1) for j in range(len(names))], header
        elif sum(bool(re.fullmatch(r"[-+\d.,eE]+", name)) for name in names) > 1:
            raise InputError(
                f"{source} has no header: line {header + 1} holds numbers; "
                "name its columns with --columns, or columns="
            )
    first = top.next_record(first)
    start = sum(len(line) + 1 for line in top.lines[:first])
    return Grid(source, text[start:].encode(), first, top.separator, top.quote, names)


class _Top:
    """A file's first lines, and by number the fields of those that are not blank or rules."""

    def __init__(self, text: str, source: str) -> None:
        start = text[:2_000_000]
        self.source = source
        self.lines = start.split("\n")[:-1][:SAMPLE] or [start]
        used = [n for n, line in enumerate(self.lines) if _has_content(line)]
        if not used:
            raise InputError(f"{source} has no table in its first {SAMPLE} lines")
        self.separator, self.quote = _dialect([self.lines[n] for n in used[-TYPICAL:]])
        self.rows = {n: self._fields(n) for n in used}
        self.uncommented = [n for n in used if not self.lines[n].startswith("#")] or used
        self.width = int(np.median([len(self.rows[n]) for n in self.uncommented[-TYPICAL:]]))

    def _fields(self, number: int) -> list[str]:
        line = self.lines[number]
        if self.separator == " ":
            line = line.replace("\t", " ").strip()
        reader = csv.reader(
            [line],
            delimiter=self.separator,
            quotechar=self.quote,
            skipinitialspace=self.separator != "\t",
        )
        try:
            return [field.strip() for field in next(reader)]
        except csv.Error as error:
            raise InputError(f"line {number + 1} of {self.source}: {error}") from None

    def line_naming(self, wanted: Collection[str]) -> int | None:
        lowered = {name.lower() for name in wanted}

        def hits(number: int) -> int:
            fields = self.rows[number]
            if self.separator == " " and abs(len(fields) - self.width) > 1:
                return 0  # a title, whose words may well be the columns' names
            return len(lowered & {field.lower().lstrip("# ") for field in fields})

        best = max(self.rows, key=hits)
        return best if hits(best) else None

    def first_full_line(self, optional_header: bool) -> int:
        """The first line that is as wide as the table, and is not a padded title."""
        least_filled = 1 if optional_header and self.width <= 3 else 2  # a founder has only an id
        for number in self.uncommented:
            fields = self.rows[number]
            over_row_names = len(fields) == self.width - 1 and self.quote in self.lines[number]
            as_wide = len(fields) == self.width or over_row_names
            if as_wide and sum(map(bool, fields)) >= least_filled:
                return number
        return self.uncommented[0]

    def names(self, header: int) -> list[str]:
        """The header's fields, without the mark of a comment."""
        fields = self.rows[header]
        if self.separator == " " and self.lines[header].startswith("# "):
            fields = fields[1:]
        return [fields[0].lstrip("# "), *fields[1:]]

    def next_record(self, start: int) -> int:
        records = (n for n in self.rows if n >= start and not self.lines[n].startswith("# "))
        return next(records, max(self.rows) + 1)


def _has_content(line: str) -> bool:
    blank = _RULE.fullmatch(line) or not line.strip(",;\t \"'")
    return not (blank or line.startswith("sep="))


def _dialect(lines: list[str]) -> tuple[str, str]:
    """The separator and the quotation mark, among those that most of the lines have."""
    bare = [re.sub(r'"[^"]*"', "x", line.strip(" ")) for line in lines]
    common = [mark for mark in ",;\t|'" if sum(mark in line for line in bare) > 0.6 * len(bare)]
    if not common or all(re.search(r"[^\s,;|] +[^\s,;|]", line) for line in bare):
        common.append(" ")
    if len(common) == 1 and common != ["'"]:
        return common[0], '"'
    from clevercsv import Detector

    sample = "\n".join(re.sub(" +", " ", line.strip(" ")) for line in lines)[:50_000]
    separators = [mark for mark in common if mark != "'"] or [" "]
    dialect = Detector().detect(sample, delimiters=separators)
    if dialect is None:
        return " ", '"'
    return dialect.delimiter or " ", "'" if dialect.quotechar == "'" else '"'


def _are_ids(fields: list[str], text: str) -> bool:
    """Whether a pedigree's first line is an animal's: an unknown parent, or an id seen again."""
    again = (
        len(re.findall(rf"(?<![\w.-]){re.escape(f)}(?![\w.-])", text[:20_000_000])) > 1
        for f in filter(None, fields[:3])
    )
    return any(f in UNKNOWN or f.lstrip("-").isdigit() for f in fields[1:3]) or any(again)
