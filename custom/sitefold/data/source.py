"""The way in: a site's data, read and checked, then cut to this site's share."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor

from sitefold.config.declarations import kind_of, load_kind
from sitefold.config.schema import SIZED_BY_THE_DATA, Data, Model, Settings, Share
from sitefold.data import agreement
from sitefold.data.base import LabelledRows, LoadedData, Pool, Request, Samples, Sequences, SiteData
from sitefold.data.disclosure import Disclosure, TooFewPatients, public_summary
from sitefold.data.images.agreement import agree_on_palette, agree_on_white
from sitefold.data.images.preprocessing import ImagePreprocessing
from sitefold.data.names import FEW_CATEGORIES, counted, name_key, some_of
from sitefold.data.splits import (
    Indices,
    SplitRecord,
    dirichlet_shares,
    iid_shares,
    set_validation_aside,
    shares_of_groups,
)
from sitefold.data.user_datasets import WrappedDataset
from sitefold.errors import ForeignClass, InputError
from sitefold.plugins import Target
from sitefold.protocol.summaries import DataForm, DataSummary, Feature
from sitefold.seeds import derive_seed


class Source:
    def __init__(self, loaded: LoadedData, data: Data, seed: int, model: Model) -> None:
        self.loaded, self._data, self._seed, self._model = loaded, data, seed, model
        self._patients, self._fewest, self.may_name_classes = loaded.groups, 0, True
        known = agreement.known_summary(data) or loaded.summary
        self._summary = replace(loaded.summary, classes=known.classes, outputs=known.outputs)
        self._pool_for(self._summary, InputError)  # a class outside data.classes is told before the sites meet

    def guard(self, fewest: int, own_group: bool) -> "Source":
        """Hold a real site, whose `fewest` is above 0, to the rule of ten. It trusts only its own `data.group`."""
        self._fewest, groups = fewest, self.loaded.groups
        if fewest and not own_group:
            if (found := self.loaded.find_patients()) is None:  # so many classes could be the patients
                self.may_name_classes = self.loaded.summary.outputs <= FEW_CATEGORIES
            else:  # the job's groups may join patients, and never part one
                _, first, patient = np.unique(found, return_index=True, return_inverse=True)
                self._patients = found if groups is None else groups[first][patient]
        return self

    def rule_for(self, share: Share, rows: Indices) -> Disclosure:
        """For whatever is told of these rows' columns, whose names must therefore be no patient's cells."""
        if self._fewest and not self._data.features:  # the job's own names are no secret
            self.loaded.check_header()
        return Disclosure.of(share, rows, self._patients)

    def _are_enough(self, rows: Indices) -> bool:
        return not self._fewest or Disclosure.of(Share(fewest_patients=self._fewest), rows, self._patients).allows()

    def summary(self, site_index: int = 0, site_count: int = 1, share: Share = Share()) -> DataSummary:
        """What this site tells the server."""
        loaded, summary, pool = self.loaded, self._summary, self.loaded.pool
        rows = self.rows(summary, site_index, site_count)[0]
        if not self._are_enough(rows):
            raise TooFewPatients("This site's training data", self._fewest)
        rule = self.rule_for(share, rows)
        if loaded.preprocessor:
            offer = loaded.preprocessor.summarize(loaded.summary, rows, rule)
            summary = replace(summary, features=offer.features) if self._data.classes else offer
            summary = replace(summary, samples=len(rows))
        elif self._model.name in SIZED_BY_THE_DATA:
            first = next(pool.batches([Request(torch.zeros(1, dtype=torch.int64))], torch.device("cpu")))
            summary = replace(summary, inputs=list(first.inputs[0].shape[1:]))
        if is_regression(loaded, self._model):
            targets = describe_targets(loaded, rows, self._data, partial(self.rule_for, share))
            summary = replace(summary, samples=len(rows), targets=targets)
        is_public = agreement.known_summary(self._data) or summary.classes == self._data.target
        if self._fewest and summary.classes and not is_public:
            labels = pool.labels if isinstance(pool, LabelledRows) else pool.class_labels()
            named = (
                rule.named(loaded.summary, labels.numpy()[rows]) if labels is not None and self.may_name_classes else []
            )
            summary = replace(summary, classes=named, outputs=len(named))
        return replace(summary, is_share=self._data.split in ("iid", "dirichlet") and site_count > 1)

    def public_summary(self, settings: Settings, site_index: int, site_count: int) -> DataSummary:
        return public_summary(self.summary(site_index, site_count, Share(statistics=False)), settings)

    def notes(self) -> list[str]:
        """What a user should know about this data, though it can be trained on."""
        notes = list(self.loaded.notes)
        classes, labels = self._summary.classes, self._pool_for(self._summary).class_labels()
        if not len(self.loaded.test):
            notes.append("There is too little data to hold any out, so this site gives no score.")
        if classes is None or labels is None:
            return notes
        for part, rows in (("training", self.loaded.train), ("test", self.loaded.test)):
            counts = np.bincount(labels.numpy()[rows], minlength=len(classes))
            if len(rows) and (absent := [classes[label] for label in np.flatnonzero(counts == 0)]):
                notes.append(f"Classes with no {part} samples: {some_of(absent)}.")
        if len(classes) == 1:
            notes.append(f"There is only one class, {classes[0]!r}. If that is not meant, check data.path.")
        return notes

    def rows(self, agreed: DataForm, site_index: int, site_count: int) -> tuple[Indices, Indices]:
        """The training and test rows of site `site_index`, counted from 0."""
        loaded = self.loaded
        if self._data.split not in ("iid", "dirichlet") or site_count == 1:
            return loaded.train, loaded.test
        # What a site offers comes from its share, which therefore cannot hang on what is agreed.
        pool = loaded.pool if loaded.preprocessor else self._pool_for(agreed)
        train_shares, test_shares = self._shares(pool, site_count)
        return loaded.train[train_shares[site_index]], loaded.test[test_shares[site_index]]

    def site_data(
        self,
        agreed: DataForm,
        site_index: int,
        site_count: int,
        validates: bool = False,
        scores_exactly: bool = True,
    ) -> SiteData:
        """That site's share, with labels that index the agreed classes. Too few patients get no exact score."""
        pool, notes = self._prepared(agreed)
        (train, *held), groups = self.rows(agreed, site_index, site_count), self.loaded.groups
        if validates:
            labels = pool.class_labels()
            strata = np.zeros(len(self.loaded.pool), np.int64) if labels is None else labels.numpy()
            train, rows = set_validation_aside(train, strata, groups, self._seed)
            held.append(rows)
        if not self._are_enough(train):
            raise TooFewPatients("This site's training data", self._fewest)
        scored = [rows[:0] if scores_exactly and not self._are_enough(rows) else rows for rows in held]
        trained, test, *validation = (pool.subset(torch.from_numpy(rows)) for rows in (train, *scored))
        records = trained.text_rows().numpy() if isinstance(trained, Sequences) else train  # a text may have windows
        units = groups[records] if groups is not None else records if len(records) > len(train) else None
        sizes = np.unique([] if groups is None else groups[scored[0]], return_counts=True)[1]
        patients = records if self._patients is None else self._patients[records]
        data = SiteData(trained, test, patients, self.loaded.skipped, notes, units, next(iter(validation), None))
        return replace(data, same_patient=int(sizes @ (sizes - 1)), withheld=[*map(len, scored)] != [*map(len, held)])

    def keep_sides(self, record: SplitRecord, agreed: DataForm) -> list[str]:
        """Put each sample back on the side that it had in the run, whatever has changed since. Returns notes."""
        loaded = self.loaded
        if not loaded.digests:
            return []
        train, test = record.sides(loaded.digests(agreed), loaded.train, loaded.test, loaded.groups)
        self.loaded = replace(loaded, train=train, test=test)
        doubtful = len(loaded.train) + len(loaded.test) - len(train) - len(test)
        changed = "The data has changed. Not scored, as the run may have trained on them"
        return [f"{changed}: {counted(doubtful, 'sample')}."] if doubtful else []

    def closest(self, records: Iterable[SplitRecord], agreed: DataForm) -> SplitRecord:
        """Of several sites' records, the one that has most of these samples."""
        assert self.loaded.digests
        digests = self.loaded.digests(agreed)
        return max(records, key=lambda record: np.isin(record.trained, digests).sum())

    def all_to_score(self, agreed: DataForm, records: Iterable[SplitRecord] = ()) -> tuple[Samples, list[str]]:
        """For other data than the run's: its test part, or else all of it, less what was trained on. With notes."""
        loaded, (pool, notes) = self.loaded, self._prepared(agreed)
        rows = np.union1d(loaded.train, loaded.test) if loaded.held_out else loaded.test
        trained = np.zeros(len(loaded.pool), np.bool_)
        if loaded.digests:
            digests = loaded.digests(agreed)
            for record in records:
                trained |= record.trained_among(digests)
        if loaded.groups is not None:
            trained = np.isin(loaded.groups, loaded.groups[trained])
        if count := int(trained[rows].sum()):
            notes = [
                *notes,
                f"Not scored, as the run may have trained on them or their patients: {counted(count, 'sample')}.",
            ]
        return pool.subset(torch.from_numpy(rows[~trained[rows]])), [*notes, *loaded.notes]

    def _prepared(self, agreed: DataForm) -> tuple[Pool, list[str]]:
        pool, preprocessor = self._pool_for(agreed), self.loaded.preprocessor
        return preprocessor.transform(pool, agreed) if preprocessor else (pool, [])

    def _pool_for(self, agreed: DataForm, refusal: type[InputError] = ForeignClass) -> Pool:
        """The samples, with labels that index the agreed classes."""
        loaded = self.loaded
        own, pool, unnamed = loaded.summary, loaded.pool, loaded.unnamed_label
        if loaded.labels_for and own.task != agreed.task:
            assert isinstance(pool, LabelledRows)
            labels = loaded.labels_for(agreed.task or Target.CLASS)
            own, pool, unnamed = labels.summary, replace(pool, labels=labels.values), labels.unnamed
        for agree in (agree_on_white, agree_on_palette):
            agree({"this site": own, "the run's sites": agreed})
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
                + (
                    f" {agreement.WITHHELD_CLASSES}"
                    if (agreed.features or self._fewest) and not self._data.classes
                    else ""
                )
            )
        mapping = torch.tensor([label_of[name_key(name)] for name in own.classes], dtype=torch.int64)
        if own.task == Target.FLAGS:
            return pool.with_columns(mapping, len(agreed.classes), unnamed)
        return pool.relabelled(mapping)

    def _strata(self, pool: Pool) -> Tensor | None:
        """What a skewed split goes by: a sample's class or, of several labels, its rarest."""
        classes = pool.class_labels()
        if classes is not None or self.loaded.summary.task != Target.FLAGS or not isinstance(pool, LabelledRows):
            return classes
        has = pool.labels == 1
        rarest = has.sum(0).where(has, len(has) + 1).argmin(1)
        return rarest.where(has.any(1), -1)

    def _shares(self, pool: Pool, sites: int) -> tuple[list[Indices], list[Indices]]:
        train, test, groups = self.loaded.train, self.loaded.test, self.loaded.groups
        labels = self._strata(pool) if self._data.split == "dirichlet" else torch.zeros(len(pool), dtype=torch.int64)
        if labels is None:
            raise InputError('data.split = "dirichlet" skews classes, and these labels are not classes. Use "iid".')
        seed = derive_seed(self._seed, "shares")

        def deal(train_labels: Indices, test_labels: Indices) -> tuple[list[Indices], list[Indices]]:
            if (count := len(train_labels)) < sites:
                raise InputError(
                    f"{counted(count, 'training sample' if groups is None else 'training group')} cannot be shared "
                    f"among {sites} sites. Use more data (see data.limit and data.group) or fewer sites."
                )
            if self._data.split == "iid":
                return iid_shares(count, sites, seed), iid_shares(len(test_labels), sites, seed + 1)
            return dirichlet_shares(train_labels, test_labels, sites, self._data.alpha, seed)

        if groups is None:
            return deal(labels.numpy()[train], labels.numpy()[test])
        return shares_of_groups(deal, [(labels.numpy()[rows], groups[rows]) for rows in (train, test)])


