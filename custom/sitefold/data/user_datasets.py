"""Batches from a user's own `Dataset` of `(input, label)` or of dicts, or of anything that `data.collate` takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from sitefold.data.base import Request, placed_columns
from sitefold.data.loading import detach_worker, read_ahead, send
from sitefold.data.names import some_of
from sitefold.data.sample_seeds import globals_restored, sample_bits, seed_globals
from sitefold.errors import InputError
from sitefold.plugins import load_object
from sitefold.tensors import Batch

_SCAN_BATCH = 64
Collate = Callable[[list[Any]], Any]
_LABEL_KEYS = ("labels", "label")


@dataclass(frozen=True, eq=False)
class Contents:
    """Reads a data set in batches. Its labels are read when first needed, and shared by all subsets."""

    dataset: Any
    collate: Collate | None

    def read(self, rows: list[int], seed: int | None = None) -> Batch:
        dataset, places = innermost(self.dataset, rows)
        if type(dataset) is TensorDataset and len(dataset.tensors) > 1 and not self.collate:
            *inputs, labels = dataset[torch.tensor(places)]
            return _in_usual_types(Batch.of(inputs, labels))
        samples = []
        with globals_restored():
            for place, bits in zip(places, sample_bits(seed or 0, np.array(rows)).tolist(), strict=True):
                seed_globals(bits)
                samples.append(dataset[place])
            return _in_usual_types(batch_of(samples, places, self.collate))

    @cached_property
    def first_label(self) -> Tensor:
        return self.read([0]).labels[0]

    @cached_property
    def class_labels(self) -> Tensor | None:
        """Each sample's class; None where the labels are not classes."""
        if not len(self.dataset) or self.first_label.ndim or self.first_label.is_floating_point():
            return None
        return torch.cat([labels for part in self.parts() for labels in part._targets() or part.label_batches()])

    def parts(self) -> list["Contents"]:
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
        dataset, places = innermost(self.dataset, list(range(len(self.dataset))))
        labels, transform = np.asarray(getattr(dataset, "targets", ())), getattr(dataset, "target_transform", None)
        if transform is not None or labels.shape != (len(dataset),) or labels.dtype.kind not in "iu":
            return []
        targets = torch.from_numpy(labels[places].astype(np.int64))
        spots = np.linspace(0, len(targets) - 1, 8).astype(np.int64).tolist()
        return [targets] if self.read(spots).labels.tolist() == targets[spots].tolist() else []


@dataclass(frozen=True, eq=False)
class WrappedDataset:
    """A user's data set as a `Pool`."""

    contents: Contents
    rows: Tensor  # those of the data set that belong to this subset
    workers: int
    relabel: Callable[[Tensor], Tensor] = lambda labels: labels
    connections: frozenset[int] = frozenset()  # the sockets that the data set's code opened

    def __len__(self) -> int:
        return len(self.rows)

    def class_labels(self) -> Tensor | None:
        return None if (labels := self.contents.class_labels) is None else self.relabel(labels[self.rows])

    def subset(self, indices: Tensor) -> "WrappedDataset":
        return replace(self, rows=self.rows[indices])

    def relabelled(self, mapping: Tensor) -> "WrappedDataset":
        return replace(self, relabel=lambda labels: mapping[self.relabel(labels)])

    def with_columns(self, mapping: Tensor, count: int, unnamed: int) -> "WrappedDataset":
        return replace(self, relabel=partial(placed_columns, mapping=mapping, count=count, unnamed=unnamed))

    def batches(self, requests: Iterable[Request], device: torch.device) -> Iterator[Batch]:
        tasks = ((self.rows[request.indices].tolist(), request.seed) for request in requests)
        detach = partial(detach_worker, self.connections if self.workers > 1 else frozenset())
        for tensors, by_name in read_ahead(partial(_read_plainly, self.contents), tasks, self.workers, device, detach):
            tensors["labels"] = self.relabel(tensors["labels"])
            yield Batch({name: send(tensor, device) for name, tensor in tensors.items()}, by_name)


def wrap_dataset(dataset: Dataset, workers: int = 0, collate: str | None = None) -> WrappedDataset:
    """Its random transforms are seeded for each sample, and leave the process's own generators as they were."""
    contents = Contents(dataset, load_object(collate, "data.collate") if collate else None)
    return WrappedDataset(contents, torch.arange(checked_length(dataset, "The data set")), workers)


def checked_length(dataset: Any, what: str) -> int:
    if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, name) for name in ("__len__", "__getitem__")):
        raise InputError(
            f"{what} is a {type(dataset).__name__}. It must be a Dataset with __len__ and __getitem__, "
            "so that it can be shared out exactly."
        )
    return len(dataset)


