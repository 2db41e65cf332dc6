"""Label tables in an image folder: which of them counts, and what it says of each image."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sitefold.config.schema import Data
from sitefold.data import rules_of
from sitefold.data.base import Labels
from sitefold.data.images.listing import IMAGE_ENDINGS, ByClass, Listing, noted, stem_of
from sitefold.data.names import FEW_CATEGORIES, PARTS, counted, folded, name_key, some_of
from sitefold.data.splits import Identities
from sitefold.data.tables.patients import check_patients, find_patients
from sitefold.data.tables.reader import read_table
from sitefold.data.tables.sheets import NotATable
from sitefold.data.tables.table import Rows, Table
from sitefold.data.tables.targets import Targets
from sitefold.errors import InputError
from sitefold.plugins import Target

_LONGEST_NAME = 1000  # characters of a file's name or a label
# Headings are compared in lower case, with only their letters and digits.
_FILE = "(image|img|file|picture|photo)(file)?(id|name|path|index|no|number)?|path|fname"
_LABELS = ("labels?", "class|classname", "category|target")  # the first found wins
_NO_ROLE = r"|unnamed\d+|(note|comment|remark)s?|index|row(no|number)?"


@dataclass(frozen=True, eq=False)
class LabelTable:
    """A table with a row for each image, and its columns' roles."""

    files: list[str]  # one that is missing stays listed, to be named with the unreadable ones
    cells: Table  # a row for each file
    parts: list[str]  # each file's: train, val or test
    classes: list[str]  # each file's, as a folder would be called; "" where the job names the target
    target: str | list[str] | None  # None where `classes` says it all
    others: list[str]  # the columns with no role
    question: str | None  # where it gives no labels


class FileIndex:
    """Finds the image that a table's cell means, whatever its slashes, case, Unicode form or leading folders."""

    def __init__(self, files: list[str]) -> None:
        # Sorted by the path read backwards, so a search stays quick where every folder has its own image.png.
        entries = sorted((_backwards(_path_parts(file)), file) for file in files)
        self._keys, self._files = [key for key, _ in entries], [file for _, file in entries]
        self._paths, self._deepest = set(files), max((key.count("/") for key in self._keys), default=0)
        self._find = lru_cache(4096)(self._search)  # or each row would go through all files of a common name

    def matches(self, cell: str) -> list[str]:
        """The files whose path ends as the cell does, or the other way round. The extension may be left out."""
        path = cell.replace("\\", "/")
        if path in self._paths:
            return [path]
        wanted = _path_parts(path)
        ending = wanted[-1][wanted[-1].rfind(".") :] if wanted and wanted[-1].endswith(IMAGE_ENDINGS) else ""
        for start in range(max(0, len(wanted) - self._deepest), len(wanted)):
            if files := self._find(_backwards(wanted[start:]), ending, whole=start > 0):
                return files
        number = name_key(cell)  # an export may write the id 3 as 3.0
        return self._find(f"{number}/", "", whole=False) if number.isdigit() and not cell.isdigit() else []

    def _search(self, key: str, ending: str, whole: bool) -> list[str]:
        """The files whose whole path is `key` or, failing those and `whole`, whose path ends in it."""
        first = bisect_left(self._keys, key)
        end = bisect_right(self._keys, key if whole else key + chr(0x10FFFF), first)
        found = [place for place in range(first, end) if self._files[place].lower().endswith(ending)]
        return [self._files[place] for place in [place for place in found if self._keys[place] == key] or found]


