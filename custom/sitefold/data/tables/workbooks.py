"""The sheets of an Excel or OpenDocument file, as text."""

from pathlib import Path
from typing import Any

import polars as pl

from sitefold.data.tables.cells import written
from sitefold.data.tables.sheets import NotATable, check_shape


def sheets_of(path: Path) -> dict[str, pl.DataFrame]:
    """Those that are neither hidden nor empty."""
    try:
        import fastexcel
    except ImportError:
        raise NotATable(f"Reading {path} needs fastexcel: pip install fastexcel. Or save it as CSV.") from None
    try:
        book = fastexcel.read_excel(path)
        frames = {name: _cells(path, book, name) for name in book.sheet_names}
    except fastexcel.FastExcelError as error:
        raise NotATable(
            f"Cannot read {path} as a workbook: {str(error).splitlines()[0]}. Save it again, with no password."
        ) from None
    return {name: frame for name, frame in frames.items() if frame is not None}


def _cells(path: Path, book: Any, name: str) -> pl.DataFrame | None:
    sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
    if sheet.visible != "visible" or not sheet.width:
        return None
    check_shape(path, sheet.height, sheet.width)
    # As text, the library rounds a number to nine places. As numbers, it drops an id's leading zeros.
    exact = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="float").to_polars()
    columns = []
    for text, number in zip(sheet.to_polars(), exact, strict=True):
        was_rounded = (text.cast(pl.Float64, strict=False) != number).fill_null(False)
        columns.append(written(number).zip_with(was_rounded, written(text)))
    return pl.DataFrame(columns)
