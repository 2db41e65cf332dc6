"""A job's own `Dataset` (`data.name = "my_file:name"`): its batches, its classes, and its samples' identities."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from sitefold.config.checks import check_keys
from sitefold.config.declarations import asks_for_masks, load_kind, named_target
from sitefold.config.schema import Data, Model
from sitefold.data import cache_root, locked, rules_of
from sitefold.data.base import LoadedData, Request
from sitefold.data.loading import detach_worker, globals_restored, open_sockets, read_ahead, seed_globals, send
from sitefold.data.names import counted, name_key, some_of
from sitefold.data.splits import Identities, choose, hash_contents, hash_names, identify_groups, sample_bits
from sitefold.errors import InputError
from sitefold.plugins import Target, load_object
from sitefold.protocol.summaries import DataSummary
from sitefold.seeds import derive_seed
from sitefold.tensors import Batch

_VOID = 255  # in a mask, as negative values are: a pixel with no label
_NAME_LISTS = ("ids", "samples", "files", "filenames", "paths", "image_paths")  # `samples` is torchvision's
_SCAN_BATCH = _SAMPLES_READ_TWICE = 64


def read_user_data(data: Data, seed: int, model: Model) -> LoadedData:
    """Call the job's loader, check what it returns, and hold out test data if it gives none."""
    earlier_sockets, kind, parts = open_sockets(), load_kind(data.name), []
    check_keys(kind, data)
    # One process at a time, as `load` may download or unpack; and seeded, so that all ranks get the same samples.
    lock = cache_root() / f"load-{derive_seed(data.name, str(data.path)):016x}"
    with locked(lock, "SITEFOLD_CACHE"), globals_restored():
        for is_train in (True, False):
            seed_globals(derive_seed(seed, "load"))  # the same for both, so that a random_split inside stays disjoint
            parts.append(kind.load(data, is_train))
    train, test = parts
    if not _length(train):
        raise InputError(f"{data.name} returned no training samples. Check data.path, which is {data.path}.")
    has_test, names = test is not None and _length(test) > 0, class_names(train)
    if has_test and names and class_names(test) not in (None, names):
        raise InputError(f"{data.name} gives its training and test data different `classes`. Number both by one list.")
    pool = wrap_dataset(ConcatDataset(parts) if has_test else train, data.workers or 0, data.collate)
    labels, is_test = pool.class_labels(), np.arange(len(pool)) >= len(train)
    notes: list[str] = []
    groups = None
    if data.group:
        patients = [str(one) for part in (parts if has_test else [train]) for one in kind.patients(data, part)]
        if len(patients) != len(pool):
            raise InputError(f"{data.name} names {len(patients):,} patients for {len(pool):,} samples. Name one each.")
        groups = identify_groups(patients, is_test, data.name)

    def identify() -> Identities:
        return _identify(_Reader(train, pool.reader.collate), data.path, notes) if groups is None else groups

    strata = np.zeros(len(pool), np.int64) if labels is None else labels.numpy()
    sides = choose(strata, is_test, data, seed, identify if rules_of(data).hold_out_by_identity else None, tell=True)
    form = Target.MASK if asks_for_masks(model) else named_target(model)
    summary = _summary(pool.reader, names or data.classes, data, form)
    summary = replace(summary, task=None if form == Target.CLASS else form)
    pool = replace(pool, connections=open_sockets() - earlier_sockets)  # last, as some connect at the first sample
    return LoadedData(pool, sides.train, sides.test, summary, notes + sides.notes, held_out=not has_test, groups=groups)


def class_names(dataset: Any) -> list[str] | None:
    """The data set's `classes`, if they name the labels that it gives."""
    if type(dataset) is Subset:
        return class_names(dataset.dataset)
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None) is not None:
        return None
    return [str(name) for name in names]