def list_with_tables(
    root: Path, files: list[str], listing: Listing, names: list[str], data: Data, form: str | None, known: Sequence[str]
) -> Listing:
    """The listing by the tables that give labels, or else `listing` by class folders, with the tables' patients."""
    has_folders = (len(listing.classes) > 1 or data.labels == "") and not (data.labels or data.target or data.time)
    tables, notes = read_label_tables(root, files, names, data, form, optional=has_folders)
    if not has_folders and (question := next((table.question for table in tables if table.question), None)):
        raise InputError(question)
    if labelled := [table for table in tables if not table.question]:
        tables, found = labelled, [data.labels or table.cells.path.name for table in labelled]
        if len(found) > 1 and not all(map(_part_by_name, found)):
            raise InputError(f"{root} holds several tables of labels ({some_of(found)}). Name one in data.labels.")
        by_tables = _by_tables(tables, files, data, known)
        if not has_folders:
            listing, notes = by_tables, [f"Labels come from {' and '.join(found)}.", *notes]
        elif rules_of(data).examines_data and not _group_alike(listing, by_tables):
            raise InputError(
                f"In {root}, {found[0]} and the folders ({some_of(listing.classes, 3)}) give different classes. "
                f'Set data.labels = "{found[0]}" to use the table, or data.labels = "" to use the folders.'
            )
    if tables and listing.files:
        labels = listing.labels_for(form if listing.read_targets else None).values.numpy()
        listing.groups = groups_in(tables, listing.files, listing.is_test, data, labels)
    return replace(listing, notes=listing.notes + notes)


def read_label_tables(
    root: Path, files: list[str], names: list[str], data: Data, form: str | None, optional: bool
) -> tuple[list[LabelTable], list[str]]:
    """Those of these tables that name images, and notes. `optional`: the labels can do without them."""
    index, tables, errors = FileIndex(files), [], []
    for name in names:
        try:
            tables.append(read_label_table(root / name, index, data, form, _part_by_name(name) if names[1:] else None))
        except InputError as error:
            if not isinstance(error, NotATable) and (data.group or not optional):
                raise
            errors.append(error)
    if errors and not tables and (data.labels or data.target or data.time or data.group):
        raise InputError(" ".join(map(str, errors[:3])))
    return tables, [*(note for table in tables for note in table.cells.notes), *(f"Not used: {e}" for e in errors)]


def groups_in(
    tables: list[LabelTable], files: list[str], is_test: NDArray[np.bool_], data: Data, labels: NDArray | None = None
) -> Identities | None:
    """The patients of these files, by `data.group`. Without it, a column that could name them is asked about."""
    if data.group:
        rows, order = _rows_of(tables, files)
        return rows.groups(data.group, is_test, order)
    labels = np.zeros(len(files), np.int64) if labels is None else labels
    for some in [tables] if all(_part_by_name(one.cells.path.name) for one in tables) else [[one] for one in tables]:
        listed = {file for table in some for file in table.files}
        if places := [place for place, file in enumerate(files) if file in listed]:
            rows, order = _rows_of(some, [files[place] for place in places])
            check_patients(rows, some[0].others, labels[places][np.argsort(order)], data)
    return None


def patients_in_tables(root: Path, files: list[str], names: list[str], data: Data) -> Identities | None:
    """Each file's patient, by any of these tables that has a column of patients, and can be read."""
    found = dict[str, int]()
    for encoding in dict.fromkeys([data.encoding, None]):  # and none of the job's roles
        for table in read_label_tables(root, files, names, Data(encoding=encoding), Target.MASK, optional=True)[0]:
            if (patients := find_patients(Rows([table.cells]), table.others)) is not None:
                found |= zip(table.files, patients.tolist(), strict=True)
    return np.array([found.get(file, 0) for file in files]) if found else None


def _part_by_name(table: str) -> str | None:
    return PARTS.get(name_key(Path(table).stem))


def _by_tables(tables: list[LabelTable], files: list[str], data: Data, known: Sequence[str]) -> Listing:
    by_class: ByClass = {}
    for table in tables:  # sorting its rows must not change the run
        for file, part, name in sorted(zip(table.files, table.parts, table.classes, strict=True)):
            by_class.setdefault((part, name), []).append(file)
    listed = Counter(file for table in tables for file in table.files)
    if (twice := [file for file, count in listed.items() if count > 1]) and rules_of(data).examines_data:
        raise InputError(f"The tables in {tables[0].cells.path.parent} share {some_of(twice)}. Keep each in one.")
    notes = noted("Not used, as no row names them", [file for file in files if file not in listed])
    listing, target = Listing.of(by_class, notes, known), next((table.target for table in tables if table.target), None)
    if not target and not data.time:
        return listing
    rows, order = _rows_of(tables, listing.files)

    def read_targets(form: str | None) -> Labels:
        # Images have numbered classes far more often than counts to predict, so whole numbers stay classes.
        labels = Targets(rows, target, data, np.inf).labels(form)
        return replace(labels, values=labels.values[order])

    return replace(listing, read_targets=read_targets)


