"""Which columns of a label table hold the file names, the labels and the split."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

from sitefold.data.delimited import DelimitedFile, cell_at
from sitefold.data.images.file_index import FileIndex
from sitefold.data.images.walking import IMAGE_ENDINGS
from sitefold.data.names import some_of
from sitefold.errors import InputError

_DELIMITERS = ",;\t|"
_ROWS_TO_JUDGE_BY = 200
# Headings are compared in lower case, with only their letters and digits.
_LABEL_HEADINGS = ("labels?", "class|classname", "category|target")  # the first found wins
_PART_HEADINGS = "split|set|subset"
_REMARK_HEADINGS = "(note|comment|remark)s?"
_FILE_HEADINGS = "(image|img|file|picture|photo)(file)?(id|name|path|index|no|number)?|path|fname"
_ROW_NUMBER_HEADINGS = r"|unnamed\d+|index|row(no|number)?"  # pandas and R leave it empty


class NotALabelTable(InputError):
    """The file names no images at all."""


@dataclass(frozen=True)
class FileColumn:
    delimiter: str
    column: int
    has_endings: bool


@dataclass(frozen=True)
class Columns:
    file: int
    label: int
    part: int | None


def find_file_column(table: DelimitedFile, index: FileIndex) -> FileColumn:
    """The column that names the most images. Any numbers can pass for numeric names, so headings decide a near tie."""
    rows = {mark: [cells for _, cells in islice(table.rows(mark), _ROWS_TO_JUDGE_BY)] for mark in _DELIMITERS}
    score = _score_columns(rows, index)
    if not score:
        raise NotALabelTable(
            f"{table.path} names no image in this folder. It needs a column of file names and one of labels, "
            'saved as "CSV UTF-8".'
        )
    best, most = score.most_common(1)[0]
    sample = rows[best.delimiter]
    first = next(place for place, cells in enumerate(sample) if is_image(cell_at(cells, best.column), index))
    above = [cells for cells in sample[:first] if len(cells) > 1]
    header = next((cells for cells in above[::-1] if _headed(cells, _FILE_HEADINGS)), above[-1] if above else [])
    rivals = {rival.column: rival for rival, _ in score.most_common()[::-1] if rival.delimiter == best.delimiter}
    headed = [column for column in _headed(header, _FILE_HEADINGS) if column in rivals]
    if len(headed := [column for column in headed if score[rivals[column]] > most / 2]) == 1:
        return rivals[headed[0]]
    if best.has_endings:
        return best
    close = sorted(column for column, rival in rivals.items() if score[rival] >= 0.9 * most)
    unlikely = _headed(header, "|".join([_ROW_NUMBER_HEADINGS, *_LABEL_HEADINGS]))
    close = [column for column in close if column not in unlikely] or close
    if len({tuple(cell_at(cells, column) for cells in sample[first:]) for column in close}) > 1:
        raise InputError(
            f"{table.path}: the file names could be in any of {_titles(header, close)}. "
            'Give their column the heading "file".'
        )
    return rivals[close[0]]


def find_columns(
    path: Path, headers: list[list[str]], entries: list[list[str]], file: int
) -> tuple[list[str], Columns]:
    """The header, which may be absent, and what each column is."""
    filled = {column for cells in entries for column, cell in enumerate(cells) if cell} - {file}
    for header in reversed(headers):
        for headings in _LABEL_HEADINGS:
            if len(labels := filled & _headed(header, headings)) == 1:
                return header, Columns(file, labels.pop(), min(filled & _headed(header, _PART_HEADINGS), default=None))
    header = headers[-1] if headers else []
    part = min(filled & _headed(header, _PART_HEADINGS), default=None)
    counters = {column for column in _headed(header, _ROW_NUMBER_HEADINGS) if _counts_rows(entries, column)}
    others = sorted(filled - {part} - _headed(header, _REMARK_HEADINGS) - counters)
    if len(others) > 1:  # an export's row numbers, also where rows have been sorted or dropped since
        numbers = _headed(header, _ROW_NUMBER_HEADINGS)
        others = [column for column in others if column < len(header) and column not in numbers] or others
    if len(others) != 1:
        problem = f"the labels could be in any of {_titles(header, others)}" if others else "no column holds labels"
        raise InputError(f'{path}: {problem}. Give the column of labels the heading "label".')
    return header, Columns(file, others[0], part)


def is_image(cell: str, index: FileIndex) -> bool:
    return cell.lower().endswith(IMAGE_ENDINGS) or bool(index.matches(cell))


def headers_among(rows: list[list[str]], file: int) -> list[list[str]]:
    """Those of the rows above the first image that could be the header, and not a title."""
    return [cells for cells in rows if cell_at(cells, file) and (file > 0 or sum(map(bool, cells)) > 1)]


def _score_columns(rows: dict[str, list[list[str]]], index: FileIndex) -> Counter[FileColumn]:
    score: Counter[FileColumn] = Counter()
    for delimiter, sample in rows.items():
        cells = dict.fromkeys(pair for row in sample if len(row) > 1 for pair in enumerate(row) if pair[1])
        for column, cell in cells:
            has_ending = cell.lower().endswith(IMAGE_ENDINGS)
            if points := 2 * bool(index.matches(cell)) + has_ending:
                score[FileColumn(delimiter, column, has_ending)] += points
    return score


def _headed(header: list[str], headings: str) -> set[int]:
    return {column for column, cell in enumerate(header) if re.fullmatch(headings, re.sub(r"[\W_]", "", cell.lower()))}


def _counts_rows(entries: list[list[str]], column: int) -> bool:
    """Whether it holds ever larger whole numbers, as an export's index does and labels do not."""
    cells = (cell_at(cells, column) for cells in entries)
    rising = (one.isdigit() and two.isdigit() and (len(one), one) < (len(two), two) for one, two in pairwise(cells))
    return len(entries) > 2 and all(rising)


def _titles(header: list[str], columns: list[int]) -> str:
    return some_of([repr(cell_at(header, column)[:40] or f"column {column + 1}") for column in columns])
