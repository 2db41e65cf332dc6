"""A table as a user saved it: CSV, TSV, Excel or Parquet."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from sitefold.config.schema import Data
from sitefold.data.names import column_key, counted
from sitefold.data.preprocessing import preprocessing_of
from sitefold.data.tables import workbooks
from sitefold.data.tables.files import PARQUET_ENDINGS, WORKBOOK_ENDINGS
from sitefold.data.tables.layout import Wanted, check_is_no_row, data_rows, find_header
from sitefold.data.tables.sheets import (
    LONGEST_CELL,
    MOST_BYTES,
    NotATable,
    PastLimit,
    check_file,
    check_shape,
    read_utf8,
    text_sheets,
)
from sitefold.data.tables.table import Table as Table
from sitefold.errors import InputError

MOST_LABEL_BYTES = 256 * 2**20  # each of a label table's cells becomes a Python string
MOST_COLUMN_BYTES = 2**30  # in Parquet, which stores a repeated text once
_INDEX = re.compile(r"unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.1")  # as pandas and R name one that had no name


def read_table(
    path: Path,
    expected: tuple[str, ...] = (),
    data: Data | None = None,
    is_entry: Callable[[str], bool] | None = None,
    every_row: bool = False,
    may_parse: Callable[[str], bool] = lambda name: False,
) -> Table:
    """`expected` are columns that the job names, which help to tell the header from a title, and to choose a sheet.

    `is_entry` knows a cell that only a row of data can hold, so that a table of labels needs no header.
    `every_row` is for predictions, where a row of totals does no harm and needs no question.
    `may_parse` knows a column in which 1.50 may become 1.5, which is faster to read.
    """
    data = data or Data()
    check_file(path, MOST_LABEL_BYTES if is_entry else MOST_BYTES)
    if path.name.lower().endswith(PARQUET_ENDINGS):
        table = _read_parquet(path, data)
    else:
        keys, categorical = (set(map(column_key, names)) for names in (expected, data.categorical))
        are_texts = every_row and data.name == "text"
        wanted = Wanted(keys, categorical, preprocessing_of(data).version < 3, is_entry, every_row, are_texts)
        table = _read_sheet(path, data, wanted, may_parse)
    if not len(table):
        raise InputError(f"{path} has a header and no rows. Export it again.")
    return table


def _read_sheet(path: Path, data: Data, wanted: Wanted, may_parse: Callable[[str], bool]) -> Table:
    if path.name.lower().endswith(WORKBOOK_ENDINGS):
        sheets, notes = workbooks.sheets_of(path, wanted.is_stored_run), list[str]()
    else:
        content, notes = read_utf8(path, data)
        sheets = text_sheets(path, content, may_parse)
    header = find_header(path, sheets, wanted)
    sheet, where = header.sheet, header.sheet.where
    if any(other.head and other.name != sheet.name for other in sheets):
        notes.append(f"Of the sheets in {path}, {sheet.name!r} is read.")
    grid = sheet.grid(header.line + (not header.is_data), header.names)
    rows, extra = data_rows(header, grid, wanted)
    if len(extra):
        notes.append(f"Not data, but totals or remarks: {counted(len(extra), 'row')} ({where} {grid.lines[extra[0]]}).")
    is_kept = np.isin(np.arange(len(grid.lines)), np.append(rows, extra))
    cells, lines = grid.cells.filter(is_kept), grid.lines[is_kept]
    return Table(
        path,
        _by_name(f"{where} {header.line}", map(pl.Series.alias, cells, header.names)),
        (is_kept.cumsum() - 1)[rows],
        lambda row: f"{where} {lines[row]}",
        data,
        notes,
        partial(check_is_no_row, f"{where} {header.line}", [cells for _, cells in sheet.head], header.place),
        _has_points=sheet.separator != ";",  # semicolons are there because commas are taken
        _marks="." * (pl.Float64 in cells.dtypes),
    )


def _read_parquet(path: Path, data: Data) -> Table:
    try:
        scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        check_shape(path, scan.select(pl.len()).collect().item(), len(scan.collect_schema()))
        frame = scan.collect()
    except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise NotATable(f"Cannot read {path} as Parquet: {str(error).splitlines()[0]}. Write it again.") from None
    columns, rows = _by_name(str(path), frame), np.arange(len(frame))
    return Table(path, columns, rows, lambda row: f"{path}, row {row + 1}", data, [], _checked=partial(_flat, path))


def _flat(path: Path, column: pl.Series) -> pl.Series:
    """A Parquet column that is about to be used."""
    where = f"{path}, column {column.name!r}"
    if column.dtype == pl.List(pl.String):  # several labels
        column = column.list.join("|")
    if column.dtype.is_nested() or column.dtype == pl.Binary:
        raise InputError(f"{where} holds lists or bytes. Make plain columns of it, or list it in data.ignore.")
    if column.dtype in (pl.String, pl.Categorical, pl.Enum):
        if column.cast(pl.String).str.len_bytes().cast(pl.Int64).sum() > MOST_COLUMN_BYTES:
            raise PastLimit(where, f"{MOST_COLUMN_BYTES // 2**20:,} MiB of text")
        if (column.cast(pl.String).str.len_chars() > LONGEST_CELL).any():
            raise PastLimit(where, f"{LONGEST_CELL:,} characters in a cell")
    return column


def _by_name(where: str, columns: Iterable[pl.Series]) -> dict[str, pl.Series]:
    """Without blank columns. An export's index is named as pandas would: "Unnamed: 0"."""
    named, seen = dict[str, pl.Series](), set[str]()
    for number, column in enumerate(columns, 1):
        key = column_key(column.name)
        if not key and not (column.cast(pl.String).str.strip_chars() != "").any():
            continue
        if _INDEX.fullmatch(key) or not (key or seen):
            named[f"Unnamed: {len(named)}"] = column
        elif not key:
            raise InputError(f"{where}: column {number} has values and no name. Name it, or delete it.")
        elif key in seen:
            raise InputError(f"{where}: two columns are named {column.name[:40]!r}. Rename one, or delete it.")
        else:
            seen.add(key)
            named[column.name.strip()] = column
    return named
