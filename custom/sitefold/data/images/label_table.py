"""Labels from a CSV file, as a spreadsheet saves it."""

import csv
import io
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from charset_normalizer import from_bytes

from sitefold.data.images.listing import PARTS, Groups
from sitefold.data.images.walking import IMAGE_ENDINGS, Tree
from sitefold.data.names import folded, name_key, some_of
from sitefold.errors import InputError

_DELIMITERS = ",;\t|"
_ROWS_TO_JUDGE_BY = 200
_LABEL_HEADINGS = (("label", "labels"), ("class", "classname"), ("category", "target"))  # the first found wins
_PART_HEADINGS = ("split", "set", "subset")
_REMARK_HEADINGS = ("note", "notes", "comment", "comments", "remark", "remarks")
_LAST_CHARACTER = "\U0010ffff"
_NO_VALUE = ("", "#n/a", "n/a", "nan", "null", "#ref!", "#value!", "#name?")

Row = tuple[int, list[str]]  # the line number and the cells


class NotALabelTable(InputError):
    """The file names no images at all."""


class FileIndex:
    """Finds the image that a cell means, whatever its slashes, case, Unicode form or leading folders."""

    def __init__(self, tree: Tree) -> None:
        # Sorted by the path read backwards, so a search stays quick where every folder has its own image.png.
        entries = sorted((_backwards(_path_parts(file)), file) for images in tree.images.values() for file in images)
        self._keys, self._files = [key for key, _ in entries], [file for _, file in entries]

    def matches(self, cell: str) -> list[str]:
        """The files whose path ends as the cell does, or the other way round. The extension may be left out."""
        path = cell.replace("\\", "/")
        wanted = _path_parts(path)
        ending = wanted[-1][wanted[-1].rfind(".") :] if wanted and wanted[-1].endswith(IMAGE_ENDINGS) else ""
        for start in range(len(wanted)):
            key = _backwards(wanted[start:])
            first = bisect_left(self._keys, key)
            end = bisect_right(self._keys, key if start else key + _LAST_CHARACTER, first)
            found = [place for place in range(first, end) if self._files[place].lower().endswith(ending)]
            if found:
                files = [self._files[place] for place in found]
                whole = [self._files[place] for place in found if self._keys[place] == key]
                return [path] if path in files else whole or files
        return []


def _path_parts(path: str) -> list[str]:
    return [part for part in folded(path).split("/") if part not in ("", ".", "..")]


def _backwards(parts: list[str]) -> str:
    """`scans/a.png` as `a/scans/`."""
    *folders, name = parts
    return "/".join([name.rpartition(".")[0] if name.endswith(IMAGE_ENDINGS) else name, *reversed(folders), ""])


@dataclass(frozen=True)
class _Columns:
    file: int
    label: int
    part: int | None


def read_label_table(path: Path, index: FileIndex, whole_part: str | None = None) -> Groups:
    """The files of each part and class. A file that is missing stays listed, to be named with the unreadable ones."""
    text = _read_text(path)
    delimiter, file_column, names_have_endings = _find_file_column(path, text, index)

    def is_entry(cells: list[str]) -> bool:
        cell = _cell(cells, file_column)
        return cell.lower().endswith(IMAGE_ENDINGS) or bool(index.matches(cell))

    rows = list(_rows(path, text, delimiter))
    first = next(place for place, (_, cells) in enumerate(rows) if is_entry(cells))
    above = [cells for _, cells in rows[:first] if _cell(cells, file_column) and sum(map(bool, cells)) > 1]
    entries = [cells for _, cells in rows[first:] if is_entry(cells)]
    header, columns = _find_columns(path, above, entries, file_column)

    groups: Groups = {}
    seen: dict[str, tuple[int, str, str]] = {}
    for line, cells in rows[first:]:
        where, cell, label = f"{path}, line {line}", _cell(cells, columns.file), _cell(cells, columns.label)
        if not is_entry(cells):
            is_total = cell.lower().rstrip(":") in ("total", "totals", "sum", "count")
            if cells == header or is_total or (sum(map(bool, cells)) == 1 and not label):
                continue
            if names_have_endings or not cell:
                raise InputError(f"{where}: {cell!r} is not the name of an image. Correct the row, or delete it.")
        if label.lower() in _NO_VALUE:
            raise InputError(
                f"{where}: {cell} has no label{f' ({label})' if label else ''}. Give one, or delete the row."
            )
        if header and any(cells[len(header) :]):
            raise InputError(f"{where} has more cells than the header. Put a name that holds {delimiter!r} in quotes.")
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


