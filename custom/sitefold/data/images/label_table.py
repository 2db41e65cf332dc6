"""A table with a row for each image: which columns hold the file names, the labels and the split."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sitefold.data.images.file_index import FileIndex
from sitefold.data.images.walking import IMAGE_ENDINGS
from sitefold.data.names import FEW_CATEGORIES, PARTS, name_key, some_of
from sitefold.data.preprocessing import preprocessing_of
from sitefold.data.tables.reader import read_table
from sitefold.data.tables.rows import Rows
from sitefold.data.tables.sheets import NotATable
from sitefold.data.tables.table import Table
from sitefold.errors import InputError
from sitefold.settings.schema import Data

LONGEST_NAME = 1000  # characters of a file's name or a label
_ROWS_TO_JUDGE_BY = 200
# Headings are compared in lower case, with only their letters and digits.
_FILE = "(image|img|file|picture|photo)(file)?(id|name|path|index|no|number)?|path|fname"
_LABELS = ("labels?", "class|classname", "category|target")  # the first found wins
_SPLIT = "split|set|subset"
_NO_ROLE = r"|unnamed\d+|(note|comment|remark)s?|index|row(no|number)?"


@dataclass(frozen=True, eq=False)
class LabelTable:
    files: list[str]  # one that is missing stays listed, to be named with the unreadable ones
    cells: Table  # a row for each file
    parts: list[str]  # each file's: train, val or test
    classes: list[str]  # each file's, as a folder would be called; "" where the job names the target
    target: str | list[str] | None  # None where `classes` says it all
    others: list[str]  # the columns with no role
    question: str | None  # where it gives no labels


def read_label_table(path: Path, index: FileIndex, data: Data, task: str | None, part: str | None = None) -> LabelTable:
    """`part` is that of all its rows. `NotATable` means that it names no images, or has none of the job's targets."""
    targets = [data.target] if isinstance(data.target, str) else data.target or []
    targets = [name for name in (*targets, data.time, data.event, data.censored) if name]
    named = (*targets, data.group) if data.group else tuple(targets)
    table = read_table(path, named, data, lambda cell: _names_an_image(cell, index))
    file = _file_column(table, index, [*map(table.find, named), *_headed(table.columns, "|".join(_LABELS))])
    if targets and not any(map(table.find, targets)):
        raise NotATable(f"{path} has no column {targets[0]!r} (data.target). It has {_titles(table.columns)}.")
    labels = [table.require(name, "data.target") for name in targets]
    group = [table.require(data.group, "data.group")] if data.group else []
    roles = {file, *labels, *group}
    others = [name for name in table.columns if name not in roles and (table.as_written(name) != "").any()]
    split = _headed(others, _SPLIT)[:1]
    target, classes = data.target, [""] * len(table)
    unfit = {*split, *_headed(others, _NO_ROLE)}
    fit = [name for name in others if name not in unfit]
    if not labels and task != "segment" and data.labels != "":
        labels, target, classes = _own_labels(table, fit, data, task)
    others = [name for name in others if name not in {*labels, *split}]
    problem = f"the labels could be in any of {_titles(fit)}" if fit else "no column holds labels"
    question = None if labels else f'{path}: {problem}. Name their column or columns: data.target = "COLUMN".'

    rows, names = Rows([table]), table.as_written(file)
    rows.refuse(names.str.len_chars().is_between(1, LONGEST_NAME).not_(), file, "names no image", "Correct the row.")
    files = [_one_file(table, row, name, index, part) for row, name in enumerate(names)]
    if split and not part:
        parts = [PARTS.get(name_key(cell), "") for cell in table.as_written(split[0])]
        rows.refuse(np.array(parts) == "", split[0], "should be train, test or val", "Correct it.")
    else:
        parts = [part or _part_by_folder(*pair) or "train" for pair in zip(files, classes, strict=True)]

    said = list(zip(parts, *(table.as_written(name) for name in (*labels, *group)), strict=True))
    first: dict[str, int] = {}
    for row, name in enumerate(files):
        if (earlier := first.setdefault(name, row)) != row and [*map(name_key, said[row])] != [
            *map(name_key, said[earlier])
        ]:
            raise InputError(
                f"{table.where(row)}: {name} has {_titles(said[row])} here, and {_titles(said[earlier])} in "
                f"{table.where(earlier)}. Keep one of the rows; several labels go in one cell, as A|B."
            )
    kept = list(first.values())
    parts, classes = ([values[row] for row in kept] for values in (parts, classes))
    return LabelTable(list(first), table.take(kept), parts, classes, target, others, question)