@dataclass(frozen=True, eq=False)
class _Reader:
    """Reads a `Dataset` in batches. Its labels are read when first needed, and shared by all subsets."""

    dataset: Any
    collate: Callable[[list[Any]], Any] | None

    def read(self, rows: list[int], seed: int | None = None) -> Batch:
        dataset, places = _innermost(self.dataset, rows)
        if type(dataset) is TensorDataset and len(dataset.tensors) > 1 and not self.collate:
            *inputs, labels = dataset[torch.tensor(places)]
            return _in_usual_types(Batch.of(inputs, labels))
        samples = []
        with globals_restored():
            for place, bits in zip(places, sample_bits(seed or 0, np.array(rows)).tolist(), strict=True):
                seed_globals(bits)
                samples.append(dataset[place])
            return _in_usual_types(self._batch(samples, places))

    def read_for_worker(self, task: tuple[list[int], int | None]) -> tuple[dict[str, Tensor], bool]:
        """A batch in the plain containers that a DataLoader looks into, to pin their memory."""
        batch = self.read(*task)
        return batch.tensors, batch.by_name

    def input_bytes(self, rows: list[int]) -> Iterator[bytes]:
        """Each sample's inputs, all with the same random transforms. Not its label, which may be corrected later."""
        dataset, places = _innermost(self.dataset, rows)
        for place in places:
            if type(dataset) is not TensorDataset:
                seed_globals(0)
            inputs = self._batch([dataset[place]], [place]).inputs
            tensors = (one.float() if one.dtype == torch.bfloat16 else one for one in inputs)  # NumPy has none
            yield b"".join(tensor.numpy(force=True).tobytes() for tensor in tensors)

    @cached_property
    def first_label(self) -> Tensor:
        return self.read([0]).labels[0]

    @cached_property
    def class_labels(self) -> Tensor | None:
        """Each sample's class; None where the labels are not classes."""
        if not len(self.dataset) or self.first_label.ndim or self.first_label.is_floating_point():
            return None
        return torch.cat([labels for part in self.parts() for labels in part._targets() or part.label_batches()])

    def parts(self) -> list["_Reader"]:
        """The data sets that this one joins. Their shapes may differ, so a scan takes them one by one."""
        if type(self.dataset) is not ConcatDataset:
            return [self]
        parts = [part for one in self.dataset.datasets for part in replace(self, dataset=one).parts()]
        return [part for part in parts if len(part.dataset)]

    def label_batches(self) -> Iterator[Tensor]:
        for rows in torch.arange(len(self.dataset)).split(_SCAN_BATCH):
            yield self.read(rows.tolist()).labels

    def _targets(self) -> list[Tensor]:
        """torchvision's `targets` as one batch, which spares reading every sample, if they are what samples give."""
        dataset, places = _innermost(self.dataset, list(range(len(self.dataset))))
        labels, transform = np.asarray(getattr(dataset, "targets", ())), getattr(dataset, "target_transform", None)
        if transform is not None or labels.shape != (len(dataset),) or labels.dtype.kind not in "iu":
            return []
        targets = torch.from_numpy(labels[places].astype(np.int64))
        spots = np.linspace(0, len(targets) - 1, 8).astype(np.int64).tolist()
        return [targets] if self.read(spots).labels.tolist() == targets[spots].tolist() else []

    def _batch(self, samples: list[Any], places: list[int]) -> Batch:
        """The samples stacked, or put together by `data.collate`. `places` are their numbers, for messages."""
        if self.collate:
            batch = _as_tensors(self.collate(samples), "what data.collate returns")
            if any(tensor.shape[:1] != (len(samples),) for tensor in batch.tensors.values()):
                raise InputError(
                    f"data.collate gives the shapes {_shapes(batch)} for {len(samples)} samples. "
                    "Each tensor needs a row for each sample: pad them, and put the batch first."
                )
            return batch
        rows = [_as_tensors(sample, f"sample {place}") for sample, place in zip(samples, places, strict=True)]
        shapes = _shapes(rows[0])
        for own, place in zip(map(_shapes, rows), places, strict=True):
            if own != shapes:
                name = next(name for name in shapes | own if shapes.get(name) != own.get(name))
                raise InputError(
                    f"Samples {places[0]} and {place} have the shapes {shapes.get(name)} and {own.get(name)} for "
                    f"{name}. Give all the same parts and shapes, or pad each batch with data.collate."
                )
        return Batch({name: torch.stack([row.tensors[name] for row in rows]) for name in shapes}, rows[0].by_name)


