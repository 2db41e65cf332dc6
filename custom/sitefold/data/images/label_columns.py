"""Which columns of a label table hold the file names, the labels, the groups and the split."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from sitefold.data.groups import likely_patient_columns
from sitefold.data.images.file_index import FileIndex
from sitefold.data.images.walking import IMAGE_ENDINGS
from sitefold.data.names import column_key, name_key, some_of
from sitefold.data.tables.cells import MISSING
from sitefold.data.tables.sheets import Sheet, cell_at
from sitefold.errors import InputError
from sitefold.settings.schema import Data

_ROWS_TO_JUDGE_BY = 200
# Headings are compared in lower case, with only their letters and digits.
_LABEL_HEADINGS = ("labels?", "class|classname", "category|target")  # the first found wins
_PART_HEADINGS = "split|set|subset"
_REMARK_HEADINGS = "(note|comment|remark)s?"
_FILE_HEADINGS = "(image|img|file|picture|photo)(file)?(id|name|path|index|no|number)?|path|fname"
_ROW_NUMBER_HEADINGS = r"|unnamed\d+|index|row(no|number)?"  # pandas and R leave it empty


class NotALabelTable(InputError):
    """The file names no images at all."""


class LacksTarget(InputError):
    """It names images, and is about something else."""


@dataclass(frozen=True)
class Wanted:
    """What the job says of the columns."""

    data: Data = field(default_factory=Data)
    task: str | None = None

    @property
    def targets(self) -> dict[str, str]:
        """Each column, to the setting that names it."""
        data = self.data
        if data.time and data.event:
            return {data.time: "data.time", data.event: "data.event"}
        return dict.fromkeys([data.target] if isinstance(data.target, str) else data.target or [], "data.target")

    @property
    def names(self) -> dict[str, str]:
        return self.targets | ({self.data.group: "data.group"} if self.data.group else {})

    def among(self, header: list[str]) -> list[int]:
        keys = set(map(column_key, self.names))
        return [column for column, cell in enumerate(header) if column_key(cell) in keys]


@dataclass(frozen=True)
class FileColumn:
    sheet: Sheet
    delimiter: str
    column: int
    has_endings: bool


@dataclass(frozen=True)
class Columns:
    header: list[str]  # empty where there is none
    start: int  # the first row below it that counts
    file: int
    labels: list[int] = field(default_factory=list)
    group: list[int] = field(default_factory=list)  # one or none
    part: int | None = None
    target: str | list[str] | None = None  # the labels' names, unless each cell is just a class's name
    by_class: bool = False  # images are listed class by class, as class folders are
    no_labels: str | None = None

    @property
    def is_plain(self) -> bool:
        return self.by_class and not self.target

    def class_in(self, cells: list[str]) -> str:
        """What a folder would be called after."""
        if len(self.labels) == 1:
            return cell_at(cells, self.labels[0])
        return next((cell_at(self.header, at) for at in self.labels if _flag(cell_at(cells, at)) == 1), "")

    def label_in(self, cells: list[str]) -> str:
        return self.class_in(cells) if self.by_class else ""

    def kept(self) -> dict[str, int]:
        """By name, those that are read further."""
        patients = map(self.header.index, likely_patient_columns(self.header))
        return {_title(self.header, column): column for column in (self.file, *patients, *self.group, *self.labels)}


def find_file_column(sheets: list[Sheet], index: FileIndex, wanted: Wanted) -> FileColumn:
    found = [one for sheet in sheets if (one := _file_column(sheet, index, wanted))]
    if not found:
        raise NotALabelTable(
            f"{sheets[0].path} names no image in this folder. It needs a column of file names and one of labels, "
            'saved as "CSV UTF-8".'
        )
    most = max(named for named, _ in found)
    if len(best := [column for named, column in found if named == most]) > 1:
        raise InputError(
            f"{sheets[0].path} has several sheets of images ({some_of([repr(one.sheet.name) for one in best])}). "
            "Hide or delete the others, or save that one alone."
        )
    return best[0]


def _file_column(sheet: Sheet, index: FileIndex, wanted: Wanted) -> tuple[int, FileColumn] | None:
    """The column that names the most images, after the number of wanted columns that the sheet has."""
    marks = sorted(sheet.separators, key=",;\t|".find)
    rows = {mark: [cells for _, cells in sheet.rows(mark, _ROWS_TO_JUDGE_BY)] for mark in marks}
    if not (score := _score_columns(sheet, rows, index)):
        return None
    column = _likeliest(score, rows, index, wanted)
    return max(len(wanted.among(cells)) for cells in rows[column.delimiter]), column


def _likeliest(
    score: Counter[FileColumn], rows: dict[str, list[list[str]]], index: FileIndex, wanted: Wanted
) -> FileColumn:
    """Any numbers can pass for numeric names, so headings decide a near tie."""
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
    unlikely = _headed(header, "|".join([_ROW_NUMBER_HEADINGS, *_LABEL_HEADINGS])) | set(wanted.among(header))
    close = [column for column in close if column not in unlikely] or close
    if len({tuple(cell_at(cells, column) for cells in sample[first:]) for column in close}) > 1:
        raise InputError(
            f"{best.sheet.path}: the file names could be in any of {_titles(header, close)}. "
            'Give their column the heading "file".'
        )
    return rivals[close[0]]


def find_columns(path: Path, above: list[list[str]], entries: list[list[str]], file: int, wanted: Wanted) -> Columns:
    """`above` are the rows before the first that names an image, and `entries` all that name one."""
    filled = {column for cells in entries for column, cell in enumerate(cells) if cell} - {file}
    columns = _named_columns(path, above, file, wanted) if wanted.names else Columns([], len(above), file)
    if not columns.labels:
        columns = _with_labels(path, columns, above, entries, filled - set(columns.group), wanted)
    parts = filled & _headed(columns.header, _PART_HEADINGS) - {*columns.labels, *columns.group}
    return replace(columns, part=min(parts, default=None))


def _named_columns(path: Path, above: list[list[str]], file: int, wanted: Wanted) -> Columns:
    rank = {
        place: (len(wanted.among(cells)), bool(_headed(cells, _FILE_HEADINGS))) for place, cells in enumerate(above)
    }
    place = max(reversed(rank), key=rank.__getitem__, default=None)
    header, found = [] if place is None else above[place], {}
    keys = list(map(column_key, header))
    for name, setting in wanted.names.items():
        if (count := keys.count(column_key(name))) > 1:
            raise InputError(f"{path}: two columns are named {name!r}. Rename one, or delete it.")
        if not count:
            has = f"It has {some_of([cell[:40] for cell in header if cell], 12)}." if header else "Add a header row."
            is_stranger = name in wanted.targets and not set(map(column_key, wanted.targets)) & set(keys)
            raise (LacksTarget if is_stranger else InputError)(f"{path} has no column {name!r} ({setting}). {has}")
        found[name] = keys.index(column_key(name))
    labels, group = [found[name] for name in wanted.targets], [found[wanted.data.group]] if wanted.data.group else []
    return Columns(header, (place or 0) + 1, file, labels, group, target=wanted.data.target)


def _with_labels(
    path: Path, columns: Columns, above: list[list[str]], entries: list[list[str]], filled: set[int], wanted: Wanted
) -> Columns:
    """Where the job does not name them: by their heading, as the only other column, or as one column a class."""
    file, is_classes = columns.file, wanted.task in (None, "classify")
    headers = [cells for cells in above if cell_at(cells, file) and (file > 0 or sum(map(bool, cells)) > 1)]
    header, others = _candidates([columns.header] if columns.header else headers, entries, filled)
    if len(others) == 1:
        has_lists = wanted.task is None and any("|" in cell_at(cells, others[0]) for cells in entries)
        target = None if is_classes and not has_lists else _title(header, others[0])
        return replace(columns, header=header, labels=others, target=target, by_class=is_classes)
    if flags := _flag_columns(path, replace(columns, header=header), above, entries, others, wanted.task):
        return flags
    problem = f"the labels could be in any of {_titles(header, others)}" if others else "no column holds labels"
    cure = 'Name the column or columns of labels in data.target, or give one the heading "label".'
    return replace(columns, header=header, no_labels=f"{path}: {problem}. {cure}")


def _candidates(headers: list[list[str]], entries: list[list[str]], filled: set[int]) -> tuple[list[str], list[int]]:
    """The header, which may be absent, and the columns that could hold labels."""
    for header in reversed(headers):
        for headings in _LABEL_HEADINGS:
            if len(labels := filled & _headed(header, headings)) == 1:
                return header, list(labels)
    header = headers[-1] if headers else []
    part = min(filled & _headed(header, _PART_HEADINGS), default=None)
    numbers = _headed(header, _ROW_NUMBER_HEADINGS)
    counters = {column for column in numbers if _counts_rows(entries, column)}
    others = sorted(filled - {part} - _headed(header, _REMARK_HEADINGS) - counters)
    if len(others) > 1:  # an export's row numbers, also where rows have been sorted or dropped since
        others = [column for column in others if column < len(header) and column not in numbers] or others
    return header, others


def _flag_columns(
    path: Path, columns: Columns, above: list[list[str]], entries: list[list[str]], others: list[int], task: str | None
) -> Columns | None:
    """All the other columns, if they are one-hot; for a job that says multilabel, with any mix of 1, 0 and unknown."""
    # Rows that name absent images may lie between the header and the first entry.
    headers = (place for place in reversed(range(len(above))) if all(_is_title(above[place], at) for at in others))
    if not others or task == "regress" or (place := next(headers, None)) is None:
        return None
    header = above[place]
    patients = likely_patient_columns(header)
    flags = sorted((column for column in others if header[column] not in patients), key=header.__getitem__)
    names = [header[column] for column in flags]
    if len(set(map(name_key, names))) != len(names) or len(names) < (1 if task == "multilabel" else 2):
        return None

    def fits(cells: list[str]) -> bool:
        counts = Counter(_flag(cell_at(cells, column)) for column in flags)
        return counts.keys() <= {1, 0, -1} if task == "multilabel" else counts == {1: 1, 0: len(flags) - 1}

    if not (odd := [cells for cells in entries if not fits(cells)]):
        by_class = task != "multilabel"
        return replace(columns, header=header, start=place + 1, labels=flags, target=names, by_class=by_class)
    if 2 * len(odd) > len(entries) or task == "multilabel":
        return None
    return replace(
        columns,
        no_labels=f"{path}: the columns {_titles(header, flags)} look one-hot, but the row of {odd[0][columns.file]} "
        'does not have one 1 and else 0. Correct it; or set model.task = "multilabel"; or name columns in data.target.',
    )


def _is_title(cells: list[str], column: int) -> bool:
    return _flag(cell_at(cells, column)) not in (1, 0, -1)


@lru_cache(maxsize=256)
def _flag(cell: str) -> float | None:
    """-1 for a missing value, and None for a word."""
    try:
        return -1 if cell in MISSING else float({"true": "1", "false": "0"}.get(cell.lower(), cell.replace(",", ".")))
    except ValueError:
        return None


def is_image(cell: str, index: FileIndex) -> bool:
    return cell.lower().endswith(IMAGE_ENDINGS) or bool(index.matches(cell))


def _score_columns(sheet: Sheet, rows: dict[str, list[list[str]]], index: FileIndex) -> Counter[FileColumn]:
    score: Counter[FileColumn] = Counter()
    for delimiter, sample in rows.items():
        cells = dict.fromkeys(pair for row in sample if len(row) > 1 for pair in enumerate(row) if pair[1])
        for column, cell in cells:
            has_ending = cell.lower().endswith(IMAGE_ENDINGS)
            if points := 2 * bool(index.matches(cell)) + has_ending:
                score[FileColumn(sheet, delimiter, column, has_ending)] += points
    return score


def _headed(header: list[str], headings: str) -> set[int]:
    return {column for column, cell in enumerate(header) if re.fullmatch(headings, re.sub(r"[\W_]", "", cell.lower()))}


def _counts_rows(entries: list[list[str]], column: int) -> bool:
    """Whether it holds ever larger whole numbers, as an export's index does and labels do not."""
    cells = (cell_at(cells, column) for cells in entries)
    rising = (one.isdigit() and two.isdigit() and (len(one), one) < (len(two), two) for one, two in pairwise(cells))
    return len(entries) > 2 and all(rising)


def _title(header: list[str], column: int) -> str:
    return cell_at(header, column) or f"column {column + 1}"


def _titles(header: list[str], columns: list[int]) -> str:
    return some_of([repr(_title(header, column)[:40]) for column in columns])