def open_source(data: Data, seed: int, model: Model = Model()) -> Source:
    """List, read and check this site's data. Any number of processes may do so at once."""
    agreement.preflight(data)
    loaded = resolve_name(kind_of(data.name).reader)(data, seed, model)
    return Source(loaded, data, seed, model)


def prepare_files(data: Data, files: list[Path]) -> Tensor:
    """One batch of these files, treated as the run treated its test samples."""
    from sitefold.data.images.pictures import read_files

    if not kind_of(data.name).has_images:
        return load_kind(data.name).inputs(data, files)
    recipe = ImagePreprocessing.of(data)
    pictures = read_files(files, recipe, data.max_pixels)
    return recipe.inputs(torch.stack(pictures), np.arange(len(files)), None)


_MOST_READ = 1000  # samples of a user's data set, which has to be read for its labels


def is_regression(loaded: LoadedData, model: Model) -> bool:
    """Named as one, or a user's data set with floats for labels and the built-in loss."""
    if form := loaded.summary.task:
        return form == Target.VALUES
    return (
        not model.loss
        and isinstance(pool := loaded.pool, WrappedDataset)
        and pool.contents.first_label.is_floating_point()
    )


def describe_targets(
    loaded: LoadedData, rows: Indices, data: Data, rule_for: Callable[[Indices], Disclosure]
) -> list[Feature]:
    """Each target's mean and deviation in these training rows, within the rule of ten; or none at all."""
    if isinstance(pool := loaded.pool, LabelledRows):
        labels = pool.labels[rows]
    elif loaded.summary.outputs <= _MOST_READ:
        rows = rows[:: math.ceil(len(rows) / _MOST_READ)]
        requests = map(Request, torch.from_numpy(rows).split(1))
        labels = torch.cat([batch.labels for batch in pool.batches(requests, torch.device("cpu"))])
    else:
        return []
    if labels.ndim > 2 or not labels.isfinite().all():
        return []
    rule, columns = rule_for(rows), labels.double().reshape(len(rows), -1).T.numpy()
    names = [data.target] if isinstance(data.target, str) else data.target or map(str, range(len(columns)))
    told = [
        Feature(name, "numbers", rows=len(values), mean=float(values.mean()), deviation=float(values.std()))
        for name, column in zip(names, columns, strict=False)
        if (values := rule.summable(column)) is not None
    ]
    return told if len(told) == len(columns) else []