@dataclass(frozen=True, eq=False)
class WrappedDataset:
    """A user's `Dataset` as a `Pool`."""

    reader: _Reader
    rows: Tensor  # those of the data set that belong to this subset
    workers: int
    relabel: Callable[[Tensor], Tensor] = lambda labels: labels
    connections: frozenset[int] = frozenset()  # the sockets that the data set's code opened

    def __len__(self) -> int:
        return len(self.rows)

    def class_labels(self) -> Tensor | None:
        return None if (labels := self.reader.class_labels) is None else self.relabel(labels[self.rows])

    def subset(self, indices: Tensor) -> "WrappedDataset":
        return replace(self, rows=self.rows[indices])

    def relabelled(self, change: Callable[[Tensor], Tensor]) -> "WrappedDataset":
        return replace(self, relabel=lambda labels: change(self.relabel(labels)))

    def batches(self, requests: Iterable[Request], device: torch.device) -> Iterator[Batch]:
        tasks = ((self.rows[request.indices].tolist(), request.seed) for request in requests)
        detach = partial(detach_worker, self.connections if self.workers > 1 else frozenset())
        for tensors, by_name in read_ahead(self.reader.read_for_worker, tasks, self.workers, device, detach):
            tensors["labels"] = self.relabel(tensors["labels"])
            yield Batch({name: send(tensor, device) for name, tensor in tensors.items()}, by_name)


def wrap_dataset(dataset: Dataset, workers: int = 0, collate: str | None = None) -> WrappedDataset:
    """Make a `Pool` of a `Dataset`. Its random transforms are seeded for each sample, apart from all other draws."""
    reader = _Reader(dataset, load_object(collate, "data.collate") if collate else None)
    return WrappedDataset(reader, torch.arange(_length(dataset)), workers)


def _length(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, name) for name in ("__len__", "__getitem__")):
        raise InputError(f"The data set is a {type(dataset).__name__}. Give a Dataset with __len__ and __getitem__.")
    return len(dataset)


def _innermost(dataset: Any, places: list[int]) -> tuple[Any, list[int]]:
    """Look through torch's own wrappers, so that plain tensors beneath are indexed a batch at a time."""
    if type(dataset) is Subset:
        return _innermost(dataset.dataset, [int(dataset.indices[place]) for place in places])
    if type(dataset) is ConcatDataset:
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = end - len(part)  # type: ignore[arg-type]
            if start <= min(places) and max(places) < end:
                return _innermost(part, [place - start for place in places])
    return dataset, places


def _as_tensors(given: Any, what: str) -> Batch:
    """A sample or a collated batch as tensors, from `(input, label)`, `((a, b), label)` or a dict."""
    if isinstance(given, tuple | list) and len(given) > 1:
        *inputs, label = given
        if len(inputs) > 1 or not isinstance(inputs[0], Mapping):
            if len(inputs) == 1 and isinstance(inputs[0], tuple | list) and not all(map(np.isscalar, inputs[0])):
                inputs = list(inputs[0])
            return Batch.of([_tensor(value, "input", what) for value in inputs], _tensor(label, "label", what))
        given = {**inputs[0], "labels": label}
    keys = list(given) if isinstance(given, Mapping) else []
    if len(keys) < 2 or ("labels" in keys) == ("label" in keys):
        raise InputError(
            f"{what.capitalize()} is a {type(given).__name__} with the keys {keys[:12]}. Return (input, label), or a "
            "dict with the model's arguments and one of `labels` and `label`."
        )
    label_key = "labels" if "labels" in keys else "label"
    named = {key: _tensor(given[key], f"input {key!r}", what) for key in keys if key != label_key}
    return Batch(named | {"labels": _tensor(given[label_key], "label", what)}, by_name=True)


def _tensor(value: Any, role: str, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        return torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)  # a flipped view is refused
    except (TypeError, ValueError, RuntimeError):
        cure = "a class's number, and list the names in `classes`" if role == "label" else "tensors or arrays"
        raise InputError(f"The {role} of {what} is a {type(value).__name__}. Return {cure}.") from None


def _shapes(batch: Batch) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in batch.tensors.items()}


def _in_usual_types(batch: Batch) -> Batch:
    if (labels := batch.labels).is_floating_point():
        labels = labels.float()
    else:
        is_one_token = batch.by_name and labels.shape == batch.inputs[0].shape and "input_ids" in batch.tensors
        labels = labels.long().squeeze(1) if labels.shape[1:] == (1,) and not is_one_token else labels.long()
    inputs = {name: one.float() if one.dtype == torch.float64 else one for name, one in batch.tensors.items()}
    tensors = inputs | {"labels": labels.cpu()}  # they are counted and renumbered on the host
    # An expanded tensor cannot be pinned.
    return Batch({name: one.contiguous() if 0 in one.stride() else one for name, one in tensors.items()}, batch.by_name)


