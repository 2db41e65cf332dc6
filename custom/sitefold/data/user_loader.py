"""`data.name = "my_file:load"`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from sitefold.data.base import LoadedData
from sitefold.data.catalog import Survey
from sitefold.data.directories import cache_root, locked
from sitefold.data.holdout import HoldOutRule, choose
from sitefold.data.inherited import open_sockets
from sitefold.data.names import counted, name_key, some_of
from sitefold.data.preprocessing import preprocessing_of
from sitefold.data.sample_seeds import globals_restored, seed_globals
from sitefold.data.user_identities import identify_samples
from sitefold.data.wrapped import Contents, checked_length, label_batches, wrap_dataset
from sitefold.errors import InputError
from sitefold.seeds import derive_seed
from sitefold.settings.schema import Data
from sitefold.usercode import load_object

VOID = 255  # in a mask, as negative values are: a pixel with no label


def read_user_data(data: Data, seed: int, rule: HoldOutRule, task: str | None = None) -> LoadedData:
    earlier_sockets = open_sockets()
    train, test = _load(data, seed)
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
    identify = (
        partial(identify_samples, Contents(train, pool.contents.collate), data.path, notes)
        if rule == "identity"
        else None
    )
    sides = choose(strata, np.arange(len(pool)) >= train_count, data, seed, identify)
    if not test_count and data.validation is None:
        notes.append(f"There is no test data, so a seeded {data.holdout:.0%} is held out (data.holdout).")
    survey = replace(
        _survey(pool.contents, names or data.classes, data, task), task=None if task == "classify" else task
    )
    pool = replace(pool, connections=open_sockets() - earlier_sockets)  # last, as some connect at the first sample
    return LoadedData(pool, sides.train, sides.test, survey, notes + sides.notes, held_out=not test_count)


def _load(data: Data, seed: int) -> list[Any]:
    load = load_object(data.name, "data.name")
    path = Path(data.path) if data.path else None
    datasets = []
    # One process at a time, as `load` may download or unpack; and seeded, so that all ranks get the same samples.
    with locked(cache_root() / f"load-{derive_seed(data.name, str(path)):016x}", "SITEFOLD_CACHE"), globals_restored():
        for train in (True, False):
            seed_globals(derive_seed(seed, "load"))  # the same for both, so that a random_split inside stays disjoint
            datasets.append(load(path, train))
    return datasets


def class_names(dataset: Any) -> list[str] | None:
    if type(dataset) is Subset:
        return class_names(dataset.dataset)
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None) is not None:
        return None
    return [str(name) for name in names]


def _survey(contents: Contents, names: list[str] | None, data: Data, task: str | None) -> Survey:
    if task in ("survival", "generate"):
        return Survey(None, 1)
    if task == "segment":
        return Survey(None, _mask_classes(contents, len(names or []), data))
    if task == "multilabel":
        return _survey_of_flags(contents.first_label.numel(), names, data)
    if contents.first_label.is_floating_point() or task == "regress":
        return Survey(None, contents.first_label.numel())
    if not contents.has_classes:
        return Survey(None, _mask_classes(contents, len(names or []), data))
    smallest, largest = (int(label) for label in contents.class_labels.aminmax())
    if smallest < 0:
        raise InputError(f"{data.name} gives the label {smallest}. Number classes from 0; for regression give floats.")
    if names and largest >= len(names):
        raise InputError(
            f"{data.name} gives the label {largest}, but only {len(names)} classes are named. Number them from 0."
        )
    return Survey.of(names) if names else Survey(None, largest + 1)


def _survey_of_flags(width: int, names: list[str] | None, data: Data) -> Survey:
    if names and len(set(map(name_key, names))) != width:
        raise InputError(
            f"{data.name} gives a sample {counted(width, 'label')}, and the classes are {some_of(names, 12)}. With "
            'model.task = "multilabel", return a row with 1, 0 or -1 (unknown) for each class.'
        )
    return Survey.of(names) if names else Survey(None, width)


def _mask_classes(contents: Contents, named: int, data: Data) -> int:
    """255 is a class only where the other labels, or the named classes, reach that far."""
    batches = label_batches(contents.dataset, contents.collate)
    values = {value for masks in batches for value in masks.long().unique_consecutive().unique().tolist()}
    largest = max((values - {VOID}) | {0})
    if VOID in values and (largest >= VOID - 1 or named > VOID):
        return max(largest, VOID) + 1
    if VOID in values and largest >= max(named, 16 * len(values)) and preprocessing_of(data).version > 2:
        raise InputError(
            f"The masks of {data.name} hold {some_of(list(map(str, sorted(values))))}, which look like shades of grey. "
            f"Return class numbers from 0, with {VOID} for void; or name each number in data.classes."
        )
    return largest + 1
