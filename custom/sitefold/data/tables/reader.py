"""A table as a user saved it: CSV, TSV, Excel or Parquet."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import polars as pl

from sitefold.data.names import column_key, counted
from sitefold.data.preprocessing import preprocessing_of
from sitefold.data.tables import delimited, parquet, workbooks
from sitefold.data.tables.body import all_but, other_rows
from sitefold.data.tables.endings import PARQUET_ENDINGS, WORKBOOK_ENDINGS
from sitefold.data.tables.header import Wanted, find_header
from sitefold.data.tables.sheets import MOST_BYTES, check_file
from sitefold.data.tables.table import Original
from sitefold.data.tables.table import Table as Table
from sitefold.data.text_files import read_utf8
from sitefold.errors import InputError
from sitefold.settings.schema import Data

MOST_LABEL_BYTES = 256 * 2**20  # each of a label table's cells becomes a Python string
_INDEX = re.compile(r"unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.1")  # as pandas and R name one that had no name


def read_table(
    path: Path,
    expected: tuple[str, ...] = (),
    data: Data | None = None,
    is_entry: Callable[[str], bool] | None = None,
    every_row: bool = False,
) -> Table:
    """`expected` are columns that the job names, which help to tell the header from a title, and to choose a sheet.

    `is_entry` knows a cell that only a row of data can hold, so that a table of labels needs no header.
    `every_row` is for predictions, where a row of totals does no harm and needs no question.
    """
    data = data or Data()
    check_file(path, MOST_LABEL_BYTES if is_entry else MOST_BYTES)
    if path.name.lower().endswith(PARQUET_ENDINGS):
        table = _read_parquet(path, data)
    else:
        is_stored_run = preprocessing_of(data).version < 3
        table = _read_sheet(path, Wanted(set(map(column_key, expected)), data, is_stored_run, is_entry, every_row))
    if not len(table):
        raise InputError(f"{path} has a header and no rows. Export it again.")
    return table


def _read_parquet(path: Path, data: Data) -> Table:
    frame = parquet.read_parquet(path)
    places = _places(str(path), frame.columns, frame.to_series)
    columns = {name: partial(parquet.checked, path, frame.to_series(place)) for name, place in places.items()}
    original = Original(frame.get_columns, pl.int_range(len(frame), eager=True))
    return Table(path, columns, len(frame), lambda row: f"{path}, row {row + 1}", data, [], original)


def _read_sheet(path: Path, wanted: Wanted) -> Table:
    if path.name.lower().endswith(WORKBOOK_ENDINGS):
        sheets, notes = workbooks.sheets_of(path, wanted.is_stored_run), list[str]()
    else:
        content, notes = read_utf8(path, wanted.data)
        sheets = delimited.sheets_of(path, content)
    header = find_header(path, sheets, wanted)
    sheet, grid = header.sheet, header.sheet.grid(header.first, len(header.names))
    if any(other.head and other.name != sheet.name for other in sheets):
        notes.append(f"Of the sheets in {path}, {sheet.name!r} is read.")
    (layout, extra), places = other_rows(header, grid, wanted), _places(header.where, header.names, grid.text)
    if extra:
        first = f"{sheet.where} {grid.lines[min(extra)]}"
        notes.append(f"Not data, but totals or remarks: {counted(len(extra), 'row')} ({first}).")
    numbers = {name: grid.cells.to_series(place) for name, place in places.items()}
    own, kept = all_but(grid, layout), all_but(grid, layout + extra)
    original = Original(
        lambda: [grid.text(place).gather(own).alias(header.names[place]) for place in places.values()],
        pl.int_range(len(grid.lines), eager=True).is_in(layout).not_().cum_sum().cast(pl.Int64) - 1,
    )
    table = Table(
        path,
        {name: partial(grid.text, place) for name, place in places.items()},
        len(grid.lines),
        lambda row: f"{sheet.where} {grid.lines[int(row)]}",
        wanted.data,
        notes,
        original,
        _numbers={name: column for name, column in numbers.items() if column.dtype.is_float()},
        _has_points=sheet.separator != ";",  # semicolons are there because commas are taken
    )
    return table.take(kept) if len(kept) < len(table) else table


def _places(where: str, names: list[str], read: Callable[[int], pl.Series]) -> dict[str, int]:
    """Each column's, by its name, without blank ones. An export's index is named as pandas would: "Unnamed: 0"."""
    places, seen = dict[str, int](), set[str]()
    for place, name in enumerate(names):
        key = column_key(name)
        if not key and not (read(place).cast(pl.String).str.strip_chars() != "").any():
            continue
        if _INDEX.fullmatch(key) or not (key or seen):
            places[f"Unnamed: {len(places)}"] = place
        elif not key:
            raise InputError(f"{where}: column {place + 1} has values and no name. Name it, or delete it.")
        elif key in seen:
            raise InputError(f"{where}: two columns are named {name[:40]!r}. Rename one, or delete it.")
        else:
            seen.add(key)
            places[name.strip()] = place
    return places
