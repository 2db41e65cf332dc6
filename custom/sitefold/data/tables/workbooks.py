"""The sheets of an Excel file, as text."""

import datetime
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from sitefold.data.tables.sheets import LONGEST_CELL, Grid, NotATable, PastLimit, Row, Sheet, check_file
from sitefold.data.tables.table import EITHER_MARK

MOST_BYTES = 256 * 2**20  # also when unpacked
MOST_CELLS = 20_000_000
_COMMA_STYLE = re.compile(r"[+\-−]?[\d.\s]*(,|\.\d{3}\.)\d+")
_FILLED_CELL = re.compile(rb'[<:]c [^<>]{0,99}?\br="([A-Z]{1,5})(\d{1,9})"[^<>]{0,99}(?<!/)>')
_SHARED_TEXT = re.compile(rb't="s"[^<>]{0,99}><(?:\w+:)?v>(\d{1,9})')
_DAY_ZERO = datetime.datetime(1899, 12, 31)

Range = tuple[tuple[int, int], tuple[int, int]]  # the row and column of its first cell and of its last


def sheets_of(path: Path, is_stored_run: bool) -> list[Sheet]:
    """Those that are not hidden."""
    try:
        from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum
    except ImportError:
        raise NotATable(f"Reading {path} needs a library: pip install python-calamine. Or save it as CSV.") from None
    check_file(path, MOST_BYTES)
    try:
        if zipfile.is_zipfile(path):  # the older .xls is not packed, and its sheets are small
            _check_unpacked(path)
        book = CalamineWorkbook.from_path(path)
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        return [_sheet(path, book.get_sheet_by_name(name, load_merged_cells=True), is_stored_run) for name in names]
    except (CalamineError, OSError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise NotATable(
            f"Cannot read {path} as a workbook: {str(error).splitlines()[0]}. Save it again as .xlsx, with no password."
        ) from None


def _check_unpacked(path: Path) -> None:
    """The library makes room for all between a sheet's outermost cells, and aborts the process if there is none."""
    with zipfile.ZipFile(path) as book:
        if sum(part.file_size for part in book.infolist()) > MOST_BYTES:
            raise PastLimit(path, f"{MOST_BYTES // 2**20} MiB when unpacked")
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
                if cells > MOST_CELLS:
                    corner = f"{letters.decode()}{rows}"
                    raise PastLimit(f"{path}, which is filled as far as {corner},", f"{MOST_CELLS:,} cells")
    if sum(length * uses[b"%d" % index] for index, length in enumerate(lengths)) > 4 * MOST_BYTES:
        raise PastLimit(path, f"{MOST_BYTES // 2**18:,} MiB of text")


def _sheet(path: Path, sheet: Any, is_stored_run: bool) -> Sheet:
    where, values = f"{path}, sheet {sheet.name!r}", sheet.to_python(skip_empty_area=False)
    has_commas = any(isinstance(cell, str) and _COMMA_STYLE.fullmatch(cell) for row in values for cell in row)
    cells = [[_text(value, has_commas, is_stored_run) for value in row] for row in values]
    if any(len(cell) > LONGEST_CELL for row in cells for cell in row):
        raise PastLimit(where, f"{LONGEST_CELL:,} characters in a cell")
    merged = [] if is_stored_run else sheet.merged_cell_ranges or []
    if sum((bottom - top + 1) * (right - left + 1) for (top, left), (bottom, right) in merged) > MOST_CELLS:
        raise PastLimit(where, f"{MOST_CELLS:,} merged cells")
    rows = partial(_unmerged, cells, merged)
    return Sheet(f"{where}, row", rows, lambda first, names: Grid.of(rows(first), len(names)), sheet.name)


def _text(value: Any, has_commas: bool, is_stored_run: bool) -> str:
    if isinstance(value, float):
        text = str(int(value) if value.is_integer() else value)
        # Beside text such as 1,5 the number 1.234 would pass for 1234, and 1.2340 does not.
        return f"{text}0" if has_commas and re.match(EITHER_MARK, text) else text
    if isinstance(value, datetime.time) and is_stored_run:
        value = datetime.datetime.combine(_DAY_ZERO, value)
    if isinstance(value, datetime.timedelta):
        hours, rest = divmod(round(value.total_seconds()), 3600)
        value = _DAY_ZERO + value if is_stored_run else f"{hours}:{rest // 60:02}:{rest % 60:02}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _unmerged(cells: list[list[str]], merged: list[Range], first: int = 1) -> Iterator[Row]:
    """The rows from line `first` on. A merged cell's value is in each row that it covers and that is not blank.

    It is in each column too only among the data: a title, or the name of a group of columns, stays one cell.
    """
    rows, filled = [row.copy() for row in cells], [len(row) - row.count("") for row in cells]
    for (top, left), (bottom, right) in sorted(merged):
        value = "".join(cell for row in cells[top : top + 1] for cell in row[left : left + 1])
        for place in range(top, min(bottom + 1, len(rows))):
            if value and filled[place] > (place == top):
                end = min(right + 1, len(rows[place])) if first > 1 else left + 1
                rows[place][left:end] = [value] * (end - left)
                filled[place] += 1
    return enumerate(rows[first - 1 :], first)
