"""Where a file's table begins: its sheet, its separator and its header."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from sitefold.data.names import column_key, some_of
from sitefold.data.tables.cells import MISSING
from sitefold.data.tables.sheets import Sheet
from sitefold.errors import InputError
from sitefold.settings.schema import Data

NUMBER = re.compile(r"[+-]?[\d.,]*\d")
_NUMBER_OR_DATE = re.compile(r"[+-]?[\d.,:/ -]*\d")


@dataclass(frozen=True)
class Wanted:
    """What the caller knows of a table before it is read."""

    keys: set[str]  # of the columns that the job names
    data: Data
    is_stored_run: bool
    is_entry: Callable[[str], bool] | None
    every_row: bool


@dataclass(frozen=True)
class Header:
    sheet: Sheet
    place: int  # in the sheet's head
    names: list[str]
    found: int  # how many of the wanted columns it has
    first: int  # the line on which the rows begin

    @property
    def where(self) -> str:
        return f"{self.sheet.where} {self.sheet.head[self.place][0]}"


def find_header(path: Path, sheets: list[Sheet], wanted: Wanted) -> Header:
    def fit(header: Header) -> tuple[int, bool]:
        cells = (cell for _, cells in header.sheet.head for cell in cells)
        return header.found, bool(wanted.is_entry and any(map(wanted.is_entry, cells)))

    if not (headers := [_header(sheet, wanted) for sheet in sheets if sheet.head]):
        for sheet in sheets[-1:]:
            next(iter(sheet.rows()), None)  # raises what ended its head
        raise InputError(f"{path} is empty. Export it again.")
    most = max(fits := list(map(fit, headers)))
    best = [header for header, its in zip(headers, fits, strict=True) if its == most]
    best = [header for header in best if len(filled(header.names)) > 1] or best  # not a cover page
    if len(names := dict.fromkeys(repr(header.sheet.name) for header in best)) > 1:
        raise InputError(
            f"{path} has several sheets that could be the table ({some_of(list(names))}). "
            "Hide or delete the others, or save that one alone."
        )
    return _checked(max(best, key=_evenness), wanted)


def filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell]


def _evenness(header: Header) -> tuple[int, bool]:
    """The right separator gives the most rows of one width. A single column is taken to have commas."""
    widths = Counter(len(cells) for _, cells in header.sheet.head[header.place :] if len(cells) > 1)
    alike = max(widths.values()) if len(header.names) > 1 else 0
    return alike, alike == 0 and header.sheet.separator == ","


def _header(sheet: Sheet, wanted: Wanted) -> Header:
    """The row with most of the wanted names, unless it is a row of data in which a value happens to be one."""
    rows = [cells for _, cells in sheet.head]
    found = [len(wanted.keys.intersection(map(column_key, cells))) for cells in rows]
    by_shape = _first_full(rows, list(range(len(rows))))
    place = _first_full(rows, [place for place, count in enumerate(found) if count == max(found)])
    if place > by_shape and (likeness := _likeness(rows, place)) >= 0:
        follows_data = place > by_shape + 1 and found[place] == 1 and _likeness(rows, place - 1) >= 0
        place = by_shape if (likeness > 0 or follows_data) and not wanted.is_stored_run else place
    line, names = sheet.head[place]
    return Header(sheet, place, names, found[place], line + 1)


def _first_full(rows: list[list[str]], places: list[int]) -> int:
    """The first that is about as full as the rows of data, unless a fuller row of words follows it."""
    counts = [len(filled(cells)) for cells in rows]
    usual = sorted(counts)[len(counts) * 3 // 4]
    for place in places:
        below = rows[place + 1] if place + 1 in places else []
        lacks_only_an_index = not rows[place][0] and counts[place] == len(filled(below[1:]))
        is_title = len(filled(below)) > counts[place] and not any(map(NUMBER.fullmatch, below))
        count = counts[place] + (lacks_only_an_index and below[:1] in (["0"], ["1"]))
        if count >= max(min(usual, 2), usual * 2 // 3) and (lacks_only_an_index or not is_title):
            return place
    return places[0]


def _likeness(rows: list[list[str]], place: int, skipped: frozenset[str] = frozenset()) -> int:
    """How like data a row is: 1 for each number and each value that others share, and -1 for a word above numbers."""
    own, score = rows[place], 0
    others = [cells for cells in rows if cells != own]  # a header may be repeated
    for column, cell in enumerate(own):
        values = [cells[column] for cells in others if column < len(cells) and cells[column] not in MISSING]
        if cell not in MISSING and column_key(cell) not in skipped:
            is_above_numbers = 2 * len(filled([*map(_NUMBER_OR_DATE.fullmatch, values)])) > len(values)
            score += 1 if cell in values or _NUMBER_OR_DATE.fullmatch(cell) else -is_above_numbers
    return score


def _checked(header: Header, wanted: Wanted) -> Header:
    """A file may begin with data. Its cells must not become names, which leave the site."""
    head, names = header.sheet.head, filled(header.names)
    if wanted.is_entry and not header.found and any(map(wanted.is_entry, names)):
        numbered = [f"column {place + 1}" for place in range(len(header.names))]
        return replace(header, names=numbered, first=head[header.place][0])
    below = [cells for _, cells in head[header.place :]]
    own = [place for place, name in enumerate(header.names) if column_key(name) in wanted.keys]
    is_value = [any(cells[at : at + 1] == [header.names[at]] for cells in below if cells != below[0]) for at in own]
    numbers = [name for name in names if NUMBER.fullmatch(name)]
    counts_up = numbers == [str(number) for number in range(len(numbers))] and len(numbers) > 2  # as pandas names them
    is_named = wanted.is_stored_run or counts_up or not all(is_value)
    if not is_named and _likeness(below, 0, frozenset(wanted.keys)) > 0:
        raise InputError(f"{header.where} holds values, not the names of the columns. Add a header row above it.")
    return header
