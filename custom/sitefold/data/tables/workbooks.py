"""The sheets of an Excel file, as text."""

import re
import zipfile
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import polars as pl

from sitefold.data.tables.cells import EITHER_MARK, without_midnight, written
from sitefold.data.tables.sheets import MOST_WORKBOOK_BYTES, NotATable, PastLimit, check_text

MOST_SHEET_CELLS = 20_000_000
_COMMA_STYLE = r"^[+\-−]?[\d.\s]*(,|\.\d{3}\.)\d+$"
_FILLED_CELL = re.compile(rb'[<:]c [^<>]{0,99}?\br="([A-Z]{1,5})(\d{1,9})"[^<>]{0,99}(?<!/)>')
_SHARED_TEXT = re.compile(rb't="s"[^<>]{0,99}><(?:\w+:)?v>(\d{1,9})')


def sheets_of(path: Path) -> dict[str, pl.DataFrame]:
    """Those that are neither hidden nor empty."""
    try:
        import fastexcel
    except ImportError:
        raise NotATable(f"Reading {path} needs fastexcel: pip install fastexcel. Or save it as CSV.") from None
    try:
        if zipfile.is_zipfile(path):  # the older .xls is not packed, and its sheets are small
            _check_unpacked(path)
        book = fastexcel.read_excel(path)
        frames = {name: _cells(path, book, name) for name in book.sheet_names}
    except (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise NotATable(
            f"Cannot read {path} as a workbook: {str(error).splitlines()[0]}. Save it again as .xlsx, with no password."
        ) from None
    return {name: frame for name, frame in frames.items() if frame is not None}


def _check_unpacked(path: Path) -> None:
    """The library makes room for all between a sheet's outermost cells, and aborts the process if there is none."""
    with zipfile.ZipFile(path) as book:
        if sum(part.file_size for part in book.infolist()) > MOST_WORKBOOK_BYTES:
            raise PastLimit(path, f"{MOST_WORKBOOK_BYTES // 2**20} MiB when unpacked")
        cells, lengths, uses = 0, [], Counter[bytes]()
        for part in book.infolist():
            with book.open(part) as file:
                content = file.read(part.file_size)
            if part.filename.lower().endswith("sharedstrings.xml"):
                lengths = [len(text) for text in content.split(b"<si")[1:]]
            uses.update(_SHARED_TEXT.findall(content))
            if last_rows := {cell[1]: cell[2] for cell in _FILLED_CELL.finditer(content)}:  # by the column's letters
                letters, rows = max(last_rows, key=lambda one: (len(one), one)), max(map(int, last_rows.values()))
                cells += rows * sum((letter - 64) * 26**power for power, letter in enumerate(letters[::-1]))
                if cells > MOST_SHEET_CELLS:
                    corner = f"{letters.decode()}{rows}"
                    raise PastLimit(f"{path}, which is filled as far as {corner},", f"{MOST_SHEET_CELLS:,} cells")
    if sum(length * uses[b"%d" % index] for index, length in enumerate(lengths)) > 4 * MOST_WORKBOOK_BYTES:
        raise PastLimit(path, f"{MOST_WORKBOOK_BYTES // 2**18:,} MiB of text")


def _cells(path: Path, book: Any, name: str) -> pl.DataFrame | None:
    sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
    if sheet.visible != "visible" or not sheet.width:
        return None
    # As text, the library rounds a number to nine places. As numbers, it drops an id's leading zeros.
    exact = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="float").to_polars()
    columns = []
    for text, number in zip(sheet.to_polars(), exact, strict=True):
        check_text(text, f"{path}, sheet {name!r}")
        was_rounded = (text.cast(pl.Float64, strict=False) != number).fill_null(False)
        columns.append(written(number).zip_with(was_rounded, without_midnight(text)))
    frame = pl.DataFrame(columns)
    if not any(column.str.contains(_COMMA_STYLE).any() for column in frame):
        return frame
    # Beside text such as 1,5 the number 1.234 would pass for 1234, and 1.2340 does not. Text has no truth value.
    truth = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="boolean").to_polars()
    return pl.DataFrame(
        [
            (text + "0").zip_with(true.is_not_null() & text.str.contains(EITHER_MARK), text)
            for text, true in zip(frame, truth, strict=True)
        ]
    )
