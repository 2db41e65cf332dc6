"""Where a file's table lies: its sheet, separator and header, and which rows below that are data."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl

from sitefold.data.names import column_key, quoted, some_of
from sitefold.data.splits import Indices
from sitefold.data.tables.sheets import Grid, Sheet
from sitefold.data.tables.table import MISSING, present, written
from sitefold.errors import InputError

_NUMBER = re.compile(r"[+-]?[\d.,]*\d")
_NUMBER_OR_DATE = re.compile(r"[+-]?[\d.,:/ -]*\d")
_TOTAL = r"(?i)^((grand |sub-?)?totals?|sum(me)?|gesamt|totaal|totale|count|mean|average)( ?\(.*\))?:?$"


@dataclass(frozen=True)
class Wanted:
    """What the caller knows of a table before it is read. See `read_table`."""

    keys: set[str]  # of the columns that the job names
    categorical: set[str]
    is_stored_run: bool  # it is asked nothing new
    is_entry: Callable[[str], bool] | None
    every_row: bool
    are_texts: bool = False  # the wanted columns hold a language model's texts


@dataclass(frozen=True)
class Header:
    sheet: Sheet
    place: int  # in the sheet's head
    names: list[str]
    found: int  # how many of the wanted columns it has
    line: int
    is_data: bool = False  # in a label table with no header


def find_header(path: Path, sheets: list[Sheet], wanted: Wanted) -> Header:
    """On the sheet with most of the wanted columns, and by the separator that gives the most rows of one width."""

    def fit(header: Header) -> tuple[int, bool, bool]:
        cells = (cell for _, cells in header.sheet.head for cell in cells)
        return header.found, bool(wanted.is_entry and any(map(wanted.is_entry, cells))), len(_filled(header.names)) > 1

    def evenness(header: Header) -> tuple[int, bool]:
        widths = Counter(len(cells) for _, cells in header.sheet.head[header.place :] if len(cells) > 1)
        alike = max(widths.values()) if len(header.names) > 1 else 0
        return alike, alike == 0 and header.sheet.separator == ","  # a single column is taken to have commas

    if not (headers := [_header(sheet, wanted) for sheet in sheets if sheet.head]):
        for sheet in sheets[-1:]:
            next(iter(sheet.rows()), None)  # raises what ended its head
        raise InputError(f"{path} is empty. Export it again.")
    most = max(fits := list(map(fit, headers)))
    best = [header for header, its in zip(headers, fits, strict=True) if its == most]
    if len(names := dict.fromkeys(repr(header.sheet.name) for header in best)) > 1:
        raise InputError(
            f"{path} has several sheets that could be the table ({some_of(list(names))}). "
            "Hide or delete the others, or save that one alone."
        )
    return _checked(max(best, key=evenness), wanted)


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell]


def _header(sheet: Sheet, wanted: Wanted) -> Header:
    """The row with most of the wanted names, unless it lies among the data, where a value may be such a name."""
    rows, key = [cells for _, cells in sheet.head], cache(column_key)
    found = [len(wanted.keys.intersection(map(key, cells))) for cells in rows]
    first = _first_full(rows, list(range(len(rows))))
    place = _first_full(rows, [place for place, count in enumerate(found) if count == max(found)])
    if place > first and not wanted.is_stored_run and (likeness := sum(_likeness(rows, place))) >= 0:
        follows_data = place > first + 1 and found[place] == 1 and sum(_likeness(rows, place - 1)) >= 0
        place = first if likeness > 0 or follows_data else place
    return Header(sheet, place, rows[place], found[place], sheet.head[place][0])


def _first_full(rows: list[list[str]], places: list[int]) -> int:
    """The first that is about as full as the rows of data, unless a fuller row of words follows it."""
    counts = [len(_filled(cells)) for cells in rows]
    usual = sorted(counts)[len(counts) * 3 // 4]
    for place in places:
        below = rows[place + 1] if place + 1 in places else []
        lacks_only_an_index = not rows[place][0] and counts[place] == len(_filled(below[1:]))
        is_title = len(_filled(below)) > counts[place] and not any(map(_NUMBER.fullmatch, below))
        count = counts[place] + (lacks_only_an_index and below[:1] in (["0"], ["1"]))
        if count >= max(min(usual, 2), usual * 2 // 3) and (lacks_only_an_index or not is_title):
            return place
    return places[0]


def _likeness(rows: list[list[str]], place: int, skipped: frozenset[str] = frozenset()) -> Iterator[int]:
    """How like data each cell is: 1 for a number or a value that others share, and -1 for a word above numbers."""
    own = rows[place]
    others = [cells for cells in rows if cells != own]  # a header may be repeated
    for column, cell in enumerate(own):
        values = [cells[column] for cells in others if column < len(cells) and cells[column] not in MISSING]
        if cell not in MISSING and column_key(cell) not in skipped:
            is_above_numbers = 2 * sum(map(bool, map(_NUMBER_OR_DATE.fullmatch, values))) > len(values)
            yield 1 if cell in values or _NUMBER_OR_DATE.fullmatch(cell) else -is_above_numbers


def check_is_no_row(where: str, rows: list[list[str]], place: int) -> None:
    """Refuse a header that could be a patient's row. The job's names helped to find it, so they have no say here."""
    own, half = list(_likeness(rows, place, _counting_up(rows[place]))), len(_filled(rows[place])) / 2
    above = (sum(_likeness(rows, other)) for other in range(place) if len(_filled(rows[other])) > half)
    if (1 in own and sum(own) >= 0) or any(likeness <= sum(own) for likeness in above):
        raise InputError(
            f"{where} could be a patient's row, so this site does not send it as the names of the columns. Check "
            "data.target, and that the file begins with its header; or list the columns in data.features."
        )


def _counting_up(names: list[str]) -> frozenset[str]:
    """The names 0, 1, 2 and so on, as pandas gives them."""
    numbers = list(filter(_NUMBER.fullmatch, names))
    return frozenset(numbers if numbers == list(map(str, range(len(numbers)))) and len(numbers) > 2 else ())


def _checked(header: Header, wanted: Wanted) -> Header:
    """A file may begin with data. Its cells must not become names, which leave the site."""
    names, below = header.names, [cells for _, cells in header.sheet.head[header.place :]]
    if wanted.is_entry and not header.found and any(map(wanted.is_entry, _filled(names))):
        return replace(header, names=[f"column {place + 1}" for place in range(len(names))], is_data=True)
    own = [place for place, name in enumerate(names) if column_key(name) in wanted.keys]
    are_values = all(any(cells[at : at + 1] == [names[at]] for cells in below if cells != names) for at in own)
    is_asked = are_values and not wanted.is_stored_run and not _counting_up(names)
    if is_asked and sum(_likeness(below, 0, frozenset(wanted.keys))) > 0:
        where = f"{header.sheet.where} {header.line}"
        raise InputError(f"{where} holds values, not the names of the columns. Add a header row above it.")
    return header


def data_rows(header: Header, grid: Grid, wanted: Wanted) -> tuple[Indices, Indices]:
    """The rows of data, and the totals and remarks. The rest are blank, or repeat the header or a title."""
    names, head, is_entry = header.names, header.sheet.head, wanted.is_entry
    again = {tuple(map(column_key, _filled(cells))) for cells in [names, *(row for _, row in head[: header.place])]}
    needed = max(place for place, name in enumerate(names, 1) if name)
    opening = head[header.place :][:2][-1][1][:needed]
    entries = [place for place, cell in enumerate(opening) if is_entry and is_entry(cell)]

    @cache
    def is_prose(place: int) -> bool:
        is_wanted = column_key(names[place]) in wanted.keys and (wanted.every_row or not wanted.is_stored_run)
        return is_wanted and (wanted.are_texts or 2 * _text(grid, place).str.contains(" ").sum() > len(grid.lines))

    is_data, extra, totals = np.ones(len(grid.lines), np.bool_), list[int](), dict[int, list[int]]()
    odd = _odd_rows(grid, [cells[0] for cells in again], needed)[::-1].tolist()
    ends_a_page, below = True, len(grid.lines)
    for row, values in zip(odd, grid.cells[odd].iter_rows(), strict=True):  # from the last one up
        ends_a_page, below, is_short = ends_a_page and row + 1 == below, row, grid.widths[row] < needed
        cells = ["" if value is None else str(value).strip() for value in values]
        first, *rest = _filled(cells) or [""]
        is_words = " " in first or (is_short and not _NUMBER.fullmatch(first))
        is_remark = (is_short and first.startswith("#")) or (ends_a_page and is_words)
        if grid.widths[row] > len(names) or (is_entry and entries and all(is_entry(cells[at]) for at in entries)):
            ends_a_page = False
            continue
        if not first or tuple(map(column_key, [first, *rest])) in again:
            ends_a_page |= bool(first)
        elif is_remark and needed > 1 and not rest and not is_prose(cells.index(first)):
            extra.append(row)
        elif re.match(_TOTAL, first):
            totals.setdefault(cells.index(first), []).insert(0, row)
        else:
            ends_a_page = False
            continue
        is_data[row] = False
    others = np.flatnonzero(is_data)
    for place, rows in totals.items():
        extra += (sums := _sums(header, grid, wanted, place, rows, others) if len(others) else [])
        is_data[list(set(rows).difference(sums))] = True
    for row in np.flatnonzero(is_data & ((grid.widths > len(names)) | (grid.widths < needed * (not is_entry)))):
        width = grid.widths[row]
        amount, cure = ("fewer", "Complete it") if width < needed else ("more", "Quote cells with a separator")
        raise InputError(
            f"{header.sheet.where} {grid.lines[row]} has {amount} cells than the header: {width}, not {needed}. "
            f"{cure}, or delete the row."
        )
    return np.flatnonzero(is_data), np.array(sorted(extra), np.int64)


def _odd_rows(grid: Grid, first_names: list[str], needed: int) -> Indices:
    """Those that are short, have under two values, or begin as a total or a header does. Most tables have few."""
    pattern = rf"{_TOTAL}|^({'|'.join(map(pl.escape_regex, first_names))})$"
    is_odd, values, rows = grid.widths < needed, np.zeros(len(grid.lines), np.int8), np.arange(len(grid.lines))
    for column in grid.cells:
        cells = written(column.gather(rows)).str.strip_chars().fill_null("")
        is_odd[rows] |= cells.str.contains(pattern).to_numpy()
        values[rows] += (cells != "").to_numpy()
        if not len(rows := rows[values[rows] < min(needed, 2)]):
            break
    is_odd[rows] = True
    return np.flatnonzero(is_odd)


def _sums(header: Header, grid: Grid, wanted: Wanted, place: int, rows: list[int], data: Indices) -> list[int]:
    """Of the `rows` that begin with a word such as "Total" in this column, those in which it is no category."""
    name, words = header.names[place], _text(grid, place)
    values = present(words[data]).drop_nulls()
    if column_key(name) in wanted.categorical and not wanted.is_stored_run:
        return []
    if wanted.every_row:  # a row gets a prediction unless the word stands where the model needs a number
        return rows * (column_key(name) in wanted.keys and values.str.contains(f"^{_NUMBER.pattern}$").all())
    last = [row for row, once in zip(rows, words[rows].is_unique(), strict=True) if once and row > data[-1]]
    if len(values) and (values.str.contains(r"\d").all() or (wanted.is_entry and wanted.is_entry(values[0]))):
        suspects, sure = rows, set(last)  # among ids or numbers
    elif wanted.is_stored_run and rows[0] < data[-1]:
        return []
    else:  # sorting puts a category "Total" last too, but its row shares another word with those above
        suspects, sure = [row for row in last if not _shares_a_word(grid, row, data)], set()
    for row in set(suspects) - sure if not wanted.is_stored_run else ():
        blanks = (at for at, cell in enumerate(grid.cells.row(row)) if cell is None or not str(cell).strip())
        if all((_text(grid, at)[data] == "").any() for at in blanks):  # a patient would not lack what all others have
            raise InputError(
                f"{header.sheet.where} {grid.lines[row]} begins with {words[row][:40]!r}. If it sums up other rows, "
                f"delete it. If it is data, say that this is a category: data.categorical = [{quoted(name)}]."
            )
    return suspects


def _text(grid: Grid, place: int) -> pl.Series:
    return written(grid.cells.to_series(place)).str.strip_chars().fill_null("")


def _shares_a_word(grid: Grid, row: int, data: Indices) -> bool:
    cells = enumerate(str(cell or "").strip() for cell in grid.cells.row(row))
    return any(
        cell not in MISSING and not _NUMBER.fullmatch(cell) and cell in _text(grid, at)[data] for at, cell in cells
    )
