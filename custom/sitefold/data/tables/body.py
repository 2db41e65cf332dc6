"""Which rows below a header are data, and which are repeated headers, remarks or totals."""

import re
from functools import cache

import polars as pl

from sitefold.data.names import column_key
from sitefold.data.tables.cells import present
from sitefold.data.tables.delimited import LEADING_COLUMNS
from sitefold.data.tables.header import NUMBER, Header, Wanted, filled
from sitefold.data.tables.sheets import Grid
from sitefold.errors import InputError

_TOTAL = r"(?i)^\s*((grand |sub-?)?totals?|sum(me)?|gesamt|totaal|totale|count|mean|average)( ?\(.*\))?:?\s*$"


def other_rows(header: Header, grid: Grid, wanted: Wanted) -> tuple[list[int], list[int]]:
    """Those that are blank or repeat the header, and the totals and remarks. A row of data must have all its cells."""
    titles = [filled(cells) for _, cells in header.sheet.head[: header.place]] + [filled(header.names)]
    again = {tuple(map(column_key, cells)) for cells in titles}
    needed = max(place for place, name in enumerate(header.names, 1) if name)
    is_entry, (_, opening) = wanted.is_entry, header.sheet.head[header.place :][:2][-1]
    entries = [place for place, cell in enumerate(opening[:needed]) if is_entry and is_entry(cell)]
    layout, extra, says_total, last = list[int](), list[int](), dict[int, int](), -1
    lone: list[int] = []  # rows of one cell, which are remarks if they end a page or the table

    @cache
    def is_prose(place: int) -> bool:
        is_wanted = column_key(header.names[place]) in wanted.keys and (wanted.every_row or not wanted.is_stored_run)
        return is_wanted and 2 * grid.text(place).str.strip_chars().str.contains(" ").sum() > len(grid.lines)

    def are_data(rows: list[int]) -> None:
        for row in rows:
            if (width := grid.widths[row]) > len(header.names) or (width < needed and not is_entry):
                amount, cure = ("fewer", "Complete it") if width < needed else ("more", "Quote cells with a separator")
                raise InputError(
                    f"{header.sheet.where} {grid.lines[row]} has {amount} cells than the header: {width}, not "
                    f"{needed}. {cure}, or delete the row."
                )
        lone.clear()

    odd = _odd_rows(grid, [cells[0] for cells in titles], needed)
    for row, width, values in zip(odd, grid.widths[odd], grid.cells[odd].iter_rows(), strict=True):
        if row > last + 1:
            are_data(lone)
        last, cells = row, ["" if value is None else str(value).strip() for value in values]
        first, *rest = filled(cells) or [""]
        place, is_lone = cells.index(first), needed > 1 and not rest
        if width > len(header.names) or (is_entry and entries and all(is_entry(cells[at]) for at in entries)):
            are_data([*lone, row])
        elif not first:
            layout.append(row)
        elif tuple(map(column_key, [first, *rest])) in again:
            layout.append(row)
            extra += lone
            lone.clear()
        elif is_lone and width < needed and first.startswith("#"):
            extra.append(row)
        elif is_lone and (" " in first or (width < needed and not NUMBER.fullmatch(first))) and not is_prose(place):
            lone.append(row)
        elif re.match(_TOTAL, first):
            says_total[row] = place
        else:
            are_data([*lone, row])
    if last + 1 < len(grid.lines):
        are_data(lone)
    extra += lone
    if len(data := all_but(grid, [*layout, *extra, *says_total])):
        for place in set(says_total.values()):
            extra += _totals(header, grid, wanted, place, [row for row in says_total if says_total[row] == place], data)
    are_data(sorted(says_total.keys() - set(extra)))
    return layout, extra


def all_but(grid: Grid, rows: list[int]) -> pl.Series:
    return (~pl.int_range(len(grid.lines), eager=True).is_in(rows)).arg_true()


def _odd_rows(grid: Grid, first_names: list[str], needed: int) -> pl.Series:
    """Those that need a closer look. In a large table they are few."""
    words = [column for column in grid.cells if column.dtype == pl.String]
    numbers = grid.cells.select(pl.col(pl.Float64).is_not_null())
    count = numbers.sum_horizontal() if numbers.width else pl.zeros(len(grid.lines), pl.UInt32, eager=True)
    if (count < 2).any():
        count += grid.cells.select(pl.sum_horizontal(pl.col(pl.String).str.strip_chars() != "")).to_series()
    odd = ~grid.widths.is_between(needed, grid.cells.width) | (count < min(needed, 2))
    for column in [column for column in words if column.str.len_bytes().max()][:LEADING_COLUMNS]:
        spelled = column.str.contains(rf"(?i)^\s*({'|'.join(map(pl.escape_regex, first_names))})\s*$|{_TOTAL}")
        odd |= spelled.fill_null(False)
    return odd.arg_true()


def _totals(header: Header, grid: Grid, wanted: Wanted, place: int, rows: list[int], data: pl.Series) -> list[int]:
    """Of the `rows` that begin with a word such as "Total" in this column, those that are no category of it."""
    name, words, end = header.names[place], grid.text(place).str.strip_chars(), data[-1]
    values, said = present(words[data]).drop_nulls(), words[rows]
    if column_key(name) in map(column_key, wanted.data.categorical) and not wanted.is_stored_run:
        return []
    if wanted.every_row:  # a row gets a prediction unless the word stands where the model needs a number
        return rows * (column_key(name) in wanted.keys and values.str.contains(f"^{NUMBER.pattern}$").all())
    has_digits = len(values) and values.str.contains(r"\d").all()
    among_ids = has_digits or (wanted.is_entry and any(map(wanted.is_entry, values.head(1))))
    alone_at_end = [row for row, once in zip(rows, said.is_unique(), strict=True) if once and row > end]
    if among_ids:  # or among numbers
        suspects, sure = rows, set(alone_at_end)
    elif wanted.is_stored_run and rows[0] < end:
        return []
    else:  # sorting puts a category "Total" last too, but its row shares another word with those above
        suspects, sure = [row for row in alone_at_end if not _shares_a_word(grid, row, data)], set()
    for column in grid.cells if suspects else ():  # a row that lacks what all others have is no patient's
        if not _is_blank(column[data]).any():
            sure.update(pl.Series(suspects).filter(_is_blank(column[suspects])))
    if (doubted := sorted(set(suspects) - sure)) and not wanted.is_stored_run:
        raise InputError(
            f"{header.sheet.where} {grid.lines[doubted[0]]} begins with {words[doubted[0]][:40]!r}. If it sums up "
            f'other rows, delete it. If it is data, say that this is a category: data.categorical = ["{name}"].'
        )
    return suspects


def _is_blank(column: pl.Series) -> pl.Series:
    return column.is_null() if column.dtype != pl.String else column.str.strip_chars().fill_null("") == ""


def _shares_a_word(grid: Grid, row: int, data: pl.Series) -> bool:
    columns = (present(column) for column in grid.cells if column.dtype == pl.String and column[row])
    return any(cell and not NUMBER.fullmatch(cell) and cell in one[data] for one in columns for cell in [one[row]])