def _rows_of(tables: list[LabelTable], files: list[str]) -> tuple[Rows, list[int]]:
    """The rows that name these files, and each file's place among them."""
    used = set(files)
    rows = Rows([one.cells.take([row for row, file in enumerate(one.files) if file in used]) for one in tables])
    row_of = {file: row for row, file in enumerate(file for one in tables for file in one.files if file in used)}
    if unlisted := [file for file in files if file not in row_of]:
        some = f"{counted(len(unlisted), 'image')} ({some_of(unlisted, 3)})"
        raise InputError(f"{rows.path} has no row for {some}. data.group needs one: add it, or move the image away.")
    return rows, [row_of[file] for file in files]


def _group_alike(first: Listing, second: Listing) -> bool:
    """Whether they put the same files together, whatever they call the classes."""
    label_of = dict(zip(first.files, first.labels.tolist(), strict=True))
    pairs = {(label_of.get(file), label) for file, label in zip(second.files, second.labels.tolist(), strict=True)}
    return len(pairs) == len({one for one, _ in pairs}) == len({other for _, other in pairs})


def read_label_table(path: Path, index: FileIndex, data: Data, form: str | None, part: str | None = None) -> LabelTable:
    """Read one table, all of `part` if given. `NotATable`: it names no images, or has none of the job's targets."""
    targets = [data.target] if isinstance(data.target, str) else data.target or []
    targets = [name for name in (*targets, data.time, data.event, data.censored) if name]
    named = (*targets, data.group) if data.group else tuple(targets)
    table = read_table(path, named, data, lambda cell: _names_an_image(cell, index))
    file = _file_column(table, index, [*map(table.find, named), *_headed(table.columns, "|".join(_LABELS))])
    if targets and not any(map(table.find, targets)):
        raise NotATable(f"{path} has no column {targets[0]!r} (data.target). It has {_titles(table.columns)}.")
    labels = [table.require(name, "data.target") for name in targets]
    group = [table.require(data.group, "data.group")] if data.group else []
    filled = [name for name in table.columns if (table.as_written(name) != "").any()]
    others = [name for name in filled if name not in (file, *labels, *group)]
    split = _headed(others, "split|set|subset")[:1]
    target, classes = data.target, [""] * len(table)
    fit = [name for name in others if name not in split and not _headed([name], _NO_ROLE)]
    if not labels and form != Target.MASK and data.labels != "":
        labels, target, classes = _own_labels(table, fit, data, form)
    others = [name for name in others if name not in {*labels, *split}]
    problem = f"the labels could be in any of {_titles(fit)}" if fit else "no column holds labels"
    question = None if labels else f'{path}: {problem}. Name their column or columns: data.target = "COLUMN".'

    rows, names = Rows([table]), table.as_written(file)
    rows.refuse(names.str.len_chars().is_between(1, _LONGEST_NAME).not_(), file, "names no image", "Correct the row.")
    files = [_one_file(table, row, name, index, part) for row, name in enumerate(names)]
    if split and not part:
        parts = [PARTS.get(name_key(cell), "") for cell in table.as_written(split[0])]
        rows.refuse(np.array(parts) == "", split[0], "should be train, test or val", "Correct it.")
    else:
        parts = [part or _part_by_folder(*pair) or "train" for pair in zip(files, classes, strict=True)]

    said = list(zip(parts, *(table.as_written(name) for name in (*labels, *group)), strict=True))
    first: dict[str, int] = {}
    for row, name in enumerate(files):
        earlier = first.setdefault(name, row)
        if earlier != row and list(map(name_key, said[row])) != list(map(name_key, said[earlier])):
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
    """The column of file names. Any numbers can pass for names, so a heading or endings must settle a tie."""
    head = table.take(list(range(min(len(table), 200))))
    cells = {name: head.as_written(name).to_list() for name in table.columns if name not in taken}
    counts = {name: sum(_names_an_image(cell, index) for cell in set(column)) for name, column in cells.items()}
    if not (most := max(counts.values(), default=0)) or len(table.columns) < 2:
        raise NotATable(f"{table.path} names no image in this folder. It needs columns of file names and of labels.")
    fitting = _headed([name for name, count in counts.items() if count > most / 2], _FILE)
    fitting = fitting or [name for name, count in counts.items() if count >= 0.9 * most]
    fitting = [name for name in fitting if not _headed([name], _NO_ROLE)] or fitting
    fitting = [name for name in fitting if cells[name][-1].lower().endswith(IMAGE_ENDINGS)] or fitting
    if any(cells[name] != cells[fitting[0]] for name in fitting):
        cure = 'Give their column alone the heading "file".'
        raise InputError(f"{table.path}: the file names could be in any of {_titles(fitting)}. {cure}")
    return fitting[0]


