"""Where a sheet's table lies: its separator, its header, and which rows below that are data."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from sitefold.data.names import column_key
from sitefold.data.tables.sheets import CELL_END, PastLimit, Record, Row, Sheet, cells_of
from sitefold.errors import InputError

_ROWS_TO_JUDGE_BY = 100
_NUMBER = re.compile(r"[+-]?[\d.,]*\d")
_TOTAL = re.compile(
    r"\s*((grand |sub-?)?totals?|sum(me)?|gesamt|totaal|totale|count|mean|average)( ?\([^\x1f]*\))?:? *(\x1f|$)", re.I
)


@dataclass(frozen=True)
class Header:
    sheet: Sheet
    separator: str
    line: int
    names: list[str]
    titles: list[list[str]]
    found: int  # how many of the expected columns it has


def find_header(sheet: Sheet, expected: tuple[str, ...]) -> Header | None:
    """None for a sheet with nothing in it."""
    wanted = set(map(column_key, expected))
    guesses: list[tuple[tuple[int, int, bool], Header]] = []
    for separator in sheet.separators:
        try:
            rows = sheet.rows(separator, _ROWS_TO_JUDGE_BY)
        except InputError as error:  # with the wrong separator, quotes do not pair up and a whole line is one cell
            if type(error) is PastLimit or (not guesses and separator == sheet.separators[-1]):
                raise
            continue
        if not rows:
            return None
        found = [len(wanted.intersection(map(column_key, cells))) for _, cells in rows]
        place = _header_among(rows, [place for place, count in enumerate(found) if count == max(found)])
        line, names = rows[place]
        widths = Counter(len(cells) for _, cells in rows[place:] if len(cells) > 1)
        alike = max(widths.values(), default=0) if len(names) > 1 else 0
        header = Header(sheet, separator, line, names, [_filled(cells) for _, cells in rows[:place]], max(found))
        guesses.append(((header.found, alike, alike == 0 and separator == ","), header))
    return max(guesses, key=lambda guess: guess[0])[1]


def _header_among(rows: list[Row], places: list[int]) -> int:
    """The first that is about as full as the rows of data, unless a fuller row of words follows it."""
    counts = [len(_filled(cells)) for _, cells in rows]
    usual = sorted(counts)[len(counts) * 3 // 4]
    for place in places:
        cells, below = rows[place][1], rows[place + 1][1] if place + 1 in places else []
        lacks_only_an_index = not cells[0] and counts[place] == len(_filled(below[1:]))
        is_title = len(_filled(below)) > counts[place] and not any(map(_NUMBER.fullmatch, below))
        if counts[place] >= max(min(usual, 2), usual * 2 // 3) and (lacks_only_an_index or not is_title):
            return place
    return places[0]


def check_is_header(header: Header) -> None:
    names = _filled(header.names)
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    counts_up = numbers == [str(number) for number in range(len(numbers))] and len(numbers) > 2  # as pandas names them
    if not header.found and len(numbers) > len(names) / 2 and not counts_up:
        raise InputError(
            f"{header.sheet.where(header.line)} holds numbers, not the names of the columns. Add a header row above it."
        )


@dataclass
class Body:
    """The rows below a header, each as wide as it. Totals are only noted, as a real category may be called "Total"."""

    header: Header
    totals: dict[int, int] = field(default_factory=dict)  # a row, to the column that has the word
    footer: list[int] = field(default_factory=list)  # lines
    closing: int = 0  # the first of the totals that end the table

    def __iter__(self) -> Iterator[Record]:
        header, width, row = self.header, len(self.header.names), 0
        needed = max(place for place, name in enumerate(header.names, 1) if name)
        again = {tuple(map(column_key, cells)) for cells in [_filled(header.names), *header.titles]}
        starts = {cells[0] for cells in again}
        remarks: list[Record] = []  # lone cells, which are a footer if no row follows
        for line, record in header.sheet.records(header.separator, True):
            if line <= header.line:
                continue
            first, _, rest = record.lstrip().partition(CELL_END)
            first = first.strip()
            if column_key(first) in starts and tuple(map(column_key, _filled([first, *cells_of(rest)]))) in again:
                remarks.clear()  # they ended a page
                continue
            count, is_total = record.count(CELL_END) + 1, first[:1].isalpha() and _TOTAL.match(record)
            is_lone = needed > 1 and (not rest or rest.isspace())
            if is_lone and first.startswith("#") and count < needed:
                continue
            if is_lone and (" " in first or (count < needed and not _NUMBER.fullmatch(first))):
                remarks.append((line, record))
                continue
            if is_total:
                self.totals[row] = record[: record.index(first)].count(CELL_END)
                record += CELL_END * (width - count)
            elif remarks:
                yield from ((at, self._fitted(at, remark, needed)) for at, remark in remarks)
                row, remarks = row + len(remarks), []
            yield line, record if count == width else self._fitted(line, record, needed)
            row += 1
            self.closing = self.closing if is_total else row
        self.footer = [line for line, _ in remarks]

    def _fitted(self, line: int, record: str, needed: int) -> str:
        header, cells = self.header, record.split(CELL_END)
        width = len(header.names)
        if len(cells) < needed or any(map(str.strip, cells[width:])):
            cure = f"Put a value that holds {header.separator!r} in quotes" if len(cells) > width else "Complete it"
            raise InputError(
                f"{header.sheet.where(line)} has {'more' if len(cells) > width else 'fewer'} cells than the header on "
                f"line {header.line}: {len(cells)}, not {needed}. {cure}, or delete the row."
            )
        return CELL_END.join(cells[:width] + [""] * (width - len(cells)))


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell]
