"""Reads a table as a user saved it: finds its sheet, separator and header, and leaves out titles and totals."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import polars as pl

from sitefold.config.declarations import kind_of
from sitefold.config.schema import Data
from sitefold.data import rules_of
from sitefold.data.names import column_key, counted, quoted, some_of
from sitefold.data.splits import Indices
from sitefold.data.tables import PARQUET_ENDINGS, WORKBOOK_ENDINGS, sheets
from sitefold.data.tables.table import MISSING, Table, present, written
from sitefold.errors import InputError

_MOST_LABEL_BYTES = 256 * 2**20  # each of a label table's cells becomes a Python string
_INDEX = re.compile(r"unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.1")  # as pandas and R name one that had no name
_NUMBER = re.compile(r"[+-]?[\d.,]*\d")
_NUMBER_OR_DATE = re.compile(r"[+-]?[\d.,:/ -]*\d")
_TOTAL = r"(?i)^((grand |sub-?)?totals?|sum(me)?|gesamt|totaal|totale|count|mean|average)( ?\(.*\))?:?$"


@dataclass(frozen=True)
class _Wanted:
    keys: set[str]  # of the columns that the job names
    data: Data
    is_entry: Callable[[str], bool] | None
    every_row: bool
    examines: bool  # `Rules.examines_data`


@dataclass(frozen=True)
class _Header:
    sheet: sheets.Sheet
    place: int  # in the sheet's head
    names: list[str]
    found: int  # how many of the wanted columns it has
    line: int
    is_data: bool = False  # in a label table with no header


def read_table(
    path: Path,
    expected: tuple[str, ...] = (),
    data: Data | None = None,
    is_entry: Callable[[str], bool] | None = None,
    every_row: bool = False,
    may_parse: Callable[[str], bool] = lambda name: False,
) -> Table:
    """Read a CSV, TSV, Excel or Parquet file.

    `expected` are columns that the job names, which help to tell the header from a title, and to choose a sheet.
    `is_entry` knows a cell that only a row of data can hold, so that a table of labels needs no header.
    `every_row` is for predictions, where a row of totals does no harm and needs no question.
    `may_parse` knows a column in which 1.50 may become 1.5, which is faster to read.
    """
    data = data or Data()
    sheets.check_file(path, _MOST_LABEL_BYTES if is_entry else sheets.MOST_BYTES)
    if path.name.lower().endswith(PARQUET_ENDINGS):
        frame, check = sheets.read_parquet(path), partial(sheets.plain_column, path)
        columns, rows = _by_name(str(path), frame), np.arange(len(frame))
        table = Table(path, columns, rows, lambda row: f"{path}, row {row + 1}", data, [], _checked=check)
    else:
        wanted = _Wanted(set(map(column_key, expected)), data, is_entry, every_row, rules_of(data).examines_data)
        table = _read_sheet(path, wanted, may_parse)
    if not len(table):
        raise InputError(f"{path} has a header and no rows. Export it again.")
    return table


def _read_sheet(path: Path, wanted: _Wanted, may_parse: Callable[[str], bool]) -> Table:
    if path.name.lower().endswith(WORKBOOK_ENDINGS):
        candidates, notes = sheets.workbook_sheets(path, wanted.examines), list[str]()
    else:
        content, notes = sheets.read_utf8(path, wanted.data)
        candidates = sheets.text_sheets(path, content, may_parse)
    header = _check_header(_find_header(path, candidates, wanted), wanted)
    sheet, where = header.sheet, header.sheet.where
    if any(other.head and other.name != sheet.name for other in candidates):
        notes.append(f"Of the sheets in {path}, {sheet.name!r} is read.")
    grid = sheet.grid(header.line if header.is_data else header.line + 1, header.names)
    is_data, extra = _data_rows(header, grid, wanted)
    if extra:
        notes.append(f"Not data, but totals or remarks: {counted(len(extra), 'row')} ({where} {grid.lines[extra[0]]}).")
    is_kept = is_data.copy()
    is_kept[extra] = True  # `predict` writes them back
    cells, lines = grid.cells.filter(is_kept), grid.lines[is_kept]
    return Table(
        path,
        _by_name(f"{where} {header.line}", map(pl.Series.alias, cells, header.names)),
        np.flatnonzero(is_data[is_kept]),
        lambda row: f"{where} {lines[row]}",
        wanted.data,
        notes,
        partial(_check_is_no_patient, f"{where} {header.line}", list(sheet.head.values()), header.place),
        _has_points=sheet.separator != ";",  # semicolons are there because commas are taken
        _marks="." if pl.Float64 in cells.dtypes else "",
    )


def _by_name(where: str, columns: Iterable[pl.Series]) -> dict[str, pl.Series]:
    """Without blank columns. An export's index is named as pandas would: "Unnamed: 0"."""
    named, seen = dict[str, pl.Series](), set[str]()
    for number, column in enumerate(columns, 1):
        key = column_key(column.name)
        if not key and not (_text(column) != "").any():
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


