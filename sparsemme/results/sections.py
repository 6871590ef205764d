"""Titled tables of text, which print for a terminal or as HTML."""

from __future__ import annotations

import html
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Section:
    """Lines of prose under a table of text cells, whose first `labels` columns are names."""

    title: str
    cells: list[list[str]] = field(default_factory=list)
    labels: int = 1
    lines: list[str] = field(default_factory=list)

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.cells, strict=True)]
        rows = [
            "  ".join(
                cell.ljust(width) if j < self.labels else cell.rjust(width)
                for j, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in self.cells
        ]
        return "\n".join([self.title, *(f"  {line}" for line in (*rows, *self.lines))])

    def html(self) -> str:
        rows = "".join(self._row(row, "td" if i else "th") for i, row in enumerate(self.cells))
        table = f"<table>{rows}</table>" if rows else ""
        lines = "".join(f"<div>{html.escape(line)}</div>" for line in self.lines)
        return f"<h4>{html.escape(self.title)}</h4>{table}{lines}"

    def _row(self, row: list[str], tag: str) -> str:
        cells = []
        for j, cell in enumerate(row):
            side = "left" if j < self.labels else "right"
            cells.append(f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>')
        return f"<tr>{''.join(cells)}</tr>"


@dataclass(frozen=True, repr=False)
class Summary:
    sections: list[Section]

    def __repr__(self) -> str:
        return "\n\n".join(section.text() for section in self.sections)

    def __contains__(self, text: str) -> bool:
        return text in repr(self)

    def _repr_html_(self) -> str:
        return "\n".join(section.html() for section in self.sections)


def numbers(values: object, digits: int = 4) -> list[str]:
    """A column with its decimal points in line and at least `digits` in its smallest entry."""
    column = np.asarray(values, float)
    sizes = np.abs(column[np.isfinite(column) & (column != 0)])
    low, high = (sizes.min(), sizes.max()) if len(sizes) else (1.0, 1.0)
    decimals = max(0, digits - 1 - int(np.floor(np.log10(low))))
    style = f".{decimals}f" if decimals + max(np.log10(high), 0) < 11 else f".{digits + 2}g"
    return ["" if np.isnan(value) else format(value, style) for value in column]


def by_rows(columns: Iterable[Iterable[str]]) -> list[list[str]]:
    return [list(row) for row in zip(*columns, strict=True)]
