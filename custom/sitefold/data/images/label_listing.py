"""From the tables in an image folder to its listing: which of them counts, and what it says of each image."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sitefold.data.base import Labels
from sitefold.data.identities import Identities
from sitefold.data.images.file_index import FileIndex
from sitefold.data.images.label_table import LabelTable, read_label_table
from sitefold.data.images.listing import ByClass, Listing, list_class_folders
from sitefold.data.images.walking import Tree
from sitefold.data.names import PARTS, counted, name_key, some_of
from sitefold.data.preprocessing import preprocessing_of
from sitefold.data.tables.patients import check_patients
from sitefold.data.tables.rows import Rows
from sitefold.data.tables.sheets import NotATable
from sitefold.data.tables.targets import Targets
from sitefold.errors import InputError
from sitefold.settings.schema import Data


def list_with_tables(
    root: Path, tree: Tree, names: list[str], data: Data, task: str | None, known: Sequence[str]
) -> Listing:
    listing = list_class_folders(tree, known)
    has_folders = (len(listing.classes) > 1 or data.labels == "") and not (data.labels or data.target or data.time)
    tables, notes = read_label_tables(root, tree, names, data, task, optional=has_folders)
    if not has_folders and (question := next((table.question for table in tables if table.question), None)):
        raise InputError(question)
    if labelled := [table for table in tables if not table.question]:
        tables, found = labelled, [data.labels or table.cells.path.name for table in labelled]
        if len(found) > 1 and not all(map(_part_by_name, found)):
            raise InputError(f"{root} holds several tables of labels ({some_of(found)}). Name one in data.labels.")
        by_tables = _by_tables(tables, tree, data, known)
        if not has_folders:
            listing = by_tables.noting(f"Labels come from {' and '.join(found)}.")
        elif preprocessing_of(data).version > 2 and not _group_alike(listing, by_tables):
            raise InputError(
                f"In {root}, {found[0]} and the folders ({some_of(listing.classes, 3)}) give different classes. "
                f'Set data.labels = "{found[0]}" to use the table, or data.labels = "" to use the folders.'
            )
    if tables and listing.files:
        labels = listing.labels_for(task if listing.read_targets else None).values.numpy()
        listing = replace(listing, groups=groups_in(tables, listing.files, listing.is_test, data, labels))
    return listing.noting(*notes)


def read_label_tables(
    root: Path, tree: Tree, names: list[str], data: Data, task: str | None, optional: bool
) -> tuple[list[LabelTable], list[str]]:
    """Those of these tables that name images, and notes. `optional`: the labels can do without them."""
    index, tables, errors = FileIndex(tree), [], []
    for name in names:
        try:
            tables.append(read_label_table(root / name, index, data, task, _part_by_name(name) if names[1:] else None))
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


def _part_by_name(table: str) -> str | None:
    return PARTS.get(name_key(Path(table).stem))


def _by_tables(tables: list[LabelTable], tree: Tree, data: Data, known: Sequence[str]) -> Listing:
    by_class: ByClass = {}
    for table in tables:  # sorting its rows must not change the run
        for file, part, name in sorted(zip(table.files, table.parts, table.classes, strict=True)):
            by_class.setdefault((part, name), []).append(file)
    listed, notes = Counter(file for table in tables for file in table.files), []
    if (twice := [file for file, count in listed.items() if count > 1]) and preprocessing_of(data).version > 2:
        raise InputError(
            f"{some_of([str(one.cells.path) for one in tables])} share {some_of(twice)}. Keep each in one."
        )
    if unlisted := [file for images in tree.images.values() for file in images if file not in listed]:
        notes.append(f"Not used, as no row names them: {counted(len(unlisted), 'image')} ({some_of(unlisted, 3)}).")
    listing, target = Listing.of(by_class, notes, known), next((table.target for table in tables if table.target), None)
    if not target and not data.time:
        return listing
    rows, order = _rows_of(tables, listing.files)

    def read_targets(task: str | None) -> Labels:
        # Images have numbered classes far more often than counts to predict, so whole numbers stay classes.
        labels = Targets(rows, target, data, np.inf).labels(task)
        return replace(labels, values=labels.values[order])

    return replace(listing, read_targets=read_targets)


def _rows_of(tables: list[LabelTable], files: list[str]) -> tuple[Rows, list[int]]:
    """The rows that name these files, and each file's place among them."""
    used = set(files)
    rows = Rows([one.cells.take([row for row, file in enumerate(one.files) if file in used]) for one in tables])
    row_of = {file: row for row, file in enumerate(file for one in tables for file in one.files if file in used)}
    if unlisted := [file for file in files if file not in row_of]:
        raise InputError(
            f"{rows.path} has no row for {counted(len(unlisted), 'image')} ({some_of(unlisted, 3)}), and data.group "
            "needs one for each. Add the rows, or move the images away."
        )
    return rows, [row_of[file] for file in files]


def _group_alike(first: Listing, second: Listing) -> bool:
    """Whether they put the same files together, whatever they call the classes."""
    label_of = dict(zip(first.files, first.labels.tolist(), strict=True))
    pairs = {(label_of.get(file), label) for file, label in zip(second.files, second.labels.tolist(), strict=True)}
    return len(pairs) == len({one for one, _ in pairs}) == len({other for _, other in pairs})
