"""What the trainer asks of data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from sitefold.tensors import Batch


@dataclass(frozen=True)
class Request:
    indices: Tensor  # int64, on the CPU, never empty
    seed: int | None = None  # a sample's augmentation depends on this and its index alone; None: no augmentation


class Samples(Protocol):
    def __len__(self) -> int: ...

    def class_labels(self) -> Tensor | None:
        """Each sample's class index, on the CPU; None where the labels are not classes."""

    def subset(self, indices: Tensor) -> "Samples": ...

    def batches(self, requests: Iterable[Request], device: torch.device) -> Iterator[Batch]:
        """One batch for each request, in order, on `device`. It may read ahead, and may be left unfinished."""


@dataclass(frozen=True)
class SiteData:
    train: Samples  # never empty
    test: Samples  # may be empty
    skipped: int = 0  # unreadable files


@dataclass(frozen=True)
class Survey:
    """What a site tells the server about its labels, so that one model fits all sites."""

    classes: list[str] | None  # None where the labels have no names
    outputs: int  # the classes, the largest label plus one, or the width of a regression target