def _read_plainly(contents: Contents, task: tuple[list[int], int | None]) -> tuple[dict[str, Tensor], bool]:
    """A batch in containers that a DataLoader looks into, to pin their memory."""
    batch = contents.read(*task)
    return batch.tensors, batch.by_name


def _in_usual_types(batch: Batch) -> Batch:
    if (labels := batch.labels).is_floating_point():
        labels = labels.float()
    else:
        is_one_token = batch.by_name and labels.shape == batch.inputs[0].shape and "input_ids" in batch.tensors
        labels = labels.long().squeeze(1) if labels.shape[1:] == (1,) and not is_one_token else labels.long()
    inputs = {name: one.float() if one.dtype == torch.float64 else one for name, one in batch.tensors.items()}
    return Batch(inputs | {"labels": labels}, batch.by_name)


def innermost(dataset: Any, places: list[int]) -> tuple[Any, list[int]]:
    """Look through torch's own wrappers, so that plain tensors beneath are indexed a batch at a time."""
    if type(dataset) is Subset:
        return innermost(dataset.dataset, [int(dataset.indices[place]) for place in places])
    if type(dataset) is ConcatDataset:
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = end - len(part)  # type: ignore[arg-type]
            if start <= min(places) and max(places) < end:
                return innermost(part, [place - start for place in places])
    return dataset, places


def batch_of(samples: list[Any], places: list[int], collate: Collate | None) -> Batch:
    """The samples stacked, or put together by `data.collate`. `places` are their numbers, for messages."""
    if collate:
        batch = _fields(collate(samples), "what data.collate returns")
        if odd := [name for name, tensor in batch.tensors.items() if tensor.shape[:1] != (len(samples),)]:
            raise InputError(
                f"data.collate gives {odd[0]} the shape {list(batch.tensors[odd[0]].shape)} for {len(samples)} "
                "samples. Each tensor needs a row for each sample: pad them, and put the batch first."
            )
        return batch
    first, *_ = rows = [_fields(sample, f"sample {place}") for sample, place in zip(samples, places, strict=True)]
    for row, place in zip(rows, places, strict=True):
        if row.tensors.keys() != first.tensors.keys():
            raise InputError(f"The data set's samples {places[0]} and {place} have different parts. Give all the same.")
    return Batch({name: _stack([row.tensors[name] for row in rows], places) for name in first.tensors}, first.by_name)


def _fields(given: Any, what: str) -> Batch:
    if isinstance(given, Mapping):
        return _named(given, what)
    if not isinstance(given, tuple | list) or len(given) < 2:
        raise InputError(
            f"{what.capitalize()} of the data set is a {type(given).__name__}. Return (input, label), or a dict with "
            "the model's arguments and `labels`."
        )
    *inputs, label = given
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        return _named({**inputs[0], "labels": label}, what)
    if len(inputs) == 1 and isinstance(inputs[0], tuple | list) and not all(map(np.isscalar, inputs[0])):
        inputs = list(inputs[0])
    return Batch.of([_tensor(value, "input", what) for value in inputs], _tensor(label, "label", what))


def _named(given: Mapping[str, Any], what: str) -> Batch:
    keys = [key for key in _LABEL_KEYS if key in given]
    if len(keys) != 1 or len(given) < 2:
        raise InputError(
            f"{what.capitalize()} has the keys {some_of(list(map(repr, given)), 12)}. It needs the model's arguments, "
            "and one of `labels` and `label`."
        )
    inputs = {key: _tensor(value, f"input {key!r}", what) for key, value in given.items() if key != keys[0]}
    return Batch(inputs | {"labels": _tensor(given[keys[0]], "label", what)}, by_name=True)


def _tensor(value: Any, role: str, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        return torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)  # a flipped view is refused
    except (TypeError, ValueError, RuntimeError):
        cure = "a class's number, and list the names in `classes`" if role == "label" else "tensors or arrays"
        raise InputError(f"The {role} of {what} is a {type(value).__name__}. Return {cure}.") from None


def _stack(column: list[Tensor], places: list[int]) -> Tensor:
    for tensor, place in zip(column, places, strict=True):
        if tensor.shape != column[0].shape:
            raise InputError(
                f"Samples {places[0]} and {place} of the data set have the shapes {list(column[0].shape)} and "
                f"{list(tensor.shape)}. Resize or pad them to one shape, or pad each batch with data.collate."
            )
    return torch.stack(column)
