"""The way in: a site's data, read and checked, then cut to this site's share."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sitefold.data import catalog
from sitefold.data.base import LoadedData, Pool, Request, Samples, SiteData
from sitefold.data.built_in import read_built_in
from sitefold.data.catalog import Survey
from sitefold.data.groups import shares_of_groups
from sitefold.data.holdout import HoldOutRule
from sitefold.data.images.folder import read_folder
from sitefold.data.images.recipe import Recipe
from sitefold.data.names import counted, name_key, some_of
from sitefold.data.splits import Indices, dirichlet_shares, iid_shares
from sitefold.data.user_loader import read_user_data
from sitefold.data.wrapped import wrap_dataset
from sitefold.errors import ForeignClass, InputError
from sitefold.seeds import derive_seed
from sitefold.settings.schema import BUILT_IN_DATA, SIZED_BY_THE_DATA, Data, Model, Share

__all__ = ["Source", "open_source", "prepare_files", "wrap_dataset"]


class Source:
    def __init__(self, loaded: LoadedData, data: Data, seed: int, model: Model) -> None:
        self._loaded = loaded
        self._data = data
        self._seed = seed
        self._model = model
        known = catalog.known_survey(data) or loaded.survey
        self._survey = replace(loaded.survey, classes=known.classes, outputs=known.outputs)
        self._pool_for(self._survey)  # a class outside data.classes is told now, not after the federation has met

    def survey(self, site_index: int = 0, site_count: int = 1, share: Share = Share()) -> Survey:
        """What this site tells the server."""
        if self._model.name not in SIZED_BY_THE_DATA:
            return self._survey
        first = next(self._loaded.pool.batches([Request(torch.zeros(1, dtype=torch.int64))], torch.device("cpu")))
        return replace(self._survey, inputs=list(first.inputs[0].shape[1:]))

    def notes(self) -> list[str]:
        """What a user should know about this data, though it can be trained on."""
        notes = list(self._loaded.notes)
        classes, labels = self._survey.classes, self._pool_for(self._survey).class_labels()
        if not len(self._loaded.test):
            notes.append("There is too little data to hold any out, so this site gives no score.")
        if classes is None or labels is None:
            return notes
        for part, rows in (("training", self._loaded.train), ("test", self._loaded.test)):
            counts = np.bincount(labels.numpy()[rows], minlength=len(classes))
            if len(rows) and (absent := [classes[label] for label in np.flatnonzero(counts == 0)]):
                notes.append(f"Classes with no {part} samples: {some_of(absent)}.")
        if len(classes) == 1:
            notes.append(f"There is only one class, {classes[0]!r}. If that is not meant, check data.path.")
        return notes

    def site_data(self, agreed: Survey, site_index: int, site_count: int) -> SiteData:
        """The share of site `site_index`, counted from 0, with labels that index the agreed classes."""
        pool = self._pool_for(agreed, ForeignClass)
        train, test = self._loaded.train, self._loaded.test
        if self._data.split in ("iid", "dirichlet") and site_count > 1:
            train_shares, test_shares = self._shares(pool, site_count)
            train, test = train[train_shares[site_index]], test[test_shares[site_index]]
        return SiteData(pool.subset(torch.from_numpy(train)), pool.subset(torch.from_numpy(test)), self._loaded.skipped)

    def all_to_score(self, agreed: Survey) -> Samples:
        """For data that a model never trained on: its test part, or all of it where it has none."""
        loaded = self._loaded
        rows = np.union1d(loaded.train, loaded.test) if loaded.held_out else loaded.test
        return self._pool_for(agreed).subset(torch.from_numpy(rows))

    def _pool_for(self, agreed: Survey, refusal: type[InputError] = InputError) -> Pool:
        own, pool = self._loaded.survey, self._loaded.pool
        if own.classes is None or agreed.classes is None:
            if own.outputs > agreed.outputs:
                raise refusal(
                    f"This site's labels need {own.outputs} outputs, and the model has {agreed.outputs}. "
                    "Correct the labels, data.classes or model.outputs."
                )
            return pool
        label_of = {name_key(name): label for label, name in enumerate(agreed.classes)}
        if foreign := [repr(name) for name in own.classes if name_key(name) not in label_of]:
            raise refusal(
                f"This site has classes that are not in the run's list: {some_of(foreign)}. The list is "
                f"{some_of(agreed.classes, 12)}. Rename or remove them, or list them in data.classes for a new run."
            )
        return pool.relabelled(torch.tensor([label_of[name_key(name)] for name in own.classes]))

    def _shares(self, pool: Pool, sites: int) -> tuple[list[Indices], list[Indices]]:
        train, test, groups = self._loaded.train, self._loaded.test, self._loaded.groups
        labels = pool.class_labels() if self._data.split == "dirichlet" else torch.zeros(len(pool), dtype=torch.int64)
        if labels is None:
            raise InputError('data.split = "dirichlet" skews classes, and these labels are not classes. Use "iid".')
        seed = derive_seed(self._seed, "shares")

        def deal(train_labels: Indices, test_labels: Indices) -> tuple[list[Indices], list[Indices]]:
            if (count := len(train_labels)) < sites:
                raise InputError(
                    f"{counted(count, 'training sample' if groups is None else 'training group')} cannot be shared "
                    f"among {sites} sites. Use more data (see data.limit) or fewer sites."
                )
            if self._data.split == "iid":
                return iid_shares(count, sites, seed), iid_shares(len(test_labels), sites, seed + 1)
            return dirichlet_shares(train_labels, test_labels, sites, self._data.alpha, seed)

        if groups is None:
            return deal(labels.numpy()[train], labels.numpy()[test])
        return shares_of_groups(deal, [(labels.numpy()[rows], groups[rows]) for rows in (train, test)])


def open_source(data: Data, seed: int, hold_out: HoldOutRule = "identity", model: Model = Model()) -> Source:
    """List, read and check this site's data. Any number of processes may do so at once."""
    catalog.preflight(data)
    if data.name in BUILT_IN_DATA:
        loaded = read_built_in(data, seed, hold_out)
    elif data.name == "folder":
        loaded = read_folder(Path(data.path or ""), data, seed, hold_out)
    else:
        loaded = read_user_data(data, seed, hold_out, model.task)
    return Source(loaded, data, seed, model)


def prepare_files(data: Data, files: list[Path]) -> Tensor:
    """One batch of these images, treated as the run treated its test images."""
    from sitefold.data.images.pictures import Unreadable, read_picture

    if data.name not in ("cifar10", "mnist", "digits", "folder"):
        raise InputError(
            f'This run\'s data is "{data.name}", so Sitefold does not know how a file becomes an input. '
            "Load model.safetensors into the model in a script of your own."
        )
    if not files:
        raise InputError("Give at least one image file.")
    recipe = Recipe.of(data)
    pictures = []
    for file in files:
        try:
            pictures.append(read_picture(str(file), recipe, data.max_pixels))
        except Unreadable as reason:
            raise InputError(f"Cannot read {file} as an image: {reason}.") from None
    return recipe.inputs(torch.stack(pictures), np.arange(len(files)), None)
