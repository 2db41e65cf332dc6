"""A folder of images, from its listing to samples."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from sitefold.data.base import Labels, LoadedData, Pool
from sitefold.data.catalog import known_survey
from sitefold.data.holdout import HoldOutRule, choose
from sitefold.data.identities import Identities, of_names
from sitefold.data.images.cache import decode_once
from sitefold.data.images.decoding import Decoding
from sitefold.data.images.listing import Listing, list_class_folders
from sitefold.data.images.origins import dicom_patients, digests_of, hold_out_identities
from sitefold.data.images.recipe import Recipe
from sitefold.data.images.walking import Tree, walk
from sitefold.data.names import counted, some_of
from sitefold.data.preprocessing import preprocessing_of
from sitefold.data.resident import ResidentSamples
from sitefold.data.tables.endings import TABLE_ENDINGS, TEXT_ENDINGS
from sitefold.errors import InputError
from sitefold.settings.schema import Data, Model

RESIDENT_BYTES = 2 * 2**30


def read_folder(root: Path, data: Data, seed: int, rule: HoldOutRule, model: Model = Model()) -> LoadedData:
    task = model.asked_task if data.target else model.task
    listing = list_folder(root, data, task)
    own, groups = listing.labels_for(task), listing.groups
    groups = dicom_patients(root, listing.files, listing.is_test, data) if groups is None else groups
    digests = cache(partial(digests_of, root, listing.files))

    def identify() -> Identities:
        if groups is not None:
            return groups
        is_new = data.name == "folder" and preprocessing_of(data).version > 2
        return hold_out_identities(listing.files, digests()) if is_new else of_names(listing.files)

    sides = choose(listing.labels, listing.is_test, data, seed, identify if rule == "identity" or data.group else None)
    # Without a limit every file is read, so that one cache serves every seed and hold-out.
    chosen = np.union1d(sides.train, sides.test) if data.limit else np.arange(len(listing.files))
    files = [listing.files[index] for index in chosen] if data.limit else listing.files
    selection = repr((data.labels, data.limit and (data.limit, seed, data.holdout, data.validation)))
    recipe = Recipe.of(data)
    fits = recipe.small and len(files) * recipe.size**2 * recipe.channels <= RESIDENT_BYTES
    decoded = decode_once(root, files, recipe if fits else None, data.max_pixels, selection, recipe.decoding)

    notes = listing.notes + own.notes + sides.notes + decoded.notes
    if not listing.is_test.any() and data.validation is None:
        share = f"{data.holdout:.0%}" + " of the groups" * (groups is not None)
        notes.append(f"There are no test images, so a seeded {share} is held out (data.holdout).")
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

    def labels_for(agreed_task: str) -> Labels:
        read = listing.labels_for(agreed_task)
        return replace(read, values=read.values[chosen])

    labels = own.values[chosen]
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
        pool,
        train,
        test,
        own.survey,
        notes,
        len(decoded.unreadable),
        not listing.is_test.any(),
        groups=None if groups is None else groups[chosen],
        labels_for=cache(labels_for),
        unnamed_label=own.unnamed,
        digests=lambda _: digests_of(root, files, selection) if data.limit else digests()[chosen],
    )


def list_folder(root: Path, data: Data, task: str | None = None) -> Listing:
    """By the table `data.labels`; with "" by class folders; with None by whichever of the two the folder offers."""
    tree, survey = walk(root, Decoding.of(data).medical), known_survey(data)
    known, needs_table = (survey and survey.classes) or [], bool(data.target or data.time or data.group)
    tables = [data.labels] if data.labels else []
    may_ask = data.group is None and preprocessing_of(data).version > 2  # about a column of patients
    if data.labels is None or ((needs_table or may_ask) and not tables):
        tables = tables_in(tree, TEXT_ENDINGS)
        if not tables and (needs_table or len(list_class_folders(tree, known).classes) < 2):
            tables = tables_in(tree, TABLE_ENDINGS)
    if tables:
        from sitefold.data.images.label_listing import list_with_tables  # class folders need no polars

        listing = list_with_tables(root, tree, tables, data, task, known)
    elif needs_table:
        raise InputError(
            f"data.target and data.group name columns of a label table, and there is none at the top of {root}. "
            "Add one with a row for each image, or name it in data.labels; or remove these settings."
        )
    else:
        listing = list_class_folders(tree, known)
    listing = listing.noting(*tree.notes)
    if others := [file for file in tree.others if file not in tables]:
        listing = listing.noting(f"Not images, and ignored: {counted(len(others), 'file')} ({some_of(others, 3)}).")
    if listing.doubtful and preprocessing_of(data).version > 2:
        raise InputError(
            f"Is the folder {listing.doubtful[0]!r} in {root} a class? If so, list all the classes in data.classes. "
            "If not, move it away, or name a table of its images' labels in data.labels."
        )
    if listing.is_test.all():
        raise InputError(
            f"{root} holds no labelled training images. {''.join(f'{note} ' for note in listing.notes)}"
            "Put them in a folder for each class, alone or under train/, or list them in a CSV file (data.labels)."
        )
    return listing


def tables_in(tree: Tree, endings: tuple[str, ...]) -> list[str]:
    return [file for file in tree.others if "/" not in file and file.lower().endswith(endings)]