def _find_header(path: Path, candidates: list[sheets.Sheet], wanted: _Wanted) -> _Header:
    """On the sheet with most of the wanted columns, and by the separator that gives the most rows of one width."""

    def fit(header: _Header) -> tuple[int, bool, bool]:
        cells = (cell for row in header.sheet.head.values() for cell in row)
        return header.found, bool(wanted.is_entry and any(map(wanted.is_entry, cells))), len(_filled(header.names)) > 1

    def evenness(header: _Header) -> tuple[int, bool]:
        widths = Counter(len(row) for line, row in header.sheet.head.items() if line >= header.line and len(row) > 1)
        alike = max(widths.values()) if len(header.names) > 1 else 0
        return alike, alike == 0 and header.sheet.separator == ","  # a single column is taken to have commas

    headers = [_header_of(sheet, wanted) for sheet in candidates if sheet.head]
    if not headers:
        if candidates:
            next(iter(candidates[-1].rows()), None)  # raises the error that left its head empty, if one did
        raise InputError(f"{path} is empty. Export it again.")
    fits = list(map(fit, headers))
    best = [header for header, own in zip(headers, fits, strict=True) if own == max(fits)]
    if len(names := dict.fromkeys(repr(header.sheet.name) for header in best)) > 1:
        raise InputError(f"{path} has several sheets that could be the table ({some_of(list(names))}). Hide the rest.")
    return max(best, key=evenness)


def _header_of(sheet: sheets.Sheet, wanted: _Wanted) -> _Header:
    """The row with most of the wanted names, unless it lies among the data, where a value may be such a name."""
    rows, key = list(sheet.head.values()), cache(column_key)
    found = [len(wanted.keys.intersection(map(key, cells))) for cells in rows]
    first = _first_full(rows, list(range(len(rows))))
    place = _first_full(rows, [place for place, count in enumerate(found) if count == max(found)])
    if place > first and wanted.examines:
        likeness = sum(_likeness_to_data(rows, place))
        follows_data = place > first + 1 and found[place] == 1 and sum(_likeness_to_data(rows, place - 1)) >= 0
        if likeness > 0 or (likeness == 0 and follows_data):
            place = first
    return _Header(sheet, place, rows[place], found[place], list(sheet.head)[place])


