"""A table as a user saved it: CSV, TSV, Excel or Parquet."""

import io
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import polars as pl

from sitefold.data.names import column_key, counted, some_of
from sitefold.data.tables import parquet
from sitefold.data.tables.endings import PARQUET_ENDINGS
from sitefold.data.tables.layout import Body, Header, check_is_header, find_header
from sitefold.data.tables.sheets import CELL_END, ROW_END, Record, Sheet, check_file, check_shape, open_sheets
from sitefold.data.tables.table import Columns
from sitefold.data.tables.table import Table as Table
from sitefold.data.tables.threads import side_by_side
from sitefold.errors import InputError
from sitefold.settings.schema import Data

_CELLS_AT_ONCE = 1_000_000
_INDEX = re.compile(r"unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.1")  # as pandas and R name one that had no name


def read_table(
    path: Path, expected: tuple[str, ...] = (), data: Data | None = None, is_entry: Callable[[str], bool] | None = None
) -> Table:
    """`expected` are columns that the job names, which help to tell the header from a title, and to choose a sheet."""
    is_parquet = path.name.lower().endswith(PARQUET_ENDINGS)
    table = _read_parquet(path) if is_parquet else _read_sheet(path, expected, is_entry)
    if not len(table):
        raise InputError(f"{path} has a header and no rows. Export it again.")
    return table


def table_of(sheet: Sheet, separator: str, names: Sequence[str], records: Iterable[Record]) -> Table:
    """From rows that each have a cell for each of the distinct `names`."""
    lines, rows, store = array("q"), iter(records), io.BytesIO()  # one block, so that the system gets it back whole
    parts: dict[str, list[slice]] = {name: [] for name in names}
    schema = {str(place): pl.String for place in range(len(names))}

    def contents() -> Iterator[bytes]:
        while part := list(islice(rows, _CELLS_AT_ONCE // len(names))):
            lines.extend(line for line, _ in part)
            check_shape(sheet.path, len(lines), len(names))
            yield ROW_END.join([CELL_END.join(schema), *(record for _, record in part), ""]).encode()

    for packed in side_by_side(partial(_packed, schema), contents()):
        for spans, piece in zip(parts.values(), packed, strict=True):
            spans.append(slice(store.tell(), store.tell() + store.write(piece)))
    columns = {name: partial(_unpacked, store.getvalue(), spans) for name, spans in parts.items()}
    has_points = separator != ";"  # semicolons are there because commas are taken
    return Table(sheet.path, columns, len(lines), lambda row: sheet.where(lines[row]), has_points)


def _packed(schema: Mapping[str, type[pl.String]], content: bytes) -> tuple[bytes, ...]:
    """One string for a part of a column takes the room that it took in the file, not 16 bytes more for each cell."""
    frame = pl.read_csv(content, separator=CELL_END, eol_char=ROW_END, quote_char=None, schema=schema)
    return frame.select(pl.all().fill_null("").str.join(ROW_END).cast(pl.Binary)).row(0)


def _unpacked(store: bytes, spans: list[slice]) -> pl.Series:
    return pl.Series([store[span] for span in spans], dtype=pl.Binary).cast(pl.String).str.split(ROW_END).explode()


def _read_parquet(path: Path) -> Table:
    check_file(path)
    rows, stored = parquet.columns_of(path)
    columns = _named(str(path), list(stored), [partial(parquet.flat, path, read) for read in stored.values()])
    return Table(path, columns, rows, lambda row: f"{path}, row {row + 1}")


def _read_sheet(path: Path, expected: tuple[str, ...], is_entry: Callable[[str], bool] | None) -> Table:
    header, notes = _choose_sheet(path, expected)
    if is_entry and not header.found and any(map(is_entry, header.names)):
        names = [f"column {place + 1}" for place in range(len(header.names))]
        header = replace(header, line=header.line - 1, names=names)
    check_is_header(header)
    body, where = Body(header), header.sheet.where(header.line)
    table = table_of(header.sheet, header.separator, [str(place) for place in range(len(header.names))], body)
    if totals := _totals(table, body):
        notes.append(f"Left out as totals: {counted(len(totals), 'row')} ({table.where(totals[0])}).")
        table = table.take((~_among(len(table), totals)).arg_true())
    if body.footer:
        notes.append(
            f"Left out as remarks: {counted(len(body.footer), 'line')} ({header.sheet.where(body.footer[0])})."
        )
    return replace(table, _columns=_named(where, header.names, list(table._columns.values())), notes=notes)


def _among(count: int, rows: list[int]) -> pl.Series:
    return pl.int_range(count, eager=True).is_in(rows)


def _choose_sheet(path: Path, expected: tuple[str, ...]) -> tuple[Header, list[str]]:
    headers = [header for sheet in open_sheets(path) if (header := find_header(sheet, expected))]
    if not headers:
        raise InputError(f"{path} is empty. Export it again.")
    most = max(header.found for header in headers)
    best = [header for header in headers if header.found == most]
    best = [header for header in best if sum(map(bool, header.names)) > 1] or best  # not a cover page
    if len(best) > 1:
        raise InputError(
            f"{path} has several sheets that could be the table ({some_of([repr(one.sheet.name) for one in best])}). "
            "Hide or delete the others, or save that one alone."
        )
    return best[0], [f"Of the sheets in {path}, {best[0].sheet.name!r} is read."] * (len(headers) > 1)


def _totals(table: Table, body: Body) -> list[int]:
    """Those rows that say "Total" where other rows have numbers or nothing, or that follow the last patient."""
    totals = []
    for place in set(body.totals.values()):
        rows = [row for row, column in body.totals.items() if column == place]
        others = table.text(str(place)).filter(~_among(len(table), rows)).drop_nulls()
        if others.str.contains(r"\d").all() and len(rows) < len(table):
            totals += rows
        elif 0 < body.closing <= rows[0]:
            last = _last_patient(table, body.closing, str(place))
            totals += [row for row in rows if row > last]
    return sorted(totals)


def _last_patient(table: Table, closing: int, first: str) -> int:
    """Sorting puts a category "Total" last too. Its rows repeat the word, or share another with the rows above."""
    words = table.text(first).slice(closing)
    last = [closing - 1, *((words.is_duplicated() & words.is_not_null()).arg_true().tail(1) + closing)]
    for column in table.columns:
        rows = table.not_numbers(column)
        if len(rows := rows.filter(rows >= closing)):
            cells = table.text(column)
            last.extend(rows.filter(cells.gather(rows).is_in(cells.head(closing).unique().implode())).tail(1))
    return max(last)


def _named(where: str, names: list[str], readers: list[Callable[[], pl.Series]]) -> Columns:
    """Without the columns that are blank, or are an export's index."""
    columns: dict[str, Callable[[], pl.Series]] = {}
    seen = set()
    for place, (name, read) in enumerate(zip(names, readers, strict=True)):
        key = column_key(name)
        if _INDEX.fullmatch(key) or (not key and not columns):
            continue
        if not key:
            if (read().cast(pl.String).str.strip_chars() != "").any():
                raise InputError(f"{where}: column {place + 1} has values and no name. Name it, or delete it.")
            continue
        if key in seen:
            raise InputError(f"{where}: two columns are named {name[:40]!r}. Rename one, or delete it.")
        seen.add(key)
        columns[name.strip()] = read
    return columns
