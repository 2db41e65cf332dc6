"""`data.name = "folder"`: a folder of images, from its listing to samples."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sitefold.config.declarations import asked_target, named_target
from sitefold.config.schema import Data, Model
from sitefold.data import rules_of
from sitefold.data.agreement import known_summary
from sitefold.data.base import LabelledRows, Labels, LoadedData, Pool, Request, ResidentSamples
from sitefold.data.images.cache import identify_images, read_images, without_copies
from sitefold.data.images.decoding import Decoding, Unreadable
from sitefold.data.images.dicom import dicom_patients, find_patients_of
from sitefold.data.images.listing import Listing, list_class_folders, walk
from sitefold.data.images.preprocessing import ImagePreprocessing
from sitefold.data.loading import read_ahead, send
from sitefold.data.masks.pairs import means_masks
from sitefold.data.names import counted, some_of
from sitefold.data.splits import Identities, choose, identify_groups, sample_bits
from sitefold.data.tables import TABLE_ENDINGS, TEXT_ENDINGS
from sitefold.errors import InputError
from sitefold.tensors import Batch

BY_FOLDER = "/"  # as data.group, in place of a column
RESIDENT_BYTES = 2 * 2**30
MOST_DEFAULT_WORKERS = 8
# A batch's paths, rows and seed. A forked worker that looked its paths up would come to copy the whole list.
_Task = tuple[list[str], list[int], int | None]


def read_folder(data: Data, seed: int, model: Model) -> LoadedData:
    if means_masks(data, model):
        from sitefold.data.masks.folder import read_masked_folder

        return read_masked_folder(Path(data.path or ""), data, seed, model)
    return read_labelled_folder(Path(data.path or ""), data, seed, model)


def read_labelled_folder(root: Path, data: Data, seed: int, model: Model = Model()) -> LoadedData:
    form = asked_target(model) if data.target else named_target(model)
    listing = list_folder(root, data.model_copy(update={"group": False}) if data.group == BY_FOLDER else data, form)
    own, groups = listing.labels_for(form), listing.groups
    if groups is None and data.group != BY_FOLDER:
        groups = dicom_patients(root, listing.files, listing.is_test, data)
    groups = _patient_folders(root, listing, own.summary.outputs, data) if groups is None else groups
    by_identity = rules_of(data).hold_out_by_identity or data.group
    identify = partial(identify_images, root, listing.files, groups, data) if by_identity else None
    sides = choose(listing.labels, listing.is_test, data, seed, identify, tell=True)
    # Without a limit every file is read, so that one cache serves every seed and hold-out.
    chosen = np.union1d(sides.train, sides.test) if data.limit else np.arange(len(listing.files))
    files, recipe = (
        [listing.files[index] for index in chosen] if data.limit else listing.files,
        ImagePreprocessing.of(data),
    )
    fits = recipe.small and len(files) * recipe.size**2 * recipe.channels <= RESIDENT_BYTES
    key = recipe.crop, data.labels, data.limit and (data.limit, seed, data.holdout, data.validation)
    fields = [("pixels", np.uint8, (recipe.size, recipe.size, recipe.channels))] * fits

    def read(path: str) -> tuple[Any, ...]:
        from sitefold.data.images.pictures import open_picture, read_picture  # a warm start needs no Pillow

        pixels, reading = read_picture(path, recipe, data.max_pixels) if fits else open_picture(path, data, size=1)
        return (reading, np.asarray(pixels)) if fits else (reading,)

    records, kept, notes = read_images(root, files, data, key, fields, read)
    chosen, digests = chosen[kept], records["digest"].copy()
    train, test = (np.flatnonzero(np.isin(chosen, part)) for part in (sides.train, sides.test))
    if not len(train):
        raise InputError(f"None of the training images in {root} can be read. {notes[-1]}")
    test, copies = without_copies(test, train, digests, data)

    def labels_for(agreed_form: str) -> Labels:
        labels = listing.labels_for(agreed_form)
        return replace(labels, values=labels.values[chosen])

    pool: Pool
    if fits:
        pool = ResidentSamples.of((torch.from_numpy(records["pixels"]),), own.values[chosen], recipe)
    else:
        pool = StreamedImages(own.values[chosen], torch.arange(len(kept)), root, [files[row] for row in kept], data)
    return LoadedData(
        pool,
        train,
        test,
        own.summary,
        listing.notes + own.notes + sides.notes + notes + copies,
        skipped=len(files) - len(kept),
        held_out=not listing.is_test.any(),
        groups=None if groups is None else groups[chosen],
        labels_for=cache(labels_for),
        unnamed_label=own.unnamed,
        digests=lambda _: digests,
        find_patients=lambda: None if (found := find_patients_of(root, listing.files, data)) is None else found[chosen],
    )


def _patient_folders(root: Path, listing: Listing, classes: int, data: Data) -> Identities | None:
    """The highest level with many more folders than classes could have one for each patient."""
    if data.group != BY_FOLDER and (data.group is not None or not rules_of(data).examines_data):
        return None
    folders = {tuple(folder.split("/")) for folder in {file.rpartition("/")[0] for file in listing.files}}
    for depth in range(max(map(len, folders))):
        many = max(10, 3 * classes)  # a class may have a folder in train/, val/ and test/
        if many < len({parts[: depth + 1] for parts in folders if len(parts) > depth}) < len(listing.files):
            break
    else:
        if not data.group:
            return None
    if data.group:
        names = [file.split("/")[: depth + 1][-1] for file in listing.files]
        return identify_groups(names, listing.is_test, str(root))
    example = "/".join(max(folders, key=lambda parts: (len(parts), parts))[: depth + 1])
    raise InputError(
        f"{root}: folders such as {example!r} could each hold one patient's images, and no patient may be both trained "
        f'and scored on. If so, set data.group = "{BY_FOLDER}". If not, set data.group = false.'
    )


def list_folder(root: Path, data: Data, form: str | None = None) -> Listing:
    """By the table `data.labels`; with "" by class folders; with None by whichever of the two the folder offers."""
    tree, summary = walk(root, Decoding.of(data).medical), known_summary(data)
    known, needs_table = (summary and summary.classes) or [], bool(data.target or data.time or data.group)
    tables = [data.labels] if data.labels else []
    may_ask = data.group is None and rules_of(data).examines_data  # about a column of patients
    if data.labels is None or ((needs_table or may_ask) and not tables):
        tables = tree.tables(TEXT_ENDINGS)
        if not tables and (needs_table or len(list_class_folders(tree, known).classes) < 2):
            tables = tree.tables(TABLE_ENDINGS)
    if tables:
        from sitefold.data.images.label_tables import list_with_tables  # class folders need no polars

        listing = list_with_tables(root, tree, tables, data, form, known)
    elif needs_table:
        raise InputError(
            f"data.target and data.group name columns of a label table, and there is none at the top of {root}. "
            "Add one with a row for each image, or name it in data.labels; or remove these settings."
        )
    else:
        listing = list_class_folders(tree, known)
    listing.notes += tree.notes
    if others := [file for file in tree.others if file not in tables]:
        listing.notes.append(f"Not images, and ignored: {counted(len(others), 'file')} ({some_of(others, 3)}).")
    if listing.doubtful and rules_of(data).examines_data:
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


@dataclass(frozen=True, eq=False)
class StreamedImages(LabelledRows):
    """Images that are decoded from disk for each batch, so that the set may be far larger than memory."""

    root: Path
    files: list[str]
    data: Data

    def batches(self, requests: Iterable[Request], device: torch.device) -> Iterator[Batch]:
        from sitefold.data.images.pictures import read_picture

        recipe, workers = ImagePreprocessing.of(self.data), self.data.workers
        workers = min(torch.get_num_threads(), MOST_DEFAULT_WORKERS) if workers is None else workers
        read = partial(_read_batch, partial(read_picture, recipe=recipe, max_pixels=self.data.max_pixels), recipe)
        for pixels, rows, seed in read_ahead(read, map(self._task, requests), workers, device):
            inputs = recipe.inputs(send(pixels, device), rows.numpy(), seed)
            yield Batch.of((inputs,), send(self.labels[rows], device))

    def _task(self, request: Request) -> _Task:
        rows = self.rows[request.indices].tolist()
        return [f"{self.root}/{self.files[row]}" for row in rows], rows, request.seed


def _read_batch(
    read_picture: Callable[..., Any], recipe: ImagePreprocessing, task: _Task
) -> tuple[Tensor, Tensor, int | None]:
    paths, rows, seed = task
    seeds = [None] * len(rows)
    if seed is not None and recipe.crops_as_it_decodes:
        seeds = sample_bits(seed, np.array(rows)).tolist()
    pixels = torch.empty(len(rows), recipe.size, recipe.size, recipe.channels, dtype=torch.uint8)
    for slot, path, own_seed in zip(pixels, paths, seeds, strict=True):
        try:
            slot.copy_(read_picture(path, seed=own_seed)[0])
        except Unreadable as reason:
            raise InputError(f"{path} was readable when the run began, and now is not: {reason}.") from None
    return pixels, torch.tensor(rows), seed