def _read_text(path: Path) -> str:
    try:
        # What spreadsheets write. Left free, the library takes a few Western accents for some other script.
        text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if text is None:
        raise NotALabelTable(f'{path} is not text that Sitefold can read. Save it as "CSV UTF-8".')
    return str(text)


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Look for a quote that is not closed.") from None


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _find_file_column(path: Path, text: str, index: FileIndex) -> tuple[str, int, bool]:
    """The delimiter and column that name the most images, and whether those names have extensions."""
    named: dict[tuple[str, int, bool], set[str]] = {}
    score: Counter[tuple[str, int, bool]] = Counter()
    for delimiter in _DELIMITERS:
        for _, cells in islice(_rows(path, text, delimiter), _ROWS_TO_JUDGE_BY):
            for column, cell in enumerate(cells if len(cells) > 1 else []):
                has_ending, exists = cell.lower().endswith(IMAGE_ENDINGS), bool(index.matches(cell))
                choice = (delimiter, column, has_ending)
                if (has_ending or exists) and cell not in named.setdefault(choice, set()):
                    named[choice].add(cell)
                    score[choice] += 2 * exists + has_ending
    if not score:
        raise NotALabelTable(
            f"{path} names no image in this folder. It needs a column of file names and one of labels, "
            'saved as "CSV UTF-8".'
        )
    return score.most_common(1)[0][0]


def _find_columns(
    path: Path, above: list[list[str]], entries: list[list[str]], file: int
) -> tuple[list[str], _Columns]:
    """The header, which may be absent, and what each column is."""
    filled = sorted({column for cells in entries for column, cell in enumerate(cells) if cell} - {file})

    def headed(header: list[str], headings: tuple[str, ...]) -> list[int]:
        return [column for column in filled if re.sub(r"[\W_]", "", _cell(header, column).lower()) in headings]

    for header in reversed(above):
        for headings in _LABEL_HEADINGS:
            if len(labels := headed(header, headings)) == 1:
                return header, _Columns(file, labels[0], next(iter(headed(header, _PART_HEADINGS)), None))
    header = above[-1] if above else []
    part = next(iter(headed(header, _PART_HEADINGS)), None)
    others = [column for column in filled if column not in (part, *headed(header, _REMARK_HEADINGS))]
    if len(others) > 1:  # an export's row numbers have no heading
        others = [column for column in others if _cell(header, column)] or others
    if len(others) != 1:
        names = some_of([repr(_cell(header, column) or f"column {column + 1}") for column in others])
        problem = f"the labels could be in any of {names}" if others else "no column holds labels"
        raise InputError(f'{path}: {problem}. Give the column of labels the heading "label".')
    return header, _Columns(file, others[0], part)


def _one_file(where: str, cell: str, index: FileIndex, whole_part: str | None) -> str:
    files = index.matches(cell)
    if len(files) > 1 and whole_part:
        files = [file for file in files if _part_by_folder(file) == whole_part] or files
    if len(files) > 1:
        raise InputError(f"{where}: {cell} could be {some_of(files, 3, ' or ')}. Write its path from data.path.")
    return files[0] if files else cell.replace("\\", "/")


def _part_by_folder(file: str) -> str | None:
    return next((PARTS[key] for key in map(name_key, file.split("/")[:-1]) if key in PARTS), None)


def _part_of(where: str, file: str, cells: list[str], columns: _Columns) -> str:
    if columns.part is None:
        is_own_class = name_key(file.rpartition("/")[0].rpartition("/")[2]) == name_key(_cell(cells, columns.label))
        return _part_by_folder(file.rpartition("/")[0] if is_own_class else file) or "train"
    value = _cell(cells, columns.part)
    if name_key(value) not in PARTS:
        raise InputError(f"{where}: the split {value!r} should be train, test or val.")
    return PARTS[name_key(value)]
