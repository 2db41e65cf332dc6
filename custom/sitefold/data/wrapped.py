"""A user's own `Dataset` of `(input, label)` or of dicts, or of anything that its `data.collate` takes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from sitefold.data.base import Request, placed_columns
from sitefold.data.collating import Collate, batch_of
from sitefold.data.inherited import detach_worker
from sitefold.data.loading import read_ahead, send
from sitefold.data.sample_seeds import globals_restored, sample_bits, seed_globals
from sitefold.errors import InputError
from sitefold.tensors import Batch
from sitefold.usercode import load_object

_SCAN_BATCH = 64


class Contents:
    """A data set with its labels, which are read when first needed and shared by all subsets."""

    def __init__(self, dataset: Any, collate: Collate | None) -> None:
        self.dataset, self.collate = dataset, collate

    @cached_property
    def first_label(self) -> Tensor:
        return _read(self.dataset, self.collate, ([0], None)).labels[0]

    @cached_property
    def class_labels(self) -> Tensor:
        return _class_labels(self.dataset, self.collate)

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
        read = partial(_read_plainly, self.contents.dataset, self.contents.collate)
        detach = partial(detach_worker, self.connections if self.workers > 1 else frozenset())
        for tensors, by_name in read_ahead(read, tasks, self.workers, device, detach):
            tensors["labels"] = self._mapped(tensors["labels"])
            yield Batch({name: send(tensor, device) for name, tensor in tensors.items()}, by_name)

    def _mapped(self, labels: Tensor) -> Tensor:
        if self.place_columns:
            return self.place_columns(labels)
        return labels if self.mapping is None else self.mapping[labels]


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


def _read(dataset: Any, collate: Collate | None, task: tuple[list[int], int | None]) -> Batch:
    rows, seed = task
    dataset, places = _innermost(dataset, rows)
    if type(dataset) is TensorDataset and len(dataset.tensors) > 1 and not collate:
        index = torch.tensor(places)
        *inputs, labels = (tensor[index] for tensor in dataset.tensors)
        return _in_usual_types(Batch.of(inputs, labels))
    samples = []
    with globals_restored():
        for place, bits in zip(places, sample_bits(seed or 0, np.array(rows)).tolist(), strict=True):
            seed_globals(bits)
            samples.append(dataset[place])
        return _in_usual_types(batch_of(samples, places, collate))


def _read_plainly(dataset: Any, collate: Collate | None, task: Any) -> tuple[dict[str, Tensor], bool]:
    """In containers that a DataLoader looks into, to pin their memory."""
    batch = _read(dataset, collate, task)
    return batch.tensors, batch.by_name


def _in_usual_types(batch: Batch) -> Batch:
    if (labels := batch.labels).is_floating_point():
        labels = labels.float()
    else:
        is_one_token = batch.by_name and labels.shape == batch.inputs[0].shape and "input_ids" in batch.tensors
        labels = labels.long().squeeze(1) if labels.shape[1:] == (1,) and not is_one_token else labels.long()
    inputs = {name: one.float() if one.dtype == torch.float64 else one for name, one in batch.tensors.items()}
    return Batch(inputs | {"labels": labels}, batch.by_name)


def read_inputs(dataset: Any, collate: Collate | None, rows: list[int]) -> Iterator[tuple[Tensor, ...]]:
    """Each sample's inputs, with the same random transforms for all, so that its number makes no difference."""
    for start in range(0, len(rows), _SCAN_BATCH):
        inner, places = _innermost(dataset, rows[start : start + _SCAN_BATCH])
        samples = []
        with globals_restored():
            for place in places:
                if type(inner) is not TensorDataset:
                    seed_globals(0)
                samples.append(batch_of([inner[place]], [place], collate).inputs)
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


def _class_labels(dataset: Any, collate: Collate | None) -> Tensor:
    count = len(dataset)
    if count == 0:
        return torch.empty(0, dtype=torch.int64)
    if type(dataset) is ConcatDataset:
        return torch.cat([_class_labels(part, collate) for part in dataset.datasets])
    if type(dataset) is Subset and (declared := _declared_labels(dataset.dataset, collate)) is not None:
        return declared[torch.as_tensor(dataset.indices)]
    if (declared := _declared_labels(dataset, collate)) is not None:
        return declared
    return torch.cat(list(label_batches(dataset, collate)))


def label_batches(dataset: Any, collate: Collate | None) -> Iterator[Tensor]:
    """All labels, in order. No batch spans two parts, whose shapes may differ."""
    if type(dataset) is ConcatDataset:
        for part in dataset.datasets:
            yield from label_batches(part, collate)
        return
    for start in range(0, count := len(dataset), _SCAN_BATCH):
        yield _read(dataset, collate, (list(range(start, min(start + _SCAN_BATCH, count))), None)).labels


def _declared_labels(dataset: Any, collate: Collate | None) -> Tensor | None:
    """torchvision's `targets`, which spare reading every sample, where they are what the samples give."""
    targets = getattr(dataset, "targets", None)
    if targets is None or getattr(dataset, "target_transform", None) is not None:
        return None
    labels = np.asarray(targets)
    if labels.shape != (len(dataset),) or labels.dtype.kind not in "iu":
        return None
    spots = np.linspace(0, len(labels) - 1, 8).astype(np.int64)
    if _read(dataset, collate, (spots.tolist(), None)).labels.tolist() != labels[spots].tolist():
        return None
    return torch.from_numpy(labels.astype(np.int64))
