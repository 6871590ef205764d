"""Parquet files, statistical packages' files and spreadsheets, each through its own library."""

from __future__ import annotations

import os
import zipfile

import pandas as pd

from sparsemme.errors import optional, unknown
from sparsemme.io.files import check_archive, file_errors, library_errors
from sparsemme.relationships.labels import label

SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
STATISTICAL = {
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".dta": "read_dta",
}
TYPED = (".parquet", ".pq", *STATISTICAL)


def read_typed(path: str, suffix: str) -> pd.DataFrame:
    """A file whose columns state their own types."""
    _require(path)
    with library_errors(path, suffix):
        if suffix in STATISTICAL:
            read = getattr(optional("pyreadstat", "formats"), STATISTICAL[suffix])
            labelled = {"apply_value_formats": True} if suffix in (".sav", ".zsav", ".dta") else {}
            return read(path, **labelled)[0]
        optional("pyarrow", "formats")
        frame = pd.read_parquet(path, dtype_backend="numpy_nullable")
        return frame.reset_index(drop=frame.index.names == [None])


def read_sheet(path: str, suffix: str, sheet: str | None) -> str:
    """A spreadsheet as the text of a CSV file, since its titles and cells need the same care."""
    _require(path)
    with library_errors(path, suffix):
        calamine = optional("python_calamine", "formats")
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_archive(path, archive)
        book = calamine.CalamineWorkbook.from_path(path)
        if sheet not in (None, *book.sheet_names):
            raise unknown("sheet", sheet, book.sheet_names)
        found = book.get_sheet_by_name(sheet or book.sheet_names[0], load_merged_cells=False)
        cells = pd.DataFrame(found.to_python(skip_empty_area=False), dtype=object).map(_cell_text)
        return str(cells.to_csv(index=False, header=False, lineterminator="\n"))


def _cell_text(cell: object) -> str:
    return repr(cell) if isinstance(cell, float) and cell % 1 else label(cell)


def _require(path: str) -> None:
    with file_errors("read", path):
        os.stat(path)