def _names_an_image(cell: str, index: FileIndex) -> bool:
    return cell.lower().endswith(IMAGE_ENDINGS) or bool(index.matches(cell))


def _file_column(table: Table, index: FileIndex, taken: list[str | None]) -> str:
    """Any numbers can pass for names without endings, so a heading or endings must settle a tie."""
    head = table.take(list(range(min(len(table), _ROWS_TO_JUDGE_BY))))
    cells = {name: head.as_written(name).to_list() for name in table.columns if name not in taken}
    counts = {name: sum(_names_an_image(cell, index) for cell in set(column)) for name, column in cells.items()}
    if not (most := max(counts.values(), default=0)) or len(table.columns) < 2:
        raise NotATable(
            f"{table.path} names no image in this folder. It needs a column of file names and one of labels."
        )
    fitting = _headed([name for name, count in counts.items() if count > most / 2], _FILE)
    fitting = fitting or [name for name, count in counts.items() if count >= 0.9 * most]
    fitting = [name for name in fitting if not _headed([name], _NO_ROLE)] or fitting
    fitting = [name for name in fitting if cells[name][-1].lower().endswith(IMAGE_ENDINGS)] or fitting
    if any(cells[name] != cells[fitting[0]] for name in fitting):
        raise InputError(
            f"{table.path}: the file names could be in any of {_titles(fitting)}. "
            'Give their column alone the heading "file".'
        )
    return fitting[0]


def _own_labels(
    table: Table, columns: list[str], data: Data, task: str | None
) -> tuple[list[str], str | list[str] | None, list[str]]:
    """The columns of labels, the target and the classes: by a heading, as the only column left, or as one-hot."""
    no_classes, is_new = [""] * len(table), preprocessing_of(data).version > 2
    columns = next((found for pattern in _LABELS if len(found := _headed(columns, pattern)) == 1), columns)
    if len(columns) == 1:
        name, cells = columns[0], table.as_written(columns[0])
        if task not in (None, "classify"):
            return columns, name, no_classes
        if task is None and cells.str.contains("|", literal=True).any():
            return columns, name, cells.to_list()
        if task is None and is_new and not data.classes:  # what may be no class's name is read as a named target is
            if cells.n_unique() > FEW_CATEGORIES and not len(table.not_numbers(name)):
                return columns, name, no_classes if (table.numbers(name) % 1 != 0).any() else cells.to_list()
            if cells.str.contains(r"^\[|\D[;,]").any():
                return columns, name, cells.to_list()
        is_bad = cells.str.contains(r"[\x00-\x08\x0e-\x1f]") | (cells.str.len_chars() > LONGEST_NAME)
        is_bad |= table.text(name).is_null() & is_new
        Rows([table]).refuse(is_bad, name, "is no label", "Give one, or delete the row.")
        return columns, None, cells.to_list()
    values = [1.0, 0.0, -1.0] if task == "multilabel" else [1.0, 0.0]
    flags = sorted(
        name for name in columns if not len(table.not_numbers(name)) and table.numbers(name).is_in(values).all()
    )
    if (
        flags and task != "regress" and (len(flags) == len(columns) or not is_new)
    ):  # stored runs passed over a patient's
        if task == "multilabel":
            return flags, flags, no_classes
        ones = np.stack([table.numbers(name).to_numpy() for name in flags], 1)
        if len(flags) > 1 and (ones.sum(1) == 1).all():
            return flags, flags, [flags[place] for place in ones.argmax(1)]
    return [], None, no_classes


def _one_file(table: Table, row: int, cell: str, index: FileIndex, part: str | None) -> str:
    if len(files := index.matches(cell)) > 1 and part:
        files = [file for file in files if _part_by_folder(file, "") == part] or files
    if len(files) > 1:
        raise InputError(
            f"{table.where(row)}: {cell} could be {some_of(files, 3, ' or ')}. Write its path from data.path."
        )
    return files[0] if files else cell.replace("\\", "/")


def _part_by_folder(file: str, own_class: str) -> str | None:
    """A class may be called "train" too."""
    folders = list(map(name_key, file.split("/")[:-1]))
    return next(
        (PARTS[key] for key in folders[: -1 if folders[-1:] == [name_key(own_class)] else None] if key in PARTS), None
    )


def _headed(columns: list[str], pattern: str) -> list[str]:
    return [name for name in columns if re.fullmatch(pattern, re.sub(r"[\W_]", "", name.lower()))]


def _titles(names: Sequence[str]) -> str:
    return some_of([repr(name[:40]) for name in names], 12)
