"""From the tables in an image folder to its listing: which of them counts, and what it says of each image."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from sitefold.data.base import Labels
from sitefold.data.images.file_index import FileIndex
from sitefold.data.images.label_columns import LacksTarget, NotALabelTable, Wanted
from sitefold.data.images.label_table import LabelTable, read_label_table
from sitefold.data.images.listing import ByClass, Listing, list_class_folders
from sitefold.data.images.walking import Tree
from sitefold.data.names import PARTS, counted, name_key, some_of
from sitefold.data.tables.rows import Rows
from sitefold.data.tables.sheets import NotATable, PastLimit
from sitefold.data.tables.targets import Targets
from sitefold.errors import InputError
from sitefold.settings.schema import Data


def list_with_tables(
    root: Path, tree: Tree, tables: list[str], data: Data, task: str | None, known: Sequence[str]
) -> Listing:
    index, wanted = FileIndex(tree), Wanted(data, task)
    if data.labels:
        table = read_label_table(root / data.labels, index, None, wanted)
        if table.no_labels:
            raise InputError(table.no_labels)
        return _by_tables({data.labels: table}, tree, data, known)
    by_folders = list_class_folders(tree, known)
    may_use_folders = (len(by_folders.classes) > 1 or data.labels == "") and not wanted.targets
    found, passed_over = _read_all(root, tables, index, wanted, may_use_folders)
    labelled = {name: table for name, table in found.items() if not table.no_labels and data.labels != ""}
    if not labelled:
        return _with_patients(by_folders.noting(*passed_over), list(found.values()), data)
    if len(labelled) > 1 and not all(map(_part_by_name, labelled)):
        raise InputError(f"{root} holds several tables of labels ({some_of(list(labelled))}). Name one in data.labels.")
    by_tables = _by_tables(labelled, tree, data, known)
    if not may_use_folders:
        return by_tables.noting(*passed_over)
    if not _group_alike(by_folders, by_tables):
        name = next(iter(labelled))
        raise InputError(
            f"In {root}, {name} and the folders ({some_of(by_folders.classes, 3)}) give different classes. "
            f'Set data.labels = "{name}" to use the table, or data.labels = "" to use the folders.'
        )
    by_folders = by_folders.noting(f"The class folders are used, not {some_of(list(labelled))}.")
    return _with_patients(by_folders, list(labelled.values()), data)


def _part_by_name(table: str) -> str | None:
    return PARTS.get(name_key(Path(table).stem))


def _read_all(
    root: Path, tables: list[str], index: FileIndex, wanted: Wanted, may_use_folders: bool
) -> tuple[dict[str, LabelTable], list[str]]:
    """Those that name images, and why others give no labels."""
    found, errors = {}, []
    for name in tables:
        try:
            part = _part_by_name(name) if len(tables) > 1 else None
            found[name] = read_label_table(root / name, index, part, wanted)
        except InputError as error:
            is_stranger = isinstance(error, NotALabelTable | NotATable | LacksTarget)
            if not is_stranger and (wanted.data.group or not may_use_folders):
                if isinstance(error, PastLimit) and len(tables) > 1:
                    raise InputError(f"{error} If the labels are in another table, name it in data.labels.") from None
                raise
            errors.append(error)
    if errors and not found and wanted.names:
        raise next((error for error in errors if isinstance(error, LacksTarget)), errors[0])
    unlabelled = [table.no_labels for table in found.values() if table.no_labels and wanted.data.labels != ""]
    if unlabelled and not may_use_folders:
        raise InputError(unlabelled[0])
    return found, [f"Not used for labels: {reason}" for reason in (*errors, *unlabelled)]


def _by_tables(found: dict[str, LabelTable], tree: Tree, data: Data, known: Sequence[str]) -> Listing:
    tables, by_class = list(found.values()), ByClass()
    for table in tables:
        for key, files in table.by_class.items():
            by_class.setdefault(key, []).extend(files)
    listed = {file for table in tables for file in table.files}
    notes = [f"Labels come from {' and '.join(found)}."]
    if unlisted := [file for images in tree.images.values() for file in images if file not in listed]:
        notes.append(f"Not used, as no row names them: {counted(len(unlisted), 'image')} ({some_of(unlisted, 3)}).")
    listing = _with_patients(Listing.of(by_class, notes, known), tables, data)
    target = next((table.target for table in tables if table.target), None)
    if not target and not data.time:
        return listing
    rows, row_of = _rows_of(listing, tables)
    # Images have numbered classes far more often than counts to predict, so whole numbers stay classes.
    targets, order = Targets(rows, target, data, np.inf), torch.tensor([row_of[file] for file in listing.files])

    def read_targets(task: str | None) -> Labels:
        labels = targets.labels(task)
        return replace(labels, values=labels.values[order])

    return replace(listing, read_targets=read_targets)


def _rows_of(listing: Listing, tables: list[LabelTable]) -> tuple[Rows, dict[str, int]]:
    """Those that name the listing's files, and each file's."""
    used = set(listing.files)
    rows = Rows([one.cells.take([row for row, file in enumerate(one.files) if file in used]) for one in tables])
    files = (file for table in tables for file in table.files if file in used)
    return rows, {file: row for row, file in enumerate(files)}


def _with_patients(listing: Listing, tables: list[LabelTable], data: Data) -> Listing:
    if not tables:
        return listing
    if not data.group:
        return replace(listing, concerns=Rows([table.cells for table in tables]).unused_patients())
    rows, row_of = _rows_of(listing, tables)
    if unlisted := [file for file in listing.files if file not in row_of]:
        raise InputError(
            f"{rows.path} has no row for {counted(len(unlisted), 'image')} ({some_of(unlisted, 3)}), and data.group "
            "needs one for each. Add the rows, or move the images away."
        )
    order = [row_of[file] for file in listing.files]
    return replace(listing, groups=rows.groups(data.group, listing.is_test, order))


def _group_alike(first: Listing, second: Listing) -> bool:
    """Whether they put the same files together, whatever they call the classes."""
    label_of = dict(zip(first.files, first.labels.tolist(), strict=True))
    pairs = {(label_of.get(file), label) for file, label in zip(second.files, second.labels.tolist(), strict=True)}
    return len(pairs) == len({one for one, _ in pairs}) == len({other for _, other in pairs})
