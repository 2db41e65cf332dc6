"""A user's own `Dataset` of `(input, label)`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from sitefold.data.base import Request, placed_columns
from sitefold.data.inherited import detach_worker
from sitefold.data.loading import read_ahead, send
from sitefold.data.sample_seeds import globals_restored, sample_bits, seed_globals
from sitefold.errors import InputError
from sitefold.tensors import Batch

_SCAN_BATCH = 64


class Contents:
    """A data set with its labels, which are read when first needed and shared by all subsets."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @cached_property
    def first_label(self) -> Tensor:
        return _read(self.dataset, ([0], None))[-1][0]

    @cached_property
    def class_labels(self) -> Tensor:
        return _class_labels(self.dataset)

    @property
    def has_classes(self) -> bool:
        return self.first_label.ndim == 0 and not self.first_label.is_floating_point()


@dataclass(frozen=True, eq=False)
class WrappedDataset:
    contents: Contents
    rows: Tensor  # those of the data set that belong to this subset
    workers: int
    mapping: Tensor | None = None
    connections: frozenset[int] = frozenset()  # the sockets that the data set's code opened
    place_columns: Callable[[Tensor], Tensor] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def class_labels(self) -> Tensor | None:
        if not len(self.contents.dataset) or not self.contents.has_classes:
            return None
        return self._mapped(self.contents.class_labels[self.rows])

    def subset(self, indices: Tensor) -> "WrappedDataset":
        return replace(self, rows=self.rows[indices])

    def relabelled(self, mapping: Tensor) -> "WrappedDataset":
        return replace(self, mapping=mapping if self.mapping is None else mapping[self.mapping])

    def with_columns(self, mapping: Tensor, count: int, unnamed: int) -> "WrappedDataset":
        return replace(self, place_columns=partial(placed_columns, mapping=mapping, count=count, unnamed=unnamed))

    def batches(self, requests: Iterable[Request], device: torch.device) -> Iterator[Batch]:
        tasks = ((self.rows[request.indices].tolist(), request.seed) for request in requests)
        read = partial(_read, self.contents.dataset)
        detach = partial(detach_worker, self.connections if self.workers > 1 else frozenset())
        for *inputs, labels in read_ahead(read, tasks, self.workers, device, detach):
            yield Batch.of(tuple(send(tensor, device) for tensor in inputs), send(self._mapped(labels), device))

    def _mapped(self, labels: Tensor) -> Tensor:
        if self.place_columns:
            return self.place_columns(labels)
        return labels if self.mapping is None else self.mapping[labels]


def wrap_dataset(dataset: Dataset, workers: int = 0) -> WrappedDataset:
    """Its random transforms are seeded for each sample, and leave the process's own generators as they were."""
    return WrappedDataset(Contents(dataset), torch.arange(checked_length(dataset, "The data set")), workers)


def checked_length(dataset: Any, what: str) -> int:
    if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, name) for name in ("__len__", "__getitem__")):
        raise InputError(
            f"{what} is a {type(dataset).__name__}. It must be a Dataset with __len__ and __getitem__, "
            "so that it can be shared out exactly."
        )
    return len(dataset)


def _read(dataset: Any, task: tuple[list[int], int | None]) -> list[Tensor]:
    """The batch's inputs, then its labels."""
    rows, seed = task
    dataset, places = _innermost(dataset, rows)
    if type(dataset) is TensorDataset and len(dataset.tensors) > 1:
        index = torch.tensor(places)
        *inputs, labels = (tensor[index] for tensor in dataset.tensors)
    else:
        samples = []
        with globals_restored():
            for place, bits in zip(places, sample_bits(seed or 0, np.array(rows)).tolist(), strict=True):
                seed_globals(bits)
                samples.append(_fields(dataset[place], place))
        *inputs, labels = (_stack(column, places) for column in zip(*samples, strict=True))
    if labels.is_floating_point():
        labels = labels.float()
    else:
        labels = labels.long().squeeze(1) if labels.shape[1:] == (1,) else labels.long()
    return [*(tensor.float() if tensor.dtype == torch.float64 else tensor for tensor in inputs), labels]


def read_inputs(dataset: Any, rows: list[int]) -> Iterator[list[Tensor]]:
    """Each sample's inputs, with the same random transforms for all, so that its number makes no difference."""
    for start in range(0, len(rows), _SCAN_BATCH):
        inner, places = _innermost(dataset, rows[start : start + _SCAN_BATCH])
        samples = []
        with globals_restored():
            for place in places:
                if type(inner) is not TensorDataset:
                    seed_globals(0)
                samples.append(_fields(inner[place], place)[:-1])
        yield from samples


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


def _fields(sample: Any, place: int) -> list[Tensor]:
    if not isinstance(sample, tuple | list) or len(sample) < 2:
        raise InputError(f"Sample {place} of the data set is a {type(sample).__name__}. Return (input, label).")
    *inputs, label = sample
    if len(inputs) == 1 and isinstance(inputs[0], tuple | list) and not all(map(np.isscalar, inputs[0])):
        inputs = list(inputs[0])
    return [*(_tensor(value, "input", place) for value in inputs), _tensor(label, "label", place)]


def _tensor(value: Any, role: str, place: int) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        return torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)  # a flipped view is refused
    except (TypeError, ValueError, RuntimeError):
        cure = "a class's number, and list the names in `classes`" if role == "label" else "tensors or arrays"
        raise InputError(f"The {role} of sample {place} is a {type(value).__name__}. Return {cure}.") from None


def _stack(column: tuple[Tensor, ...], places: list[int]) -> Tensor:
    for tensor, place in zip(column, places, strict=True):
        if tensor.shape != column[0].shape:
            raise InputError(
                f"Samples {places[0]} and {place} of the data set have the shapes {list(column[0].shape)} and "
                f"{list(tensor.shape)}. Resize or pad them to one shape."
            )
    return torch.stack(column)


def _class_labels(dataset: Any) -> Tensor:
    count = len(dataset)
    if count == 0:
        return torch.empty(0, dtype=torch.int64)
    if type(dataset) is ConcatDataset:
        return torch.cat([_class_labels(part) for part in dataset.datasets])
    if type(dataset) is Subset and (declared := _declared_labels(dataset.dataset)) is not None:
        return declared[torch.as_tensor(dataset.indices)]
    if (declared := _declared_labels(dataset)) is not None:
        return declared
    return torch.cat(list(label_batches(dataset)))


def label_batches(dataset: Any) -> Iterator[Tensor]:
    """All labels, in order. No batch spans two parts, whose shapes may differ."""
    if type(dataset) is ConcatDataset:
        for part in dataset.datasets:
            yield from label_batches(part)
        return
    for start in range(0, count := len(dataset), _SCAN_BATCH):
        yield _read(dataset, (list(range(start, min(start + _SCAN_BATCH, count))), None))[-1]


def _declared_labels(dataset: Any) -> Tensor | None:
    """torchvision's `targets`, which spare reading every sample, where they are what the samples give."""
    targets = getattr(dataset, "targets", None)
    if targets is None or getattr(dataset, "target_transform", None) is not None:
        return None
    labels = np.asarray(targets)
    if labels.shape != (len(dataset),) or labels.dtype.kind not in "iu":
        return None
    spots = np.linspace(0, len(labels) - 1, 8).astype(np.int64)
    if _read(dataset, (spots.tolist(), None))[-1].tolist() != labels[spots].tolist():
        return None
    return torch.from_numpy(labels.astype(np.int64))