def _first_full(rows: list[list[str]], places: list[int]) -> int:
    """The first that is about as full as the rows of data, unless a fuller row of words follows it."""
    counts = [len(_filled(cells)) for cells in rows]
    usual = sorted(counts)[len(counts) * 3 // 4]
    for place in places:
        below = rows[place + 1] if place + 1 in places else []
        lacks_only_an_index = not rows[place][0] and counts[place] == len(_filled(below[1:]))
        is_title = len(_filled(below)) > counts[place] and not any(map(_NUMBER.fullmatch, below))
        count = counts[place] + 1 if lacks_only_an_index and below[:1] in (["0"], ["1"]) else counts[place]
        if count >= max(min(usual, 2), usual * 2 // 3) and (lacks_only_an_index or not is_title):
            return place
    return places[0]


def _likeness_to_data(rows: list[list[str]], place: int, skipped: Collection[str] = ()) -> Iterator[int]:
    """For each cell of a row: 1 for a number or a value that others share, and -1 for a word above numbers."""
    others = [cells for cells in rows if cells != rows[place]]  # a header may be repeated
    for column, cell in enumerate(rows[place]):
        values = [cells[column] for cells in others if column < len(cells) and cells[column] not in MISSING]
        if cell not in MISSING and column_key(cell) not in skipped:
            is_above_numbers = 2 * len(list(filter(_NUMBER_OR_DATE.fullmatch, values))) > len(values)
            yield 1 if cell in values or _NUMBER_OR_DATE.fullmatch(cell) else -is_above_numbers


def _check_header(header: _Header, wanted: _Wanted) -> _Header:
    """A file may begin with data. Its cells must not become names, which leave the site."""
    names, below = header.names, list(header.sheet.head.values())[header.place :]
    if wanted.is_entry and not header.found and any(map(wanted.is_entry, _filled(names))):
        return replace(header, names=[f"column {place + 1}" for place in range(len(names))], is_data=True)
    own = [place for place, name in enumerate(names) if column_key(name) in wanted.keys]
    are_values = all(any(cells[at : at + 1] == [names[at]] for cells in below if cells != names) for at in own)
    is_asked = are_values and wanted.examines and not _default_names(names)
    if is_asked and sum(_likeness_to_data(below, 0, wanted.keys)) > 0:
        raise InputError(f"{header.sheet.where} {header.line} holds values, not names of columns. Add a header row.")
    return header


def _check_is_no_patient(where: str, rows: list[list[str]], place: int) -> None:
    """Refuse a header that could be a patient's row. The job's names helped to find it, so they have no say here."""
    own, half = list(_likeness_to_data(rows, place, _default_names(rows[place]))), len(_filled(rows[place])) / 2
    above = (sum(_likeness_to_data(rows, other)) for other in range(place) if len(_filled(rows[other])) > half)
    if (1 in own and sum(own) >= 0) or any(likeness <= sum(own) for likeness in above):
        raise InputError(
            f"{where} could be a patient's row, so this site does not send it as the names of the columns. Check "
            "data.target, and that the file begins with its header; or list the columns in data.features."
        )


def _default_names(names: list[str]) -> list[str]:
    """The names 0, 1, 2 and so on, as pandas gives them."""
    numbers = list(filter(_NUMBER.fullmatch, names))
    return numbers if numbers == list(map(str, range(len(numbers)))) and len(numbers) > 2 else []


def _data_rows(header: _Header, grid: sheets.Grid, wanted: _Wanted) -> tuple[np.ndarray, list[int]]:
    """A mask of the data, and the rows of totals and remarks. The rest are blank, or repeat the header or a title."""
    names, head, is_entry = header.names, list(header.sheet.head.values()), wanted.is_entry
    headings = {tuple(map(column_key, _filled(cells))) for cells in [names, *head[: header.place]]}
    needed = max(place for place, name in enumerate(names, 1) if name)
    first_row = head[min(header.place + 1, len(head) - 1)]
    entries = [place for place, cell in enumerate(first_row[:needed]) if is_entry and is_entry(cell)]

    @cache
    def is_prose(place: int) -> bool:
        if column_key(names[place]) not in wanted.keys or (not wanted.examines and not wanted.every_row):
            return False
        are_prompts = wanted.every_row and kind_of(wanted.data.name).has_texts
        return are_prompts or 2 * _text(grid.cells[:, place]).str.contains(" ").sum() > len(grid.lines)

    is_data, extra, totals = np.ones(len(grid.lines), np.bool_), list[int](), dict[int, list[int]]()
    odd = _odd_rows(grid, [cells[0] for cells in headings], needed)[::-1].tolist()
    is_last, below = True, len(grid.lines)  # no data lies between this row and the next heading, or the end
    for row, values in zip(odd, grid.cells[odd].iter_rows(), strict=True):  # from the last one up
        is_last, below = is_last and row + 1 == below, row
        cells = ["" if value is None else str(value).strip() for value in values]
        first, *rest = _filled(cells) or [""]
        is_short = grid.widths[row] < needed
        is_words = " " in first or (is_short and not _NUMBER.fullmatch(first))
        is_remark = needed > 1 and not rest and ((is_short and first.startswith("#")) or (is_last and is_words))
        if grid.widths[row] > len(names) or (is_entry and entries and all(is_entry(cells[at]) for at in entries)):
            is_last = False
            continue
        if not first or tuple(map(column_key, [first, *rest])) in headings:
            is_last |= bool(first)
        elif is_remark and not is_prose(cells.index(first)):
            extra.append(row)
        elif re.match(_TOTAL, first):
            totals.setdefault(cells.index(first), []).insert(0, row)
        else:
            is_last = False
            continue
        is_data[row] = False
    others = np.flatnonzero(is_data)
    for place, rows in totals.items():
        sums = _true_totals(header, grid, wanted, place, rows, others)
        is_data[rows] = ~np.isin(rows, sums)
        extra += sums
    fewest = 0 if is_entry else needed
    for row in np.flatnonzero(is_data & ((grid.widths > len(names)) | (grid.widths < fewest))):
        width, where = grid.widths[row], f"{header.sheet.where} {grid.lines[row]}"
        amount, cure = ("fewer", "Complete it") if width < needed else ("more", "Quote cells with a separator")
        raise InputError(f"{where} has {amount} cells than the header: {width}, not {needed}. {cure}, or delete it.")
    return is_data, sorted(extra)


def _odd_rows(grid: sheets.Grid, first_names: list[str], needed: int) -> Indices:
    """Those that are short, have under two values, or begin as a total or a header does. Most tables have few."""
    pattern = rf"{_TOTAL}|^({'|'.join(map(pl.escape_regex, first_names))})$"
    is_odd, values, rows = grid.widths < needed, np.zeros(len(grid.lines), np.int8), np.arange(len(grid.lines))
    for column in grid.cells:
        cells = _text(column.gather(rows) if len(rows) < len(column) else column)
        is_odd[rows] |= cells.str.contains(pattern).to_numpy()
        values[rows] += (cells != "").to_numpy()
        if not len(rows := rows[values[rows] < min(needed, 2)]):
            break
    is_odd[rows] = True
    return np.flatnonzero(is_odd)


def _true_totals(
    header: _Header, grid: sheets.Grid, wanted: _Wanted, place: int, rows: list[int], data: Indices
) -> list[int]:
    """Of the `rows` that begin with a word such as "Total" in this column, those in which it is no category."""
    name, words = header.names[place], _text(grid.cells[:, place])
    values = present(words[data]).drop_nulls()
    if not len(data) or (column_key(name) in map(column_key, wanted.data.categorical) and wanted.examines):
        return []
    if wanted.every_row:  # a row gets a prediction unless the word stands where the model needs a number
        return rows if column_key(name) in wanted.keys and values.str.contains(f"^{_NUMBER.pattern}$").all() else []

    def is_in_data(cell: str, place: int) -> bool:
        return cell in _text(grid.cells[:, place])[data]

    def shares_a_word(row: int) -> bool:
        cells = enumerate(str(cell or "").strip() for cell in grid.cells.row(row))
        return any(cell not in MISSING and not _NUMBER.fullmatch(cell) and is_in_data(cell, at) for at, cell in cells)

    last = [row for row, once in zip(rows, words[rows].is_unique(), strict=True) if once and row > data[-1]]
    if len(values) and (values.str.contains(r"\d").all() or (wanted.is_entry and wanted.is_entry(values[0]))):
        totals, unsure = rows, set(rows) - set(last)  # among ids or numbers
    elif not wanted.examines and rows[0] < data[-1]:
        return []
    else:  # sorting puts a category "Total" last too, but its row shares another word with those above
        totals = [row for row in last if not shares_a_word(row)]
        unsure = set(totals)
    for row in unsure if wanted.examines else ():
        blanks = (at for at, cell in enumerate(grid.cells.row(row)) if cell is None or not str(cell).strip())
        if all(is_in_data("", at) for at in blanks):  # a patient would not lack what all others have
            raise InputError(
                f"{header.sheet.where} {grid.lines[row]} begins with {words[row][:40]!r}. If it sums up other rows, "
                f"delete it. If it is data, say that this is a category: data.categorical = [{quoted(name)}]."
            )
    return totals


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell]


def _text(column: pl.Series) -> pl.Series:
    return written(column).str.strip_chars().fill_null("")
