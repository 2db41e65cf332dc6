"""A table that names images, as a spreadsheet saves it."""

import re
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from sitefold.data.images.file_index import FileIndex
from sitefold.data.images.label_columns import Columns, FileColumn, Wanted, find_columns, find_file_column, is_image
from sitefold.data.images.listing import ByClass
from sitefold.data.names import PARTS, name_key, some_of
from sitefold.data.tables.reader import table_of
from sitefold.data.tables.sheets import CELL_END, PastLimit, Row, cell_at, open_sheets
from sitefold.data.tables.table import Table
from sitefold.errors import InputError

MOST_BYTES = 256 * 2**20  # each cell becomes a Python string
LONGEST_NAME = 1000  # characters of a file's name or a label
_NO_SETTINGS = Wanted()
_NO_VALUE = re.compile(r"|#?n/a|nan|null|#name\?|#[a-z/0]+!")  # the last: a spreadsheet's errors, such as #DIV/0!
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")


@dataclass(frozen=True, eq=False)
class LabelTable:
    files: list[str]  # one that is missing stays listed, to be named with the unreadable ones
    cells: Table  # a row for each file, with the columns that have a role
    by_class: ByClass  # where the job names no target; else under the class ""
    target: str | list[str] | None  # None where `by_class` says it all
    no_labels: str | None  # why it gives none


def read_label_table(
    path: Path, index: FileIndex, whole_part: str | None = None, wanted: Wanted = _NO_SETTINGS
) -> LabelTable:
    names = find_file_column(open_sheets(path, MOST_BYTES), index, wanted)
    sheet, rows = names.sheet, names.sheet.rows(names.delimiter)
    is_entry = [is_image(cell_at(cells, names.column), index) for _, cells in rows]
    first = is_entry.index(True)
    entries = [cells for _, cells in compress(rows, is_entry)]
    columns = find_columns(path, [cells for _, cells in rows[:first]], entries, names.column, wanted)
    header, kept = columns.header, columns.kept()

    by_class: ByClass = {}
    seen: dict[str, tuple[Row, str]] = {}
    for row, names_image in zip(rows[columns.start :], is_entry[columns.start :], strict=True):
        line, cells = row
        where, cell, label = sheet.where(line), cell_at(cells, columns.file), columns.label_in(cells)
        _check_quotes(where, cells, names, index)
        if max(len(cell), len(label)) > LONGEST_NAME:
            raise PastLimit(where, f"{LONGEST_NAME:,} characters in a file name or label")
        if not names_image:
            is_total = (cell or cells[0]).lower().rstrip(":") in ("total", "totals", "sum", "count")
            is_remark = sum(map(bool, cells)) == 1 and not any(cell_at(cells, place) for place in columns.labels)
            if cells == header or is_total or is_remark:
                continue
            if names.has_endings or not cell:
                raise InputError(f"{where}: {cell!r} is not the name of an image. Correct the row, or delete it.")
        if columns.is_plain:
            _check_label(where, cell, label)
        if header and any(cells[len(header) :]):
            raise InputError(
                f"{where} has more cells than the header. Put a name that holds {names.delimiter!r} in quotes."
            )
        file = _one_file(where, cell, index, whole_part)
        part = whole_part or _part_of(where, file, cells, columns)
        earlier = seen.setdefault(file, (row, part))
        if earlier[0] is row:
            by_class.setdefault((part, label), []).append(file)
        else:
            _check_same(where, (row, part), earlier, columns)
    records = (
        (line, CELL_END.join([cell_at(cells, at) for at in kept.values()])) for (line, cells), _ in seen.values()
    )
    return LabelTable(
        list(seen),
        table_of(sheet, names.delimiter, list(kept), records),
        {key: sorted(files) for key, files in by_class.items()},  # sorting the sheet must not change the run
        columns.target,
        columns.no_labels,
    )


def _check_label(where: str, cell: str, label: str) -> None:
    if _NO_VALUE.fullmatch(label.lower()):
        raise InputError(f"{where}: {cell} has no label{f' ({label})' if label else ''}. Give one, or delete the row.")
    if _CONTROL_CHARACTER.search(label):
        raise InputError(f"{where}: the label {label[:40]!r} holds a control character. Remove it.")


def _check_same(where: str, entry: tuple[Row, str], earlier: tuple[Row, str], columns: Columns) -> None:
    """An image may have two rows only if they say the same."""
    ((_, cells), part), ((line, other), other_part) = entry, earlier
    said = [(cell_at(cells, place), cell_at(other, place)) for place in (*columns.labels, *columns.group)]
    differing = [(here, there) for here, there in said if name_key(here) != name_key(there)]
    if differing or part != other_part:
        here, there = (differing or said or [("", "")])[0]
        raise InputError(
            f"{where}: {cell_at(cells, columns.file)} is {here!r} ({part}) here and {there!r} ({other_part}) on line "
            f"{line}. Keep one of the rows; several labels go in one cell, as A|B."
        )


def _check_quotes(where: str, cells: list[str], names: FileColumn, index: FileIndex) -> None:
    """A stray quote makes one cell of all the rows up to the next."""
    for cell in cells:
        if "\n" in cell:
            swallowed = (line.split(names.delimiter) for line in cell.split("\n")[1:])
            if any(len(row) > 1 and index.matches(cell_at(row, names.column).strip()) for row in swallowed):
                raise InputError(
                    f"{where}: a quote is not closed, so later rows lie inside a cell. Close or remove it."
                )


def _one_file(where: str, cell: str, index: FileIndex, whole_part: str | None) -> str:
    files = index.matches(cell)
    if len(files) > 1 and whole_part:
        files = [file for file in files if _part_by_folder(file) == whole_part] or files
    if len(files) > 1:
        raise InputError(f"{where}: {cell} could be {some_of(files, 3, ' or ')}. Write its path from data.path.")
    return files[0] if files else cell.replace("\\", "/")


def _part_by_folder(file: str) -> str | None:
    return next((PARTS[key] for key in map(name_key, file.split("/")[:-1]) if key in PARTS), None)


def _part_of(where: str, file: str, cells: list[str], columns: Columns) -> str:
    if columns.part is None:
        is_own_class = name_key(file.rpartition("/")[0].rpartition("/")[2]) == name_key(columns.class_in(cells))
        return _part_by_folder(file.rpartition("/")[0] if is_own_class else file) or "train"
    value = cell_at(cells, columns.part)
    if name_key(value) not in PARTS:
        raise InputError(f"{where}: the split {value[:40]!r} should be train, test or val.")
    return PARTS[name_key(value)]
