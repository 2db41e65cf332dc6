"""`data.name = "my_file:name"`: a job's own data sets, their classes, and what tells their samples apart."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from sitefold.config.checks import check_keys
from sitefold.config.declarations import DataKind, asks_for_masks, load_kind, named_target
from sitefold.config.schema import Data, Model
from sitefold.data.base import LoadedData
from sitefold.data.directories import cache_root, locked
from sitefold.data.groups import identify_groups
from sitefold.data.holdout import Identify, choose
from sitefold.data.identities import Identities, of_contents, of_names
from sitefold.data.loading import open_sockets
from sitefold.data.names import counted, name_key, some_of
from sitefold.data.preprocessing import rules_of
from sitefold.data.sample_seeds import globals_restored, seed_globals
from sitefold.data.wrapped import Contents, batch_of, checked_length, innermost, wrap_dataset
from sitefold.errors import InputError
from sitefold.plugins import Target
from sitefold.protocol.summaries import DataSummary
from sitefold.seeds import derive_seed

VOID = 255  # in a mask, as negative values are: a pixel with no label
_NAME_LISTS = ("ids", "samples", "files", "filenames", "paths", "image_paths")  # `samples` is torchvision's
_SAMPLES_READ_TWICE = 64
_MANY_SAMPLES = 10_000

log = logging.getLogger(__name__)


def read_user_data(data: Data, seed: int, model: Model) -> LoadedData:
    form = Target.MASK if asks_for_masks(model) else named_target(model)
    earlier_sockets = open_sockets()
    check_keys(kind := load_kind(data.name), data)
    train, test = _load(kind, data, seed)
    train_count = checked_length(train, f"What {data.name} returns for train=True")
    test_count = 0 if test is None else checked_length(test, f"What {data.name} returns for train=False")
    if train_count == 0:
        raise InputError(f"{data.name} returned no training samples. Check data.path, which is {data.path}.")
    names = class_names(train)
    if test_count and names and class_names(test) not in (None, names):
        raise InputError(f"{data.name} gives its training and test data different `classes`. Number both by one list.")
    pool = wrap_dataset(ConcatDataset([train, test]) if test_count else train, data.workers or 0, data.collate)
    labels = pool.class_labels()
    strata = np.zeros(len(pool), np.int64) if labels is None else labels.numpy()
    notes: list[str] = []
    identify: Identify = partial(_identify_samples, Contents(train, pool.contents.collate), data.path, notes)
    is_test = np.arange(len(pool)) >= train_count
    groups = None
    if data.group:
        patients = [str(one) for part in (train, test)[: 1 + bool(test_count)] for one in kind.patients(data, part)]
        if len(patients) != len(pool):
            raise InputError(
                f"{data.name} names {len(patients):,} patients for {len(pool):,} samples. Name each one's."
            )
        groups = identify_groups(patients, is_test, data.name)
        identify = groups.copy
    sides = choose(strata, is_test, data, seed, identify if rules_of(data).hold_out_by_identity else None, tell=True)
    summary = _summary(pool.contents, names or data.classes, data, form)
    summary = replace(summary, task=None if form == Target.CLASS else form)
    pool = replace(pool, connections=open_sockets() - earlier_sockets)  # last, as some connect at the first sample
    return LoadedData(
        pool, sides.train, sides.test, summary, notes + sides.notes, held_out=not test_count, groups=groups
    )


def _load(kind: DataKind, data: Data, seed: int) -> list[Any]:
    path = Path(data.path) if data.path else None
    datasets = []
    # One process at a time, as `load` may download or unpack; and seeded, so that all ranks get the same samples.
    with locked(cache_root() / f"load-{derive_seed(data.name, str(path)):016x}", "SITEFOLD_CACHE"), globals_restored():
        for train in (True, False):
            seed_globals(derive_seed(seed, "load"))  # the same for both, so that a random_split inside stays disjoint
            datasets.append(kind.load(data, train))
    return datasets


def class_names(dataset: Any) -> list[str] | None:
    if type(dataset) is Subset:
        return class_names(dataset.dataset)
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None) is not None:
        return None
    return [str(name) for name in names]


def _summary(contents: Contents, names: list[str] | None, data: Data, form: str | None) -> DataSummary:
    if form in (Target.EVENT, Target.TOKENS):
        return DataSummary(None, 1)
    width = contents.first_label.numel()
    if form == Target.FLAGS:
        if names and len(set(map(name_key, names))) != width:
            raise InputError(
                f"{data.name} gives a sample {counted(width, 'label')}, and the classes are {some_of(names, 12)}. With "
                'model.task = "multilabel", return a row with 1, 0 or -1 (unknown) for each class.'
            )
        return DataSummary.of(names) if names else DataSummary(None, width)
    if form == Target.VALUES or (form != Target.MASK and contents.first_label.is_floating_point()):
        return DataSummary(None, width)
    if form == Target.MASK or contents.class_labels is None:
        return DataSummary(None, _mask_classes(contents, len(names or []), data))
    smallest, largest = (int(label) for label in contents.class_labels.aminmax())
    if smallest < 0:
        raise InputError(f"{data.name} gives the label {smallest}. Number classes from 0; for regression give floats.")
    if names and largest >= len(names):
        raise InputError(
            f"{data.name} gives the label {largest}, but only {len(names)} classes are named. Number them from 0."
        )
    return DataSummary.of(names) if names else DataSummary(None, largest + 1)


def _mask_classes(contents: Contents, named: int, data: Data) -> int:
    """How many classes the masks have. 255 is one only where the other labels, or the named classes, reach that far."""
    batches = (masks for part in contents.parts() for masks in part.label_batches())
    values = {value for masks in batches for value in masks.long().unique_consecutive().unique().tolist()}
    largest = max((values - {VOID}) | {0})
    if VOID in values and (largest >= VOID - 1 or named > VOID):
        return max(largest, VOID) + 1
    if VOID in values and largest >= max(named, 16 * len(values)) and rules_of(data).examines_data:
        raise InputError(
            f"The masks of {data.name} hold {some_of(list(map(str, sorted(values))))}, which look like shades of grey. "
            f"Return class numbers from 0, with {VOID} for void; or name each number in data.classes."
        )
    return largest + 1


@globals_restored()
def _identify_samples(contents: Contents, path: str | None, notes: list[str]) -> Identities:
    """By the samples' names, or else their inputs, or else their numbers, with a line added to `notes`."""
    if (names := _names(contents.dataset, path)) is not None:
        return of_names(names)
    count = len(contents.dataset)
    spots = np.linspace(0, count - 1, _SAMPLES_READ_TWICE).astype(np.int64).tolist()
    if all(once == again for once, again in zip(_inputs(contents, spots), _inputs(contents, spots), strict=True)):
        if count > _MANY_SAMPLES:
            log.info("Reading %s for the hold-out. A list `ids` on the data set spares this.", counted(count, "sample"))
        return of_contents(_inputs(contents, list(range(count))))
    notes.append(
        "A sample differs each time it is read, so the hold-out goes by its number, and changes if samples are "
        "inserted or removed. Give the data set a list `ids` with a name for each sample."
    )
    return of_names(map(str, range(count)))


