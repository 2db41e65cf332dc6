"""Labels from a CSV file, as a spreadsheet saves it."""

import re
from itertools import compress
from pathlib import Path

from sitefold.data.delimited import DelimitedFile, PastLimit, cell_at
from sitefold.data.images.file_index import FileIndex
from sitefold.data.images.label_columns import Columns, find_columns, find_file_column, headers_among, is_image
from sitefold.data.images.listing import PARTS, Groups
from sitefold.data.names import name_key, some_of
from sitefold.errors import InputError

LONGEST_NAME = 1000  # characters of a file's name or a label
_NO_VALUE = re.compile(r"|#?n/a|nan|null|#name\?|#[a-z/0]+!")  # the last: a spreadsheet's errors, such as #DIV/0!
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")


def read_label_table(path: Path, index: FileIndex, whole_part: str | None = None) -> Groups:
    """The files of each part and class. A file that is missing stays listed, to be named with the unreadable ones."""
    table = DelimitedFile.read(path)
    names = find_file_column(table, index)
    rows = list(table.rows(names.delimiter))
    is_entry = [is_image(cell_at(cells, names.column), index) for _, cells in rows]
    first = is_entry.index(True)
    headers = headers_among([cells for _, cells in rows[:first]], names.column)
    entries = [cells for _, cells in compress(rows, is_entry)]
    header, columns = find_columns(path, headers, entries, names.column)

    groups: Groups = {}
    seen: dict[str, tuple[int, str, str]] = {}
    for (line, cells), names_image in zip(rows[first:], is_entry[first:], strict=True):
        where, cell, label = f"{path}, line {line}", cell_at(cells, columns.file), cell_at(cells, columns.label)
        _check_quotes(where, cells, names.delimiter, columns, index)
        if max(len(cell), len(label)) > LONGEST_NAME:
            raise PastLimit(where, f"{LONGEST_NAME:,} characters in a file name or label")
        if not names_image:
            is_total = cell.lower().rstrip(":") in ("total", "totals", "sum", "count")
            if cells == header or is_total or (sum(map(bool, cells)) == 1 and not label):
                continue
            if names.has_endings or not cell:
                raise InputError(f"{where}: {cell!r} is not the name of an image. Correct the row, or delete it.")
        if _NO_VALUE.fullmatch(label.lower()):
            raise InputError(
                f"{where}: {cell} has no label{f' ({label})' if label else ''}. Give one, or delete the row."
            )
        if _CONTROL_CHARACTER.search(label):
            raise InputError(f"{where}: the label {label[:40]!r} holds a control character. Remove it.")
        if header and any(cells[len(header) :]):
            raise InputError(
                f"{where} has more cells than the header. Put a name that holds {names.delimiter!r} in quotes."
            )
        file = _one_file(where, cell, index, whole_part)
        part = whole_part or _part_of(where, file, cells, columns)
        earlier = seen.setdefault(file, (line, part, label))
        if earlier[0] == line:
            groups.setdefault((part, label), []).append(file)
        elif (earlier[1], name_key(earlier[2])) != (part, name_key(label)):
            raise InputError(
                f"{where}: {cell} is {label!r} ({part}) here and {earlier[2]!r} ({earlier[1]}) on line {earlier[0]}. "
                "Keep one of the rows."
            )
    return {group: sorted(files) for group, files in groups.items()}  # sorting the sheet must not change the run


def _check_quotes(where: str, cells: list[str], delimiter: str, columns: Columns, index: FileIndex) -> None:
    """A stray quote makes one cell of all the rows up to the next."""
    for cell in cells:
        if "\n" in cell:
            swallowed = (line.split(delimiter) for line in cell.split("\n")[1:])
            if any(len(row) > 1 and index.matches(cell_at(row, columns.file).strip()) for row in swallowed):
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
        is_own_class = name_key(file.rpartition("/")[0].rpartition("/")[2]) == name_key(cell_at(cells, columns.label))
        return _part_by_folder(file.rpartition("/")[0] if is_own_class else file) or "train"
    value = cell_at(cells, columns.part)
    if name_key(value) not in PARTS:
        raise InputError(f"{where}: the split {value[:40]!r} should be train, test or val.")
    return PARTS[name_key(value)]