def _summary(reader: _Reader, names: list[str] | None, data: Data, form: str | None) -> DataSummary:
    if form in (Target.EVENT, Target.TOKENS):
        return DataSummary(None, 1)
    width = reader.first_label.numel()
    if form == Target.FLAGS:
        if names and len(set(map(name_key, names))) != width:
            raise InputError(
                f"{data.name} gives a sample {counted(width, 'label')}, and the classes are {some_of(names, 12)}. With "
                'model.task = "multilabel", return a row with 1, 0 or -1 (unknown) for each class.'
            )
        return DataSummary.of(names) if names else DataSummary(None, width)
    if form == Target.VALUES or (form != Target.MASK and reader.first_label.is_floating_point()):
        return DataSummary(None, width)
    if form == Target.MASK or reader.class_labels is None:
        return DataSummary(None, _mask_classes(reader, len(names or []), data))
    smallest, largest = (int(label) for label in reader.class_labels.aminmax())
    if smallest < 0:
        raise InputError(f"{data.name} gives the label {smallest}. Number classes from 0; for regression give floats.")
    if names and largest >= len(names):
        raise InputError(f"{data.name} gives the label {largest}, but only {len(names)} classes. Number them from 0.")
    return DataSummary.of(names) if names else DataSummary(None, largest + 1)


def _mask_classes(reader: _Reader, named: int, data: Data) -> int:
    """How many classes the masks have. 255 is one only where the other labels, or the named classes, reach that far."""
    batches = (masks for part in reader.parts() for masks in part.label_batches())
    values = {value for masks in batches for value in masks.long().unique_consecutive().unique().tolist()}
    largest = max((values - {_VOID}) | {0})
    if _VOID in values and (largest >= _VOID - 1 or named > _VOID):
        return max(largest, _VOID) + 1
    if _VOID in values and largest >= max(named, 16 * len(values)) and rules_of(data).examines_data:
        raise InputError(
            f"The masks of {data.name} hold {some_of(list(map(str, sorted(values))))}, which look like shades of grey. "
            f"Return class numbers from 0, with {_VOID} for void; or name each number in data.classes."
        )
    return largest + 1


@globals_restored()
def _identify(reader: _Reader, path: str | None, notes: list[str]) -> Identities:
    """The samples' identities: by their names, or else their inputs, or else their numbers, which adds to `notes`."""
    if (names := _names(reader.dataset, path)) is not None:
        return hash_names(names)
    count = len(reader.dataset)
    spots = np.linspace(0, count - 1, _SAMPLES_READ_TWICE).astype(np.int64).tolist()
    if all(once == again for once, again in zip(reader.input_bytes(spots), reader.input_bytes(spots), strict=True)):
        return hash_contents(reader.input_bytes(list(range(count))))
    notes.append(
        "A sample differs each time it is read, so the hold-out goes by its number, and changes if samples are "
        "inserted or removed. Give the data set a list `ids` with a name for each sample."
    )
    return hash_names(map(str, range(count)))


def _names(dataset: Any, path: str | None) -> list[str] | None:
    """A distinct name for each sample, if the data set lists them."""
    if type(dataset) is Subset:
        names = _names(dataset.dataset, path)
        return names and [names[int(index)] for index in dataset.indices]
    if type(dataset) is ConcatDataset:
        parts = [_names(part, path) for part in dataset.datasets]
        return None if None in parts else [name for part in parts for name in part or []]
    roots = [root for root in (path, getattr(dataset, "root", None)) if isinstance(root, str | os.PathLike)]
    prefixes = [f"{os.fspath(root).rstrip('/')}/" for root in roots]

    def portable(name: str) -> str:  # without the part of a path that changes when the data moves
        for prefix in prefixes:
            if name.startswith(prefix):
                return name.removeprefix(prefix)
        return "/".join(name.split("/")[-2:]) if name.startswith("/") else name

    for attribute in _NAME_LISTS:
        entries: Any = getattr(dataset, attribute, None)
        entries = entries.tolist() if getattr(entries, "ndim", None) == 1 else entries
        if not isinstance(entries, list | tuple | range) or len(entries) != len(dataset):
            continue
        entries = [entry[0] if isinstance(entry, tuple) and entry else entry for entry in entries]
        kinds = (str, os.PathLike, Integral) if attribute == "ids" else (str, os.PathLike)
        if all(isinstance(entry, kinds) for entry in entries):
            names = [portable(str(entry)) for entry in entries]
            if len(set(names)) == len(names):
                return names
    return None