def _inputs(contents: Contents, rows: list[int]) -> Iterator[bytes]:
    """Each sample's inputs, all with the same random transforms. Not its label, which may be corrected later."""
    dataset, places = innermost(contents.dataset, rows)
    for place in places:
        if type(dataset) is not TensorDataset:
            seed_globals(0)
        inputs = batch_of([dataset[place]], [place], contents.collate).inputs
        tensors = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor for tensor in inputs)  # NumPy has none
        yield b"".join(tensor.numpy(force=True).tobytes() for tensor in tensors)


def _names(dataset: Any, path: str | None) -> list[str] | None:
    if type(dataset) is Subset:
        names = _names(dataset.dataset, path)
        return names and [names[int(index)] for index in dataset.indices]
    if type(dataset) is ConcatDataset:
        parts = [_names(part, path) for part in dataset.datasets]
        return None if None in parts else [name for part in parts for name in part or []]
    roots = [root for root in (path, getattr(dataset, "root", None)) if isinstance(root, str | os.PathLike)]
    prefixes = [f"{os.fspath(root).rstrip('/')}/" for root in roots]
    for attribute in _NAME_LISTS:
        entries: Any = getattr(dataset, attribute, None)
        entries = entries.tolist() if getattr(entries, "ndim", None) == 1 else entries
        if not isinstance(entries, list | tuple | range) or len(entries) != len(dataset):
            continue
        entries = [entry[0] if isinstance(entry, tuple) and entry else entry for entry in entries]
        kinds = (str, os.PathLike, Integral) if attribute == "ids" else (str, os.PathLike)
        if all(isinstance(entry, kinds) for entry in entries):
            names = [_portable(str(entry), prefixes) for entry in entries]
            if len(set(names)) == len(names):
                return names
    return None


def _portable(name: str, prefixes: list[str]) -> str:
    """Without the part of a path that changes when the data moves."""
    for prefix in prefixes:
        if name.startswith(prefix):
            return name.removeprefix(prefix)
    return "/".join(name.split("/")[-2:]) if name.startswith("/") else name