def _own_labels(
    table: Table, columns: list[str], data: Data, form: str | None
) -> tuple[list[str], str | list[str] | None, list[str]]:
    """The columns of labels, the target and the classes: by a heading, as the only column left, or as one-hot."""
    no_classes, examines = [""] * len(table), rules_of(data).examines_data
    columns = next((found for pattern in _LABELS if len(found := _headed(columns, pattern)) == 1), columns)
    if len(columns) == 1:
        name, cells = columns[0], table.as_written(columns[0])
        if form not in (None, Target.CLASS):
            return columns, name, no_classes
        if form is None and cells.str.contains("|", literal=True).any():
            return columns, name, cells.to_list()
        if form is None and examines and not data.classes:  # what may be no class's name is read as a named target is
            if cells.n_unique() > FEW_CATEGORIES and not len(table.not_numbers(name)):
                return columns, name, no_classes if (table.numbers(name) % 1 != 0).any() else cells.to_list()
            if cells.str.contains(r"^\[|\D[;,]").any():
                return columns, name, cells.to_list()
        is_bad = cells.str.contains(r"[\x00-\x08\x0e-\x1f]") | (cells.str.len_chars() > _LONGEST_NAME)
        is_bad |= table.text(name).is_null() & examines
        Rows([table]).refuse(is_bad, name, "is no label", "Give one, or delete the row.")
        return columns, None, cells.to_list()
    values = [1.0, 0.0, -1.0] if form == Target.FLAGS else [1.0, 0.0]
    numeric = [name for name in sorted(columns) if not len(table.not_numbers(name))]
    flags = [name for name in numeric if table.numbers(name).is_in(values).all()]
    # Without `Rules.examines_data`, other columns beside the flags are passed over, such as a patient's.
    if flags and form != Target.VALUES and (len(flags) == len(columns) or not examines):
        if form == Target.FLAGS:
            return flags, flags, no_classes
        ones = np.stack([table.numbers(name).to_numpy() for name in flags], 1)
        if len(flags) > 1 and (ones.sum(1) == 1).all():
            return flags, flags, [flags[place] for place in ones.argmax(1)]
    return [], None, no_classes


def _one_file(table: Table, row: int, cell: str, index: FileIndex, part: str | None) -> str:
    if len(files := index.matches(cell)) > 1 and part:
        files = [file for file in files if _part_by_folder(file, "") == part] or files
    if len(files) > 1:
        raise InputError(f"{table.where(row)}: {cell} could be {some_of(files, 3, ' or ')}. Write its whole path.")
    return files[0] if files else cell.replace("\\", "/")


def _part_by_folder(file: str, own_class: str) -> str | None:
    """The part that a file's folders name. Its class's own folder does not count, as it may be called "train"."""
    folders = list(map(name_key, file.split("/")[:-1]))
    above = folders[:-1] if folders[-1:] == [name_key(own_class)] else folders
    return next(filter(None, map(PARTS.get, above)), None)


def _headed(columns: list[str], pattern: str) -> list[str]:
    return [name for name in columns if re.fullmatch(pattern, re.sub(r"[\W_]", "", name.lower()))]


def _titles(names: Sequence[str]) -> str:
    return some_of([repr(name[:40]) for name in names], 12)


def _path_parts(path: str) -> list[str]:
    return [part for part in folded(path).split("/") if part not in ("", ".", "..")]


def _backwards(parts: list[str]) -> str:
    """`scans/a.png` as `a/scans/`."""
    return "/".join([stem_of(parts[-1]), *reversed(parts[:-1]), ""])
