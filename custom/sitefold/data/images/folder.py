"""A folder of images, from its listing to samples."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from sitefold.data.base import LoadedData, Pool
from sitefold.data.catalog import Survey, known_survey
from sitefold.data.holdout import HoldOutRule, choose
from sitefold.data.identities import of_names
from sitefold.data.images.cache import decode_once
from sitefold.data.images.decoding import Decoding
from sitefold.data.images.listing import PARTS, Groups, Listing, list_class_folders
from sitefold.data.images.recipe import Recipe
from sitefold.data.images.walking import Tree, walk
from sitefold.data.names import counted, name_key, some_of
from sitefold.data.resident import ResidentSamples
from sitefold.errors import InputError
from sitefold.settings.schema import Data

RESIDENT_BYTES = 2 * 2**30
_TABLE_ENDINGS = (".csv", ".tsv")


def read_folder(root: Path, data: Data, seed: int, rule: HoldOutRule) -> LoadedData:
    known = known_survey(data)
    listing = list_folder(root, data.labels, (known and known.classes) or [], Decoding.of(data).medical)
    identify = partial(of_names, listing.files) if rule == "identity" else None
    sides = choose(listing.labels, listing.is_test, data, seed, identify)
    # Without a limit every file is read, so that one cache serves every seed and hold-out.
    chosen = np.union1d(sides.train, sides.test) if data.limit else np.arange(len(listing.files))
    files = [listing.files[index] for index in chosen] if data.limit else listing.files
    selection = repr((data.labels, data.limit and (data.limit, seed, data.holdout, data.validation)))
    recipe = Recipe.of(data)
    fits = recipe.small and len(files) * recipe.size**2 * recipe.channels <= RESIDENT_BYTES
    decoded = decode_once(root, files, recipe if fits else None, data.max_pixels, selection, recipe.decoding)

    notes = listing.notes + sides.notes + decoded.notes
    if not listing.is_test.any() and data.validation is None:
        notes.append(f"There are no test images, so a seeded {data.holdout:.0%} is held out (data.holdout).")
    if decoded.unreadable:
        reasons = [f"{files[index]}: {reason}" for index, reason in decoded.unreadable.items()]
        if not data.skip_unreadable:
            raise InputError(
                f"Cannot read {counted(len(reasons), 'file')} in {root}:\n  " + some_of(reasons, 20, "\n  ") + "\n"
                "Repair or remove them, or set data.skip_unreadable = true to go on without them."
            )
        notes.append(f"Skipped {counted(len(reasons), 'unreadable file')}: {some_of(reasons, 5, '; ')}.")
        chosen = np.delete(chosen, list(decoded.unreadable))
        files = [listing.files[index] for index in chosen]

    labels = torch.from_numpy(listing.labels[chosen])
    pool: Pool
    if decoded.pixels is not None:
        pool = ResidentSamples.of((decoded.pixels,), labels, recipe)
    else:
        from sitefold.data.images.streamed import StreamedImages  # a warm start from the cache needs no Pillow

        pool = StreamedImages(labels, torch.arange(len(files)), root, files, recipe, data.max_pixels, data.workers)
    train, test = (np.flatnonzero(np.isin(chosen, part)) for part in (sides.train, sides.test))
    if not len(train):
        raise InputError(f"None of the training images in {root} can be read. {notes[-1]}")
    return LoadedData(
        pool, train, test, Survey.of(listing.classes), notes, len(decoded.unreadable), not listing.is_test.any()
    )


def list_folder(root: Path, labels: str | None, known: Sequence[str] = (), medical: bool = True) -> Listing:
    """By the CSV file `labels`; with "" by class folders; with None by whichever of the two the folder offers."""
    tree = walk(root, medical)
    tables = [labels] if labels else []
    if labels is None:
        tables = [file for file in tree.others if "/" not in file and file.lower().endswith(_TABLE_ENDINGS)]
    listing = _list_with_tables(root, tree, tables, bool(labels), known) if tables else list_class_folders(tree, known)
    listing = replace(listing, notes=listing.notes + tree.notes)
    others = [file for file in tree.others if file not in tables]
    if others:
        note = f"Not images, and ignored: {counted(len(others), 'file')} ({some_of(others, 3)})."
        listing = replace(listing, notes=[*listing.notes, note])
    if listing.is_test.all():
        raise InputError(
            f"{root} holds no labelled training images. {''.join(f'{note} ' for note in listing.notes)}"
            "Put them in a folder for each class, alone or under train/, or list them in a CSV file (data.labels)."
        )
    return listing


def _list_with_tables(root: Path, tree: Tree, tables: list[str], named: bool, known: Sequence[str]) -> Listing:
    from sitefold.data.delimited import NotText, PastLimit
    from sitefold.data.images.file_index import FileIndex
    from sitefold.data.images.label_columns import NotALabelTable
    from sitefold.data.images.label_table import read_label_table

    index = FileIndex(tree)
    if named:
        return _listing_of(read_label_table(root / tables[0], index), tree, tables, known)
    by_folders = list_class_folders(tree, known)
    has_classes = len(by_folders.classes) > 1
    parts = {table: PARTS.get(name_key(Path(table).stem)) if len(tables) > 1 else None for table in tables}
    found: dict[str, Groups] = {}
    passed_over = []
    for table in tables:
        try:
            found[table] = read_label_table(root / table, index, parts[table])
        except InputError as error:
            is_stranger = isinstance(error, NotALabelTable | NotText)
            if not has_classes and not is_stranger:
                if isinstance(error, PastLimit) and len(tables) > 1:
                    raise InputError(f"{error} If the labels are in another table, name it in data.labels.") from None
                raise
            passed_over.append(f"Not used for labels: {error}")
    if not found:
        return replace(by_folders, notes=by_folders.notes + passed_over)
    if len(found) > 1 and not all(parts[table] for table in found):
        raise InputError(f"{root} holds several tables of labels ({some_of(list(found))}). Name one in data.labels.")
    groups: Groups = {}
    for table_groups in found.values():
        for group, files in table_groups.items():
            groups.setdefault(group, []).extend(files)
    by_table = _listing_of(groups, tree, list(found), known)
    if not has_classes:
        return by_table
    if not _group_alike(by_folders, by_table):
        table = next(iter(found))
        raise InputError(
            f"In {root}, {table} and the folders ({some_of(by_folders.classes, 3)}) give different classes. "
            f'Set data.labels = "{table}" to use the table, or data.labels = "" to use the folders.'
        )
    return replace(by_folders, notes=[*by_folders.notes, f"The class folders are used, not {some_of(list(found))}."])


def _listing_of(groups: Groups, tree: Tree, tables: list[str], known: Sequence[str]) -> Listing:
    listed = {file for files in groups.values() for file in files}
    notes = [f"Labels come from {' and '.join(tables)}."]
    if unlisted := [file for images in tree.images.values() for file in images if file not in listed]:
        notes.append(f"Not used, as no row names them: {counted(len(unlisted), 'image')} ({some_of(unlisted, 3)}).")
    return Listing.of(groups, notes, known)


def _group_alike(first: Listing, second: Listing) -> bool:
    """Whether they put the same files together, whatever they call the classes."""
    label_of = dict(zip(first.files, first.labels.tolist(), strict=True))
    pairs = {(label_of.get(file), label) for file, label in zip(second.files, second.labels.tolist(), strict=True)}
    return len(pairs) == len({one for one, _ in pairs}) == len({other for _, other in pairs})
